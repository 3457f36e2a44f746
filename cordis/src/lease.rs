//! Leases: how an unload knows which calls are still in flight.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use event_listener::Event;

use crate::error::panic_message;
use crate::kernel::Frame;
use crate::sync::{AtomicUsize, Ordering::SeqCst};
use crate::util::opaque_debug;

/// Something that callers find, and lease while they use it.
pub(crate) trait Registration: Send + Sync {
    /// Closes its leases and takes it out of where it is found. May be called twice.
    fn hide(&self);

    fn leases(&self) -> &Arc<Leases>;
}

const CLOSED: usize = 1;
const CANCELLED: usize = 2;
const ONE_LEASE: usize = 4;

/// The leases of one registration.
pub(crate) struct Leases {
    state: AtomicUsize,
    changed: Event,
    frame: Frame,
}

impl Leases {
    pub(crate) fn new(frame: Frame) -> Arc<Self> {
        Arc::new(Self { state: AtomicUsize::new(0), changed: Event::new(), frame })
    }

    #[inline]
    pub(crate) fn acquire(self: &Arc<Self>) -> Option<Lease> {
        let open = |state| (state & CLOSED == 0).then_some(state + ONE_LEASE);
        self.state.fetch_update(SeqCst, SeqCst, open).ok().map(|_| Lease(self.clone()))
    }

    /// Refuses further leases, and says whether this call was the one to do so.
    pub(crate) fn close(&self) -> bool {
        self.state.fetch_or(CLOSED, SeqCst) & CLOSED == 0
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.state.load(SeqCst) & CLOSED != 0
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.state.load(SeqCst) < ONE_LEASE
    }

    pub(crate) async fn idle(&self) {
        loop {
            let changed = self.changed.listen();
            if self.is_idle() {
                return;
            }
            changed.await;
        }
    }

    pub(crate) fn cancel(&self) {
        self.state.fetch_or(CANCELLED, SeqCst);
        self.changed.notify(usize::MAX);
    }

    #[inline]
    fn is_cancelled(&self) -> bool {
        self.state.load(SeqCst) & CANCELLED != 0
    }

    /// Runs `work` as code of the registration.
    #[inline]
    fn contain<R>(&self, work: impl FnOnce() -> R) -> Result<R, Interrupted> {
        let outcome = self.frame.enter(|| catch_unwind(AssertUnwindSafe(work)));
        outcome.map_err(|panic| Interrupted::Panicked(panic_message(&*panic)))
    }
}

/// Proof that a registration is in use. See [`Registered::lease`](crate::Registered::lease) and
/// [`Context::lease`](crate::Context::lease).
///
/// Its plugin's unload waits until the lease is dropped or the
/// [deadline](crate::RootBuilder::unload_deadline) passes.
#[must_use = "dropping a lease ends it"]
pub struct Lease(Arc<Leases>);

opaque_debug!(Lease);

/// Why [`Lease::run`] gave no output.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Interrupted {
    /// The unload's deadline passed, and the future was dropped.
    #[error("cancelled because its plugin unloaded")]
    Unloaded,
    /// The future panicked, with this message.
    #[error("panicked: {0}")]
    Panicked(String),
}

impl Lease {
    /// Runs `future` as code of the plugin that made the registration.
    ///
    /// # Errors
    /// If it panics, or outlasts the deadline of that plugin's unload.
    pub async fn run<F: Future>(&self, future: F) -> Result<F::Output, Interrupted> {
        let leases = &*self.0;
        let mut future = pin!(Some(future));
        let mut changed = None;
        poll_fn(|cx| {
            if !leases.is_cancelled()
                && let Some(future) = future.as_mut().as_pin_mut()
                && let Poll::Ready(output) = leases.contain(|| future.poll(cx))?
            {
                return Poll::Ready(Ok(output));
            }
            // While this lease lives, the only change that is announced is a cancel.
            let listener = changed.get_or_insert_with(|| leases.changed.listen());
            if leases.is_cancelled() || Pin::new(listener).poll(cx).is_ready() {
                leases.contain(|| future.set(None))?;
                return Poll::Ready(Err(Interrupted::Unloaded));
            }
            Poll::Pending
        })
        .await
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        let before = self.0.state.fetch_sub(ONE_LEASE, SeqCst);
        if before & CLOSED != 0 && before < 2 * ONE_LEASE {
            self.0.changed.notify(usize::MAX);
        }
    }
}
