//! Effects: whatever a plugin does that must be undone.

mod callback;
mod listing;
mod steps;
mod task;
mod ticks;
mod timer;

use std::borrow::Cow;
use std::convert::Infallible;
use std::panic::Location;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self as std_task, Poll, ready};

use futures_channel::oneshot::{self, Receiver};

pub use callback::Callback;
pub(crate) use callback::{Outcome, Reusable};
pub use listing::{EffectInfo, EffectKind};
pub use steps::{Staged, Steps};
pub use ticks::Ticks;
pub use timer::{Debounced, Throttle};

use crate::kernel::{Awaited, Frame, Kernel, Kind, Load, Undo};
use crate::util::opaque_debug;
use crate::{Context, Error, KernelError, Result, Stage};

/// The handle of something that a fiber will undo: a listener, a service, a task, a disposer.
///
/// It is undone exactly once: by [`dispose`](Self::dispose), or when its fiber unloads. Dropping the
/// handle undoes nothing.
#[derive(Clone)]
pub struct Effect {
    pub(crate) load: Arc<Load>,
    /// 0 if it was refused.
    pub(crate) id: u64,
}

opaque_debug!(Effect);

impl Effect {
    /// Checks that the effect was made at all.
    ///
    /// # Errors
    /// [`KernelError::Inactive`] if its context no longer registered anything.
    pub fn registered(self) -> Result<Self, KernelError> {
        if self.id == 0 { Err(KernelError::Inactive) } else { Ok(self) }
    }

    /// Names the effect in diagnostics.
    pub fn label(self, label: impl Into<Cow<'static, str>>) -> Self {
        let label = label.into();
        if let Some(entry) = self.load.effects.lock().entries.get_mut(self.id) {
            entry.label = label;
        }
        self
    }

    /// Undoes the effect now. A synchronous disposer has run when this returns; the future ends
    /// when all of the cleanup has.
    pub fn dispose(&self) -> Disposal {
        let mut disposal = Disposal { effect: None, failure: None, change: None };
        let Some((undo, site)) = self.load.take(self.id) else {
            disposal.effect = Some(self.clone());
            return disposal;
        };
        match self.load.undo(self.id, undo, site) {
            Ok(result) => {
                self.load.finish(self.id);
                disposal.failure = result.err().map(|error| {
                    let (sender, receiver) = oneshot::channel();
                    sender.send(Unclaimed::new(&self.load, Stage::Disposer, site, error)).ok();
                    receiver
                });
            }
            Err(later) => {
                let (sender, receiver) = oneshot::channel();
                later.then(move |load, error| {
                    sender.send(Unclaimed::new(load, Stage::Disposer, site, error)).ok();
                });
                (disposal.effect, disposal.failure) = (Some(self.clone()), Some(receiver));
            }
        }
        disposal
    }
}

/// An error on its way to a caller. If the caller has gone, it is reported instead.
pub(crate) struct Unclaimed<E: Into<Error> = Error> {
    pub(crate) kernel: Arc<Kernel>,
    pub(crate) plugin: Arc<str>,
    pub(crate) stage: Stage,
    pub(crate) site: &'static Location<'static>,
    pub(crate) error: Option<E>,
}

impl Unclaimed {
    fn new(load: &Arc<Load>, stage: Stage, site: &'static Location<'static>, error: Error) -> Self {
        let (kernel, plugin) = (load.kernel.clone(), load.name.clone());
        Self { kernel, plugin, stage, site, error: Some(error) }
    }
}

impl<E: Into<Error>> Unclaimed<E> {
    pub(crate) fn claim(mut self) -> Result<(), E> {
        self.error.take().map_or(Ok(()), Err)
    }
}

impl<E: Into<Error>> Drop for Unclaimed<E> {
    fn drop(&mut self) {
        if let Some(error) = self.error.take() {
            self.kernel.report(&self.plugin, self.stage, self.site, error.into());
        }
    }
}

/// Waits until an [`Effect`] has been undone. Dropping it abandons the wait, never the cleanup.
///
/// It fails with the disposer's error, which is otherwise reported, and at once with
/// [`KernelError::Deadlock`] if the cleanup is waiting for the code that awaits it.
pub struct Disposal {
    /// `None` once it is known to be gone.
    effect: Option<Effect>,
    failure: Option<Receiver<Unclaimed>>,
    change: Option<Receiver<()>>,
}

opaque_debug!(Disposal);

impl Future for Disposal {
    type Output = Result<(), KernelError>;

    fn poll(self: Pin<&mut Self>, cx: &mut std_task::Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        while let Some(effect) = &this.effect {
            if let Some(change) = &mut this.change {
                ready!(Pin::new(change).poll(cx)).ok();
            }
            let mut effects = effect.load.effects.lock();
            let Some(kind) = effects.entries.get_mut(effect.id).map(|entry| entry.kind) else {
                drop(effects);
                this.effect = None;
                break;
            };
            this.change = Some(effects.waiters.subscribe());
            drop(effects);
            if effect.waits_for_caller(kind) {
                return Poll::Ready(Err(KernelError::Deadlock));
            }
        }
        let failure = this.failure.take().and_then(|mut failure| failure.try_recv().ok()?);
        Poll::Ready(failure.map_or(Ok(()), Unclaimed::claim).map_err(KernelError::Disposer))
    }
}

impl Effect {
    fn waits_for_caller(&self, kind: Kind) -> bool {
        let kernel = &self.load.kernel;
        match kind {
            Kind::Plugin(fiber) => kernel.graph.lock().waits_for_caller(Awaited::Fiber(fiber)),
            Kind::Service(id) => kernel.graph.lock().waits_for_caller(Awaited::Release(id)),
            _ => {
                let callers = Frame::callers(Arc::as_ptr(kernel));
                let mut own = callers.iter().filter_map(|frame| frame.effect_in(&self.load));
                own.any(|caller| self.load.effects.lock().is_within(caller, self.id))
            }
        }
    }
}

/// Removes a busy entry whose body failed or panicked.
struct Reservation<'a>(&'a Arc<Load>, u64);

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.0.finish(self.1);
    }
}

impl Context {
    /// Runs `body` now, and the disposer that it returns when the effect is undone.
    ///
    /// Disposers run in reverse order of registration, each finishing before the next starts.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> cordis::Result<()> {
    /// # use std::sync::{Arc, atomic::{AtomicBool, Ordering::SeqCst}};
    /// let root = cordis::Root::tokio();
    /// let lamp = Arc::new(AtomicBool::new(false));
    /// root.effect(|| {
    ///     let lamp = lamp.clone();
    ///     lamp.store(true, SeqCst);
    ///     move || lamp.store(false, SeqCst)
    /// });
    /// root.shutdown().await?;
    /// assert!(!lamp.load(SeqCst));
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn effect<D: Callback<M>, M>(&self, body: impl FnOnce() -> D) -> Effect {
        let Ok(effect) = self.try_effect(|| Ok::<_, Infallible>(body()));
        effect
    }

    /// Like [`effect`](Self::effect), for a body that can fail.
    ///
    /// # Errors
    /// That of `body`. No effect is left.
    #[track_caller]
    pub fn try_effect<D: Callback<M>, M, E>(
        &self,
        body: impl FnOnce() -> Result<D, E>,
    ) -> Result<Effect, E> {
        self.register(Kind::Custom, "effect", |_| body().map(undo_by))
    }

    /// Runs `disposer` when the effect is undone: an [`effect`](Self::effect) with no body.
    #[track_caller]
    pub fn defer<M>(&self, disposer: impl Callback<M>) -> Effect {
        self.effect(|| disposer)
    }

    /// The effect belongs to the load before `body` starts, so an unload waits for `body` to end.
    #[track_caller]
    pub(crate) fn register<E>(
        &self,
        kind: Kind,
        label: impl Into<Cow<'static, str>>,
        body: impl FnOnce(u64) -> Result<Undo, E>,
    ) -> Result<Effect, E> {
        let id = self.load.add(kind, label, Location::caller(), None).unwrap_or(0);
        if id != 0 {
            let reservation = Reservation(&self.load, id);
            let undo = body(id)?;
            std::mem::forget(reservation);
            self.load.commit(id, undo);
        }
        Ok(Effect { load: self.load.clone(), id })
    }
}

fn undo_by<M>(disposer: impl Callback<M>) -> Undo {
    Undo::Call(Box::new(move || disposer.call()))
}
