//! Reading a streamed reply, with the habits of real servers.

use dsh_core::model::Chunk;
use dsh_core::session::event::Finish;
use dsh_core::session::{ErrorCode, Opaque, Usage};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::{ReasoningField, Replay};
use crate::http::{self, Chunks, ReadError};
use crate::wire::shapes::{TextOr, first};

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "choices", default, borrow, deserialize_with = "first")]
    choice: Option<Choice<'a>>,
    usage: Option<Box<WireUsage>>,
    error: Option<Box<Value>>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    finish_reason: Option<Box<str>>,
    error: Option<Box<Value>>,
}

/// It is moved several times for each event, so its fields are as small as they can be.
#[derive(Deserialize)]
struct Delta<'a> {
    content: Option<TextOr<Part>>,
    refusal: Option<Box<str>>,
    reasoning_content: Option<Box<str>>,
    reasoning: Option<Box<str>>,
    reasoning_details: Option<Box<[Map<String, Value>]>>,
    #[serde(borrow)]
    tool_calls: Option<Box<[CallDelta<'a>]>>,
}

#[derive(Deserialize)]
struct CallDelta<'a> {
    index: Option<i64>,
    id: Option<String>,
    #[serde(borrow)]
    function: Option<FunctionDelta<'a>>,
    extra_content: Option<Value>,
}

#[derive(Deserialize, Default)]
struct FunctionDelta<'a> {
    name: Option<String>,
    /// A piece of JSON text as a string, or the whole object.
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Part {
    text: Option<String>,
    thinking: Option<Vec<Part>>,
}

#[derive(Deserialize)]
struct WireUsage {
    prompt_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    prompt_cache_hit_tokens: Option<u64>,
    prompt_tokens_details: Option<TokenDetails>,
    completion_tokens_details: Option<TokenDetails>,
    total_tokens: Option<u64>,
    /// OpenRouter's, in dollars.
    cost: Option<Value>,
    cost_details: Option<Value>,
    is_byok: Option<bool>,
}

#[derive(Deserialize, Default)]
struct TokenDetails {
    cached_tokens: Option<u64>,
    cache_write_tokens: Option<u64>,
    reasoning_tokens: Option<u64>,
}

impl From<WireUsage> for Usage {
    fn from(wire: WireUsage) -> Self {
        let prompt = wire.prompt_tokens_details.unwrap_or_default();
        let mut usage = Self::default();
        (usage.input_tokens, usage.output_tokens) = (wire.prompt_tokens, wire.completion_tokens);
        usage.cache_read_tokens = wire.prompt_cache_hit_tokens.or(prompt.cached_tokens);
        usage.cache_write_tokens = prompt.cache_write_tokens;
        usage.reasoning_tokens =
            wire.completion_tokens_details.unwrap_or_default().reasoning_tokens;
        // xAI and Gemini count reasoning in the total alone.
        let rest =
            wire.total_tokens.zip(wire.prompt_tokens).map(|(all, it)| all.saturating_sub(it));
        usage.output_tokens = usage.output_tokens.map(|counted| counted.max(rest.unwrap_or(0)));
        // Other servers' `cost` may be in any unit. With the user's own key it is only OpenRouter's fee.
        let cost = wire.cost.and_then(|it| it.as_f64());
        let upstream = wire.cost_details.and_then(|it| it["upstream_inference_cost"].as_f64());
        let whole =
            wire.is_byok.and_then(|own_key| Some(cost? + if own_key { upstream? } else { 0.0 }));
        usage.cost = whole.map(Into::into);
        usage
    }
}

/// A call that has opened.
struct Call {
    index: Option<i64>,
    id: String,
    name: String,
}

#[derive(Default)]
pub(in crate::wire) struct Reader {
    calls: Vec<Call>,
    replay: Replay,
    finish: Option<Finish>,
}

impl http::Reader for Reader {
    fn read(&mut self, data: &str, chunks: &mut Chunks) -> Result<bool, ReadError> {
        if data == "[DONE]" {
            self.finish.get_or_insert(Finish::Stop);
            return Ok(true);
        }
        let Event { choice, usage, error } = serde_json::from_str(data)?;
        error.map_or(Ok(()), |error| Err(ReadError::Reported(*error)))?;
        if let Some(usage) = usage {
            chunks.push_back(Chunk::Usage((*usage).into()));
        }
        if let Some(Choice { delta, finish_reason, error }) = choice {
            error.map_or(Ok(()), |error| Err(ReadError::Reported(*error)))?;
            if let Some(delta) = delta {
                self.read_delta(delta, chunks)?;
            }
            if let Some(reason) = finish_reason.filter(|reason| !reason.is_empty()) {
                // A later `stop` must not make the calls of a reply that was cut off run.
                let finish = read_finish(&reason)?;
                self.finish =
                    self.finish.filter(|known| *known == Finish::MaxTokens).or(Some(finish));
            }
        }
        Ok(false)
    }

    fn is_complete(&self) -> bool {
        self.finish.is_some()
    }

    fn finish(&mut self, chunks: &mut Chunks) {
        // Thinking that was cut off before its signature would be refused if it went back.
        self.replay.details.retain(|detail| {
            let is = |key, start| {
                detail.get(key).and_then(Value::as_str).is_some_and(|it| it.starts_with(start))
            };
            let needs_one = is("type", "reasoning.text") && is("format", "anthropic");
            let signature = detail.get("signature").and_then(Value::as_str);
            self.finish != Some(Finish::MaxTokens)
                || signature.map_or(!needs_one, |it| !it.is_empty())
        });
        if !self.replay.details.is_empty() || !self.replay.call_extras.is_empty() {
            chunks.push_back(std::mem::take(&mut self.replay).into());
        }
        chunks.extend(self.finish.map(Chunk::Finish));
    }
}

impl From<Replay> for Chunk {
    fn from(replay: Replay) -> Self {
        Self::Opaque(Opaque { format: Replay::FORMAT.into(), data: serde_json::json!(replay) })
    }
}

fn read_finish(reason: &str) -> Result<Finish, ReadError> {
    let reason = reason.to_ascii_lowercase();
    let code = match reason.as_str() {
        "length" | "model_length" | "max_tokens" => return Ok(Finish::MaxTokens),
        "content_filter" | "safety" | "sensitive" => ErrorCode::ContentFilter,
        "error" | "abort" | "network_error" | "insufficient_system_resource" => ErrorCode::Server,
        // Whether there are calls decides between `stop` and `tool_calls`.
        _ => return Ok(Finish::Stop),
    };
    Err(ReadError::stopped(code, &reason))
}

impl Reader {
    fn read_delta(&mut self, delta: Delta<'_>, chunks: &mut Chunks) -> Result<(), ReadError> {
        let said = |text: Option<Box<str>>| text.filter(|text| !text.is_empty()).map(String::from);
        if let Some(text) = said(delta.reasoning_content) {
            chunks.push_back(Chunk::Reasoning(text));
        } else if let Some(text) = said(delta.reasoning) {
            self.note_field(ReasoningField::Reasoning, chunks);
            chunks.push_back(Chunk::Reasoning(text));
        }
        for detail in delta.reasoning_details.unwrap_or_default() {
            self.merge_detail(detail);
        }
        match delta.content {
            Some(TextOr::Parts(parts)) => {
                for Part { text, thinking } in parts {
                    for thought in thinking.into_iter().flatten() {
                        self.note_field(ReasoningField::None, chunks);
                        chunks.extend(thought.text.map(Chunk::Reasoning));
                    }
                    chunks.extend(text.map(Chunk::Text));
                }
            }
            Some(TextOr::Text(text)) => chunks.push_back(Chunk::Text(text)),
            None => {}
        }
        if let Some(text) = said(delta.refusal) {
            chunks.push_back(Chunk::Text(text));
        }
        for call in delta.tool_calls.unwrap_or_default() {
            chunks.push_back(self.read_call(call)?);
        }
        Ok(())
    }

    /// It is said at once, since a reply that is cancelled goes back too.
    fn note_field(&mut self, field: ReasoningField, chunks: &mut Chunks) {
        if std::mem::replace(&mut self.replay.field, field) != field {
            chunks.push_back(Replay { field, ..Replay::default() }.into());
        }
    }

    /// Pieces of one detail share its index and type. Their texts join, and other fields fill in.
    fn merge_detail(&mut self, piece: Map<String, Value>) {
        let continues = |last: &&mut Map<_, _>| {
            !piece.contains_key("data")
                && ["index", "type"].iter().all(|key| last.get(*key) == piece.get(*key))
        };
        let Some(last) = self.replay.details.last_mut().filter(continues) else {
            return self.replay.details.push(piece);
        };
        for (key, value) in piece {
            match (key.as_str(), last.get_mut(&key), value) {
                ("text" | "summary", Some(Value::String(text)), Value::String(more)) => {
                    *text += &more
                }
                (_, Some(_), value) if value.is_null() || value == "" => {}
                (.., value) => drop(last.insert(key, value)),
            }
        }
    }

    fn read_call(&mut self, delta: CallDelta<'_>) -> Result<Chunk, ReadError> {
        let FunctionDelta { name, arguments } = delta.function.unwrap_or_default();
        let (mut id, mut name) = (delta.id.unwrap_or_default(), name.unwrap_or_default());
        let arguments = match arguments.map(RawValue::get) {
            Some(text) if text.starts_with('"') => serde_json::from_str(text)?,
            other => other.unwrap_or_default().to_owned(),
        };
        let position = self.continued(delta.index, &id, &name).unwrap_or_else(|| {
            self.calls.push(Call { index: delta.index, id: String::new(), name: String::new() });
            self.calls.len() - 1
        });
        self.replay.call_extras.extend(delta.extra_content.map(|extra| (position, extra)));
        // Only what is new goes on: a repeated id or name changes nothing.
        let call = &mut self.calls[position];
        if !call.id.is_empty() {
            id.clear();
        }
        if call.name == name {
            name.clear();
        }
        call.id += &id;
        call.name += &name;
        Ok(Chunk::ToolCall { index: position.try_into().unwrap_or(u32::MAX), id, name, arguments })
    }

    /// The call that a delta adds to, or `None` if it opens one.
    fn continued(&self, index: Option<i64>, id: &str, name: &str) -> Option<usize> {
        match index {
            Some(_) => {
                let latest = self.calls.iter().rposition(|call| call.index == index)?;
                let known = &self.calls[latest].id;
                (id.is_empty() || name.is_empty() || known.is_empty() || known == id)
                    .then_some(latest)
            }
            None if id.is_empty() => self.calls.len().checked_sub(1),
            None => self.calls.iter().rposition(|call| call.id == id),
        }
    }
}
