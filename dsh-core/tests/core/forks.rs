//! Forks, children and erasure.

use std::sync::Arc;

use dsh_core::prelude::*;
use dsh_core::session::store::Filter;
use dsh_core::session::testing::bytes_in;
use dsh_core::testing::{assert_logged, call};

use crate::support::*;

#[tokio::test]
async fn a_fork_at_any_event_is_valid_at_once_and_runs_no_call_of_its_source() -> Result<()> {
    let (ran, model) =
        (Notes::default(), calling(call("look", "").call("pay", "").call("ship", "")));
    let harness = start(&model).await?;
    let new = || {
        let tools = [ran.tool("look").idempotent(), ran.tool("pay"), ran.tool("ship")];
        harness.agent(MODEL).tools(tools).plugin(ask_before_paying)
    };
    let source = new().open("source").await?;
    let parked = source.run("buy").await?;
    source.answer(&parked.asks[0].id, Answer::approve("ada")).await?;
    let log = source.log().await?;
    let first_reply = log.records().find(|it| it.event.kind() == "assistant/message").unwrap().seq;
    ran.take();

    for seq in first_reply..log.len() {
        let fork = new().fork_at("source", seq).create().await?;
        let stored = harness.read_session(fork.id()).await?;
        assert_eq!((stored.open_calls().len(), stored.asks().count()), (0, 0), "at {seq}");
        let shared = fork.log().await?;
        assert!((0..=seq).all(|at| Arc::ptr_eq(shared.get(at).unwrap(), log.get(at).unwrap())));
        assert!(fork.proceed().await?.is_completed(), "at {seq}");
        assert_whole(&fork.log().await?);
        assert_eq!(
            (ran.take(), count(&fork.log().await?, "turn/restart")),
            (vec![], 0),
            "at {seq}"
        );
    }
    assert_eq!(source.log().await?.len(), log.len());
    assert_logged(&harness, &model).await;
    Ok(())
}

#[tokio::test]
async fn a_fork_keeps_its_sources_owner_settings_and_guards() -> Result<()> {
    let guarded = Preset::new("guarded").model(MODEL).plugin(ask_before_paying);
    let harness = Harness::builder().plugin(echo()).plugin(guarded).start().await?;
    let new = || harness.preset("guarded").owner("ada");
    new().model("scripted/other").cwd("shop").params(7).open("a").await?.run("hi").await?;

    let fork = new().fork("a").open("b").await?;
    let header = fork.header();
    assert_eq!((header.cwd.as_deref(), &header.params), (Some("shop"), &json!(7)));
    assert_eq!(fork.local().unwrap().settings().model.as_str(), "scripted/other");
    fork.run("more").await?;
    fork.dispose().await?;
    assert_eq!(new().fork("a").open("b").await?.history().await?.len(), 4);

    assert_fails(harness.preset("guarded").owner("bob").fork("a").create().await, "another owner");
    let bare = || harness.agent(MODEL).owner("ada").fork("a");
    assert_fails(bare().create().await, "`.allow_fewer_guards()`");
    assert_eq!(bare().allow_fewer_guards().create().await?.history().await?.len(), 2);
    assert_fails(new().fork("absent").create().await, "no session `absent`");
    assert_fails(new().fork_at("a", u64::MAX).create().await, "events, numbered from 0");
    Ok(())
}

#[tokio::test]
async fn erasing_an_owner_closes_their_agents_and_leaves_no_marker() -> Result<()> {
    let (folder, model) = (tempfile::tempdir()?, calling(call("long", "")));
    let long = Tool::new("long", "", |_: NoArgs| async { Ok(format!("{:^60000}", "MARKER")) });
    let harness = Harness::builder().plugin(model).tool(long).store(jsonl_store(folder.path()));
    let harness = harness.start().await?;
    let agent = harness.agent(MODEL).owner("ada").open("a").await?;
    agent.run("MARKER").await?;
    let fork = harness.agent(MODEL).owner("ada").fork("a").create().await?;
    let child = harness.agent(MODEL).child_of(&fork).create().await?;
    child.run("MARKER").await?;
    assert_eq!((child.header().parent.as_ref(), child.header().depth), (Some(fork.id()), 1));
    let _other = harness.agent(MODEL).owner("bob").open("b").await?;

    assert_eq!(harness.erase_owner("ada").await?, 3);
    assert!(!String::from_utf8(bytes_in(folder.path())?)?.contains("MARKER"));
    assert_fails(agent.run("hi").await, "disposed");
    assert_eq!(harness.list_sessions(Filter::all()).await?.sessions.len(), 1);
    assert_eq!(harness.agents().list().len(), 1);
    Ok(())
}
