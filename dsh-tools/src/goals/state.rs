//! A session's goal, as its log has it.

use dsh_core::prelude::*;
use dsh_core::session::event::{PromptValues, Removal};
use dsh_core::session::{CallId, CustomEvent, LogEvent, Projection, Record, Source};
use serde::{Deserialize, Serialize};

pub(super) const SOURCE: &str = "goal";
/// What the key of each round begins with.
pub(super) const ROUND_KEY: &str = "goal/";

/// What a session is to achieve.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Goal {
    /// Such as `goal-1`.
    pub id: String,
    /// Grows with each change.
    pub revision: u32,
    /// What is to be achieved.
    pub objective: String,
    /// How it stands.
    pub phase: Phase,
    /// How many turns it has started.
    pub rounds: u32,
    /// How many it may.
    pub max_rounds: u32,
    /// Why it is blocked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocked_reason: Option<String>,
}

/// How a [`Goal`] stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Phase {
    /// Each turn is followed by another.
    Active,
    /// A person has paused it, or a turn was cancelled, failed or was cut short.
    Paused,
    /// The model can get no further.
    Blocked,
    /// Its rounds are used up, or a turn has reached a limit.
    OutOfBudget,
    /// It is achieved.
    Complete,
}

/// `goal/change`: the session's goal from here on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GoalChanged {
    /// The goal.
    pub goal: Goal,
    /// The call that changed it, unless a person did.
    pub call: Option<CallId>,
    /// Those of the prompt that its rounds run for.
    pub values: PromptValues,
}

impl CustomEvent for GoalChanged {
    const TYPE: &'static str = "goal/change";
}

#[derive(Default)]
pub(super) struct State {
    pub(super) latest: Option<GoalChanged>,
    /// How many goals there have been.
    pub(super) count: u32,
    /// Whether a person has spoken in this turn.
    pub(super) has_person: bool,
}

impl Projection for State {
    fn apply(&mut self, record: &Record) {
        let active =
            self.latest.as_mut().map(|it| &mut it.goal).filter(|it| it.phase == Phase::Active);
        match (&record.event, active) {
            (LogEvent::TurnStart(_), _) => self.has_person = false,
            (LogEvent::UserMessage(it), _) if it.source == Source::User => self.has_person = true,
            (LogEvent::UserMessage(it), Some(goal)) if it.is_context_from(SOURCE) => {
                goal.rounds += 1
            }
            (LogEvent::TurnEnd(end), Some(goal)) => {
                goal.phase = match end.reason {
                    EndReason::Completed | EndReason::MaxTokens
                        if goal.rounds < goal.max_rounds =>
                    {
                        Phase::Active
                    }
                    EndReason::Completed | EndReason::MaxTokens | EndReason::Limit { .. } => {
                        Phase::OutOfBudget
                    }
                    _ => Phase::Paused,
                };
            }
            (LogEvent::InboxRemoved(it), Some(goal)) if matches!(it.why, Removal::Cancelled(_)) => {
                if it
                    .ids
                    .iter()
                    .any(|id| id.as_str().starts_with(Prompt::id_for(ROUND_KEY).as_str()))
                {
                    goal.phase = Phase::Paused;
                }
            }
            (other, _) => {
                if let Some(Ok(changed)) = other.decode::<GoalChanged>() {
                    self.count += u32::from(changed.goal.revision == 1);
                    self.latest = Some(changed);
                }
            }
        }
    }
}
