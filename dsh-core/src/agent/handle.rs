use std::any::Any;
use std::fmt;
use std::sync::Arc;

use dsh_session::event::{
    Answer, Answered, Ask, CancelCause, InboxRemoved, InboxReplaced, Queue, Removal,
};
use dsh_session::{
    AskId, ErrorCode, Failure, History, Log, LogEvent, Message, MessageId, Queued, SessionHeader,
    SessionId,
};

use super::live::Live;
use super::sending::Command;
use super::{LocalAgent, Prompt, Run, Status};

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
    /// If a turn is parked, or was left unfinished by another process, a person's prompt closes it as
    /// interrupted, and nothing more of it runs. To finish it instead, [`proceed`](Self::proceed) first.
    ///
    /// The agent's own tools and listeners must not await it, since their turn would have to end
    /// first. They can use [`follow_up`](Self::follow_up), or a [side request](LocalAgent::side).
    pub fn run(&self, prompt: impl Into<Prompt>) -> Run {
        let mut prompt = prompt.into();
        prompt.message.id = prompt.key.clone().unwrap_or_else(|| self.0.live.new_message_id());
        Run::new(self.clone(), prompt.message.id.clone(), Command::Prompt(prompt))
    }

    /// The run of input that was sent earlier, by this process or another. Its events start from the
    /// beginning, and work that a dead process left goes on. If there is no such input, its outcome is an
    /// error.
    pub fn attach(&self, id: impl Into<MessageId>) -> Run {
        Run::new(self.clone(), id.into(), Command::Attach).sent()
    }

    /// Goes on with a turn that was paused, or left unfinished by a crash or a shutdown, by
    /// [replaying](crate::turn#replay) its loop. Prompts that wait behind it then get their turns.
    ///
    /// The run is that of this turn, and streams only what is new. With no turn open, it is that of the
    /// first waiting prompt, or else of the last turn, whose outcome it gives again. It fails if there
    /// has been none.
    pub fn proceed(&self) -> Run {
        Run::of_turn(self.clone(), Command::Proceed)
    }

    /// Answers one of its [`asks`](Self::asks), and goes on with the turn, whose run this is. Like any
    /// run it must be awaited or [started](Run::start).
    ///
    /// The run fails, and nothing changes, if the ask has an answer already, its turn has ended, or the
    /// answer is of the wrong kind.
    ///
    /// ```
    /// # use dsh_core::{prelude::*, testing::{ScriptedModel, call, say}};
    /// /// Pays a sum back.
    /// #[tool]
    /// async fn refund(cents: u32) -> String {
    ///     format!("{cents} cents are on their way")
    /// }
    ///
    /// async fn ask_first(ctx: Context) -> Result<()> {
    ///     ctx.on(|_: PreExecute| async { Ok(Verdict::ask("it moves money")) });
    ///     Ok(())
    /// }
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
    /// # let model = ScriptedModel::new([call("refund", json!({ "cents": 500 })), say("Refunded.")]);
    /// # let harness = Harness::builder().plugin(model).start().await?;
    /// let agent = harness.agent("scripted/model").tool(refund).plugin(ask_first).create().await?;
    /// let outcome = agent.run("I want my money back.").await?;
    /// assert_eq!(outcome.reason, EndReason::Waiting);
    ///
    /// let outcome = agent.answer(&outcome.asks[0].id, Answer::approve("ada")).await?;
    /// assert_eq!(outcome.text(), "Refunded.");
    /// # Ok(()) }
    /// ```
    pub fn answer(&self, ask: impl AsRef<str>, answer: Answer) -> Run {
        let ask = AskId::from(ask.as_ref());
        Run::of_turn(self.clone(), Command::Answer(Answered { ask, answer }))
    }

    /// The approvals and questions that wait for an [`answer`](Self::answer).
    ///
    /// # Errors
    /// If the agent can't be reached.
    pub async fn asks(&self) -> Result<Vec<Ask>, Failure> {
        self.read(|log| log.asks().cloned().collect()).await
    }

    /// Parks the turn under way before its next step, and returns once that is durable or the agent is
    /// idle. It stays so until [`proceed`](Self::proceed), even if an ask is answered.
    /// Its own tools and listeners must not await this.
    ///
    /// # Errors
    /// If the store fails.
    pub async fn pause(&self) -> Result<(), Failure> {
        self.durably(|hold| self.request_pause(hold)).await?;
        self.idle().await?;
        Ok(self.0.live.session.release_when_free().await?)
    }

    /// Another process may have taken a parked turn further.
    async fn read<T>(&self, read: impl FnOnce(&Log) -> T) -> Result<T, Failure> {
        self.0.live.session.refresh().await?;
        Ok(self.0.live.session.read(read))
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
        let id = prompt.key.clone().unwrap_or_else(|| self.0.live.new_message_id());
        prompt.message.id = id.clone();
        let send = |hold: &_| self.add(hold, prompt, queue, wakes).map(|_| wakes && self.wake());
        self.durably(send).await.map(|_| id)
    }

    /// The input that no turn has claimed: that for the next step, then that for the next turns.
    ///
    /// # Errors
    /// If the agent can't be reached.
    pub async fn inbox(&self) -> Result<Vec<Queued>, Failure> {
        self.read(|log| {
            let waiting =
                [Queue::NextStep, Queue::NextTurn].map(|queue| log.inbox().waiting(queue));
            waiting.into_iter().flatten().cloned().collect()
        })
        .await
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
        let gone = || {
            let message = format!("no message `{id}` is waiting; a turn may have taken it");
            Failure::new(ErrorCode::InvalidRequest, message)
        };
        let edit = |hold: &_| {
            let edited = self.change(hold, |log| {
                let waiting = log.inbox().get(id).is_some_and(|queued| !queued.claimed);
                waiting.then(|| log.append(edit)).transpose()
            });
            edited?.map(drop).ok_or_else(gone)
        };
        self.durably(edit).await
    }

    /// Cancels the open turn, parked or not, and all waiting input, on a person's behalf. Later input is not
    /// affected. Its open subagents are cancelled too. It doesn't wait for the turn to end; [`idle`](Self::idle) does.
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
        self.durably(|hold| self.cancel_input(hold, cancel, None)).await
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
        self.read(|log| log.history().clone()).await
    }

    /// Its whole log, as of now.
    ///
    /// # Errors
    /// If the agent can't be reached.
    pub async fn log(&self) -> Result<Log, Failure> {
        self.read(Log::clone).await
    }

    /// Its whole log with the content of its attachments, such as spilled output, ready for
    /// [`Log::write_jsonl`].
    ///
    /// # Errors
    /// If the agent can't be reached, or the store fails.
    pub async fn export(&self) -> Result<Log, Failure> {
        self.0.live.session.refresh().await?;
        Ok(self.0.live.session.export().await?)
    }

    /// Cancels the turn under way, stores and closes the session, and undoes the agent's scope, for
    /// every handle. A parked turn stays parked, and waiting input in the inbox; their runs end as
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
