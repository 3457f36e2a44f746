use dsh_core::model::Chunk;
use dsh_core::session::event::Finish;
use dsh_core::session::{ErrorCode, Opaque, Usage};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Signed;
use crate::http::{self, Chunks, ReadError};
use crate::wire::shapes::first;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Event {
    #[serde(rename = "candidates", default, deserialize_with = "first")]
    candidate: Option<Candidate>,
    prompt_feedback: Option<Value>,
    usage_metadata: Option<Counts>,
    error: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Candidate {
    content: Option<Content>,
    finish_reason: Option<String>,
}

#[derive(Deserialize)]
struct Content {
    parts: Option<Vec<Part>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Part {
    text: Option<String>,
    thought: Option<bool>,
    function_call: Option<Call>,
    thought_signature: Option<String>,
}

#[derive(Deserialize)]
struct Call {
    id: Option<String>,
    name: Option<String>,
    args: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct Counts {
    #[serde(rename = "promptTokenCount")]
    prompt: Option<u64>,
    #[serde(rename = "cachedContentTokenCount")]
    cached: Option<u64>,
    #[serde(rename = "candidatesTokenCount")]
    answer: Option<u64>,
    #[serde(rename = "thoughtsTokenCount")]
    thoughts: Option<u64>,
}

#[derive(Default)]
pub(in crate::wire) struct Reader {
    calls: u32,
    answer_tokens: Option<u64>,
    thought_tokens: Option<u64>,
    finish: Option<Finish>,
}

impl http::Reader for Reader {
    fn read(&mut self, data: &str, chunks: &mut Chunks) -> Result<bool, ReadError> {
        if data.starts_with('[') && data != "[DONE]" {
            return Err(ReadError::Reported(serde_json::from_str(data)?));
        }
        if data == "[DONE]" {
            return Ok(self.is_complete());
        }
        let Event { candidate, prompt_feedback, usage_metadata, error } =
            serde_json::from_str(data)?;
        error.map_or(Ok(()), |error| Err(ReadError::Reported(error)))?;
        chunks.extend(usage_metadata.map(|counts| self.count(counts)));
        if let Some(reason) = prompt_feedback.as_ref().and_then(|it| it["blockReason"].as_str()) {
            return Err(ReadError::stopped(ErrorCode::ContentFilter, reason));
        }
        if let Some(Candidate { content, finish_reason }) = candidate {
            content
                .and_then(|it| it.parts)
                .into_iter()
                .flatten()
                .for_each(|it| self.read_part(it, chunks));
            let finish = read_finish(finish_reason.as_deref().unwrap_or_default())?;
            self.finish =
                self.finish.filter(|known| *known == Finish::MaxTokens).or(finish).or(self.finish);
        }
        Ok(false)
    }

    fn is_complete(&self) -> bool {
        self.finish.is_some()
    }

    fn finish(&mut self, chunks: &mut Chunks) {
        chunks.extend(self.finish.map(Chunk::Finish));
    }
}

impl Reader {
    fn read_part(&mut self, part: Part, chunks: &mut Chunks) {
        let text = part.text.unwrap_or_default();
        let bytes = part.function_call.is_none().then_some(text.len());
        chunks.push_back(if part.thought == Some(true) {
            Chunk::Reasoning(text)
        } else {
            Chunk::Text(text)
        });
        if let Some(Call { id, name, args }) = part.function_call {
            let (id, name) = (id.unwrap_or_default(), name.unwrap_or_default());
            let arguments = args.map(|args| args.get().to_owned()).unwrap_or_default();
            chunks.push_back(Chunk::ToolCall { index: self.calls, id, name, arguments });
            self.calls = self.calls.saturating_add(1);
        }
        chunks.extend(part.thought_signature.filter(|it| !it.is_empty()).map(|signature| {
            Chunk::Opaque(Opaque {
                format: Signed::FORMAT.into(),
                data: json!(Signed { signature, bytes }),
            })
        }));
    }

    /// Here the answer's tokens leave out the thoughts'.
    fn count(&mut self, counts: Counts) -> Chunk {
        self.answer_tokens = counts.answer.or(self.answer_tokens);
        self.thought_tokens = counts.thoughts.or(self.thought_tokens);
        let mut usage = Usage::default();
        (usage.input_tokens, usage.cache_read_tokens) = (counts.prompt, counts.cached);
        usage.output_tokens =
            self.answer_tokens.into_iter().chain(self.thought_tokens).reduce(u64::saturating_add);
        usage.reasoning_tokens = self.thought_tokens;
        Chunk::Usage(usage)
    }
}

/// Every reason but two is a failure.
fn read_finish(reason: &str) -> Result<Option<Finish>, ReadError> {
    let filters = ["SAFETY", "RECITATION", "PROHIBITED", "BLOCKLIST", "SPII", "LANGUAGE"];
    let code = match reason {
        "" | "FINISH_REASON_UNSPECIFIED" => return Ok(None),
        "STOP" => return Ok(Some(Finish::Stop)),
        "MAX_TOKENS" => return Ok(Some(Finish::MaxTokens)),
        _ if filters.iter().any(|filter| reason.contains(filter)) => ErrorCode::ContentFilter,
        _ => ErrorCode::Server,
    };
    Err(ReadError::stopped(code, reason))
}
