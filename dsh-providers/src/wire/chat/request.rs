use std::borrow::Cow;

use dsh_core::session::{Failure, Message, RequestHeader, ToolChoice};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{ReasoningField, Replay};
use crate::http::Pieces;
use crate::wire::calls::WireCall;
use crate::wire::encode::{self, Input, Target, flagged, is_blank, listed};
use crate::wire::{Quirk, schema};

pub(in crate::wire) struct Encoder;

impl encode::Encoder for Encoder {
    const ARRAY: &str = "messages";

    fn head(header: &RequestHeader, target: Target<'_>) -> Result<Value, Failure> {
        let (settings, model) = (&header.settings, target.model.model());
        let mut effort = settings.reasoning_effort.as_deref();
        // These think by default, and then refuse to be made to call a tool.
        let forced = encode::tool_choice(header).is_some_and(|choice| *choice != ToolChoice::None);
        let thinking_off =
            target.has(Quirk::ThinkingSwitch) && effort.map_or(forced, |it| it == "none");
        effort.take_if(|_| thinking_off);
        let limit = if target.has(Quirk::CompletionTokens) {
            "max_completion_tokens"
        } else {
            "max_tokens"
        };
        let tools = header.tools.iter().map(|tool| {
            let parameters = schema::parameters(&tool.parameters);
            let function = json!({ "name": tool.name, "description": tool.description, "parameters": parameters });
            json!({ "type": "function", "function": function })
        });
        let choice = encode::tool_choice(header).map(|choice| match choice {
            ToolChoice::None => json!("none"),
            ToolChoice::Required => json!("required"),
            ToolChoice::Tool(name) => json!({ "type": "function", "function": { "name": name } }),
        });
        let format = encode::output_schema(header, target.has(Quirk::SchemaWithTools)).map(|schema| {
            if target.has(Quirk::JsonObjectOnly) {
                return json!({ "type": "json_object" });
            }
            json!({ "type": "json_schema", "json_schema": { "name": "answer", "schema": schema } })
        });
        let asks_cache = target.has(Quirk::CacheControl) && model.starts_with("anthropic/");
        Ok(json!({
            "model": model,
            "stream": true,
            "stream_options": (!target.has(Quirk::NoStreamOptions)).then(|| json!({ "include_usage": true })),
            "temperature": settings.temperature,
            limit: settings.max_tokens,
            "stop": listed(settings.stop.clone()),
            "reasoning_effort": effort,
            "thinking": thinking_off.then(|| json!({ "type": "disabled" })),
            "tools": listed(tools),
            "tool_choice": choice,
            "response_format": format,
            "cache_control": asks_cache.then(|| json!({ "type": "ephemeral" })),
            "messages": encode::system(header).map(|text| json!([{ "role": "system", "content": text }])),
        }))
    }

    fn user(out: &mut Pieces, content: &[Input<'_>]) {
        let parts = content.iter().map(|input| input.text_or_url());
        // Some servers take only a string where there is no image.
        let content = match parts.clone().collect::<Result<Vec<_>, _>>() {
            Ok(texts) => Content::Text(texts.join("\n\n").into()),
            Err(_) => {
                let image = |url| Part::ImageUrl { image_url: ImageUrl { url } };
                Content::Parts(
                    parts.map(|part| part.map_or_else(image, |text| Part::Text { text })).collect(),
                )
            }
        };
        out.push(&WireMessage::new("user", Some(content)));
    }

    fn reply(out: &mut Pieces, message: &Message, calls: &[WireCall<'_>], target: Target<'_>) {
        let text = Some(message.text()).filter(|text| !is_blank(text));
        let mut wire = WireMessage::new("assistant", text.map(|text| Content::Text(text.into())));
        let replay = message
            .content
            .iter()
            .rev()
            .find_map(|it| target.opaque(message, Some(it), Replay::FORMAT));
        let Replay { field, details, call_extras } =
            replay.and_then(|data| Replay::deserialize(data).ok()).unwrap_or_default();
        let reasoning =
            target.wrote(message).then(|| message.reasoning()).filter(|it| !it.is_empty());
        match field {
            ReasoningField::ReasoningContent => wire.reasoning_content = reasoning,
            ReasoningField::Reasoning => wire.reasoning = reasoning,
            ReasoningField::None => {}
        }
        if target.has(Quirk::ReasoningAlways) {
            wire.reasoning_content.get_or_insert_default();
        }
        wire.reasoning_details = details;
        wire.tool_calls = Vec::from_iter(calls.iter().enumerate().map(|(position, call)| Call {
            id: &call.id,
            function: Invocation { name: call.name, arguments: call.arguments.get() },
            extra_content: call_extras.get(&position),
        }));
        out.push(&wire);
    }

    fn result(out: &mut Pieces, id: &str, _: &str, text: &str, is_error: bool) {
        let content = Some(Content::Text(flagged(text, is_error)));
        out.push(&WireMessage { tool_call_id: Some(id), ..WireMessage::new("tool", content) });
    }
}

#[derive(Serialize, Default)]
struct WireMessage<'a> {
    role: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: Option<&'a str>,
    content: Option<Content<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    reasoning_details: Vec<Map<String, Value>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call<'a>>,
}

impl<'a> WireMessage<'a> {
    fn new(role: &'static str, content: Option<Content<'a>>) -> Self {
        Self { role, content, ..Self::default() }
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Content<'a> {
    Text(Cow<'a, str>),
    Parts(Vec<Part<'a>>),
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part<'a> {
    Text { text: &'a str },
    ImageUrl { image_url: ImageUrl<'a> },
}

#[derive(Serialize)]
struct ImageUrl<'a> {
    url: Cow<'a, str>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct Call<'a> {
    id: &'a str,
    function: Invocation<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    extra_content: Option<&'a Value>,
}

#[derive(Serialize)]
struct Invocation<'a> {
    name: &'a str,
    arguments: &'a str,
}
