//! A future of user code: polled once on the spot, and spawned only if it has to wait.

use std::sync::Arc;
use std::task::{self, Poll, Waker};

use tracing::Span;

use super::{Frame, Kernel};
use crate::sync::Ordering::Relaxed;
use crate::{BoxFuture, Error, Result};

pub(crate) struct Work {
    frame: Frame,
    span: Span,
    future: Option<BoxFuture<'static, Result<()>>>,
}

/// How work ended. `None` if the executor shut down first.
pub(crate) type Ended = Option<Result<()>>;

impl Work {
    pub(crate) fn new(frame: Frame, future: BoxFuture<'static, Result<()>>) -> Self {
        Self { frame, span: Span::none(), future: Some(future) }
    }

    /// Enters `span` for each poll.
    pub(crate) fn in_span(self, span: Span) -> Self {
        Self { span, ..self }
    }

    /// Polls once, here. The caller has entered the runtime.
    pub(super) fn start(&mut self, kernel: &Kernel) -> Poll<Ended> {
        if kernel.executor_gone.load(Relaxed) {
            self.abandon();
            return Poll::Ready(None);
        }
        // Whoever caused this work doesn't wait for it.
        Frame::BOUNDARY.enter(|| self.poll(&mut task::Context::from_waker(Waker::noop()))).map(Some)
    }

    /// Polls once, from any thread.
    pub(super) fn start_entered(&mut self, kernel: &Kernel) -> Poll<Ended> {
        let mut first = Poll::Pending;
        kernel.runtime.enter(&mut || first = self.start(kernel));
        first
    }

    /// Polls once from any thread, and goes on in a task if need be.
    pub(crate) fn launch(
        mut self,
        kernel: &Arc<Kernel>,
        then: impl FnOnce(Ended) + Send + 'static,
    ) {
        match self.start_entered(kernel) {
            Poll::Ready(ended) => then(ended),
            Poll::Pending => self.spawn(kernel, then),
        }
    }

    /// Wraps the future, which must be unfinished.
    pub(super) fn wrap<F>(self, wrap: impl FnOnce(BoxFuture<'static, Result<()>>) -> F) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        Self { future: self.future.map(|future| Box::pin(wrap(future)) as _), ..self }
    }

    /// Runs the future as a task. `then` is called once the future has been dropped, come what may.
    pub(crate) fn spawn(self, kernel: &Arc<Kernel>, then: impl FnOnce(Ended) + Send + 'static) {
        let mut task = Task { work: self, then: Some(then), kernel: kernel.clone() };
        kernel.runtime.spawn(Box::pin(std::future::poll_fn(move |cx| task.poll(cx))));
    }

    fn poll(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<()>> {
        let Some(future) = &mut self.future else { return Poll::Ready(Ok(())) };
        let entered = self.span.enter();
        let result = match self.frame.enter(|| Error::catch(|| Ok(future.as_mut().poll(cx)))) {
            Ok(Poll::Pending) => return Poll::Pending,
            Ok(Poll::Ready(result)) => result,
            Err(panic) => Err(panic),
        };
        drop(entered);
        Poll::Ready(result.and(self.drop_future()))
    }

    fn drop_future(&mut self) -> Result<()> {
        Error::catch(|| {
            self.future = None;
            Ok(())
        })
    }

    fn abandon(&mut self) {
        // The process is ending, and the panic hook has printed whatever went wrong.
        self.drop_future().ok();
    }
}

struct Task<F: FnOnce(Ended)> {
    work: Work,
    then: Option<F>,
    kernel: Arc<Kernel>,
}

impl<F: FnOnce(Ended)> Task<F> {
    fn poll(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
        self.work.poll(cx).map(|result| self.then.take().map_or((), |then| then(Some(result))))
    }
}

impl<F: FnOnce(Ended)> Drop for Task<F> {
    fn drop(&mut self) {
        if let Some(then) = self.then.take() {
            self.kernel.executor_gone.store(true, Relaxed);
            self.work.abandon();
            then(None);
        }
    }
}
