use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::{ImportError, flag, parse, text};
use crate::log::check_conversation;
use crate::{Block, Image, Message, Role, Source, ToolCall, ToolResult};

/// An existing conversation, checked, for a new session to start from.
///
/// ```
/// use dsh_session::import::Chat;
///
/// let chat = Chat::from_openai(r#"[
///     {"role": "system", "content": "Be brief."},
///     {"role": "user", "content": "Hi"},
///     {"role": "assistant", "content": "Hello."}
/// ]"#)?;
/// assert_eq!((chat.system(), chat.messages().len()), ("Be brief.", 2));
/// # Ok::<(), dsh_session::import::ImportError>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Chat {
    system: String,
    messages: Vec<Arc<Message>>,
}

/// The messages so far, each with the position in the input that it came from.
#[derive(Default)]
struct Reader {
    system: Vec<String>,
    messages: Vec<(usize, Message)>,
}

impl Chat {
    /// From messages of our own.
    ///
    /// # Errors
    /// If a message is empty, a call has no result, or a result has no call.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Result<Self, ImportError> {
        Reader { messages: (1..).zip(messages).collect(), ..Reader::default() }.finish()
    }

    /// From Chat Completions JSON: an array of messages, or a request body that has `messages`.
    /// System and developer messages, wherever they stand, are joined as the [`system`](Self::system)
    /// prompt. A speaker's `name` and an empty reply are left out.
    ///
    /// # Errors
    /// Those of [`new`](Self::new), and for a role or a kind of content that has no equal here.
    pub fn from_openai(json: &str) -> Result<Self, ImportError> {
        Reader::read(json, Reader::openai)
    }

    /// From Anthropic's Messages JSON: an array of messages, or a request body that has `messages`.
    /// Thinking is kept as reasoning; signatures and redacted thinking are left out, since only the
    /// model that made them could use them.
    ///
    /// # Errors
    /// Those of [`from_openai`](Self::from_openai).
    pub fn from_anthropic(json: &str) -> Result<Self, ImportError> {
        Reader::read(json, Reader::anthropic)
    }

    /// Its system prompt, which may be empty. That is a setting of an agent and not a message, so
    /// pass it to `.system(…)` if you want it.
    pub fn system(&self) -> &str {
        &self.system
    }

    /// Its messages.
    pub fn messages(&self) -> &[Arc<Message>] {
        &self.messages
    }
}

type Read = fn(&mut Reader, usize, &Value) -> Result<(), String>;

impl Reader {
    fn read(json: &str, read: Read) -> Result<Chat, ImportError> {
        let whole = |why| ImportError::new("the chat", why);
        let body = parse(json.trim_start_matches('\u{feff}').as_bytes())
            .map_err(|error| whole(format!("it is not one JSON array or object: {error}")))?;
        let messages = body.get("messages").unwrap_or(&body).as_array();
        let messages =
            messages.ok_or_else(|| whole("it is not an array, and has no `messages`".into()))?;
        let mut reader = Self::default();
        blocks(&body["system"])
            .and_then(|content| reader.instruct(&content))
            .map_err(|why| ImportError::new("`system`", why))?;
        for (number, message) in (1..).zip(messages) {
            read(&mut reader, number, message)
                .map_err(|why| ImportError::new(format_args!("message {number}"), why))?;
        }
        reader.finish()
    }

    fn instruct(&mut self, content: &[Block]) -> Result<(), String> {
        for block in content {
            let why = "a system prompt can hold only text; move the rest to a user message";
            self.system.push(block.as_text().ok_or(why)?.into());
        }
        Ok(())
    }

    fn push(&mut self, number: usize, role: Role, content: Vec<Block>) {
        // A reply with nothing in it is no part of any history.
        if role == Role::User || !content.is_empty() {
            let source = if role == Role::User { Source::User } else { Source::Imported };
            self.messages.push((number, Message::new(role, source, content)));
        }
    }

    fn openai(&mut self, number: usize, message: &Value) -> Result<(), String> {
        let mut content = content(message)?;
        let calls = match &message["tool_calls"] {
            Value::Null => &[][..],
            Value::Array(calls) => calls,
            _ => return Err("`tool_calls` is not an array".into()),
        };
        match text(message, "role")?.to_ascii_lowercase().as_str() {
            "system" | "developer" | "user" | "tool" if !calls.is_empty() => {
                return Err("it has `tool_calls`, so its role must be `assistant`".into());
            }
            "system" | "developer" => self.instruct(&content)?,
            "user" => self.push(number, Role::User, content),
            "tool" => {
                let tool_call_id = text(message, "tool_call_id")?.into();
                self.messages
                    .push((number, ToolResult { tool_call_id, content, is_error: false }.into()));
            }
            "assistant" => {
                let reasoning = ["reasoning_content", "reasoning"]
                    .iter()
                    .find(|field| !message[field].is_null() && message[field] != "");
                let reasoning = reasoning.map(|field| text(message, field)).transpose()?;
                content.splice(0..0, reasoning.map(|text| Block::Reasoning { text: text.into() }));
                content.extend(blocks(&message["refusal"])?);
                for call in calls {
                    let function = &call["function"];
                    content.push(tool_call(
                        text(call, "id")?,
                        text(function, "name")?,
                        &function["arguments"],
                    )?);
                }
                self.push(number, Role::Assistant, content);
            }
            other => {
                return Err(format!(
                    "its role is `{other}`; use `system`, `user`, `assistant` or `tool`"
                ));
            }
        }
        Ok(())
    }

    fn anthropic(&mut self, number: usize, message: &Value) -> Result<(), String> {
        let content = content(message)?;
        match text(message, "role")?.to_ascii_lowercase().as_str() {
            _ if !message["tool_calls"].is_null() => {
                return Err("it has `tool_calls`; is this OpenAI's format?".into());
            }
            "assistant" => self.push(number, Role::Assistant, content),
            "user" => {
                let (mut rest, before) = (Vec::new(), self.messages.len());
                for block in content {
                    match block {
                        Block::ToolResult(result) => self.messages.push((number, result.into())),
                        other => rest.push(other),
                    }
                }
                if !rest.is_empty() || self.messages.len() == before {
                    self.push(number, Role::User, rest);
                }
            }
            other => return Err(format!("its role is `{other}`; is this OpenAI's format?")),
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Chat, ImportError> {
        // Providers take a reply's results in any order, and a log takes them in that of its calls.
        for at in 0..self.messages.len() {
            let (before, after) = self.messages.split_at_mut(at + 1);
            let calls: HashMap<_, _> =
                before[at].1.tool_calls().map(|call| &call.id).zip(0..).collect();
            let results = after
                .iter()
                .take(calls.len())
                .take_while(|(_, next)| next.tool_result().is_some())
                .count();
            after[..results].sort_by_cached_key(|(_, message)| {
                let place =
                    message.tool_result().and_then(|result| calls.get(&result.tool_call_id));
                place.copied().unwrap_or(usize::MAX)
            });
        }
        let (numbers, messages): (Vec<_>, Vec<_>) =
            self.messages.into_iter().map(|(number, message)| (number, Arc::new(message))).unzip();
        check_conversation(&messages).map_err(|(at, mut why)| {
            if ["no result", "result is due", "open call"].iter().any(|it| why.contains(it)) {
                why += "; put one result for each call right after its reply, or remove both";
            }
            ImportError::new(format_args!("message {}", numbers[at]), why)
        })?;
        Ok(Chat { system: self.system.join("\n\n"), messages })
    }
}

fn tool_call(id: &str, name: &str, arguments: &Value) -> Result<Block, String> {
    if id.is_empty() || name.is_empty() {
        return Err("a call's `id` or `name` is empty; give it one".into());
    }
    let arguments = match arguments {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        object => object.to_string(),
    };
    Ok(Block::ToolCall(ToolCall { id: id.into(), name: name.into(), arguments }))
}

/// A message's content. One that keeps what it says elsewhere would otherwise pass for an empty one.
fn content(message: &Value) -> Result<Vec<Block>, String> {
    if !message["function_call"].is_null() {
        return Err("`function_call` is the old form; write it as `tool_calls`".into());
    }
    let content = blocks(&message["content"])?;
    let unread = |field: &&str| match *field {
        "audio" | "parts" | "text" | "message" => content.is_empty(),
        field => matches!(field, "toolCalls" | "images"),
    };
    let given = |value: &Value| {
        !value.is_null() && value != "" && value.as_array().is_none_or(|all| !all.is_empty())
    };
    let fields = message.as_object().into_iter().flatten().filter(|(_, value)| given(value));
    match fields.map(|(field, _)| field.as_str()).find(unread) {
        Some(field) => Err(format!(
            "`{field}` can't be read; write it as `content` or `tool_calls`, or remove it"
        )),
        None => Ok(content),
    }
}

/// Content in either provider's form. Their kinds of part have different names, so one reader serves.
fn blocks(content: &Value) -> Result<Vec<Block>, String> {
    let mut blocks = match content {
        Value::Null => Vec::new(),
        Value::String(text) => vec![text.as_str().into()],
        Value::Array(parts) => {
            parts.iter().filter_map(|part| block(part).transpose()).collect::<Result<_, _>>()?
        }
        _ => return Err("its content is neither a string nor an array".into()),
    };
    blocks.retain(|block| block.as_text() != Some(""));
    Ok(blocks)
}

fn block(part: &Value) -> Result<Option<Block>, String> {
    let inline = |media_type: &str, data: &str| Image::Inline {
        media_type: media_type.into(),
        data: data.into(),
    };
    Ok(Some(match text(part, "type")? {
        "text" => text(part, "text")?.into(),
        "refusal" => text(part, "refusal")?.into(),
        "thinking" => Block::Reasoning { text: text(part, "thinking")?.into() },
        "redacted_thinking" => return Ok(None),
        "image_url" => {
            let url =
                part["image_url"].as_str().map_or_else(|| text(&part["image_url"], "url"), Ok)?;
            let data = url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,"));
            data.map_or_else(|| Image::Url { url: url.into() }, |(kind, data)| inline(kind, data))
                .into()
        }
        "image" => match part["source"]["url"].as_str() {
            Some(url) => Image::Url { url: url.into() }.into(),
            None => {
                inline(text(&part["source"], "media_type")?, text(&part["source"], "data")?).into()
            }
        },
        "tool_use" => tool_call(text(part, "id")?, text(part, "name")?, &part["input"])?,
        "tool_result" => Block::ToolResult(ToolResult {
            tool_call_id: text(part, "tool_use_id")?.into(),
            content: blocks(&part["content"])?,
            is_error: flag(part, "is_error")?,
        }),
        other => {
            return Err(format!(
                "it has content of the type `{other}`; remove that, or make it text"
            ));
        }
    }))
}
