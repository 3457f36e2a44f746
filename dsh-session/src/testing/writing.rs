//! Creating, appending and reading.

use std::sync::Arc;
use std::time::Duration;

use cordis::Result;
use futures_util::future::join;
use futures_util::{FutureExt, StreamExt, TryStreamExt};

use super::{World, fails, header, records, same, say};
use crate::event::{Attachment, Park, TurnPark, TurnResume, TurnStart};
use crate::{LogEvent, Message, Record, SessionState};

pub(super) fn turn_start() -> LogEvent {
    LogEvent::TurnStart(TurnStart { turn: 1, loop_name: "a".into(), loop_version: 1, prompt: None })
}

pub(super) async fn a_missing_session_is_not_found(a: &World, _: &World) -> Result<()> {
    let id = "missing".parse()?;
    fails(a.open("missing").await, "NotFound")?;
    fails(a.read("missing").await, "NotFound")?;
    fails(a.delete("missing").await, "NotFound")?;
    fails(a.sessions.info(a.ctx(), &id).await, "NotFound")?;
    fails(a.sessions.read_from(a.ctx(), &id, 0, 1).await, "NotFound")?;
    fails(a.sessions.attachment(a.ctx(), &id, 0).await, "NotFound")
}

pub(super) async fn of_two_creations_with_one_id_one_succeeds(a: &World, b: &World) -> Result<()> {
    let (won, lost) = match join(a.create("twice"), b.create("twice")).await {
        (Ok(won), lost) | (lost, Ok(won)) => (won, lost),
        (Err(error), Err(_)) => return Err(error),
    };
    fails(lost, "Exists")?;
    say(&won, ["kept"]).await?;
    won.close().await?;
    fails(a.create("twice").await, "Exists")?;
    // Letter case matters.
    a.create("Twice").await?.close().await?;
    same(b.texts("twice").await?, ["kept"])?;
    b.delete("twice").await?;
    a.create("twice").await?.close().await?;
    same(b.read("twice").await?.len(), 0)
}

pub(super) async fn readers_see_what_was_flushed(a: &World, b: &World) -> Result<()> {
    let mut header = header("seen", Some("it's \"Ada\"; --"))?;
    header.params = serde_json::json!({ "z": "\u{0}", "a": 1.5e300 });
    let session = a.sessions.create(a.ctx(), header).await?;
    session.append(Message::user("NUL \u{0}, 🌍, \\u0000 and a\r\nline break"))?;
    let odd = r#"{"seq":0,"time":0,"type":"new/kind","data":{"z": 1e999,"a":1.50,"a":null}}"#;
    session.append(serde_json::from_str::<Record>(odd)?.event)?;
    same(b.read("seen").await?.len(), 0)?;
    session.flush().await?;
    same(records(&b.read("seen").await?), records(&session.log()))?;
    let info = b.sessions.info(b.ctx(), session.id()).await?;
    let last = session.read(|log| log.get(1).map(|record| record.time));
    same((&*info.header, info.len, Some(info.updated_at)), (session.header(), 2, last))?;
    session.close().await?;
    for world in [a, b] {
        let again = world.open("seen").await?;
        same((records(&again.log()), again.synced()), (records(&session.log()), 2))?;
        again.close().await?;
    }
    Ok(())
}

pub(super) async fn a_session_has_one_writer(a: &World, b: &World) -> Result<()> {
    let first = a.create("locked").await?;
    for world in [a, b] {
        fails(world.open("locked").await, "Locked")?;
        fails(world.delete("locked").await, "Locked")?;
    }
    say(&first, ["still mine"]).await?;
    first.close().await?;
    let second = match join(a.open("locked"), b.open("locked")).await {
        (Ok(won), lost) | (lost, Ok(won)) => fails(lost, "Locked").map(|()| won)?,
        (Err(error), Err(_)) => return Err(error),
    };
    drop(second);
    for world in [a, b] {
        let mut reopened = world.open("locked").await;
        for _try in 0..500 {
            if reopened.is_ok() {
                break;
            }
            world.ctx().runtime().sleep(Duration::from_millis(10)).await;
            reopened = world.open("locked").await;
        }
        reopened?.close().await?;
    }
    Ok(())
}

pub(super) async fn records_that_are_sent_again_are_skipped(a: &World, b: &World) -> Result<()> {
    let record = |seq| Arc::new(Record { seq, time: seq, event: Message::user("hi").into() });
    let all: Vec<_> = (0..4).map(record).collect();
    a.create("again").await?.close().await?;
    let mut writer = a.sessions.writer(a.ctx(), &"again".parse()?).await?;
    for range in [0..2, 0..2, 0..3, 3..3, 3..4, 2..3] {
        writer.append(all[range].to_vec(), SessionState::Idle).await?;
    }
    writer.close().await;
    same(records(&b.read("again").await?), all)
}

pub(super) async fn a_dropped_flush_loses_and_repeats_nothing(a: &World, b: &World) -> Result<()> {
    let session = a.create("dropped").await?;
    for number in 0..20 {
        session.append(Message::user(number.to_string()))?;
        let patience = Duration::from_micros(100 * number);
        a.ctx().runtime().timeout(patience, session.flush()).await.transpose()?;
        session.append(Message::user("and"))?;
        session.flush().now_or_never().transpose()?;
    }
    session.close().await?;
    // Opening also shows that no abandoned write still holds the lock.
    let reopened = b.open("dropped").await?;
    same(records(&reopened.log()), records(&session.log()))?;
    Ok(reopened.close().await?)
}

pub(super) async fn a_cursor_reads_from_any_record(a: &World, b: &World) -> Result<()> {
    let session = a.create("long").await?;
    let text =
        |number: usize| "x".repeat(if number % 1000 == 7 { 150_000 } else { 1 + number % 90 });
    say(&session, (0..5000).map(text)).await?;
    let all = records(&session.log());
    for from in (0..5000).step_by(333).chain([7, 8, 4998, 4999, 5000]) {
        let page = b.sessions.read_from(b.ctx(), session.id(), from as u64, 3).await?;
        same(&page[..], &all[from..all.len().min(from + 3)])?;
    }
    for (from, limit, len) in [(u64::MAX, usize::MAX, 0), (4990, usize::MAX, 10), (0, 0, 0)] {
        same(b.sessions.read_from(b.ctx(), session.id(), from, limit).await?.len(), len)?;
    }
    same(records(&b.read("long").await?), all)?;
    session.close().await?;
    a.delete("long").await
}

pub(super) async fn a_follower_gets_each_record_once(a: &World, b: &World) -> Result<()> {
    let session = a.create("followed").await?;
    say(&session, ["0", "1"]).await?;
    let mut follower = b.sessions.follow(b.ctx(), session.id(), 1);
    let write = async {
        for number in 2..6 {
            a.ctx().runtime().sleep(Duration::from_millis(5)).await;
            say(&session, [number.to_string()]).await?;
        }
        Ok::<_, cordis::Error>(session.close().await?)
    };
    let (written, seen) = join(write, (&mut follower).take(5).try_collect::<Vec<_>>()).await;
    written?;
    same(&seen?[..], &records(&session.log())[1..])?;
    a.delete("followed").await?;
    fails(follower.try_next().await, "NotFound")
}

pub(super) async fn a_parked_session_passes_between_processes(a: &World, b: &World) -> Result<()> {
    let first = a.create("parked").await?;
    first.append(turn_start())?;
    first.append(LogEvent::TurnPark(TurnPark { why: Park::Pause }))?;
    first.release().await?;
    let second = b.open("parked").await?;
    let hold = second.hold().await?;
    fails(first.hold().await, "Locked")?;
    say(&second, ["from the second"]).await?;
    drop(hold);
    second.release().await?;

    let _hold = first.hold().await?;
    first.append(LogEvent::TurnResume(TurnResume {}))?;
    say(&first, ["from the first"]).await?;
    second.refresh().await?;
    same(records(&second.log()), records(&first.log()))?;
    same(b.texts("parked").await?, ["from the second", "from the first"])?;
    Ok(first.close().await?)
}

pub(super) async fn attachments_stay_in_the_store(a: &World, b: &World) -> Result<()> {
    let session = a.create("attached").await?;
    let text = Attachment::text("text", &"line\u{0}\n".repeat(100_000));
    let file = Attachment::binary("file", "image/png", &[0, 255, 1]);
    for attachment in [&text, &file] {
        session.append(LogEvent::Attachment(attachment.clone().into()))?;
    }
    let whole = records(&session.log());
    same(session.attachment(1).await?, file.clone())?;
    say(&session, ["after"]).await?;
    for log in [session.log(), b.read("attached").await?] {
        same(log.records().filter(|record| record.lacks_content()).count(), 2)?;
    }
    same(session.attachment(0).await?, text)?;
    same(
        b.sessions.attachment(b.ctx(), session.id(), 1).await?.to_bytes().as_deref(),
        Some(&[0, 255, 1][..]),
    )?;
    for seq in [2, 3, u64::MAX] {
        fails(session.attachment(seq).await, "NoAttachment")?;
    }
    same(&records(&b.sessions.export(b.ctx(), session.id()).await?)[..2], &whole[..])?;
    Ok(session.close().await?)
}
