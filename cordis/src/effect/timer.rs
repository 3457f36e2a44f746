use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;

use super::callback::complete;
use super::ticks::rest_of;
use crate::kernel::Kind;
use crate::sync::Mutex;
use crate::util::opaque_debug;
use crate::{Callback, Context, Effect, Error, KernelError, Stage};

impl Context {
    /// Calls `callback` once after `delay`, unless the effect is undone first.
    #[track_caller]
    pub fn timeout<M: 'static>(&self, delay: Duration, callback: impl Callback<M>) -> Effect {
        let due = self.runtime().sleep(delay);
        self.spawn_as(Kind::Timer, "timeout", async {
            due.await;
            complete(|| callback.call()).await
        })
    }

    /// Calls `callback` after each `period`. Calls never overlap, and ticks that pass during one
    /// are skipped. An error is reported, and the interval goes on.
    #[track_caller]
    pub fn interval<M: 'static>(
        &self,
        period: Duration,
        callback: impl Callback<M> + Clone,
    ) -> Effect {
        let period = period.max(Duration::from_nanos(1));
        let (load, site) = (self.load.clone(), Location::caller());
        let (started, mut tick) = (self.runtime().elapsed(), self.runtime().sleep(period));
        self.spawn_as(Kind::Timer, "interval", async move {
            let runtime = &load.kernel.runtime;
            loop {
                tick.await;
                let callback = callback.clone();
                if let Err(error) = complete(|| callback.call()).await {
                    load.report(Stage::Task, site, error);
                }
                tick = runtime.sleep(rest_of(period, runtime.elapsed().saturating_sub(started)));
            }
            #[allow(unreachable_code, reason = "it gives the task its type")]
            Ok::<(), Error>(())
        })
    }

    /// Ends after `duration`, counted from this call.
    ///
    /// # Errors
    /// [`KernelError::Disposed`] as soon as the load [is stale](Self::is_stale), so that a sleeping
    /// setup, listener or task doesn't hold up the unload.
    pub fn sleep(
        &self,
        duration: Duration,
    ) -> impl Future<Output = Result<(), KernelError>> + Send + use<> {
        let (stale, due) = (self.stale(), self.runtime().sleep(duration));
        let others_first = self.runtime().yield_now();
        async move {
            match futures_util::future::select(std::pin::pin!(stale), due).await {
                futures_util::future::Either::Left(_) => {
                    // Else a loop that ignores the error would spin, and its task could not be dropped.
                    others_first.await;
                    Err(KernelError::Disposed)
                }
                futures_util::future::Either::Right(_) => Ok(()),
            }
        }
    }

    /// A function that calls `callback` once `delay` has passed since it was last called, with that
    /// call's value.
    #[track_caller]
    pub fn debounce<T: Send + 'static>(
        &self,
        delay: Duration,
        callback: impl Fn(T) + Send + Sync + 'static,
    ) -> Debounced<T> {
        self.rate_limit(delay, None, Arc::new(callback))
    }

    /// A function that calls `callback` at once if `period` has passed since it last did. `mode`
    /// says what becomes of the calls in between.
    #[track_caller]
    pub fn throttle<T: Send + 'static>(
        &self,
        period: Duration,
        mode: Throttle,
        callback: impl Fn(T) + Send + Sync + 'static,
    ) -> Debounced<T> {
        self.rate_limit(period, Some(mode), Arc::new(callback))
    }

    #[track_caller]
    fn rate_limit<T: Send + 'static>(
        &self,
        period: Duration,
        throttle: Option<Throttle>,
        callback: Arc<dyn Fn(T) + Send + Sync>,
    ) -> Debounced<T> {
        let state = State { callback: Some(callback), held: None, due: None, wake: None };
        let limiter = Arc::new(Limiter {
            state: Mutex::new(state),
            period,
            throttle,
            ctx: self.clone(),
            site: Location::caller(),
        });
        let effect = self.spawn_as(Kind::Timer, "rate limit", Timer(limiter.clone()).run());
        Debounced { limiter, effect }
    }
}

/// What [`Context::throttle`] does with calls that come too soon.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Throttle {
    /// The latest one runs at the end of the period.
    Trailing,
    /// They are dropped.
    LeadingOnly,
}

/// A debounced or throttled function. Once its effect is undone it does nothing, and a call that
/// was held back is dropped.
pub struct Debounced<T> {
    limiter: Arc<Limiter<T>>,
    effect: Effect,
}

opaque_debug!(Debounced<T>);

impl<T> Clone for Debounced<T> {
    fn clone(&self) -> Self {
        Self { limiter: self.limiter.clone(), effect: self.effect.clone() }
    }
}

struct Limiter<T> {
    state: Mutex<State<T>>,
    period: Duration,
    /// `None` to debounce.
    throttle: Option<Throttle>,
    ctx: Context,
    site: &'static Location<'static>,
}

struct State<T> {
    /// `None` once the timer is gone.
    callback: Option<Arc<dyn Fn(T) + Send + Sync>>,
    held: Option<T>,
    /// The callback may not run before this.
    due: Option<Duration>,
    /// Dropped to wake the idle timer.
    wake: Option<oneshot::Sender<()>>,
}

impl<T> Debounced<T> {
    /// Passes `value` to the callback now, later or never.
    pub fn call(&self, value: T) {
        let Effect { load, id } = &self.effect;
        if load.effects.lock().entries.get_mut(*id).is_none_or(|entry| entry.undo.is_none()) {
            return;
        }
        let limiter = &*self.limiter;
        let now = limiter.ctx.runtime().elapsed();
        let mut state = limiter.state.lock();
        let rested = state.due.is_none_or(|due| due <= now);
        if rested || limiter.throttle.is_none() {
            state.due = Some(now.saturating_add(limiter.period));
        }
        match limiter.throttle {
            Some(_) if rested => {
                let superseded = state.held.take();
                drop(state);
                drop(superseded);
                limiter.fire(value);
            }
            Some(Throttle::LeadingOnly) => drop(state),
            Some(Throttle::Trailing) | None => {
                let replaced = (state.held.replace(value), state.wake.take());
                drop(state);
                drop(replaced);
            }
        }
    }

    /// The timer behind this function.
    pub fn effect(&self) -> &Effect {
        &self.effect
    }
}

impl<T> Limiter<T> {
    fn fire(&self, value: T) {
        let Some(callback) = self.state.lock().callback.clone() else { return };
        let called = Error::catch(|| {
            callback(value);
            Ok(())
        });
        called.unwrap_or_else(|panic| self.ctx.load.report(Stage::Task, self.site, panic));
    }
}

/// The task that runs held calls. Dropping it releases the callback and the held value.
struct Timer<T>(Arc<Limiter<T>>);

impl<T> Timer<T> {
    async fn run(self) {
        let limiter = &*self.0;
        let runtime = limiter.ctx.runtime();
        loop {
            let now = runtime.elapsed();
            let (wake, woken) = oneshot::channel();
            let (wait, value) = {
                let mut state = limiter.state.lock();
                state.wake = Some(wake);
                let wait = state.held.as_ref().and(state.due).map(|due| due.saturating_sub(now));
                let value = state.held.take_if(|_| wait == Some(Duration::ZERO));
                if value.is_some() {
                    state.due = Some(now.saturating_add(limiter.period));
                }
                (wait, value)
            };
            match (value, wait) {
                (Some(value), _) => limiter.fire(value),
                (None, Some(wait)) => runtime.sleep(wait).await,
                (None, None) => drop(woken.await),
            }
        }
    }
}

impl<T> Drop for Timer<T> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        let released = (state.callback.take(), state.held.take());
        drop(state);
        drop(released);
    }
}
