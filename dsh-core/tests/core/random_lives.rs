//! Sessions that live through random turns, cancels, steering, asks, pauses, crashes, forks and compactions.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use dsh_core::compaction::Compaction;
use dsh_core::prelude::*;
use dsh_core::session::import::Chat;
use dsh_core::session::store::Filter;
use dsh_core::session::{ErrorCode, Log, Record, RequestId, SessionState};
use dsh_core::testing::{ScriptedModel, assert_logged, call, say};
use parking_lot::Mutex;
use proptest::collection::vec;
use proptest::prelude::{ProptestConfig, proptest};
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tokio::time::{sleep, timeout};

use crate::support::*;

const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Debug, Clone, Copy)]
enum Action {
    Prompt,
    Steer,
    Cancel,
    Approve,
    Reject,
    Pause,
    Proceed,
    Compact,
    Fork,
    Crash,
    Restart,
    Wait,
}

struct World {
    dice: Arc<dyn Fn() -> Option<u8> + Send + Sync>,
    /// The calls with side effects that have run, in any process.
    effects: Arc<Mutex<Vec<String>>>,
    disk: Disk,
}

impl World {
    fn model(&self) -> ScriptedModel {
        let roll = self.dice.clone();
        ScriptedModel::from_fn(move |request| match (request.id(), roll()) {
            (RequestId::Side(_), Some(0)) => say("half").fail(ErrorCode::Server, "oops"),
            (RequestId::Side(_), _) => say("So far."),
            (_, Some(0 | 1)) => call("write", "").call("read", "").call("write", ""),
            (_, Some(2 | 3)) => call("read", "").call("pay", "").call("question", ""),
            (_, Some(4)) => call("question", "").call("write", "").usage(5000, 10),
            (_, Some(5)) => say("half").fail(ErrorCode::ContextWindowExceeded, "too long"),
            (_, Some(6)) => say("half").fail(ErrorCode::Quota, "no credit"),
            _ => say("all done, and said at some length so that a summary is shorter"),
        })
    }

    fn tool(&self, name: &str) -> Tool {
        let effects = self.effects.clone();
        let body = move |_: NoArgs, call: Call| async move {
            match call.name() {
                "question" => drop(call.ask("why", "Why?").await?),
                "read" => {}
                _ => effects.lock().push(call.idempotency_key()),
            }
            sleep(Duration::from_millis(3)).await;
            Ok("output ".repeat(if call.name() == "read" { 2000 } else { 1 }))
        };
        Tool::new(name, "", body).parallel().max_output(10_000)
    }

    fn agent(&self, harness: &Harness) -> dsh_core::agent::AgentBuilder {
        let tools = [
            self.tool("write"),
            self.tool("pay"),
            self.tool("read").read_only(),
            self.tool("question").resumable(),
        ];
        let compaction = Compaction::new().context_window(6000);
        harness.agent(MODEL).tools(tools).plugin(ask_before_paying).plugin(compaction)
    }

    async fn process(&self, id: &str) -> Result<Rig> {
        let model = self.model();
        let harness = self.disk.start(&model).await?;
        Ok(Rig { agent: self.agent(&harness).open(id).await?, harness, model })
    }
}

/// All that is derived from a log.
fn derived(log: &Log) -> String {
    let inbox = log.inbox();
    let queues =
        [dsh_core::session::event::Queue::NextStep, dsh_core::session::event::Queue::NextTurn];
    let queued: Vec<_> =
        queues.into_iter().flat_map(|it| inbox.waiting(it)).chain(inbox.claimed()).collect();
    let calls: Vec<_> = log.open_calls().collect();
    let place = (log.len(), log.position(), log.in_step(), log.state(), log.settled_len());
    format!("{:?}", (log.history(), queued, calls, log.open_turn(), log.request_header(), place))
}

fn assert_kept_equals_fresh(kept: &Log) -> Result<()> {
    let mut fresh = Log::new(kept.header().clone());
    for record in kept.records() {
        fresh.push(serde_json::from_str::<Record>(&serde_json::to_string(record)?)?)?;
    }
    assert_eq!(derived(kept), derived(&fresh));
    // A chat is checked as a provider would check it.
    let answered = kept.history().iter().take(kept.settled_len());
    Chat::new(answered.map(|message| Message::clone(message)))?;
    Ok(())
}

async fn answer_first(agent: &Agent, approves: bool) -> Result<()> {
    if let Some(ask) = agent.asks().await?.first() {
        let yes = if ask.call.name == "pay" { Answer::approve("a") } else { Answer::reply("a", 1) };
        let answer = if approves { yes } else { Answer::reject("a", "no") };
        drop(agent.answer(&ask.id, answer).start().await?);
    }
    Ok(())
}

async fn live(actions: Vec<(Action, u8)>, dice: Vec<u8>) -> Result<()> {
    let rolls = AtomicUsize::new(0);
    let dice = Arc::new(move || dice.get(rolls.fetch_add(1, SeqCst)).copied());
    let mut world = World { dice, effects: Arc::default(), disk: Disk::default() };
    let (mut rig, mut others) = (world.process("first").await?, Vec::new());
    for (number, (action, die)) in actions.into_iter().enumerate() {
        let (agent, text) = (rig.agent.clone(), format!("input {number}"));
        match action {
            Action::Prompt => drop(agent.follow_up(text).await?),
            Action::Steer => drop(agent.steer(text).await?),
            Action::Cancel => agent.cancel().await?,
            Action::Approve | Action::Reject => {
                answer_first(&agent, matches!(action, Action::Approve)).await?
            }
            Action::Pause => agent.pause().await?,
            Action::Proceed => drop(agent.proceed().start().await),
            Action::Compact => {
                drop(Compaction::new().compact(&agent.local().ok_or("remote")?).await)
            }
            Action::Wait => sleep(Duration::from_millis(die.into())).await,
            Action::Fork => {
                let Some(seq) = agent.log().await?.len().checked_sub(1 + u64::from(die)) else {
                    continue;
                };
                rig.agent = world.agent(&rig.harness).fork_at(agent.id(), seq).create().await?;
                others.push(agent);
            }
            Action::Crash | Action::Restart => {
                assert_logged(&rig.harness, &rig.model).await;
                let stored = rig.harness.export_session(agent.id()).await?;
                let effects = world.effects.lock().clone();
                rig.harness.shutdown().await?;
                others.clear();
                if matches!(action, Action::Crash) {
                    // Nothing happened after the moment at which the store was read.
                    (world.disk, *world.effects.lock()) = (Disk::default(), effects);
                    world.disk.start(&echo()).await?.import_session(&stored, None).await?;
                }
                rig = world.process(agent.id().as_str()).await?;
            }
        }
        assert_kept_equals_fresh(&rig.agent.log().await?)?;
    }
    for agent in others.iter().chain([&rig.agent]) {
        while agent.log().await?.state() != SessionState::Idle {
            answer_first(agent, true).await?;
            timeout(PATIENCE, agent.proceed()).await?.ok();
            agent.idle().await?;
        }
        let (kept, stored) = (agent.log().await?, rig.harness.read_session(agent.id()).await?);
        assert_kept_equals_fresh(&kept)?;
        assert_whole(&stored);
        assert_eq!(kinds(&kept), kinds(&stored));
        assert_eq!(count(&kept, "turn/restart"), 0, "{:?}", kinds(&kept));
        assert_eq!(derived(&kept), derived(&stored));
    }
    for info in rig.harness.list_sessions(Filter::all()).await?.sessions {
        assert_eq!(info.state, rig.harness.read_session(&info.header.id).await?.state());
    }
    assert_logged(&rig.harness, &rig.model).await;
    let effects = world.effects.lock();
    assert_eq!(
        effects.len(),
        HashSet::<_>::from_iter(&*effects).len(),
        "one ran twice: {effects:?}"
    );
    Ok(())
}

const ACTIONS: &[Action] = {
    use Action::*;
    &[
        Prompt, Prompt, Prompt, Steer, Cancel, Approve, Approve, Reject, Pause, Proceed, Proceed,
        Compact, Fork, Crash, Crash, Restart, Wait, Wait, Wait, Wait,
    ]
};

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(11),
        failure_persistence: None,
        cases: 150,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_kept_state_and_every_request_follow_from_the_stored_log(
        actions in vec((select(ACTIONS), 0..12u8), 1..30),
        dice in vec(0..10u8, 0..30),
    ) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(live(actions, dice)).unwrap();
    }
}
