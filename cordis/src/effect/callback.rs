use crate::kernel::Undone;
use crate::{BoxFuture, Error, Result};

/// What user code with no value may return: `()`, or a `Result<(), E>`.
#[diagnostic::on_unimplemented(
    message = "nothing would receive this `{Self}`",
    label = "must give `()` or `Result<(), E>`",
    note = "end the body with `;` to discard its value"
)]
pub trait Outcome: 'static {
    fn into_result(self) -> Result<()>;
}

impl Outcome for () {
    #[inline]
    fn into_result(self) -> Result<()> {
        Ok(())
    }
}

impl<E: Into<Error> + 'static> Outcome for Result<(), E> {
    fn into_result(self) -> Result<()> {
        self.map_err(Into::into)
    }
}

/// An async listener, which is cloned for each call. It is asked of `(F,)`, because for `F` itself
/// the compiler would show the message of `Listener` instead of this one.
#[diagnostic::on_unimplemented(
    message = "this async listener captures a value that is not `Clone + Send + Sync`",
    label = "is cloned for each call",
    note = "put what the calls share in an `Arc`, with a `Mutex` inside if they change it"
)]
pub trait Reusable: Clone + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<F: Clone + Send + Sync + 'static> Reusable for (F,) {}

/// A disposer or a timer's callback: a closure with no parameters, sync or async, that returns `()`
/// or a `Result<(), E>`. `M` only tells those forms apart.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a disposer or a timer's callback",
    label = "expected a closure with no parameters",
    note = "write `move || {{ … }}` or `move || async move {{ … }}`, returning `()` or `Result<(), E>`",
    note = "the body given to `ctx.effect` must end with such a closure, which undoes it"
)]
pub trait Callback<M>: Send + 'static {
    /// Runs the synchronous part, and returns the rest.
    #[doc(hidden)]
    fn call(self) -> Result<Option<BoxFuture<'static, Result<()>>>>;
}

#[diagnostic::do_not_recommend]
impl<F, R> Callback<fn() -> R> for F
where
    F: FnOnce() -> R + Send + 'static,
    R: Outcome,
{
    #[inline]
    fn call(self) -> Result<Option<BoxFuture<'static, Result<()>>>> {
        self().into_result().map(|()| None)
    }
}

#[diagnostic::do_not_recommend]
impl<F, Fut> Callback<(Fut,)> for F
where
    F: FnOnce() -> Fut + Send + 'static,
    Fut: Future<Output: Outcome> + Send + 'static,
{
    fn call(self) -> Result<Option<BoxFuture<'static, Result<()>>>> {
        let future = self();
        Ok(Some(Box::pin(async { future.await.into_result() })))
    }
}

/// Runs a callback to its end, given the call of its synchronous part.
pub(super) async fn complete(call: impl FnOnce() -> Undone) -> Result<()> {
    match Error::catch(call)? {
        Some(mut rest) => {
            let contained = |cx: &mut std::task::Context<'_>| {
                let poll = Error::catch(|| Ok(rest.as_mut().poll(cx)));
                poll.unwrap_or_else(|panic| std::task::Poll::Ready(Err(panic)))
            };
            std::future::poll_fn(contained).await
        }
        None => Ok(()),
    }
}
