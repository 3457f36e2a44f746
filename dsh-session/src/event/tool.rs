use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Block, CallId, ErrorCode, Message, ToolCall, ToolResult};

/// The data of `tool/call`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolDispatch {
    /// The call, as the model wrote it.
    #[serde(flatten)]
    pub call: ToolCall,
    /// Whether its tool had declared that running it again is safe.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub repeatable: bool,
}

impl From<ToolCall> for ToolDispatch {
    fn from(call: ToolCall) -> Self {
        Self { call, repeatable: false }
    }
}

/// The data of `tool/start`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolStart {
    /// The call.
    pub call: CallId,
}

/// The data of `tool/progress`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolProgress {
    /// The running call.
    pub call: CallId,
    /// What its tool reported.
    pub text: String,
}

/// The data of `tool/outcome`: what a tool returned.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ToolOutcome {
    /// The call.
    pub call: CallId,
    /// What the model is to see.
    pub content: Vec<Block>,
    /// Set if the call failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorCode>,
    /// Data for display, which is never sent to a model.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub meta: Value,
    /// Whether it asks for no further step.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub concludes: bool,
    /// Messages for the next step.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub context: Vec<Message>,
    /// Whether the policies have had their say on it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reviewed: bool,
}

/// The data of `tool/inner-call`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InnerCall {
    /// The call whose tool makes it.
    pub parent: CallId,
    /// The call. Its id is the parent's, a dot and a number.
    #[serde(flatten)]
    pub dispatch: ToolDispatch,
}

/// The data of `tool/inner-result`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InnerResult {
    /// What the parent's tool gets. No model sees it.
    pub outcome: ToolOutcome,
    /// Whether its text is a value, written as JSON.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub json: bool,
}

/// The data of `tool/result`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolReturned {
    /// A message whose one block is the [`ToolResult`].
    pub message: Arc<Message>,
    /// Set if the call failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorCode>,
    /// Data for display, which is never sent to a model.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub meta: Value,
    /// Whether the result asks for no further step.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub concludes: bool,
}

impl From<ToolOutcome> for ToolReturned {
    fn from(ToolOutcome { call, content, error, meta, concludes, .. }: ToolOutcome) -> Self {
        let result = ToolResult { tool_call_id: call, content, is_error: error.is_some() };
        Self { message: Arc::new(result.into()), error, meta, concludes }
    }
}

impl ToolOutcome {
    /// A failed call, with `text` for the model.
    pub fn failed(call: CallId, code: ErrorCode, text: impl Into<String>) -> Self {
        let (content, context) = (vec![text.into().into()], Vec::new());
        let (error, meta) = (Some(code), Value::Null);
        Self { call, content, error, meta, concludes: false, context, reviewed: false }
    }
}
