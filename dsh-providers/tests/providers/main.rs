//! The real adapter and stores under the real harness, against servers on loopback.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a test fails by panicking")]

mod bodies;
mod corpus;
mod failures;
mod fakes;
mod lifecycles;
mod live;
mod protocols;
mod quirks;
mod replies;
mod requests;
mod server;
mod setup;
mod stores;
#[cfg(unix)]
mod worlds;

use dsh_core::prelude::*;
use dsh_core::session::event::{Finish, Reply};
use dsh_core::session::{Failure, LogEvent};
use dsh_providers::{Protocol, Provider};
use serde_json::Value;
use server::{Response, Server};

const KEY: &str = "sk-test-0123456789";

/// An agent on `test/model`, with no retries.
async fn agent_on(provider: Provider) -> Agent {
    let harness = Harness::builder().without("retry").plugin(provider).start().await.unwrap();
    harness.agent("test/model").create().await.unwrap()
}

/// What a run streamed of one reply, and what the log made of it.
#[derive(Debug)]
struct Reading {
    text: String,
    reasoning: String,
    reply: Result<Reply, Failure>,
}

impl Reading {
    async fn of(response: Response) -> Self {
        Self::over(Protocol::ChatCompletions, response).await
    }

    async fn over(protocol: Protocol, response: Response) -> Self {
        async fn one_request(turn: &mut Turn) -> Result<()> {
            turn.step().await?.ok_or("no step")?.request().await?;
            Ok(())
        }
        let server = Server::start([response]).await;
        let harness = Harness::builder().without("retry");
        let harness = harness.plugin(server.provider().protocol(protocol)).start().await.unwrap();
        let agent = harness.agent("test/model").run_loop(one_request).create().await.unwrap();
        let (mut run, mut text, mut reasoning) = (agent.run("Go."), String::new(), String::new());
        while let Some(event) = run.next().await {
            match event {
                RunEvent::Text { text: delta } => text += &delta,
                RunEvent::Reasoning { text: delta } => reasoning += &delta,
                _ => {}
            }
        }
        let log = agent.log().await.unwrap();
        let reply = log.records().find_map(|record| match &record.event {
            LogEvent::AssistantMessage(reply) => Some(Reply::clone(reply)),
            _ => None,
        });
        let outcome = run.await;
        assert_eq!(
            reply.is_some(),
            outcome.is_ok(),
            "only a reply that succeeds enters the history"
        );
        Self { text, reasoning, reply: outcome.map(|_| reply.unwrap()) }
    }

    /// `{text, reasoning, tool_calls: [{name, arguments}], outcome}`.
    fn summary(&self) -> Value {
        let calls = self.reply.iter().flat_map(Reply::tool_calls).map(|call| {
            let arguments: Value = serde_json::from_str(call.arguments_json()).unwrap();
            json!({ "name": call.name, "arguments": arguments })
        });
        if let Ok(reply) = &self.reply {
            assert_eq!((&reply.text(), &reply.message.reasoning()), (&self.text, &self.reasoning));
        }
        let outcome = match self.reply.as_ref().map(|reply| reply.finish) {
            Ok(Finish::Stop) => "stop",
            Ok(Finish::ToolCalls) => "tool_calls",
            Ok(Finish::MaxTokens) => "max_tokens",
            Ok(other) => panic!("no reply of a server ends as {other:?}"),
            Err(_) => "error",
        };
        let calls: Vec<_> = calls.collect();
        json!({ "text": self.text, "reasoning": self.reasoning, "tool_calls": calls, "outcome": outcome })
    }
}

fn delta(delta: Value) -> String {
    format!("data: {}\n\n", json!({ "choices": [{ "index": 0, "delta": delta }] }))
}

fn finish(reason: &str) -> String {
    format!("data: {}\n\n", json!({ "choices": [{ "delta": {}, "finish_reason": reason }] }))
}

const DONE: &str = "data: [DONE]\n\n";

fn says(text: &str) -> Response {
    Response::events(delta(json!({ "content": text })) + &finish("stop") + DONE)
}
