//! An agent whose model makes one batch of calls, and tools that record what they do.

use std::sync::Arc;
use std::time::Duration;

use dsh_core::HarnessBuilder;
use dsh_core::agent::AgentBuilder;
use dsh_core::prelude::*;
use dsh_core::session::{ErrorCode, Log, LogEvent};
use dsh_core::testing::{ScriptedModel, ScriptedReply, assert_logged, say};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::{Instant, sleep};

/// A call's error code, and the text that the model gets.
pub type Seen = (Option<ErrorCode>, String);

pub fn ok(text: &str) -> Seen {
    (None, text.into())
}

pub fn error(code: ErrorCode, text: &str) -> Seen {
    (Some(code), text.into())
}

pub fn invalid(problem: &str) -> Seen {
    let text = format!("Invalid arguments: {problem}. Correct them and call the tool again.");
    error(ErrorCode::InvalidArgs, &text)
}

pub fn answers(log: &Log) -> Vec<Seen> {
    let results = log.records().filter_map(|record| match &record.event {
        LogEvent::ToolResult(result) => {
            Some((result.error.clone(), result.message.tool_result()?.text()))
        }
        _ => None,
    });
    results.collect()
}

pub struct Rig {
    pub model: ScriptedModel,
    pub harness: Harness,
    pub agent: Agent,
}

impl Rig {
    pub async fn new(
        calls: ScriptedReply,
        agent: impl FnOnce(AgentBuilder) -> AgentBuilder,
    ) -> Self {
        Self::on(Harness::builder(), calls, |harness| agent(harness.agent("scripted/model"))).await
    }

    pub async fn on(
        harness: HarnessBuilder,
        calls: ScriptedReply,
        agent: impl FnOnce(&Harness) -> AgentBuilder,
    ) -> Self {
        let model = ScriptedModel::new([calls, say("done")]);
        let harness = harness.plugin(model.clone()).start().await.unwrap();
        Self { agent: agent(&harness).create().await.unwrap(), harness, model }
    }

    pub fn context(&self) -> Context {
        self.agent.local().unwrap().context().clone()
    }

    pub async fn answers(&self) -> Vec<Seen> {
        answers(&self.agent.log().await.unwrap())
    }

    /// Runs a turn, which must go on to its final reply whatever became of the calls.
    pub async fn run(&self) -> Vec<Seen> {
        assert_eq!(self.agent.run("go").await.unwrap().text(), "done");
        assert_logged(&self.harness, &self.model).await;
        self.answers().await
    }

    pub fn offered(&self) -> Vec<String> {
        self.model.requests()[0].header().tools.iter().map(|tool| tool.name.clone()).collect()
    }
}

pub async fn run_tool(tool: Tool, calls: ScriptedReply) -> Vec<Seen> {
    Rig::new(calls, |agent| agent.tool(tool)).await.run().await
}

pub fn constant(name: &str, text: &'static str) -> Tool {
    Tool::new(name, "", move |_: NoArgs| async move { Ok(text) })
}

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[derive(Deserialize, JsonSchema)]
pub struct Nap {
    pub tag: String,
    pub ms: u64,
}

/// Calls of [`Trace::tool`]s, tagged with their positions.
pub fn naps<'a>(calls: impl IntoIterator<Item = (&'a str, u64)>) -> ScriptedReply {
    calls.into_iter().enumerate().fold(ScriptedReply::default(), |reply, (tag, (tool, ms))| {
        reply.call(tool, json!({ "tag": tag.to_string(), "ms": ms }))
    })
}

pub fn tag(call: &Call) -> &str {
    call.arguments()["tag"].as_str().unwrap()
}

/// What happened, and at which virtual millisecond.
#[derive(Clone)]
pub struct Trace(Instant, Arc<Mutex<Vec<(String, u64)>>>);

impl Trace {
    pub fn new() -> Self {
        Self(Instant::now(), Arc::default())
    }

    pub fn now(&self) -> u64 {
        self.0.elapsed().as_millis().try_into().unwrap()
    }

    pub fn note(&self, what: impl Into<String>) {
        self.1.lock().push((what.into(), self.now()));
    }

    pub fn entries(&self) -> Vec<(String, u64)> {
        self.1.lock().clone()
    }

    pub fn timeline(&self) -> Vec<String> {
        self.entries().iter().map(|(what, at)| format!("{what} at {at}")).collect()
    }

    /// Sleeps, ignoring any cancel, and returns its tag.
    pub fn tool(&self, name: &str) -> Tool {
        let trace = self.clone();
        Tool::new(name, "", move |nap: Nap| async move {
            trace.note(format!("start {}", nap.tag));
            sleep(ms(nap.ms)).await;
            trace.note(format!("end {}", nap.tag));
            Ok(nap.tag)
        })
    }
}
