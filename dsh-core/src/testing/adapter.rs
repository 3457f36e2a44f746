//! The suite for model adapters.

use cordis::{BoxPlugin, Result};
use dsh_session::event::{EndReason, Finish};
use dsh_session::{ErrorCode, Failure, LogEvent, Message, Opaque, ToolCall, Usage};
use serde_json::{Map, Value, json};

use super::{ScriptedModel, say};
use crate::model::Chunk;
use crate::{Agent, Harness, RunEvent, Tool};

/// What a [`FakeProvider`] is to answer one request with, in its own protocol.
#[derive(Debug, Clone, PartialEq)]
pub enum Canned {
    /// A whole reply.
    Reply {
        /// Its reasoning, which may be empty.
        reasoning: String,
        /// Its text, which may be empty.
        text: String,
        /// Its calls. A protocol that has no ids leaves them out.
        calls: Vec<ToolCall>,
        /// Whether it ends at the output limit.
        cut_off: bool,
        /// Its input and output tokens.
        tokens: (u64, u64),
    },
    /// This text, and then the connection is lost.
    BreakOff(String),
    /// This text, and then nothing.
    Stall(String),
    /// A refusal, as the provider words the failure with this code. A rate limit asks for a wait of 7 seconds.
    Refusal(ErrorCode),
}

/// A stand-in for a provider's server, with the adapter under test pointed at it.
pub trait FakeProvider {
    /// A plugin that registers the adapter as the provider `test`.
    fn plugin(&self) -> BoxPlugin;

    /// The body of each request so far.
    fn received(&self) -> Vec<String>;
}

/// Checks that an adapter keeps the contract of [`ModelAdapter`](crate::model::ModelAdapter). `start` makes
/// a fake that gives these answers in order. It runs on Tokio.
///
/// # Panics
/// At the first rule that is broken, which it names.
pub async fn check_adapter<F: FakeProvider>(start: impl AsyncFn(Vec<Canned>) -> F) {
    let check = |rule: &str, kept: Result<()>| {
        kept.unwrap_or_else(|error| panic!("the adapter breaks the rule that {rule}: {error}"));
    };
    check("text, reasoning and usage are read apart", reads_a_reply(&start).await);
    check("calls run, and go back with their results", round_trips_calls(&start).await);
    check("a reply that is cut off runs no call", reads_a_cut(&start).await);
    check(
        "an attempt is one request, and its failure has the right code",
        reads_failures(&start).await,
    );
    check("text is streamed, and a cancel ends the stream", streams(&start).await);
    check("another model's reasoning and data are not sent", leaves_out_foreign(&start).await);
}

fn reply(reasoning: &str, text: &str, calls: &[&str], cut_off: bool) -> Canned {
    let call = |word: &&str| ToolCall {
        id: format!("call{word}").into(),
        name: "shout".into(),
        arguments: json!({ "word": word }).to_string(),
    };
    let calls = calls.iter().map(call).collect();
    Canned::Reply {
        reasoning: reasoning.into(),
        text: text.into(),
        calls,
        cut_off,
        tokens: (120, 30),
    }
}

fn same<T: PartialEq + std::fmt::Debug>(got: T, expected: T) -> Result<()> {
    if got == expected { Ok(()) } else { Err(format!("expected {expected:?}, got {got:?}").into()) }
}

fn holds(body: &str, parts: &[&str]) -> Result<()> {
    let missing = parts.iter().find(|part| !body.contains(**part));
    missing.map_or(Ok(()), |part| Err(format!("{part:?} is not in the request {body}").into()))
}

fn shout() -> Tool {
    Tool::new("shout", "Shouts a word.", |arguments: Map<String, Value>| async move {
        Ok(arguments.get("word").and_then(Value::as_str).unwrap_or_default().to_uppercase())
    })
}

async fn harness(fake: &impl FakeProvider) -> Result<Harness> {
    Ok(Harness::builder().without("retry").plugin(fake.plugin()).tool(shout()).start().await?)
}

async fn agent(fake: &impl FakeProvider) -> Result<Agent> {
    Ok(harness(fake).await?.agent("test/model").system("Mind the otters.").create().await?)
}

async fn reads_a_reply<F: FakeProvider>(start: &impl AsyncFn(Vec<Canned>) -> F) -> Result<()> {
    let text = "Grüße, \"世界\"\n🦀";
    let fake = start(vec![reply("Let me see.", text, &[], false)]).await;
    let outcome = agent(&fake).await?.run("Greet the walrus.").await?;
    let reasoning = outcome.reply.as_deref().map(Message::reasoning);
    same((outcome.text().as_str(), reasoning.as_deref()), (text, Some("Let me see.")))?;
    let Usage { input_tokens, output_tokens, .. } = outcome.usage;
    same(
        (input_tokens, output_tokens, outcome.reason),
        (Some(120), Some(30), EndReason::Completed),
    )?;
    holds(&fake.received().concat(), &["Mind the otters.", "Greet the walrus.", "Shouts a word."])
}

async fn round_trips_calls<F: FakeProvider>(start: &impl AsyncFn(Vec<Canned>) -> F) -> Result<()> {
    let replies = vec![
        reply("", "Shouting now.", &["alpha", "omega"], false),
        reply("", "Done.", &[], false),
    ];
    let fake = start(replies).await;
    let agent = agent(&fake).await?;
    same(agent.run("Shout twice.").await?.text(), "Done.".into())?;
    let results = Vec::from_iter(
        agent.history().await?.iter().filter_map(|it| Some(it.tool_result()?.text())),
    );
    same(results, vec!["ALPHA".to_owned(), "OMEGA".to_owned()])?;
    let last = fake.received().pop().unwrap_or_default();
    holds(&last, &["Shout twice.", "Shouting now.", "alpha", "omega", "ALPHA", "OMEGA"])
}

async fn reads_a_cut<F: FakeProvider>(start: &impl AsyncFn(Vec<Canned>) -> F) -> Result<()> {
    let fake = start(vec![reply("", "As I was", &["alpha"], true)]).await;
    let outcome = agent(&fake).await?.run("Go.").await?;
    same(
        (outcome.text().as_str(), &outcome.reason, outcome.steps),
        ("As I was", &EndReason::MaxTokens, 1),
    )
}

async fn reads_failures<F: FakeProvider>(start: &impl AsyncFn(Vec<Canned>) -> F) -> Result<()> {
    use ErrorCode::{
        ContextWindowExceeded, InvalidCredential, InvalidRequest, Quota, RateLimit, Server,
    };
    let refusals =
        [InvalidCredential, InvalidRequest, ContextWindowExceeded, Quota, RateLimit, Server];
    let cases = refusals.map(|code| (Canned::Refusal(code.clone()), code)).into_iter().chain([
        (Canned::BreakOff("Half a narwhal".into()), ErrorCode::Transport),
        (reply("", "", &[], false), ErrorCode::EmptyResponse),
    ]);
    for (canned, code) in cases {
        let fake = start(vec![canned, reply("", "Back.", &[], false)]).await;
        let agent = agent(&fake).await?;
        let failure = agent.run("One.").await.err();
        let wait = (code == RateLimit).then_some(7000);
        same(
            failure.map(|Failure { code, retry_after_ms, .. }| (code, retry_after_ms)),
            Some((code, wait)),
        )?;
        same(agent.run("Two.").await?.text(), "Back.".into())?;
        same((fake.received().len(), fake.received().concat().contains("narwhal")), (2, false))?;
    }
    Ok(())
}

async fn streams<F: FakeProvider>(start: &impl AsyncFn(Vec<Canned>) -> F) -> Result<()> {
    let fake = start(vec![Canned::Stall("Once".into())]).await;
    let agent = agent(&fake).await?;
    let (mut run, runtime) =
        (agent.run("Go."), agent.local().ok_or("no agent")?.context().runtime().clone());
    let first_text =
        async { while !matches!(run.next().await, Some(RunEvent::Text { .. }) | None) {} };
    let patience = std::time::Duration::from_secs(30);
    runtime.timeout(patience, first_text).await.ok_or("no text came before the reply's end")?;
    run.cancel();
    run.await?;
    let finish = agent.log().await?.records().find_map(|record| match &record.event {
        LogEvent::AssistantMessage(reply) => Some(reply.finish),
        _ => None,
    });
    same(finish, Some(Finish::Interrupted))
}

async fn leaves_out_foreign<F: FakeProvider>(start: &impl AsyncFn(Vec<Canned>) -> F) -> Result<()> {
    let fake = start(vec![reply("", "Fine.", &[], false)]).await;
    let opaque =
        Chunk::Opaque(Opaque { format: "other/signature".into(), data: json!("private seal") });
    let first =
        say("").think("private thought").chunk(opaque).call("shout", json!({ "word": "kelp" }));
    let harness = harness(&fake).await?;
    harness.context().plugin(ScriptedModel::new([first, say("Shouted.")])).await?;
    for model in ["scripted/model", "test/model"] {
        let agent = harness.agent(model).open("chat").await?;
        agent.run("Go.").await?;
        agent.dispose().await?;
    }
    let sent = fake.received().concat();
    holds(&sent, &["kelp", "KELP", "Shouted."]).and(same(sent.contains("private"), false))
}
