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
mod recovery;
mod side;
mod state;
mod step;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use cordis::{KernelError, Result};
use dsh_session::event::{
    EndReason, InboxRemoved, MemoKind, PromptValues, Removal, StepNumber, StepStart,
};
use dsh_session::{
    ErrorCode, Failure, History, Log, LogEvent, Message, MessageId, RequestHeader, Settings,
    ToolChoice, Transaction,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use loops::{IntoLoop, Loop, LoopFn, Loops, default_loop, loops};
pub use side::Side;
pub(crate) use state::{Halt, TurnState};
pub use step::Step;

use crate::agent::{next_step_input, read_value};
use crate::budget::account::Account;
use crate::output::{self, Answers};
use crate::{LocalAgent, PromptValue};
use journal::Journal;
use memos::Recalled;

/// How many steps may run before other tasks get the thread, when nothing in them had to wait.
const STEPS_PER_YIELD: u32 = 32;

pub(crate) fn cancelled() -> Failure {
    Failure::new(ErrorCode::Cancelled, "the turn was cancelled")
}

pub(crate) fn plugin_failure(error: cordis::Error) -> Failure {
    Failure::from_error(&error, ErrorCode::Plugin)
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

    async fn open_step(&mut self) -> Result<Option<RequestHeader>, Failure> {
        let session = self.agent().session().clone();
        self.unanswered |= session.transact(|log| {
            let skipped = log.open_calls().len() > 0;
            log.end_step().map(|()| skipped)
        })?;
        if std::mem::take(&mut self.resumed) {
            (self.unanswered, self.cut_off) = session.read(journal::progress);
        }
        if self.position.step % STEPS_PER_YIELD == STEPS_PER_YIELD - 1 {
            self.agent().context().runtime().yield_now().await;
        }
        if self.ending.is_some() || !self.has_cause().await? {
            return Ok(None);
        }
        if let Some(why) = self.reason_to_halt().await {
            return self.state.halt(why).await;
        }
        let mut messages = self.agent().claim_for_step(&self.state.values)?;
        let limits = self.agent().limits();
        if self.position.step >= limits.steps {
            return Ok(self.end(EndReason::Limit { limit: "steps".into() }));
        }
        if self.forced > limits.continuations {
            return Ok(self.end(EndReason::Limit { limit: "continuations".into() }));
        }
        let account = Account::of(self.agent())?;
        if let Some(account) = &account {
            match Box::pin(account.allow_step()).await {
                Err(Failure { limit: Some(limit), .. }) => {
                    return Ok(self.end(EndReason::Limit { limit: limit.into() }));
                }
                checked => checked?,
            }
        }
        messages.extend_from_slice(&self.input);
        if self.position.step == 0 {
            messages.extend(self.state.wanted().map(|wanted| wanted.instruction()));
        }
        let header = self.prepare(&mut messages).await?;

        let number = StepNumber { step: self.position.step + 1, ..self.position };
        match self.admit(number, messages).await? {
            Admission::Reject(reason) => Ok(self.end(EndReason::Blocked { reason })),
            Admission::Enter(messages) if messages.is_empty() && !self.unanswered => {
                session.transact(|log| remove_claimed(log, Removal::Handled, |_| true))?;
                let reason = self.reason();
                Ok(self.end(reason))
            }
            Admission::Enter(messages) => {
                let (StepNumber { turn, step }, inputs) = (number, messages.len());
                session.transact(|log| {
                    log.append(LogEvent::StepStart(StepStart { turn, step, inputs }))?;
                    self.position = number;
                    messages.into_iter().try_for_each(|message| log.append(message).map(drop))?;
                    remove_claimed(log, Removal::Handled, |_| true)
                })?;
                self.input.clear();
                account.inspect(Account::count_step);
                Ok(Some(header))
            }
        }
    }

    /// Why the loop is to stop at this boundary between steps, if it is.
    async fn reason_to_halt(&self) -> Option<Halt> {
        let agent = self.agent();
        let swapped = || {
            let both = agent.services().loops.find(agent.context()).zip(self.running.as_ref());
            both.is_some_and(|(found, running)| !Arc::ptr_eq(&found.body, &running.body))
        };
        if let Some(why) = agent.reason_to_halt() {
            return Some(why);
        }
        // While its own loop reloads, an agent sees the inherited one.
        (swapped() && agent.check_plugins().await.is_ok() && swapped()).then_some(Halt::Swap)
    }

    async fn admit(&self, step: StepNumber, messages: Vec<Message>) -> Result<Admission, Failure> {
        let (agent, values) = (self.agent().clone(), self.state.values.clone());
        let event = PreStep { agent, step, messages, values };
        let enter = |event: PreStep| async { Ok(Admission::Enter(event.messages)) };
        let admission = self.agent().context().waterfall(event, enter).await;
        self.state.check_live()?;
        admission.map_err(plugin_failure)
    }

    /// Hands back the input of a step that a plugin has refused, or a prompt that a limit left no step for.
    fn refuse_input(&self) -> Result<(), Failure> {
        match self.ending {
            Some(EndReason::Blocked { .. }) => {}
            Some(EndReason::Limit { .. }) if self.position.step == 0 => {}
            _ => return Ok(()),
        }
        // Once the input is gone, only this can tell a replay why.
        self.state.log_noted()?;
        Ok(self.agent().session().transact(|log| {
            let refused = self.prompts_of_next_step(log);
            remove_claimed(log, Removal::Refused, |id| refused.contains(id))
        })?)
    }

    /// The input that asked for the next step: the turn's prompt, or later any steering. If that
    /// returned to the inbox when it is refused, it would get every later prompt refused too.
    fn prompts_of_next_step(&self, log: &Log) -> Vec<MessageId> {
        if self.position.step == 0 {
            return self.prompt.iter().map(|prompt| prompt.id.clone()).collect();
        }
        let steering = log.inbox().claimed().filter(|queued| queued.wakes);
        steering.map(|queued| queued.message.id.clone()).collect()
    }

    fn end(&mut self, reason: EndReason) -> Option<RequestHeader> {
        self.ending = Some(reason);
        None
    }

    async fn has_cause(&mut self) -> Result<bool, Failure> {
        let session = self.state.agent.session();
        // What is claimed and has not entered was left by a crash, or by a step that failed to open.
        let waits = |log: &Log| {
            log.inbox().claimed().next().is_some()
                || next_step_input(log, &self.state.values).next().is_some()
        };
        let input_waits = || session.read(waits);
        if self.position.step == 0 || self.unanswered || !self.input.is_empty() {
            return Ok(true);
        }
        if input_waits() {
            self.forced = 0;
            return Ok(true);
        }
        if let Some(problem) = self.problem_to_mend() {
            self.input.push(output::repair_request(&problem));
            return Ok(true);
        }
        let event = TurnStopping { agent: self.agent().clone(), step: self.position };
        self.agent().context().serial(event).await.map_err(plugin_failure)?;
        let forced = input_waits();
        self.forced += u32::from(forced);
        Ok(forced)
    }

    /// What is wrong with a typed answer, if the model may still mend it.
    fn problem_to_mend(&self) -> Option<String> {
        let judge = self.agent().judge_of(&self.prompt.as_ref().filter(|_| !self.cut_off)?.id)?;
        let answer = |it: &Answers| it.last.clone().filter(|_| it.repairs < judge.repairs);
        (judge.problem_of)(&self.agent().session().project(answer)?.text())
    }

    /// The step's header. Adds any change of facts to `messages`.
    async fn prepare(&self, messages: &mut Vec<Message>) -> Result<RequestHeader, Failure> {
        let agent = self.agent();
        agent.check_plugins().await.map_err(|error: KernelError| plugin_failure(error.into()))?;
        let services = agent.services();
        let tools = services.tools.offered(agent);
        let assembly = services.system_prompt.assemble(agent, &self.settings, tools).await;
        let assembly = assembly.map_err(plugin_failure)?;
        messages.extend(services.system_prompt.changed_facts(agent));

        let mut header = RequestHeader::new(self.settings.clone());
        // Mending an answer must not repeat the work of its tools.
        let mending = || {
            messages.iter().any(output::is_repair)
                || agent.session().project(|it: &Answers| it.repairs > 0)
        };
        if self.settings.output_schema.is_some() && mending() {
            header.settings.tool_choice = Some(ToolChoice::None);
        }
        let texts: Vec<_> = assembly.sections.into_iter().map(|(_, text)| text).collect();
        (header.system, header.tools) = (texts.join("\n\n"), assembly.tools);
        Ok(header)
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
