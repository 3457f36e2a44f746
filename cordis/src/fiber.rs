//! The handle of a mounted plugin, and the events of its life.

use std::fmt;
use std::panic::Location;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use futures_channel::oneshot::{self, Receiver};
use futures_util::FutureExt;
use serde::Serialize;
use serde_json::Value;

use crate::effect::Unclaimed;
use crate::event::{Emit, Waterfall};
use crate::kernel::{FiberId, Frame, Kernel, Settlement, Work};
use crate::plugin::raw_config;
use crate::util::opaque_debug;
use crate::{BoxFuture, Context, Effect, Error, Event, KernelError, Stage};

/// Where a fiber is in its life. It is *settled* when neither loading nor unloading.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FiberState {
    /// Waiting for a service.
    Pending,
    /// Its setup is running.
    Loading,
    /// Its setup succeeded, and its services are visible.
    Active,
    /// Its effects are being undone.
    Unloading,
    /// Its setup failed. It loads again on a restart, an update or a change of provider.
    Failed,
    /// Gone for good.
    Disposed,
}

/// One mounting of a plugin. Dropping the handle changes nothing.
///
/// Awaiting it gives its state once it has settled, if only as pending, or its error if it failed.
///
/// ```
/// # use cordis::{Context, FiberState, Result};
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// let root = cordis::Root::tokio();
/// let fiber = root.plugin(|ctx: Context| async move {
///     ctx.defer(|| println!("unloading"));
///     Ok(())
/// });
/// assert_eq!(fiber.settled().await?, FiberState::Active);
/// assert_eq!(fiber.restart().await?, FiberState::Active);
/// assert_eq!(fiber.dispose().await?, FiberState::Disposed);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Fiber {
    pub(crate) kernel: Arc<Kernel>,
    pub(crate) id: FiberId,
}

impl Fiber {
    pub(crate) fn new(kernel: Arc<Kernel>, id: FiberId) -> Self {
        Self { kernel, id }
    }

    /// Its state now.
    pub fn state(&self) -> FiberState {
        self.kernel.graph.lock().get(self.id).map_or(FiberState::Disposed, |node| node.state)
    }

    /// Its plugin's name, or `(disposed)`.
    pub fn name(&self) -> Arc<str> {
        let name = self.kernel.graph.lock().get(self.id).map(|node| node.name.clone());
        name.unwrap_or_else(|| "(disposed)".into())
    }

    /// The context of its current load or, while it is pending, of its next. `None` once it has
    /// failed or is disposed.
    pub fn context(&self) -> Option<Context> {
        let mut graph = self.kernel.graph.lock();
        Some(Context { load: graph.load_of(self.id)?, env: graph.get(self.id)?.env.clone() })
    }

    /// The effect by which its parent owns it. `None` for the root, and once it is disposed.
    pub fn effect(&self) -> Option<Effect> {
        self.kernel.graph.lock().get(self.id)?.owner.clone()
    }

    /// Waits until it has settled. The same as awaiting the fiber.
    pub fn settled(&self) -> Settled {
        self.clone().into_future()
    }

    /// Unloads it for good, with its descendants. It starts at once; the future ends when they
    /// are gone. The root is only emptied, and stays usable.
    pub fn dispose(&self) -> Settled {
        self.kernel.apply(|graph| match graph.get(self.id) {
            Some(node) if node.owner.is_none() => drop(graph.restart(self.id)),
            _ => graph.dispose(self.id),
        });
        self.settled()
    }

    /// Unloads it, and loads it again with the same config. It starts at once.
    pub fn restart(&self) -> Settled {
        self.after(self.kernel.apply(|graph| graph.restart(self.id)))
    }

    /// Changes its config. It starts at once.
    ///
    /// An active fiber checks the config first, and keeps running on the old one if it is invalid.
    /// Valid config passes the [`ConfigUpdate`] hooks, and then restarts the fiber. In other states
    /// the config is stored, and checked by the next load.
    ///
    /// A refusal goes to whoever awaits the result, and is otherwise reported as [`Stage::Setup`].
    #[track_caller]
    pub fn update(&self, config: impl Serialize) -> Settled {
        let (kernel, plugin, site) = (self.kernel.clone(), self.name(), Location::caller());
        let (sender, receiver) = oneshot::channel();
        let answer = move |outcome: Result<(), KernelError>| {
            let refusal =
                |error| Unclaimed { kernel, plugin, stage: Stage::Setup, site, error: Some(error) };
            sender.send(outcome.err().map(refusal)).ok();
        };
        match self.start_update(config) {
            Ok(Some(hooks)) => {
                let answered = Box::pin(hooks.map(answer).map(Ok));
                Work::new(Frame::BOUNDARY, answered).launch(&self.kernel, drop);
            }
            over => answer(over.map(drop)),
        }
        Settled { fiber: self.clone(), stage: Wait::Request(receiver) }
    }

    /// Stores the config or, for an active fiber, checks it and returns the run of its hooks.
    fn start_update(
        &self,
        config: impl Serialize,
    ) -> Result<Option<BoxFuture<'static, Result<(), KernelError>>>, KernelError> {
        let config = raw_config(config)?;
        // Hooks may be slow, and the ticket keeps an older update from overtaking a newer one.
        let ticket = self.kernel.next_id();
        let active = self.kernel.graph.lock().get(self.id).and_then(|node| {
            let ctx = Context { load: node.load.clone()?, env: node.env.clone() };
            (node.state == FiberState::Active).then_some((ctx, node.check_config))
        });
        let Some((ctx, check)) = active else {
            return self.store_config(ticket, config, true).map(|()| None);
        };
        let validate = move |config: &Value| match check {
            Some(check) => Error::catch(|| Ok(check(config))).map_err(KernelError::Vetoed)?,
            None => Ok(()),
        };
        validate(&config)?;

        let fiber = self.clone();
        Ok(Some(Box::pin(async move {
            let update = ConfigUpdate { fiber: fiber.clone(), config: config.clone() };
            let restarted = fiber.clone();
            let restart = move |update: ConfigUpdate| async move {
                validate(&update.config)?;
                Ok(restarted.store_config(ticket, update.config, true)?)
            };
            match ctx.waterfall(update, restart).await {
                // If no hook called `next`, one has applied it in place.
                Ok(()) => fiber.store_config(ticket, config, false),
                Err(error) => Err(match error.downcast_ref() {
                    Some(KernelError::Inactive) => KernelError::Inactive,
                    _ => KernelError::Vetoed(error),
                }),
            }
        })))
    }

    fn store_config(&self, ticket: u64, config: Value, restart: bool) -> Result<(), KernelError> {
        self.kernel.apply(|graph| graph.update(self.id, ticket, config, restart))
    }

    fn after(&self, request: Result<(), KernelError>) -> Settled {
        let stage = request.map_or_else(|error| Wait::Refused(Box::new(error)), |()| Wait::Check);
        Settled { fiber: self.clone(), stage }
    }
}

impl IntoFuture for Fiber {
    type Output = Result<FiberState, KernelError>;
    type IntoFuture = Settled;

    fn into_future(self) -> Settled {
        Settled { fiber: self, stage: Wait::Check }
    }
}

impl PartialEq for Fiber {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && Arc::ptr_eq(&self.kernel, &other.kernel)
    }
}

impl Eq for Fiber {}

impl fmt::Debug for Fiber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fiber").field("name", &self.name()).field("state", &self.state()).finish()
    }
}

/// Waits for a [`Fiber`] to settle. Dropping it abandons the wait, never the transition.
///
/// It fails with [`KernelError::Failed`] if the fiber does, and at once with
/// [`KernelError::Deadlock`] if the fiber can't settle until the code that awaits it has returned.
pub struct Settled {
    fiber: Fiber,
    stage: Wait,
}

opaque_debug!(Settled);

enum Wait {
    Refused(Box<KernelError>),
    Request(Receiver<Option<Unclaimed<KernelError>>>),
    Check,
    Subscribed(Receiver<Settlement>),
}

impl Future for Settled {
    type Output = Result<FiberState, KernelError>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let Self { fiber, stage } = self.get_mut();
        loop {
            *stage = match stage {
                Wait::Refused(error) => return Poll::Ready(Err(KernelError::clone(error))),
                Wait::Request(receiver) => {
                    let answer = ready!(Pin::new(receiver).poll(cx));
                    answer.or(Err(KernelError::Inactive))?.map_or(Ok(()), Unclaimed::claim)?;
                    Wait::Check
                }
                Wait::Check => match fiber.kernel.graph.lock().settlement(fiber.id) {
                    Ok(settlement) => return Poll::Ready(settlement),
                    Err(receiver) => Wait::Subscribed(receiver),
                },
                Wait::Subscribed(receiver) => match ready!(Pin::new(receiver).poll(cx)) {
                    Ok(settlement) => return Poll::Ready(settlement),
                    // The load went stale, so the wait may have become a deadlock.
                    Err(oneshot::Canceled) => Wait::Check,
                },
            };
        }
    }
}

/// `fiber/update`: valid config is about to restart an active fiber.
///
/// A hook that returns `Ok(())` without calling `next` has applied it in place: the config is kept
/// and nothing restarts. One that returns an error refuses it. Hooks hear of every fiber in their
/// scope, so compare [`fiber`](Self::fiber) with [`Context::fiber`].
#[derive(Debug)]
#[non_exhaustive]
pub struct ConfigUpdate {
    /// The fiber being updated.
    pub fiber: Fiber,
    /// Its new raw config.
    pub config: Value,
}

impl Event for ConfigUpdate {
    const NAME: &'static str = "fiber/update";
}

impl Waterfall for ConfigUpdate {
    type Output = ();
}

/// `fiber/lifecycle`: a change in the kernel. Listeners in no scope hear of each, in order.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Lifecycle {
    /// A fiber was mounted. It stays pending until every listener has returned.
    Created(Fiber),
    /// A fiber changed state. Its last change is to [`FiberState::Disposed`].
    Changed {
        /// The fiber, which may have moved on since.
        fiber: Fiber,
        /// The state it left.
        from: FiberState,
        /// The state it entered.
        to: FiberState,
    },
    /// A service became visible, or ceased to be.
    Service {
        /// The service.
        key: crate::ServiceKey,
        /// Its provider.
        fiber: Fiber,
        /// Whether it is visible now.
        visible: bool,
    },
}

impl Event for Lifecycle {
    const NAME: &'static str = "fiber/lifecycle";
}

impl Emit for Lifecycle {}
