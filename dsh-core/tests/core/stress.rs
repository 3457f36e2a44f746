//! Many things at once, and in random orders.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use dsh_core::agent::Cancel;
use dsh_core::model::{RequestError, Retry};
use dsh_core::prelude::*;
use dsh_core::session::ErrorCode;
use dsh_core::session::event::CancelCause;
use dsh_core::testing::{ScriptedModel, assert_logged, call, say};
use dsh_core::turn::{Admission, PreStep};
use futures_util::future::try_join_all;
use proptest::collection::vec;
use proptest::prelude::{ProptestConfig, proptest};
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tokio::time::timeout;

use crate::support::*;

const PATIENCE: Duration = Duration::from_secs(60);

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn concurrent_prompts_and_cancels_on_many_agents_stay_apart() -> Result<()> {
    let model = echo();
    let harness = start(&model).await?;
    let client = |harness: Harness, number: usize| async move {
        for round in 0..10 {
            // Handles come and go, so opening races with disposal.
            let agent = harness.agent(MODEL).open(format!("a{}", number % 30)).await?;
            let prompt = format!("{number}.{round}");
            let mut run = agent.run(&prompt).start().await?;
            if (number + round).is_multiple_of(3) {
                run.cancel();
                assert!([BY_USER, EndReason::Completed].contains(&run.await?.reason));
            } else {
                let outcome = run.await?;
                assert_eq!(outcome.text(), format!("re: {prompt}"));
                assert!(outcome.is_completed());
            }
        }
        Ok::<_, Error>(())
    };
    let clients = (0..120).map(|number| tokio::spawn(client(harness.clone(), number)));
    timeout(PATIENCE, try_join_all(clients)).await??.into_iter().collect::<Result<()>>()?;
    for number in 0..30 {
        assert_whole(&harness.read_session(format!("a{number}")).await?);
    }
    assert_logged(&harness, &model).await;
    Ok(harness.shutdown().await?)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn disposal_never_starts_a_waiting_prompt() -> Result<()> {
    let harness = start(&echo()).await?;
    for _ in 0..300 {
        let agent = harness.agent(MODEL).create().await?;
        let mut run = agent.run("hang");
        while !matches!(run.next().await, Some(RunEvent::Text { .. })) {}
        agent.follow_up("next").await?;
        agent.dispose().await?;
        assert_eq!(endings(&agent.log().await?), [BY_DISPOSAL]);
    }
    Ok(())
}

#[derive(Debug, Clone, Copy)]
enum Action {
    Prompt,
    Steer,
    Inject,
    CancelRun,
    CancelAll,
    CancelTurn,
    Yield,
    Settle,
}

/// Plays `actions` while `dice` decide how the model and a policy behave.
async fn play(actions: Vec<Action>, dice: Vec<u8>) -> Result<()> {
    let rolls = AtomicUsize::new(0);
    let roll = std::sync::Arc::new(move || dice.get(rolls.fetch_add(1, SeqCst)).copied());
    let model_roll = roll.clone();
    let rig = Rig::new(ScriptedModel::from_fn(move |_| match model_roll() {
        Some(0 | 1) => call("noop", "{}").call("absent", "{}"),
        Some(2) => say("half").fail(ErrorCode::Server, "oops"),
        Some(3) => say("half").fail(ErrorCode::Quota, "no credit"),
        Some(4) => say("half").call("noop", "{").cut_off(),
        Some(5) => say("half").hang(),
        _ => say("all done"),
    }))
    .await?;
    rig.ctx().on(|event: RequestError| async move {
        Ok(event.failure.code.is_transient().then_some(Retry::Same))
    });
    rig.ctx().on(|event: PreStep, next: Next<PreStep>| async move {
        tokio::task::yield_now().await;
        match roll() {
            Some(0) => Err("hiccup".into()),
            Some(1) => Ok(Admission::Reject("no".into())),
            _ => next.run(event).await,
        }
    });

    let (agent, mut runs) = (&rig.agent, Vec::new());
    let cancel_turn = || agent.cancel_with(Cancel::by(CancelCause::Hook).keep_inbox());
    for (number, action) in actions.into_iter().enumerate() {
        let text = format!("input {number}");
        match action {
            Action::Prompt => runs.push(agent.run(text).start().await?),
            Action::Steer => runs.push(agent.attach(agent.steer(text).await?)),
            Action::Inject => drop(agent.inject(text).await?),
            Action::CancelRun => runs.iter_mut().skip(number % 3).take(1).for_each(Run::cancel),
            Action::CancelAll => agent.cancel().await?,
            Action::CancelTurn => cancel_turn().await?,
            Action::Yield => tokio::task::yield_now().await,
            Action::Settle => settle().await,
        }
    }
    // A stalled reply ends only by a cancel.
    while timeout(PATIENCE, agent.idle()).await.is_err() {
        cancel_turn().await?;
    }
    for run in runs {
        let id = run.id().clone();
        let seen = timeout(PATIENCE, events(run)).await?;
        assert!(matches!(seen.last(), Some(RunEvent::Finished(outcome)) if outcome.prompt == id));
    }
    let mut inputs = [transcript(agent).await?, waiting(agent).await?].concat();
    inputs.retain(|text| text.starts_with("input"));
    inputs.sort();
    assert!(inputs.windows(2).all(|pair| pair[0] != pair[1]), "input is doubled: {inputs:?}");
    assert_whole(&rig.harness.read_session(agent.id()).await?);
    assert_logged(&rig.harness, &rig.model).await;
    Ok(())
}

const ACTIONS: &[Action] = {
    use Action::*;
    &[Prompt, Prompt, Prompt, Steer, Inject, CancelRun, CancelAll, CancelTurn, Yield, Yield, Settle]
};

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_prompt_gets_an_outcome_and_every_request_is_logged(
        actions in vec(select(ACTIONS), 1..30),
        dice in vec(0..9u8, 0..40),
    ) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(play(actions, dice)).unwrap();
    }
}
