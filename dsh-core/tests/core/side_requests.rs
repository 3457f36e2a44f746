//! Requests beside the conversation.

use dsh_core::prelude::*;
use dsh_core::session::Usage;
use dsh_core::testing::{ScriptedModel, assert_logged, call, say};

use crate::support::*;

#[tokio::test]
async fn a_side_request_is_logged_and_stays_out_of_the_history() -> Result<()> {
    let Rig { harness, agent, model } = Rig::new(echo()).await?;
    agent.run("a").await?;
    let side = agent.local().unwrap().side("title").system("Be brief.").history(0..1);
    assert_eq!(side.message("name it").await?.text(), "re: name it");
    let sent = &model.requests()[1];
    assert_eq!(Vec::from_iter(sent.messages().map(line)), ["a", "name it"]);
    assert_eq!((&*sent.header().system, tool_names(sent)), ("Be brief.", vec![]));
    assert_eq!(transcript(&agent).await?, ["a", "re: a"]);
    assert_logged(&harness, &model).await;
    Ok(())
}

#[tokio::test]
async fn a_malformed_side_request_is_not_sent() -> Result<()> {
    let Rig { agent, model, .. } = Rig::scripted([call("noop", "{}"), say("ok")]).await?;
    agent.run("a").await?;
    let side = || agent.local().unwrap().side("title");
    assert_fails(side().history(0..2).await, "parts a call");
    assert_fails(side().history(0..9).await, "past");
    assert_fails(side().history(0..0).await, "no message");
    assert_fails(side().model("tiny").await, "provider/model");
    assert_eq!(model.requests().len(), 2);
    Ok(())
}

#[tokio::test]
async fn a_committed_draft_is_streamed_run_and_counted_once() -> Result<()> {
    async fn second_draft(turn: &mut Turn) -> Result<()> {
        let mut step = turn.step().await?.ok_or("no step")?;
        let (_, draft) = tokio::try_join!(step.side("draft"), step.side("draft"))?;
        let reply = step.commit(draft.clone())?;
        assert_fails(step.commit(draft), "one reply");
        step.call_tools(&reply).await?;
        Ok(())
    }
    let model =
        ScriptedModel::new([say("no").usage(1, 1), say("so ").call("noop", "{}").usage(2, 2)]);
    let harness = start(&model).await?;
    let agent = harness.agent(MODEL).tool(noop).run_loop(second_draft).create().await?;
    let run = agent.run("a").start().await?;
    let events = events(agent.attach(run.id().clone())).await;
    assert_eq!(run.await?.usage, Usage::new(3, 3));
    let texts = events.iter().filter(|event| matches!(event, RunEvent::Text { .. }));
    assert_eq!(Vec::from_iter(texts), [&RunEvent::Text { text: "so ".into() }]);
    assert_eq!(transcript(&agent).await?, ["a", "so noop()", "-> done"]);
    assert_logged(&harness, &model).await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn disposal_ends_a_side_request() -> Result<()> {
    let Rig { agent, .. } = Rig::new(echo()).await?;
    let side = tokio::spawn(agent.local().unwrap().side("title").message("hang").into_future());
    settle().await;
    agent.dispose().await?;
    assert_fails(side.await?, "cancelled");
    Ok(())
}
