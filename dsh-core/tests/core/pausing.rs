//! Stopping between steps: for a pause, a shutdown or another loop.

use std::time::Duration;

use dsh_core::prelude::*;
use dsh_core::session::SessionState;
use dsh_core::session::store::Filter;
use dsh_core::testing::{ScriptedModel, assert_logged, call};
use dsh_core::tool::Asking;
use dsh_core::turn::Loops;
use tokio::time::{Instant, sleep};

use crate::support::*;

/// Its one tool takes `seconds`.
async fn process(disk: &Disk, model: ScriptedModel, seconds: u64) -> Result<Rig> {
    let harness = disk.start(&model).await?;
    let slow = Tool::new("slow", "", move |_: NoArgs| async move {
        sleep(Duration::from_secs(seconds)).await;
        Ok("slow")
    });
    Ok(Rig { agent: harness.agent(MODEL).tool(slow).open("a").await?, harness, model })
}

fn model() -> ScriptedModel {
    calling(call("slow", ""))
}

async fn state(harness: &Harness) -> Result<SessionState> {
    Ok(harness.list_sessions(Filter::all()).await?.sessions[0].state)
}

#[tokio::test(start_paused = true)]
async fn a_pause_lets_the_step_finish_and_holds_until_any_process_proceeds() -> Result<()> {
    let disk = Disk::default();
    let first = process(&disk, model(), 3).await?;
    let (run, queued) = (under_way(&first.agent, "a").await?, under_way(&first.agent, "b").await?);
    first.agent.pause().await?;
    let paused = run.await?;
    assert_eq!([&paused.reason, &queued.await?.reason], [&EndReason::Waiting; 2]);
    assert_eq!(transcript(&first.agent).await?, ["a", "slow()", "-> slow"]);

    let second = process(&disk, model(), 3).await?;
    assert_eq!(second.agent.attach(paused.prompt.clone()).await?, paused);
    assert_eq!(state(&second.harness).await?, SessionState::Paused);
    assert_eq!(second.agent.proceed().await?.text(), "slow");
    second.agent.idle().await?;
    assert_eq!(endings(&first.agent.log().await?), [EndReason::Completed, EndReason::Completed]);
    assert_logged(&second.harness, &second.model).await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn pausing_an_idle_agent_does_not_hold_its_next_turn() -> Result<()> {
    let Rig { agent, .. } = process(&Disk::default(), model(), 1).await?;
    agent.pause().await?;
    assert!(agent.run("a").await?.is_completed());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_waits_for_the_step_up_to_its_limit_and_the_next_process_goes_on() -> Result<()>
{
    for (seconds, waits, answer) in [(3, 3, "slow"), (60, 10, "outcome of this call is unknown")] {
        let (disk, started) = (Disk::default(), Instant::now());
        let first = process(&disk, model(), seconds).await?;
        let run = under_way(&first.agent, "a").await?;
        first.harness.shutdown().await?;
        let left = run.await?;
        assert_eq!((&left.reason, started.elapsed().as_secs()), (&EndReason::Waiting, waits));

        let second = process(&disk, model(), seconds).await?;
        assert_eq!(state(&second.harness).await?, SessionState::Unfinished);
        assert!(second.agent.attach(left.prompt).await?.text().contains(answer));
        assert_eq!(state(&second.harness).await?, SessionState::Idle);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn half_a_reply_that_a_shutdown_drops_is_not_taken_for_the_answer() -> Result<()> {
    let disk = Disk::default();
    let first = process(&disk, echo(), 0).await?;
    let _run = under_way(&first.agent, "hang").await?;
    first.harness.shutdown().await?;
    let second = process(&disk, ScriptedModel::new([dsh_core::testing::say("whole")]), 0).await?;
    second.agent.proceed().await?;
    assert_eq!(transcript(&second.agent).await?, ["hang", "whole"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_does_not_wait_for_a_person() -> Result<()> {
    let (disk, started) = (Disk::default(), Instant::now());
    let Rig { harness, agent, .. } = process(&disk, model(), 0).await?;
    harness.context().on(|_: PreExecute| async { Ok(Verdict::ask("sure?")) });
    harness.context().on(|_: Asking| std::future::pending());
    let run = under_way(&agent, "a").await?;
    harness.shutdown().await?;
    assert_eq!((run.await?.asks.len(), started.elapsed().as_secs()), (1, 0));
    assert_eq!(state(&process(&disk, model(), 0).await?.harness).await?, SessionState::Waiting);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_running_turn_changes_loops_between_steps() -> Result<()> {
    let Rig { harness, agent, .. } = process(&Disk::default(), model(), 3).await?;
    let run = under_way(&agent, "a").await?;
    let (loops, local) = (harness.context().get::<Loops>().unwrap(), agent.local().unwrap());
    loops.register(local.context(), async |turn: &mut Turn| {
        turn.step().await?.ok_or("no step")?.request().await?;
        turn.add_input("from the new loop");
        Ok(turn.step().await.map(drop)?)
    })?;
    assert!(run.await?.is_completed());
    assert_eq!(transcript(&agent).await?, ["a", "slow()", "-> slow", "slow", "from the new loop"]);
    Ok(())
}
