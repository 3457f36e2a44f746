//! The Chat Completions protocol.

mod reply;
mod request;

use std::sync::Arc;

use dsh_core::model::ChunkStream;
use dsh_core::session::Request;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::http::{Clients, Endpoint};

pub(crate) const PATH: &str = "/chat/completions";

/// Where servers differ in what they accept. Replies are read the same way from all.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// Wants `max_completion_tokens`.
    OpenAi,
    /// Wants `reasoning_content` on every assistant message, and has its own switch for thinking.
    DeepSeek,
    Compatible,
}

/// How a reply's reasoning goes back, where that is not as `reasoning_content`. It is the data of
/// an opaque block.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Replay {
    field: ReasoningField,
    /// OpenRouter's signed reasoning.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    details: Vec<Map<String, Value>>,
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

pub(crate) fn stream(
    clients: Arc<Clients>,
    endpoint: Endpoint,
    dialect: Dialect,
    request: &Request,
) -> ChunkStream {
    endpoint.stream(clients, request::encode(request, dialect), reply::ReplyReader::default())
}
