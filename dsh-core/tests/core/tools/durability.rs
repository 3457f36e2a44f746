//! What the store has while tools run.

use std::sync::Arc;

use dsh_core::prelude::*;
use dsh_core::session::store::{Filter, LogWriter, MemoryStore, SessionStore, StoreError};
use dsh_core::session::{ErrorCode, Log, LogEvent, Record, SessionHeader, SessionId, Sessions};
use dsh_core::testing::call;
use dsh_core::tool::PostExecute;
use tokio::time::sleep;

use super::support::*;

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

/// Fails the first write that holds a dispatch.
struct Flaky(MemoryStore);

struct FlakyWriter {
    inner: Box<dyn LogWriter>,
    failed: bool,
}

#[cordis::service]
impl SessionStore for Flaky {
    async fn create(&self, header: Arc<SessionHeader>) -> Result<Box<dyn LogWriter>, StoreError> {
        Ok(Box::new(FlakyWriter { inner: self.0.create(header).await?, failed: false }))
    }

    async fn open(&self, id: SessionId) -> Result<(Log, Box<dyn LogWriter>), StoreError> {
        self.0.open(id).await
    }

    async fn read(&self, id: SessionId) -> Result<Log, StoreError> {
        self.0.read(id).await
    }

    async fn header(&self, id: SessionId) -> Result<Arc<SessionHeader>, StoreError> {
        self.0.header(id).await
    }

    async fn list(&self, filter: Filter) -> Result<Vec<Arc<SessionHeader>>, StoreError> {
        self.0.list(filter).await
    }

    async fn delete(&self, id: SessionId) -> Result<(), StoreError> {
        self.0.delete(id).await
    }
}

#[cordis::service]
impl LogWriter for FlakyWriter {
    async fn append(&mut self, records: Vec<Arc<Record>>) -> Result<(), StoreError> {
        let dispatch = records.iter().any(|record| record.event.kind() == "tool/call");
        if dispatch && !std::mem::replace(&mut self.failed, true) {
            return Err(StoreError::other("disk full"));
        }
        self.inner.append(records).await
    }
}

#[tokio::test(start_paused = true)]
async fn no_body_runs_once_the_store_has_failed_and_the_agent_stays_usable() {
    async fn flaky(ctx: Context, sessions: Inject<Sessions>) -> Result<()> {
        sessions.register_store(&ctx, Flaky(MemoryStore::default()))?;
        Ok(())
    }
    let trace = Trace::new();
    let harness = Harness::builder().store(flaky).tool(trace.tool("t").parallel());
    let rig = Rig::on(harness, naps([("t", 1); 2]), |h| h.agent("scripted/model")).await;
    assert_eq!(rig.agent.run("go").await.unwrap_err().code, ErrorCode::Store);
    let expected = [
        "The call did not run, because the session could not be stored.",
        "The turn ended before this call started. It did not run.",
    ];
    assert_eq!(rig.run().await, expected.map(|text| error(ErrorCode::ToolNotStarted, text)));
    assert_eq!(trace.entries(), []);
}
