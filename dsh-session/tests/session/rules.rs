//! What the log refuses.

use dsh_session::event::*;
use dsh_session::*;
use serde_json::value::RawValue;

use crate::support::*;

#[track_caller]
fn refuses(session: &Session, event: LogEvent, why: &str) {
    let state = |log: &Log| {
        let open: Vec<_> = log.open_calls().collect();
        let place = (log.position(), log.in_turn(), log.in_step(), log.request_header());
        (records(log), format!("{:?}", (place, log.history(), open, log.inbox())))
    };
    let before = session.read(state);
    let expected = format!("the log can't take `{}`: {why}", event.kind());
    assert_eq!(session.append(event).unwrap_err().to_string(), expected);
    assert_eq!(session.read(state), before);
}

async fn with_open_calls() -> Open {
    session(in_step().into_iter().chain([user("hi"), reply(calling(&["a", "b"]))])).await
}

#[test]
fn records_are_numbered_without_gaps() {
    let mut log = Log::new(SessionHeader::new(id("s")));
    let refused = log.push(Record { seq: 1, time: 0, event: note(0) }).unwrap_err();
    let expected = "the log can't take `test/note`: its number is 1, but the next is 0";
    assert_eq!((refused.to_string().as_str(), log.len()), (expected, 0));
}

#[tokio::test]
async fn turns_count_from_one_and_never_overlap() {
    let log = session([]).await;
    refuses(&log, turn_start(0), "it has the wrong number");
    refuses(&log, turn_start(2), "it has the wrong number");
    refuses(&log, turn_end(0), "no turn is open");
    append(&log, [turn_start(1)]);
    refuses(&log, turn_start(2), "a turn is open");
    refuses(&log, turn_end(2), "it has the wrong number");
    append(&log, [turn_end(1), note("between turns")]);
    refuses(&log, turn_start(1), "it has the wrong number");
}

#[tokio::test]
async fn steps_count_from_one_inside_their_turn() {
    let log = session([]).await;
    refuses(&log, step_start(0, 1), "no turn is open");
    append(&log, [turn_start(1)]);
    refuses(&log, step_start(1, 2), "it has the wrong number");
    refuses(&log, step_start(2, 1), "it has the wrong number");
    refuses(&log, step_end(1, 0), "no step is open");
    append(&log, [step_start(1, 1)]);
    refuses(&log, step_start(1, 2), "a step is open");
    refuses(&log, turn_end(1), "a step is open");
    refuses(&log, step_end(1, 2), "it has the wrong number");
    append(&log, [step_end(1, 1), turn_end(1), turn_start(2)]);
    refuses(&log, step_start(2, 2), "it has the wrong number");
}

#[tokio::test]
async fn nothing_comes_between_a_call_and_its_result() {
    let (log, open) = (with_open_calls().await, "the call `a` has no result yet");
    refuses(&log, step_end(1, 1), open);
    refuses(&log, reply(assistant(vec!["more".into()])), open);
    refuses(&log, user("hi"), &format!("{open}; inject it through the agent's inbox instead"));
    let request = log.read(Log::next_request).unwrap_err();
    assert_eq!(request.to_string(), format!("the log can't take a request: {open}"));
}

#[tokio::test]
async fn results_answer_open_calls_in_order_and_once() {
    let (log, unknown) = (with_open_calls().await, "its call is not waiting for a result");
    refuses(&log, result("b"), "it doesn't answer the first open call");
    append(&log, [result("a")]);
    refuses(&log, result("a"), "it doesn't answer the first open call");
    refuses(&log, LogEvent::ToolCall(call("a").into()), unknown);
    refuses(&log, LogEvent::ToolOutcome(outcome("a").into()), unknown);
    refuses(&log, parsed("tool/progress", r#"{"call":"a","text":""}"#), unknown);
    let mut plain = ToolReturned::from(outcome("b"));
    plain.message = input("", "not a result");
    let why = "a tool result is due, as the only block of a user message";
    refuses(&log, LogEvent::ToolResult(plain), why);
}

#[tokio::test]
async fn a_dispatch_is_of_the_call_that_the_model_made() {
    let (log, why) = (with_open_calls().await, "it differs from the model's call");
    refuses(&log, LogEvent::ToolCall(ToolCall { name: "other".into(), ..call("a") }.into()), why);
    refuses(&log, LogEvent::ToolCall(ToolCall { arguments: "[]".into(), ..call("a") }.into()), why);
}

#[tokio::test]
async fn an_ask_is_of_a_dispatched_call_and_takes_one_answer_of_its_kind() {
    let ask = |id: &str, call, kind| LogEvent::Ask(Ask::new(id.into(), call, kind, "Sure?").into());
    let approval = |id, call| ask(id, call, AskKind::Approval);
    let answer =
        |ask: &str, answer| LogEvent::Answered(Answered { ask: ask.into(), answer }.into());
    let log = with_open_calls().await;
    refuses(&log, approval("x", call("a")), "its call has no `tool/call`");
    append(&log, ["a", "b"].map(|id| LogEvent::ToolCall(call(id).into())));
    refuses(&log, LogEvent::ToolCall(call("a").into()), "the call has one already");
    let other = ToolCall { arguments: "[]".into(), ..call("a") };
    refuses(&log, approval("x", other), "its call differs from the model's");
    append(&log, [approval("x", call("a"))]);
    refuses(&log, approval("y", call("a")), "the call has asked that already");
    refuses(&log, approval("x", call("b")), "its id is taken");
    refuses(&log, answer("x", Answer::reply("ada", 1)), "`x` is an approval; approve or reject it");

    append(&log, [answer("x", Answer::reject("ada", "no")), approval("y", call("b"))]);
    let stop = || LogEvent::TurnStop(TurnEnd { turn: 1, reason: EndReason::Interrupted });
    append(&log, [stop()]);
    for id in ["x", "y"] {
        let why = format!("`{id}` is not waiting; it was answered already, or its turn ended");
        refuses(&log, answer(id, Answer::approve("ada")), &why);
    }
    refuses(&log, stop(), "the turn is stopped");
    refuses(&log, LogEvent::TurnPark(TurnPark { why: Park::Pause }), "the turn is stopped");
}

#[tokio::test]
async fn an_attachment_has_its_content_and_a_bounded_size() {
    let (log, mut attachment) = (session([]).await, Attachment::text("a", "text"));
    attachment.bytes = Attachment::MAX_BYTES + 1;
    refuses(&log, LogEvent::Attachment(attachment.clone().into()), "it is larger than 64 MiB");
    attachment.content = None;
    refuses(&log, LogEvent::Attachment(attachment.into()), "it has no content");
}

#[tokio::test]
async fn input_and_results_hold_only_what_a_model_can_be_sent() {
    let thought = || Block::Reasoning { text: "hm".into() };
    let (log, why) = (session([]).await, "only text and images can be sent to a model");
    refuses(&log, user(" \n"), "the message is empty");
    refuses(&log, assistant(vec!["hi".into()]).into(), "it is not a user message");
    refuses(&log, Message::user(thought()).into(), why);
    let (log, odd) = (with_open_calls().await, vec![thought()]);
    let odd = ToolOutcome { content: odd, ..outcome("a") };
    refuses(&log, LogEvent::ToolOutcome(odd.clone().into()), why);
    refuses(&log, LogEvent::ToolResult(odd.into()), why);
}

#[tokio::test]
async fn a_reply_is_a_well_formed_assistant_message_in_a_step() {
    let chunk = |lengths: &str| {
        let data = r#"{"request":{"step":0},"kind":"text","text":"é","lengths":"#;
        parsed("assistant/chunk", &format!("{data}{lengths}}}"))
    };
    let log = session([]).await;
    refuses(&log, reply(calling(&[])), "no step is open");
    refuses(&log, chunk("[2]"), "no step is open");
    append(&log, in_step());
    refuses(&log, reply(Message::user("hi")), "it is not an assistant message");
    refuses(&log, reply(calling(&["a", "a"])), "two calls have the same id");
    let answer = ToolReturned::from(outcome("a")).message.content.clone();
    refuses(&log, reply(assistant(answer)), "a reply can't hold a tool result");
    for lengths in ["[]", "[1,1]", "[3]"] {
        refuses(&log, chunk(lengths), "its lengths don't divide its text");
    }
}

#[tokio::test]
async fn a_refused_reply_leaves_the_streamed_deltas_unlogged() {
    let log = session(in_step()).await;
    log.transact(|log| log.stream(RequestId::Step(0), DeltaKind::Text, "so far")).unwrap();
    refuses(&log, reply(calling(&["a", "a"])), "two calls have the same id");
}

#[tokio::test]
async fn inbox_events_name_messages_that_wait() {
    let replace = |id| LogEvent::InboxReplaced(InboxReplaced { message: input(id, "new") });
    let log = session([added("a"), added("b")]).await;
    refuses(&log, added("a"), "its id is in the inbox");
    let blank = InboxAdded { message: input("c", ""), ..queued("c") };
    refuses(&log, LogEvent::InboxAdded(blank), "the message is empty");
    refuses(&log, claim(&["a"]), "no turn is open");
    append(&log, [turn_start(1), claim(&["a"])]);
    refuses(&log, claim(&["b", "a"]), "no message `a` is waiting in the inbox");
    refuses(&log, claim(&["b", "b"]), "it claims a message twice");
    refuses(&log, replace("a"), "no message `a` is waiting in the inbox");
    let removed = InboxRemoved { ids: vec!["b".into(), "z".into()], why: Removal::Handled };
    refuses(&log, LogEvent::InboxRemoved(removed), "a message is not in the inbox");
}

#[tokio::test]
async fn a_side_request_never_parts_a_call_from_its_result() {
    let side = |range, extra| LogEvent::SideRequest(side(range, extra));
    let log = with_open_calls().await;
    refuses(&log, side(0..2, vec![]), "its range is past the answered history");
    append(&log, [result("a"), result("b")]);
    refuses(&log, side(0..5, vec![]), "its range is past the answered history");
    refuses(&log, side(0..3, vec![]), "it parts a call from its result");
    refuses(&log, side(2..4, vec![]), "it parts a call from its result");
    refuses(&log, side(0..0, vec![]), "it has no message");
    refuses(&log, side(0..1, vec![calling(&["c"])]), "a call has no result");
}

#[tokio::test]
async fn a_temperature_that_json_cannot_hold_is_refused() {
    let mut header = header();
    header.settings.temperature = Some(f64::NAN);
    refuses(&*session([]).await, header_event(header), "the temperature is not a finite number");
}

#[tokio::test]
async fn a_custom_event_cannot_pose_as_a_built_in_one_or_span_lines() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Impostor;
    impl CustomEvent for Impostor {
        const TYPE: &'static str = "turn/start";
    }
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Raw(Box<RawValue>);
    impl CustomEvent for Raw {
        const TYPE: &'static str = "test/raw";
    }
    let log = session([]).await;
    refuses(&log, LogEvent::custom(&Impostor).unwrap(), "that type is built in; rename it");
    let raw = Raw(RawValue::from_string("[\n]".into()).unwrap());
    refuses(&log, LogEvent::custom(&raw).unwrap(), "its raw JSON has a line break");
}

#[tokio::test]
async fn a_closed_session_takes_nothing() {
    let log = session([]).await;
    log.close().await.unwrap();
    refuses(&log, note(1), "the session is closed");
}

#[tokio::test]
async fn ending_a_turn_answers_each_open_call_and_a_second_ending_adds_nothing() {
    let log = with_open_calls().await;
    let from = log.append(LogEvent::ToolCall(call("a").into())).unwrap().seq + 1;
    for _ in 0..2 {
        log.transact(|log| log.end_turn(EndReason::Interrupted)).unwrap();
    }
    let log = log.log();
    let closing = log.records_from(from).map(|record| match &record.event {
        LogEvent::ToolResult(result) => format!("{:?}", result.error.as_ref().unwrap()),
        LogEvent::TurnEnd(end) => format!("{:?}", end.reason),
        other => other.kind().to_owned(),
    });
    let expected = ["ToolOutcomeUnknown", "ToolNotStarted", "step/end", "Interrupted"];
    assert_eq!(closing.collect::<Vec<_>>(), expected);
}

#[tokio::test]
async fn inner_calls_lie_in_a_running_call_and_go_with_it() {
    let inner = |parent: &str, id| {
        LogEvent::InnerCall(InnerCall { parent: parent.into(), dispatch: call(id).into() }.into())
    };
    let ended =
        |id| LogEvent::InnerResult(InnerResult { outcome: outcome(id), json: false }.into());
    let log = with_open_calls().await;
    refuses(&log, inner("a", "a.0"), "its parent is not running");
    append(
        &log,
        [
            LogEvent::ToolCall(call("a").into()),
            inner("a", "a.0"),
            inner("a.0", "a.0.0"),
            inner("a", "a.1"),
        ],
    );
    refuses(&log, inner("a", "ab"), "its id doesn't begin with its parent's");
    refuses(&log, inner("a", "a.0"), "its id is taken");
    refuses(&log, ended("a"), "its call is the model's");
    refuses(&log, LogEvent::ToolOutcome(outcome("a.0").into()), "its call is an inner one");
    let ask =
        |id: &str| LogEvent::Ask(Ask::new(id.into(), call(id), AskKind::Approval, "Sure?").into());
    append(&log, [ask("a.0.0"), ask("a.1"), ended("a.0")]);
    assert_eq!(log.read(|log| Vec::from_iter(log.asks().map(|it| it.id.to_string()))), ["a.1"]);
    append(&log, [result("a")]);
    assert_eq!(log.read(|log| log.asks().count()), 0);
    refuses(&log, ended("a.1"), "its call is not waiting for a result");
}
