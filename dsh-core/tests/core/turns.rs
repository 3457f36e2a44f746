//! The protocol of a turn, under the default loop.

use dsh_core::agent::StatusChanged;
use dsh_core::model::{ChooseSettings, LlmStream};
use dsh_core::prelude::*;
use dsh_core::session::Appended;
use dsh_core::system_prompt::Assemble;
use dsh_core::testing::{ScriptedModel, call, say};
use dsh_core::turn::{Admission, PreStep, TurnStopping};

use crate::support::*;

fn reject_bad_input(ctx: &Context) {
    ctx.on(|event: PreStep, next: Next<PreStep>| async move {
        if event.messages.iter().any(|message| message.text() == "bad") {
            return Ok(Admission::Reject("rude".into()));
        }
        next.run(event).await
    });
}

#[tokio::test]
async fn events_come_in_the_order_of_the_protocol() -> Result<()> {
    let rig = Rig::scripted([call("noop", "{}"), say("ok")]).await?;
    let (ctx, notes) = (rig.ctx(), Notes::default());
    macro_rules! note {
        ($($event:ident)*) => {$(
            let seen = notes.clone();
            ctx.on(|event: $event, next: Next<$event>| async move {
                seen.add(stringify!($event));
                next.run(event).await
            });
        )*};
    }
    note!(Assemble PreStep ChooseSettings LlmStream);
    let [logged, status, stopping] = std::array::from_fn(|_| notes.clone());
    ctx.on(move |event: &Appended| logged.add(event.record.event.kind()));
    ctx.on(move |event: &StatusChanged| status.add(format!("{:?}", event.status)));
    ctx.on(|_: TurnStopping| async move {
        stopping.add("TurnStopping");
        Ok(None)
    });
    rig.agent.run("a").await?;
    rig.agent.idle().await?;
    let expected = "inbox/added Running turn/start inbox/claimed \
        Assemble PreStep step/start user/message ChooseSettings request/header request/context \
        LlmStream assistant/chunk assistant/message tool/call tool/result step/end \
        Assemble PreStep step/start ChooseSettings LlmStream assistant/chunk assistant/message \
        step/end TurnStopping turn/end Idle";
    assert_eq!(notes.take().join(" "), expected);
    Ok(())
}

#[tokio::test]
async fn a_reply_that_is_cut_off_loses_its_calls_and_ends_the_turn() -> Result<()> {
    let Rig { agent, .. } = Rig::scripted([say("half").call("noop", "{").cut_off()]).await?;
    assert_eq!(agent.run("a").await?.reason, EndReason::MaxTokens);
    assert_eq!(transcript(&agent).await?, ["a", "half"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_last_step_alone_decides_the_outcome() -> Result<()> {
    let rig = Rig::scripted([call("noop", "{").cut_off(), say("whole")]).await?;
    let release = hold_steps(rig.ctx());
    let run = under_way(&rig.agent, "a").await?;
    rig.agent.inject("go on").await?;
    release.cancel();
    assert_eq!(run.await?.reason, EndReason::Completed);
    assert_eq!(transcript(&rig.agent).await?, ["a", "go on", "whole"]);
    Ok(())
}

#[tokio::test]
async fn a_listener_rewrites_what_enters_a_step() -> Result<()> {
    let rig = Rig::new(echo()).await?;
    rig.ctx().on(|_: PreStep, _: Next<PreStep>| async { Ok(Admission::Enter(vec!["b".into()])) });
    rig.agent.run("a").await?;
    assert_eq!(transcript(&rig.agent).await?, ["b", "re: b"]);
    assert_eq!(waiting(&rig.agent).await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn an_emptied_first_step_completes_the_turn_without_the_model() -> Result<()> {
    let rig = Rig::new(echo()).await?;
    rig.ctx().on(|_: PreStep, _: Next<PreStep>| async { Ok(Admission::Enter(Vec::new())) });
    assert!(rig.agent.run("a").await?.is_completed());
    let expected = ["inbox/added", "turn/start", "inbox/claimed", "inbox/removed", "turn/end"];
    assert_eq!(kinds(&rig.agent.log().await?), expected);
    Ok(())
}

#[tokio::test]
async fn a_rejected_prompt_is_handed_back_and_other_input_returns() -> Result<()> {
    let rig = Rig::new(echo()).await?;
    reject_bad_input(rig.ctx());
    rig.agent.inject("note").await?;
    let outcome = rig.agent.run("bad").await?;
    assert_eq!(outcome.reason, EndReason::Blocked { reason: "rude".into() });
    assert_eq!((outcome.steps, &*outcome.refused.unwrap().text()), (0, "bad"));
    assert_eq!(waiting(&rig.agent).await?, ["note"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn rejected_steering_is_handed_back_and_does_not_block_later_prompts() -> Result<()> {
    let rig = Rig::new(echo()).await?;
    reject_bad_input(rig.ctx());
    let release = hold_steps(rig.ctx());
    let run = under_way(&rig.agent, "a").await?;
    rig.agent.inject("note").await?;
    let steered = rig.agent.attach(rig.agent.steer("bad").await?);
    release.cancel();
    assert_eq!(run.await?.refused, None);
    assert_eq!(rig.agent.run("b").await?.reason, EndReason::Completed);
    assert_eq!(steered.await?.refused.unwrap().text(), "bad");
    assert_eq!(transcript(&rig.agent).await?, ["a", "re: a", "note", "b", "re: b"]);
    Ok(())
}

#[tokio::test]
async fn steering_as_the_turn_stops_forces_steps_up_to_a_cap() -> Result<()> {
    let rig = Rig::new(echo()).await?;
    rig.ctx().on(|event: TurnStopping| async move {
        event.agent.steer("more").await?;
        Ok(None)
    });
    let outcome = rig.agent.run("a").await?;
    assert_eq!(outcome.steps, 9);
    rig.agent.idle().await?;
    let capped = EndReason::Limit { limit: "continuations".into() };
    assert_eq!(endings(&rig.agent.log().await?), [capped]);
    Ok(())
}

#[tokio::test]
async fn the_step_limit_ends_only_a_turn_that_needs_more() -> Result<()> {
    let busy = || call("noop", "{}");
    let harness = start(&ScriptedModel::new([busy(), busy(), busy(), say("ok")])).await?;
    let agent = harness.agent(MODEL).tool(noop).limits(|limits| limits.steps = 2).create().await?;
    let (a, b) = (agent.run("a").await?, agent.run("b").await?);
    assert_eq!((a.reason, a.steps), (EndReason::Limit { limit: "steps".into() }, 2));
    assert_eq!((b.reason, b.steps), (EndReason::Completed, 2));
    assert_whole(&agent.log().await?);
    Ok(())
}
