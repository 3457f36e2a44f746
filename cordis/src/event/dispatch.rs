//! The five modes of dispatch.

use std::sync::Arc;

use futures_util::future::join_all;
use tracing::Instrument;

use super::channel::{List, Snapshot, Subscriber};
use super::listen::{AsyncFn, BailFn, EmitFn, WaterfallFn};
use super::{Bail, Emit, Event, Parallel, Serial, Waterfall};
use crate::context::ListenerFilter;
use crate::scope::ScopeNode;
use crate::util::opaque_debug;
use crate::{BoxFuture, Context, Error, Interrupted, KernelError, Lease, Result, Stage};

/// Each listener of a waterfall runs on the stack of those before it.
const MOST_NESTED: usize = 256;

impl ScopeNode {
    #[inline]
    pub(crate) fn emit<E: Emit>(&self, filter: Option<&ListenerFilter>, event: &E) {
        let Some(listeners) = self.snapshot::<E, EmitFn<E>>() else { return };
        for listener in listeners.iter().filter(|listener| listener.admit(filter)) {
            if let Err(error) =
                listener.span::<E>().in_scope(|| Error::catch(|| listener.function()(event)))
            {
                listener.ctx.load.report(Stage::Listener, listener.site, error);
            }
            listener.called();
        }
    }
}

impl Context {
    /// A context whose dispatches reach only the listeners whose own context passes `filter`, and
    /// the [global](super::Listen::global) ones.
    #[must_use]
    pub fn filter(&self, filter: impl Fn(&Context) -> bool + Send + Sync + 'static) -> Self {
        self.derive(|env| env.filter = Some(Arc::new(filter)))
    }

    /// Whether a dispatch of `E` might reach anyone, such as for when the event is costly to make.
    #[inline]
    pub fn has_listeners<E: Event>(&self) -> bool {
        self.env.scope.has_listeners::<E>()
    }

    /// Calls every listener, now. One's error or panic is reported, and the rest still run.
    #[inline]
    pub fn emit<E: Emit>(&self, event: &E) {
        self.env.scope.emit(self.env.filter.as_ref(), event);
    }

    /// Calls listeners, now, until one answers.
    ///
    /// # Errors
    /// The first listener's that fails, which ends the dispatch.
    pub fn bail<E: Bail>(&self, event: &E) -> Result<Option<E::Output>> {
        let Some(listeners) = self.env.scope.snapshot::<E, BailFn<E>>() else { return Ok(None) };
        let admitted = listeners.iter().filter(|listener| listener.admit(self.env.filter.as_ref()));
        let mut answers = admitted.map(|listener| {
            let answer =
                listener.span::<E>().in_scope(|| Error::catch(|| listener.function()(event)));
            listener.called();
            answer
        });
        answers.find_map(Result::transpose).transpose()
    }

    /// Starts every listener, waits for all, and returns their outputs in listener order.
    ///
    /// # Errors
    /// [`KernelError::Listeners`], with every error, if any listener failed.
    pub async fn parallel<E: Parallel>(&self, event: E) -> Result<Vec<E::Output>, KernelError> {
        let Some(listeners) = self.listeners::<E, AsyncFn<E, E::Output>>() else {
            return Ok(Vec::new());
        };
        let mut calls = Vec::with_capacity(listeners.len());
        for listener in listeners.iter() {
            let event = event.clone();
            calls.push(async move {
                let lease = listener.admit_async(self.env.filter.as_ref())?;
                Some(call::<E, _, _>(listener, lease, || listener.function()(event)).await)
            });
        }
        let (mut outputs, mut errors) = (Vec::new(), Vec::new());
        for result in join_all(calls).await.into_iter().flatten() {
            result.map_or_else(|error| errors.push(error), |output| outputs.push(output));
        }
        if errors.is_empty() { Ok(outputs) } else { Err(KernelError::Listeners(errors)) }
    }

    /// Awaits listeners one by one until one answers.
    ///
    /// # Errors
    /// The first listener's that fails, which ends the dispatch.
    pub async fn serial<E: Serial>(&self, event: E) -> Result<Option<E::Output>> {
        let Some(listeners) = self.listeners::<E, AsyncFn<E, Option<E::Output>>>() else {
            return Ok(None);
        };
        for listener in listeners.iter() {
            let Some(lease) = listener.admit_async(self.env.filter.as_ref()) else { continue };
            let event = event.clone();
            if let Some(answer) =
                call::<E, _, _>(listener, lease, || listener.function()(event)).await?
            {
                return Ok(Some(answer));
            }
        }
        Ok(None)
    }

    /// Nests the listeners around `terminal`, the first outermost. Each may change the event on its
    /// way in and the result on its way out, or skip the rest by not calling [`Next::run`].
    ///
    /// # Errors
    /// Whatever the outermost listener returns, or [`KernelError::TooManyListeners`] past 256.
    pub async fn waterfall<E, Fut>(
        &self,
        event: E,
        terminal: impl FnOnce(E) -> Fut + Send + 'static,
    ) -> Result<E::Output>
    where
        E: Waterfall,
        Fut: Future<Output = Result<E::Output>> + Send + 'static,
    {
        let Some(listeners) = self.listeners::<E, _>() else { return terminal(event).await };
        if listeners.len() > MOST_NESTED {
            return Err(KernelError::TooManyListeners { event: E::NAME, limit: MOST_NESTED }.into());
        }
        let terminal = Box::new(move |event| Box::pin(terminal(event)) as _);
        Next { listeners, position: 0, filter: self.env.filter.clone(), terminal }.run(event).await
    }

    fn listeners<E: Event, C: ?Sized + 'static>(&self) -> Option<Arc<List<C>>> {
        self.env.scope.snapshot::<E, C>().and_then(Snapshot::into_shared)
    }
}

/// Tells a listener that its call is over, even if the dispatch was abandoned.
struct CallEnd<'a, C: ?Sized + Send + Sync>(&'a Subscriber<C>);

impl<C: ?Sized + Send + Sync> Drop for CallEnd<'_, C> {
    fn drop(&mut self) {
        self.0.called();
    }
}

/// Makes one async call under its lease.
async fn call<E: Event, C: ?Sized + Send + Sync, T>(
    listener: &Subscriber<C>,
    lease: Lease,
    start: impl FnOnce() -> BoxFuture<'static, Result<T>>,
) -> Result<T> {
    // In this order the lease is dropped first, so that the end need not wait for it.
    let (_end, lease) = (CallEnd(listener), lease);
    let future = Error::catch(|| Ok(start()))?;
    lease.run(future).instrument(listener.span::<E>()).await.unwrap_or_else(|interrupted| {
        match interrupted {
            Interrupted::Panicked(message) => Err(KernelError::Panicked(message).into()),
            Interrupted::Unloaded => Err(KernelError::Disposed.into()),
        }
    })
}

type Terminal<E> =
    Box<dyn FnOnce(E) -> BoxFuture<'static, Result<<E as Waterfall>::Output>> + Send>;

/// The rest of a waterfall: the later listeners, and then the terminal.
#[must_use = "dropping `next` skips the later listeners and the terminal"]
pub struct Next<E: Waterfall> {
    listeners: Arc<List<WaterfallFn<E>>>,
    position: usize,
    filter: Option<ListenerFilter>,
    terminal: Terminal<E>,
}

opaque_debug!(Next<E: Waterfall>);

impl<E: Waterfall> Next<E> {
    /// Runs the rest with `event`, which may have been changed.
    ///
    /// # Errors
    /// Whatever the rest returns.
    pub async fn run(mut self, event: E) -> Result<E::Output> {
        while let Some(listener) = self.listeners.get(self.position).cloned() {
            self.position += 1;
            if let Some(lease) = listener.admit_async(self.filter.as_ref()) {
                return call::<E, _, _>(&listener, lease, || listener.function()(event, self))
                    .await;
            }
        }
        (self.terminal)(event).await
    }
}
