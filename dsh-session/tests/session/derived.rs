//! What follows from the records: history, requests, the inbox and projections.

use std::sync::Arc;

use dsh_session::event::{HeaderReason, Queue};
use dsh_session::*;

use crate::support::*;

/// The folded text, and the messages that this fold had to look at.
fn fold(history: &History, key: &str) -> [String; 2] {
    let mut pushed = String::new();
    let all = history.fold(key, |all: &mut String, message| {
        all.push_str(&message.text());
        pushed.push_str(&message.text());
    });
    [all, pushed]
}

#[tokio::test]
async fn a_history_is_a_snapshot_that_shares_its_messages() {
    let session = session([user("a")]).await;
    let before = session.history();
    append(&session, in_step().into_iter().chain([note(0), reply(calling(&[])), user("b")]));
    let after = session.history();
    assert_eq!(texts(&before), ["a"]);
    assert_eq!(texts(&after), ["a", "b"]);
    assert!(Arc::ptr_eq(before.get(0).unwrap(), after.get(0).unwrap()));
    assert_eq!(before.get(1), None);
}

#[tokio::test]
async fn a_fold_sees_each_message_once_for_each_key() {
    let session = session([user("a"), user("b")]).await;
    assert_eq!(fold(&session.history(), "x"), ["ab", "ab"]);
    append(&session, [user("c")]);
    assert_eq!(fold(&session.history(), "x"), ["abc", "c"]);
    assert_eq!(fold(&session.history(), "y"), ["abc", "abc"]);
    assert_eq!(fold(&session.history(), "x"), ["abc", ""]);
}

#[tokio::test]
async fn folding_an_old_snapshot_a_part_or_a_branch_leaves_the_kept_fold_alone() {
    let session = session([user("a")]).await;
    let (old, mut branch) = (session.history(), session.log());
    branch.push(Record { seq: 1, time: 0, event: user("z") }).unwrap();
    append(&session, [user("b"), user("c")]);
    let part = session.transact(|log| log.side_request(side(1..3, vec![]))).unwrap();

    assert_eq!(fold(&session.history(), ""), ["abc", "abc"]);
    assert_eq!(fold(&old, ""), ["a", "a"]);
    assert_eq!(fold(part.history(), ""), ["bc", "bc"]);
    assert_eq!(fold(branch.history(), ""), ["az", "az"]);
    assert_eq!(fold(&session.history(), ""), ["abc", ""]);
}

#[tokio::test]
async fn a_projection_sees_each_record_once_and_is_restored_on_resume() {
    #[derive(Default)]
    struct Seen(Vec<u64>);
    impl Projection for Seen {
        fn apply(&mut self, record: &Record) {
            self.0.push(record.seq);
        }
    }
    let seen = |session: &Session| session.project(|seen: &Seen| seen.0.clone());
    let session = session([note(0)]).await;
    assert_eq!(seen(&session), [0]);
    append(&session, [note(1)]);
    assert_eq!(seen(&session), [0, 1]);
    session.close().await.unwrap();
    assert_eq!(seen(&session.world.open("s").await.unwrap()), [0, 1]);
}

#[tokio::test]
async fn a_header_is_logged_at_first_on_a_change_and_on_resume() {
    let set = |session: &Session, system: &str| {
        let mut header = header();
        header.system = system.into();
        session.transact(|log| log.set_header(header)).unwrap();
    };
    let session = session([]).await;
    ["a", "a", "b"].into_iter().for_each(|system| set(&session, system));
    session.close().await.unwrap();
    let resumed = session.world.open("s").await.unwrap();
    ["b", "b"].into_iter().for_each(|system| set(&resumed, system));
    let reasons = records(&resumed.log()).into_iter().map(|record| match record.event {
        LogEvent::RequestHeader(change) => change.reason,
        other => panic!("{other:?}"),
    });
    let expected = [HeaderReason::Initial, HeaderReason::Change, HeaderReason::Resume];
    assert_eq!(reasons.collect::<Vec<_>>(), expected);
}

#[tokio::test]
async fn a_log_vouches_only_for_its_current_request_and_rebuilds_any_past_one() {
    let events = || [user("a"), header_event(header())];
    let (own, twin) = (session(events()).await, session(events()).await);
    for change in [user("b"), header_event(header())] {
        let request = own.read(Log::next_request).unwrap();
        assert!(own.read(|log| log.vouches_for(&request)));
        assert!(!twin.read(|log| log.vouches_for(&request)));
        append(&own, [change]);
        assert!(!own.read(|log| log.vouches_for(&request)));
        let rebuilt = own.log().request(request.id()).unwrap();
        assert_eq!(serde_json::json!(rebuilt), serde_json::json!(request));
    }
}

#[tokio::test]
async fn claimed_input_that_never_entered_returns_to_the_front_without_waking() {
    let session = session([added("a"), added("b"), added("c"), turn_start(1)]).await;
    append(&session, [claim(&["a", "b"]), LogEvent::UserMessage(input("a", "in")), turn_end(1)]);
    let log = session.log();
    let waiting = log.inbox().waiting(Queue::NextTurn);
    let waiting: Vec<_> =
        waiting.map(|queued| (queued.message.id.as_str(), queued.wakes)).collect();
    assert_eq!(waiting, [("b", false), ("c", true)]);
}
