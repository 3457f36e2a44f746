//! Cooperative cancellation for any executor.

use std::fmt;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use event_listener::Event;
use futures_util::future::{Either, select};
use smallvec::SmallVec;

use crate::sync::{AtomicBool, Ordering::SeqCst};

/// A signal that work should stop. Clones share it.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let turn = cordis::CancelToken::new();
/// let call = turn.child();
/// turn.cancel();
/// assert_eq!(call.until_cancelled(std::future::pending::<()>()).await, None);
/// # }
/// ```
#[derive(Clone, Default)]
pub struct CancelToken(Arc<Signal>);

#[derive(Default)]
struct Signal {
    cancelled: AtomicBool,
    event: Event,
    parent: Option<CancelToken>,
}

impl CancelToken {
    /// A token that is not cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// A token that is cancelled with this one, and can also be cancelled alone.
    pub fn child(&self) -> Self {
        Self(Arc::new(Signal { parent: Some(self.clone()), ..Signal::default() }))
    }

    /// Cancels this token and its children.
    pub fn cancel(&self) {
        if !self.0.cancelled.swap(true, SeqCst) {
            self.0.event.notify(usize::MAX);
        }
    }

    /// Whether this token or an ancestor was cancelled.
    pub fn is_cancelled(&self) -> bool {
        self.lineage().any(|signal| signal.cancelled.load(SeqCst))
    }

    /// Ends when the token is cancelled.
    pub async fn cancelled(&self) {
        let mut listeners: SmallVec<[_; 2]> =
            self.lineage().map(|signal| signal.event.listen()).collect();
        std::future::poll_fn(|cx| {
            let cancelled = self.is_cancelled()
                || listeners.iter_mut().any(|listener| Pin::new(listener).poll(cx).is_ready());
            if cancelled { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    /// The output of `future`, or `None` if the token is cancelled before or while it waits.
    pub async fn until_cancelled<F: Future>(&self, future: F) -> Option<F::Output> {
        if self.is_cancelled() {
            return None;
        }
        match select(pin!(future), pin!(self.cancelled())).await {
            Either::Left((output, _)) => Some(output),
            Either::Right(_) => None,
        }
    }

    fn lineage(&self) -> impl Iterator<Item = &Signal> {
        std::iter::successors(Some(&*self.0), |signal| signal.parent.as_ref().map(|p| &*p.0))
    }
}

impl fmt::Debug for CancelToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CancelToken").field("cancelled", &self.is_cancelled()).finish()
    }
}
