//! Reading chats in providers' JSON, and DeepSeek Harness logs.

use dsh_session::import::{Chat, deepseek_harness};
use dsh_session::store::StoreError;
use dsh_session::*;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn one_conversation_reads_the_same_from_either_provider_whatever_the_order_of_results() {
    let call = |id| json!({ "id": id, "type": "function", "function": { "name": "look", "arguments": "{\"n\":1}" } });
    let openai = json!({ "model": "m", "messages": [
        { "role": "developer", "content": "Be brief." },
        { "role": "User", "content": [
            { "type": "text", "text": "What is it?" },
            { "type": "image_url", "image_url": { "url": "data:image/png;base64,cG5n" } },
        ] },
        { "role": "assistant", "content": null, "reasoning_content": "Hm.", "tool_calls": [call("a"), call("b")] },
        { "role": "tool", "tool_call_id": "b", "content": "B" },
        { "role": "tool", "tool_call_id": "a", "content": "A" },
        { "role": "user", "content": "Well?" },
        { "role": "assistant", "content": "" },
    ] });
    let call = |id| json!({ "type": "tool_use", "id": id, "name": "look", "input": { "n": 1 } });
    let anthropic = json!({ "system": [{ "type": "text", "text": "Be brief." }], "messages": [
        { "role": "user", "content": [
            { "type": "text", "text": "What is it?" },
            { "type": "image", "source": { "type": "base64", "media_type": "image/png", "data": "cG5n" } },
        ] },
        { "role": "assistant", "content": [
            { "type": "thinking", "thinking": "Hm.", "signature": "s" }, call("a"), call("b"),
        ] },
        { "role": "user", "content": [
            { "type": "tool_result", "tool_use_id": "b", "content": [{ "type": "text", "text": "B" }] },
            { "type": "tool_result", "tool_use_id": "a", "content": "A" },
            { "type": "text", "text": "Well?" },
        ] },
    ] });
    let chat = Chat::from_openai(&format!("\u{feff}{openai:#}").replace('\n', "\r\n")).unwrap();
    assert_eq!(chat, Chat::from_anthropic(&anthropic.to_string()).unwrap());

    let [question, reply, a, b, more] = chat.messages() else { panic!("{chat:?}") };
    assert_eq!(
        **question,
        Message::user("What is it?").and(Image::from_bytes("image/png", b"png"))
    );
    assert_eq!((reply.reasoning(), reply.tool_calls().count()), ("Hm.".into(), 2));
    assert_eq!([a, b].map(|result| result.tool_result().unwrap().text()), ["A", "B"]);
    assert_eq!((chat.system(), more.text()), ("Be brief.", "Well?".into()));
}

#[test]
fn a_chat_that_providers_would_refuse_is_refused_with_its_message() {
    let user = json!({ "role": "user", "content": "Hi" });
    let calls =
        json!({ "role": "assistant", "tool_calls": [{ "id": "a", "function": { "name": "t" } }] });
    for (chat, error) in [
        (json!([user, calls]), "message 2: a call has no result"),
        (
            json!([user, calls, user]),
            "message 3: a tool result is due, as the only block of a user message",
        ),
        (
            json!([user, { "role": "tool", "tool_call_id": "x" }]),
            "message 2: it doesn't answer the first open call",
        ),
        (json!([{ "role": "user", "content": " " }]), "message 1: the message is empty"),
        (json!([{ "role": "function" }]), "message 1: its role is `function`"),
        (
            json!([{ "role": "user", "content": [{ "type": "file" }] }]),
            "message 1: it has content of the type `file`; remove that, or make it text",
        ),
        (json!({}), "the chat: it is not an array, and has no `messages`"),
    ] {
        assert_eq!(
            Chat::from_openai(&chat.to_string()).unwrap_err().to_string(),
            format!("can't import {error}")
        );
    }
    assert!(
        Chat::from_anthropic(&json!([user, calls]).to_string())
            .unwrap_err()
            .why
            .contains("OpenAI's format")
    );
}

/// A turn in which a summary replaces an exchange with an empty reply in it, and is replaced in turn.
fn rows() -> Vec<Value> {
    let message = |role: &str, content: Value| json!({ "id": "m", "role": role, "content": content, "source": { "kind": "goal" } });
    let user = |text: &str, op: Value, sources: Value| {
        let data = message("user", json!([{ "type": "text", "text": text }]));
        json!({ "type": "user/message", "data": data, "surfaceOp": op, "sourceEventSeqs": sources })
    };
    let step = json!({ "turn": 1, "step": 1 });
    let usage = json!({ "inputTokens": 5, "outputTokens": 1, "cacheReadTokens": 20 });
    let empty = json!({ "message": message("assistant", json!([])), "usage": usage });
    let replace = |start: u64, end: u64| json!({ "op": "replace", "start": start, "end": end });
    vec![
        json!({ "type": "session", "version": 0, "id": "x", "createdAt": 9, "cwd": "project" }),
        json!({ "type": "turn/start", "seq": 0, "time": 10, "data": { "turn": 1 } }),
        json!({ "type": "step/start", "data": step }),
        user("one", json!("append"), Value::Null),
        json!({ "type": "text-chunks", "seq0": 3, "data": { "dt": [1, -1], "texts": ["a", "b", "c"] } }),
        json!({ "type": "assistant/message", "seq": 6, "data": empty, "surfaceOp": "append" }),
        user("two", json!("append"), Value::Null),
        user("three", json!("append"), Value::Null),
        user("summary", replace(2, 6), json!([2, 6])),
        user("shorter", replace(9, 7), json!([9, 7])),
        json!({ "type": "step/end", "data": step }),
        json!({ "type": "todo/write", "data": { "todos": [] } }),
    ]
}

fn file(rows: &[Value]) -> String {
    rows.iter().map(|row| format!("{row}\n")).collect()
}

fn frames() -> Vec<Vec<u8>> {
    let batches = rows().chunks(5).map(file).collect::<Vec<_>>();
    batches
        .iter()
        .map(|batch| compress_to_vec(batch.as_bytes(), CompressionLevel::Fastest))
        .collect()
}

fn import(file: impl AsRef<[u8]>) -> Result<Log, String> {
    deepseek_harness(file.as_ref(), id("s")).map_err(|error| error.to_string())
}

#[test]
fn replacements_packed_rows_usage_and_other_events_are_carried_over() {
    let log = import(file(&rows())).unwrap();
    assert_eq!(texts(log.history()), ["shorter", "three"]);
    assert_eq!((log.header().created_at, log.get(0).unwrap().time, log.in_turn()), (9, 10, true));
    let LogEvent::AssistantMessage(reply) = &log.get(4).unwrap().event else { panic!() };
    assert_eq!(reply.usage.input_tokens, Some(25));
    assert_eq!(
        [3, 10].map(|seq| log.get(seq).unwrap().event.kind()),
        ["upstream/text-chunks", "upstream/todo/write"]
    );
}

#[test]
fn a_log_reads_the_same_compressed_or_as_an_editor_saves_it() {
    let (plain, expected) = (file(&rows()), records(&import(file(&rows())).unwrap()));
    for variant in [
        frames().concat(),
        format!("\u{feff}{}", plain.replace('\n', "\r\n\r\n")).into_bytes(),
        plain.trim_end().into(),
        (plain + "{\"type\":\"tur").into_bytes(),
    ] {
        assert_eq!(records(&import(variant).unwrap()), expected);
    }
}

#[test]
fn a_torn_last_frame_is_dropped_and_a_wrong_checksum_is_refused() {
    let [first, second, last] = &frames()[..] else { panic!() };
    for cut in 0..last.len() {
        assert_eq!(
            import([first, second, &last[..cut]].concat()).unwrap().len(),
            9,
            "cut at {cut}"
        );
    }
    let mut wrong = second.clone();
    *wrong.last_mut().unwrap() ^= 1;
    assert_eq!(
        import([first, &wrong, last].map(Vec::as_slice).concat()).unwrap_err(),
        "can't import frame 2: its checksum is wrong"
    );
}

#[test]
fn a_defect_is_refused_with_its_line() {
    let changed = |line: usize, pointer: &str, value: Value| {
        let mut rows = rows();
        *rows[line - 1].pointer_mut(pointer).unwrap() = value;
        import(file(&rows)).unwrap_err().replace(&format!("can't import line {line}: "), "")
    };
    assert_eq!(changed(1, "/version", json!(1)), "its version is 1, and only 0 can be read");
    assert_eq!(changed(5, "/data/dt", json!([])), "`dt` doesn't fit `texts`");
    assert_eq!(
        changed(6, "/seq", json!(4)),
        "an event is missing or repeated: the next number is 6"
    );
    assert_eq!(
        changed(9, "/sourceEventSeqs", json!([2])),
        "`sourceEventSeqs` leaves out an event that is replaced"
    );
    assert_eq!(
        changed(10, "/surfaceOp/end", json!(2)),
        "`surfaceOp` is neither `append` nor a range of the history"
    );
    assert!(changed(4, "/data/id", Value::Null).starts_with("its messages have no ids"));
    assert_eq!(import("").unwrap_err(), "can't import the file: it is empty");
}

#[tokio::test]
async fn an_imported_log_is_stored_whole_for_its_owner_and_takes_no_ones_id() {
    let (world, log) = (World::on(memory_store).await, import(file(&rows())).unwrap());
    world.sessions.import(&world.root, &log, Some("ada".into())).await.unwrap();
    let stored = world.open("s").await.unwrap();
    assert_eq!(
        (records(&stored.log()), stored.header().owner.clone()),
        (records(&log), Some("ada".into()))
    );
    assert!(matches!(
        world.sessions.import(&world.root, &log, None).await,
        Err(StoreError::Exists(_))
    ));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_mangled_log_is_refused_or_reads_back_from_json(
        compressed in any::<bool>(),
        changes in prop::collection::vec((any::<Index>(), prop_oneof![any::<u8>(), b'0'..=b'9']), 1..3),
    ) {
        let mut bytes = if compressed { frames().concat() } else { file(&rows()).into_bytes() };
        for (at, byte) in changes {
            *at.get_mut(&mut bytes) = byte;
        }
        for record in import(bytes).iter().flat_map(records) {
            prop_assert_eq!(serde_json::from_str::<Record>(&serde_json::to_string(&record)?)?, record);
        }
    }
}
