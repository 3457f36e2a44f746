//! Encoding a request. Each message and each header is encoded once in a session.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use dsh_core::session::{
    Block, Image, Message, ModelName, Request, RequestHeader, Role, Source, ToolCall, ToolResult,
    ToolSchema,
};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Dialect, ReasoningField, Replay};
use crate::http::{Body, Pieces};

pub(super) fn encode(request: &Request, dialect: Dialect) -> Body {
    let header = request.header();
    let model = &header.settings.model;
    let push =
        |encoded: &mut Encoded, message: &Arc<Message>| encoded.push(message, model, dialect);
    let mut encoded = request.history().fold(&format!("{dialect:?} {model}"), push);
    request.extra().iter().for_each(|message| push(&mut encoded, message));

    let mut kept = encoded.head.lock();
    kept.take_if(|(of, _)| !Arc::ptr_eq(of, header));
    let (_, head) = kept.get_or_insert_with(|| (header.clone(), encode_head(header, dialect)));
    encoded.messages.into_body(head.clone(), b"]}")
}

/// A header, and the body that it gives up to and including the system message.
type EncodedHeader = (Arc<RequestHeader>, Bytes);

/// A session's messages so far, for one model.
#[derive(Clone, Default)]
struct Encoded {
    messages: Pieces,
    head: Arc<Mutex<Option<EncodedHeader>>>,
    /// A `tool` message can't hold an image, so these follow the last result of their reply.
    images: Vec<Block>,
    open_calls: usize,
}

impl Encoded {
    fn push(&mut self, message: &Message, model: &ModelName, dialect: Dialect) {
        match (message.role, message.tool_result()) {
            (Role::Assistant, _) => self.push_reply(message, model, dialect),
            (Role::User, Some(result)) => self.push_result(result),
            (Role::User, None) => self.messages.push(&user(&message.content)),
        }
    }

    fn push_reply(&mut self, message: &Message, model: &ModelName, dialect: Dialect) {
        let text = Some(message.text()).filter(|text| !text.trim().is_empty());
        let tool_calls: Vec<_> = message.tool_calls().map(WireCall::new).collect();
        if text.is_none() && tool_calls.is_empty() {
            return;
        }
        self.open_calls = tool_calls.len();
        let mut wire = WireMessage::new("assistant", text.map(|text| Content::Text(text.into())));
        wire.tool_calls = tool_calls;

        // Reasoning and signatures return only to the model that made them.
        if matches!(&message.source, Source::Model { model: author } if author == model) {
            let replay = message.content.iter().find_map(|block| match block {
                Block::Opaque(opaque) if opaque.format == Replay::FORMAT => {
                    Replay::deserialize(&opaque.data).ok()
                }
                _ => None,
            });
            let Replay { field, details } = replay.unwrap_or_default();
            let reasoning = Some(message.reasoning()).filter(|text| !text.is_empty());
            match field {
                ReasoningField::ReasoningContent => wire.reasoning_content = reasoning,
                ReasoningField::Reasoning => wire.reasoning = reasoning,
                ReasoningField::None => {}
            }
            wire.reasoning_details = details;
        }
        if dialect == Dialect::DeepSeek {
            wire.reasoning_content.get_or_insert_default();
        }
        self.messages.push(&wire);
    }

    fn push_result(&mut self, result: &ToolResult) {
        let images: Vec<_> =
            result.content.iter().filter(|block| block.as_text().is_none()).collect();
        let mut text = match &result.content[..] {
            [Block::Text { text }] => Cow::Borrowed(text.as_str()),
            _ => Cow::Owned(result.text()),
        };
        if text.trim().is_empty() {
            text = if images.is_empty() { "(no output)" } else { "(the image follows)" }.into();
        }
        if result.is_error {
            // The protocol has no flag for this.
            text = format!("Error: {text}").into();
        }
        let mut wire = WireMessage::new("tool", Some(Content::Text(text)));
        wire.tool_call_id = Some(result.tool_call_id.as_str());
        self.messages.push(&wire);

        if !images.is_empty() {
            self.images.push(format!("The output of the call {}:", result.tool_call_id).into());
            self.images.extend(images.into_iter().cloned());
        }
        self.open_calls = self.open_calls.saturating_sub(1);
        if self.open_calls == 0 && !self.images.is_empty() {
            self.messages.push(&user(&std::mem::take(&mut self.images)));
        }
    }
}

fn user(blocks: &[Block]) -> WireMessage<'_> {
    let parts = blocks.iter().filter_map(|block| match block {
        Block::Text { text } if !text.trim().is_empty() => Some(Part::Text { text }),
        Block::Image(Image::Missing { .. }) => {
            Some(Part::Text { text: "(an image that is no longer available)" })
        }
        Block::Image(Image::Url { url }) => {
            Some(Part::ImageUrl { image_url: ImageUrl { url: url.into() } })
        }
        Block::Image(Image::Inline { media_type, data }) => {
            let url = format!("data:{media_type};base64,{data}").into();
            Some(Part::ImageUrl { image_url: ImageUrl { url } })
        }
        _ => None,
    });
    // Some servers take only a string where there is no image.
    let content = match blocks.iter().map(Block::as_text).collect::<Option<Vec<_>>>() {
        Some(texts) => Content::Text(texts.join("\n\n").into()),
        None => Content::Parts(parts.collect()),
    };
    WireMessage::new("user", Some(content))
}

fn encode_head(header: &RequestHeader, dialect: Dialect) -> Bytes {
    #[derive(Serialize)]
    struct Head<'a> {
        #[serde(flatten)]
        settings: Map<String, Value>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tools: Vec<Function<&'a ToolSchema>>,
        messages: Vec<WireMessage<'a>>,
    }

    let settings = &header.settings;
    let mut effort = settings.reasoning_effort.as_deref();
    let thinking_off = effort.take_if(|effort| dialect == Dialect::DeepSeek && *effort == "none");
    let limit = if dialect == Dialect::OpenAi { "max_completion_tokens" } else { "max_tokens" };
    let fields: [(_, Value); _] = [
        ("model", settings.model.model().into()),
        ("stream", true.into()),
        ("stream_options", serde_json::json!({ "include_usage": true })),
        ("temperature", settings.temperature.into()),
        (limit, settings.max_tokens.into()),
        ("stop", Some(settings.stop.clone()).filter(|stop| !stop.is_empty()).into()),
        ("reasoning_effort", effort.into()),
        ("thinking", thinking_off.map(|_| serde_json::json!({ "type": "disabled" })).into()),
    ];
    let set = fields.into_iter().filter(|(_, value)| !value.is_null());
    let system = Some(header.system.as_str()).filter(|system| !system.is_empty());
    let system = system.map(|text| WireMessage::new("system", Some(Content::Text(text.into()))));
    let head = Head {
        settings: set.map(|(name, value)| (name.to_owned(), value)).collect(),
        tools: header.tools.iter().map(|tool| Function { function: &**tool }).collect(),
        messages: system.into_iter().collect(),
    };
    // The conversation goes on where the array of messages would have closed.
    let mut bytes = serde_json::to_vec(&head).unwrap_or_default();
    bytes.truncate(bytes.len().saturating_sub("]}".len()));
    bytes.into()
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct Function<T> {
    function: T,
}

#[derive(Serialize, Default)]
struct WireMessage<'a> {
    role: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: Option<&'a str>,
    content: Option<Content<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    reasoning_details: Vec<Map<String, Value>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<WireCall<'a>>,
}

impl<'a> WireMessage<'a> {
    fn new(role: &'static str, content: Option<Content<'a>>) -> Self {
        Self { role, content, ..Self::default() }
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Content<'a> {
    Text(Cow<'a, str>),
    Parts(Vec<Part<'a>>),
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part<'a> {
    Text { text: &'a str },
    ImageUrl { image_url: ImageUrl<'a> },
}

#[derive(Serialize)]
struct ImageUrl<'a> {
    url: Cow<'a, str>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct WireCall<'a> {
    id: &'a str,
    function: Invocation<'a>,
}

#[derive(Serialize)]
struct Invocation<'a> {
    name: &'a str,
    arguments: &'a str,
}

impl<'a> WireCall<'a> {
    /// A server may refuse every later request over one malformed call, so those are replaced. The
    /// call's result tells the model what was wrong.
    fn new(call: &'a ToolCall) -> Self {
        let legal = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        let named = (1..=64).contains(&call.name.len()) && call.name.chars().all(legal);
        let json = call.arguments_json();
        let valid =
            json.trim_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(json).is_ok();
        let function = Invocation {
            name: if named { &call.name } else { "unknown_tool" },
            arguments: if valid { json } else { "{}" },
        };
        Self { id: call.id.as_str(), function }
    }
}
