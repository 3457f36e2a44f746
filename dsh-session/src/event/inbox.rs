use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::CancelCause;
use crate::{Message, MessageId};

/// The values that come with a prompt, by name. They are logged, and hidden from the model.
pub type PromptValues = BTreeMap<String, Value>;

/// One of the inbox's two queues.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Queue {
    /// Each of its messages gets a turn of its own.
    NextTurn,
    /// All of its messages enter the next step.
    NextStep,
}

/// The data of `inbox/added`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InboxAdded {
    /// Where it waits.
    pub queue: Queue,
    /// Whether it starts a turn when the agent is idle.
    pub wakes: bool,
    /// The input.
    pub message: Arc<Message>,
    /// What came with it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub values: Arc<PromptValues>,
}

/// The data of `inbox/replaced`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InboxReplaced {
    /// It takes the place of the waiting message that has its id.
    pub message: Arc<Message>,
}

/// The data of `inbox/claimed`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InboxClaimed {
    /// The messages, in the order in which they are to enter.
    pub ids: Vec<MessageId>,
}

/// The data of `inbox/removed`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InboxRemoved {
    /// The messages.
    pub ids: Vec<MessageId>,
    /// Why they go.
    pub why: Removal,
}

/// Why input left the inbox without entering the history.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Removal {
    /// It was withdrawn, or the inbox was cleared.
    Cancelled(CancelCause),
    /// A plugin refused its step.
    Refused,
    /// A plugin or the loop dealt with it in another way.
    Handled,
}
