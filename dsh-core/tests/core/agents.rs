//! Creating, opening and disposing agents.

use std::sync::Arc;
use std::time::Duration;

use dsh_core::agent::{AgentCreated, AgentDisposed, AgentFailed, Status, StatusChanged};
use dsh_core::prelude::*;
use dsh_core::session::ErrorCode;
use dsh_core::session::store::Filter;
use dsh_core::testing::{fail, say};
use tokio::time::{sleep, timeout};

use crate::support::*;

fn watch(ctx: &Context) -> Notes {
    let notes = Notes::default();
    let [a, b, c, d] = std::array::from_fn(|_| notes.clone());
    ctx.on(move |event: &AgentCreated| a.add(format!("created {}", event.agent.id())));
    ctx.on(move |event: &AgentDisposed| b.add(format!("disposed {}", event.id)));
    ctx.on(move |event: &StatusChanged| c.add(format!("{:?}", event.status)));
    ctx.on(move |event: &AgentFailed| d.add(format!("failed: {}", event.failure)));
    notes
}

async fn slow(_: Context) -> Result<()> {
    sleep(Duration::from_secs(2)).await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_failed_creation_leaves_nothing() -> Result<()> {
    let (harness, probe) = (start(&echo()).await?, Arc::new(()));
    let notes = watch(harness.context());
    let broken = |_: Context| async { Err("no licence".into()) };
    let builder = harness.agent(MODEL).id("a").state(probe.clone()).tool(noop);
    assert_fails(builder.plugin(broken).create().await, "no licence");
    assert_fails(harness.agent(MODEL).id("a").tool(noop).tool(noop).create().await, "noop");
    assert_fails(harness.agent("model").id("a").create().await, "provider/model");
    assert_fails(harness.agent(MODEL).id("a b").create().await, "session id");
    assert_eq!(Arc::strong_count(&probe), 1);
    assert_eq!(harness.list_sessions(Filter::all()).await?.sessions, []);
    let _agent = harness.agent(MODEL).id("a").create().await?;
    assert_eq!(notes.take(), ["created a"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_dropped_creation_leaves_nothing() -> Result<()> {
    let (harness, probe) = (start(&echo()).await?, Arc::new(()));
    let notes = watch(harness.context());
    let creation = harness.agent(MODEL).id("a").state(probe.clone()).plugin(slow).create();
    assert!(timeout(Duration::from_secs(1), creation).await.is_err());
    let _agent = harness.agent(MODEL).id("a").create().await?;
    sleep(Duration::from_secs(60)).await;
    assert_eq!(Arc::strong_count(&probe), 1);
    assert_eq!(notes.take(), ["created a"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn of_two_creations_with_one_id_one_succeeds_and_is_hidden_until_then() -> Result<()> {
    let harness = start(&echo()).await?;
    let create = || harness.agent(MODEL).id("a").plugin(slow).create();
    let look = async {
        settle().await;
        harness.agents().get("a").is_some()
    };
    let (first, second, seen) = tokio::join!(create(), create(), look);
    assert_eq!(first?.id().as_str(), "a");
    assert_fails(second, "exists already");
    assert!(!seen);
    Ok(())
}

#[tokio::test]
async fn open_creates_then_shares_then_resumes() -> Result<()> {
    let harness = start(&echo()).await?;
    let open = || harness.agent(MODEL).open("a");
    let (first, second) = tokio::try_join!(open(), open())?;
    first.run("one").await?;
    second.run("two").await?;
    assert_eq!(harness.agents().list().len(), 1);
    drop((first, second));
    assert_eq!(transcript(&open().await?).await?, ["one", "re: one", "two", "re: two"]);
    Ok(())
}

#[tokio::test]
async fn an_open_agent_is_not_shared_with_a_setup_that_it_would_lack() -> Result<()> {
    let harness = start(&echo()).await?;
    let _agent = harness.agent(MODEL).open("a").await?;
    assert_fails(harness.agent(MODEL).tool(noop).open("a").await, "would not get this setup");
    assert_fails(harness.agent("scripted/other").open("a").await, "would not get this setup");
    Ok(())
}

#[tokio::test]
async fn only_its_owner_opens_a_session_whether_it_is_open_or_stored() -> Result<()> {
    let harness = start(&echo()).await?;
    let agent = harness.agent(MODEL).owner("ada").open("a").await?;
    for _ in ["open", "stored"] {
        assert_fails(harness.agent(MODEL).owner("bob").open("a").await, "another owner");
        assert_fails(harness.agent(MODEL).open("a").await, "another owner");
        agent.dispose().await?;
    }
    harness.agent(MODEL).owner("ada").open("a").await?;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_life_is_announced_once_for_each_change() -> Result<()> {
    let script = [fail(ErrorCode::Quota, "no credit"), say("ok")];
    let harness = start(&dsh_core::testing::ScriptedModel::new(script)).await?;
    let notes = watch(harness.context());
    let agent = harness.agent(MODEL).open("a").await?;
    agent.follow_up("one").await?;
    agent.follow_up("two").await?;
    assert_eq!(agent.status().await?, Status::Running);
    agent.idle().await?;
    assert_eq!(agent.status().await?, Status::Idle);
    tokio::try_join!(agent.dispose(), agent.dispose())?;
    drop(agent);
    harness.shutdown().await?;
    assert_eq!(notes.take(), ["created a", "Running", "failed: no credit", "Idle", "disposed a"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn disposal_ends_the_turn_stores_the_log_and_keeps_waiting_input() -> Result<()> {
    let Rig { harness, agent, .. } = Rig::new(echo()).await?;
    let (running, queued) = (under_way(&agent, "hang").await?, under_way(&agent, "next").await?);
    let id = queued.id().clone();
    agent.dispose().await?;
    assert_eq!([running.await?.reason, queued.await?.reason], [BY_DISPOSAL, EndReason::Waiting]);
    assert_eq!(endings(&harness.read_session(agent.id()).await?), [BY_DISPOSAL]);
    assert_fails(agent.run("late").await, "disposed");
    assert!(harness.agents().get(agent.id()).is_none());

    let reopened = harness.agent(MODEL).open(agent.id()).await?;
    assert_eq!(reopened.attach(id).await?.text(), "re: next");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_dropped_agent_finishes_its_turn_and_then_leaves_nothing() -> Result<()> {
    let (harness, probe) = (start(&echo()).await?, Arc::new(()));
    let (notes, release) = (watch(harness.context()), hold_steps(harness.context()));
    let effects = harness.context().fiber().effects().len();
    let agent = harness.agent(MODEL).state(probe.clone()).tool(noop).open("a").await?;
    drop((under_way(&agent, "one").await?, agent));
    release.cancel();
    settle().await;
    assert_eq!(notes.take(), ["created a", "Running", "Idle", "disposed a"]);
    assert_eq!(endings(&harness.read_session("a").await?), [EndReason::Completed]);
    assert_eq!(Arc::strong_count(&probe), 1);
    assert_eq!(harness.context().fiber().effects().len(), effects);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_agent_can_be_disposed_from_its_own_loop() -> Result<()> {
    let harness = start(&echo()).await?;
    let quit = async |turn: &mut Turn| Ok(turn.agent().dispose().await?);
    let agent = harness.agent(MODEL).run_loop(quit).create().await?;
    assert_eq!(agent.run("a").await?.reason, BY_DISPOSAL);
    agent.dispose().await?;
    assert_whole(&harness.read_session(agent.id()).await?);
    Ok(())
}
