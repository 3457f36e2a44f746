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
    let pair = "put one result for each call right after its reply, or remove both";
    for (chat, error) in [
        (json!([user, calls]), "message 2: a call has no result; PAIR"),
        (
            json!([user, calls, user]),
            "message 3: a tool result is due, as the only block of a user message; PAIR",
        ),
        (
            json!([user, { "role": "tool", "tool_call_id": "x" }]),
            "message 2: it doesn't answer the first open call; PAIR",
        ),
        (json!([{ "role": "user", "content": " " }]), "message 1: the message is empty"),
        (
            json!([{ "role": "function" }]),
            "message 1: its role is `function`; use `system`, `user`, `assistant` or `tool`",
        ),
        (
            json!([{ "role": "user", "content": [{ "type": "file" }] }]),
            "message 1: it has content of the type `file`; remove that, or make it text",
        ),
        (json!({}), "the chat: it is not an array, and has no `messages`"),
    ] {
        assert_eq!(
            Chat::from_openai(&chat.to_string()).unwrap_err().to_string(),
            format!("can't import {error}").replace("PAIR", pair)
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
        format!("{plain}{{\"type\":\"tur\r\n\r\n").into_bytes(),
        format!("{plain}{{\"type\":\"tur\0\0\0").into_bytes(),
        [frames().concat(), vec![0; 64]].concat(),
        (plain + "{\"type\":\"tur").into_bytes(),
    ] {
        assert_eq!(records(&import(variant).unwrap()), expected);
    }
}

#[test]
fn a_torn_last_frame_keeps_its_whole_blocks_and_a_wrong_checksum_is_refused() {
    let [first, second, last] = &frames()[..] else { panic!() };
    for cut in 0..last.len() {
        assert_eq!(
            import([first, second, &last[..cut]].concat()).unwrap().len(),
            if cut < last.len() - 4 { 9 } else { 11 },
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

#[test]
fn a_long_frame_that_is_torn_keeps_the_lines_before_the_tear() {
    let mut rows = rows();
    rows.extend((0..4000).map(|n| json!({ "type": "note", "data": format!("{n:é>30}") })));
    let frame = compress_to_vec(file(&rows).as_bytes(), CompressionLevel::Fastest);
    let (torn, whole) = (import(&frame[..frame.len() - 20]).unwrap(), import(&frame).unwrap());
    assert!((1000..whole.len()).contains(&torn.len()), "{torn:?}");
    assert!(records(&whole).starts_with(&records(&torn)));
}

#[test]
fn a_damaged_length_is_not_taken_for_a_torn_end() {
    let mut frames = frames();
    // The middle byte of the first block's header.
    frames[1][7] = 0xff;
    assert_eq!(
        import(frames.concat()).unwrap_err(),
        "can't import frame 2: it is cut short or damaged, and more frames follow it"
    );
}

#[test]
fn half_a_surrogate_pair_becomes_a_replacement_character() {
    let (written, read) = (r"\ud83d \ud83d\ude00 \\ud83d \ude00", "\u{fffd} 😀 \\ud83d \u{fffd}");
    let log = import(file(&rows()).replace("three", written)).unwrap();
    assert_eq!(texts(log.history()), ["shorter", read]);
    let chat = Chat::from_openai(&format!(r#"[{{"role":"user","content":"{written}"}}]"#));
    assert_eq!(chat.unwrap().messages()[0].text(), read);
}

#[test]
fn what_a_chat_would_lose_is_refused() {
    let call = |id| json!({ "id": id, "function": { "name": "t" } });
    let image = json!([{ "type": "image_url", "image_url": "https://example.com/a.png" }]);
    let result = json!([{ "type": "tool_result", "tool_use_id": "a", "is_error": "true" }]);
    for (message, why) in [
        (json!({ "role": "assistant", "tool_calls": call("a") }), "not an array"),
        (json!({ "role": "assistant", "tool_calls": [call("")] }), "`id` or `name` is empty"),
        (json!({ "role": "user", "content": "Hi", "tool_calls": [call("a")] }), "`assistant`"),
        (json!({ "role": "assistant", "content": "Hi", "toolCalls": [call("a")] }), "`toolCalls`"),
        (json!({ "role": "assistant", "parts": [{ "text": "Hi" }] }), "`parts`"),
        (json!({ "role": "assistant", "audio": { "transcript": "Hi" } }), "`audio`"),
        (json!({ "role": "assistant", "reasoning_content": "", "reasoning": {} }), "`reasoning`"),
        (json!({ "role": "system", "content": image }), "only text"),
        (json!({ "role": "user", "content": result }), "`is_error`"),
    ] {
        let error = Chat::from_openai(&json!([message]).to_string()).unwrap_err();
        assert!(error.place == "message 1" && error.why.contains(why), "{error}");
    }
    let body = json!({ "system": image, "messages": [] });
    assert_eq!(Chat::from_anthropic(&body.to_string()).unwrap_err().place, "`system`");
}

#[test]
fn a_result_for_no_call_is_the_one_that_is_named() {
    let call = |id| json!({ "id": id, "function": { "name": "t" } });
    let result = |id| json!({ "role": "tool", "tool_call_id": id });
    let calls = json!({ "role": "assistant", "tool_calls": [call("a"), call("b")] });
    let chat = json!([calls, result("x"), result("a")]);
    assert_eq!(Chat::from_openai(&chat.to_string()).unwrap_err().place, "message 2");
}

/// The rows, then a call, its result, a shorter result in its place, and a failure.
fn rows_with_a_call() -> Vec<Value> {
    let message = |role: &str, block: Value| json!({ "message": { "id": "m", "role": role, "content": [block], "source": { "kind": "tool" } } });
    let result = message(
        "user",
        json!({ "type": "tool-result", "toolCallId": "a", "isError": false, "content": [] }),
    );
    let call = message(
        "assistant",
        json!({ "type": "tool-call", "id": "a", "name": "t", "arguments": "" }),
    );
    let (step, replace) =
        (json!({ "turn": 1, "step": 2 }), json!({ "op": "replace", "start": 15, "end": 15 }));
    let reason = json!({ "kind": "error", "error": { "code": "THEIR_OWN", "message": "No." } });
    let more = vec![
        json!({ "type": "step/start", "data": step }),
        json!({ "type": "assistant/message", "data": call, "surfaceOp": "append" }),
        json!({ "type": "tool/result", "data": result, "surfaceOp": "append" }),
        json!({ "type": "tool/result", "data": result, "surfaceOp": replace, "sourceEventSeqs": [15] }),
        json!({ "type": "step/end", "data": step }),
        json!({ "type": "turn/end", "data": { "turn": 1, "reason": reason } }),
    ];
    [rows(), more].concat()
}

#[test]
fn a_log_that_deepseek_harness_would_refuse_is_refused() {
    assert_eq!(import(file(&rows_with_a_call())).unwrap().history().len(), 4);
    for (line, pointer, value, why) in [
        (4, "/sourceEventSeqs", json!([]), "may be empty"),
        (5, "/data/texts/1", json!(1), "must list strings"),
        (9, "/surfaceOp/op", json!("insert"), "neither `append`"),
        (9, "/data/role", json!("assistant"), "role doesn't fit"),
        (12, "/type", json!("session"), "second session"),
        (15, "/data/message/content/0/isError", json!(1), "`isError`"),
        (16, "/data/message/content/0/isError", json!(true), "only the content"),
    ] {
        let mut rows = rows_with_a_call();
        *rows[line - 1].pointer_mut(pointer).unwrap() = value;
        let error = import(file(&rows)).unwrap_err();
        assert!(error.contains(&format!("line {line}:")) && error.contains(why), "{error}");
    }
    assert!(import(b"\xff\xfe{\0").unwrap_err().contains("save it as UTF-8"));
}

/// Puts `new` in the place of the value that `path` leads to.
fn change(value: &mut Value, path: &[Index], new: Value) {
    let mut children: Vec<_> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    match path {
        [at, rest @ ..] if !children.is_empty() => {
            change(at.get_mut::<&mut Value>(&mut children), rest, new)
        }
        _ => *value = new,
    }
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
    fn no_value_in_the_wrong_place_makes_a_reader_panic(
        path in prop::collection::vec(any::<Index>(), 1..7),
        new in prop::sample::select(vec![
            json!(null), json!(true), json!(-1), json!(7), json!(u64::MAX), json!(0.5), json!(""),
            json!("user"), json!("assistant"), json!("tool/result"), json!([]), json!([{}]), json!({}),
        ]),
    ) {
        let mut rows = Value::from(rows_with_a_call());
        change(&mut rows, &path, new.clone());
        let _ = import(file(rows.as_array().unwrap()));
        let openai = json!([
            { "role": "user", "content": [{ "type": "image_url", "image_url": { "url": "data:a;base64,b" } }] },
            { "role": "assistant", "tool_calls": [{ "id": "a", "function": { "name": "t", "arguments": "{}" } }] },
            { "role": "tool", "tool_call_id": "a", "content": "A" },
        ]);
        let anthropic = json!({ "system": "S", "messages": [
            { "role": "assistant", "content": [{ "type": "tool_use", "id": "a", "name": "t", "input": {} }] },
            { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "a", "content": "A" }] },
        ] });
        for mut chat in [openai, anthropic] {
            change(&mut chat, &path, new.clone());
            let _ = (Chat::from_openai(&chat.to_string()), Chat::from_anthropic(&chat.to_string()));
        }
    }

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
