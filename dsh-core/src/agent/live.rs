//! The state of an open agent, and the commands that change it.
//!
//! A command takes the session's lock and then `control`, so the log and the driver always agree.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use cordis::{CancelToken, Context, Effect, Fiber, KernelError, Scope};
use dsh_session::event::{
    CancelCause, InboxAdded, InboxClaimed, InboxRemoved, PromptValues, Queue, Removal,
};
use dsh_session::{
    ErrorCode, Failure, Log, LogError, LogEvent, MessageId, Queued, Session, Sessions, Settings,
    Transaction,
};
use event_listener::Event;
use parking_lot::Mutex;

use super::handle::Handle;
use super::registry::Reservation;
use super::{Agent, AgentDisposed, Cancel, Limits, Prompt, Status};
use crate::model::Models;
use crate::system_prompt::SystemPrompt;
use crate::tool::Tools;
use crate::turn::Loops;

/// The core registries. None of them is swapped: what is swappable registers into them.
pub(crate) struct Services {
    pub(crate) sessions: Arc<Sessions>,
    pub(crate) models: Arc<Models>,
    pub(crate) tools: Arc<Tools>,
    pub(crate) system_prompt: Arc<SystemPrompt>,
    pub(crate) loops: Arc<Loops>,
    /// Global plugins without which no tool may run.
    pub(crate) policies: Mutex<Arc<[Fiber]>>,
}

pub(super) struct Live {
    pub(super) session: Session,
    pub(super) scope: Scope,
    pub(super) services: Arc<Services>,
    /// Its own plugins and its preset's, without which it must not act.
    pub(super) plugins: Vec<Fiber>,
    pub(super) settings: Settings,
    pub(super) limits: Limits,
    pub(super) control: Mutex<Control>,
    /// Notified when the driver ends.
    pub(super) driver_ended: Event,
    pub(super) closing: CancelToken,
    closer: OnceLock<Effect>,
}

pub(super) struct Control {
    pub(super) has_driver: bool,
    pub(super) status: Status,
    pub(super) turn: Option<ActiveTurn>,
}

pub(super) struct ActiveTurn {
    pub(super) token: CancelToken,
    pub(super) cause: Option<CancelCause>,
    /// All input that it has claimed.
    pub(super) claimed: Vec<MessageId>,
    /// The part of that which must not return to the inbox.
    pub(super) discarded: Vec<MessageId>,
}

impl ActiveTurn {
    pub(super) fn claim(
        &mut self,
        log: &mut Transaction<'_>,
        ids: Vec<MessageId>,
    ) -> Result<(), LogError> {
        if !ids.is_empty() {
            self.claimed.extend_from_slice(&ids);
            log.append(LogEvent::InboxClaimed(InboxClaimed { ids }))?;
        }
        Ok(())
    }
}

/// The input that may enter the next step of a turn with `values`. Input that came with other values
/// waits for a turn of its own, so that it never runs under someone else's identity.
pub(crate) fn next_step_input<'a>(
    log: &'a Log,
    values: &PromptValues,
) -> impl Iterator<Item = &'a MessageId> {
    let fits = move |queued: &&Queued| queued.values.is_empty() || *queued.values == *values;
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
    ) -> Arc<Self> {
        Arc::new(Self {
            session,
            scope,
            services,
            plugins,
            settings,
            limits,
            control: Mutex::new(Control { has_driver: false, status: Status::Idle, turn: None }),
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
            // One signal both ends the turn and bars the next, so no waiting prompt slips between.
            live.closing.cancel();
            live.close(reservation)
        });
        let closer = closer.label(format!("agent {}", self.session.id())).registered()?;
        self.closer.get_or_init(|| closer);
        Ok(Agent(Arc::new(Handle { live: self, _keep_alive: keep_alive })))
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

    /// Logs input, and returns its sequence number.
    pub(super) fn add(&self, prompt: Prompt, queue: Queue, wakes: bool) -> Result<u64, Failure> {
        if self.closing.is_cancelled() {
            return Err(disposed());
        }
        let (message, values) = (Arc::new(prompt.message), Arc::new(prompt.values?));
        let added = LogEvent::InboxAdded(InboxAdded { queue, wakes, message, values });
        match self.session.append(added) {
            Ok(record) => Ok(record.seq),
            Err(_) if self.closing.is_cancelled() => Err(disposed()),
            Err(refused) => Err(Failure::new(ErrorCode::InvalidRequest, refused)),
        }
    }

    pub(super) fn new_message_id(&self) -> MessageId {
        format!("p{:016x}", self.scope.runtime().random()).into()
    }

    /// Cancels the open turn and the waiting input or, given `only`, that message or the turn that
    /// has claimed it.
    pub(super) fn cancel(&self, cancel: Cancel, only: Option<&MessageId>) -> Result<(), Failure> {
        let Cancel { cause, keep_inbox } = cancel;
        let mut token = None;
        let removed = self.session.transact(|log| {
            let mut control = self.control.lock();
            let hit = |turn: &&mut ActiveTurn| only.is_none_or(|id| turn.claimed.contains(id));
            if let Some(turn) = control.turn.as_mut().filter(hit) {
                turn.cause.get_or_insert(cause);
                let chosen = |id: &&MessageId| !keep_inbox && only.is_none_or(|only| only == *id);
                turn.discarded.extend(turn.claimed.iter().filter(chosen).cloned());
                token = Some(turn.token.clone());
            }
            // What a dead process had claimed has no turn here that would discard it.
            let unheld = |queued: &&Queued| !queued.claimed || control.turn.is_none();
            let inbox = log.inbox();
            let chosen: Vec<_> = match only {
                _ if keep_inbox => Vec::new(),
                Some(id) => inbox.get(id).into_iter().collect(),
                None => inbox
                    .claimed()
                    .chain(inbox.waiting(Queue::NextStep))
                    .chain(inbox.waiting(Queue::NextTurn))
                    .collect(),
            };
            let ids = chosen.into_iter().filter(unheld).map(|queued| queued.message.id.clone());
            let ids: Vec<_> = ids.collect();
            if ids.is_empty() {
                return Ok(());
            }
            let removed = InboxRemoved { ids, why: Removal::Cancelled(cause) };
            log.append(LogEvent::InboxRemoved(removed)).map(drop)
        });
        token.inspect(CancelToken::cancel);
        removed.map_err(|_| disposed())
    }
}
