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
        LogEvent::RequestError(RequestFailed {
            request: RequestId::Step(9),
            failure,
            usage: Default::default(),
        }),
        parsed("assistant/chunk", chunk),
        reply(answer),
        LogEvent::ToolCall(call("c")),
        LogEvent::ToolProgress(ToolProgress { call: "c".into(), text: "half".into() }),
        LogEvent::ToolOutcome(failed),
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
    events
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
    writer.append(written.iter().cloned().map(Arc::new).collect()).await.unwrap();

    let text = std::fs::read_to_string(store.path(&id("s"))).unwrap();
    assert!(text.lines().eq(GOLDEN.lines()), "the format changed to:\n{text}");
    let read = store.read(id("s")).await.unwrap();
    assert_eq!((&**read.header(), records(&read)), (&header, written));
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
