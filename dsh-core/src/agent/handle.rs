use std::any::Any;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use cordis::{Context, KernelError};
use dsh_session::event::{CancelCause, InboxRemoved, InboxReplaced, PromptValues, Queue, Removal};
use dsh_session::{
    ErrorCode, Failure, History, Log, LogEvent, Message, MessageId, Queued, RequestHeader, Session,
    SessionHeader, SessionId, Settings,
};

use super::live::{Live, Services, check_ready, next_step_input};
use super::{Limits, Prompt, Run, Status};
use crate::turn::{Side, cancelled};

/// The owning handle of an agent. Clones share it.
///
/// The agent stays open while a handle or a [`Run`] exists, or a turn is under way. After that it is
/// disposed by itself; its session stays in the store, and can be opened again.
///
/// Its methods pass only serialisable values and read only the log. What needs the agent's own
/// process is on [`LocalAgent`].
///
/// | Input by | Enters | Starts a turn if the agent is idle |
/// |---|---|---|
/// | [`run`](Self::run), [`follow_up`](Self::follow_up) | a turn of its own | yes |
/// | [`steer`](Self::steer) | the next step | yes |
/// | [`inject`](Self::inject) | the next step | no |
#[derive(Clone)]
pub struct Agent(pub(super) Arc<Handle>);

pub(super) struct Handle {
    pub(super) live: Arc<Live>,
    pub(super) _keep_alive: Option<Arc<dyn Any + Send + Sync>>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        drop(self.live.dispose());
    }
}

/// How to [cancel](Agent::cancel_with) an agent's work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Cancel {
    pub(super) cause: CancelCause,
    pub(super) keep_inbox: bool,
}

impl Cancel {
    /// Ends the turn with `cause`, and clears the inbox.
    pub fn by(cause: CancelCause) -> Self {
        Self { cause, keep_inbox: false }
    }

    /// Leaves the inbox as it is, so that waiting prompts still run.
    pub fn keep_inbox(self) -> Self {
        Self { keep_inbox: true, ..self }
    }
}

impl Agent {
    /// Its id, which is its session's.
    pub fn id(&self) -> &SessionId {
        self.0.live.session.id()
    }

    /// Its session's fixed header.
    pub fn header(&self) -> &SessionHeader {
        self.0.live.session.header()
    }

    /// Gives `prompt` a turn of its own, after any that are waiting. See [`Run`].
    ///
    /// The agent's own tools and listeners must not await it, since their turn would have to end
    /// first. They can use [`follow_up`](Self::follow_up), or a [side request](LocalAgent::side).
    pub fn run(&self, prompt: impl Into<Prompt>) -> Run {
        Run::new(self.clone(), prompt.into())
    }

    /// The run of input that was sent earlier, by this process or another. Its events start from the
    /// beginning. If there is no such input, its outcome is an error.
    pub fn attach(&self, id: impl Into<MessageId>) -> Run {
        Run::attach(self.clone(), id.into())
    }

    /// Like [`run`](Self::run), but returns only the prompt's id, once the prompt is durable.
    ///
    /// # Errors
    /// If the prompt is empty, the agent is disposed, or the store fails. In the last case the prompt
    /// stays accepted, and is stored once the store recovers.
    pub async fn follow_up(&self, prompt: impl Into<Prompt>) -> Result<MessageId, Failure> {
        self.send(prompt.into(), Queue::NextTurn, true).await
    }

    /// Adds input to the turn under way, at its next step, or starts a turn. If it has
    /// [values](Prompt::with) that differ from that turn's, it waits for a turn of its own.
    ///
    /// # Errors
    /// Those of [`follow_up`](Self::follow_up).
    pub async fn steer(&self, prompt: impl Into<Prompt>) -> Result<MessageId, Failure> {
        self.send(prompt.into(), Queue::NextStep, true).await
    }

    /// Adds input to the next step, whenever that comes. If it has [values](Prompt::with), that
    /// is the next step of a turn with the same ones.
    ///
    /// # Errors
    /// Those of [`follow_up`](Self::follow_up).
    pub async fn inject(&self, prompt: impl Into<Prompt>) -> Result<MessageId, Failure> {
        self.send(prompt.into(), Queue::NextStep, false).await
    }

    async fn send(
        &self,
        mut prompt: Prompt,
        queue: Queue,
        wakes: bool,
    ) -> Result<MessageId, Failure> {
        let live = &self.0.live;
        let id = live.new_message_id();
        prompt.message.id = id.clone();
        let seq = live.add(prompt, queue, wakes)?;
        if wakes {
            self.wake();
        }
        live.session.flush_to(seq + 1).await?;
        Ok(id)
    }

    /// The input that no turn has claimed: that for the next step, then that for the next turns.
    ///
    /// # Errors
    /// If the agent can't be reached.
    pub async fn inbox(&self) -> Result<Vec<Queued>, Failure> {
        Ok(self.0.live.session.read(|log| {
            let waiting =
                [Queue::NextStep, Queue::NextTurn].map(|queue| log.inbox().waiting(queue));
            waiting.into_iter().flatten().cloned().collect()
        }))
    }

    /// Puts `message` in the place of input that is still waiting.
    ///
    /// # Errors
    /// If a turn has claimed it or it is gone, or the store fails.
    pub async fn replace(
        &self,
        id: &MessageId,
        message: impl Into<Message>,
    ) -> Result<(), Failure> {
        let mut message = message.into();
        message.id = id.clone();
        self.edit_inbox(id, LogEvent::InboxReplaced(InboxReplaced { message: Arc::new(message) }))
            .await
    }

    /// Removes input that is still waiting. Its run ends as cancelled.
    ///
    /// # Errors
    /// Those of [`replace`](Self::replace).
    pub async fn withdraw(&self, id: &MessageId) -> Result<(), Failure> {
        let removed =
            InboxRemoved { ids: vec![id.clone()], why: Removal::Cancelled(CancelCause::User) };
        self.edit_inbox(id, LogEvent::InboxRemoved(removed)).await
    }

    async fn edit_inbox(&self, id: &MessageId, edit: LogEvent) -> Result<(), Failure> {
        let session = &self.0.live.session;
        let edited = session.transact(|log| match log.inbox().get(id) {
            Some(queued) if !queued.claimed => log.append(edit).map_err(|error| error.to_string()),
            _ => Err(format!("no message `{id}` is waiting; a turn may have taken it")),
        });
        let record = edited.map_err(|why| Failure::new(ErrorCode::InvalidRequest, why))?;
        Ok(session.flush_to(record.seq + 1).await?)
    }

    /// Cancels the turn under way and all waiting input, on a person's behalf. Later input is not
    /// affected. It doesn't wait for the turn to end; [`idle`](Self::idle) does.
    ///
    /// # Errors
    /// If the store fails.
    pub async fn cancel(&self) -> Result<(), Failure> {
        self.cancel_with(Cancel::by(CancelCause::User)).await
    }

    /// Like [`cancel`](Self::cancel), with another cause or keeping the inbox.
    ///
    /// # Errors
    /// If the store fails.
    pub async fn cancel_with(&self, cancel: Cancel) -> Result<(), Failure> {
        self.0.live.cancel(cancel, None)?;
        Ok(self.0.live.session.flush().await?)
    }

    /// Whether it is at work.
    ///
    /// # Errors
    /// If the agent can't be reached.
    pub async fn status(&self) -> Result<Status, Failure> {
        Ok(self.0.live.control.lock().status)
    }

    /// Waits until no turn runs and none is due. Its own tools and listeners must not await this.
    ///
    /// # Errors
    /// If the agent can't be reached.
    pub async fn idle(&self) -> Result<(), Failure> {
        self.0.live.idle().await;
        Ok(())
    }

    /// The messages that the model sees, as of now.
    ///
    /// # Errors
    /// If the agent can't be reached.
    pub async fn history(&self) -> Result<History, Failure> {
        Ok(self.0.live.session.history())
    }

    /// Its whole log, as of now.
    ///
    /// # Errors
    /// If the agent can't be reached.
    pub async fn log(&self) -> Result<Log, Failure> {
        Ok(self.0.live.session.log())
    }

    /// Cancels the turn under way, stores and closes the session, and undoes the agent's scope, for
    /// every handle. Waiting input stays in the inbox, and its runs end as
    /// [`Waiting`](dsh_session::event::EndReason::Waiting). It starts at once, and may be repeated.
    ///
    /// # Errors
    /// If the session could not be stored.
    pub fn dispose(&self) -> impl Future<Output = Result<(), Failure>> + Send + use<> {
        self.0.live.dispose()
    }

    /// The agent's session and context, if it lives in this process.
    pub fn local(&self) -> Option<LocalAgent> {
        Some(self.to_local())
    }

    pub(super) fn to_local(&self) -> LocalAgent {
        LocalAgent(self.clone())
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Agent").field(self.id()).finish()
    }
}

/// An [`Agent`] in this process, as its tools, listeners and loop get it.
#[derive(Debug, Clone)]
pub struct LocalAgent(Agent);

impl Deref for LocalAgent {
    type Target = Agent;

    fn deref(&self) -> &Agent {
        &self.0
    }
}

impl LocalAgent {
    pub(super) fn live(&self) -> &Live {
        &self.0.0.live
    }

    /// Its session, to which plugins append their own events.
    pub fn session(&self) -> &Session {
        &self.live().session
    }

    /// Its scope. What is registered here applies to this agent alone, and goes with it.
    pub fn context(&self) -> &Context {
        &self.live().scope
    }

    /// The model and the settings that each of its turns starts with.
    pub fn settings(&self) -> &Settings {
        &self.live().settings
    }

    /// Its limits.
    pub fn limits(&self) -> Limits {
        self.live().limits
    }

    /// A request beside the conversation, in or between turns, with the agent's model and the
    /// history, but no system prompt or tools. `key` says what it is for.
    pub fn side(&self, key: impl Into<String>) -> Side {
        let header = RequestHeader::new(self.settings().clone());
        Side::new(self, self.live().closing.clone(), key, header)
    }

    pub(crate) fn services(&self) -> &Services {
        &self.live().services
    }

    pub(crate) async fn check_plugins(&self) -> Result<(), KernelError> {
        check_ready(&self.live().plugins).await
    }

    /// Like `check_plugins`, with the global policies too.
    pub(crate) async fn check_policies(&self) -> Result<(), KernelError> {
        let global = self.services().policies.lock().clone();
        check_ready(&global).await?;
        self.check_plugins().await
    }

    /// Claims the input for the next step, and returns all that is claimed and has not entered.
    pub(crate) fn claim_for_step(&self, values: &PromptValues) -> Result<Vec<Message>, Failure> {
        self.session().transact(|log| {
            let mut control = self.live().control.lock();
            let turn =
                control.turn.as_mut().filter(|turn| turn.cause.is_none()).ok_or_else(cancelled)?;
            turn.claim(log, next_step_input(log, values).cloned().collect())?;
            Ok(log.inbox().claimed().map(|queued| Message::clone(&queued.message)).collect())
        })
    }
}
