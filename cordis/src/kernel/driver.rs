//! Runs the graph's jobs outside its lock, from a worklist, so that nothing recurses.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::{self, ManuallyDrop};
use std::panic::Location;
use std::sync::Arc;
use std::task::Poll;

use serde_json::Value;
use smallvec::SmallVec;

use super::work::Ended;
use super::{FiberId, Frame, Kernel, Load, Node, Settlement, Work};
use crate::plugin::{RawConfig, Setup};
use crate::service::Provision;
use crate::util::Waiters;
use crate::{Context, Error, Fiber, FiberState, KernelError, Lifecycle, ServiceKey, Stage};

pub(super) type Jobs = SmallVec<[Job; 2]>;

pub(crate) enum Job {
    Load {
        ctx: Context,
        setup: Arc<dyn Setup>,
        config: Option<Arc<RawConfig>>,
    },
    /// Start or go on undoing a load's effects.
    Unwind(Arc<Load>),
    /// Drop a load that has ended.
    Retire(Arc<Load>),
    /// Drop a disposed fiber, and then tell its parent and its waiters.
    Remove(Box<Node>),
    /// Put a version of a readiness test to one need of one fiber.
    Ask(Box<(Context, Arc<Provision>, FiberId, usize, u64)>),
    Announce,
    /// Log a plugin's change of state. A subscriber is user code too.
    Trace(Arc<str>, FiberState, FiberState),
    Wake(Box<(Waiters<Settlement>, Settlement)>),
    Drop(Box<dyn Send>),
}

/// A [`Lifecycle`] event before it has its handles.
#[derive(Clone, Copy)]
pub(super) enum Notice {
    Created(FiberId),
    Changed(FiberId, FiberState, FiberState),
    Service(FiberId, ServiceKey, bool),
}

/// The jobs that this thread is running, and the address of their kernel.
#[derive(Default)]
struct Worklist {
    kernel: usize,
    jobs: VecDeque<Job>,
}

crate::sync::thread_local! {
    // Without a destructor it stays usable in other thread-locals' destructors. It owns nothing
    // between runs.
    static WORKLIST: ManuallyDrop<RefCell<Worklist>> =
        const { ManuallyDrop::new(RefCell::new(Worklist { kernel: 0, jobs: VecDeque::new() })) };
}

/// Runs `jobs` and all that follow from them, or leaves them to the run that is under way.
pub(super) fn run(kernel: &Arc<Kernel>, mut jobs: Jobs) {
    if jobs.is_empty() {
        return;
    }
    WORKLIST.with(|worklist| {
        let mut worklist = worklist.borrow_mut();
        if worklist.kernel == Arc::as_ptr(kernel).addr() {
            worklist.jobs.extend(jobs.drain(..));
        }
    });
    if jobs.is_empty() {
        return;
    }
    if kernel.runtime.may_run_inline() {
        kernel.runtime.enter(&mut || drain(kernel, mem::take(&mut jobs)));
    } else {
        let owner = kernel.clone();
        let nothing = Work::new(Frame::BOUNDARY, Box::pin(async { Ok(()) }));
        nothing.spawn(kernel, move |_| drain(&owner, jobs));
    }
}

fn drain(kernel: &Arc<Kernel>, jobs: Jobs) {
    let own = Worklist { kernel: Arc::as_ptr(kernel).addr(), jobs: VecDeque::new() };
    let outer = WORKLIST.with(|worklist| worklist.replace(own));
    let queued = std::iter::from_fn(|| WORKLIST.with(|list| list.borrow_mut().jobs.pop_front()));
    for job in jobs.into_iter().chain(queued) {
        job.run(kernel);
    }
    WORKLIST.with(|worklist| worklist.replace(outer));
}

impl Job {
    fn run(self, kernel: &Arc<Kernel>) {
        match self {
            Self::Load { ctx, setup, config } => load(ctx, setup, config.as_deref()),
            Self::Unwind(load) => load.unwind(),
            Self::Retire(load) => kernel.drop_contained(load),
            Self::Remove(mut node) => {
                let (owner, serial) = (node.owner.take(), node.id.serial);
                kernel.drop_contained(node);
                owner.inspect(|owner| owner.load.finish(owner.id));
                let waiters = kernel.graph.lock().departing.remove(&serial);
                waiters.unwrap_or_default().send(&Ok(FiberState::Disposed));
            }
            Self::Ask(question) => {
                let (ctx, provision, fiber, need, version) = &*question;
                let ready = provision.is_ready_for(ctx);
                kernel.apply(|graph| graph.answered(*fiber, *need, *version, ready));
                kernel.drop_contained(question);
            }
            Self::Announce => announce(kernel),
            Self::Trace(plugin, from, to) => {
                tracing::debug!(plugin = &*plugin, ?from, ?to, "fiber changed state");
            }
            Self::Wake(wake) => wake.0.send(&wake.1),
            Self::Drop(value) => kernel.drop_contained(value),
        }
    }
}

impl Kernel {
    /// Drops a value whose destructor may be user code.
    #[track_caller]
    pub(super) fn drop_contained<T>(&self, value: T) {
        let dropped = Error::catch(|| {
            drop(value);
            Ok(())
        });
        if let Err(panic) = dropped {
            self.report("(a destructor)", Stage::Disposer, Location::caller(), panic);
        }
    }
}

fn load(ctx: Context, setup: Arc<dyn Setup>, config: Option<&RawConfig>) {
    let load = ctx.load.clone();
    if ctx.is_stale() {
        return loaded(&load, Some(Ok(())));
    }
    let span = tracing::debug_span!("setup", plugin = &*load.name, at = %load.location);
    let entered = span.enter();
    let started = Error::catch(|| match config {
        Some(config) => setup.run(ctx, config.as_ref().map_err(KernelError::clone)?),
        None => setup.run(ctx, &Value::Null),
    });
    drop(entered);
    let mut work = match started {
        Ok(future) => Work::new(Frame::setup(&load), future).in_span(span),
        Err(error) => return loaded(&load, Some(Err(error))),
    };
    match work.start(&load.kernel) {
        Poll::Ready(ended) => loaded(&load, ended),
        Poll::Pending => {
            let kernel = load.kernel.clone();
            let dropped = kernel.dropped.clone();
            work.wrap(
                |setup| async move { dropped.until_cancelled(setup).await.unwrap_or(Ok(())) },
            )
            .spawn(&kernel, move |ended| loaded(&load, ended));
        }
    }
}

fn loaded(load: &Load, ended: Ended) {
    let error = match ended {
        Some(result) => result.err().inspect(|error| {
            load.report(Stage::Setup, load.location, error.clone());
        }),
        None => Some(KernelError::Disposed.into()),
    };
    load.kernel.apply(|graph| graph.loaded(load.fiber, error));
}

fn announce(kernel: &Arc<Kernel>) {
    let scope = kernel.graph.lock().root_scope.clone();
    let fiber = |id| Fiber::new(kernel.clone(), id);
    let mut delivered = None;
    while let Some(notice) = kernel.apply(|graph| graph.next_notice(delivered)) {
        let event = match notice {
            Notice::Created(id) => Lifecycle::Created(fiber(id)),
            Notice::Changed(id, from, to) => Lifecycle::Changed { fiber: fiber(id), from, to },
            Notice::Service(id, key, visible) => {
                Lifecycle::Service { key, fiber: fiber(id), visible }
            }
        };
        scope.emit(None, &event);
        delivered = Some(notice);
    }
}
