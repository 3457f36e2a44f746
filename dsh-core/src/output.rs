//! Answers that are values of a Rust type: asking for one, and reading it.

use std::sync::Arc;

use dsh_session::{ErrorCode, Failure, LogEvent, Message, Projection, Record, Settings};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::PromptValue;
use crate::tool::signature::generator;

pub(crate) const DEFAULT_REPAIRS: u32 = 2;

/// What the answer to a prompt is to be. It goes with the prompt, so any process can run the turn.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Wanted {
    schema: Arc<Value>,
}

impl PromptValue for Wanted {
    const NAME: &'static str = "dsh/output";
}

/// Providers want an object at the top.
#[derive(Deserialize, JsonSchema)]
struct Wrapped<T> {
    value: T,
}

fn schema_of<T: JsonSchema>() -> Value {
    let mut schema = generator().into_root_schema_for::<T>();
    schema.remove("title");
    schema.to_value()
}

fn is_object(schema: &Value) -> bool {
    schema["type"] == "object"
        && ["oneOf", "anyOf", "allOf"].iter().all(|key| schema[key].is_null())
}

impl Wanted {
    pub(crate) fn of<T: JsonSchema>() -> Self {
        let schema = Some(schema_of::<T>()).filter(is_object).unwrap_or_else(|| {
            let mut wrapped = schema_of::<Wrapped<T>>();
            wrapped.as_object_mut().map(|fields| fields.remove("description"));
            wrapped
        });
        Self { schema: Arc::new(schema) }
    }

    #[cfg(feature = "json-schema")]
    pub(crate) fn by(schema: Value) -> Option<Self> {
        (schema["type"] == "object").then(|| Self { schema: Arc::new(schema) })
    }

    pub(crate) fn apply(&self, settings: &mut Settings) {
        settings.output_schema = Some(self.schema.clone());
    }

    /// Not every model can be held to a schema, so each is told.
    pub(crate) fn instruction(&self) -> Message {
        let text = "Give your final answer as one JSON value and nothing else. It must fit this JSON Schema:";
        Message::context("output", format!("{text}\n{}", self.schema))
    }
}

/// How the caller of a run judges its answer. It is code, and so works only in that caller's process.
pub(crate) struct Judge {
    pub(crate) repairs: u32,
    pub(crate) problem_of: Box<ProblemOf>,
}

type ProblemOf = dyn Fn(&str) -> Option<String> + Send + Sync;

const REPAIR: &str = "output/repair";

pub(crate) fn repair_request(problem: &str) -> Message {
    Message::context(
        REPAIR,
        format!("That answer can't be used: {problem}\nGive the corrected JSON."),
    )
}

pub(crate) fn is_repair(message: &Message) -> bool {
    message.is_context_from(REPAIR)
}

/// The latest turn's last reply, and how many repairs it has asked for.
#[derive(Default)]
pub(crate) struct Answers {
    pub(crate) last: Option<Arc<Message>>,
    pub(crate) repairs: u32,
}

impl Projection for Answers {
    fn apply(&mut self, record: &Record) {
        match &record.event {
            LogEvent::TurnStart(_) => *self = Self::default(),
            LogEvent::AssistantMessage(reply) => self.last = Some(reply.message.clone()),
            LogEvent::UserMessage(message) => self.repairs += u32::from(is_repair(message)),
            _ => {}
        }
    }
}

pub(crate) fn invalid(problem: &str) -> Failure {
    Failure::new(ErrorCode::InvalidOutput, format!("the model's answer can't be used: {problem}"))
}

/// The value in an answer, or what the model is to mend.
pub(crate) fn read<T: DeserializeOwned + JsonSchema>(answer: &str) -> Result<T, String> {
    /// A field that the type lacks may be the model's way of saying that it has no answer.
    fn strictly<T: DeserializeOwned>(json: &str) -> Result<T, String> {
        let (mut json, mut unknown) = (serde_json::Deserializer::from_str(json), None);
        let mut note = |path: serde_ignored::Path<'_>| unknown = Some(path.to_string());
        let value = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(
            &mut json, &mut note,
        ));
        let value = value.map_err(|error| error.to_string())?;
        unknown.map_or(Ok(value), |path| Err(format!("the schema has no `{path}`")))
    }
    let (text, json) = find_json(answer)?;
    let wrapped = json.as_object().is_some_and(|it| it.len() == 1 && it.contains_key("value"));
    if wrapped && !is_object(&schema_of::<T>()) {
        return strictly(text).map(|Wrapped { value }| value);
    }
    strictly(text)
}

/// Models put JSON in a code fence, or a sentence around an object. Anything more is ambiguous, and so are
/// square brackets in prose.
pub(crate) fn find_json(answer: &str) -> Result<(&str, Value), String> {
    let inner = || answer.get(answer.find('{')?..=answer.rfind('}')?).filter(|it| it.contains('"'));
    let fenced = || match answer.split("```").collect::<Vec<_>>()[..] {
        [_, code, _] => Some(code.split_once('\n')?.1),
        _ => None,
    };
    let parse = |text| serde_json::from_str(text).map(|json| (text, json));
    let found = parse(answer).or_else(|error| fenced().map_or(Err(error), parse));
    let found = found.or_else(|error| inner().map_or(Err(error), parse));
    found.map_err(|error| format!("it is not one JSON value ({error})"))
}
