//! Messages: what a model reads and writes.

use base64::Engine;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{CallId, MessageId, ModelName};

/// One message. The system prompt is not a message; it is in the [header](crate::RequestHeader).
///
/// ```
/// use dsh_session::{Image, Message};
///
/// let message = Message::user("What is this?").and(Image::from_bytes("image/png", b"\x89PNG"));
/// assert_eq!(message.text(), "What is this?");
/// assert_eq!(message.content.len(), 2);
/// ```
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Given by the log, if it is empty when the message is appended.
    pub id: MessageId,
    /// Which side of the conversation it is on.
    pub role: Role,
    /// Its blocks, in order.
    #[serde(deserialize_with = "exactly")]
    pub content: Vec<Block>,
    /// Who made it. Models never see this.
    pub source: Source,
}

/// A growing `Vec` has room for four blocks, and most messages have one.
fn exactly<'de, D: serde::Deserializer<'de>>(blocks: D) -> Result<Vec<Block>, D::Error> {
    Box::<[Block]>::deserialize(blocks).map(Vec::from)
}

/// A side of the conversation. Tool results are on the user's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Input to the model.
    User,
    /// Output of the model.
    Assistant,
}

/// Who made a message.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Source {
    /// A person, or the program that embeds the agent.
    User,
    /// A model.
    Model {
        /// Which one.
        model: ModelName,
    },
    /// A tool.
    Tool,
    /// A model that is not known, in an imported conversation.
    Imported,
    /// A plugin that adds context.
    Plugin {
        /// Its name.
        plugin: String,
    },
}

/// One piece of a message.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Block {
    /// Plain text.
    Text {
        /// The text.
        text: String,
    },
    /// A model's reasoning, kept apart from its answer.
    Reasoning {
        /// The reasoning.
        text: String,
    },
    /// An image.
    Image(Image),
    /// A model's call of a tool.
    ToolCall(ToolCall),
    /// The answer to a call. It is the only block of its message.
    ToolResult(ToolResult),
    /// Data that only its provider understands.
    Opaque(Opaque),
}

/// An image, in the log or by address.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum Image {
    /// The image itself.
    Inline {
        /// Such as `image/png`.
        media_type: String,
        /// Its bytes, in Base64.
        data: String,
    },
    /// An address that the provider fetches.
    Url {
        /// The address.
        url: String,
    },
    /// One whose bytes are not at hand. The model is told that there was an image.
    Missing {
        /// What it was known by.
        missing: String,
    },
}

impl Image {
    /// An image from the bytes of its file.
    pub fn from_bytes(media_type: impl Into<String>, bytes: &[u8]) -> Self {
        let data = base64::engine::general_purpose::STANDARD.encode(bytes);
        Self::Inline { media_type: media_type.into(), data }
    }
}

/// A model's call of a tool.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolCall {
    /// Unique in the session.
    pub id: CallId,
    /// The tool's name.
    pub name: String,
    /// The arguments exactly as the model wrote them, which may not be valid JSON.
    pub arguments: String,
}

impl ToolCall {
    /// The arguments as JSON text. Blank arguments mean `{}`.
    pub fn arguments_json(&self) -> &str {
        if self.arguments.trim().is_empty() { "{}" } else { &self.arguments }
    }
}

/// The answer to a [`ToolCall`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolResult {
    /// The call that this answers.
    pub tool_call_id: CallId,
    /// Text and images.
    #[serde(deserialize_with = "exactly")]
    pub content: Vec<Block>,
    /// Whether the call failed.
    #[serde(default)]
    pub is_error: bool,
}

impl ToolResult {
    /// Its text blocks, joined.
    pub fn text(&self) -> String {
        Block::join_text(&self.content)
    }
}

/// A provider's own data, such as a signature. It follows the block that it belongs to, and returns
/// unchanged to the model that made it, and to no other.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Opaque {
    /// Says which adapter reads it, and how.
    pub format: String,
    /// The data.
    pub data: Value,
}

impl Block {
    /// The text, if this is a text block.
    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text { text } => Some(text),
            _ => None,
        }
    }

    /// The text blocks among `blocks`, joined with nothing between them.
    pub fn join_text(blocks: &[Self]) -> String {
        blocks.iter().filter_map(Self::as_text).collect()
    }
}

impl From<String> for Block {
    fn from(text: String) -> Self {
        Self::Text { text }
    }
}

impl From<&str> for Block {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<Image> for Block {
    fn from(image: Image) -> Self {
        Self::Image(image)
    }
}

impl Message {
    pub(crate) fn new(role: Role, source: Source, content: Vec<Block>) -> Self {
        Self { id: MessageId::default(), role, content, source }
    }

    /// A message from a person.
    pub fn user(content: impl Into<Block>) -> Self {
        Self::new(Role::User, Source::User, vec![content.into()])
    }

    /// Context from `plugin`. The model sees an ordinary user message, so any framing belongs in
    /// the text.
    pub fn context(plugin: impl Into<String>, content: impl Into<Block>) -> Self {
        Self::new(Role::User, Source::Plugin { plugin: plugin.into() }, vec![content.into()])
    }

    /// Whether it is [context](Self::context) from `plugin`.
    pub fn is_context_from(&self, plugin: &str) -> bool {
        matches!(&self.source, Source::Plugin { plugin: its } if its == plugin)
    }

    /// A reply of `model`.
    pub fn assistant(model: ModelName, content: Vec<Block>) -> Self {
        Self::new(Role::Assistant, Source::Model { model }, content)
    }

    /// The message with one more block.
    #[must_use]
    pub fn and(mut self, block: impl Into<Block>) -> Self {
        self.content.push(block.into());
        self
    }

    /// Its text blocks, joined. Reasoning and tool results are left out.
    pub fn text(&self) -> String {
        Block::join_text(&self.content)
    }

    /// Its reasoning blocks, joined.
    pub fn reasoning(&self) -> String {
        let texts = self.content.iter().filter_map(|block| match block {
            Block::Reasoning { text } => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }

    /// Its tool calls, in order.
    pub fn tool_calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.content.iter().filter_map(|block| match block {
            Block::ToolCall(call) => Some(call),
            _ => None,
        })
    }

    /// The tool result, if that is what this message is.
    pub fn tool_result(&self) -> Option<&ToolResult> {
        match &self.content[..] {
            [Block::ToolResult(result)] => Some(result),
            _ => None,
        }
    }
}

impl From<ToolResult> for Message {
    fn from(result: ToolResult) -> Self {
        Self::new(Role::User, Source::Tool, vec![Block::ToolResult(result)])
    }
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        Self::user(text)
    }
}

impl From<String> for Message {
    fn from(text: String) -> Self {
        Self::user(text)
    }
}

impl From<&String> for Message {
    fn from(text: &String) -> Self {
        Self::user(text.as_str())
    }
}
