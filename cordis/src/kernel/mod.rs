//! The machinery behind the public handles.
//!
//! [`graph`] is a synchronous state machine under one lock. It runs no user code: what must run is
//! returned as [`Job`]s, which [`driver`] runs from a worklist once the lock is released. A [`Load`]
//! keeps its effects under a lock of its own, which may be taken inside the graph's but never around
//! it.

mod driver;
mod frames;
mod graph;
mod load;
mod node;
mod reloads;
mod services;
mod unwind;
mod work;

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use driver::Job;
pub(crate) use frames::Frame;
pub(crate) use graph::{Graph, Settlement};
pub(crate) use load::{Kind, Load, Phase, Undo, Undone};
pub(crate) use node::{FiberId, Need, Node};
pub(crate) use services::{Availability, Awaited};
pub(crate) use work::Work;

use crate::context::Env;
use crate::sync::{AtomicBool, AtomicU64, Mutex, Ordering::Relaxed};
use crate::{BoxPlugin, CancelToken, Context, Error, Report, RootBuilder, Runtime, Stage};

pub(crate) struct Kernel {
    pub(crate) graph: Mutex<Graph>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) unload_deadline: Duration,
    /// Cancelled when the root is dropped.
    pub(crate) dropped: CancelToken,
    /// Set once the executor has dropped one of our tasks. Nothing async is polled after that.
    executor_gone: AtomicBool,
    sink: Box<dyn Fn(Report) + Send + Sync>,
    last_id: AtomicU64,
}

impl Kernel {
    pub(crate) fn start(settings: RootBuilder, location: &'static Location<'static>) -> Context {
        let env = Arc::new(Env::root());
        let kernel = Arc::new_cyclic(|kernel| Self {
            graph: Mutex::new(Graph::new(kernel.clone(), env.scope.clone())),
            runtime: settings.runtime,
            unload_deadline: settings.unload_deadline,
            dropped: CancelToken::new(),
            executor_gone: AtomicBool::new(false),
            sink: settings.sink,
            last_id: AtomicU64::new(0),
        });
        let node = Node::new(BoxPlugin::holder("root".into()), env.clone(), location);
        let load = kernel.graph.lock().insert_root(&kernel, node);
        Context { load, env }
    }

    /// A number above all earlier ones, and never 0.
    pub(crate) fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    /// Changes the graph, lets it settle, and runs the work that this causes.
    pub(crate) fn apply<R>(self: &Arc<Self>, change: impl FnOnce(&mut Graph) -> R) -> R {
        let mut graph = self.graph.lock();
        let result = change(&mut graph);
        let jobs = graph.settle();
        drop(graph);
        driver::run(self, jobs);
        result
    }

    /// Adds a fiber below `parent`, and calls `then` before it can move. `None` if `parent` no
    /// longer registers anything.
    pub(crate) fn mount<R>(
        self: &Arc<Self>,
        parent: &Context,
        plugin: BoxPlugin,
        location: &'static Location<'static>,
        then: impl FnOnce(&mut Graph, FiberId) -> R,
    ) -> Option<R> {
        let node = Node::new(plugin, parent.env.clone(), location);
        self.apply(|graph| graph.insert(&parent.load, node).map(|id| then(graph, id)))
    }

    pub(crate) fn report(
        &self,
        plugin: &str,
        stage: Stage,
        location: &'static Location<'static>,
        error: Error,
    ) {
        let report = Report { plugin: plugin.to_owned(), stage, location, error };
        // A sink that panics has nowhere left to report to.
        Error::catch(|| {
            (self.sink)(report);
            Ok(())
        })
        .ok();
    }
}
