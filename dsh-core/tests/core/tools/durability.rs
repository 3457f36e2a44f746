//! What the store has while tools run.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use dsh_core::prelude::*;
use dsh_core::session::store::StoreError;
use dsh_core::session::{ErrorCode, LogEvent};
use dsh_core::testing::call;
use dsh_core::tool::PostExecute;
use tokio::time::sleep;

use super::support::*;
use crate::faulty::faulty_store;

async fn stored_tool_events(rig: &Rig) -> Vec<String> {
    let log = rig.harness.read_session(rig.agent.id()).await.unwrap();
    let events = log.records().filter_map(|record| match &record.event {
        LogEvent::ToolOutcome(outcome) => {
            Some(format!("outcome {}", outcome.content[0].as_text()?))
        }
        LogEvent::ToolResult(r) => Some(format!("result {}", r.message.tool_result()?.text())),
        _ => None,
    });
    events.collect()
}

#[tokio::test]
async fn only_a_read_only_body_starts_before_its_dispatch_is_durable() {
    let body = |_: NoArgs, agent: LocalAgent| async move {
        Ok(agent.session().synced() == agent.session().log().len())
    };
    let tools = [Tool::new("read", "", body).read_only(), Tool::new("write", "", body)];
    let rig = Rig::new(call("read", "").call("write", ""), |agent| agent.tools(tools)).await;
    assert_eq!(rig.run().await, [ok("false"), ok("true")]);
}

#[tokio::test(start_paused = true)]
async fn what_has_finished_is_durable_while_a_sibling_still_runs() {
    let tool = Trace::new().tool("t").parallel();
    let rig = Rig::new(naps([("t", 10), ("t", 100), ("t", 20)]), |agent| agent.tool(tool)).await;
    let run = rig.agent.run("go").start().await.unwrap();
    sleep(ms(15)).await;
    assert_eq!(stored_tool_events(&rig).await, ["result 0"]);
    sleep(ms(10)).await;
    assert_eq!(stored_tool_events(&rig).await, ["result 0", "outcome 2"]);
    run.await.unwrap();
    assert_eq!(stored_tool_events(&rig).await, ["result 0", "outcome 2", "result 1", "result 2"]);
}

#[tokio::test(start_paused = true)]
async fn that_a_tool_ran_is_durable_while_a_policy_reviews_its_output() {
    let ran = "The tool ran and succeeded, but its output was lost when the turn was interrupted.";
    let rig = Rig::new(call("t", ""), |agent| agent.tool(constant("t", "raw"))).await;
    rig.context().on(|_: PostExecute, _: Next<PostExecute>| async {
        sleep(ms(10)).await;
        Ok(ToolOutput::new("reviewed"))
    });
    rig.run().await;
    assert_eq!(stored_tool_events(&rig).await, [&format!("outcome {ran}"), "result reviewed"]);
}

#[tokio::test(start_paused = true)]
async fn no_body_runs_once_the_store_has_failed_and_the_agent_stays_usable() {
    let failed = AtomicBool::new(false);
    let flaky = faulty_store(move |records| {
        let dispatch = records.iter().any(|record| record.event.kind() == "tool/call");
        (dispatch && !failed.swap(true, SeqCst)).then(|| StoreError::other("disk full"))
    });
    let trace = Trace::new();
    let harness = Harness::builder().store(flaky).tool(trace.tool("t").parallel());
    let rig = Rig::on(harness, naps([("t", 1); 2]), |h| h.agent("scripted/model")).await;
    assert_eq!(rig.agent.run("go").await.unwrap_err().code, ErrorCode::Store);
    let expected = [
        "The call did not run, because the session could not be stored.",
        "The turn was interrupted before this call started. It did not run.",
    ];
    assert_eq!(rig.run().await, expected.map(|text| error(ErrorCode::ToolNotStarted, text)));
    assert_eq!(trace.entries(), []);
}
