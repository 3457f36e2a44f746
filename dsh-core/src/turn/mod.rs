//! Loops. A loop is one async function that decides what a turn does.
//!
//! [`Turn`] owns the protocol: it claims input, fires the events, writes the log, handles
//! cancellation and closes whatever the loop leaves open. This is the default loop, whole:
//!
//! ```
//! use dsh_core::prelude::*;
//!
//! async fn react(turn: &mut Turn) -> Result<()> {
//!     while let Some(mut step) = turn.step().await? {
//!         let reply = step.request().await?;
//!         step.call_tools(&reply).await?;
//!     }
//!     Ok(())
//! }
//! # fn mount(harness: &Harness) -> dsh_core::agent::AgentBuilder {
//! harness.agent("deepseek/deepseek-flash").run_loop(react)
//! # }
//! ```
//!
//! When a turn is cancelled, its loop's future is dropped at the `.await` where it stands. Running
//! tools get their [grace](crate::agent::Limits::grace) first.
//!
//! # Replay
//!
//! A turn that was parked, or cut short by a crash, goes on by calling its loop again from the top.
//! Each operation that is in the log returns its logged result or error, and the first that is not runs
//! for real. So a loop must take the same path given the same results: put a clock, a random number or
//! any I/O of its own in a [`memo`](Turn::memo). If it takes another path, or is now another loop, the
//! open step is settled and the loop starts over on the history as it stands.

mod journal;
mod loops;
pub(crate) mod memos;
mod opening;
mod recovery;
mod side;
mod state;
mod step;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use cordis::Result;
use dsh_session::event::{EndReason, InboxRemoved, MemoKind, PromptValues, Removal, StepNumber};
use dsh_session::{
    ErrorCode, Failure, History, LogEvent, Message, MessageId, RequestHeader, Settings, Transaction,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use loops::{IntoLoop, Loop, LoopFn, Loops, default_loop, loops};
pub use side::Side;
pub(crate) use state::{Halt, TurnState};
pub use step::Step;

use crate::agent::read_value;
use crate::{LocalAgent, PromptValue};
use journal::Journal;
use memos::Recalled;

pub(crate) fn cancelled() -> Failure {
    Failure::new(ErrorCode::Cancelled, "the turn was cancelled")
}

pub(crate) fn plugin_failure(error: cordis::Error) -> Failure {
    Failure::from_error(&error, ErrorCode::Plugin)
}

/// `agent/preparing`: a step's tools and system prompt are about to be gathered. Listeners may first bring what they
/// register up to date with the log. If one fails, so does the turn.
#[derive(Debug, Clone, cordis::Event)]
#[event(name = "agent/preparing", parallel(()))]
#[non_exhaustive]
pub struct Preparing {
    /// The agent.
    pub agent: LocalAgent,
}

/// `agent/pre-step`: listeners may rewrite the messages that are about to enter a step, or refuse
/// the step.
#[derive(Debug, cordis::Event)]
#[event(name = "agent/pre-step", waterfall(Admission))]
#[non_exhaustive]
pub struct PreStep {
    /// The agent.
    pub agent: LocalAgent,
    /// The step that would open.
    pub step: StepNumber,
    /// The claimed input, the loop's own, and any change of facts.
    pub messages: Vec<Message>,
    values: Arc<PromptValues>,
}

impl PreStep {
    /// The value of type `T` that came with the turn's prompt.
    ///
    /// # Errors
    /// If one was logged under its name, and doesn't fit `T`.
    pub fn value<T: PromptValue>(&self) -> Result<Option<T>, Failure> {
        read_value(&self.values)
    }
}

/// The result of [`PreStep`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Admission {
    /// These messages enter. If there are none, and no tool results to answer, the turn completes.
    Enter(Vec<Message>),
    /// The turn ends as blocked, for this reason. The prompt, or after the first step any
    /// steering, is handed back in its own outcome. Other input returns to the inbox.
    Reject(String),
}

/// `agent/turn-stopping`: the turn has nothing left to do. A listener that
/// [steers](crate::Agent::steer) the agent forces another step.
#[derive(Debug, Clone, cordis::Event)]
#[event(name = "agent/turn-stopping", serial(()))]
#[non_exhaustive]
pub struct TurnStopping {
    /// The agent.
    pub agent: LocalAgent,
    /// The turn, and its last step.
    pub step: StepNumber,
}

/// One turn of an agent, in the hands of its loop. See the [module](self).
#[derive(Debug)]
pub struct Turn {
    state: Arc<TurnState>,
    prompt: Option<Arc<Message>>,
    settings: Settings,
    position: StepNumber,
    /// The loop's own input for the next step.
    input: Vec<Message>,
    /// The model has yet to answer the history.
    unanswered: bool,
    /// The last reply was cut off by the output limit.
    cut_off: bool,
    /// Steps that `agent/turn-stopping` has forced since input last came from elsewhere.
    forced: u32,
    /// Set when no further step may open.
    ending: Option<EndReason>,
    running: Option<Loop>,
    journal: Journal,
    /// The turn began in an earlier run, and this one has yet to open a step of its own.
    resumed: bool,
    /// The log shows that the loop ran the calls of the reply that was just replayed.
    owes_calls: bool,
}

impl Turn {
    pub(crate) fn new(
        state: Arc<TurnState>,
        number: u32,
        prompt: Option<Arc<Message>>,
        running: Option<Loop>,
    ) -> Self {
        let mut settings = state.agent.settings().clone();
        state.wanted().inspect(|wanted| wanted.apply(&mut settings));
        Self {
            settings,
            state,
            prompt,
            position: StepNumber { turn: number, step: 0 },
            input: Vec::new(),
            unanswered: false,
            cut_off: false,
            forced: 0,
            ending: None,
            running,
            journal: Journal::default(),
            resumed: false,
            owes_calls: false,
        }
    }

    /// How the turn ends, now that its loop has returned `Ok`.
    pub(crate) fn reason(&mut self) -> EndReason {
        let natural = if self.cut_off { EndReason::MaxTokens } else { EndReason::Completed };
        self.ending.take().unwrap_or(natural)
    }

    /// The agent whose turn this is.
    pub fn agent(&self) -> &LocalAgent {
        &self.state.agent
    }

    /// The turn's number in its session, from 1.
    pub fn number(&self) -> u32 {
        self.position.turn
    }

    /// The message that started the turn. It enters the history with the first step.
    pub fn prompt(&self) -> Option<&Arc<Message>> {
        self.prompt.as_ref()
    }

    /// The value of type `T` that came with the prompt.
    ///
    /// # Errors
    /// If one was logged under its name, and doesn't fit `T`.
    pub fn value<T: PromptValue>(&self) -> Result<Option<T>, Failure> {
        read_value(&self.state.values)
    }

    /// The messages that the model sees, as of now or, during [replay](self#replay), as of then.
    pub fn history(&self) -> History {
        self.journal.then.clone().unwrap_or_else(|| self.agent().session().history())
    }

    /// Adds `text` to the next step, and so calls for one, even after [`step`](Self::step) has
    /// returned `None` for want of a cause.
    pub fn add_input(&mut self, text: impl Into<dsh_session::Block>) {
        self.input.push(Message::context("loop", text));
    }

    /// A request beside the conversation, with the agent's model and the history, but no system
    /// prompt or tools. `key` says what it is for.
    ///
    /// Replay matches it by `key`, and by its order among the step's requests with that key.
    pub fn side(&self, key: impl Into<String>) -> Side {
        self.side_with(key.into(), RequestHeader::new(self.settings.for_free_text()))
    }

    fn side_with(&self, key: String, header: RequestHeader) -> Side {
        let operation = self.state.memos.begin(MemoKind::Side, key, self.position.step);
        let mut side = Side::new(self.agent(), self.state.token.clone(), &operation.key, header);
        if let Some(then) = self.journal.then.as_ref().filter(|_| !self.journal.edited) {
            let open = then.last().is_some_and(|last| last.tool_calls().next().is_some());
            side = side.history(0..then.len() - usize::from(open));
        }
        side.of_loop(self.state.clone(), operation)
    }

    /// Runs `work` and logs its value or its error, which [replay](self#replay) then returns without
    /// running it. It is matched like a [side request](Self::side), and several can run at once.
    ///
    /// `work` starts once all before it is durable. If the process dies while it runs, it runs again; an
    /// effect that must not happen twice belongs in a tool.
    ///
    /// ```
    /// # use dsh_core::prelude::*;
    /// # async fn fetch_tier() -> Result<String> { Ok("gold".into()) }
    /// async fn by_tier(turn: &mut Turn) -> Result<()> {
    ///     let tier: String = turn.memo("tier", fetch_tier()).await?;
    ///     while let Some(mut step) = turn.step().await? {
    ///         if tier == "gold" {
    ///             step.use_model("deepseek/deepseek-v4-pro")?;
    ///         }
    ///         let reply = step.request().await?;
    ///         step.call_tools(&reply).await?;
    ///     }
    ///     Ok(())
    /// }
    /// ```
    ///
    /// # Errors
    /// If `work` fails, its value doesn't survive JSON, the turn is cancelled or the store fails.
    pub async fn memo<T: Serialize + DeserializeOwned>(
        &self,
        key: impl Into<String>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T, Failure> {
        let (state, agent) = (&self.state, self.agent());
        let operation = state.memos.begin(MemoKind::Value, key.into(), self.position.step);
        state.begin().await?;
        let logged = match state.memos.recall(&operation, &**agent.context().runtime()).await {
            Recalled::Finished(record) => memos::decode(&record),
            _ if state.replaying.load(SeqCst) => None,
            _ => return memos::run_and_log(agent.session(), operation, None, work).await,
        };
        match logged {
            Some(result) => result,
            None => state.halt(Halt::Diverged).await,
        }
    }

    /// Ends the previous step, and opens the next if there is cause for one: the turn has just
    /// begun, tools have run, or input waits.
    ///
    /// It returns `None` if there is no cause, a plugin refuses the step, or a
    /// [limit](crate::agent::Limits) or [budget](crate::budget) is reached. The turn's outcome says which.
    ///
    /// # Errors
    /// If the turn is cancelled or a plugin fails. Input that was claimed returns to the inbox.
    pub async fn step(&mut self) -> Result<Option<Step<'_>>, Failure> {
        self.state.begin().await?;
        if self.owes_calls {
            return self.state.halt(Halt::Diverged).await;
        }
        let header = match self.next_logged() {
            Some(entry) => self.replay_step(entry).await?,
            None => {
                let opened = self.open_step().await;
                let failed = opened.as_ref().err();
                if !matches!(opened, Ok(Some(_))) {
                    let ending = || Ok(serde_json::to_value(&self.ending).unwrap_or_default());
                    self.note(MemoKind::Step, failed.cloned().map_or_else(ending, Err));
                    self.refuse_input()?;
                }
                opened?
            }
        };
        self.unanswered |= header.is_some();
        Ok(header.map(|header| Step::new(self, header)))
    }
}

/// Takes claimed input out of the inbox, so that it doesn't return at the turn's end.
pub(crate) fn remove_claimed(
    log: &mut Transaction<'_>,
    why: Removal,
    chosen: impl Fn(&MessageId) -> bool,
) -> Result<(), dsh_session::LogError> {
    let claimed = log.inbox().claimed().map(|queued| &queued.message.id);
    let ids: Vec<_> = claimed.filter(|id| chosen(id)).cloned().collect();
    if !ids.is_empty() {
        log.append(LogEvent::InboxRemoved(InboxRemoved { ids, why }))?;
    }
    Ok(())
}
