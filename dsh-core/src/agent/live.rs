//! The state of an open agent, from its start to its disposal.

use std::any::Any;
use std::sync::{Arc, OnceLock, Weak};

use cordis::{CancelToken, Context, Effect, Fiber, KernelError, Scope};
use dsh_session::event::{CancelCause, PromptValues, Queue, Removal};
use dsh_session::{ErrorCode, Failure, Log, MessageId, Queued, Session, Sessions, Settings};
use event_listener::Event;
use parking_lot::Mutex;
use tracing::Span;

use super::commands::stop_turn;
use super::handle::Handle;
use super::registry::Reservation;
use super::{Agent, AgentDisposed, Limits, Status};
use crate::PromptValue;
use crate::budget::purse::Purse;
use crate::model::Models;
use crate::output::{Judge, Wanted};
use crate::system_prompt::SystemPrompt;
use crate::tool::Tools;
use crate::turn::{Halt, Loops, TurnState, remove_claimed};

/// The core registries. None of them is swapped: what is swappable registers into them.
pub(crate) struct Services {
    pub(crate) sessions: Arc<Sessions>,
    pub(crate) models: Arc<Models>,
    pub(crate) tools: Arc<Tools>,
    pub(crate) system_prompt: Arc<SystemPrompt>,
    pub(crate) loops: Arc<Loops>,
    /// Global plugins without which no tool may run.
    pub(crate) policies: Mutex<Arc<[Fiber]>>,
    /// Cancelled when a shutdown begins. No agent then starts a step, nor one that is opened later.
    pub(crate) draining: CancelToken,
    pub(crate) gate: Arc<super::gate::Gate>,
}

pub(super) struct Live {
    pub(super) session: Session,
    pub(super) scope: Scope,
    pub(super) services: Arc<Services>,
    /// Its own plugins and its preset's, without which it must not act.
    pub(super) plugins: Vec<Fiber>,
    pub(super) settings: Settings,
    pub(super) limits: Limits,
    pub(super) purse: Purse,
    /// Kept open while this agent lives inside it, or counts against its budgets.
    pub(super) parent: Option<Agent>,
    pub(super) control: Mutex<Control>,
    /// Notified when the driver ends.
    pub(super) driver_ended: Event,
    pub(super) closing: CancelToken,
    closer: OnceLock<Effect>,
}

pub(super) struct Control {
    pub(super) has_driver: bool,
    pub(super) status: Status,
    /// The turn that the driver is running.
    pub(super) turn: Option<Arc<TurnState>>,
    /// The driver is to park at the next boundary between steps.
    pub(super) pause: bool,
    /// How many [`Maintenance`](super::Maintenance) guards hold turns back.
    pub(super) maintainers: u32,
    /// A turn would have started, but for them.
    pub(super) held_back: bool,
    /// The span in which each run was made, for as long as that run exists.
    pub(super) callers: Vec<(MessageId, Weak<Span>)>,
    /// Likewise for each typed run.
    pub(super) judges: Vec<(MessageId, Weak<Judge>)>,
    pub(super) subagents: Vec<Weak<Handle>>,
}

/// The input that may enter the next step of a turn with `values`. Input that came with other values
/// waits for a turn of its own, so that it never runs under someone else's identity.
pub(crate) fn next_step_input<'a>(
    log: &'a Log,
    values: &PromptValues,
) -> impl Iterator<Item = &'a MessageId> {
    let fits = move |queued: &&Queued| {
        let identity = values.iter().filter(|(name, _)| *name != Wanted::NAME);
        queued.values.is_empty() || queued.values.iter().eq(identity)
    };
    log.inbox().waiting(Queue::NextStep).filter(fits).map(|queued| &queued.message.id)
}

/// Waits out any reload of `plugins`, and checks that all are active. One that has disposed itself
/// is done, not down.
pub(super) async fn check_ready(plugins: &[Fiber]) -> Result<(), KernelError> {
    for plugin in plugins {
        match plugin.ready().await {
            Ok(()) | Err(KernelError::Inactive) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

pub(super) fn disposed() -> Failure {
    Failure::new(ErrorCode::Cancelled, "the agent is disposed; open its session again")
}

impl Live {
    pub(super) fn new(
        session: Session,
        scope: Scope,
        services: Arc<Services>,
        plugins: Vec<Fiber>,
        settings: Settings,
        limits: Limits,
        parent: Option<Agent>,
    ) -> Arc<Self> {
        Arc::new(Self {
            session,
            scope,
            services,
            plugins,
            settings,
            limits,
            purse: Purse::default(),
            parent,
            control: Mutex::new(Control {
                has_driver: false,
                status: Status::Idle,
                turn: None,
                pause: false,
                maintainers: 0,
                held_back: false,
                callers: Vec::new(),
                judges: Vec::new(),
                subagents: Vec::new(),
            }),
            driver_ended: Event::new(),
            closing: CancelToken::new(),
            closer: OnceLock::new(),
        })
    }

    /// Makes the agent an effect of `parent`. It is newer than the agent's scope, so the agent has
    /// stopped before anything in that scope is undone.
    pub(super) fn start(
        self: Arc<Self>,
        parent: &Context,
        reservation: Reservation,
        keep_alive: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Result<Agent, KernelError> {
        let live = self.clone();
        let closer = parent.defer(move || {
            live.begin_closing();
            live.close(reservation)
        });
        let closer = closer.label(format!("agent {}", self.session.id())).registered()?;
        self.closer.get_or_init(|| closer);
        Ok(Agent(Arc::new(Handle { live: self, _keep_alive: keep_alive })))
    }

    /// Cancels the turn that runs, and bars the next. One that is parked or was left stays as it is.
    pub(super) fn begin_closing(&self) {
        self.session.transact(|log| {
            let running = self.control.lock().turn.clone();
            if running.is_some_and(|turn| turn.halt_reason() != Some(Halt::Leave))
                && stop_turn(log, CancelCause::Disposed.into()).unwrap_or(false)
            {
                // A prompt whose run is told of a disposal must not run after all when it is reopened.
                let told = log.inbox().claimed().filter(|queued| queued.wakes);
                let told: Vec<_> = told.map(|queued| queued.message.id.clone()).collect();
                let why = Removal::Cancelled(CancelCause::Disposed);
                remove_claimed(log, why, |id| told.contains(id)).ok();
            }
            self.closing.cancel();
        });
    }

    /// Lets the step under way finish, for a while. The registry must be draining.
    pub(super) async fn drain(&self) {
        if self.scope.runtime().timeout(self.limits.drain, self.idle()).await.is_none() {
            let running = self.control.lock().turn.clone();
            running.inspect(|turn| turn.signal(Halt::Leave));
            // A disposal before the loop is gone would make a reply of what has streamed so far.
            self.idle().await;
        }
    }

    async fn close(self: Arc<Self>, reservation: Reservation) -> Result<(), Failure> {
        self.idle().await;
        let closed = self.session.close().await;
        self.scope.emit(&AgentDisposed { id: self.session.id().clone() });
        self.scope.dispose().await.ok();
        drop(reservation);
        Ok(closed?)
    }

    pub(super) fn dispose(&self) -> impl Future<Output = Result<(), Failure>> + use<> {
        let disposal = self.closer.get().map(Effect::dispose);
        async {
            let Some(disposal) = disposal else { return Ok(()) };
            disposal.await.map_err(|error| match error {
                KernelError::Disposer(error) => Failure::from_error(&error, ErrorCode::Store),
                other => Failure::new(ErrorCode::Plugin, other),
            })
        }
    }

    pub(super) async fn idle(&self) {
        loop {
            let ended = self.driver_ended.listen();
            if !self.control.lock().has_driver {
                return;
            }
            ended.await;
        }
    }

    pub(super) fn new_message_id(&self) -> MessageId {
        format!("p{:016x}", self.scope.runtime().random()).into()
    }
}
