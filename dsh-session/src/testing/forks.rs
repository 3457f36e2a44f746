//! Forks, and what deletion and erasure leave of them.

use cordis::Result;

use super::{World, fails, header, records, same, say};
use crate::event::Attachment;
use crate::store::Filter;
use crate::{LogEvent, Session};

async fn fork(world: &World, source: &Session, last: Option<u64>, name: &str) -> Result<Session> {
    let header = header(name, source.header().owner.as_ref().map(|owner| owner.as_str()))?;
    Ok(world.sessions.fork(world.ctx(), source.id(), last, header).await?)
}

fn attach(session: &Session, text: &str) -> Result<u64> {
    Ok(session.append(LogEvent::Attachment(Attachment::text("note", text).into()))?.seq)
}

pub(super) async fn a_fork_at_any_event_has_the_events_up_to_it(
    a: &World,
    b: &World,
) -> Result<()> {
    let source = a.create("source").await?;
    fork(b, &source, None, "of-nothing").await?.close().await?;
    say(&source, ["0", "1", "2"]).await?;
    same(b.read("of-nothing").await?.len(), 0)?;
    for last in 0..3 {
        let name = format!("at-{last}");
        let fork = fork(b, &source, Some(last), &name).await?;
        same(a.sessions.info(a.ctx(), fork.id()).await?.len, last + 1)?;
        say(&fork, ["own"]).await?;
        fork.close().await?;
        let expected = (0..=last).map(|seq| seq.to_string()).chain(["own".into()]);
        same(a.texts(&name).await?, expected.collect::<Vec<_>>())?;
    }
    fails(fork(b, &source, Some(3), "at-3").await, "Refused")?;
    fails(fork(b, &source, None, "at-2").await, "Exists")?;
    same(a.texts("at-2").await?, ["0", "1", "2", "own"])?;
    Ok(source.close().await?)
}

pub(super) async fn forks_of_forks_go_their_own_ways(a: &World, b: &World) -> Result<()> {
    let root = a.create("root").await?;
    say(&root, ["r0", "r1"]).await?;
    let child = root.fork(a.ctx(), None, header("child", None)?).await?;
    say(&child, ["c2", "c3"]).await?;
    say(&root, ["r2"]).await?;
    let late = fork(b, &child, Some(2), "late").await?;
    let early = fork(b, &child, Some(0), "early").await?;
    let twin = fork(a, &late, None, "twin").await?;
    for session in [&late, &early, &twin] {
        say(session, [session.id().as_str()]).await?;
        session.close().await?;
    }
    same(b.texts("root").await?, ["r0", "r1", "r2"])?;
    same(b.texts("child").await?, ["r0", "r1", "c2", "c3"])?;
    same(a.texts("late").await?, ["r0", "r1", "c2", "late"])?;
    same(a.texts("early").await?, ["r0", "early"])?;
    same(b.texts("twin").await?, ["r0", "r1", "c2", "twin"])?;
    let all = records(&twin.log());
    for (from, limit) in [(0, 9), (1, 2), (2, 1), (3, 9)] {
        let page = b.sessions.read_from(b.ctx(), twin.id(), from as u64, limit).await?;
        same(&page[..], &all[from..all.len().min(from + limit)])?;
    }
    child.close().await?;
    Ok(root.close().await?)
}

pub(super) async fn a_fork_needs_its_very_source(a: &World, b: &World) -> Result<()> {
    let old = a.create("reused").await?;
    say(&old, ["old"]).await?;
    old.close().await?;
    b.delete("reused").await?;
    let new = b.sessions.create(b.ctx(), header("reused", Some("someone else"))?).await?;
    say(&new, ["new"]).await?;
    fails(old.fork(a.ctx(), None, header("stale", None)?).await, "NotFound")?;
    fails(new.fork(b.ctx(), None, header("stale", None)?).await, "Refused")?;
    fails(a.read("stale").await, "NotFound")?;
    Ok(new.close().await?)
}

pub(super) async fn deletion_keeps_only_what_forks_share(
    a: &World,
    b: &World,
    holds: &impl AsyncFn(&str) -> Result<bool>,
) -> Result<()> {
    let source = a.create("deleted").await?;
    let attached = attach(&source, "SHARED-BY-BOTH")?;
    say(&source, ["SHARED-BY-ONE", "SHARED-BY-NONE"]).await?;
    let short = fork(b, &source, Some(0), "short").await?;
    let long = fork(b, &source, Some(1), "longer").await?;
    source.close().await?;
    let left = async || {
        let mut left = Vec::new();
        for text in ["SHARED-BY-BOTH", "SHARED-BY-ONE", "SHARED-BY-NONE"] {
            left.push(holds(text).await?);
        }
        Ok::<_, cordis::Error>(left)
    };
    same(left().await?, [true; 3])?;
    a.delete("deleted").await?;
    same(left().await?, [true, true, false])?;

    let reused = a.create("deleted").await?;
    say(&reused, ["another", "session"]).await?;
    reused.close().await?;
    say(&long, ["own"]).await?;
    same(a.texts("longer").await?, ["SHARED-BY-ONE", "own"])?;
    long.close().await?;
    a.delete("longer").await?;
    same(left().await?, [true, false, false])?;
    same(short.attachment(attached).await?, Attachment::text("note", "SHARED-BY-BOTH"))?;
    short.close().await?;
    b.delete("short").await?;
    same(left().await?, [false; 3])
}

pub(super) async fn erasure_leaves_nothing_of_an_owner(
    a: &World,
    b: &World,
    holds: &impl AsyncFn(&str) -> Result<bool>,
) -> Result<()> {
    let owner = "MARKER@example.com";
    let mut first = header("erased", Some(owner))?;
    first.params = "MARKER in parameters".into();
    let session = a.sessions.create(a.ctx(), first).await?;
    attach(&session, &"MARKER in an attachment. ".repeat(1000))?;
    say(&session, ["MARKER in a message"]).await?;
    let fork = fork(b, &session, None, "erased-fork").await?;
    let mut child = header("erased-child", None)?;
    child.parent = Some(session.id().clone());
    fails(b.sessions.create(b.ctx(), child.clone()).await, "Refused")?;
    child.owner = Some(owner.into());
    let child = b.sessions.create(b.ctx(), child).await?;
    let other = b.sessions.create(b.ctx(), header("spared", Some("someone else"))?).await?;
    for session in [&fork, &child] {
        say(session, ["MARKER of its own"]).await?;
    }
    say(&other, ["innocent"]).await?;
    for session in [&session, &child, &other] {
        session.close().await?;
    }
    same(holds("MARKER").await?, true)?;

    fails(a.sessions.erase(a.ctx(), &owner.into()).await, "Locked")?;
    fails(a.read("erased-child").await, "NotFound")?;
    same(a.texts("erased-fork").await?, ["MARKER in a message", "MARKER of its own"])?;
    fork.close().await?;
    same(a.sessions.erase(a.ctx(), &owner.into()).await?, 1)?;
    same(holds("MARKER").await?, false)?;
    same(b.sessions.list(b.ctx(), Filter::owned_by(owner)).await?.sessions, [])?;
    same(b.sessions.erase(b.ctx(), &owner.into()).await?, 0)?;
    same(a.texts("spared").await?, ["innocent"])
}

pub(super) async fn an_import_under_a_reused_id_is_another_session(
    a: &World,
    b: &World,
    holds: &impl AsyncFn(&str) -> Result<bool>,
) -> Result<()> {
    let mut first = header("exported", Some("ada"))?;
    first.params = "ONLY-IN-THE-HEADER".into();
    let source = a.sessions.create(a.ctx(), first).await?;
    attach(&source, "attached")?;
    say(&source, ["common"]).await?;
    let export = source.export().await?;
    source.close().await?;
    for owner in ["ada", "bob"] {
        let source = b.open("exported").await?;
        say(&source, [format!("SAID-BY-{owner}"), "unshared".into()]).await?;
        fork(a, &source, Some(2), owner).await?.close().await?;
        source.close().await?;
        fails(a.sessions.import(a.ctx(), &export, None).await, "Exists")?;
        a.delete("exported").await?;
        same(holds("ONLY-IN-THE-HEADER").await?, false)?;
        a.sessions.import(a.ctx(), &export, Some("bob".into())).await?;
    }
    same(records(&b.sessions.export(b.ctx(), source.id()).await?), records(&export))?;
    same(b.texts("bob").await?, ["common", "SAID-BY-bob"])?;
    a.sessions.erase(a.ctx(), &"ada".into()).await?;
    same((holds("SAID-BY-ada").await?, holds("SAID-BY-bob").await?), (false, true))
}

pub(super) async fn an_erasure_that_succeeds_has_missed_no_fork(
    a: &World,
    b: &World,
) -> Result<()> {
    let owner = "racer".into();
    for round in 0..40 {
        let source = a.sessions.create(a.ctx(), header("raced", Some("racer"))?).await?;
        say(&source, ["text"]).await?;
        source.close().await?;
        let forked = source.fork(a.ctx(), None, header("raced-fork", Some("racer"))?);
        let erased = async {
            (0..round * 20).for_each(|_| std::thread::yield_now());
            b.sessions.erase(b.ctx(), &owner).await
        };
        let (forked, erased) = futures_util::future::join(forked, erased).await;
        if let Ok(fork) = forked {
            fails(erased, "Locked")?;
            fork.close().await?;
        }
        b.sessions.erase(b.ctx(), &owner).await?;
    }
    Ok(())
}
