//! The JSON form of a log, which stored sessions depend on.

use std::sync::Arc;

use dsh_session::event::*;
use dsh_session::store::{JsonlStore, SessionStore};
use dsh_session::*;
use serde_json::json;

use crate::support::*;

pub const GOLDEN: &str = include_str!("every-event.jsonl");

fn every_event() -> Vec<LogEvent> {
    let mut header = header();
    header.system = "Be brief.".into();
    (header.settings.temperature, header.settings.max_tokens) = (Some(0.1), Some(64));
    (header.settings.reasoning_effort, header.settings.stop) =
        (Some("low".into()), vec!["#".into()]);
    let (name, description) = ("look".into(), "Looks.".into());
    header.tools = vec![ToolSchema { name, description, parameters: json!({}) }.into()];
    let values = Arc::new([("customer".to_owned(), json!(7))].into());
    let mut failure = Failure::new(ErrorCode::RateLimit, "slow down");
    (failure.status, failure.retry_after_ms) = (Some(429), Some(1500));
    let prompt = Message::clone(&input("a", "Grüße 🌍\n"))
        .and(Image::from_bytes("image/png", b"\x89PNG"))
        .and(Image::Url { url: "https://example.com/a.png".into() });
    let answer = assistant(vec![
        Block::Reasoning { text: "hm".into() },
        Block::Opaque(Opaque { format: "signature".into(), data: json!([1.5e-9]) }),
        Block::ToolCall(call("c")),
    ]);
    let failed = ToolOutcome::failed("c".into(), ErrorCode::Other("NEW".into()), "no");
    let failed = ToolOutcome { meta: json!({ "rows": 0 }), ..failed };
    let mut returned = ToolReturned::from(failed.clone());
    returned.concludes = true;
    let title = assistant(vec!["Title".into()]);
    let title = Reply::new(RequestId::Side(16), title, Finish::MaxTokens, Usage::default());
    let model = header.settings.model.clone();
    let chunk = r#"{"request":{"step":9},"kind":{"arguments":0},"text":"{}","lengths":[1,1]}"#;
    let why = Removal::Cancelled(CancelCause::User);
    let mut events = vec![
        LogEvent::InboxAdded(InboxAdded { values, ..queued("a") }),
        LogEvent::InboxReplaced(InboxReplaced { message: input("a", "edited") }),
        LogEvent::InboxAdded(InboxAdded { queue: Queue::NextStep, ..queued("b") }),
        LogEvent::InboxRemoved(InboxRemoved { ids: vec!["b".into()], why }),
        turn_start(1),
        claim(&["a"]),
        step_start(1, 1),
        prompt.into(),
        header_event(header),
        LogEvent::RequestContext(RequestContext { model, context_window: Some(4096) }),
        LogEvent::RequestError(Box::new(RequestFailed {
            request: RequestId::Step(9),
            failure,
            usage: Default::default(),
        })),
        parsed("assistant/chunk", chunk),
        reply(answer),
        LogEvent::ToolCall(call("c").into()),
        LogEvent::ToolProgress(ToolProgress { call: "c".into(), text: "half".into() }),
        LogEvent::ToolOutcome(failed.into()),
        LogEvent::SideRequest(side(0..1, vec![Message::context("titles", "Name it.")])),
        LogEvent::SideReply(title.into()),
        LogEvent::ToolResult(returned),
        step_end(1, 1),
        turn_end(1),
        note(json!({ "done": true })),
    ];
    let reasons = [
        EndReason::Blocked { reason: "no".into() },
        EndReason::MaxTokens,
        EndReason::Limit { limit: "steps".into() },
        EndReason::Cancelled { cause: CancelCause::Parent },
        EndReason::Interrupted,
        EndReason::Error { failure: Failure::new(ErrorCode::Store, "full") },
    ];
    for (turn, reason) in (2..).zip(reasons) {
        events.extend([turn_start(turn), LogEvent::TurnEnd(TurnEnd { turn, reason })]);
    }
    let replacements = vec![Replacement {
        range: 0..1,
        messages: vec![Message::context("compaction", "So far.").into()],
    }];
    events.push(LogEvent::HistoryEdit(HistoryEdit { by: "summarise".into(), replacements }));
    events.extend(recovery());
    events
}

/// A turn that parks twice, goes on under another loop, and is stopped.
fn recovery() -> Vec<LogEvent> {
    let start =
        TurnStart { turn: 8, loop_name: "plan".into(), loop_version: 2, prompt: Some("p".into()) };
    let place = Place { step: 1, nth: 2 };
    let memo = Memo {
        kind: MemoKind::Value,
        call: None,
        key: "k".into(),
        place,
        value: json!([1]),
        failure: None,
    };
    let failure = Some(Failure::new(ErrorCode::Interrupted, "cut"));
    let of_tool = Memo { call: Some("d".into()), value: json!(null), failure, ..memo.clone() };
    let ask = |id: &str, kind| Ask::new(id.into(), call("d"), kind, "Sure?");
    let question = |nth| AskKind::Question { key: "colour".into(), nth };
    let mut with_details = ask("q0", question(0));
    with_details.details = json!(["red"]);
    let answered =
        |ask: &str, answer| LogEvent::Answered(Answered { ask: ask.into(), answer }.into());
    vec![
        added("p"),
        LogEvent::TurnStart(start),
        LogEvent::StepStart(StepStart { turn: 8, step: 1, inputs: 1 }),
        user("Pay."),
        LogEvent::Memo(memo.into()),
        LogEvent::SideRequest(SideRequest { place: Some(place), ..side(0..1, vec![]) }),
        reply(calling(&["d"])),
        LogEvent::ToolCall(ToolDispatch { call: call("d"), repeatable: true }),
        LogEvent::Ask(ask("a", AskKind::Approval).into()),
        LogEvent::TurnPark(TurnPark { why: Park::Ask }),
        answered("a", Answer::approve("ada")),
        LogEvent::ToolStart(ToolStart { call: "d".into() }),
        LogEvent::Memo(of_tool.into()),
        LogEvent::Ask(with_details.into()),
        answered("q0", Answer::reply("ada", "red")),
        LogEvent::Ask(ask("q1", question(1)).into()),
        answered("q1", Answer::reject("bob", "enough")),
        LogEvent::Attachment(Attachment::text("d", "long").into()),
        LogEvent::Attachment(Attachment::binary("logo", "image/png", b"\x89PNG").into()),
        LogEvent::InnerCall(
            InnerCall {
                parent: "d".into(),
                dispatch: ToolDispatch { call: call("d.0"), repeatable: true },
            }
            .into(),
        ),
        LogEvent::InnerResult(InnerResult { outcome: outcome("d.0"), json: true }.into()),
        LogEvent::ToolOutcome(ToolOutcome { reviewed: true, ..outcome("d") }.into()),
        result("d"),
        step_end(8, 1),
        LogEvent::TurnPark(TurnPark { why: Park::Pause }),
        LogEvent::TurnResume(TurnResume {}),
        LogEvent::TurnRestart(TurnRestart { loop_name: "plan".into(), loop_version: 3 }),
        LogEvent::TurnStop(TurnEnd { turn: 8, reason: EndReason::Interrupted }),
    ]
}

#[tokio::test]
async fn every_event_is_written_as_in_the_golden_file_and_read_back_equal() {
    let session = session(every_event()).await;
    let mut written = records(&session.log());
    written.iter_mut().for_each(|record| record.time = 1000 + record.seq);
    let mut header = SessionHeader::new(id("s"));
    (header.created_at, header.owner, header.ad_hoc) = (1000, Some("ada".into()), true);
    (header.cwd, header.preset) = (Some("project".into()), Some("support".into()));
    header.params = json!({ "tier": 2 });

    let folder = tempfile::tempdir().unwrap();
    let store = JsonlStore::new(folder.path(), session.world.root.runtime().clone());
    let mut writer = store.create(header.clone().into()).await.unwrap();
    writer
        .append(written.iter().cloned().map(Arc::new).collect(), session.log().state())
        .await
        .unwrap();

    let text = std::fs::read_to_string(store.path(&id("s"))).unwrap();
    assert!(text.lines().eq(GOLDEN.lines()), "the format changed to:\n{text}");
    let read = Log::read_jsonl(store.path(&id("s"))).unwrap();
    assert_eq!((&**read.header(), records(&read)), (&header, written));
}

#[tokio::test]
async fn a_fork_is_written_as_in_its_golden_file_and_linked_to_its_source() {
    let folder = tempfile::tempdir().unwrap();
    let store = JsonlStore::new(folder.path(), Arc::new(cordis::TokioRuntime::current().unwrap()));
    std::fs::write(store.path(&id("s")), GOLDEN).unwrap();
    let mut header = SessionHeader::new(id("f"));
    (header.created_at, header.owner) = (2000, Some("ada".into()));
    (header.parent, header.depth) = (Some(id("s")), 1);
    header.forked_from = Some(ForkPoint { session: id("s"), len: 6 });
    let source = store.read(id("s")).await.unwrap();
    let state = SessionState::Unfinished;
    let mut writer = store.fork(source.header().clone(), header.into(), state).await.unwrap();
    let own = Arc::new(Record { seq: 6, time: 2001, event: turn_end(1) });
    writer.append(vec![own.clone()], SessionState::Idle).await.unwrap();

    let text = |path| std::fs::read_to_string(folder.path().join(path)).unwrap();
    assert_eq!(text("f.jsonl"), include_str!("fork.jsonl"));
    assert_eq!(text("forks/f/6.jsonl"), GOLDEN);
    let fork = store.read(id("f")).await.unwrap();
    assert!(fork.records().eq(source.records().take(6).chain([&own])));
}

#[test]
fn the_order_of_a_records_keys_is_free_and_none_may_come_twice() {
    let read = |line: &str| serde_json::from_str::<Record>(line).map_err(|it| it.to_string());
    let sorted = r#"{"data":{"step":1,"turn":1},"seq":0,"time":5,"type":"step/end"}"#;
    assert_eq!(read(sorted), Ok(Record { seq: 0, time: 5, event: step_end(1, 1) }));
    for extra in [r#""seq":1"#, r#""type":"a""#, r#""data":{"step":2,"turn":1}"#] {
        let twice = format!("{},{extra}}}", &sorted[..sorted.len() - 1]);
        assert!(read(&twice).unwrap_err().contains("given twice"), "{twice}");
    }
}

#[test]
fn an_unknown_event_is_kept_byte_for_byte() {
    let line = r#"{"seq":0,"time":5,"type":"future/thing","data":{"z": 1e999, "a":[1.50,null]}}"#;
    let record: Record = serde_json::from_str(line).unwrap();
    assert_eq!(serde_json::to_string(&record).unwrap(), line);
}

#[test]
fn a_custom_event_decodes_only_as_its_own_type() {
    assert_eq!(note(3).decode::<Note>().unwrap().unwrap(), Note(json!(3)));
    assert!(parsed("other/note", "3").decode::<Note>().is_none());
    assert!(parsed("test/note", "1e999").decode::<Note>().unwrap().is_err());
}

#[test]
fn a_session_id_cannot_name_a_path() {
    for text in ["", "..", "../a", "a/b", "a\\b", ".a", "a b", "é", "a^b", &"a".repeat(121)] {
        assert!(text.parse::<SessionId>().is_err(), "{text}");
        assert!(serde_json::from_value::<SessionId>(json!(text)).is_err(), "{text}");
    }
}
