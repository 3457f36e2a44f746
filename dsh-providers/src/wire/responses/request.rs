use std::borrow::Cow;

use dsh_core::session::{Block, ErrorCode, Failure, Message, RequestHeader, ToolChoice};
use serde::Serialize;
use serde_json::{Value, json};

use super::{CALL_ITEMS, MESSAGE, REASONING};
use crate::http::Pieces;
use crate::wire::calls::WireCall;
use crate::wire::encode::{self, Input, Target, flagged, is_blank, listed, without_nulls};
use crate::wire::{Quirk, schema};

pub(in crate::wire) struct Encoder;

impl encode::Encoder for Encoder {
    const ARRAY: &str = "input";

    fn head(header: &RequestHeader, target: Target<'_>) -> Result<Value, Failure> {
        let settings = &header.settings;
        if !settings.stop.is_empty() {
            let message = "the Responses protocol has no stop texts; clear `stop`, \
                           or give the provider `.protocol(Protocol::ChatCompletions)`";
            return Err(Failure::new(ErrorCode::InvalidRequest, message));
        }
        // Strict, which is the default, refuses any schema with an optional argument.
        let tools = header.tools.iter().map(|tool| {
            json!({
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": schema::parameters(&tool.parameters),
                "strict": false,
            })
        });
        let choice = encode::tool_choice(header).map(|choice| match choice {
            ToolChoice::None => json!("none"),
            ToolChoice::Required => json!("required"),
            ToolChoice::Tool(name) => json!({ "type": "function", "name": name }),
        });
        let reasoning = settings.reasoning_effort.as_ref().map(|effort| {
            without_nulls(
                json!({ "effort": effort, "summary": (effort != "none").then_some("auto") }),
            )
        });
        let text = encode::output_schema(header, target.has(Quirk::SchemaWithTools)).map(|schema| {
            json!({ "format": { "type": "json_schema", "name": "answer", "schema": schema, "strict": false } })
        });
        Ok(json!({
            "model": target.model.model(),
            "stream": true,
            "store": false,
            "include": ["reasoning.encrypted_content"],
            "instructions": encode::system(header),
            "temperature": settings.temperature,
            "max_output_tokens": settings.max_tokens,
            "reasoning": reasoning,
            "text": text,
            "tools": listed(tools),
            "tool_choice": choice,
        }))
    }

    fn user(out: &mut Pieces, content: &[Input<'_>]) {
        let image = |image_url| Part::InputImage { image_url, detail: "auto" };
        let parts = content
            .iter()
            .map(|it| it.text_or_url().map_or_else(image, |text| Part::InputText { text }));
        out.push(&Item::Message { role: "user", content: parts.collect() });
    }

    fn reply(out: &mut Pieces, message: &Message, calls: &[WireCall<'_>], target: Target<'_>) {
        let own = |at: usize, format| target.opaque(message, message.content.get(at), format);
        let mut item_ids = (0..message.content.len()).rev().find_map(|at| own(at, CALL_ITEMS));
        let mut calls = calls.iter().enumerate();
        // A reasoning item is refused without the item that followed it.
        let mut reasoning = Vec::new();
        for (at, block) in message.content.iter().enumerate() {
            match block {
                Block::Text { text } if !is_blank(text) => {
                    reasoning.drain(..).for_each(|item| out.push(item));
                    out.push(&said(text, own(at + 1, MESSAGE).unwrap_or(&Value::Null)));
                }
                Block::ToolCall(_) => {
                    let Some((position, call)) = calls.next() else { continue };
                    reasoning.drain(..).for_each(|item| out.push(item));
                    let id = item_ids.and_then(|ids| ids[position].as_str());
                    let (call_id, name, arguments) = (&call.id, call.name, call.arguments.get());
                    out.push(&Item::FunctionCall { id, call_id, name, arguments });
                }
                // Reasoning that led to an empty message goes with it, and so must the ids that refer to it.
                _ if own(at, MESSAGE).is_some() && !reasoning.is_empty() => {
                    (reasoning, item_ids) = (Vec::new(), None);
                }
                _ => reasoning.extend(own(at, REASONING)),
            }
        }
    }

    fn result(out: &mut Pieces, id: &str, _: &str, text: &str, is_error: bool) {
        out.push(&Item::FunctionCallOutput { call_id: id, output: flagged(text, is_error) });
    }
}

fn said(text: &str, marks: &Value) -> impl Serialize {
    let known = marks["id"].is_string();
    let parts = || json!([{ "type": "output_text", "text": text, "annotations": [] }]);
    without_nulls(json!({
        "type": "message",
        "role": "assistant",
        "id": marks["id"],
        "status": known.then_some("completed"),
        "phase": marks["phase"],
        "content": if known { parts() } else { text.into() },
    }))
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item<'a> {
    Message {
        role: &'static str,
        content: Vec<Part<'a>>,
    },
    FunctionCall {
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<&'a str>,
        call_id: &'a str,
        name: &'a str,
        arguments: &'a str,
    },
    FunctionCallOutput {
        call_id: &'a str,
        output: Cow<'a, str>,
    },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part<'a> {
    InputText { text: &'a str },
    InputImage { image_url: Cow<'a, str>, detail: &'static str },
}
