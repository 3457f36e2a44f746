//! What the tests of agents and turns share.

use std::fmt::{Debug, Display};
use std::sync::Arc;
use std::time::Duration;

use dsh_core::cordis::CancelToken;
use dsh_core::prelude::*;
use dsh_core::session::event::CancelCause;
use dsh_core::session::store::{MemoryStore, SessionStore};
use dsh_core::session::{Log, LogEvent, Request};
use dsh_core::testing::{ScriptedModel, ScriptedReply, say};
use dsh_core::turn::PreStep;
use parking_lot::Mutex;

use crate::faulty::store_plugin;

pub const MODEL: &str = "scripted/model";
pub const BY_USER: EndReason = EndReason::Cancelled { cause: CancelCause::User };
pub const BY_DISPOSAL: EndReason = EndReason::Cancelled { cause: CancelCause::Disposed };

/// Does nothing.
#[tool]
pub async fn noop() -> String {
    "done".to_owned()
}

/// Answers `x` with `re: x`, and stalls in its answer to `hang`.
pub fn echo() -> ScriptedModel {
    ScriptedModel::from_fn(|request| match last_text(request).as_str() {
        "hang" => say("so far").hang(),
        text => say(format!("re: {text}")),
    })
}

pub fn last_text(request: &Request) -> String {
    request.messages().last().map(|message| message.text()).unwrap_or_default()
}

/// Storage that outlives a harness, as a disk outlives a process.
#[derive(Clone, Default)]
pub struct Disk(pub MemoryStore);

impl Disk {
    /// With the first `len` records of `log`, as a crash would leave them.
    pub async fn holding(log: &Log, len: u64) -> Result<Self> {
        let (disk, part) = (Self::default(), log.prefix(len).ok_or("past the end")?);
        disk.0
            .import(part.header().clone(), part.records().cloned().collect(), part.state())
            .await?;
        Ok(disk)
    }

    /// Cut after the last event of this type.
    pub async fn cut_after(log: &Log, kind: &str) -> Result<Self> {
        let last =
            log.records().rfind(|record| record.event.kind() == kind).ok_or("no such event")?;
        Self::holding(log, last.seq + 1).await
    }

    pub async fn start(&self, model: &ScriptedModel) -> Result<Harness> {
        let store = store_plugin(self.0.clone());
        Ok(Harness::builder().store(store).plugin(model.clone()).start().await?)
    }
}

/// Makes `calls` when a user has spoken, and then says what their results were.
pub fn calling(calls: ScriptedReply) -> ScriptedModel {
    ScriptedModel::from_fn(move |request| {
        let history = request.history().iter().rev();
        let mut results: Vec<_> = history.map_while(|it| Some(it.tool_result()?.text())).collect();
        results.reverse();
        if results.is_empty() { calls.clone() } else { say(results.join(" | ")) }
    })
}

pub async fn start(model: &ScriptedModel) -> Result<Harness> {
    Ok(Harness::builder().plugin(model.clone()).start().await?)
}

/// An agent with the tool `noop`, alone in its harness.
pub struct Rig {
    pub harness: Harness,
    pub agent: Agent,
    pub model: ScriptedModel,
}

impl Rig {
    pub async fn new(model: ScriptedModel) -> Result<Self> {
        let harness = start(&model).await?;
        let agent = harness.agent(MODEL).tool(noop).create().await?;
        Ok(Self { harness, agent, model })
    }

    pub async fn scripted(replies: impl IntoIterator<Item = ScriptedReply>) -> Result<Self> {
        Self::new(ScriptedModel::new(replies)).await
    }

    pub fn ctx(&self) -> &Context {
        self.harness.context()
    }
}

/// Returns once every other task waits, since only then does a paused clock move.
pub async fn settle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

/// Sends a prompt, and lets its turn get as far as it can.
pub async fn under_way(agent: &Agent, prompt: &str) -> Result<Run> {
    let run = agent.run(prompt).start().await?;
    settle().await;
    Ok(run)
}

/// Holds every step back before it opens, until the token is cancelled.
pub fn hold_steps(ctx: &Context) -> CancelToken {
    let release = CancelToken::new();
    let released = release.clone();
    ctx.on(|event: PreStep, next: Next<PreStep>| async move {
        released.cancelled().await;
        next.run(event).await
    });
    release
}

/// Plugin: asks for approval of each call of a tool whose name begins with `pay`.
pub async fn ask_before_paying(ctx: Context) -> Result<()> {
    ctx.on(|call: PreExecute| async move {
        Ok(if call.name().starts_with("pay") { Verdict::ask("it costs") } else { Verdict::Allow })
    });
    Ok(())
}

pub fn count(log: &Log, kind: &str) -> usize {
    log.records().filter(|record| record.event.kind() == kind).count()
}

pub async fn events(mut run: Run) -> Vec<RunEvent> {
    let mut events = Vec::new();
    while let Some(event) = run.next().await {
        events.push(event);
    }
    events
}

pub fn kinds(log: &Log) -> Vec<&str> {
    log.records().map(|record| record.event.kind()).collect()
}

pub fn endings(log: &Log) -> Vec<EndReason> {
    let reasons = log.records().filter_map(|record| match &record.event {
        LogEvent::TurnEnd(end) => Some(end.reason.clone()),
        _ => None,
    });
    reasons.collect()
}

/// A message's text, with a call as `name()` and a result as `-> text`, or `-> error`.
pub fn line(message: &Arc<Message>) -> String {
    match message.tool_result() {
        Some(result) if result.is_error => "-> error".to_owned(),
        Some(result) => format!("-> {}", result.text()),
        None => message.tool_calls().fold(message.text(), |text, call| text + &call.name + "()"),
    }
}

pub async fn transcript(agent: &Agent) -> Result<Vec<String>> {
    Ok(agent.history().await?.iter().map(line).collect())
}

pub async fn waiting(agent: &Agent) -> Result<Vec<String>> {
    Ok(agent.inbox().await?.iter().map(|queued| queued.message.text()).collect())
}

pub fn tool_names(request: &Request) -> Vec<&str> {
    request.header().tools.iter().map(|tool| tool.name.as_str()).collect()
}

pub fn named_tool(name: &str) -> Tool {
    Tool::new(name, "Does nothing.", |_: NoArgs| async { Ok("done".to_owned()) })
}

#[track_caller]
pub fn assert_fails(result: Result<impl Debug, impl Display>, part: &str) {
    match result {
        Ok(value) => panic!("expected an error with {part:?}, got {value:?}"),
        Err(error) => assert!(error.to_string().contains(part), "{part:?} is not in: {error}"),
    }
}

/// Asserts that all is closed, and that each call is followed by its result.
#[track_caller]
pub fn assert_whole(log: &Log) {
    assert!(!log.in_turn(), "a turn is open: {:?}", kinds(log));
    let mut messages = log.history().iter();
    while let Some(message) = messages.next() {
        assert_eq!(message.tool_result(), None);
        for call in message.tool_calls() {
            let result = messages.next().and_then(|next| next.tool_result());
            assert_eq!(result.map(|result| &result.tool_call_id), Some(&call.id));
        }
    }
}

/// What listeners have seen. Clones share it.
#[derive(Clone, Default)]
pub struct Notes(Arc<Mutex<Vec<String>>>);

impl Notes {
    pub fn add(&self, note: impl Display) {
        self.0.lock().push(note.to_string());
    }

    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }

    /// A tool that notes its name each time it runs, and returns it.
    pub fn tool(&self, name: &'static str) -> Tool {
        let notes = self.clone();
        Tool::new(name, "Does it.", move |_: NoArgs| async move {
            notes.add(name);
            Ok(name)
        })
    }
}
