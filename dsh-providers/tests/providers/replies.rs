//! Reading replies as servers really send them.

use dsh_core::session::{ErrorCode, Usage};
use serde_json::{Value, json};

use crate::server::{End, Response};
use crate::{DONE, Reading, delta, finish};

/// The reading of `body`, which must be the same whole and byte by byte.
async fn read(body: impl Into<Vec<u8>>) -> Value {
    let response = Response::events(body);
    let whole = Reading::of(response.clone()).await.summary();
    assert_eq!(Reading::of(response.in_pieces(1)).await.summary(), whole);
    whole
}

fn stop(text: &str, reasoning: &str) -> Value {
    json!({ "text": text, "reasoning": reasoning, "tool_calls": [], "outcome": "stop" })
}

fn text(text: &str) -> String {
    delta(json!({ "content": text }))
}

async fn calls_of(deltas: Value) -> Value {
    let deltas =
        deltas.as_array().unwrap().iter().map(|call| delta(json!({ "tool_calls": [call] })));
    let reading = read(deltas.collect::<String>() + &finish("stop") + DONE).await;
    assert_eq!(reading["outcome"], "tool_calls");
    reading["tool_calls"].clone()
}

async fn code_of(response: Response) -> ErrorCode {
    Reading::of(response).await.reply.unwrap_err().code
}

#[tokio::test]
async fn every_spelling_of_an_event_stream_reads_the_same() {
    let plain = text("Grüße ") + &text("🦀") + &finish("stop") + DONE;
    for body in [
        plain.clone(),
        plain.replace('\n', "\r\n"),
        plain.replace('\n', "\r"),
        format!("\u{feff}{plain}"),
        plain.replace("data: ", ": ping\nid: 1\nretry: 5\nevent: message\ndata:"),
        plain.replace("{\"choices\"", "{\ndata: \"choices\""),
        plain.replace("\n\n", "\n\ndata:\n\n\n"),
        plain.replace(DONE, "").trim_end().to_owned(),
        plain.replace(&finish("stop"), ""),
    ] {
        assert_eq!(read(body.clone()).await, stop("Grüße 🦀", ""), "{body:?}");
    }
}

#[tokio::test]
async fn empty_null_and_unknown_fields_are_read_past() {
    let noise = [
        json!({}),
        json!({ "choices": null, "usage": null, "error": null }),
        json!({ "choices": [{ "delta": null, "finish_reason": "" }], "timings": {} }),
        json!({ "choices": [{ "delta": { "content": null, "tool_calls": null, "audio": 1 } }] }),
    ];
    let noise: String = noise.iter().map(|event| format!("data: {event}\n\n")).collect();
    assert_eq!(read(noise + &text("Hi") + &finish("tool_calls") + DONE).await, stop("Hi", ""));
}

#[tokio::test]
async fn reasoning_is_kept_apart_in_each_of_its_forms_and_counted_once() {
    let thinking = json!({ "type": "thinking", "thinking": [{ "type": "text", "text": "d" }] });
    let body = delta(json!({ "reasoning_content": "a", "reasoning": "a" }))
        + &delta(json!({ "reasoning_content": "", "reasoning": "b" }))
        + &delta(json!({ "reasoning": "c" }))
        + &delta(json!({ "content": [thinking, { "type": "text", "text": "Hi" }] }));
    assert_eq!(read(body + DONE).await, stop("Hi", "abcd"));
}

#[tokio::test]
async fn a_refusal_is_the_answer() {
    assert_eq!(read(delta(json!({ "refusal": "No." })) + DONE).await, stop("No.", ""));
}

#[tokio::test]
async fn interleaved_calls_keep_the_order_in_which_they_opened() {
    let calls = calls_of(json!([
        { "index": 7, "id": "a", "function": { "name": "first", "arguments": "{\"x\":\"\\" } },
        { "index": 2, "id": "b", "function": { "name": "second", "arguments": "{" } },
        { "index": 7, "function": { "arguments": "n\"}" } },
        { "index": 2, "id": "b", "function": { "name": "second", "arguments": "}" } },
    ]));
    let first = json!({ "name": "first", "arguments": { "x": "\n" } });
    assert_eq!(calls.await, json!([first, { "name": "second", "arguments": {} }]));
}

#[tokio::test]
async fn calls_are_told_apart_by_id_where_the_index_repeats_or_is_missing() {
    let two =
        json!([{ "name": "t", "arguments": { "n": 1 } }, { "name": "t", "arguments": { "n": 2 } }]);
    let shared_index = json!([
        { "index": 0, "id": "a", "function": { "name": "t", "arguments": { "n": 1 } } },
        { "index": 0, "id": "b", "function": { "name": "t", "arguments": "{\"n\":" } },
        { "index": 0, "id": "", "function": { "name": null, "arguments": "2}" } },
    ]);
    let no_index = json!([
        { "id": "a", "function": { "name": "t", "arguments": "{\"n\":" } },
        { "id": "b", "function": { "name": "t", "arguments": "{\"n\":" } },
        { "function": { "arguments": "2}" } },
        { "id": "a", "function": { "arguments": "1}" } },
    ]);
    assert_eq!([calls_of(shared_index).await, calls_of(no_index).await], [two.clone(), two]);
}

#[tokio::test]
async fn a_name_may_come_late_and_in_pieces() {
    let calls = calls_of(json!([
        { "index": 0, "function": { "arguments": " " } },
        { "index": 0, "id": "a", "function": { "name": "get_" } },
        { "index": 0, "function": { "name": "time" } },
    ]));
    assert_eq!(calls.await, json!([{ "name": "get_time", "arguments": {} }]));
}

#[tokio::test]
async fn the_output_limit_drops_even_a_whole_call() {
    let call = json!({ "index": 0, "id": "a", "function": { "name": "t", "arguments": "{}" } });
    let body = text("Well")
        + &delta(json!({ "tool_calls": [call] }))
        + &finish("length")
        + &finish("stop");
    let expected =
        json!({ "text": "Well", "reasoning": "", "tool_calls": [], "outcome": "max_tokens" });
    assert_eq!(read(body + DONE).await, expected);
}

#[tokio::test]
async fn the_last_count_of_each_kind_wins_and_a_missing_one_is_unknown() {
    let usage = |usage: Value| format!("data: {}\n\n", json!({ "choices": [], "usage": usage }));
    let body = usage(json!({ "prompt_tokens": 9, "completion_tokens": 1 }))
        + &text("Hi")
        + &finish("stop")
        + &usage(
            json!({ "completion_tokens": 4, "prompt_tokens_details": { "cached_tokens": 8 } }),
        );
    let mut expected = Usage::new(9, 4);
    expected.cache_read_tokens = Some(8);
    assert_eq!(Reading::of(Response::events(body + DONE)).await.reply.unwrap().usage, expected);
}

#[tokio::test]
async fn a_reply_that_breaks_off_is_a_failure_that_may_be_retried() {
    let half = text("Half");
    for response in [
        Response::events(half.clone()),
        Response::events(half.clone() + "data: {\"choi"),
        Response::events(half).then(End::Reset),
        Response::events(""),
    ] {
        assert_eq!(code_of(response).await, ErrorCode::Transport);
    }
}

#[tokio::test]
async fn a_whole_reply_stands_whatever_the_connection_does_next() {
    let whole = text("Hi") + &finish("stop");
    for response in [
        Response::events(whole.clone()).then(End::Reset),
        Response::events(whole + DONE).then(End::Hang),
    ] {
        assert_eq!(Reading::of(response).await.summary(), stop("Hi", ""));
    }
}

#[tokio::test]
async fn a_failure_inside_a_200_is_classed_as_its_http_twin() {
    let error = |error: Value| format!("data: {}\n\n", json!({ "error": error }));
    for (event, code) in [
        (error(json!({ "message": "slow down", "code": 429 })), ErrorCode::RateLimit),
        (error(json!({ "message": "no credit", "code": 402 })), ErrorCode::Quota),
        (error(json!("it broke")), ErrorCode::Server),
        ("event: error\ndata: overloaded\n\n".into(), ErrorCode::Server),
        (finish("content_filter"), ErrorCode::ContentFilter),
        (finish("insufficient_system_resource"), ErrorCode::Server),
        ("data: not json\n\n".into(), ErrorCode::InvalidResponse),
    ] {
        assert_eq!(code_of(Response::events(text("Half") + &event + DONE)).await, code, "{event}");
    }
}

#[tokio::test]
async fn a_reply_with_nothing_in_it_is_a_failure() {
    let body = text("") + &finish("stop") + DONE;
    assert_eq!(code_of(Response::events(body)).await, ErrorCode::EmptyResponse);
}
