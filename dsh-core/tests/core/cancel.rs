//! Cancelling one run, or all that an agent does.

use dsh_core::agent::Cancel;
use dsh_core::prelude::*;
use dsh_core::session::LogEvent;
use dsh_core::session::event::{CancelCause, Finish};
use dsh_core::testing::{ScriptedReply, say};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn cancel_while_streaming_keeps_the_text_and_drops_the_calls() -> Result<()> {
    let Rig { agent, .. } =
        Rig::scripted([say("so far").think("hm").call("noop", "{").hang()]).await?;
    let mut run = under_way(&agent, "a").await?;
    run.cancel();
    let outcome = run.await?;
    assert_eq!((outcome.reason, &*outcome.reply.unwrap().reasoning()), (BY_USER, "hm"));
    assert_eq!(transcript(&agent).await?, ["a", "so far"]);
    let finish = agent.log().await?.records().find_map(|record| match &record.event {
        LogEvent::AssistantMessage(reply) => Some(reply.finish),
        _ => None,
    });
    assert_eq!(finish, Some(Finish::Interrupted));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn cancel_before_anything_is_streamed_leaves_no_reply() -> Result<()> {
    let Rig { agent, .. } = Rig::scripted([ScriptedReply::default().hang()]).await?;
    let run = under_way(&agent, "a").await?;
    agent.cancel().await?;
    assert_eq!(run.await?.reply, None);
    assert_eq!(transcript(&agent).await?, ["a"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn cancelling_a_run_affects_no_other() -> Result<()> {
    let Rig { agent, .. } = Rig::new(echo()).await?;
    let mut finished = under_way(&agent, "a").await?;
    let (mut running, mut queued) =
        (under_way(&agent, "hang").await?, under_way(&agent, "b").await?);
    let (kept, mut unsent) = (under_way(&agent, "c").await?, agent.run("d"));
    for run in [&mut finished, &mut queued, &mut unsent] {
        run.cancel();
    }
    assert_eq!([queued.await?.reason, unsent.await?.reason], [BY_USER, BY_USER]);
    settle().await;
    assert_eq!(endings(&agent.log().await?), [EndReason::Completed]);
    running.cancel();
    assert!(finished.await?.is_completed() && kept.await?.is_completed());
    assert_eq!(transcript(&agent).await?, ["a", "re: a", "hang", "so far", "c", "re: c"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn cancelling_the_agent_clears_its_inbox_and_spares_later_input() -> Result<()> {
    let Rig { agent, .. } = Rig::new(echo()).await?;
    let (running, queued) = (under_way(&agent, "hang").await?, under_way(&agent, "b").await?);
    agent.inject("note").await?;
    agent.cancel().await?;
    let later = agent.steer("c").await?;
    assert_eq!([running.await?.reason, queued.await?.reason], [BY_USER, BY_USER]);
    assert!(agent.attach(later).await?.is_completed());
    assert_eq!(transcript(&agent).await?, ["hang", "so far", "c", "re: c"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_cancel_can_keep_the_inbox_and_its_first_cause_is_logged() -> Result<()> {
    let Rig { agent, .. } = Rig::new(echo()).await?;
    let (_running, queued) = (under_way(&agent, "hang").await?, under_way(&agent, "b").await?);
    agent.cancel_with(Cancel::by(CancelCause::Hook).keep_inbox()).await?;
    agent.cancel_with(Cancel::by(CancelCause::Parent).keep_inbox()).await?;
    queued.await?;
    let by_hook = EndReason::Cancelled { cause: CancelCause::Hook };
    assert_eq!(endings(&agent.log().await?), [by_hook, EndReason::Completed]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn claimed_input_returns_unless_it_is_what_was_cancelled() -> Result<()> {
    let rig = Rig::new(echo()).await?;
    let (agent, _held) = (&rig.agent, hold_steps(rig.ctx()));
    agent.inject("note").await?;
    under_way(agent, "a").await?.cancel();
    agent.idle().await?;
    assert_eq!(waiting(agent).await?, ["note"]);

    let run = under_way(agent, "b").await?;
    agent.cancel_with(Cancel::by(CancelCause::User).keep_inbox()).await?;
    run.await?;
    assert_eq!(waiting(agent).await?, ["note", "b"]);

    drop(under_way(agent, "c").await?);
    agent.cancel().await?;
    agent.idle().await?;
    assert_eq!(waiting(agent).await?, [""; 0]);
    Ok(())
}
