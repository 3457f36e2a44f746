//! `check_crashes`: what passes it, and what it catches.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use dsh_core::compaction::Compaction;
use dsh_core::model::{RequestError, Retry};
use dsh_core::prelude::*;
use dsh_core::session::ErrorCode;
use dsh_core::session::event::AskKind;
use dsh_core::testing::{Scenario, ScriptedModel, call, check_crashes, fail, say};
use dsh_core::turn::{Admission, PreStep, TurnStopping};

use crate::support::*;

#[tokio::test]
async fn the_default_loop_passes_with_every_kind_of_tool_and_ask() {
    let scenario = Scenario::new(["one", "two"]).answer(|ask| match ask.kind {
        AskKind::Approval if ask.call.name == "pay" => Answer::approve("ada"),
        AskKind::Approval => Answer::reject("ada", "no"),
        _ => Answer::reply("ada", 7),
    });
    check_crashes(scenario, async |harness| {
        let book = Tool::new("book", "", |_: NoArgs, call: Call| async move {
            let price: u8 = call.memo("price", async { Ok(3) }).await?;
            Ok(format!("{price} {}", call.ask("seat", "Which?").await?))
        });
        let long = Tool::new("long", "", |_: NoArgs| async {
            Ok(ToolOutput::new("x".repeat(60_000))
                .add_context(Message::context("long", "Mind it.")))
        });
        let tools = [book.resumable().parallel(), long.parallel(), named_tool("look").read_only()];
        let script = [
            call("book", "").call("long", "").call("look", "").call("pay", "").call("pay2", ""),
            call("absent", "").call("look", "[]"),
            say("first"),
            say("second").cut_off(),
        ];
        let harness = harness.plugin(ScriptedModel::new(script)).start().await?;
        let agent = harness.agent(MODEL).tools(tools).tools(["pay", "pay2"].map(named_tool));
        Ok(agent.plugin(ask_before_paying))
    })
    .await;
}

#[tokio::test]
async fn retries_refusals_forced_steps_and_compaction_pass() {
    async fn policies(ctx: Context) -> Result<()> {
        ctx.on(|it: RequestError| async move {
            Ok(it.failure.code.is_transient().then_some(Retry::Same))
        });
        ctx.on(|event: PreStep, next: Next<PreStep>| async move {
            let rude = event.messages.iter().any(|message| message.text() == "rude");
            if rude { Ok(Admission::Reject("manners".into())) } else { next.run(event).await }
        });
        ctx.on(|stop: TurnStopping| async move {
            if (stop.step.turn, stop.step.step) == (1, 1) {
                stop.agent.steer(Message::context("hook", "Go on.")).await?;
            }
            Ok(None)
        });
        Ok(())
    }
    let long = "word ".repeat(100);
    check_crashes([&*long, "rude", "fails", "last"], async |harness| {
        let script = [
            say("ha").fail(ErrorCode::Server, "oops"),
            say("one"),
            say("two"),
            fail(ErrorCode::Quota, "no credit"),
            fail(ErrorCode::ContextWindowExceeded, "too long"),
            say("A summary."),
            say("three"),
        ];
        let harness = harness.plugin(ScriptedModel::new(script)).start().await?;
        Ok(harness.agent(MODEL).plugin(policies).plugin(Compaction::new()))
    })
    .await;
}

/// A loop that asks for a plan under a key which it reads from `clock`, in a memo or not.
async fn with_a_clock(memoises: bool) -> Result<u64> {
    let clock = Arc::new(AtomicU32::new(0));
    let body = async move |turn: &mut Turn| {
        let read = async { Ok(clock.fetch_add(1, SeqCst)) };
        let time = if memoises { turn.memo("time", read).await? } else { read.await? };
        turn.side(format!("plan at {time}")).message("Plan.").await?;
        turn.step().await?.ok_or("no step")?.request().await?;
        Ok(())
    };
    let setup = async |it: dsh_core::HarnessBuilder| {
        Ok(it.plugin(echo()).start().await?.agent(MODEL).run_loop(body.clone()))
    };
    Scenario::new(["go"]).check(setup).await
}

#[tokio::test]
async fn it_catches_a_loop_that_reads_from_outside_without_a_memo() -> Result<()> {
    assert_fails(with_a_clock(false).await, "(`step/start`), the loop took another path");
    assert!(with_a_clock(true).await? > 10);
    Ok(())
}

#[tokio::test]
async fn it_catches_a_plugin_whose_state_is_not_in_the_log() {
    async fn counts_in_memory(ctx: Context) -> Result<()> {
        let count = Arc::new(AtomicU32::new(1));
        ctx.on(|mut event: PreStep, next: Next<PreStep>| async move {
            event
                .messages
                .push(Message::context("count", format!("#{}", count.fetch_add(1, SeqCst))));
            next.run(event).await
        });
        Ok(())
    }
    let scenario = Scenario::new(["a", "b"]);
    let checked = scenario.check(async |it| {
        Ok(it.plugin(echo()).start().await?.agent(MODEL).plugin(counts_in_memory))
    });
    let error = checked.await.unwrap_err().to_string();
    assert!(
        ["\"#1\"", "\"#2\"", "state is not in the log"].iter().all(|it| error.contains(it)),
        "{error}"
    );
}

#[tokio::test]
async fn it_refuses_a_scenario_that_would_pass_for_the_wrong_reason() {
    let scenario = Scenario::new(["a"]);
    let no_model = scenario.check(async |it| Ok(it.start().await?.agent(MODEL)));
    assert_fails(no_model.await, "fails with no crash at all");
    let own_store = scenario.check(async |_| Ok(start(&echo()).await?.agent(MODEL)));
    assert_fails(own_store.await, "must come from the given builder");
    let unanswered = scenario.check(async |it| {
        let harness = it.plugin(calling(call("pay", ""))).start().await?;
        Ok(harness.agent(MODEL).tool(named_tool("pay")).plugin(ask_before_paying))
    });
    assert_fails(unanswered.await, "`pay` waits; give the scenario an `.answer(…)`");
}

#[tokio::test]
async fn it_catches_a_policy_that_forgets_and_a_loop_that_panics_at_an_unknown_outcome() {
    async fn pay_once(ctx: Context) -> Result<()> {
        let paid = Arc::new(AtomicU32::new(0));
        ctx.on(|_: PreExecute| async move {
            Ok(if paid.fetch_add(1, SeqCst) == 0 { Verdict::Allow } else { Verdict::deny("paid") })
        });
        Ok(())
    }
    async fn trusting(turn: &mut Turn) -> Result<()> {
        while let Some(mut step) = turn.step().await? {
            let reply = step.request().await?;
            assert!(step.call_tools(&reply).await?.iter().all(|result| result.error.is_none()));
        }
        Ok(())
    }
    let agent = async |it: dsh_core::HarnessBuilder| {
        Ok::<_, Error>(
            it.plugin(calling(call("pay", ""))).start().await?.agent(MODEL).tool(named_tool("pay")),
        )
    };
    let scenario = Scenario::new(["a", "b"]);
    assert_fails(
        scenario.check(async |it| Ok(agent(it).await?.plugin(pay_once))).await,
        "state is not in the log",
    );
    assert_fails(
        scenario.check(async |it| Ok(agent(it).await?.run_loop(trusting))).await,
        "the loop panicked",
    );
}
