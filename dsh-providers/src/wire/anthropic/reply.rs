use std::borrow::Cow;

use dsh_core::model::Chunk;
use dsh_core::session::event::Finish;
use dsh_core::session::{ErrorCode, Opaque, Usage};
use serde::Deserialize;
use serde_json::Value;

use super::{REDACTED, SIGNATURE};
use crate::http::{self, Chunks, ReadError};

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "type", default, borrow)]
    kind: Cow<'a, str>,
    index: Option<u32>,
    message: Option<Box<Start>>,
    #[serde(alias = "content_block", borrow)]
    delta: Option<Piece<'a>>,
    usage: Option<Box<Counts>>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Start {
    usage: Option<Counts>,
}

/// The start of a block, more of one, or the end of the message.
#[derive(Deserialize, Default)]
struct Piece<'a> {
    #[serde(rename = "type", default, borrow)]
    kind: Cow<'a, str>,
    text: Option<String>,
    thinking: Option<String>,
    signature: Option<String>,
    data: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Value>,
    partial_json: Option<String>,
    stop_reason: Option<String>,
}

#[derive(Deserialize, Default)]
struct Counts {
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    output_tokens_details: Option<OutputDetails>,
}

#[derive(Deserialize)]
struct OutputDetails {
    thinking_tokens: Option<u64>,
}

#[derive(Default)]
pub(in crate::wire) struct Reader {
    /// The signature so far of the thinking block that is open.
    signature: Option<String>,
    /// The index of each call, with the input that it opened with until any is streamed.
    calls: Vec<(u32, Option<Value>)>,
    uncached_tokens: Option<u64>,
    usage: Usage,
    finish: Option<Finish>,
}

impl http::Reader for Reader {
    fn read(&mut self, data: &str, chunks: &mut Chunks) -> Result<bool, ReadError> {
        let Event { kind, index, message, delta, usage, error } = serde_json::from_str(data)?;
        error.map_or(Ok(()), |error| Err(ReadError::Reported(error)))?;
        let counts = usage.map(|it| *it).or_else(|| message?.usage);
        chunks.extend(counts.map(|counts| self.count(counts)));
        let piece = delta.unwrap_or_default();
        match &*kind {
            "content_block_start" => {
                self.end_thinking(chunks);
                self.read_piece(index.unwrap_or(0), piece, chunks);
            }
            "content_block_delta" => self.read_piece(index.unwrap_or(0), piece, chunks),
            "content_block_stop" => self.end_thinking(chunks),
            "message_delta" => {
                let finish =
                    piece.stop_reason.filter(|it| !it.is_empty()).map(|it| read_finish(&it));
                self.finish = self.finish.or(finish.transpose()?);
            }
            "message_stop" => {
                self.finish.get_or_insert(Finish::Stop);
                return Ok(true);
            }
            _ => {}
        }
        Ok(false)
    }

    fn is_complete(&self) -> bool {
        self.finish.is_some()
    }

    fn finish(&mut self, chunks: &mut Chunks) {
        self.end_thinking(chunks);
        for (index, input) in self.calls.drain(..) {
            chunks.extend(input.map(|input| http::arguments(index, input.to_string())));
        }
        chunks.extend(self.finish.map(Chunk::Finish));
    }
}

impl Reader {
    fn read_piece(&mut self, index: u32, piece: Piece<'_>, chunks: &mut Chunks) {
        match &*piece.kind {
            "text" | "text_delta" => chunks.extend(piece.text.map(Chunk::Text)),
            "thinking" | "thinking_delta" | "signature_delta" => {
                chunks.extend(piece.thinking.map(Chunk::Reasoning));
                self.signature.get_or_insert_default().extend(piece.signature);
            }
            "redacted_thinking" => chunks.extend(piece.data.map(|data| opaque(REDACTED, data))),
            "tool_use" => {
                self.calls.push((index, piece.input.filter(Value::is_object)));
                let (id, name) = (piece.id.unwrap_or_default(), piece.name.unwrap_or_default());
                chunks.push_back(Chunk::ToolCall { index, id, name, arguments: String::new() });
            }
            "input_json_delta" => {
                let call = self.calls.iter_mut().rfind(|(known, _)| *known == index);
                if let Some(((_, input), text)) =
                    call.zip(piece.partial_json.filter(|it| !it.is_empty()))
                {
                    *input = None;
                    chunks.push_back(http::arguments(index, text));
                }
            }
            _ => {}
        }
    }

    fn end_thinking(&mut self, chunks: &mut Chunks) {
        chunks.extend(self.signature.take().map(|signature| opaque(SIGNATURE, signature)));
    }

    /// Here `input_tokens` leaves out what the cache had a part in.
    fn count(&mut self, counts: Counts) -> Chunk {
        let mut usage = Usage::default();
        usage.output_tokens = counts.output_tokens;
        usage.cache_read_tokens = counts.cache_read_input_tokens;
        usage.cache_write_tokens = counts.cache_creation_input_tokens;
        usage.reasoning_tokens = counts.output_tokens_details.and_then(|it| it.thinking_tokens);
        self.usage.update(usage);
        self.uncached_tokens = counts.input_tokens.or(self.uncached_tokens);
        let cached =
            [self.usage.cache_read_tokens, self.usage.cache_write_tokens].into_iter().flatten();
        self.usage.input_tokens =
            self.uncached_tokens.map(|it| cached.fold(it, u64::saturating_add));
        Chunk::Usage(self.usage)
    }
}

fn opaque(format: &str, data: String) -> Chunk {
    Chunk::Opaque(Opaque { format: format.into(), data: data.into() })
}

fn read_finish(reason: &str) -> Result<Finish, ReadError> {
    let code = match reason {
        "max_tokens" | "model_context_window_exceeded" => return Ok(Finish::MaxTokens),
        "refusal" => ErrorCode::ContentFilter,
        "schema_enforcement_failed" => ErrorCode::Server,
        // Only the provider's own tools pause a reply, and their blocks are not kept.
        "pause_turn" => ErrorCode::InvalidResponse,
        _ => return Ok(Finish::Stop),
    };
    Err(ReadError::stopped(code, reason))
}
