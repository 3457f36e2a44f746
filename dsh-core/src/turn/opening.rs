//! Whether a step opens, and with what.

use std::sync::Arc;

use cordis::KernelError;
use dsh_session::event::{EndReason, Removal, StepNumber, StepStart};
use dsh_session::{Failure, Log, LogEvent, Message, MessageId, RequestHeader, ToolChoice};

use super::{
    Admission, Halt, PreStep, Preparing, Turn, TurnStopping, journal, plugin_failure,
    remove_claimed,
};
use crate::agent::next_step_input;
use crate::budget::account::Account;
use crate::output::{self, Answers};

/// How many steps may run before other tasks get the thread, when nothing in them had to wait.
const STEPS_PER_YIELD: u32 = 32;

impl Turn {
    pub(super) async fn open_step(&mut self) -> Result<Option<RequestHeader>, Failure> {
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
        let _pass = self.agent().services().gate.pass().await;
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

    pub(super) async fn admit(
        &self,
        step: StepNumber,
        messages: Vec<Message>,
    ) -> Result<Admission, Failure> {
        let (agent, values) = (self.agent().clone(), self.state.values.clone());
        let event = PreStep { agent, step, messages, values };
        let enter = |event: PreStep| async { Ok(Admission::Enter(event.messages)) };
        let admission = self.agent().context().waterfall(event, enter).await;
        self.state.check_live()?;
        admission.map_err(plugin_failure)
    }

    /// Hands back the input of a step that a plugin has refused, or a prompt that a limit left no step for.
    pub(super) fn refuse_input(&self) -> Result<(), Failure> {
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
    pub(super) async fn prepare(
        &self,
        messages: &mut Vec<Message>,
    ) -> Result<RequestHeader, Failure> {
        let agent = self.agent();
        agent.check_plugins().await.map_err(|error: KernelError| plugin_failure(error.into()))?;
        if agent.context().has_listeners::<Preparing>() {
            let heard =
                Box::pin(agent.context().parallel(Preparing { agent: agent.clone() })).await;
            heard.map_err(|error| plugin_failure(error.into()))?;
        }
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
