//! The owner of a kernel.

use std::ops::Deref;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use crate::kernel::Kernel;
use crate::util::opaque_debug;
use crate::{Context, Report, Runtime, Settled};

/// Owns a kernel, and is its first [`Context`]. Two roots share nothing.
///
/// Dropping it unloads every plugin: synchronous disposers run at once, async ones go on in the
/// background for as long as the executor lives, and setups and steps still in progress are
/// cancelled. To know that cleanup has ended, await [`shutdown`](Self::shutdown).
#[derive(Debug)]
pub struct Root(Context);

impl Root {
    /// A kernel on `runtime`, with default settings.
    #[track_caller]
    pub fn new(runtime: impl Runtime) -> Self {
        Self::builder(runtime).build()
    }

    /// A kernel on the current Tokio executor, with default settings.
    ///
    /// # Panics
    /// Outside a Tokio executor.
    #[cfg(feature = "tokio")]
    #[track_caller]
    pub fn tokio() -> Self {
        Self::new(crate::TokioRuntime::new(tokio::runtime::Handle::current()))
    }

    /// Settings for a kernel on `runtime`.
    pub fn builder(runtime: impl Runtime) -> RootBuilder {
        RootBuilder {
            runtime: Arc::new(runtime),
            sink: Box::new(|report| tracing::error!("{report}")),
            unload_deadline: Duration::from_secs(10),
        }
    }

    /// Undoes all of the root's effects, and so unloads every plugin. It starts at once; the
    /// future ends when it is done. The root can then be used again.
    pub fn shutdown(&self) -> Settled {
        self.0.fiber().dispose()
    }
}

impl Deref for Root {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.0
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        let kernel = self.0.kernel();
        kernel.dropped.cancel();
        kernel.apply(|graph| graph.dispose(self.0.load.fiber));
    }
}

/// The settings of a [`Root`].
#[must_use]
pub struct RootBuilder {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) sink: Box<dyn Fn(Report) + Send + Sync>,
    pub(crate) unload_deadline: Duration,
}

opaque_debug!(RootBuilder);

impl RootBuilder {
    /// Where errors go that have no caller: those of setups, disposers, tasks and `emit`
    /// listeners. The default logs them with `tracing`.
    pub fn on_report(mut self, sink: impl Fn(Report) + Send + Sync + 'static) -> Self {
        self.sink = Box::new(sink);
        self
    }

    /// How long an unload waits for calls in flight before it cancels them, and for a disposer
    /// before it reports it as overdue. The default is 10 seconds.
    pub fn unload_deadline(mut self, deadline: Duration) -> Self {
        self.unload_deadline = deadline;
        self
    }

    /// Starts the kernel.
    #[track_caller]
    pub fn build(self) -> Root {
        Root(Kernel::start(self, Location::caller()))
    }
}
