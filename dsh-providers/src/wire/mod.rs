//! The wire protocols: each encodes requests and reads replies, on the one HTTP layer.

mod anthropic;
mod calls;
mod chat;
mod encode;
mod gemini;
mod responses;
mod schema;
mod shapes;
#[cfg(test)]
mod tests;

use dsh_core::model::ChunkStream;
use dsh_core::session::{Failure, Request};
pub(crate) use encode::Setup;
use encode::encode;
use reqwest::Url;

use crate::http::Endpoint;

/// How a provider is spoken to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(
    feature = "loader",
    derive(serde::Deserialize, schemars::JsonSchema),
    serde(rename_all = "kebab-case")
)]
#[non_exhaustive]
pub enum Protocol {
    /// OpenAI's Chat Completions, which most servers speak: `POST {base}/chat/completions`.
    ChatCompletions,
    /// OpenAI's Responses, with the history kept here: `POST {base}/responses`.
    Responses,
    /// Anthropic's Messages: `POST {base}/v1/messages`.
    Anthropic,
    /// Google's Gemini API: `POST {base}/models/MODEL:streamGenerateContent`.
    Gemini,
}

/// Where the servers of one protocol differ in what they accept. Replies are read the same way from all.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Quirk {
    /// Wants `max_completion_tokens`.
    CompletionTokens,
    /// Wants `reasoning_content` on every assistant message.
    ReasoningAlways,
    /// Turns reasoning off with `thinking`.
    ThinkingSwitch,
    /// Wants call ids of nine letters and digits.
    ShortIds,
    /// Refuses a user's message right after a result.
    ReplyAfterResult,
    /// Refuses `stream_options`.
    NoStreamOptions,
    /// Can be asked for JSON, but not held to a schema.
    JsonObjectOnly,
    /// Still lets the model call tools when it is given an output schema.
    SchemaWithTools,
    /// Caches the prompts of `anthropic/…` models only when asked.
    CacheControl,
}

impl Protocol {
    /// The header of the key, and what precedes the key in it.
    pub(crate) fn key_header(self) -> (&'static str, &'static str) {
        match self {
            Self::ChatCompletions | Self::Responses => ("authorization", "Bearer "),
            Self::Anthropic => ("x-api-key", ""),
            Self::Gemini => ("x-goog-api-key", ""),
        }
    }

    pub(crate) fn headers(self) -> &'static [(&'static str, &'static str)] {
        if self == Self::Anthropic { &[("anthropic-version", "2023-06-01")] } else { &[] }
    }

    /// Turns a base URL into the address for `model`. People also paste the whole address.
    pub(crate) fn complete(self, url: &mut Url, model: &str) {
        let base = url.path().trim_end_matches('/');
        let without = |end| base.strip_suffix(end).unwrap_or(base);
        let path = match self {
            Self::ChatCompletions => [without("/chat/completions"), "/chat/completions"],
            Self::Responses => [without("/responses"), "/responses"],
            Self::Anthropic => [without("/messages").trim_end_matches("/v1"), "/v1/messages"],
            Self::Gemini if base.is_empty() => ["/v1beta", "/models"],
            Self::Gemini => [without("/models"), "/models"],
        };
        url.set_path(&path.concat());
        if self == Self::Gemini {
            let model = model.strip_prefix("models/").unwrap_or(model);
            if let Ok(mut segments) = url.path_segments_mut() {
                segments.push(&format!("{model}:streamGenerateContent"));
            }
            url.query_pairs_mut().append_pair("alt", "sse");
        }
    }

    /// Makes one attempt.
    pub(crate) async fn stream(
        self,
        endpoint: Endpoint,
        setup: &std::sync::Arc<Setup>,
        request: &Request,
    ) -> Result<ChunkStream, Failure> {
        let (body, reader): (_, Box<dyn crate::http::Reader>) = match self {
            Self::ChatCompletions => {
                (encode::<chat::Encoder>(request, setup)?, Box::<chat::Reader>::default())
            }
            Self::Responses => {
                (encode::<responses::Encoder>(request, setup)?, Box::<responses::Reader>::default())
            }
            Self::Anthropic => {
                (encode::<anthropic::Encoder>(request, setup)?, Box::<anthropic::Reader>::default())
            }
            Self::Gemini => {
                (encode::<gemini::Encoder>(request, setup)?, Box::<gemini::Reader>::default())
            }
        };
        endpoint.stream(body, reader).await
    }
}
