//! Caps on steps, tokens, time and money.

use std::sync::Arc;
use std::time::Duration;

use dsh_core::agent::Agents;
use dsh_core::budget::{Budget, Ledger, Spend};
use dsh_core::model::{ConcurrencyLimit, Fallback, ModelInfo, Price};
use dsh_core::prelude::*;
use dsh_core::session::{ErrorCode, Usage, Usd};
use dsh_core::testing::{ScriptedModel, call, check_crashes, check_ledger, fail, say};
use tokio::time::{Instant, sleep};

use crate::support::*;

/// Each reply has 100 tokens, and costs a cent.
fn priced(model: ScriptedModel) -> ScriptedModel {
    model.info(ModelInfo::new().price(Price::new(100.0, 100.0)))
}

fn endless() -> ScriptedModel {
    priced(ScriptedModel::from_fn(|_| call("noop", "{}").usage(60, 40)))
}

fn chatty() -> ScriptedModel {
    priced(ScriptedModel::from_fn(|_| say("Yes.").usage(60, 40)))
}

fn limit(name: &str) -> EndReason {
    EndReason::Limit { limit: name.into() }
}

#[tokio::test]
async fn each_cap_ends_its_turn_and_the_next_starts_afresh() -> Result<()> {
    let turn = Budget::per_turn;
    for (budget, name) in
        [(turn().steps(3), "steps"), (turn().tokens(250), "tokens"), (turn().usd(0.03), "cost")]
    {
        let model = endless();
        let agent = start(&model).await?.agent(MODEL).tool(noop).plugin(budget).create().await?;
        for _ in 0..2 {
            let outcome = agent.run("Go.").await?;
            assert_eq!((outcome.reason, outcome.steps), (limit(&format!("{name} per turn")), 3));
            assert_eq!(outcome.usage.cost, Some(Usd::from(0.03)));
        }
        assert_eq!(model.requests().len(), 6);
        assert_whole(&agent.log().await?);
    }
    Ok(())
}

#[tokio::test]
async fn a_session_stays_spent_after_a_restart_and_hands_the_prompt_back() -> Result<()> {
    let (disk, model) = (Disk::default(), chatty());
    for (prompt, refused) in [("One", false), ("Two", false), ("Three", true)] {
        let harness = disk.start(&model).await?;
        let agent =
            harness.agent(MODEL).plugin(Budget::per_session().tokens(200)).open("s").await?;
        let outcome = agent.run(prompt).await?;
        assert_eq!(outcome.refused.map(|it| it.text()), refused.then(|| prompt.to_owned()));
        assert_eq!(outcome.reason == limit("tokens per session"), refused);
        assert_eq!(waiting(&agent).await?, [""; 0]);
        harness.shutdown().await?;
    }
    assert_eq!(model.requests().len(), 2);
    Ok(())
}

#[tokio::test]
async fn owners_share_a_budget_that_no_inner_one_loosens() -> Result<()> {
    let harness =
        Harness::builder().plugin(chatty()).plugin(Budget::per_owner().usd(0.02)).start().await?;
    let mut reasons = Vec::new();
    for owner in ["ann", "ann", "bob", "ann"] {
        let agent = harness.agent(MODEL).owner(owner).plugin(Budget::per_owner().usd(100.0));
        reasons.push(agent.create().await?.run("Hi").await?.is_completed());
    }
    assert_eq!(reasons, [true, true, true, false]);
    let ledger = harness.context().get::<dyn Ledger>().ok_or("no ledger")?;
    let spent = ledger.add("owner:ann", Spend::default()).await?;
    assert_eq!((spent.steps, spent.tokens, spent.cost), (2, 200, Usd::from(0.02)));
    Ok(())
}

#[tokio::test]
async fn a_shared_budget_without_a_working_ledger_allows_nothing() -> Result<()> {
    struct Down;
    #[cordis::service]
    impl Ledger for Down {
        async fn add(&self, _: &str, _: Spend) -> Result<Spend> {
            Err("the database is down".into())
        }
    }
    let model = chatty();
    let builder = || {
        Harness::builder()
            .without("ledger")
            .plugin(model.clone())
            .plugin(Budget::per_owner().steps(9))
    };
    for (builder, why) in
        [(builder(), "no `Ledger`"), (builder().provide::<dyn Ledger>(Arc::new(Down)), "is down")]
    {
        assert_fails(builder.start().await?.agent(MODEL).create().await?.run("Hi").await, why);
    }
    assert_eq!(model.requests().len(), 0);
    check_ledger(&*start(&model).await?.context().get::<dyn Ledger>().ok_or("no ledger")?).await;
    Ok(())
}

#[tokio::test]
async fn a_payer_who_leaves_does_not_fail_the_others() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let harness = Harness::builder().store(jsonl_store(folder.path())).start().await?;
    let ledger = harness.context().get::<dyn Ledger>().ok_or("no ledger")?;
    let mut step = Spend::default();
    step.steps = 1;
    let mut payments = [(); 3].map(|()| ledger.add("team", step));
    for payment in &mut payments {
        assert!(futures_util::FutureExt::now_or_never(payment).is_none());
    }
    let [first, mut second, third] = payments;
    first.await?;
    futures_util::FutureExt::now_or_never(&mut second);
    drop(second);
    assert_eq!(third.await?.steps, 3);
    Ok(())
}

#[tokio::test]
async fn a_money_cap_refuses_a_model_of_unknown_price() -> Result<()> {
    let model = echo();
    let agent =
        start(&model).await?.agent(MODEL).plugin(Budget::per_session().usd(5.0)).create().await?;
    assert_eq!(agent.run("Hi").await.unwrap_err().code, ErrorCode::UnknownPrice);
    assert_eq!(
        agent.local().ok_or("remote")?.side("title").message("Name it.").await.unwrap_err().code,
        ErrorCode::UnknownPrice
    );
    assert_eq!(model.requests().len(), 0);
    assert_fails(Harness::builder().plugin(Budget::per_turn()).start().await, "caps nothing");
    Ok(())
}

#[test]
fn a_price_has_rates_for_the_cache_and_for_long_prompts() {
    let price = Price::new(3.0, 15.0)
        .cache_read(0.3)
        .cache_write(3.75)
        .above(1_000_000, Price::new(6.0, 30.0));
    let mut usage = Usage::new(1_000_000, 100_000);
    (usage.cache_read_tokens, usage.cache_write_tokens) = (Some(700_000), Some(200_000));
    assert_eq!(price.of(&usage), Some(Usd::from(0.3 + 0.21 + 0.75 + 1.5)));
    assert_eq!(price.of(&Usage::new(2_000_000, 0)), Some(Usd::from(12.0)));
    assert_eq!(price.of(&Usage::default()), None);
}

#[tokio::test(start_paused = true)]
async fn side_requests_failed_attempts_and_uncounted_replies_are_not_free() -> Result<()> {
    async fn aside(turn: &mut Turn) -> Result<()> {
        loop {
            turn.side("again").message("Well?").await?;
        }
    }
    let (budget, spent) = (Budget::per_session().usd(0.025), limit("cost per session"));
    let model = chatty();
    let agent =
        start(&model).await?.agent(MODEL).plugin(budget.clone()).run_loop(aside).create().await?;
    assert_eq!((agent.run("Go.").await?.reason, model.requests().len()), (spent.clone(), 3));

    let counted = say("x").usage(60, 40).fail(ErrorCode::Server, "down");
    for reply in [counted, say("word ".repeat(60)).call("noop", "{}")] {
        let model = priced(ScriptedModel::from_fn(move |_| reply.clone()));
        let agent = start(&model).await?.agent(MODEL).plugin(budget.clone()).create().await?;
        assert_eq!(agent.run("Go.").await?.reason, spent);
        assert!((2..=3).contains(&model.requests().len()));
    }

    let model = priced(ScriptedModel::from_fn(|_| say("word ".repeat(300)).hang()));
    let agent = start(&model).await?.agent(MODEL).plugin(budget).create().await?;
    under_way(&agent, "Go.").await?.cancel();
    assert_eq!(agent.run("Again.").await?.reason, spent);
    Ok(())
}

/// Takes a minute.
#[tool(read_only)]
async fn pay_slowly() {
    sleep(Duration::from_secs(60)).await;
}

#[tokio::test(start_paused = true)]
async fn time_cancels_what_is_under_way_and_does_not_run_while_parked() -> Result<()> {
    let model = ScriptedModel::from_fn(|_| call("pay_slowly", "{}"));
    let budget = Budget::per_turn().time(Duration::from_secs(100));
    let agent =
        start(&model).await?.agent(MODEL).tool(pay_slowly).plugin(budget).plugin(ask_before_paying);
    let (agent, mut running) = (agent.create().await?, Duration::ZERO);
    let mut outcome = agent.run("Go.").await?;
    while let Some(ask) = outcome.asks.pop() {
        sleep(Duration::from_secs(86_400)).await;
        let started = Instant::now();
        outcome = agent.answer(ask.id, Answer::approve("ann")).await?;
        running += started.elapsed();
    }
    assert_eq!((outcome.reason, running.as_secs()), (limit("time per turn"), 100));
    assert_whole(&agent.log().await?);
    Ok(())
}

/// Has a child do it.
#[tool]
async fn delegate(parent: LocalAgent, agents: Inject<Agents>) -> Result<String> {
    let child = agents.agent("endless/model").tool(noop).child_of(&parent).create().await?;
    let outcome = child.run("Work.").await?;
    Ok(format!("{} {:?}", outcome.steps, outcome.reason))
}

#[tokio::test]
async fn children_count_against_their_parent_once() -> Result<()> {
    for (budget, name) in
        [(Budget::per_turn(), "tokens per turn"), (Budget::per_owner(), "tokens per owner")]
    {
        let parent = ScriptedModel::from_fn(|_| call("delegate", "{}").usage(60, 40));
        let harness = Harness::builder().plugin(parent).plugin(endless().provider("endless"));
        let agent = harness.start().await?.agent(MODEL).tool(delegate).plugin(budget.tokens(500));
        let agent = agent.create().await?;
        let outcome = agent.run("Go.").await?;
        assert_eq!((outcome.steps, outcome.reason), (1, limit(name)));
        assert_eq!(transcript(&agent).await?[2], format!("-> 4 {:?}", limit(name)));
    }
    Ok(())
}

#[tokio::test]
async fn a_child_cannot_shed_its_parents_budget() -> Result<()> {
    let harness = start(&chatty()).await?;
    let parent = || harness.agent(MODEL).plugin(Budget::per_session().steps(2)).open("parent");
    let first = parent().await?;
    let child = harness.agent(MODEL).child_of(&first).open("child").await?;
    let grandchild = harness.agent(MODEL).child_of(&child).create().await?;
    assert!(grandchild.run("One").await?.is_completed());
    first.dispose().await?;
    assert_fails(child.run("Two").await, "open that one first");
    child.cancel().await?;

    let again = parent().await?;
    assert!(child.run("Three").await?.is_completed());
    assert_eq!(again.run("Four").await?.reason, limit("steps per session"));
    Ok(())
}

#[tokio::test]
async fn a_budget_holds_through_a_crash_anywhere() {
    let budget = || Budget::per_turn().steps(2).time(Duration::from_secs(600));
    check_crashes(["Go."], async |harness| {
        Ok(harness.plugin(endless()).start().await?.agent(MODEL).tool(noop).plugin(budget()))
    })
    .await;
}

/// A ledger whose changes count at once, and which answers after a while.
struct Slow(Arc<dyn Ledger>, Duration, #[allow(dead_code, reason = "it has the store")] Harness);

#[cordis::service]
impl Ledger for Slow {
    async fn add(&self, account: &str, spend: Spend) -> Result<Spend> {
        let total = self.0.add(account, spend).await;
        sleep(self.1).await;
        total
    }
}

async fn with_slow_ledger(
    model: ScriptedModel,
    seconds: u64,
) -> Result<(Harness, Arc<dyn Ledger>)> {
    let keeper = start(&model).await?;
    let ledger = keeper.context().get::<dyn Ledger>().ok_or("no ledger")?;
    let slow = Arc::new(Slow(ledger.clone(), Duration::from_secs(seconds), keeper));
    Ok((
        Harness::builder()
            .without("ledger")
            .provide::<dyn Ledger>(slow)
            .plugin(model)
            .start()
            .await?,
        ledger,
    ))
}

#[tokio::test(start_paused = true)]
async fn requests_that_waited_for_a_place_are_checked_again() -> Result<()> {
    let model = chatty();
    let (harness, _) = with_slow_ledger(model.clone(), 1).await?;
    harness.context().plugin(ConcurrencyLimit::new("scripted", 1)).await?;
    harness.context().plugin(Budget::per_owner().usd(0.02)).await?;
    let runs = (0..20)
        .map(async |_| Ok::<_, Error>(harness.agent(MODEL).create().await?.run("Hi").await?));
    futures_util::future::try_join_all(runs).await?;
    assert_eq!(model.requests().len(), 2);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_cancel_at_any_moment_of_a_slow_ledger_charges_once() -> Result<()> {
    for half_seconds in 0..12 {
        let model = chatty();
        let (harness, ledger) = with_slow_ledger(model.clone(), 1).await?;
        let agent = harness.agent(MODEL).plugin(Budget::per_owner().tokens(1000)).create().await?;
        let mut run = agent.run("Hi").start().await?;
        sleep(Duration::from_millis(500 * half_seconds + 1)).await;
        run.cancel();
        run.await?;
        sleep(Duration::from_secs(9)).await;
        assert_eq!(
            ledger.add("owner:", Spend::default()).await?.tokens,
            100 * model.requests().len() as u64
        );
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_ledger_that_hangs_holds_up_no_turn_and_no_cap_on_time() -> Result<()> {
    let (harness, _) = with_slow_ledger(chatty(), 1_000_000).await?;
    let agent = || harness.agent(MODEL).plugin(Budget::per_owner().time(Duration::MAX));
    assert_fails(agent().create().await?.run("Hi").await, "did not answer");
    let timed = agent().plugin(Budget::per_turn().time(Duration::from_secs(5))).create().await?;
    assert_eq!(timed.run("Hi").await?.reason, limit("time per turn"));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn turns_that_share_time_stop_together() -> Result<()> {
    let budget = Budget::per_owner().time(Duration::from_secs(100));
    let (harness, started) =
        (Harness::builder().plugin(echo()).plugin(budget).start().await?, Instant::now());
    let runs = (0..10).map(async |_| {
        Ok::<_, Error>(harness.agent(MODEL).create().await?.run("hang").await?.reason)
    });
    assert_eq!(futures_util::future::try_join_all(runs).await?, vec![limit("time per owner"); 10]);
    assert!((10..=15).contains(&started.elapsed().as_secs()));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_childs_time_counts_once_whether_or_not_its_parent_runs() -> Result<()> {
    /// Has a child take a minute.
    #[tool]
    async fn wait_for_child(parent: LocalAgent, agents: Inject<Agents>) -> Result<()> {
        agents
            .agent("child/model")
            .tool(pay_slowly)
            .child_of(&parent)
            .create()
            .await?
            .run("Go.")
            .await?;
        Ok(())
    }
    let seconds = Duration::from_secs(100);
    for (budget, name) in
        [(Budget::per_owner(), "time per owner"), (Budget::per_session(), "time per session")]
    {
        let harness = start(&calling(call("wait_for_child", "{}"))).await?;
        harness.context().plugin(calling(call("pay_slowly", "{}")).provider("child")).await?;
        let parent =
            harness.agent(MODEL).tool(wait_for_child).plugin(budget.time(seconds)).create().await?;
        let started = Instant::now();
        assert!(parent.run("Go.").await?.is_completed());
        let child =
            harness.agent("child/model").tool(pay_slowly).child_of(&parent).create().await?;
        assert_eq!((child.run("Go.").await?.reason, started.elapsed()), (limit(name), seconds));
    }
    Ok(())
}

#[tokio::test]
async fn an_idle_parent_has_no_turn_to_cap_and_a_reused_id_is_a_new_child() -> Result<()> {
    let harness = start(&chatty()).await?;
    let parent = harness
        .agent(MODEL)
        .plugin(Budget::per_turn().steps(1))
        .plugin(Budget::per_session().steps(3));
    let (parent, mut completed) = (parent.create().await?, 0);
    for _ in 0..6 {
        let child = harness.agent(MODEL).child_of(&parent).open("worker").await?;
        completed += usize::from(child.run("Hi").await?.is_completed());
        child.dispose().await?;
        harness.delete_session("worker").await?;
    }
    assert_eq!(completed, 3);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_silent_attempt_counts_and_a_fallback_of_unknown_price_is_passed_over() -> Result<()> {
    let silent = ScriptedModel::from_fn(|_| say("").hang());
    let agent =
        start(&silent).await?.agent(MODEL).plugin(Budget::per_turn().tokens(10)).create().await?;
    assert_eq!(
        (agent.run("word ".repeat(99)).await?.reason, silent.requests().len()),
        (limit("tokens per turn"), 1)
    );

    let harness =
        start(&priced(ScriptedModel::new([fail(ErrorCode::Quota, "spent"), say("Here.")]))).await?;
    harness.context().plugin(echo().provider("unpriced")).await?;
    let agent = harness.agent(MODEL).plugin(Fallback::to(["unpriced/a", "scripted/b"]));
    assert_eq!(
        agent.plugin(Budget::per_turn().usd(1.0)).create().await?.run("Hi").await?.text(),
        "Here."
    );
    Ok(())
}
