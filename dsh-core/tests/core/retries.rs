//! The plugins around a request: retries, fallback, the idle timeout and the concurrency limit.

use std::time::Duration;

use dsh_core::model::{
    ChooseSettings, Chunk, ChunkStream, ConcurrencyLimit, Fallback, IdleTimeout, LlmStream,
    Retries, RetryScheduled,
};
use dsh_core::prelude::*;
use dsh_core::session::event::Finish;
use dsh_core::session::{ErrorCode, Failure};
use dsh_core::testing::{ScriptedModel, ScriptedReply, call, fail, say};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::support::*;

async fn delays(agent: &Agent) -> Result<Vec<u64>> {
    let log = agent.log().await?;
    Ok(log
        .records()
        .filter_map(|it| Some(it.event.decode::<RetryScheduled>()?.ok()?.delay_ms))
        .collect())
}

fn asks_to_wait(seconds: u64) -> ScriptedReply {
    let mut failure = Failure::new(ErrorCode::RateLimit, "slow down");
    failure.retry_after_ms = Some(seconds * 1000);
    say("").fail_with(failure)
}

fn models_asked(model: &ScriptedModel) -> Vec<String> {
    model.requests().iter().map(|it| it.header().settings.model.model().to_owned()).collect()
}

#[tokio::test(start_paused = true)]
async fn retries_back_off_with_jitter_and_are_bounded() -> Result<()> {
    let rig = Rig::new(ScriptedModel::from_fn(|_| fail(ErrorCode::Server, "down"))).await?;
    let started = Instant::now();
    assert_fails(rig.agent.run("Go.").await, "down");
    let (delays, least) = (delays(&rig.agent).await?, [500, 1000, 2000, 4000, 8000]);
    assert_eq!((delays.len(), rig.model.requests().len()), (5, 6));
    assert!(delays.iter().zip(least).all(|(it, least)| (least..=least * 11 / 10).contains(it)));
    assert!(delays != least && started.elapsed().as_millis() >= delays.iter().sum::<u64>().into());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_failed_attempt_is_taken_back_and_never_shown_to_the_model() -> Result<()> {
    let rig =
        Rig::scripted([say("Wrong").fail(ErrorCode::Transport, "lost"), say("Right")]).await?;
    let events = events(rig.agent.run("Go.")).await;
    let [_, RunEvent::Text { text }, RunEvent::Retracted { .. }, RunEvent::Text { .. }, _] =
        &events[..]
    else {
        panic!("{events:?}")
    };
    assert_eq!((text.as_str(), rig.model.requests()[1].history().len()), ("Wrong", 1));
    assert_eq!(transcript(&rig.agent).await?, ["Go.", "Right"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_retry_is_never_sooner_than_asked_and_what_cannot_pass_fails_now() -> Result<()> {
    let rig = Rig::scripted([asks_to_wait(30), say("Now.")]).await?;
    let started = Instant::now();
    rig.agent.run("Go.").await?;
    assert!((30..=33).contains(&started.elapsed().as_secs()));

    let codes = [ErrorCode::Quota, ErrorCode::InvalidCredential, ErrorCode::InvalidRequest];
    for reply in codes.map(|code| fail(code, "no")).into_iter().chain([asks_to_wait(121)]) {
        let (rig, started) = (Rig::scripted([reply, say("Unused.")]).await?, Instant::now());
        assert!(rig.agent.run("Go.").await.is_err());
        assert_eq!((started.elapsed(), rig.model.requests().len()), (Duration::ZERO, 1));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_cancel_ends_the_wait_for_a_retry() -> Result<()> {
    let rig = Rig::scripted([asks_to_wait(100)]).await?;
    let (mut run, started) = (under_way(&rig.agent, "Go.").await?, Instant::now());
    run.cancel();
    assert_eq!((run.await?.reason, started.elapsed()), (BY_USER, Duration::ZERO));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn fallbacks_follow_retries_for_one_request_and_outrank_a_router() -> Result<()> {
    let down = || fail(ErrorCode::Server, "down");
    let replies =
        [down(), down(), fail(ErrorCode::Quota, "spent"), down(), call("noop", "{}"), say("Done.")];
    let model = ScriptedModel::new(replies);
    let builder = Harness::builder().plugin(Fallback::to(["scripted/b", "scripted/c"]));
    let harness = builder.replace("retry", Retries::up_to(1)).plugin(model.clone()).start().await?;
    harness.context().on(|mut event: ChooseSettings, next: Next<ChooseSettings>| async move {
        event.settings.model = "scripted/a".parse()?;
        next.run(event).await
    });
    assert_eq!(harness.agent(MODEL).tool(noop).create().await?.run("Go.").await?.text(), "Done.");
    assert_eq!(models_asked(&model), ["a", "a", "b", "c", "c", "a"]);
    Ok(())
}

#[tokio::test]
async fn a_fallback_hides_no_mistake_and_ends() -> Result<()> {
    for (code, asked) in
        [(ErrorCode::InvalidCredential, &["model"][..]), (ErrorCode::Quota, &["model", "b"])]
    {
        let model = ScriptedModel::from_fn(move |_| fail(code.clone(), "no"));
        let agent = start(&model).await?.agent(MODEL).plugin(Fallback::to([MODEL, "scripted/b"]));
        assert_fails(agent.create().await?.run("Go.").await, "no");
        assert_eq!(models_asked(&model), asked);
    }
    assert_fails(Harness::builder().plugin(Fallback::to(["gpt"])).start().await, "provider/model");
    Ok(())
}

/// With a limit of 10 seconds, the seconds that a reply takes whose chunks each come after a pause.
async fn timed(pause: u64, chunks: Vec<Chunk>) -> Result<(u64, Option<ErrorCode>)> {
    let builder = Harness::builder().without("retry");
    let harness =
        builder.replace("idle_timeout", IdleTimeout(Duration::from_secs(10))).start().await?;
    harness.context().listen().priority(i32::MIN).on(
        move |_: LlmStream, _: Next<LlmStream>| async move {
            let chunks = stream::iter(chunks).chain(stream::iter([Chunk::Finish(Finish::Stop)]));
            let paced = chunks.then(move |chunk| async move {
                sleep(Duration::from_secs(pause)).await;
                Ok(chunk)
            });
            Ok(Box::pin(paced) as ChunkStream)
        },
    );
    let started = Instant::now();
    let failure = harness.agent(MODEL).create().await?.run("Go.").await.err();
    Ok((started.elapsed().as_secs(), failure.map(|it| it.code)))
}

#[tokio::test(start_paused = true)]
async fn silence_times_out_and_keep_alives_only_put_it_off() -> Result<()> {
    let (word, timeout) = (Chunk::Text("a".into()), Some(ErrorCode::Timeout));
    assert_eq!(timed(9, vec![word.clone(); 9]).await?, (90, None));
    assert_eq!(timed(11, vec![word.clone()]).await?, (10, timeout.clone()));
    assert_eq!(timed(9, vec![Chunk::KeepAlive, Chunk::KeepAlive, word]).await?, (36, None));
    assert_eq!(timed(9, vec![Chunk::KeepAlive; 100]).await?, (30, timeout));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_provider_gets_only_so_many_requests_and_waiting_is_not_idling() -> Result<()> {
    let (slow, other) = (echo(), echo().provider("other"));
    let builder = Harness::builder().without("retry").plugin(ConcurrencyLimit::new("scripted", 2));
    let harness = builder.plugin(slow.clone()).plugin(other).start().await?;
    let mut runs = Vec::new();
    for prompt in ["hang", "hang", "hang", "hang", "hi"] {
        runs.push(under_way(&harness.agent(MODEL).create().await?, prompt).await?);
    }
    assert_eq!(harness.agent("other/model").create().await?.run("hi").await?.text(), "re: hi");
    assert_eq!(slow.requests().len(), 2);
    runs[0].cancel();
    settle().await;
    assert_eq!(slow.requests().len(), 3);
    let ended = join_all(runs).await;
    assert_eq!(
        ended.iter().map(Result::is_ok).collect::<Vec<_>>(),
        [true, false, false, false, true]
    );
    assert_fails(
        Harness::builder().plugin(ConcurrencyLimit::new("x", 0)).start().await,
        "limit of 0",
    );
    Ok(())
}
