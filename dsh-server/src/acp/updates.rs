//! Events of the log as the protocol's updates.

use dsh_core::prelude::json;
use dsh_core::session::event::DeltaKind;
use dsh_core::session::{Block, CallId, LogEvent, Message, RequestId, Source, ToolCall, Update};
use dsh_tools::todos::TodosWritten;
use serde_json::Value;

const MAX_SHOWN: usize = 20_000;

pub(super) fn chunk(kind: &str, text: &str) -> Option<Value> {
    (!text.is_empty())
        .then(|| json!({ "sessionUpdate": kind, "content": { "type": "text", "text": text } }))
}

/// Editors read it as Markdown, so it is fenced by more than any fence in it.
pub(super) fn text_content(text: &str) -> Value {
    let text = format!("{text:.MAX_SHOWN$}");
    let fence = "`".repeat(text.split(|it| it != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
    json!({ "type": "content", "content": { "type": "text", "text": format!("{fence}\n{text}\n{fence}") } })
}

pub(super) fn call(call: &ToolCall) -> Value {
    let arguments: Value = serde_json::from_str(call.arguments_json()).unwrap_or_default();
    let kind = match &*call.name {
        "read" | "read_image" | "read_output" | "lsp" => "read",
        "write" | "edit" | "str_replace_editor" => "edit",
        "glob" | "grep" | "session_search" => "search",
        "bash" | "run_code" => "execute",
        "web_fetch" | "web_search" => "fetch",
        "exit_plan_mode" => "switch_mode",
        _ => "other",
    };
    let telling = ["command", "file_path", "path", "pattern", "url", "query", "description"]
        .iter()
        .find_map(|it| arguments[it].as_str());
    let title = format!(
        "{:.100} {:.200}",
        call.name,
        telling.and_then(|it| it.lines().next()).unwrap_or_default()
    );
    let path = arguments["file_path"].as_str().filter(|it| std::path::Path::new(it).is_absolute());
    let locations = Value::from_iter(path.map(|path| json!({ "path": path })));
    json!({ "toolCallId": call.id, "title": title.trim_end(), "kind": kind, "rawInput": arguments, "locations": locations })
}

fn started(it: &ToolCall) -> Value {
    let mut update = call(it);
    (update["sessionUpdate"], update["status"]) = ("tool_call".into(), "in_progress".into());
    update
}

fn ended(id: &CallId, content: &[Block], has_failed: bool, meta: &Value) -> Value {
    let text = meta["diff"].as_str().map_or_else(|| Block::join_text(content), String::from);
    let status = if has_failed { "failed" } else { "completed" };
    json!({ "sessionUpdate": "tool_call_update", "toolCallId": id, "status": status, "content": [text_content(&text)] })
}

fn reply(message: &Message) -> Vec<Value> {
    chunk("agent_thought_chunk", &message.reasoning())
        .into_iter()
        .chain(chunk("agent_message_chunk", &message.text()))
        .collect()
}

fn of_tools(event: &LogEvent) -> Vec<Value> {
    match event {
        // A call that never enters the pipeline still has a result.
        LogEvent::AssistantMessage(it) => it.message.tool_calls().map(started).collect(),
        LogEvent::InnerCall(it) => vec![started(&it.dispatch.call)],
        LogEvent::InnerResult(it) => vec![ended(
            &it.outcome.call,
            &it.outcome.content,
            it.outcome.error.is_some(),
            &it.outcome.meta,
        )],
        LogEvent::ToolResult(it) => Vec::from_iter(
            it.message
                .tool_result()
                .map(|own| ended(&own.tool_call_id, &own.content, own.is_error, &it.meta)),
        ),
        LogEvent::ToolProgress(it) => vec![
            json!({ "sessionUpdate": "tool_call_update", "toolCallId": it.call, "content": [text_content(&it.text)] }),
        ],
        event if let Some(Ok(TodosWritten { todos, .. })) = event.decode() => {
            let entries = todos.iter().map(
                |it| json!({ "content": it.content, "status": it.status, "priority": "medium" }),
            );
            vec![json!({ "sessionUpdate": "plan", "entries": Value::from_iter(entries) })]
        }
        _ => Vec::new(),
    }
}

pub(super) fn live(update: &Update) -> Vec<Value> {
    match update {
        Update::Delta(DeltaKind::Text, text) => Vec::from_iter(chunk("agent_message_chunk", text)),
        Update::Delta(DeltaKind::Reasoning, text) => {
            Vec::from_iter(chunk("agent_thought_chunk", text))
        }
        Update::Delta(..) => Vec::new(),
        Update::Record(record) => match &record.event {
            // A side reply was not streamed.
            LogEvent::AssistantMessage(it) if matches!(it.request, RequestId::Side(_)) => {
                [reply(&it.message), of_tools(&record.event)].concat()
            }
            // What has been sent can't be taken back.
            LogEvent::RequestError(it)
                if matches!(it.request, RequestId::Step(_)) && it.failure.code.is_transient() =>
            {
                Vec::from_iter(chunk(
                    "agent_thought_chunk",
                    &format!("\n[The request failed: {}]\n", it.failure),
                ))
            }
            event => of_tools(event),
        },
    }
}

pub(super) fn past(event: &LogEvent) -> Vec<Value> {
    match event {
        LogEvent::UserMessage(it) if it.source == Source::User => {
            Vec::from_iter(chunk("user_message_chunk", &it.text()))
        }
        LogEvent::AssistantMessage(it) => [reply(&it.message), of_tools(event)].concat(),
        event => of_tools(event),
    }
}
