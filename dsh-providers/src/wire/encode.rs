//! What the encoders share. Each message and each header is encoded once in a session.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use dsh_core::session::{
    Block, Failure, Image, Message, ModelName, Opaque, Request, RequestHeader, Role, Source,
    ToolChoice, ToolResult,
};
use parking_lot::Mutex;
use serde_json::{Map, Value};

use super::Quirk;
use super::calls::{OpenCalls, WireCall};
use crate::http::{Body, Pieces};

/// What a provider's setup does to its bodies.
#[derive(Debug, Clone, Default)]
pub(crate) struct Setup {
    pub(crate) quirks: &'static [Quirk],
    /// JSON merge patches for the top of each body.
    pub(crate) patches: Vec<Value>,
}

/// The model that a body is for.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub(super) model: &'a ModelName,
    quirks: &'static [Quirk],
}

impl Target<'_> {
    pub(super) fn has(&self, quirk: Quirk) -> bool {
        self.quirks.contains(&quirk)
    }

    /// Reasoning and signatures return only to the model that made them.
    pub(super) fn wrote(&self, message: &Message) -> bool {
        matches!(&message.source, Source::Model { model } if model == self.model)
    }

    /// The data of `block`, if it is in `format` and is this model's own.
    pub(super) fn opaque<'b>(
        &self,
        message: &Message,
        block: Option<&'b Block>,
        format: &str,
    ) -> Option<&'b Value> {
        match block? {
            Block::Opaque(Opaque { format: its, data }) if its == format && self.wrote(message) => {
                Some(data)
            }
            _ => None,
        }
    }
}

/// One protocol's request body: some fields, and last an array that holds the conversation.
pub(super) trait Encoder: 'static {
    /// The name of that array.
    const ARRAY: &str;

    /// The other fields. Those that are null are left out, and the array may be given its first items.
    fn head(header: &RequestHeader, target: Target<'_>) -> Result<Value, Failure>;

    fn user(out: &mut Pieces, content: &[Input<'_>]);

    /// A reply that has text or calls.
    fn reply(out: &mut Pieces, message: &Message, calls: &[WireCall<'_>], target: Target<'_>);

    fn result(out: &mut Pieces, id: &str, name: &str, text: &str, is_error: bool);

    /// Whether a conversation must begin and end with the user.
    const USER_AT_ENDS: bool = false;
}

/// A part of a user's message.
#[derive(Clone, Copy)]
pub(super) enum Input<'a> {
    /// Never blank.
    Text(&'a str),
    Url(&'a str),
    Inline {
        media_type: &'a str,
        data: &'a str,
    },
}

impl<'a> Input<'a> {
    fn of(block: &'a Block) -> Option<Self> {
        match block {
            Block::Text { text } if !is_blank(text) => Some(Self::Text(text)),
            Block::Image(Image::Url { url }) => Some(Self::Url(url)),
            Block::Image(Image::Inline { media_type, data }) => {
                Some(Self::Inline { media_type, data })
            }
            Block::Image(_) => Some(Self::Text("(an image that is no longer available)")),
            _ => None,
        }
    }

    /// Text, or an image as an address.
    pub(super) fn text_or_url(self) -> Result<&'a str, Cow<'a, str>> {
        match self {
            Self::Text(text) => Ok(text),
            Self::Url(url) => Err(url.into()),
            Self::Inline { media_type, data } => {
                Err(format!("data:{media_type};base64,{data}").into())
            }
        }
    }
}

pub(super) fn is_blank(text: &str) -> bool {
    text.trim_start().is_empty()
}

/// A result for a protocol with no flag for errors.
pub(super) fn flagged(text: &str, is_error: bool) -> Cow<'_, str> {
    if is_error { format!("Error: {text}").into() } else { text.into() }
}

pub(super) fn listed<T: Into<Value>>(items: impl IntoIterator<Item = T>) -> Option<Value> {
    Some(Value::from_iter(items)).filter(|list| list.get(0).is_some())
}

pub(super) fn system(header: &RequestHeader) -> Option<&str> {
    Some(header.system.as_str()).filter(|system| !is_blank(system))
}

pub(super) fn tool_choice(header: &RequestHeader) -> Option<&ToolChoice> {
    header.settings.tool_choice.as_ref().filter(|_| !header.tools.is_empty())
}

/// On many servers a schema would keep the model from calling its tools.
pub(super) fn output_schema(header: &RequestHeader, with_tools: bool) -> Option<&Value> {
    header.settings.output_schema.as_deref().filter(|_| with_tools || header.tools.is_empty())
}

/// The start of a body, with what it was made from.
struct Head {
    header: Arc<RequestHeader>,
    setup: Arc<Setup>,
    bytes: Bytes,
}

/// A session's messages so far, for one model.
#[derive(Clone, Default)]
struct Encoded {
    out: Pieces,
    head: Arc<Mutex<Option<Head>>>,
    calls: OpenCalls,
    /// Not every protocol's results can hold an image, so these follow the last result of their reply.
    images: Vec<Block>,
    last: Option<Role>,
    after_result: bool,
}

impl Encoded {
    fn push<E: Encoder>(&mut self, message: &Message, target: Target<'_>) {
        match (message.role, message.tool_result()) {
            (Role::Assistant, _) => return self.push_reply::<E>(message, target),
            (Role::User, Some(result)) => self.push_result::<E>(result, target),
            (Role::User, None) => self.push_user::<E>(&message.content, target),
        }
        self.last = Some(Role::User);
    }

    fn push_reply<E: Encoder>(&mut self, message: &Message, target: Target<'_>) {
        let calls = self.calls.open(message, target);
        if calls.is_empty() && message.content.iter().filter_map(Block::as_text).all(is_blank) {
            return;
        }
        if self.last.replace(Role::Assistant).is_none() && E::USER_AT_ENDS {
            E::user(&mut self.out, &[Input::Text("(the conversation begins)")]);
        }
        E::reply(&mut self.out, message, &calls, target);
        self.after_result = false;
    }

    fn push_result<E: Encoder>(&mut self, result: &ToolResult, target: Target<'_>) {
        let (id, name) = self.calls.close(&result.tool_call_id);
        let mut images =
            result.content.iter().filter(|it| matches!(it, Block::Image(_))).peekable();
        let mut text = match &result.content[..] {
            [Block::Text { text }] => Cow::Borrowed(text.as_str()),
            _ => Cow::Owned(result.text()),
        };
        if is_blank(&text) {
            text =
                if images.peek().is_none() { "(no output)" } else { "(the image follows)" }.into();
        }
        E::result(&mut self.out, &id, &name, &text, result.is_error);
        self.after_result = true;
        if images.peek().is_some() {
            self.images.push(format!("The output of the call {id}:").into());
            self.images.extend(images.cloned());
        }
        if self.calls.is_empty() && !self.images.is_empty() {
            let images = std::mem::take(&mut self.images);
            self.push_user::<E>(&images, target);
        }
    }

    fn push_user<E: Encoder>(&mut self, blocks: &[Block], target: Target<'_>) {
        if std::mem::take(&mut self.after_result) && target.has(Quirk::ReplyAfterResult) {
            let noted = Message::assistant(target.model.clone(), vec!["(noted)".into()]);
            E::reply(&mut self.out, &noted, &[], target);
        }
        let content: Vec<_> = blocks.iter().filter_map(Input::of).collect();
        E::user(
            &mut self.out,
            if content.is_empty() { &[Input::Text("(no text)")] } else { &content },
        );
    }
}

pub(super) fn encode<E: Encoder>(request: &Request, setup: &Arc<Setup>) -> Result<Body, Failure> {
    let header = request.header();
    let target = Target { model: &header.settings.model, quirks: setup.quirks };
    let push = |encoded: &mut Encoded, message: &Arc<Message>| encoded.push::<E>(message, target);
    let mut key = [std::any::type_name::<E>(), " ", target.model.as_str(), " "].concat();
    key.extend(setup.quirks.iter().map(|quirk| char::from(b'a' + *quirk as u8)));
    let mut encoded = request.history().fold(&key, push);
    request.extra().iter().for_each(|message| push(&mut encoded, message));
    if E::USER_AT_ENDS && encoded.last != Some(Role::User) {
        E::user(&mut encoded.out, &[Input::Text("(go on)")]);
    }

    let mut kept = encoded.head.lock();
    let head = match kept
        .take()
        .filter(|it| Arc::ptr_eq(&it.header, header) && Arc::ptr_eq(&it.setup, setup))
    {
        Some(head) => head,
        None => Head {
            header: header.clone(),
            setup: setup.clone(),
            bytes: encode_head::<E>(header, setup, target)?,
        },
    };
    Ok(encoded.out.into_body(kept.insert(head).bytes.clone()))
}

/// The body up to where the conversation begins.
fn encode_head<E: Encoder>(
    header: &RequestHeader,
    setup: &Setup,
    target: Target<'_>,
) -> Result<Bytes, Failure> {
    let mut head = E::head(header, target)?;
    let first_items = head[E::ARRAY].take();
    setup.patches.iter().for_each(|patch| merge(&mut head, patch));
    let mut fields: Map<_, _> = without_nulls(head);
    fields.remove(E::ARRAY);
    let mut text = Value::Object(fields).to_string();
    text.pop();
    let comma = if text.len() > 1 { "," } else { "" };
    let items = first_items.as_array().into_iter().flatten().map(Value::to_string);
    Ok(format!("{text}{comma}\"{}\":[{}", E::ARRAY, Vec::from_iter(items).join(",")).into())
}

/// The fields of `object` that are set.
pub(super) fn without_nulls(object: Value) -> Map<String, Value> {
    let Value::Object(mut fields) = object else { return Map::new() };
    fields.retain(|_, value| !value.is_null());
    fields
}

/// A JSON merge patch: objects merge, null removes, and all else replaces.
fn merge(value: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else { return *value = patch.clone() };
    let mut fields = if let Value::Object(fields) = value.take() { fields } else { Map::new() };
    for (name, change) in changes {
        match change {
            Value::Null => drop(fields.remove(name)),
            _ => merge(fields.entry(name).or_insert(Value::Null), change),
        }
    }
    *value = fields.into();
}
