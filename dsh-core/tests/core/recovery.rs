//! Turns that go on after a crash.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use dsh_core::model::{ChooseSettings, LlmStream};
use dsh_core::prelude::*;
use dsh_core::session::{ErrorCode, Log};
use dsh_core::system_prompt::Assemble;
use dsh_core::testing::{ScriptedModel, assert_logged, call, fail, say};
use dsh_core::tool::Finished;
use dsh_core::turn::{Admission, IntoLoop, Loop, PreStep};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use crate::support::*;

const UNKNOWN: &str = "the outcome of this call is unknown";

async fn recorded(model: &ScriptedModel, tool: Tool, body: Option<Loop>) -> Result<Log> {
    let agent = open(&Disk::default(), model, tool, body).await?.agent;
    agent.run("go").await?;
    Ok(agent.log().await?)
}

async fn open(disk: &Disk, model: &ScriptedModel, tool: Tool, body: Option<Loop>) -> Result<Rig> {
    let harness = disk.start(model).await?;
    let agent =
        body.into_iter().fold(harness.agent(MODEL).tool(tool), |it, body| it.run_loop(body));
    Ok(Rig { agent: agent.open("a").await?, harness, model: model.clone() })
}

#[tokio::test]
async fn a_dispatched_call_runs_again_only_if_both_builds_say_that_is_safe() -> Result<()> {
    type Policy = fn(Tool) -> Tool;
    let (plain, model): (Policy, _) = (|tool| tool, calling(call("t", "")));
    let cases: [(Policy, Policy, bool); 6] = [
        (plain, plain, false),
        (plain, Tool::idempotent, false),
        (Tool::idempotent, plain, false),
        (Tool::idempotent, Tool::idempotent, true),
        (Tool::read_only, Tool::read_only, true),
        (Tool::resumable, Tool::resumable, true),
    ];
    for (number, (then, now, runs)) in cases.into_iter().enumerate() {
        let keys = Notes::default();
        let seen = keys.clone();
        let tool = Tool::new("t", "", move |_: NoArgs, call: Call| async move {
            seen.add(call.idempotency_key());
            Ok("ran")
        });
        let log = recorded(&model, then(tool.clone()), None).await?;
        let (first, disk) = (keys.take(), Disk::cut_after(&log, "tool/call").await?);
        let answer = open(&disk, &model, now(tool), None).await?.agent.proceed().await?.text();
        assert_eq!((answer == "ran", answer.contains(UNKNOWN)), (runs, !runs), "case {number}");
        assert_eq!(keys.take(), if runs { first } else { vec![] }, "case {number}");
    }
    Ok(())
}

#[tokio::test]
async fn a_tool_that_kills_its_process_is_given_up_on() -> Result<()> {
    let (ran, model) = (Notes::default(), calling(call("t", "")));
    let log = recorded(&model, ran.tool("t").idempotent(), None).await?;
    let mut disk = Disk::cut_after(&log, "tool/call").await?;
    for _ in 0..3 {
        let agent = open(&disk, &model, ran.tool("t").idempotent(), None).await?.agent;
        assert_eq!(agent.proceed().await?.text(), "t");
        disk = Disk::cut_after(&agent.log().await?, "tool/start").await?;
    }
    let agent = open(&disk, &model, ran.tool("t").idempotent(), None).await?.agent;
    assert!(agent.proceed().await?.text().contains(UNKNOWN));
    assert_eq!(ran.take().len(), 4);
    Ok(())
}

#[tokio::test]
async fn a_denial_of_a_call_that_may_have_run_does_not_say_that_it_did_not() -> Result<()> {
    let (tool, model) = (named_tool("t").idempotent(), calling(call("t", "")));
    let disk = Disk::cut_after(&recorded(&model, tool.clone(), None).await?, "tool/call").await?;
    let rig = open(&disk, &model, tool, None).await?;
    rig.ctx().on(|_: PreExecute| async { Ok(Verdict::deny("no")) });
    assert!(rig.agent.proceed().await?.text().contains(UNKNOWN));
    Ok(())
}

#[tokio::test]
async fn streamed_text_stays_in_the_log_and_is_taken_back_from_the_run() -> Result<()> {
    let log = recorded(&echo(), noop(), None).await?;
    let rig = open(&Disk::cut_after(&log, "assistant/chunk").await?, &echo(), noop(), None).await?;
    let seen = events(rig.agent.proceed()).await;
    assert!(
        matches!(&seen[0], RunEvent::Retracted { failure } if failure.code == ErrorCode::Interrupted)
    );
    assert_eq!(transcript(&rig.agent).await?, ["go", "re: go"]);
    assert_eq!(count(&rig.harness.read_session("a").await?, "assistant/chunk"), 2);
    assert_logged(&rig.harness, &rig.model).await;
    Ok(())
}

#[tokio::test]
async fn replay_fires_no_listener_and_sees_the_history_as_it_was() -> Result<()> {
    let (notes, model) =
        (Notes::default(), || ScriptedModel::new([call("t", ""), call("t", ""), say("end")]));
    let seen = notes.clone();
    let body = async move |turn: &mut Turn| {
        seen.add(turn.history().len());
        while let Some(mut step) = turn.step().await? {
            seen.add(step.history().len());
            let reply = step.request().await?;
            seen.add(step.history().len());
            let results = step.call_tools(&reply).await?.len();
            seen.add(format!("{} after {results}", step.history().len()));
        }
        Ok(())
    };
    let log = recorded(&model(), named_tool("t"), Some(body.clone().into_loop())).await?;
    let first = notes.take();
    let disk = Disk::cut_after(&log, "assistant/message").await?;
    let rig = open(&disk, &model(), named_tool("t"), Some(body.into_loop())).await?;
    let (fired, on_result) = (notes.clone(), notes.clone());
    rig.ctx().on(move |event: PreStep, next: Next<PreStep>| {
        fired.add("pre-step");
        next.run(event)
    });
    rig.ctx().on(move |_: &Finished| on_result.add("result"));
    assert_eq!(rig.agent.proceed().await?.text(), "end");
    assert_eq!((notes.take(), rig.model.requests().len()), (first, 0));
    Ok(())
}

#[tokio::test]
async fn memos_side_requests_and_errors_come_back_as_they_were() -> Result<()> {
    let (notes, rolls) = (Notes::default(), Arc::new(AtomicU32::new(0)));
    let seen = notes.clone();
    let body = async move |turn: &mut Turn| {
        let roll = || async { Ok(rolls.fetch_add(1, SeqCst)) };
        seen.add(turn.memo("roll", roll()).await? + 10 * turn.memo("roll", roll()).await?);
        seen.add(format!("{:?}", turn.memo::<u8>("fails", async { Err("no luck".into()) }).await));
        seen.add(format!("{:?}", turn.memo("nan", async { Ok(f64::NAN) }).await.is_err()));
        let mut step = turn.step().await?.ok_or("no step")?;
        seen.add(format!("{:?}", step.side("fails").await.map(drop)));
        seen.add(step.side("works").await?.text());
        seen.add(format!("{:?}", step.request().await.map(drop)));
        seen.add(step.request().await?.text());
        seen.add(turn.step().await?.is_none());
        seen.add(turn.memo("roll", roll()).await?);
        Ok(())
    };
    let script =
        [fail(ErrorCode::Quota, "one"), say("two"), fail(ErrorCode::Quota, "three"), say("four")];
    let log = recorded(&ScriptedModel::new(script), noop(), Some(body.clone().into_loop())).await?;
    let first = notes.take();
    let disk = Disk::cut_after(&log, "turn/memo").await?;
    let rig = open(&disk, &ScriptedModel::new([]), noop(), Some(body.into_loop())).await?;
    assert!(rig.agent.proceed().await?.is_completed());
    assert_eq!((notes.take(), kinds(&rig.agent.log().await?)), (first, kinds(&log)));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn overlapping_requests_come_back_in_the_order_in_which_they_finished() -> Result<()> {
    let notes = Notes::default();
    let seen = notes.clone();
    let body = async move |turn: &mut Turn| {
        let ask = |wait: &str| turn.side("draft").message(wait).into_future();
        let mut drafts: FuturesUnordered<_> =
            ["30", "10", "40", "20"].map(ask).into_iter().collect();
        while let Some(draft) = drafts.next().await {
            seen.add(draft?.text());
        }
        let winner = futures_util::future::select(ask("9"), ask("2")).await.factor_first().0;
        seen.add(winner?.text());
        Ok(turn.memo("end", async { Ok(()) }).await?)
    };
    let first = open(&Disk::default(), &echo(), noop(), Some(body.clone().into_loop())).await?;
    first.ctx().on(|event: LlmStream, next: Next<LlmStream>| async move {
        tokio::time::sleep(Duration::from_millis(last_text(event.request()).parse()?)).await;
        next.run(event).await
    });
    first.agent.run("go").await?;
    let order = ["re: 10", "re: 20", "re: 30", "re: 40", "re: 2"];
    assert_eq!(notes.take(), order);

    let disk = Disk::cut_after(&first.agent.log().await?, "turn/memo").await?;
    let rig = open(&disk, &echo(), noop(), Some(body.into_loop())).await?;
    rig.agent.proceed().await?;
    assert_eq!((notes.take(), rig.model.requests().len()), (order.map(Into::into).into(), 0));
    Ok(())
}

/// The default loop, after a memo with this key, if there is one.
fn keyed(key: Option<&'static str>, steps: u32) -> Loop {
    Loop::new("keyed", async move |turn: &mut Turn| {
        if let Some(key) = key {
            turn.memo(key, async { Ok(1) }).await?;
        }
        for _ in 0..steps {
            let Some(mut step) = turn.step().await? else { break };
            let reply = step.request().await?;
            step.call_tools(&reply).await?;
        }
        Ok(())
    })
}

#[tokio::test]
async fn a_loop_is_started_over_only_if_it_is_another_or_takes_another_path() -> Result<()> {
    let (ran, model) = (Notes::default(), calling(call("t", "")));
    let log = recorded(&model, ran.tool("t"), Some(keyed(Some("a"), 9))).await?;
    let commits = Loop::new("keyed", async |turn: &mut Turn| {
        while let Some(mut step) = turn.step().await? {
            let draft = step.side("draft").await?;
            step.commit(draft)?;
        }
        Ok(())
    });
    let cases = [
        (keyed(Some("a"), 9), 0),
        (keyed(None, 9), 0),
        (keyed(Some("a"), 9).version(2), 1),
        (keyed(Some("b"), 9), 1),
        (keyed(Some("a"), 1), 1),
        (commits, 1),
    ];
    for (number, (body, restarts)) in cases.into_iter().enumerate() {
        let disk = Disk::cut_after(&log, "step/start").await?;
        let rig = open(&disk, &model, ran.tool("t"), Some(body.clone())).await?;
        rig.agent.proceed().await?;
        assert_eq!(transcript(&rig.agent).await?, ["go", "t()", "-> t", "t"], "case {number}");

        // A second crash replays from the restart.
        let disk = Disk::cut_after(&rig.agent.log().await?, "assistant/message").await?;
        let agent = open(&disk, &ScriptedModel::new([]), ran.tool("t"), Some(body)).await?.agent;
        assert_eq!(agent.proceed().await?.text(), "t", "case {number}");
        assert_eq!(count(&agent.log().await?, "turn/restart"), restarts, "case {number}");
    }
    assert_eq!(ran.take(), ["t"]);
    Ok(())
}

#[tokio::test]
async fn input_that_a_crash_parted_from_its_step_enters_once_and_as_rewritten() -> Result<()> {
    let run = async |disk: &Disk, first: bool| {
        let rig = open(disk, &echo(), noop(), None).await?;
        rig.ctx().on(|event: PreStep, _: Next<PreStep>| async move {
            let masked =
                event.messages.iter().map(|it| Message::user(it.text().replace("pin", "***")));
            Ok(Admission::Enter(masked.chain([Message::context("rules", "Be kind.")]).collect()))
        });
        if first {
            rig.agent.inject("pin one").await?;
            rig.agent.follow_up("pin two").await?;
        }
        rig.agent.proceed().await?;
        assert_eq!(
            transcript(&rig.agent).await?,
            ["*** one", "*** two", "Be kind.", "re: Be kind."]
        );
        assert_eq!(waiting(&rig.agent).await?, [""; 0]);
        Ok::<_, Error>(rig.agent.log().await?)
    };
    let log = run(&Disk::default(), true).await?;
    for len in 2..=log.len() {
        run(&Disk::holding(&log, len).await?, false).await?;
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_cancel_that_was_acknowledged_is_not_undone_by_a_crash() -> Result<()> {
    let rig = open(&Disk::default(), &echo(), noop(), None).await?;
    let run = under_way(&rig.agent, "hang").await?;
    rig.agent.cancel().await?;
    run.await?;
    let disk = Disk::cut_after(&rig.agent.log().await?, "turn/stop").await?;
    let rig = open(&disk, &echo(), noop(), None).await?;
    assert_eq!((rig.agent.proceed().await?.reason, rig.model.requests().len()), (BY_USER, 0));
    Ok(())
}

#[tokio::test]
async fn proceeding_with_nothing_unfinished_gives_the_last_outcome_again() -> Result<()> {
    let Rig { agent, .. } = Rig::new(echo()).await?;
    assert_fails(agent.proceed().await, "has had no turn");
    let outcome = agent.run("a").await?;
    let len = agent.log().await?.len();
    assert_eq!((agent.proceed().await?, agent.log().await?.len()), (outcome, len));
    Ok(())
}

#[tokio::test]
async fn a_side_request_of_a_plugins_is_no_operation_of_the_loop() -> Result<()> {
    let rig = open(&Disk::default(), &echo(), noop(), None).await?;
    rig.ctx().on(|event: PreStep, next: Next<PreStep>| async move {
        event.agent.side("title").message("Name it.").await?;
        next.run(event).await
    });
    rig.agent.run("go").await?;
    let log = rig.agent.log().await?;
    assert_eq!(count(&log, "side/reply"), 1);
    let rig =
        open(&Disk::cut_after(&log, "assistant/message").await?, &echo(), noop(), None).await?;
    rig.agent.proceed().await?;
    assert_eq!(kinds(&rig.agent.log().await?), kinds(&log));
    Ok(())
}

#[tokio::test]
async fn a_prompt_that_a_newer_one_overtakes_gets_no_second_turn_and_is_not_lost() -> Result<()> {
    let log = recorded(&echo(), noop(), None).await?;
    for kind in ["turn/start", "inbox/claimed", "step/start", "user/message"] {
        let rig = open(&Disk::cut_after(&log, kind).await?, &echo(), noop(), None).await?;
        rig.agent.run("never mind").await?;
        assert_eq!(transcript(&rig.agent).await?, ["go", "never mind", "re: never mind"], "{kind}");
    }
    Ok(())
}

#[tokio::test]
async fn a_resumed_turn_keeps_the_model_that_a_listener_chose() -> Result<()> {
    let model = calling(call("t", ""));
    let first = open(&Disk::default(), &model, named_tool("t"), None).await?;
    first.ctx().on(|mut event: ChooseSettings, next: Next<ChooseSettings>| async move {
        event.settings.model = "scripted/strong".parse()?;
        next.run(event).await
    });
    first.agent.run("go").await?;
    let disk = Disk::cut_after(&first.agent.log().await?, "tool/result").await?;
    open(&disk, &model, named_tool("t"), None).await?.agent.proceed().await?;
    assert_eq!(model.requests()[2].header().settings.model.as_str(), "scripted/strong");
    Ok(())
}

#[tokio::test]
async fn a_listener_that_fails_during_replay_starts_nothing_over() -> Result<()> {
    let (ran, model) = (Notes::default(), calling(call("t", "")));
    let log = recorded(&model, named_tool("t"), Some(keyed(Some("a"), 9))).await?;
    let reply = log.records().find(|it| it.event.kind() == "assistant/message").ok_or("none")?;
    let disk = Disk::holding(&log, reply.seq + 1).await?;
    let rig = open(&disk, &model, ran.tool("t"), Some(keyed(Some("a"), 9))).await?;
    let calls = Arc::new(AtomicU32::new(0));
    rig.ctx().on(|event: Assemble, next: Next<Assemble>| async move {
        if calls.fetch_add(1, SeqCst) == 0 { Err("hiccup".into()) } else { next.run(event).await }
    });
    assert_eq!((rig.agent.proceed().await?.text(), ran.take()), ("t".into(), vec!["t".into()]));
    assert_eq!(count(&rig.agent.log().await?, "turn/restart"), 0);
    Ok(())
}

#[tokio::test]
async fn a_side_request_that_is_sent_after_a_resume_has_the_history_of_when_it_was_made()
-> Result<()> {
    let body = Loop::new("late", async |turn: &mut Turn| {
        let early = turn.side("early").message("alone");
        turn.step().await?.ok_or("no step")?.request().await?;
        Ok(early.await.map(drop)?)
    });
    let log = recorded(&echo(), noop(), Some(body.clone())).await?;
    let rig = open(&Disk::cut_after(&log, "assistant/message").await?, &echo(), noop(), Some(body))
        .await?;
    rig.agent.proceed().await?;
    assert_eq!(rig.model.requests()[0].messages().count(), 1);
    Ok(())
}
