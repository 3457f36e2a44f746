use dsh_core::session::{Block, Failure, Message, RequestHeader, ToolChoice};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{REDACTED, SIGNATURE};
use crate::http::Pieces;
use crate::wire::calls::WireCall;
use crate::wire::encode::{self, Input, Target, is_blank, listed, without_nulls};
use crate::wire::schema;

/// The protocol needs a limit, and every current model allows this one.
const DEFAULT_MAX_TOKENS: u32 = 32_000;

const USER: &str = r#"{"role":"user","content":["#;
const ASSISTANT: &str = r#"{"role":"assistant","content":["#;

pub(in crate::wire) struct Encoder;

impl encode::Encoder for Encoder {
    const ARRAY: &str = "messages";
    const USER_AT_ENDS: bool = true;

    fn head(header: &RequestHeader, target: Target<'_>) -> Result<Value, Failure> {
        let (settings, cache) = (&header.settings, json!({ "type": "ephemeral" }));
        let asked = settings.reasoning_effort.as_deref();
        let budget = asked.and_then(|it| it.parse::<u32>().ok());
        // The limit includes the thinking, and must be above its budget.
        let max_tokens =
            DEFAULT_MAX_TOKENS.max(budget.unwrap_or(0).saturating_add(DEFAULT_MAX_TOKENS / 2));
        let (thinking, effort) = match (asked, budget) {
            (None, _) => (Value::Null, None),
            (Some("none"), _) => (json!({ "type": "disabled" }), None),
            (_, Some(tokens)) => (json!({ "type": "enabled", "budget_tokens": tokens }), None),
            (effort, None) => (json!({ "type": "adaptive", "display": "summarized" }), effort),
        };
        let format = encode::output_schema(header, true).and_then(schema::closed);
        let format = format.map(|schema| json!({ "type": "json_schema", "schema": schema }));
        let output = without_nulls(json!({ "effort": effort, "format": format }));
        let tools = header.tools.iter().map(|tool| {
            let schema = schema::parameters(&tool.parameters);
            json!({ "name": tool.name, "description": tool.description, "input_schema": schema })
        });
        let choice = encode::tool_choice(header).map(|choice| match choice {
            ToolChoice::None => json!({ "type": "none" }),
            ToolChoice::Required => json!({ "type": "any" }),
            ToolChoice::Tool(name) => json!({ "type": "tool", "name": name }),
        });
        // The mark at the top follows the newest message. That on the system prompt is shared by sessions.
        let system = |text| json!([{ "type": "text", "text": text, "cache_control": cache }]);
        Ok(json!({
            "model": target.model.model(),
            "stream": true,
            "max_tokens": settings.max_tokens.unwrap_or(max_tokens),
            "temperature": settings.temperature,
            "stop_sequences": listed(settings.stop.clone()),
            "thinking": thinking,
            "output_config": (!output.is_empty()).then_some(output),
            "cache_control": cache,
            "system": encode::system(header).map(system),
            "tools": listed(tools),
            "tool_choice": choice,
        }))
    }

    fn user(out: &mut Pieces, content: &[Input<'_>]) {
        for input in content {
            let part = match *input {
                Input::Text(text) => Part::Text { text },
                Input::Url(url) => Part::Image { source: Source::Url { url } },
                Input::Inline { media_type, data } => {
                    Part::Image { source: Source::Base64 { media_type, data } }
                }
            };
            out.push_in(USER, &part);
        }
    }

    fn reply(out: &mut Pieces, message: &Message, calls: &[WireCall<'_>], target: Target<'_>) {
        let (mut calls, mut thinking) = (calls.iter(), "");
        for block in &message.content {
            let own =
                |format| target.opaque(message, Some(block), format).filter(|data| **data != "");
            let part = match block {
                Block::Text { text } if !is_blank(text) => Some(Part::Text { text }),
                Block::ToolCall(_) => calls.next().map(|call| Part::ToolUse {
                    id: &call.id,
                    name: call.name,
                    input: call.arguments,
                }),
                _ => (own(SIGNATURE).map(|signature| Part::Thinking { thinking, signature }))
                    .or_else(|| own(REDACTED).map(|data| Part::RedactedThinking { data })),
            };
            part.inspect(|part| out.push_in(ASSISTANT, part));
            thinking = if let Block::Reasoning { text } = block { text } else { "" };
        }
    }

    fn result(out: &mut Pieces, id: &str, _: &str, text: &str, is_error: bool) {
        out.push_in(USER, &Part::ToolResult { tool_use_id: id, content: text, is_error });
    }
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part<'a> {
    Text { text: &'a str },
    Image { source: Source<'a> },
    Thinking { thinking: &'a str, signature: &'a Value },
    RedactedThinking { data: &'a Value },
    ToolUse { id: &'a str, name: &'a str, input: &'a RawValue },
    ToolResult { tool_use_id: &'a str, content: &'a str, is_error: bool },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Source<'a> {
    Base64 { media_type: &'a str, data: &'a str },
    Url { url: &'a str },
}
