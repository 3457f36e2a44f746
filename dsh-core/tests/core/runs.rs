//! A prompt's own handle.

use dsh_core::prelude::*;
use dsh_core::session::Usage;
use dsh_core::testing::{ScriptedModel, call, say};

use crate::support::*;

#[derive(serde::Serialize, serde::Deserialize)]
struct Asker(String);

impl PromptValue for Asker {
    const NAME: &'static str = "asker";
}

#[tokio::test]
async fn two_prompts_at_once_each_get_their_own_outcome() -> Result<()> {
    let script = [call("noop", "{}").usage(1, 2), say("one").usage(3, 4), say("two").usage(5, 6)];
    let Rig { agent, .. } = Rig::scripted(script).await?;
    let (a, b) = tokio::try_join!(agent.run("a"), agent.run("b"))?;
    assert_eq!((&*a.text(), a.steps, a.usage), ("one", 2, Usage::new(4, 6)));
    assert_eq!((&*b.text(), b.steps, b.usage), ("two", 1, Usage::new(5, 6)));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn quick_stalled_and_late_consumers_get_the_same_events() -> Result<()> {
    let rig = Rig::scripted([call("noop", "{}").think("hm"), say("all done")]).await?;
    // Pauses between chunks, so that the quick consumer reads deltas before they are logged.
    rig.ctx().on(|event, next: Next<dsh_core::model::LlmStream>| async move {
        let paced = futures_util::StreamExt::then(next.run(event).await?, |chunk| async {
            settle().await;
            chunk
        });
        Ok(Box::pin(paced) as dsh_core::model::ChunkStream)
    });
    let mut stalled = rig.agent.run("a");
    let (id, first) = (stalled.id().clone(), stalled.next().await);
    let quick = events(rig.agent.attach(id.clone())).await;
    assert_eq!(Vec::from_iter(first.into_iter().chain(events(stalled).await)), quick);
    assert_eq!(events(rig.agent.attach(id)).await, quick);

    let json = serde_json::to_value(&quick)?;
    let types = json.as_array().unwrap().iter().map(|event| event["type"].as_str().unwrap());
    let expected =
        ["step", "reasoning", "tool-call", "tool-result", "step", "text", "text", "finished"];
    assert_eq!(Vec::from_iter(types), expected);
    assert_eq!(serde_json::from_value::<Vec<RunEvent>>(json)?, quick);
    Ok(())
}

#[tokio::test]
async fn a_waiting_run_streams_nothing_of_other_turns() -> Result<()> {
    let Rig { agent, .. } = Rig::scripted([say("one"), say("two")]).await?;
    agent.follow_up("a").await?;
    let events = events(agent.run("b")).await;
    let [RunEvent::Step(step), RunEvent::Text { text }, RunEvent::Finished(_)] = &events[..] else {
        panic!("{events:?}");
    };
    assert_eq!((step.turn, text.as_str()), (2, "two"));
    Ok(())
}

#[tokio::test]
async fn a_dropped_run_goes_on_and_can_be_attached() -> Result<()> {
    let Rig { agent, .. } = Rig::new(echo()).await?;
    let id = agent.run("a").id().clone();
    assert_eq!(agent.attach(id).await?.text(), "re: a");
    assert_fails(agent.attach("unknown").await, "no prompt `unknown`");
    Ok(())
}

#[tokio::test]
async fn a_value_reaches_only_its_own_turn_and_never_the_model() -> Result<()> {
    /// Says who asks.
    #[tool]
    async fn who(call: Call) -> Result<String> {
        Ok(call.value::<Asker>()?.map_or(0, |Asker(name)| name.len()).to_string())
    }
    let model = ScriptedModel::new([call("who", "{}"), say("."), call("who", "{}"), say(".")]);
    let agent = start(&model).await?.agent(MODEL).tool(who).create().await?;
    agent.run("a").with(Asker("secret".into())).await?;
    agent.inject(Prompt::new("note").with(Asker("secret".into()))).await?;
    agent.run("b").await?;
    let expected = ["a", "who()", "-> 6", ".", "b", "who()", "-> 0", "."];
    assert_eq!(transcript(&agent).await?, expected);
    assert!(!serde_json::to_string(&model.requests())?.contains("secret"));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_value_that_comes_too_late_stops_the_run() -> Result<()> {
    let Rig { agent, .. } = Rig::new(echo()).await?;
    assert_fails(under_way(&agent, "hang").await?.with(Asker("ada".into())).await, "came after");
    agent.idle().await?;
    assert_eq!(endings(&agent.log().await?), [BY_USER]);
    Ok(())
}
