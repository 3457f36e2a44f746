//! The Chat Completions protocol.

mod reply;
mod request;

use std::collections::BTreeMap;

pub(super) use reply::Reader;
pub(super) use request::Encoder;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// How a reply's reasoning goes back, where that is not as `reasoning_content`. It is the data of
/// an opaque block.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Replay {
    field: ReasoningField,
    /// OpenRouter's signed reasoning.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    details: Vec<Map<String, Value>>,
    /// Gemini's signatures, by the position of their calls.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    call_extras: BTreeMap<usize, Value>,
}

impl Replay {
    const FORMAT: &str = "chat-completions/reasoning";
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ReasoningField {
    #[default]
    ReasoningContent,
    Reasoning,
    /// It came as parts of `content`, and the server takes no field for it.
    None,
}
