use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{AskId, ToolCall};

/// What a call needs from a person before it can go on: the data of `ask/opened`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ask {
    /// What its answer names.
    pub id: AskId,
    /// The call. An answer serves this call, with these arguments, and no other.
    pub call: ToolCall,
    /// Who asks.
    pub kind: AskKind,
    /// The policy's reason, or the tool's question.
    pub text: String,
    /// What the tool adds for display, such as choices.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub details: Value,
}

impl Ask {
    /// An ask with no details.
    pub fn new(id: AskId, call: ToolCall, kind: AskKind, text: impl Into<String>) -> Self {
        Self { id, call, kind, text: text.into(), details: Value::Null }
    }

    /// The call that is to be approved, or `None` for a question.
    pub fn to_approve(&self) -> Option<&ToolCall> {
        match &self.kind {
            AskKind::Approval => Some(&self.call),
            AskKind::Inner { call, .. } => Some(call),
            AskKind::Question { .. } => None,
        }
    }
}

/// Who makes an [`Ask`]. A call has at most one of each value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum AskKind {
    /// A policy, before the tool runs.
    Approval,
    /// The running tool.
    Question {
        /// The tool's name for the question.
        key: String,
        /// How many questions with that key the call asked before.
        nth: u32,
    },
    /// A policy, about a call that the running tool makes in its turn, such as a subagent's. It is an approval.
    Inner {
        /// The tool's name for it.
        key: String,
        /// That call.
        call: ToolCall,
    },
}

/// A person's answer to an [`Ask`], with their name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Answer {
    /// The call may run. It answers only an approval.
    Approved {
        /// Who says so.
        by: String,
    },
    /// The call must not run, or the question will not be answered.
    Rejected {
        /// Who says so.
        by: String,
        /// What the model is told.
        reason: String,
    },
    /// It answers only a question.
    Replied {
        /// Who says so.
        by: String,
        /// What the tool gets.
        value: Value,
    },
}

impl Answer {
    /// [`Approved`](Self::Approved) by `by`.
    pub fn approve(by: impl Into<String>) -> Self {
        Self::Approved { by: by.into() }
    }

    /// [`Rejected`](Self::Rejected) by `by`.
    pub fn reject(by: impl Into<String>, reason: impl Into<String>) -> Self {
        Self::Rejected { by: by.into(), reason: reason.into() }
    }

    /// [`Replied`](Self::Replied) by `by`.
    pub fn reply(by: impl Into<String>, value: impl Into<Value>) -> Self {
        Self::Replied { by: by.into(), value: value.into() }
    }
}

/// The data of `ask/answered`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Answered {
    /// The ask.
    pub ask: AskId,
    /// Its one answer.
    pub answer: Answer,
}
