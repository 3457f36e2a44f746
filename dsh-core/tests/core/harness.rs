//! Starting, changing and stopping a harness.

use std::sync::Arc;

use dsh_core::prelude::*;
use dsh_core::session::store::Filter;
use dsh_core::turn::Loops;

use crate::support::*;

#[cordis::service(name = "ledger")]
struct Ledger;

async fn bookkeeper(_: Context, _: Inject<Ledger>) -> Result<()> {
    Ok(())
}

async fn broken(_: Context) -> Result<()> {
    Err("the disk is full".into())
}

#[tokio::test]
async fn start_names_a_failed_plugin_and_unloads_the_others() {
    let notes = Notes::default();
    let unloads = notes.clone();
    let healthy = |ctx: Context| async move {
        ctx.defer(move || unloads.add("unloaded"));
        Ok(())
    };
    let started = Harness::builder().plugin(healthy).plugin(broken).start().await;
    assert_fails(started.clone(), "broken");
    assert_fails(started, "the disk is full");
    assert_eq!(notes.take(), ["unloaded"]);
}

#[tokio::test]
async fn start_names_the_service_that_a_plugin_waits_for() -> Result<()> {
    let started = Harness::builder().plugin(bookkeeper).start().await;
    assert_fails(started.clone(), "bookkeeper");
    assert_fails(started, "ledger");
    Harness::builder().plugin(bookkeeper).provide(Arc::new(Ledger)).start().await?;
    Ok(())
}

#[tokio::test]
async fn start_reports_a_failed_plugin_inside_a_preset() {
    let preset = Preset::new("support").model(MODEL).plugin(broken);
    assert_fails(Harness::builder().plugin(preset).start().await, "the disk is full");
}

#[test]
fn start_outside_an_executor_asks_for_a_runtime() {
    let started = futures_util::FutureExt::now_or_never(Harness::builder().start());
    assert_fails(started.unwrap(), "needs a runtime");
}

#[tokio::test]
async fn leaving_out_what_is_needed_or_unknown_is_explained() -> Result<()> {
    assert_fails(Harness::builder().without("tools").start().await, "tools");
    assert_fails(Harness::builder().without("agents").start().await, "`agents` service");
    assert_fails(Harness::builder().without("stroe").start().await, "no plugin `stroe`");
    let harness = Harness::builder().without("store").start().await?;
    assert_fails(harness.agent(MODEL).create().await, "no session store");
    Ok(())
}

#[tokio::test]
async fn without_a_loop_a_prompt_fails_and_waits_for_one() -> Result<()> {
    let harness = Harness::builder().plugin(echo()).without("default_loop").start().await?;
    let agent = harness.agent(MODEL).create().await?;
    assert_fails(agent.run("a").await, "no loop is registered");
    harness.context().plugin(dsh_core::plugins::default_loop).ready().await?;
    agent.run("b").await?;
    assert_eq!(transcript(&agent).await?, ["a", "re: a", "b", "re: b"]);
    Ok(())
}

#[tokio::test]
async fn a_base_plugin_can_be_replaced() -> Result<()> {
    async fn refusing(ctx: Context, loops: Inject<Loops>) -> Result<()> {
        loops.register(&ctx, async |_: &mut Turn| Err("closed today".into()))?;
        Ok(())
    }
    let harness = Harness::builder().replace("default_loop", refusing).start().await?;
    assert_fails(harness.agent(MODEL).create().await?.run("a").await, "closed today");
    Ok(())
}

#[tokio::test]
async fn sessions_are_listed_by_owner_and_deleted_once_closed() -> Result<()> {
    let harness = start(&echo()).await?;
    let ada = harness.agent(MODEL).owner("ada").open("one").await?;
    let _bob = harness.agent(MODEL).owner("bob").open("two").await?;
    let listed = harness.list_sessions(Filter::owned_by("ada")).await?;
    assert_eq!(
        Vec::from_iter(
            listed.sessions.iter().map(|info| &info.header).map(|header| header.id.as_str())
        ),
        ["one"]
    );
    assert_fails(harness.delete_session("one").await, "is open");
    ada.dispose().await?;
    harness.delete_session("one").await?;
    assert_fails(harness.read_session("one").await, "no session `one`");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn shutdown_stops_agents_before_plugins_unload() -> Result<()> {
    let Rig { harness, agent, .. } = Rig::new(echo()).await?;
    let run = under_way(&agent, "hang").await?;
    let (notes, session) = (Notes::default(), agent.local().unwrap().session().clone());
    let seen = notes.clone();
    harness.context().defer(move || seen.add(session.append(Message::user("late")).is_ok()));
    harness.shutdown().await?;
    harness.shutdown().await?;
    assert_eq!(run.await?.reason, EndReason::Waiting);
    assert_eq!(notes.take(), ["false"]);
    assert!(harness.agent(MODEL).create().await.is_err());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_last_agent_keeps_the_harness_running_and_then_nothing_is_left() -> Result<()> {
    let probe = Arc::new(());
    let harness = Harness::builder().plugin(echo()).state(probe.clone()).start().await?;
    let agent = harness.agent(MODEL).state(probe.clone()).tool(noop).create().await?;
    drop(harness);
    assert_eq!(agent.run("a").await?.text(), "re: a");
    drop(agent);
    settle().await;
    assert_eq!(Arc::strong_count(&probe), 1);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn unloading_the_registry_ends_turns_and_releases_sessions() -> Result<()> {
    let harness = start(&echo()).await?;
    let ctx = harness.context().isolate::<dsh_core::agent::Agents>();
    let registry = ctx.plugin(dsh_core::plugins::agents);
    registry.ready().await?;
    let agent = ctx.get::<dsh_core::agent::Agents>().unwrap().agent(MODEL).open("a").await?;
    let run = under_way(&agent, "hang").await?;
    registry.dispose().await?;
    assert_eq!(run.await?.reason, BY_DISPOSAL);
    assert_eq!(endings(&harness.agent(MODEL).open("a").await?.log().await?), [BY_DISPOSAL]);
    Ok(())
}
