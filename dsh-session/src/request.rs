//! Model requests: a history and a header, both from the log.

use std::ops::{Add, AddAssign};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{History, Message, ModelName, SessionId, Usd};

/// Which model is asked, and how it samples. `None` leaves a setting to the provider.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Settings {
    /// The model.
    pub model: ModelName,
    /// The sampling temperature.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f64>,
    /// The most tokens that one reply may have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u32>,
    /// How hard the model reasons, in the provider's words, such as `low` or `high`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reasoning_effort: Option<String>,
    /// Texts that end a reply.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stop: Vec<String>,
    /// Whether the model must or must not call tools. With none on offer it means nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_choice: Option<ToolChoice>,
    /// The JSON Schema of an object that the answer is to be. A provider holds the model to it where it
    /// can, which for some is only with no tools on offer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_schema: Option<Arc<Value>>,
}

/// What a reply may do with the tools on offer, where that is not left to the model.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ToolChoice {
    /// It calls none. They stay in the request, which keeps the provider's cache.
    None,
    /// It calls at least one.
    Required,
    /// It calls the one with this name.
    Tool(String),
}

impl Settings {
    /// `model`, with the provider's defaults.
    pub fn new(model: ModelName) -> Self {
        Self {
            model,
            temperature: None,
            max_tokens: None,
            reasoning_effort: None,
            stop: Vec::new(),
            tool_choice: None,
            output_schema: None,
        }
    }

    /// The same model and sampling, without what shapes one kind of answer.
    #[must_use]
    pub fn for_free_text(&self) -> Self {
        Self { tool_choice: None, output_schema: None, ..self.clone() }
    }
}

/// A tool as the model sees it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolSchema {
    /// Its name.
    pub name: String,
    /// What it does.
    pub description: String,
    /// The JSON Schema of its arguments.
    pub parameters: Value,
}

/// All that a request holds besides messages.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RequestHeader {
    /// The model and its settings.
    pub settings: Settings,
    /// The system prompt, which may be empty.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub system: String,
    /// The tools on offer, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<Arc<ToolSchema>>,
}

impl RequestHeader {
    /// A header with no system prompt and no tools.
    pub fn new(settings: Settings) -> Self {
        Self { settings, system: String::new(), tools: Vec::new() }
    }
}

/// Where a request stands in its log. [`Log::request`](crate::Log::request) rebuilds it from that.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RequestId {
    /// A step's request, made when the log had this many events.
    Step(u64),
    /// A side request, with the sequence number of its `request/side` event.
    Side(u64),
}

/// What is sent to a model. It is sealed: only a log makes one, and nothing changes it.
#[derive(Debug, Clone)]
pub struct Request {
    pub(crate) session: SessionId,
    pub(crate) id: RequestId,
    pub(crate) header: Arc<RequestHeader>,
    pub(crate) history: History,
    pub(crate) extra: Vec<Arc<Message>>,
}

impl Request {
    /// The session whose log it comes from.
    pub fn session(&self) -> &SessionId {
        &self.session
    }

    /// Its place in that log.
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// The model, the system prompt and the tools.
    pub fn header(&self) -> &Arc<RequestHeader> {
        &self.header
    }

    /// The conversation, or for a side request its chosen part.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// A side request's own messages, which follow the history.
    pub fn extra(&self) -> &[Arc<Message>] {
        &self.extra
    }

    /// All its messages: the history, then the extra ones.
    pub fn messages(&self) -> impl Iterator<Item = &Arc<Message>> {
        self.history.iter().chain(&self.extra)
    }
}

/// All that the model would see: `{"header": …, "messages": […]}`.
impl Serialize for Request {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Visible<'a> {
            header: &'a RequestHeader,
            messages: Vec<&'a Arc<Message>>,
        }
        Visible { header: &self.header, messages: self.messages().collect() }.serialize(serializer)
    }
}

/// Tokens, as the provider counted them. `None` is unknown, not zero.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Usage {
    /// The whole prompt, including what was read from or written to the cache.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_tokens: Option<u64>,
    /// The whole reply, including its reasoning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_tokens: Option<u64>,
    /// The part of the prompt that was read from the cache.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_read_tokens: Option<u64>,
    /// The part of the prompt that was written to the cache.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_write_tokens: Option<u64>,
    /// The part of the reply that was reasoning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_tokens: Option<u64>,
    /// What the provider said that it cost, or else what it costs at the model's known price.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<Usd>,
}

impl Usage {
    /// Usage with only its two totals.
    pub fn new(input_tokens: u64, output_tokens: u64) -> Self {
        let (input_tokens, output_tokens) = (Some(input_tokens), Some(output_tokens));
        Self { input_tokens, output_tokens, ..Self::default() }
    }

    pub(crate) fn is_unknown(&self) -> bool {
        *self == Self::default()
    }

    /// Takes each count that `later`, a newer report on the same reply, has.
    pub fn update(&mut self, later: Self) {
        self.combine(later, |_, later| later);
        self.cost = later.cost.or(self.cost);
    }

    fn combine(&mut self, other: Self, both: impl Fn(u64, u64) -> u64) {
        for (own, other) in [
            (&mut self.input_tokens, other.input_tokens),
            (&mut self.output_tokens, other.output_tokens),
            (&mut self.cache_read_tokens, other.cache_read_tokens),
            (&mut self.cache_write_tokens, other.cache_write_tokens),
            (&mut self.reasoning_tokens, other.reasoning_tokens),
        ] {
            *own = own.zip(other).map(|(own, other)| both(own, other)).or(*own).or(other);
        }
    }
}

/// Adds the counts that were reported. A count stays unknown only if neither side has it.
impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.combine(other, u64::saturating_add);
        self.cost = self.cost.into_iter().chain(other.cost).reduce(Add::add);
    }
}
