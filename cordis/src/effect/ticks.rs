use std::convert::Infallible;
use std::time::Duration;

use super::undo_by;
use crate::kernel::Kind;
use crate::util::opaque_debug;
use crate::{CancelToken, Context, Effect, KernelError};

/// An interval to wait on, made by [`Context::ticks`]. Dropping it undoes its effect.
pub struct Ticks {
    ctx: Context,
    period: Duration,
    /// The next tick, by the runtime's clock.
    due: Duration,
    stopped: CancelToken,
    effect: Effect,
}

opaque_debug!(Ticks);

impl Ticks {
    /// Waits for the next tick. Ticks that passed meanwhile count as one, which comes at once.
    /// Dropping the future loses no tick.
    ///
    /// # Errors
    /// [`KernelError::Disposed`] as soon as the effect is undone or the load
    /// [is stale](Context::is_stale).
    pub async fn tick(&mut self) -> Result<(), KernelError> {
        let runtime = self.ctx.runtime();
        let sleep = self.ctx.sleep(self.due.saturating_sub(runtime.elapsed()));
        let Some(slept) = self.stopped.until_cancelled(sleep).await else {
            // As a sleep does, so that a loop which ignores the error can't spin.
            runtime.yield_now().await;
            return Err(KernelError::Disposed);
        };
        slept?;
        let now = runtime.elapsed().max(self.due);
        self.due = now.saturating_add(rest_of(self.period, now - self.due));
        Ok(())
    }

    /// The timer behind the ticks.
    pub fn effect(&self) -> &Effect {
        &self.effect
    }
}

impl Drop for Ticks {
    fn drop(&mut self) {
        self.effect.dispose();
    }
}

/// How long it is to the next tick, when an earlier one was `since` ago.
pub(super) fn rest_of(period: Duration, since: Duration) -> Duration {
    period - Duration::from_nanos_u128(since.as_nanos() % period.as_nanos())
}

impl Context {
    /// An [`interval`](Self::interval) for a loop to wait on. The first tick is one `period` after
    /// this call.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> cordis::Result<()> {
    /// let root = cordis::Root::tokio();
    /// let mut ticks = root.ticks(Duration::from_millis(1));
    /// ticks.tick().await?;
    /// root.shutdown().await?;
    /// assert!(ticks.tick().await.is_err());
    /// # Ok(()) }
    /// ```
    #[must_use]
    #[track_caller]
    pub fn ticks(&self, period: Duration) -> Ticks {
        let (period, stopped) = (period.max(Duration::from_nanos(1)), CancelToken::new());
        let stop = stopped.clone();
        let undo = undo_by(move || stop.cancel());
        let Ok(effect) = self.register(Kind::Timer, "ticks", |_| Ok::<_, Infallible>(undo));
        if effect.id == 0 {
            stopped.cancel();
        }
        let due = self.runtime().elapsed().saturating_add(period);
        Ticks { ctx: self.clone(), period, due, stopped, effect }
    }
}
