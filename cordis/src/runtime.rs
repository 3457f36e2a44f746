//! What the kernel needs from its host.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, SystemTime};

use futures_channel::oneshot;
use futures_util::future::{Either, select};

use crate::{Error, KernelError, Result};

/// A boxed future that can move between threads.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Tasks, clocks and randomness, supplied by the host.
///
/// Plugins that take these from [`Context::runtime`](crate::Context::runtime) run on any executor,
/// and in virtual time under test.
pub trait Runtime: Send + Sync + 'static {
    /// Runs `task` to its end. Dropping a task unfinished tells the kernel that the executor has
    /// shut down.
    #[track_caller]
    fn spawn(&self, task: BoxFuture<'static, ()>);

    /// Runs `work` where it may block.
    #[track_caller]
    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>);

    /// A future that ends `duration` after this call.
    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()>;

    /// Monotonic time since some fixed moment.
    fn elapsed(&self) -> Duration;

    /// The time of day.
    fn now(&self) -> SystemTime;

    /// A random number that outsiders can't predict.
    fn random(&self) -> u64;

    /// Calls `work` in whatever thread-local context the executor's futures need. The kernel polls
    /// setups and disposers once on the thread that caused them, inside this call.
    fn enter(&self, work: &mut dyn FnMut()) {
        work();
    }

    /// Whether the current thread may run setups and disposers. If not, the kernel spawns them.
    fn may_run_inline(&self) -> bool {
        true
    }
}

/// So that a runtime can be shared, such as between two roots.
impl<R: Runtime + ?Sized> Runtime for Arc<R> {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        R::spawn(self, task);
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        R::spawn_blocking(self, work);
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        R::sleep(self, duration)
    }

    fn elapsed(&self) -> Duration {
        R::elapsed(self)
    }

    fn now(&self) -> SystemTime {
        R::now(self)
    }

    fn random(&self) -> u64 {
        R::random(self)
    }

    fn enter(&self, work: &mut dyn FnMut()) {
        R::enter(self, work);
    }

    fn may_run_inline(&self) -> bool {
        R::may_run_inline(self)
    }
}

impl dyn Runtime {
    /// Runs `work` where it may block, and returns its value. Dropping the future doesn't stop it.
    ///
    /// # Errors
    /// If `work` panics, or the executor shuts down first.
    #[track_caller]
    pub fn blocking<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> T + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.spawn_blocking(Box::new(move || drop(sender.send(Error::catch(|| Ok(work()))))));
        async move { receiver.await.unwrap_or_else(|_| Err(KernelError::Disposed.into())) }
    }

    /// Lets other tasks run, once.
    pub fn yield_now(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut yielded = false;
        std::future::poll_fn(move |cx| {
            if std::mem::replace(&mut yielded, true) {
                return Poll::Ready(());
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        })
    }

    /// The output of `future`, or `None` if `limit` passes first. A future that is ready at once
    /// costs no timer.
    pub async fn timeout<F: Future>(&self, limit: Duration, future: F) -> Option<F::Output> {
        match select(pin!(future), pin!(async { self.sleep(limit).await })).await {
            Either::Left((output, _)) => Some(output),
            Either::Right(_) => None,
        }
    }
}

#[cfg(feature = "tokio")]
pub use on_tokio::TokioRuntime;

#[cfg(feature = "tokio")]
mod on_tokio {
    use std::hash::{BuildHasher, RandomState};
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    use std::time::{Duration, SystemTime};

    use tokio::runtime::Handle;
    use tokio::time::Instant;

    use super::{BoxFuture, Runtime};

    /// The [`Runtime`] of a Tokio executor, which must have its timer enabled.
    #[derive(Debug)]
    pub struct TokioRuntime {
        handle: Handle,
        started: Instant,
        /// A hasher keyed by the OS, over a counter: unpredictable without a system call each time.
        key: RandomState,
        drawn: AtomicU64,
    }

    impl TokioRuntime {
        /// Uses the executor behind `handle`.
        pub fn new(handle: Handle) -> Self {
            let started = {
                let _entered = handle.enter();
                Instant::now()
            };
            Self { handle, started, key: RandomState::new(), drawn: AtomicU64::new(0) }
        }

        /// Uses the executor that the caller runs on, if it is Tokio.
        pub fn current() -> Option<Self> {
            Handle::try_current().ok().map(Self::new)
        }
    }

    impl Runtime for TokioRuntime {
        fn spawn(&self, task: BoxFuture<'static, ()>) {
            self.handle.spawn(task);
        }

        fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
            self.handle.spawn_blocking(work);
        }

        fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
            let _entered = self.handle.enter();
            Box::pin(tokio::time::sleep(duration))
        }

        fn elapsed(&self) -> Duration {
            self.started.elapsed()
        }

        fn now(&self) -> SystemTime {
            SystemTime::now()
        }

        fn random(&self) -> u64 {
            self.key.hash_one(self.drawn.fetch_add(1, Relaxed))
        }

        fn enter(&self, work: &mut dyn FnMut()) {
            // Tokio's context is gone in a thread-local's destructor, and entering it would panic.
            let gone = Handle::try_current().is_err_and(|error| error.is_thread_local_destroyed());
            let _entered = (!gone).then(|| self.handle.enter());
            work();
        }
    }
}
