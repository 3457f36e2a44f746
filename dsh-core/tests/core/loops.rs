//! Loops that users write.

use dsh_core::prelude::*;
use dsh_core::session::LogEvent;
use dsh_core::testing::{ScriptedModel, call, say};
use dsh_core::turn::{IntoLoop, Loop, PreStep};

use crate::support::*;

async fn with_loop(model: ScriptedModel, body: impl IntoLoop) -> Result<Rig> {
    let harness = start(&model).await?;
    let agent = harness.agent(MODEL).tool(noop).run_loop(body).create().await?;
    Ok(Rig { harness, agent, model })
}

#[tokio::test]
async fn a_loop_adds_input_and_picks_the_model_and_tools_of_one_step() -> Result<()> {
    async fn plan_first(turn: &mut Turn) -> Result<()> {
        while let Some(mut step) = turn.step().await? {
            let planning = step.number().step == 1;
            if planning {
                step.use_model("scripted/planner")?;
                step.use_tools(&[]);
            }
            step.request().await?;
            if planning {
                turn.add_input("do it");
            }
        }
        Ok(())
    }
    let Rig { agent, model, .. } =
        with_loop(echo(), Loop::new("plan", plan_first).version(3)).await?;
    assert_eq!(agent.run("a").await?.text(), "re: do it");
    let requests = model.requests();
    let seen = requests.iter().map(|sent| (sent.header().settings.model.model(), tool_names(sent)));
    assert_eq!(Vec::from_iter(seen), [("planner", vec![]), ("model", vec!["noop"])]);
    let logged = agent.log().await?.records().find_map(|record| match &record.event {
        LogEvent::TurnStart(start) => Some((start.loop_name.clone(), start.loop_version)),
        _ => None,
    });
    assert_eq!(logged, Some(("plan".into(), 3)));
    Ok(())
}

#[tokio::test]
async fn a_closure_that_opens_no_step_has_dealt_with_its_prompt() -> Result<()> {
    let notes = Notes::default();
    let seen = notes.clone();
    let note_only = async move |turn: &mut Turn| {
        seen.add(turn.prompt().unwrap().text());
        Ok(())
    };
    let Rig { agent, .. } = with_loop(echo(), note_only).await?;
    agent.inject("note").await?;
    assert!(agent.run("a").await?.is_completed() && agent.run("b").await?.is_completed());
    assert_eq!(notes.take(), ["a", "b"]);
    assert_eq!(waiting(&agent).await?, ["note"]);
    Ok(())
}

#[tokio::test]
async fn an_error_or_a_panic_closes_what_is_open_and_the_agent_goes_on() -> Result<()> {
    async fn fragile(turn: &mut Turn) -> Result<()> {
        turn.step().await?.ok_or("no step")?.request().await?;
        match turn.number() {
            1 => Err("gave up".into()),
            2 => panic!("blew up"),
            _ => Ok(()),
        }
    }
    let model = ScriptedModel::from_fn(|_| call("noop", "{}"));
    let Rig { agent, .. } = with_loop(model, fragile).await?;
    assert_fails(agent.run("a").await, "gave up");
    assert_fails(agent.run("b").await, "blew up");
    assert!(agent.run("c").await?.is_completed());
    assert_eq!(agent.history().await?.len(), 9);
    assert_whole(&agent.log().await?);
    Ok(())
}

#[tokio::test]
async fn calls_that_a_loop_skips_are_answered_before_the_next_request() -> Result<()> {
    let skip = async |turn: &mut Turn| {
        while let Some(mut step) = turn.step().await? {
            step.request().await?;
        }
        Ok(())
    };
    let rig = with_loop(ScriptedModel::new([call("noop", "{}"), say("oh")]), skip).await?;
    rig.agent.run("a").await?;
    assert_eq!(transcript(&rig.agent).await?, ["a", "noop()", "-> error", "oh"]);
    Ok(())
}

#[tokio::test]
async fn a_step_has_one_reply_whose_calls_run_once() -> Result<()> {
    let greedy = async |turn: &mut Turn| {
        let mut step = turn.step().await?.unwrap();
        let reply = step.request().await?;
        assert_fails(step.request().await, "one reply");
        assert_eq!(step.call_tools(&reply).await?.len(), 1);
        assert_eq!(step.call_tools(&reply).await?.len(), 0);
        assert_fails(turn.step().await?.unwrap().call_tools(&reply).await, "this step's");
        Ok(())
    };
    let rig = with_loop(ScriptedModel::new([call("noop", "{}")]), greedy).await?;
    rig.agent.run("a").await?;
    assert_eq!(transcript(&rig.agent).await?, ["a", "noop()", "-> done"]);
    Ok(())
}

#[tokio::test]
async fn a_loops_own_input_survives_a_step_that_failed_to_open() -> Result<()> {
    let persistent = async |turn: &mut Turn| {
        turn.add_input("hint");
        assert_fails(turn.step().await, "hiccup");
        turn.step().await?.unwrap().request().await?;
        Ok(())
    };
    let rig = with_loop(echo(), persistent).await?;
    rig.ctx().listen().once().on(|_: PreStep, _: Next<PreStep>| async { Err("hiccup".into()) });
    rig.agent.run("a").await?;
    assert_eq!(transcript(&rig.agent).await?, ["a", "hint", "re: hint"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_loop_that_is_unloaded_mid_request_fails_its_turn() -> Result<()> {
    let harness = Harness::builder().plugin(echo()).without("default_loop").start().await?;
    let plugin = harness.context().plugin(dsh_core::plugins::default_loop);
    let agent = harness.agent(MODEL).create().await?;
    let run = under_way(&agent, "hang").await?;
    plugin.dispose().await?;
    assert_fails(run.await, "the loop");
    harness.context().plugin(dsh_core::plugins::default_loop).ready().await?;
    agent.run("b").await?;
    assert_eq!(transcript(&agent).await?, ["hang", "b", "re: b"]);
    Ok(())
}
