use serde::{Deserialize, Serialize};

use crate::{Failure, MessageId};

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
    /// The input that it is for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt: Option<MessageId>,
}

/// The data of `turn/restart`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TurnRestart {
    /// The loop that goes on.
    #[serde(rename = "loop")]
    pub loop_name: String,
    /// That loop's version.
    pub loop_version: u32,
}

/// The data of `turn/park`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TurnPark {
    /// What it waits for.
    pub why: Park,
}

/// Why a turn is parked.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Park {
    /// It goes on when an [`Ask`](super::Ask) is answered.
    Ask,
    /// It goes on when it is told to.
    Pause,
}

/// The data of `turn/resume`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TurnResume {}

/// The data of `turn/stop` and `turn/end`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TurnEnd {
    /// The turn that ends.
    pub turn: u32,
    /// Why.
    pub reason: EndReason,
}

/// The data of `step/start`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepStart {
    /// The turn that the step is in.
    pub turn: u32,
    /// Counted from 1 in that turn.
    pub step: u32,
    /// How many `user/message`s follow it. If fewer do, the log was cut among them.
    #[serde(default)]
    pub inputs: usize,
}

impl StepStart {
    /// Its number, and its turn's.
    pub fn number(&self) -> StepNumber {
        StepNumber { turn: self.turn, step: self.step }
    }
}

/// A step's place in its session: the data of `step/end`.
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
    /// It was left unfinished, and a new prompt closed it.
    Interrupted,
    /// It has not ended: it waits for an answer, is paused, is behind such a turn, or its agent
    /// closed first. Only a prompt's outcome says this; no turn is logged with it.
    Waiting,
    /// It failed.
    Error {
        /// How.
        failure: Failure,
    },
}

impl From<CancelCause> for EndReason {
    fn from(cause: CancelCause) -> Self {
        Self::Cancelled { cause }
    }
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
