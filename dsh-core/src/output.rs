//! Answers that are values of a Rust type: asking for one, and reading it.

use std::sync::Arc;

use dsh_session::{ErrorCode, Failure, Message, Settings, ToolChoice};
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
    /// The turn only mends an answer, and so must not repeat the work of its tools.
    pub(crate) repair: bool,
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
        Self { schema: Arc::new(schema), repair: false }
    }

    pub(crate) fn apply(&self, settings: &mut Settings) {
        settings.output_schema = Some(self.schema.clone());
        if self.repair {
            settings.tool_choice = Some(ToolChoice::None);
        }
    }

    /// Not every model can be held to a schema, so each is told.
    pub(crate) fn instruction(&self) -> Message {
        let text = "Give your final answer as one JSON value and nothing else. It must fit this JSON Schema:";
        Message::context("output", format!("{text}\n{}", self.schema))
    }
}

pub(crate) fn repair_request(problem: &str) -> Message {
    Message::context(
        "output",
        format!("That answer can't be used: {problem}\nGive the corrected JSON."),
    )
}

pub(crate) fn invalid(problem: &str) -> Failure {
    Failure::new(ErrorCode::InvalidOutput, format!("the model's answer can't be used: {problem}"))
}

/// The value in an answer, or what the model is to mend.
pub(crate) fn read<T: DeserializeOwned + JsonSchema>(answer: &str) -> Result<T, String> {
    fn typed<T: DeserializeOwned>(json: &Value) -> Result<T, String> {
        serde_path_to_error::deserialize(json).map_err(|error| error.to_string())
    }
    let json = find_json(answer)?;
    if !is_object(&schema_of::<T>()) && json.get("value").is_some() {
        return typed(&json).map(|Wrapped { value }| value);
    }
    typed(&json)
}

/// Models put JSON in a code fence, or a sentence around it. Anything more is ambiguous, and is refused.
fn find_json(answer: &str) -> Result<Value, String> {
    let inner = || answer.get(answer.find(['{', '['])?..=answer.rfind(['}', ']'])?);
    let fenced = || match answer.split("```").collect::<Vec<_>>()[..] {
        [_, code, _] => Some(code.split_once('\n')?.1),
        _ => None,
    };
    let whole = serde_json::from_str(answer);
    let found = whole.or_else(|error| fenced().map_or(Err(error), serde_json::from_str));
    let found = found.or_else(|error| inner().map_or(Err(error), serde_json::from_str));
    found.map_err(|error| format!("it is not one JSON value ({error})"))
}
