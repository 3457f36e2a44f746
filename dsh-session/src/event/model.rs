use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Place;
use crate::{Failure, Message, ModelName, RequestHeader, RequestId, ToolCall, Usage};

/// The data of `request/header`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HeaderChange {
    /// The whole header.
    pub header: Arc<RequestHeader>,
    /// Why it is logged.
    pub reason: HeaderReason,
}

/// Why a header is logged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HeaderReason {
    /// It is the session's first.
    Initial,
    /// It is the first since the session was opened again.
    Resume,
    /// It differs from the one before.
    Change,
}

/// The data of `request/context`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RequestContext {
    /// The model in use.
    pub model: ModelName,
    /// Its context window in tokens, if its adapter knows it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context_window: Option<u64>,
}

/// The data of `request/side`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SideRequest {
    /// What it is for, such as `title`.
    pub key: String,
    /// Its own header.
    pub header: Arc<RequestHeader>,
    /// The positions, in the history of this moment, of the messages that it starts with.
    pub history: Range<usize>,
    /// The messages that follow those.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extra: Vec<Arc<Message>>,
    /// Set if the turn's loop made it, which gets the reply again when it is replayed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub place: Option<Place>,
}

/// The data of `request/error`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestFailed {
    /// The request.
    pub request: RequestId,
    /// How it failed.
    pub failure: Failure,
    /// What it cost, as far as the provider said.
    #[serde(default, skip_serializing_if = "Usage::is_unknown")]
    pub usage: Usage,
}

/// What a delta is a piece of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeltaKind {
    /// The answer.
    Text,
    /// The reasoning.
    Reasoning,
    /// The arguments of the reply's call with this index.
    Arguments(u32),
}

/// The data of `assistant/chunk`: neighbouring deltas of one kind, packed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AssistantChunk {
    /// The request being answered.
    pub request: RequestId,
    /// What the deltas are pieces of.
    pub kind: DeltaKind,
    /// The deltas, joined.
    pub text: String,
    /// Each delta's length in bytes.
    pub lengths: Vec<u32>,
}

/// How a reply ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Finish {
    /// The model was done, and called no tool.
    Stop,
    /// The model called tools.
    ToolCalls,
    /// The output limit cut it off. Its calls are dropped.
    MaxTokens,
    /// A cancel cut it off. Its calls are dropped.
    Interrupted,
}

/// A model's reply: the data of `assistant/message` and `side/reply`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reply {
    /// The request that it answers.
    pub request: RequestId,
    /// What the model wrote.
    pub message: Arc<Message>,
    /// How it ended.
    pub finish: Finish,
    /// What it cost.
    #[serde(default)]
    pub usage: Usage,
}

impl Reply {
    /// A reply from its parts.
    pub fn new(request: RequestId, message: Message, finish: Finish, usage: Usage) -> Self {
        Self { request, message: Arc::new(message), finish, usage }
    }

    /// The text of its message.
    pub fn text(&self) -> String {
        self.message.text()
    }

    /// The calls of its message, in order.
    pub fn tool_calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.message.tool_calls()
    }
}
