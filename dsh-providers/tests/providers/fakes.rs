//! A canned answer in each protocol's own words.

use dsh_core::cordis::BoxPlugin;
use dsh_core::prelude::*;
use dsh_core::session::{ErrorCode, ToolCall};
use dsh_core::testing::{Canned, FakeProvider};
use dsh_providers::Protocol::{self, Anthropic, ChatCompletions, Gemini, Responses};
use serde_json::Value;

use crate::server::{End, Response, Server};

pub const PROTOCOLS: [Protocol; 4] = [ChatCompletions, Responses, Anthropic, Gemini];

/// Every reply that has reasoning is signed with this.
pub const SEAL: &str = "U2VhbCsvPQ==";

pub struct Fake {
    pub protocol: Protocol,
    pub server: Server,
}

impl Fake {
    pub async fn start(protocol: Protocol, answers: impl IntoIterator<Item = Canned>) -> Self {
        let server = Server::start(answers.into_iter().map(|it| respond(protocol, it))).await;
        Self { protocol, server }
    }

    pub fn last(&self) -> Value {
        self.server.received().pop().unwrap().json()
    }
}

impl FakeProvider for Fake {
    fn plugin(&self) -> BoxPlugin {
        self.server.provider().protocol(self.protocol).named("test")
    }

    fn received(&self) -> Vec<String> {
        self.server.received().into_iter().map(|request| request.body).collect()
    }
}

/// Each call is an id, a name and arguments.
pub fn reply(reasoning: &str, text: &str, calls: &[(&str, &str, &str)]) -> Canned {
    let calls = calls.iter().map(|(id, name, arguments)| ToolCall {
        id: (*id).into(),
        name: (*name).into(),
        arguments: (*arguments).into(),
    });
    let (reasoning, text) = (reasoning.into(), text.into());
    Canned::Reply { reasoning, text, calls: calls.collect(), cut_off: false, tokens: (9, 4) }
}

pub fn sse(events: impl IntoIterator<Item = Value>) -> String {
    events.into_iter().map(|event| format!("data: {event}\r\n\r\n")).collect()
}

pub fn respond(protocol: Protocol, canned: Canned) -> Response {
    let content = |reasoning: &str, text: &str, calls: &[ToolCall]| match protocol {
        Responses => responses(reasoning, text, calls),
        Anthropic => anthropic(reasoning, text, calls),
        Gemini => gemini(reasoning, text, calls),
        _ => chat(reasoning, text, calls),
    };
    match canned {
        Canned::Reply { reasoning, text, calls, cut_off, tokens } => Response::events(
            sse(content(&reasoning, &text, &calls)) + &end(protocol, cut_off, tokens),
        ),
        Canned::BreakOff(text) => Response::events(sse(content("", &text, &[]))).then(End::Reset),
        Canned::Stall(text) => Response::events(sse(content("", &text, &[]))).then(End::Hang),
        Canned::Refusal(code) => refusal(protocol, &code),
    }
}

fn chat(reasoning: &str, text: &str, calls: &[ToolCall]) -> Vec<Value> {
    let seal = json!([{ "type": "reasoning.encrypted", "data": SEAL }]);
    let thought = (!reasoning.is_empty())
        .then(|| json!({ "reasoning": reasoning, "reasoning_details": seal }));
    let calls = calls.iter().enumerate().map(|(index, ToolCall { id, name, arguments })| {
        json!({ "tool_calls": [{ "index": index, "id": id, "function": { "name": name, "arguments": arguments } }] })
    });
    let deltas = thought.into_iter().chain([json!({ "content": text })]).chain(calls);
    deltas.map(|delta| json!({ "choices": [{ "delta": delta }] })).collect()
}

fn responses(reasoning: &str, text: &str, calls: &[ToolCall]) -> Vec<Value> {
    let mut events = Vec::new();
    let mut item = |index: usize, item: Value, kind: &str, delta: &str| {
        events.extend([
            json!({ "type": "response.output_item.added", "output_index": index, "item": item }),
            json!({ "type": format!("response.{kind}.delta"), "output_index": index, "delta": delta }),
            json!({ "type": "response.output_item.done", "output_index": index, "item": item }),
        ]);
    };
    if !reasoning.is_empty() {
        let summary = json!([{ "type": "summary_text", "text": reasoning }]);
        let thought = json!({ "type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": SEAL });
        item(0, thought, "reasoning_summary_text", reasoning);
    }
    if !text.is_empty() {
        item(
            1,
            json!({ "type": "message", "id": "msg_1", "phase": "commentary" }),
            "output_text",
            text,
        );
    }
    for (index, ToolCall { id, name, arguments }) in (2..).zip(calls) {
        let call = json!({ "type": "function_call", "id": format!("fc_{index}"), "call_id": id, "name": name });
        item(index, call, "function_call_arguments", arguments);
    }
    events
}

fn anthropic(reasoning: &str, text: &str, calls: &[ToolCall]) -> Vec<Value> {
    let mut events =
        vec![json!({ "type": "message_start", "message": {} }), json!({ "type": "ping" })];
    let mut block = |index: usize, block: Value, deltas: &[Value]| {
        events
            .push(json!({ "type": "content_block_start", "index": index, "content_block": block }));
        events.extend(
            deltas
                .iter()
                .map(|it| json!({ "type": "content_block_delta", "index": index, "delta": it })),
        );
        events.push(json!({ "type": "content_block_stop", "index": index }));
    };
    if !reasoning.is_empty() {
        let deltas = [
            json!({ "type": "thinking_delta", "thinking": reasoning }),
            json!({ "type": "signature_delta", "signature": SEAL }),
        ];
        block(0, json!({ "type": "thinking", "thinking": "", "signature": "" }), &deltas);
    }
    block(
        1,
        json!({ "type": "text", "text": "" }),
        &[json!({ "type": "text_delta", "text": text })],
    );
    for (index, ToolCall { id, name, arguments }) in (2..).zip(calls) {
        let delta = json!({ "type": "input_json_delta", "partial_json": arguments });
        block(index, json!({ "type": "tool_use", "id": id, "name": name, "input": {} }), &[delta]);
    }
    events
}

fn gemini(reasoning: &str, text: &str, calls: &[ToolCall]) -> Vec<Value> {
    let mut parts = vec![json!({ "text": reasoning, "thought": true }), json!({ "text": text })];
    parts.extend(calls.iter().map(|ToolCall { id, name, arguments }| {
        let arguments = serde_json::from_str(arguments).unwrap_or(json!(arguments));
        json!({ "functionCall": { "id": id, "name": name, "args": arguments } })
    }));
    if !reasoning.is_empty() {
        parts[1 + calls.len().min(1)]["thoughtSignature"] = SEAL.into();
    }
    parts
        .into_iter()
        .map(|part| json!({ "candidates": [{ "content": { "parts": [part] } }] }))
        .collect()
}

pub fn end(protocol: Protocol, cut_off: bool, (input, output): (u64, u64)) -> String {
    let pick = |whole, cut| if cut_off { cut } else { whole };
    let usage = json!({ "input_tokens": input, "output_tokens": output });
    match protocol {
        Responses => sse([json!({
            "type": pick("response.completed", "response.incomplete"),
            "response": { "usage": usage, "incomplete_details": cut_off.then(|| json!({ "reason": "max_output_tokens" })) },
        })]),
        Anthropic => sse([
            json!({ "type": "message_delta", "delta": { "stop_reason": pick("end_turn", "max_tokens") }, "usage": usage }),
            json!({ "type": "message_stop" }),
        ]),
        Gemini => sse([json!({
            "candidates": [{ "finishReason": pick("STOP", "MAX_TOKENS") }],
            "usageMetadata": { "promptTokenCount": input, "candidatesTokenCount": output },
        })]),
        _ => {
            let usage = json!({ "choices": [], "usage": { "prompt_tokens": input, "completion_tokens": output } });
            crate::finish(pick("stop", "length")) + &sse([usage]) + crate::DONE
        }
    }
}

fn refusal(protocol: Protocol, code: &ErrorCode) -> Response {
    use ErrorCode::{ContextWindowExceeded, InvalidCredential, Quota, RateLimit, Server};
    let daily = json!([{ "violations": [{ "quotaId": "GenerateRequestsPerDayPerProject" }] }]);
    let (status, error) = match (protocol, code) {
        (Gemini, InvalidCredential) => (400, json!({ "message": "API key not valid." })),
        (Gemini, ContextWindowExceeded) => {
            (400, json!({ "message": "The input token count (9) exceeds the maximum" }))
        }
        (Gemini, Quota) => (429, json!({ "details": daily })),
        (Gemini, RateLimit) => (429, json!({ "details": [{ "retryDelay": "7s" }] })),
        (Anthropic, ContextWindowExceeded) => {
            (400, json!({ "message": "prompt is too long: 9 > 8" }))
        }
        (Anthropic, Quota) => (400, json!({ "message": "Your credit balance is too low" })),
        (Anthropic, Server) => (529, json!({ "type": "overloaded_error" })),
        (_, InvalidCredential) => (401, json!({ "message": "Bad key" })),
        (_, ContextWindowExceeded) => (400, json!({ "code": "context_length_exceeded" })),
        (_, Quota) => (429, json!({ "code": "insufficient_quota" })),
        (_, RateLimit) => return Response::status(429, "{}").header("retry-after", "7"),
        (_, Server) => (503, json!({ "message": "Busy" })),
        _ => (400, json!({ "message": "Bad temperature" })),
    };
    let body = json!({ "error": error });
    Response::status(status, if protocol == Gemini { json!([body]) } else { body }.to_string())
}
