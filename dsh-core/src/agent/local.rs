use std::ops::Deref;
use std::sync::Arc;

use cordis::{Context, KernelError};
use dsh_session::event::PromptValues;
use dsh_session::{
    CustomEvent, ErrorCode, Failure, LogEvent, Message, MessageId, RequestHeader, Session, Settings,
};

use super::driver::claim;
use super::live::{Live, Services, check_ready, next_step_input};
use super::{Agent, Agents, Limits};
use crate::budget::purse::Purse;
use crate::output::Judge;
use crate::turn::{Halt, Side, cancelled};

/// An [`Agent`] in this process, as its tools, listeners and loop get it.
#[derive(Debug, Clone)]
pub struct LocalAgent(pub(super) Agent);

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

    /// The agent that it lives inside, if it is a [subagent](crate::subagent).
    pub fn parent(&self) -> Option<Self> {
        self.header().subagent.as_ref().and(self.live().parent.as_ref()).map(Agent::to_local)
    }

    /// Its topmost [parent](Self::parent), or else itself.
    pub fn root(&self) -> Self {
        self.parent().map_or_else(|| self.clone(), |parent| parent.root())
    }

    /// Appends a plugin's event, whether or not its turn is parked, and returns once that is durable.
    ///
    /// # Errors
    /// If it is disposed, another process has the session, or the store fails.
    pub async fn record(&self, event: &impl CustomEvent) -> cordis::Result<()> {
        let event = LogEvent::custom(event)?;
        Ok(self.durably(|hold| self.change(hold, |log| log.append(event).map(drop))).await?)
    }

    /// A request beside the conversation, in or between turns, with the agent's model and the
    /// history, but no system prompt or tools. `key` says what it is for.
    pub fn side(&self, key: impl Into<String>) -> Side {
        let header = RequestHeader::new(self.settings().for_free_text());
        Side::new(self, self.live().closing.clone(), key, header)
    }

    /// Starts work on an idle agent's history, such as a compaction. Input is still accepted, and its
    /// turns start when the guard is dropped.
    ///
    /// # Errors
    /// If a turn is open.
    pub fn maintain(&self) -> Result<Maintenance, Failure> {
        self.session().read(|log| {
            if log.in_turn() {
                let message = "a turn is open; try again when the agent is idle";
                return Err(Failure::new(ErrorCode::InvalidRequest, message));
            }
            self.live().control.lock().maintainers += 1;
            Ok(Maintenance(self.clone()))
        })
    }

    /// Why its turn is to stop at the next boundary between steps, if it is.
    pub(crate) fn reason_to_halt(&self) -> Option<Halt> {
        let paused = self.live().control.lock().pause.then_some(Halt::Pause);
        paused.or_else(|| self.services().draining.is_cancelled().then_some(Halt::Leave))
    }

    pub(crate) fn judge_of(&self, prompt: &MessageId) -> Option<Arc<Judge>> {
        let control = self.live().control.lock();
        control.judges.iter().find_map(|(id, judge)| (id == prompt).then(|| judge.upgrade())?)
    }

    pub(crate) fn purse(&self) -> &Purse {
        &self.live().purse
    }

    /// The parent whose budgets it counts against, if it does.
    pub(crate) fn paying_parent(&self) -> Result<Option<Self>, Failure> {
        let header = self.header();
        let Some(id) = header.parent.as_ref().filter(|_| header.charged_as.is_some()) else {
            return Ok(None);
        };
        let kept = self.live().parent.clone().filter(|it| !it.0.live.closing.is_cancelled());
        let open = kept.or_else(|| self.context().get::<Agents>()?.get(id));
        // An id can be used again, and a line of parents must end.
        let parent =
            open.filter(|it| it.header().depth < header.depth && it.header().owner == header.owner);
        parent.map(|parent| Some(parent.to_local())).ok_or_else(|| {
            let message =
                format!("this agent counts against the budget of `{id}`; open that one first");
            Failure::new(ErrorCode::InvalidRequest, message)
        })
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
            log.open_turn().filter(|turn| turn.stop.is_none()).ok_or_else(cancelled)?;
            claim(log, next_step_input(log, values).cloned().collect())?;
            Ok(log.inbox().claimed().map(|queued| Message::clone(&queued.message)).collect())
        })
    }
}

/// Holds an agent's turns back until it is dropped. See [`LocalAgent::maintain`].
#[derive(Debug)]
#[must_use = "turns are held back only while this lives"]
pub struct Maintenance(LocalAgent);

impl Drop for Maintenance {
    fn drop(&mut self) {
        let mut control = self.0.live().control.lock();
        control.maintainers -= 1;
        let wanted = std::mem::take(&mut control.held_back);
        drop(control);
        if wanted {
            self.0.wake();
        }
    }
}
