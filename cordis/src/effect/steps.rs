use std::convert::Infallible;
use std::panic::Location;
use std::sync::Arc;

use futures_channel::oneshot::{self, Receiver};

use super::callback::complete;
use super::{Unclaimed, undo_by};
use crate::kernel::{Frame, Kind, Undone, Work};
use crate::sync::Mutex;
use crate::util::opaque_debug;
use crate::{BoxFuture, Callback, CancelToken, Context, Effect, Error, KernelError, Result, Stage};

/// Collects the disposers of an effect that is made in steps. See [`Context::effect_in_steps`].
pub struct Steps {
    effect: Effect,
    shared: Arc<Shared>,
    site: &'static Location<'static>,
}

opaque_debug!(Steps);

type Disposer = Box<dyn FnOnce() -> Undone + Send>;

struct Shared {
    /// `None` once they have all run.
    disposers: Mutex<Option<Vec<Disposer>>>,
    /// The effect is being undone.
    stop: CancelToken,
    /// The body has reached the end of a step since then, or the root was dropped.
    stopped: CancelToken,
}

impl Shared {
    /// The newest disposer. When there is none, no more are kept.
    fn pop(&self) -> Option<Disposer> {
        let mut disposers = self.disposers.lock();
        disposers.take_if(|left| left.is_empty());
        disposers.as_mut()?.pop()
    }
}

impl Steps {
    /// Ends a step, and keeps `disposer` to undo it. If the effect is being undone, the future
    /// never ends and the body is dropped, so that no further step starts.
    ///
    /// If these steps have outlived their effect, `disposer` runs at once.
    #[must_use = "await this, so that the body can stop here"]
    pub fn defer<M: 'static>(&self, disposer: impl Callback<M>) -> impl Future<Output = ()> + Send {
        let mut disposers = self.shared.disposers.lock();
        if let Some(kept) = &mut *disposers {
            kept.push(Box::new(|| disposer.call()));
        } else {
            drop(disposers);
            let begun = Error::catch(|| disposer.call());
            self.effect.clone().clean_up(self.site, complete(|| begun), || ());
        }
        async {
            if self.shared.stop.is_cancelled() {
                self.shared.stopped.cancel();
                std::future::pending::<()>().await;
            }
        }
    }

    /// Ends a step whose disposer is another effect. That effect leaves its own place in the
    /// fiber's order, and is undone at this one.
    #[must_use = "await this, so that the body can stop here"]
    pub fn adopt(&self, effect: Effect) -> impl Future<Output = ()> + Send {
        let Effect { load, id } = &self.effect;
        let mut effects = load.effects.lock();
        if Arc::ptr_eq(load, &effect.load)
            && !effects.is_within(*id, effect.id)
            && let Some(entry) = effects.entries.get_mut(effect.id)
        {
            entry.adopter = *id;
        }
        drop(effects);
        self.defer(move || effect.dispose())
    }
}

/// The undoing of all steps.
struct Rollback {
    shared: Arc<Shared>,
    effect: Effect,
    site: &'static Location<'static>,
}

impl Rollback {
    /// Runs the disposers, newest first. The first error is returned, and later ones are reported.
    async fn run(self, body_ended: Receiver<Infallible>) -> Result<()> {
        body_ended.await.ok();
        let mut outcome = Ok(());
        while let Some(disposer) = self.shared.pop() {
            match complete(disposer).await {
                Err(error) if outcome.is_err() => self.report(error),
                Err(error) => outcome = Err(error),
                Ok(()) => {}
            }
        }
        outcome
    }

    fn report(&self, error: Error) {
        self.effect.load.report(Stage::Disposer, self.site, error);
    }
}

impl Drop for Rollback {
    /// Disposers are left only if the executor has shut down. The synchronous ones can still run.
    fn drop(&mut self) {
        while let Some(disposer) = self.shared.pop() {
            Error::catch(|| disposer().map(drop)).unwrap_or_else(|error| self.report(error));
        }
    }
}

/// An effect whose body may still be running. Awaiting it gives the effect once the body has
/// ended, or the body's error, which is otherwise reported.
pub struct Staged {
    effect: Effect,
    failure: Receiver<Unclaimed>,
}

opaque_debug!(Staged);

impl Staged {
    /// The effect, which can be disposed before its body has ended.
    pub fn effect(&self) -> &Effect {
        &self.effect
    }
}

impl IntoFuture for Staged {
    type Output = Result<Effect>;
    type IntoFuture = BoxFuture<'static, Result<Effect>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async {
            self.failure.await.map_or(Ok(()), Unclaimed::claim)?;
            self.effect.registered().map_err(KernelError::into)
        })
    }
}

impl Context {
    /// An effect with an async body, which yields a disposer after each of its steps. It starts at
    /// once.
    ///
    /// If the body fails, the steps so far are undone in reverse. If the effect is undone
    /// meanwhile, the step in progress ends, no further step starts, and all are undone.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let root = cordis::Root::tokio();
    /// let staged = root.effect_in_steps(|steps| async move {
    ///     println!("connected");
    ///     steps.defer(|| println!("disconnected")).await;
    ///     Err("the login failed".into())
    /// });
    /// assert_eq!(staged.await.unwrap_err().to_string(), "the login failed");
    /// # }
    /// ```
    #[track_caller]
    pub fn effect_in_steps<Fut>(&self, body: impl FnOnce(Steps) -> Fut + Send + 'static) -> Staged
    where
        Fut: Future<Output = Result<()>> + Send + 'static,
    {
        let site = Location::caller();
        let stopped = self.kernel().dropped.child();
        let disposers = Mutex::new(Some(Vec::new()));
        let shared = Arc::new(Shared { disposers, stop: CancelToken::new(), stopped });
        let (running, body_ended) = oneshot::channel::<Infallible>();
        let Ok(effect) = self.register(Kind::Custom, "effect", |id| {
            let (shared, effect) = (shared.clone(), Effect { load: self.load.clone(), id });
            Ok::<_, Infallible>(undo_by(move || {
                shared.stop.cancel();
                Rollback { shared, effect, site }.run(body_ended)
            }))
        });
        let (sender, failure) = oneshot::channel();
        if effect.id != 0 {
            let steps = Steps { effect: effect.clone(), shared: shared.clone(), site };
            let (stopped, own) = (shared.stopped.clone(), effect.clone());
            let run = async move { stopped.until_cancelled(body(steps)).await.unwrap_or(Ok(())) };
            let frame = Frame::effect(&self.load, effect.id);
            Work::new(frame, Box::pin(run)).launch(self.kernel(), move |ended| {
                drop(running);
                if let Some(Err(error)) = ended {
                    let error = Unclaimed::new(&own.load, Stage::Setup, site, error);
                    let disposal = own.dispose();
                    own.clean_up(site, async { Ok(disposal.await?) }, move || {
                        drop(sender.send(error))
                    });
                }
            });
        }
        Staged { effect, failure }
    }
}

impl Effect {
    /// Runs a `cleanup` that has no caller, reports its failure, and calls `then`.
    fn clean_up(
        self,
        site: &'static Location<'static>,
        cleanup: impl Future<Output = Result<()>> + Send + 'static,
        then: impl FnOnce() + Send + 'static,
    ) {
        let undo = Work::new(Frame::BOUNDARY, Box::pin(cleanup));
        undo.launch(&self.load.kernel.clone(), move |ended| {
            if let Some(Err(error)) = ended {
                self.load.report(Stage::Disposer, site, error);
            }
            then();
        });
    }
}
