//! A step's request, from its header to its reply.

use std::collections::HashSet;
use std::time::Duration;

use dsh_core::model::{ChooseSettings, Chunk, LlmStream, RequestError, Retry};
use dsh_core::prelude::*;
use dsh_core::session::event::HeaderReason::{self, Change, Initial, Resume};
use dsh_core::session::{ErrorCode, Failure, Log, LogEvent};
use dsh_core::testing::{ScriptedModel, ScriptedReply, assert_logged, call, fail, say};

use crate::support::*;

fn headers(log: &Log) -> Vec<HeaderReason> {
    let reasons = log.records().filter_map(|record| match &record.event {
        LogEvent::RequestHeader(change) => Some(change.reason),
        _ => None,
    });
    reasons.collect()
}

fn models_asked(model: &ScriptedModel) -> Vec<String> {
    model.requests().iter().map(|sent| sent.header().settings.model.model().to_owned()).collect()
}

#[tokio::test]
async fn a_header_is_logged_at_first_on_a_change_and_on_resume() -> Result<()> {
    let Rig { harness, agent, model } = Rig::new(echo()).await?;
    agent.run("a").await?;
    agent.run("b").await?;
    let tools = harness.context().get::<dsh_core::tool::Tools>().unwrap();
    tools.register(harness.context(), named_tool("new"))?;
    agent.run("c").await?;
    agent.dispose().await?;
    let agent = harness.agent(MODEL).tool(noop).open(agent.id()).await?;
    agent.run("d").await?;
    agent.run("e").await?;
    let log = agent.log().await?;
    assert_eq!(headers(&log), [Initial, Change, Resume]);
    assert_eq!(kinds(&log).iter().filter(|kind| **kind == "request/context").count(), 1);
    assert_logged(&harness, &model).await;
    Ok(())
}

#[tokio::test]
async fn chosen_settings_carry_over_to_the_rest_of_the_turn() -> Result<()> {
    let rig = Rig::scripted([call("noop", "{}"), say("one"), say("two")]).await?;
    rig.ctx().listen().once().on(|mut event: ChooseSettings, _: Next<ChooseSettings>| async {
        event.settings.model = "scripted/big".parse()?;
        Ok(event.settings)
    });
    rig.agent.run("a").await?;
    rig.agent.run("b").await?;
    assert_eq!(models_asked(&rig.model), ["big", "big", "model"]);
    Ok(())
}

#[tokio::test]
async fn a_request_that_no_longer_equals_the_log_is_not_sent() -> Result<()> {
    let rig = Rig::new(echo()).await?;
    rig.ctx().listen().once().on(|event: LlmStream, next: Next<LlmStream>| async {
        event.agent().session().append(Message::user("slipped in"))?;
        next.run(event).await
    });
    assert_eq!(rig.agent.run("a").await.unwrap_err().code, ErrorCode::UnloggedRequest);
    assert_eq!(rig.model.requests().len(), 0);
    assert!(rig.agent.run("b").await?.is_completed());
    Ok(())
}

#[tokio::test]
async fn a_retry_stays_in_its_step_and_retracts_what_was_streamed() -> Result<()> {
    let rig = Rig::scripted([say("wrong").fail(ErrorCode::Server, "oops"), say("right")]).await?;
    rig.ctx().on(|_: RequestError| async { Ok(Some(Retry::Same)) });
    let events = events(rig.agent.run("a")).await;
    let expected = [
        RunEvent::Text { text: "wrong".into() },
        RunEvent::Retracted { failure: Failure::new(ErrorCode::Server, "oops") },
        RunEvent::Text { text: "right".into() },
    ];
    assert_eq!(events[1..events.len() - 1], expected);
    assert_eq!(transcript(&rig.agent).await?, ["a", "right"]);
    assert_logged(&rig.harness, &rig.model).await;
    Ok(())
}

#[tokio::test]
async fn a_fallback_model_serves_one_request() -> Result<()> {
    let rig =
        Rig::scripted([fail(ErrorCode::Server, "down"), call("noop", "{}"), say("ok")]).await?;
    rig.ctx().on(|_: RequestError| async { Ok(Some(Retry::With("scripted/spare".parse()?))) });
    rig.agent.run("a").await?;
    assert_eq!(models_asked(&rig.model), ["model", "spare", "model"]);
    Ok(())
}

#[tokio::test]
async fn a_listener_cannot_retry_for_ever() -> Result<()> {
    let rig = Rig::new(ScriptedModel::from_fn(|_| fail(ErrorCode::Server, "down"))).await?;
    rig.ctx().on(|_: RequestError| async { Ok(Some(Retry::Same)) });
    assert_fails(rig.agent.run("a").await, "down");
    assert_eq!(rig.model.requests().len(), 100);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn cancel_ends_the_wait_before_a_retry() -> Result<()> {
    let rig = Rig::scripted([fail(ErrorCode::RateLimit, "slow down")]).await?;
    rig.ctx().on(|_: RequestError| std::future::pending());
    let mut run = under_way(&rig.agent, "a").await?;
    run.cancel();
    assert_eq!(tokio::time::timeout(Duration::from_millis(1), run).await??.reason, BY_USER);
    Ok(())
}

#[tokio::test]
async fn a_missing_adapter_is_explained_and_the_agent_stays_usable() -> Result<()> {
    let harness = Harness::builder().start().await?;
    let agent = harness.agent(MODEL).create().await?;
    assert_fails(agent.run("a").await, "mount a model plugin");
    harness.context().plugin(echo().provider("other")).ready().await?;
    let failure = agent.run("b").await.unwrap_err();
    assert_eq!((failure.code, failure.message.ends_with("other")), (ErrorCode::NoAdapter, true));
    harness.context().plugin(echo()).ready().await?;
    assert_eq!(agent.run("c").await?.text(), "re: c");
    Ok(())
}

#[tokio::test]
async fn an_adapter_that_panics_or_says_nothing_fails_only_that_turn() -> Result<()> {
    let model = ScriptedModel::from_fn(|request| match last_text(request).as_str() {
        "panic" => panic!("bad adapter"),
        "nothing" => ScriptedReply::default(),
        _ => say("ok"),
    });
    let Rig { agent, .. } = Rig::new(model).await?;
    assert_fails(agent.run("panic").await, "bad adapter");
    assert_eq!(agent.run("nothing").await.unwrap_err().code, ErrorCode::EmptyResponse);
    assert_eq!(agent.run("a").await?.text(), "ok");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_adapter_that_is_unloaded_mid_request_fails_it() -> Result<()> {
    let harness = Harness::builder().start().await?;
    let plugin = harness.context().plugin(echo());
    let agent = harness.agent(MODEL).create().await?;
    let run = under_way(&agent, "hang").await?;
    plugin.dispose().await?;
    assert_fails(run.await, "the model adapter");
    assert_eq!(transcript(&agent).await?, ["hang"]);
    Ok(())
}

#[tokio::test]
async fn missing_and_repeated_call_ids_are_made_unique() -> Result<()> {
    let calls = |ids: &[&str]| {
        (0..).zip(ids).fold(ScriptedReply::default(), |reply, (index, id)| {
            let (id, name, arguments) = (id.to_string(), "noop".into(), String::new());
            reply.chunk(Chunk::ToolCall { index, id, name, arguments })
        })
    };
    let script = [calls(&["x", "x", "", "dsh000000"]), calls(&["x", "", "y"]), say("ok")];
    let Rig { agent, .. } = Rig::scripted(script).await?;
    agent.run("a").await?;
    let log = agent.log().await?;
    let calls = log.history().iter().flat_map(|message| message.tool_calls());
    let ids: Vec<_> = calls.map(|call| call.id.as_str()).collect();
    assert_eq!((ids[0], ids[6]), ("x", "y"));
    assert_eq!(ids.iter().filter(|id| !id.is_empty()).collect::<HashSet<_>>().len(), 7);
    assert_whole(&log);
    Ok(())
}
