//! Mounting plugins from YAML, and changing them while they run. Needs the `loader` feature.
//!
//! A [`Catalogue`] names the plugins that a program has. A [`Source`] says where the rows and patches are. A
//! [`Loader`] mounts those, and at each change restarts only what differs, or else changes nothing.
//!
//! ```
//! use cordis::loader::{Catalogue, Loader, Source};
//! use cordis::{Config, Context, FiberState, Result};
//!
//! #[derive(serde::Deserialize, schemars::JsonSchema)]
//! struct Server { port: u16 }
//!
//! async fn server(_: Context, config: Config<Server>) -> Result<()> {
//!     if config.port < 1024 { Err("permission denied".into()) } else { Ok(()) }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
//! let root = cordis::Root::tokio();
//! let loader = Loader::new(&root, Catalogue::new().plugin_with::<Server, _>("server", server))?;
//! loader.load(Source::text("app", "- { id: web, name: server, config: { port: 8080 } }")).await?;
//!
//! let refused = loader.edit(|source| source.patch("fix", "- { id: web, config: { port: 80 } }")).await;
//! assert_eq!(refused.unwrap_err().to_string(), "fix:1: row `web` (server) did not start: permission denied");
//! assert_eq!(loader.fiber("web").unwrap().state(), FiberState::Active); // On port 8080 again.
//! # Ok(()) }
//! ```

#![allow(clippy::result_large_err, reason = "a problem is rare, and ends the work")]

mod catalogue;
mod compose;
mod dump;
mod error;
mod node;
mod patch;
mod path;
mod plan;
mod row;
mod schema;
mod source;
mod tree;
mod updater;
mod watch;
mod yaml;

use std::path::PathBuf;
use std::sync::Arc;

pub use catalogue::{Catalogue, Evaluator, FileRow};
pub use dump::dump;
pub use error::{LoadError, Problem, Step};
use futures_channel::{mpsc, oneshot};
pub use node::Place;
use parking_lot::Mutex;
pub use path::LocalPath;
pub use row::Row;
pub use source::Source;
use updater::{Job, Request, State, Updater};
pub use watch::Refused;

use crate::diagnosis::Diagnosis;
use crate::util::opaque_debug;
use crate::{BoxPlugin, Context, Event, Fiber, KernelError, Service, Settled};

/// A tree of plugins that is described by config. Clones are handles on the same tree. See [the module](self).
///
/// Updates run one at a time, in the order they were asked for. Each starts at once, and goes on if its future is
/// dropped. One waits for the setups of rows, so those must not wait for it.
#[derive(Clone)]
pub struct Loader {
    ctx: Context,
    jobs: mpsc::UnboundedSender<Job>,
    state: Arc<Mutex<State>>,
}

opaque_debug!(Loader);

/// The service `loaded`, which a loader gives its rows once its first config has been accepted. A row that depends on
/// it starts after all the others.
#[derive(Debug)]
pub struct Loaded(());

impl Service for Loaded {
    const NAME: &'static str = "loaded";
}

/// The [metadata](Context::metadata) of rows that are in a `cordis:scope`.
#[derive(Debug)]
pub struct Scoped(());

/// `loader/updating`: config has passed its checks, and is about to be applied. The loader waits for the listeners,
/// and an error of one refuses it. [`Updated`] follows in any case.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Updating {
    /// The fibers of the rows that go or change, and all that unload with them.
    pub stopping: Vec<Fiber>,
}

impl Event for Updating {
    const NAME: &'static str = "loader/updating";
}

impl crate::event::Parallel for Updating {
    type Output = ();
}

/// `loader/updated`: the update that [`Updating`] announced is over.
#[derive(Debug)]
#[non_exhaustive]
pub struct Updated {
    /// Whether its config is now in force.
    pub accepted: bool,
}

impl Event for Updated {
    const NAME: &'static str = "loader/updated";
}

impl crate::event::Emit for Updated {}

impl Loader {
    /// Mounts a loader with no rows, as an effect of `ctx`.
    ///
    /// # Errors
    /// If `ctx` has unloaded.
    #[track_caller]
    pub fn new(ctx: &Context, catalogue: Catalogue) -> Result<Self, KernelError> {
        let fiber = ctx.isolate::<Loaded>().plugin(BoxPlugin::holder("loader".into()));
        let ctx = fiber.context().ok_or(KernelError::Inactive)?;
        let ((jobs, queue), state) = (mpsc::unbounded(), Arc::<Mutex<State>>::default());
        let updater = Updater {
            ctx: ctx.clone(),
            catalogue: Arc::new(catalogue),
            state: state.clone(),
            source: Source::empty(),
            is_loaded: false,
        };
        ctx.spawn(updater.serve(queue)).label("apply config");
        Ok(Self { ctx, jobs, state })
    }

    /// Makes its rows those of `source`, and ends when none is starting or stopping. A row that waits for a service is
    /// no error; see [`pending`](Self::pending).
    ///
    /// # Errors
    /// If the config is not valid, in which case nothing was touched, or a row fails, in which case the earlier rows
    /// are restored.
    pub fn load(
        &self,
        source: Source,
    ) -> impl Future<Output = Result<(), LoadError>> + Send + use<> {
        self.ask(Request::Update(Box::new(|_| source)))
    }

    /// Like [`load`](Self::load), with what `change` makes of the source that was last accepted. Its files are read
    /// again.
    ///
    /// # Errors
    /// Those of [`load`](Self::load).
    pub fn edit<F>(&self, change: F) -> impl Future<Output = Result<(), LoadError>> + Send + use<F>
    where
        F: FnOnce(Source) -> Source + Send + 'static,
    {
        self.ask(Request::Update(Box::new(change)))
    }

    /// Waits for the updates that have been asked for, and until no row is starting or stopping.
    ///
    /// # Errors
    /// If rows are in the failed state.
    pub fn settled(&self) -> impl Future<Output = Result<(), LoadError>> + Send + use<> {
        self.ask(Request::Settle)
    }

    fn ask(&self, request: Request) -> impl Future<Output = Result<(), LoadError>> + Send + use<> {
        let (answer, outcome) = oneshot::channel();
        self.jobs.unbounded_send((request, answer)).ok();
        async { outcome.await.unwrap_or_else(|_| Err(tree::disposed().into())) }
    }

    /// The rows that were last accepted, disabled ones too. [`dump`] prints them.
    pub fn rows(&self) -> Vec<Arc<Row>> {
        self.state.lock().rows.clone()
    }

    /// The fiber of the row with this id, unless that is disabled.
    pub fn fiber(&self, id: &str) -> Option<Fiber> {
        let tree = self.state.lock().tree.clone();
        tree.mounted
            .iter()
            .find(|(wanted, _)| wanted.row.id() == id)
            .map(|(_, fiber)| fiber.clone())
    }

    /// The first sixteen rows that wait for a service, each with why.
    pub fn pending(&self) -> Vec<(Arc<Row>, Diagnosis)> {
        let tree = self.state.lock().tree.clone();
        tree.pending(&self.ctx)
    }

    /// From now on, a row that is left waiting for a service fails its update.
    pub fn refuse_pending(&self) {
        self.state.lock().refuse_pending = true;
    }

    /// The fibers of its rows that are plugins.
    pub fn fibers(&self) -> Vec<Fiber> {
        let tree = self.state.lock().tree.clone();
        tree.mounted
            .iter()
            .filter(|(it, _)| !it.row.carries_rows())
            .map(|(_, fiber)| fiber.clone())
            .collect()
    }

    /// The files that its config is read from, missing ones too.
    pub fn files(&self) -> Vec<PathBuf> {
        self.state.lock().files.keys().cloned().collect()
    }

    /// Unloads all its rows, for good. An update under way ends, and nothing is restored.
    pub fn dispose(&self) -> Settled {
        self.ctx.fiber().dispose()
    }
}

impl Catalogue {
    /// The rows of `source`, as a loader would mount them. It reads files, and changes none.
    ///
    /// # Errors
    /// If a file can't be read or is not a list of rows, or a patch doesn't apply.
    pub fn compose(&self, source: &Source) -> Result<Vec<Arc<Row>>, LoadError> {
        Ok(compose::Composer::new(self, Default::default()).compose(source)?)
    }

    /// Makes all the checks of a loader that need no plugin to run.
    ///
    /// # Errors
    /// If a name is unknown, or config doesn't fit. Where that has an expression, only its fields' names are checked.
    pub fn check(&self, rows: &[Arc<Row>]) -> Result<(), LoadError> {
        plan::Planner { catalogue: &Arc::new(self.clone()), number: 0, running: &|_| None }
            .plan(rows)?;
        Ok(())
    }
}
