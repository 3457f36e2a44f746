//! An agent on a store that fails and recovers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use dsh_core::prelude::*;
use dsh_core::session::ErrorCode;
use dsh_core::session::store::StoreError;
use dsh_core::testing::assert_logged;
use dsh_core::turn::TurnStopping;

use crate::faulty::faulty_store;
use crate::support::*;

async fn flaky() -> Result<(Rig, Arc<AtomicBool>)> {
    let (model, switch) = (echo(), Arc::new(AtomicBool::new(false)));
    let down = switch.clone();
    let store =
        faulty_store(move |_| down.load(SeqCst).then(|| StoreError::other("the disk is full")));
    let harness = Harness::builder().plugin(model.clone()).store(store).start().await?;
    let agent = harness.agent(MODEL).open("a").await?;
    Ok((Rig { harness, agent, model }, switch))
}

#[tokio::test]
async fn nothing_is_sent_while_the_store_is_down_and_nothing_is_lost() -> Result<()> {
    let (Rig { harness, agent, model }, down) = flaky().await?;
    down.store(true, SeqCst);
    assert_eq!(agent.run("a").await.unwrap_err().code, ErrorCode::Store);
    assert_eq!(model.requests().len(), 0);
    down.store(false, SeqCst);
    agent.run("b").await?;
    assert_eq!(kinds(&harness.read_session("a").await?), kinds(&agent.log().await?));
    assert_eq!(transcript(&agent).await?, ["a", "b", "re: b"]);
    assert_logged(&harness, &model).await;
    Ok(())
}

#[tokio::test]
async fn a_memo_does_not_run_while_the_store_is_down() -> Result<()> {
    let (Rig { harness, .. }, down) = flaky().await?;
    let notes = Notes::default();
    let ran = notes.clone();
    let body = async move |turn: &mut Turn| {
        Ok(turn
            .memo("m", async {
                ran.add("ran");
                Ok(())
            })
            .await?)
    };
    let agent = harness.agent(MODEL).run_loop(body).create().await?;
    down.store(true, SeqCst);
    assert_eq!(agent.run("a").await.unwrap_err().code, ErrorCode::Store);
    assert_eq!(notes.take(), [""; 0]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_agent_whose_session_was_taken_over_fails_its_turn_and_closes() -> Result<()> {
    let model = echo();
    let store = faulty_store(|_| "a".parse().ok().map(StoreError::Fenced));
    let harness = Harness::builder().plugin(model.clone()).store(store).start().await?;
    let agent = harness.agent(MODEL).open("a").await?;
    assert_fails(agent.run("a").await, "another process has taken over");
    settle().await;
    assert!(harness.agents().get("a").is_none() && model.requests().is_empty());
    Ok(())
}

#[tokio::test]
async fn a_turn_whose_end_is_not_durable_is_no_success() -> Result<()> {
    let (rig, down) = flaky().await?;
    rig.ctx().on(|_: TurnStopping| async move {
        down.store(true, SeqCst);
        Ok(None)
    });
    assert_fails(rig.agent.run("a").await, "the disk is full");
    assert_fails(rig.harness.shutdown().await, "the disk is full");
    Ok(())
}

#[tokio::test]
async fn a_disposal_that_cannot_store_says_so_and_releases_the_session() -> Result<()> {
    let (Rig { harness, agent, .. }, down) = flaky().await?;
    down.store(true, SeqCst);
    assert_fails(agent.inject("note").await, "the disk is full");
    assert_eq!(agent.dispose().await.unwrap_err().code, ErrorCode::Store);
    down.store(false, SeqCst);
    assert!(harness.agent(MODEL).open("a").await?.run("a").await?.is_completed());
    Ok(())
}
