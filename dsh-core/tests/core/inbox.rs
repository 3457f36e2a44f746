//! How input reaches a turn.

use dsh_core::prelude::*;
use dsh_core::testing::{call, say};
use dsh_core::turn::PreStep;

use crate::support::*;

#[tokio::test]
async fn follow_ups_get_a_turn_each_in_order() -> Result<()> {
    let Rig { agent, .. } = Rig::new(echo()).await?;
    for prompt in ["a", "b", "c"] {
        agent.follow_up(prompt).await?;
    }
    agent.idle().await?;
    assert_eq!(transcript(&agent).await?, ["a", "re: a", "b", "re: b", "c", "re: c"]);
    assert_eq!(agent.log().await?.position().turn, 3);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn injected_input_waits_for_a_turn_and_enters_before_its_prompt() -> Result<()> {
    let Rig { agent, .. } = Rig::new(echo()).await?;
    agent.inject("note").await?;
    settle().await;
    assert_eq!(kinds(&agent.log().await?), ["inbox/added"]);
    agent.run("a").await?;
    assert_eq!(transcript(&agent).await?, ["note", "a", "re: a"]);
    Ok(())
}

#[tokio::test]
async fn steering_starts_a_turn_on_an_idle_agent() -> Result<()> {
    let Rig { agent, .. } = Rig::new(echo()).await?;
    assert_eq!(agent.attach(agent.steer("a").await?).await?.text(), "re: a");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn steering_enters_the_next_step_ahead_of_follow_ups() -> Result<()> {
    let rig = Rig::scripted([call("noop", "{}"), say("one"), say("two")]).await?;
    let release = hold_steps(rig.ctx());
    let run = under_way(&rig.agent, "a").await?;
    rig.agent.follow_up("b").await?;
    rig.agent.steer("left").await?;
    release.cancel();
    assert_eq!(run.await?.steps, 2);
    rig.agent.idle().await?;
    let expected = ["a", "noop()", "-> done", "left", "one", "b", "two"];
    assert_eq!(transcript(&rig.agent).await?, expected);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn only_waiting_input_can_be_replaced_or_withdrawn() -> Result<()> {
    let rig = Rig::new(echo()).await?;
    let (agent, release) = (&rig.agent, hold_steps(rig.ctx()));
    let claimed = under_way(agent, "a").await?;
    let (kept, withdrawn) = (under_way(agent, "b").await?, under_way(agent, "c").await?);
    agent.replace(kept.id(), "better").await?;
    agent.withdraw(withdrawn.id()).await?;
    assert_fails(agent.withdraw(withdrawn.id()).await, "no message");
    assert_fails(agent.withdraw(claimed.id()).await, "no message");
    assert_fails(agent.replace(claimed.id(), "late").await, "no message");
    assert_fails(agent.replace(kept.id(), " ").await, "empty");
    assert_eq!(withdrawn.await?.reason, BY_USER);
    release.cancel();
    kept.await?;
    assert_eq!(transcript(agent).await?, ["a", "re: a", "better", "re: better"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn input_of_a_failed_step_returns_without_waking_the_agent() -> Result<()> {
    let rig = Rig::new(echo()).await?;
    rig.ctx().listen().once().on(|_: PreStep, _: Next<PreStep>| async { Err("hiccup".into()) });
    rig.agent.inject("note").await?;
    assert_fails(rig.agent.run("a").await, "hiccup");
    settle().await;
    assert_eq!(waiting(&rig.agent).await?, ["note", "a"]);
    rig.agent.run("b").await?;
    assert_eq!(transcript(&rig.agent).await?, ["note", "a", "re: a", "b", "re: b"]);
    Ok(())
}

#[tokio::test]
async fn a_prompt_that_always_fails_does_not_hold_up_others() -> Result<()> {
    let rig = Rig::new(echo()).await?;
    rig.ctx().on(|event: PreStep, next: Next<PreStep>| async move {
        if event.messages[0].text() == "bad" { Err("never".into()) } else { next.run(event).await }
    });
    assert_fails(rig.agent.run("bad").await, "never");
    assert_eq!(rig.agent.run("good").await?.text(), "re: good");
    assert_eq!(waiting(&rig.agent).await?, ["bad"]);
    Ok(())
}

#[tokio::test]
async fn an_empty_prompt_is_refused_and_logs_nothing() -> Result<()> {
    let Rig { agent, .. } = Rig::new(echo()).await?;
    assert_fails(agent.run(" ").await, "empty");
    assert_fails(agent.steer("").await, "empty");
    assert!(agent.log().await?.is_empty());
    Ok(())
}
