use serde::{Deserialize, Serialize};

use crate::Failure;

/// The data of `turn/start`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TurnStart {
    /// Counted from 1 in the session.
    pub turn: u32,
    /// The loop that runs it. Empty if there is none.
    #[serde(rename = "loop")]
    pub loop_name: String,
    /// That loop's version.
    pub loop_version: u32,
}

/// The data of `turn/end`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TurnEnd {
    /// The turn that ends.
    pub turn: u32,
    /// Why.
    pub reason: EndReason,
}

/// The data of `step/start` and `step/end`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepNumber {
    /// The turn that the step is in.
    pub turn: u32,
    /// Counted from 1 in that turn.
    pub step: u32,
}

/// Why a turn ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum EndReason {
    /// The loop finished.
    Completed,
    /// A plugin refused the input.
    Blocked {
        /// Its reason.
        reason: String,
    },
    /// The last reply was cut off by the model's output limit.
    MaxTokens,
    /// A limit was reached.
    Limit {
        /// Which one, such as `steps`.
        limit: String,
    },
    /// It was cancelled.
    Cancelled {
        /// By whom.
        cause: CancelCause,
    },
    /// Its process stopped, and a later one closed it.
    Interrupted,
    /// The agent closed before the prompt's turn began. The prompt is still in the inbox, and runs
    /// when the session is next opened and woken. No turn is logged with this.
    Waiting,
    /// It failed.
    Error {
        /// How.
        failure: Failure,
    },
}

/// Who cancelled a turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CancelCause {
    /// A person, or the program that embeds the agent.
    User,
    /// The agent that started this one.
    Parent,
    /// A hook or a policy.
    Hook,
    /// The agent was disposed.
    Disposed,
}
