//! Followers.

use dsh_session::event::DeltaKind::{self, Reasoning, Text};
use dsh_session::{Follower, RequestId, Session, Update};
use futures_util::{FutureExt, StreamExt};

use crate::support::*;

fn stream(session: &Session, kind: DeltaKind, text: &str) {
    session.transact(|log| log.stream(RequestId::Step(2), kind, text)).unwrap();
}

fn describe(update: Update) -> String {
    match update {
        Update::Record(record) => record.event.kind().to_owned(),
        Update::Delta(kind, text) => format!("{kind:?} {text}"),
    }
}

fn ready(follower: &mut Follower) -> Vec<String> {
    std::iter::from_fn(|| follower.next().now_or_never()?).map(describe).collect()
}

#[tokio::test]
async fn a_stalled_follower_gets_the_same_deltas_as_a_quick_one() {
    let session = session(in_step()).await;
    let (mut quick, mut stalled, mut live) = (session.follow(2), session.follow(2), Vec::new());
    let (long, chunk) = ("x".repeat(20_000), "assistant/chunk");
    for (kind, text) in [(Reasoning, "h"), (Reasoning, "m"), (Text, &long), (Text, "é")] {
        stream(&session, kind, text);
        live.extend(ready(&mut quick));
        assert_eq!(live.last().unwrap(), &format!("{kind:?} {text}"));
    }
    append(&session, [step_end(1, 1)]);
    live.extend(ready(&mut quick));
    let long = format!("Text {long}");
    let expected = ["Reasoning h", "Reasoning m", chunk, &long, chunk, "Text é", chunk, "step/end"];
    assert_eq!(live, expected);
    assert_eq!(ready(&mut stalled), expected);
}

#[tokio::test]
async fn a_record_amid_the_deltas_neither_repeats_nor_drops_one() {
    let session = session(in_step()).await;
    let mut follower = session.follow(2);
    stream(&session, Text, "a");
    assert_eq!(ready(&mut follower), ["Text a"]);
    append(&session, [note(0)]);
    stream(&session, Text, "b");
    append(&session, [step_end(1, 1)]);
    assert_eq!(ready(&mut follower), ["test/note", "Text b", "assistant/chunk", "step/end"]);
}

#[tokio::test]
async fn a_follower_can_skip_deltas() {
    let session = session(in_step()).await;
    let mut follower = session.follow(1);
    follower.skip_deltas();
    stream(&session, Text, "a");
    append(&session, [step_end(1, 1)]);
    assert_eq!(ready(&mut follower), ["step/start", "assistant/chunk", "step/end"]);
}

#[tokio::test]
async fn a_waiting_follower_is_woken_by_a_record_a_delta_and_the_close() {
    let session = session(in_step()).await;
    let mut follower = session.follow(2);
    assert_eq!(ready(&mut follower), [""; 0]);
    append(&session, [note(0)]);
    assert_eq!(ready(&mut follower), ["test/note"]);
    stream(&session, Text, "a");
    assert_eq!(ready(&mut follower), ["Text a"]);
    session.close().await.unwrap();
    assert_eq!(follower.next().now_or_never(), Some(None));
}
