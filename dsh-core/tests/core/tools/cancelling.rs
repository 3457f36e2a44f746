//! Timeouts, cancels and unloads while tools run.

use dsh_core::cordis::CancelToken;
use dsh_core::prelude::*;
use dsh_core::session::ErrorCode::{self, *};
use dsh_core::session::event::CancelCause;
use dsh_core::testing::call;
use dsh_core::tool::{Execute, PostExecute, Tools};
use tokio::time::sleep;

use super::support::*;

const FOR_EVER: u64 = 1_000_000;

fn abandoned(code: ErrorCode, how: &str) -> Seen {
    let advice = "It may have done part of its work, so check before you try it again.";
    error(code, &format!("The tool {how}. {advice}"))
}

fn unstarted() -> Seen {
    error(AbortedBeforeDispatch, "The call was cancelled before it started. It did not run.")
}

/// Runs until it is cancelled, and then tidies up for `ms`.
fn polite() -> Tool {
    Tool::new("polite", "", |nap: Nap, token: CancelToken| async move {
        token.cancelled().await;
        sleep(ms(nap.ms)).await;
        Ok(format!("stopped {}", nap.tag))
    })
}

/// Waits for a task of its own, which only its cancellation stops.
fn spawner(trace: &Trace) -> Tool {
    let trace = trace.clone();
    Tool::new("spawner", "", |_: NoArgs, token: CancelToken| async move {
        let task = tokio::spawn(async move {
            token.cancelled().await;
            trace.note("told");
        });
        Ok(task.await?)
    })
}

/// Cancels a turn after 10 ms, and returns its answers and how long it took to end after that.
async fn cancel(rig: &Rig) -> (Vec<Seen>, u64) {
    let mut run = rig.agent.run("go").start().await.unwrap();
    sleep(ms(10)).await;
    let clock = Trace::new();
    run.cancel();
    assert_eq!(run.await.unwrap().reason, EndReason::Cancelled { cause: CancelCause::User });
    (rig.answers().await, clock.now())
}

#[tokio::test(start_paused = true)]
async fn a_timeout_cancels_only_its_own_call_and_keeps_what_that_returns() {
    let trace = Trace::new();
    let tools = [polite().parallel().timeout(ms(50)), trace.tool("t").parallel().timeout(ms(70))];
    let rig = Rig::new(naps([("polite", 1), ("t", 60)]), |agent| agent.tools(tools)).await;
    let late = error(ToolTimeout, "The tool timed out after 50ms, and then returned:\nstopped 0");
    assert_eq!(rig.run().await, [late, ok("1")]);
}

#[tokio::test(start_paused = true)]
async fn a_tool_that_ignores_its_timeout_is_dropped_after_the_grace() {
    let trace = Trace::new();
    let answers = run_tool(trace.tool("t").timeout(ms(50)), naps([("t", FOR_EVER)])).await;
    assert_eq!(
        (answers, trace.now()),
        (vec![abandoned(ToolTimeout, "timed out after 50ms")], 5050)
    );
}

#[tokio::test(start_paused = true)]
async fn a_cancel_commits_running_calls_in_order_and_answers_the_unstarted() {
    let calls = naps([("polite", 20), ("polite", 1), ("t", 1), ("polite", 1)]);
    let trace = Trace::new();
    let rig = Rig::new(calls, |agent| agent.tools([polite().parallel(), trace.tool("t")])).await;
    let expected = vec![ok("stopped 0"), ok("stopped 1"), unstarted(), unstarted()];
    assert_eq!(cancel(&rig).await, (expected.clone(), 20));
    let log = rig.agent.log().await.unwrap();
    assert_eq!(log.records().filter(|record| record.event.kind() == "tool/call").count(), 4);
    assert_eq!((rig.run().await, trace.entries()), (expected, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_tool_that_ignores_a_cancel_gets_its_grace_unless_it_is_read_only() {
    for (read_only, wait) in [(false, 5000), (true, 0)] {
        let trace = Trace::new();
        let tool = if read_only { trace.tool("t").read_only() } else { trace.tool("t") };
        let rig = Rig::new(naps([("t", 6000)]), |agent| agent.tool(tool)).await;
        assert_eq!(cancel(&rig).await, (vec![abandoned(Aborted, "was cancelled")], wait));
        sleep(ms(FOR_EVER)).await;
        assert_eq!(trace.timeline(), ["start 0 at 0"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_policy_that_hangs_does_not_hold_up_a_cancel() {
    let rig = Rig::new(call("t", ""), |agent| agent.tool(constant("t", "ran"))).await;
    rig.context().on(|_: PreExecute| std::future::pending());
    assert_eq!(cancel(&rig).await, (vec![unstarted()], 0));
}

#[tokio::test(start_paused = true)]
async fn an_output_whose_review_hangs_past_a_cancel_never_enters_the_history() {
    let rig = Rig::new(call("t", ""), |agent| agent.tool(constant("t", "secret"))).await;
    rig.context().on(|_: PostExecute, _: Next<PostExecute>| std::future::pending());
    assert!(cancel(&rig).await.0[0].1.starts_with("The tool ran and succeeded, but its output"));
    assert!(!json!(rig.agent.history().await.unwrap()).to_string().contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn a_body_that_a_listener_held_back_does_not_start_after_a_cancel() {
    let rig = Rig::new(call("t", ""), |agent| agent.tool(constant("t", "ran"))).await;
    rig.context().on(|call: Execute, next: Next<Execute>| async {
        sleep(ms(30)).await;
        next.run(call).await
    });
    assert_eq!(cancel(&rig).await, (vec![unstarted()], 20));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_its_loop_drops_is_told_to_stop() {
    async fn impatient(turn: &mut Turn) -> Result<()> {
        while let Some(mut step) = turn.step().await? {
            let reply = step.request().await?;
            tokio::time::timeout(ms(10), step.call_tools(&reply)).await.ok();
        }
        Ok(())
    }
    let trace = Trace::new();
    let rig = Rig::new(call("spawner", ""), |a| a.tool(spawner(&trace)).run_loop(impatient)).await;
    assert_eq!(rig.run().await[0].0, Some(ToolOutcomeUnknown));
    sleep(ms(1)).await;
    assert_eq!(trace.timeline(), ["told at 10"]);
}

/// Unloads `tool` 10 ms into a turn.
async fn unload(tool: Tool, calls: dsh_core::testing::ScriptedReply, trace: &Trace) -> Vec<Seen> {
    let rig = Rig::new(calls, |agent| agent).await;
    let ctx = rig.harness.context();
    let registered = ctx.get::<Tools>().unwrap().register(ctx, tool).unwrap();
    let unloading = async {
        sleep(ms(10)).await;
        registered.dispose().await.ok();
        trace.note("unloaded");
    };
    let answers = tokio::join!(rig.run(), unloading).0;
    assert_eq!(rig.model.requests()[1].header().tools, []);
    answers
}

#[tokio::test(start_paused = true)]
async fn an_unload_waits_for_the_running_call_and_hides_the_tool_from_the_next() {
    let trace = Trace::new();
    let answers = unload(trace.tool("t"), naps([("t", 50), ("t", 1)]), &trace).await;
    let gone = error(UnknownTool, r#"There is no tool "t". The tools are: []."#);
    assert_eq!(answers, [ok("0"), gone]);
    assert_eq!(trace.timeline(), ["start 0 at 0", "end 0 at 50", "unloaded at 50"]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_outlasts_an_unload_is_dropped_and_told_to_stop() {
    let trace = Trace::new();
    let answers = unload(spawner(&trace), call("spawner", ""), &trace).await;
    assert_eq!(answers, [abandoned(Aborted, "was unloaded")]);
    sleep(ms(1)).await;
    assert!(trace.entries().iter().any(|(what, _)| what == "told"));
}
