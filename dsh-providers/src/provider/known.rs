//! The providers that need only a name.

use crate::Protocol::{self, Anthropic, ChatCompletions, Gemini, Responses};
use crate::wire::Quirk::{self, *};

#[derive(Debug, Clone, Copy)]
pub(super) struct Known {
    pub(super) name: &'static str,
    pub(super) protocol: Protocol,
    /// Its own address, if all its users have the same.
    pub(super) home: Option<&'static str>,
    /// Its home wants no key.
    pub(super) local: bool,
    pub(super) quirks: &'static [Quirk],
    /// The name that its own tools give its key.
    pub(super) other_key: Option<&'static str>,
    pub(super) key_header: Option<&'static str>,
    /// What a base URL with no path means.
    pub(super) path: Option<&'static str>,
    /// What it speaks at any other address.
    pub(super) elsewhere: Option<Protocol>,
}

pub(super) const UNKNOWN: Known = Known {
    name: "",
    protocol: ChatCompletions,
    home: None,
    local: false,
    quirks: &[],
    other_key: None,
    key_header: None,
    path: None,
    elsewhere: None,
};

const fn chat(name: &'static str, home: &'static str, quirks: &'static [Quirk]) -> Known {
    Known { name, home: Some(home), quirks, ..UNKNOWN }
}

const fn local(name: &'static str, home: &'static str) -> Known {
    Known { local: true, path: Some("/v1"), ..chat(name, home, &[]) }
}

const OPENAI: &[Quirk] = &[CompletionTokens, SchemaWithTools];

pub(super) const ALL: &[Known] = &[
    Known { protocol: Anthropic, ..chat("anthropic", "https://api.anthropic.com", &[]) },
    Known {
        name: "azure",
        protocol: Responses,
        quirks: OPENAI,
        other_key: Some("AZURE_OPENAI_API_KEY"),
        key_header: Some("api-key"),
        path: Some("/openai/v1"),
        ..UNKNOWN
    },
    chat(
        "deepseek",
        "https://api.deepseek.com",
        &[ReasoningAlways, ThinkingSwitch, JsonObjectOnly],
    ),
    Known {
        protocol: Gemini,
        ..chat("gemini", "https://generativelanguage.googleapis.com/v1beta", &[])
    },
    chat("groq", "https://api.groq.com/openai/v1", &[CompletionTokens, JsonObjectOnly]),
    local("llamacpp", "http://localhost:8080/v1"),
    chat("mistral", "https://api.mistral.ai/v1", &[ShortIds, ReplyAfterResult, NoStreamOptions]),
    chat(
        "moonshot",
        "https://api.moonshot.ai/v1",
        &[ReasoningAlways, ThinkingSwitch, JsonObjectOnly],
    ),
    local("ollama", "http://localhost:11434/v1"),
    // What stands in for OpenAI elsewhere seldom has Responses.
    Known {
        protocol: Responses,
        elsewhere: Some(ChatCompletions),
        path: Some("/v1"),
        ..chat("openai", "https://api.openai.com/v1", OPENAI)
    },
    chat("openrouter", "https://openrouter.ai/api/v1", &[CacheControl]),
    Known {
        other_key: Some("DASHSCOPE_API_KEY"),
        ..chat("qwen", "https://dashscope-intl.aliyuncs.com/compatible-mode/v1", &[JsonObjectOnly])
    },
    chat("together", "https://api.together.ai/v1", &[]),
    local("vllm", "http://localhost:8000/v1"),
    chat("xai", "https://api.x.ai/v1", &[]),
    chat("zai", "https://api.z.ai/api/paas/v4", &[ThinkingSwitch, JsonObjectOnly]),
];

/// Whether `variable` has the key of one of these.
#[cfg(feature = "mcp")]
pub(crate) fn is_model_key(variable: &str) -> bool {
    let provider = variable.strip_suffix("_API_KEY").unwrap_or_default();
    ALL.iter().any(|it| it.name.eq_ignore_ascii_case(provider) || it.other_key == Some(variable))
}
