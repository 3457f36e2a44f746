//! What an agent has asked of its subagents, as its log has it.

use dsh_core::agent::AgentBuilder;
use dsh_core::prelude::*;
use dsh_core::serde_json::Value;
use dsh_core::session::event::PromptValues;
use dsh_core::session::{CallId, CustomEvent, LogEvent, Projection, Record, Source};
use dsh_core::subagent::{Subagent, SubagentProvider, Subagents};
use serde::{Deserialize, Serialize};

use crate::context::tagged;
use crate::invalid;

pub(super) const SOURCE: &str = "subagents";

/// `subagent/task`: a call gives a subagent a prompt.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Task {
    /// The subagent's name.
    pub subagent: String,
    /// The name of its provider.
    pub provider: String,
    /// The call, whose id is also the prompt's key.
    pub call: CallId,
    /// A few words on it.
    pub description: String,
    /// The prompt.
    pub prompt: String,
    /// Those of the prompt that it runs for.
    pub values: PromptValues,
    /// Whether the call returns at once, and the answer comes as a message.
    pub background: bool,
    /// The JSON Schema that the answer must fit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_schema: Option<Value>,
}

impl CustomEvent for Task {
    const TYPE: &'static str = "subagent/task";
}

/// `subagent/settled`: no message is owed any more for a task in the background.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Settled {
    /// The task's call.
    pub call: CallId,
}

impl CustomEvent for Settled {
    const TYPE: &'static str = "subagent/settled";
}

#[derive(Default)]
pub(super) struct Tasks {
    pub(super) all: Vec<Task>,
    /// Those in the background that are not settled, each with its sequence number.
    owed: Vec<(u64, Task)>,
    /// The sequence number of the last cancelled turn's end, which stopped all before it.
    cancelled_at: u64,
    /// How many there have been in the background since a person last spoke.
    pub(super) unattended: usize,
}

impl Projection for Tasks {
    fn apply(&mut self, record: &Record) {
        match &record.event {
            LogEvent::TurnEnd(end) if matches!(end.reason, EndReason::Cancelled { .. }) => {
                self.cancelled_at = record.seq
            }
            LogEvent::UserMessage(it) if it.source == Source::User => self.unattended = 0,
            event if let Some(Ok(Settled { call })) = event.decode() => {
                self.owed.retain(|(_, it)| it.call != call)
            }
            event if let Some(Ok(task)) = event.decode::<Task>() => {
                self.unattended += usize::from(task.background);
                self.owed.extend(task.background.then(|| (record.seq, task.clone())));
                self.all.push(task);
            }
            _ => {}
        }
    }
}

/// The tasks that `agent` has in the background, and will get a message about.
pub fn in_background(agent: &LocalAgent) -> Vec<Task> {
    let own = agent.header().shared_len();
    agent.session().project(|it: &Tasks| {
        it.owed.iter().filter(|(seq, _)| *seq >= own).map(|(_, it)| it.clone()).collect()
    })
}

/// Whether a turn was cancelled while `task` was in the background.
pub(super) fn is_stopped(agent: &LocalAgent, task: &Task) -> bool {
    agent.session().project(|it: &Tasks| {
        it.owed.iter().any(|(seq, own)| own.call == task.call && *seq < it.cancelled_at)
    })
}

/// The first and the latest task of the subagent with this name.
pub(crate) fn of(agent: &LocalAgent, name: &str) -> Result<(Task, Task)> {
    let found = agent.session().project(|it: &Tasks| {
        let mut own = it.all.iter().filter(|it| it.subagent == name);
        Some((own.clone().next()?.clone(), own.next_back()?.clone()))
    });
    found.ok_or_else(unknown)
}

fn unknown() -> Error {
    invalid("You have no such subagent. `list_agents` lists them.")
}

/// Tells the agent that started you something at once, while you go on. Your final answer reaches it anyway.
#[tool(idempotent)]
async fn report(output: String, call: Call) -> Result<&'static str> {
    let (parent, name) = call
        .agent()
        .parent()
        .zip(call.agent().header().subagent.as_ref())
        .ok_or("You have no parent.")?;
    let message = Message::context(
        SOURCE,
        format!("A subagent reports.\n{}", tagged("report", name, &format!("{output:.20000}"))),
    );
    parent.inject(Prompt::new(message).key(call.idempotency_key())).await?;
    Ok("It has been told.")
}

impl Task {
    pub(super) fn prompt(&self) -> Prompt {
        Prompt::new(&self.prompt).key(&self.call).with_values(self.values.clone())
    }

    pub(super) fn find(&self, parent: &LocalAgent) -> Result<Subagent> {
        Subagent::all(parent).into_iter().find(|it| it.name() == self.subagent).ok_or_else(unknown)
    }

    pub(super) async fn open(&self, parent: &LocalAgent) -> Result<Agent> {
        let provider =
            parent.context().get::<Subagents>().and_then(|it| it.get(parent, &self.provider));
        let provider =
            provider.ok_or_else(|| format!("The provider `{}` is gone.", self.provider))?;
        let may_report = of(parent, &self.subagent)?.0.background;
        self.find(parent)?.open(&Own { provider, may_report }).await
    }
}

struct Own {
    provider: std::sync::Arc<dyn SubagentProvider>,
    may_report: bool,
}

impl SubagentProvider for Own {
    fn describe(&self, parent: &LocalAgent, builder: AgentBuilder) -> AgentBuilder {
        self.provider.describe(parent, builder).tools(self.may_report.then(|| report().contained()))
    }
}
