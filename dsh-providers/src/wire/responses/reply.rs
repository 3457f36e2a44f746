use std::borrow::Cow;

use dsh_core::model::Chunk;
use dsh_core::session::event::Finish;
use dsh_core::session::{ErrorCode, Opaque, Usage};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{CALL_ITEMS, MESSAGE, REASONING};
use crate::http::{self, Chunks, ReadError};

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "type", default, borrow)]
    kind: Cow<'a, str>,
    output_index: Option<u64>,
    summary_index: Option<u64>,
    #[serde(borrow)]
    item_id: Option<&'a serde_json::value::RawValue>,
    /// Text, in every event that is read.
    delta: Option<Value>,
    item: Option<Value>,
    response: Option<Box<Response>>,
    error: Option<Value>,
}

#[derive(Deserialize, Default)]
struct Response {
    status: Option<String>,
    usage: Option<Value>,
    error: Option<Value>,
    incomplete_details: Option<Value>,
}

struct Call {
    output_index: Option<u64>,
    item_id: Value,
    call_id: Value,
    streamed: bool,
}

#[derive(Default)]
pub(in crate::wire) struct Reader {
    calls: Vec<Call>,
    /// Whether any of the open message has come as deltas.
    streamed_text: bool,
    finish: Option<Finish>,
}

impl http::Reader for Reader {
    fn read(&mut self, data: &str, chunks: &mut Chunks) -> Result<bool, ReadError> {
        // Gateways add the other protocol's marker. Alone it shows no end.
        if data == "[DONE]" {
            return Ok(false);
        }
        let event: Event<'_> = serde_json::from_str(data)?;
        event.error.map_or(Ok(()), |error| Err(ReadError::Reported(error)))?;
        let delta = if let Some(Value::String(text)) = event.delta { text } else { String::new() };
        match event.kind.strip_prefix("response.").unwrap_or(&event.kind) {
            "output_text.delta" | "refusal.delta" => {
                self.streamed_text |= !delta.is_empty();
                chunks.push_back(Chunk::Text(delta));
            }
            "reasoning_summary_text.delta" | "reasoning_text.delta" => {
                chunks.push_back(Chunk::Reasoning(delta))
            }
            "reasoning_summary_part.added" if event.summary_index > Some(0) => {
                chunks.push_back(Chunk::Reasoning("\n\n".into()));
            }
            "function_call_arguments.delta" => {
                let id =
                    event.item_id.map_or(Ok(Value::Null), |id| serde_json::from_str(id.get()))?;
                let latest =
                    || self.calls.len().checked_sub(1).filter(|_| event.output_index.is_none());
                if let Some(at) = self.find_call(event.output_index, &id).or_else(latest) {
                    self.calls[at].streamed |= !delta.is_empty();
                    chunks.push_back(http::arguments(at as u32, delta));
                }
            }
            "output_item.added" => {
                if let Some(item) = event.item.filter(|item| item["type"] == "function_call") {
                    self.open_call(event.output_index, &item, chunks);
                }
            }
            "output_item.done" => {
                self.end_item(event.output_index, event.item.unwrap_or_default(), chunks)
            }
            kind @ ("completed" | "incomplete" | "failed") => {
                self.finish = Some(read_end(kind, *event.response.unwrap_or_default(), chunks)?);
                return Ok(true);
            }
            "error" => return Err(ReadError::Reported(serde_json::from_str(data)?)),
            _ => {}
        }
        Ok(false)
    }

    fn is_complete(&self) -> bool {
        self.finish.is_some()
    }

    fn finish(&mut self, chunks: &mut Chunks) {
        if self.calls.iter().any(|call| call.item_id.is_string()) {
            chunks.push_back(opaque(
                CALL_ITEMS,
                self.calls.drain(..).map(|call| call.item_id).collect(),
            ));
        }
        chunks.extend(self.finish.map(Chunk::Finish));
    }
}

impl Reader {
    /// Some servers give no index.
    fn find_call(&self, output_index: Option<u64>, id: &Value) -> Option<usize> {
        self.calls.iter().rposition(|call| match output_index.zip(call.output_index) {
            Some((index, known)) => index == known,
            None => id.is_string() && [&call.item_id, &call.call_id].contains(&id),
        })
    }

    fn open_call(&mut self, output_index: Option<u64>, item: &Value, chunks: &mut Chunks) -> usize {
        let (at, item_id, call_id) =
            (self.calls.len(), item["id"].clone(), item["call_id"].clone());
        self.calls.push(Call { output_index, item_id, call_id, streamed: false });
        let [id, name] =
            ["call_id", "name"].map(|field| item[field].as_str().unwrap_or_default().to_owned());
        chunks.push_back(Chunk::ToolCall { index: at as u32, id, name, arguments: String::new() });
        at
    }

    /// What was not streamed is taken from the finished item.
    fn end_item(&mut self, output_index: Option<u64>, item: Value, chunks: &mut Chunks) {
        match item["type"].as_str().unwrap_or_default() {
            "function_call" => {
                let known = self.find_call(output_index, &item["call_id"]);
                let at = known.unwrap_or_else(|| self.open_call(output_index, &item, chunks));
                if !std::mem::replace(&mut self.calls[at].streamed, true) {
                    let whole = match &item["arguments"] {
                        Value::String(text) => text.clone(),
                        Value::Null => String::new(),
                        other => other.to_string(),
                    };
                    chunks.push_back(http::arguments(at as u32, whole));
                }
            }
            "message" => {
                if !std::mem::take(&mut self.streamed_text) {
                    let parts = item["content"].as_array().into_iter().flatten();
                    let texts =
                        parts.filter_map(|part| part["text"].as_str().or(part["refusal"].as_str()));
                    chunks.extend(texts.map(|text| Chunk::Text(text.into())));
                }
                chunks.push_back(opaque(
                    MESSAGE,
                    json!({ "id": item["id"], "phase": item["phase"] }),
                ));
            }
            // With nothing stored, an item that is only an id would be refused.
            "reasoning" => {
                let encrypted = item["encrypted_content"].as_str().is_some_and(|it| !it.is_empty());
                if encrypted || item["content"].get(0).is_some() {
                    chunks.push_back(opaque(REASONING, item));
                }
            }
            _ => {}
        }
    }
}

fn opaque(format: &str, data: Value) -> Chunk {
    Chunk::Opaque(Opaque { format: format.into(), data })
}

fn read_end(kind: &str, response: Response, chunks: &mut Chunks) -> Result<Finish, ReadError> {
    chunks.extend(response.usage.map(|counts| {
        let mut usage = Usage::default();
        usage.input_tokens = counts["input_tokens"].as_u64();
        usage.output_tokens = counts["output_tokens"].as_u64();
        usage.cache_read_tokens = counts["input_tokens_details"]["cached_tokens"].as_u64();
        usage.cache_write_tokens = counts["input_tokens_details"]["cache_write_tokens"].as_u64();
        usage.reasoning_tokens = counts["output_tokens_details"]["reasoning_tokens"].as_u64();
        Chunk::Usage(usage)
    }));
    response.error.map_or(Ok(()), |error| Err(ReadError::Reported(error)))?;
    let reason =
        response.incomplete_details.as_ref().and_then(|details| details["reason"].as_str());
    let status = response.status.as_deref().filter(|_| kind == "completed").unwrap_or(kind);
    match (status, reason) {
        ("completed", _) => Ok(Finish::Stop),
        ("incomplete", Some("max_output_tokens" | "max_tokens") | None) => Ok(Finish::MaxTokens),
        (_, Some(reason @ "content_filter")) => {
            Err(ReadError::stopped(ErrorCode::ContentFilter, reason))
        }
        _ => Err(ReadError::stopped(ErrorCode::Server, reason.unwrap_or(status))),
    }
}
