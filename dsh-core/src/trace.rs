//! `tracing` spans, named and filled after OpenTelemetry's GenAI conventions.

use cordis::{Context, Result};
use dsh_session::event::{EndReason, Finish, Reply};
use dsh_session::{Block, ErrorCode, Image, Message, Request, Role, Usage};
use serde_json::{Value, json};
use tracing::field::Empty;
use tracing::{Span, info_span};

use crate::{Call, LocalAgent, ToolOutput};

/// Never emitted: a scope wants content if it listens.
#[derive(Debug, cordis::Event)]
#[event(name = "trace/content")]
struct WantsContent;

/// Plugin: adds prompts, replies, arguments and results to the spans of the agents in its scope. They may
/// hold personal data, and each request's span holds the whole history.
///
/// # Errors
/// None.
pub async fn trace_content(ctx: Context) -> Result<()> {
    ctx.on(|_: &WantsContent| {});
    Ok(())
}

fn wants_content(span: &Span, agent: &LocalAgent) -> bool {
    !span.is_disabled() && agent.context().has_listeners::<WantsContent>()
}

/// A message may quote content, so only the code is recorded.
pub(crate) fn failed(span: &Span, code: &ErrorCode) {
    if !span.is_disabled() {
        span.record("error.type", json!(code).as_str());
        span.record("otel.status_code", "ERROR");
    }
}

pub(crate) fn turn(agent: &LocalAgent, caller: Option<&Span>) -> Span {
    let (preset, model) = (agent.header().preset.as_deref(), &agent.settings().model);
    info_span!(
        target: "dsh",
        parent: caller.and_then(Span::id),
        "invoke_agent",
        otel.name = preset.map(|name| format!("invoke_agent {name}")),
        otel.status_code = Empty,
        gen_ai.operation.name = "invoke_agent",
        gen_ai.agent.name = preset,
        gen_ai.conversation.id = agent.id().as_str(),
        gen_ai.provider.name = provider_name(model.provider()),
        gen_ai.request.model = model.model(),
        dsh.turn.end = Empty,
        "error.type" = Empty,
    )
}

/// `None` if the turn stays open.
pub(crate) fn turn_ended(span: &Span, reason: Option<&EndReason>) {
    if !span.is_disabled() {
        span.record("dsh.turn.end", json!(reason.unwrap_or(&EndReason::Waiting))["kind"].as_str());
    }
    if let Some(EndReason::Error { failure }) = reason {
        failed(span, &failure.code);
    }
}

/// The conventions have their own names for a few providers.
fn provider_name(provider: &str) -> &str {
    match provider {
        "azure" => "azure.ai.openai",
        "gemini" => "gcp.gemini",
        "mistral" => "mistral_ai",
        "xai" => "x_ai",
        other => other,
    }
}

/// Exporters write an unsigned number as text.
fn signed(count: Option<u64>) -> Option<i64> {
    count?.try_into().ok()
}

pub(crate) fn attempt(agent: &LocalAgent, request: &Request) -> Span {
    let (system, settings) = (&request.header().system, &request.header().settings);
    let span = info_span!(
        target: "dsh",
        "chat",
        otel.name = format!("chat {}", settings.model.model()),
        otel.kind = "client",
        otel.status_code = Empty,
        gen_ai.operation.name = "chat",
        gen_ai.conversation.id = agent.id().as_str(),
        gen_ai.provider.name = provider_name(settings.model.provider()),
        gen_ai.request.model = settings.model.model(),
        gen_ai.request.temperature = settings.temperature,
        gen_ai.request.max_tokens = settings.max_tokens.map(i64::from),
        gen_ai.output.type = settings.output_schema.as_ref().map(|_| "json"),
        gen_ai.response.finish_reasons = Empty,
        gen_ai.usage.input_tokens = Empty,
        gen_ai.usage.output_tokens = Empty,
        gen_ai.usage.cache_read.input_tokens = Empty,
        gen_ai.usage.cache_creation.input_tokens = Empty,
        gen_ai.usage.reasoning.output_tokens = Empty,
        gen_ai.system_instructions = Empty,
        gen_ai.input.messages = Empty,
        gen_ai.output.messages = Empty,
        dsh.cost.usd = Empty,
        "error.type" = Empty,
    );
    if wants_content(&span, agent) {
        let messages: Value = request.messages().map(|it| message(it)).collect();
        span.record("gen_ai.input.messages", messages.to_string());
        let instructions = json!([{ "type": "text", "content": system }]);
        span.record(
            "gen_ai.system_instructions",
            (!system.is_empty()).then(|| instructions.to_string()),
        );
    }
    span
}

pub(crate) fn used(span: &Span, usage: &Usage) {
    if !span.is_disabled() {
        span.record("gen_ai.usage.input_tokens", signed(usage.input_tokens));
        span.record("gen_ai.usage.output_tokens", signed(usage.output_tokens));
        span.record("gen_ai.usage.cache_read.input_tokens", signed(usage.cache_read_tokens));
        span.record("gen_ai.usage.cache_creation.input_tokens", signed(usage.cache_write_tokens));
        span.record("gen_ai.usage.reasoning.output_tokens", signed(usage.reasoning_tokens));
        span.record("dsh.cost.usd", usage.cost.map(f64::from));
    }
}

pub(crate) fn replied(span: &Span, agent: &LocalAgent, reply: &Reply) {
    if span.is_disabled() {
        return;
    }
    let reason = match reply.finish {
        Finish::Stop => "stop",
        Finish::ToolCalls => "tool_call",
        Finish::MaxTokens => "length",
        _ => "error",
    };
    span.record("gen_ai.response.finish_reasons", json!([reason]).to_string());
    if wants_content(span, agent) {
        let mut output = message(&reply.message);
        output["finish_reason"] = reason.into();
        span.record("gen_ai.output.messages", json!([output]).to_string());
    }
}

pub(crate) fn call(call: &Call) -> Span {
    let span = info_span!(
        target: "dsh",
        "execute_tool",
        otel.name = format!("execute_tool {}", call.name()),
        otel.status_code = Empty,
        gen_ai.operation.name = "execute_tool",
        gen_ai.tool.name = call.name(),
        gen_ai.tool.type = "function",
        gen_ai.tool.call.id = call.id().as_str(),
        gen_ai.tool.call.arguments = Empty,
        gen_ai.tool.call.result = Empty,
        "error.type" = Empty,
    );
    if wants_content(&span, call.agent()) {
        span.record("gen_ai.tool.call.arguments", call.arguments().to_string());
    }
    span
}

pub(crate) fn returned(span: &Span, call: &Call, output: &ToolOutput) {
    output.error.iter().for_each(|code| failed(span, code));
    // A listener may be there to redact. The next request's span has what it let through.
    let reviewed = || call.agent().context().has_listeners::<crate::tool::PostExecute>();
    if wants_content(span, call.agent()) && !reviewed() {
        span.record("gen_ai.tool.call.result", Block::join_text(&output.content));
    }
}

fn message(message: &Message) -> Value {
    let part = |block: &Block| match block {
        Block::Text { text } => Some(json!({ "type": "text", "content": text })),
        Block::Reasoning { text } => Some(json!({ "type": "reasoning", "content": text })),
        Block::Image(Image::Url { url }) => {
            Some(json!({ "type": "uri", "modality": "image", "uri": url }))
        }
        Block::ToolCall(call) => {
            let arguments =
                serde_json::from_str(call.arguments_json()).unwrap_or(json!(call.arguments));
            Some(
                json!({ "type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments }),
            )
        }
        Block::ToolResult(result) => Some(
            json!({ "type": "tool_call_response", "id": result.tool_call_id, "response": result.text() }),
        ),
        _ => None,
    };
    let role = match message.role {
        Role::Assistant => "assistant",
        Role::User if message.tool_result().is_some() => "tool",
        Role::User => "user",
    };
    json!({ "role": role, "parts": message.content.iter().filter_map(part).collect::<Value>() })
}
