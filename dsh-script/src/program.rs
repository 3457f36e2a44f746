//! Running a script as one call of a tool, so that it can be run again from the log.

use std::sync::Arc;

use dsh_core::code::{CodeRuntime, Instance, Message, Script};
use dsh_core::prelude::{Call, Result, ToolOutput, json};
use dsh_core::session::{ErrorCode, Failure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::bridge::{Bridge, now, text_of};

const NEVER_ENDS: &str = "The script waits for a promise that nothing will settle.";

pub(crate) struct Program {
    pub(crate) runtime: Arc<dyn CodeRuntime>,
    /// Its prelude's `main` gets `tools` and `args`.
    pub(crate) script: Script,
    pub(crate) tools: Vec<String>,
    pub(crate) args: Value,
    /// Whether a person sees each line as it is printed.
    pub(crate) reports: bool,
}

/// All that a program has besides its results.
#[derive(Serialize, Deserialize)]
struct Start {
    /// JavaScript's readers of the log keep 53 bits.
    seed: u64,
    time: u64,
    tools: Vec<String>,
}

/// Without a Markdown fence around it. Its lines keep their numbers.
fn unfenced(source: Arc<str>) -> Arc<str> {
    let inner = source.trim_end().strip_prefix("```").and_then(|it| it.strip_suffix("```"));
    inner.and_then(|it| Some(it[it.find('\n')?..].into())).unwrap_or(source)
}

impl Program {
    pub(crate) async fn run(mut self, call: Call) -> Result<ToolOutput> {
        let ctx = call.agent().context();
        let fresh = Start { seed: ctx.runtime().random() >> 11, time: now(ctx), tools: self.tools };
        let entered = fresh.time;
        let Start { seed, time, tools } = call.memo("start", async { Ok(fresh) }).await?;
        (self.script.seed, self.script.source) = (seed, unfenced(self.script.source));
        let bridge = Bridge::new(&call, &tools)?;
        let mut run = Running {
            call: &call,
            bridge,
            printed: Vec::new(),
            reports_from: self.reports.then_some(entered),
        };
        let argument = json!({ "tools": tools, "args": self.args }).to_string();
        let work =
            async { run.drive(self.runtime.start(self.script).await?, argument, time).await };
        let ended = call.cancellation().until_cancelled(work).await;
        let Running { bridge, mut printed, .. } = run;
        let output = match ended
            .unwrap_or_else(|| Err(Failure::new(ErrorCode::Aborted, "The script was cancelled.")))
        {
            Ok(json) if json.is_empty() && printed.is_empty() => {
                ToolOutput::new("[It printed and returned nothing.]")
            }
            Ok(json) => {
                printed.extend((!json.is_empty()).then(|| text_of(json)));
                printed.extend(bridge.has_timers().then(|| {
                    "[It returned before all its timers had rung, and those were dropped.]".into()
                }));
                ToolOutput::new(printed.join("\n"))
            }
            Err(failure) => {
                printed.push(failure.message);
                ToolOutput::error(failure.code, printed.join("\n"))
            }
        };
        Ok(bridge.finish(output).await)
    }
}

struct Running<'a> {
    call: &'a Call,
    bridge: Bridge,
    printed: Vec<String>,
    /// What is printed before this time has been reported by an earlier entry.
    reports_from: Option<u64>,
}

impl Running<'_> {
    /// What it returns, once its calls have ended too: one that it forgot to await is still meant to run.
    async fn drive(
        &mut self,
        mut script: Box<dyn Instance>,
        argument: String,
        mut now: u64,
    ) -> Result<String, Failure> {
        let (mut next, mut returned) =
            (Message::Call { id: 0, name: "main".into(), argument }, None);
        loop {
            let mut failed = None;
            for message in self.bridge.calls.beside(script.send(next, now)).await {
                match message {
                    Message::Call { id, name, argument } => {
                        self.bridge.start(id, name, argument)?
                    }
                    Message::Timer { id, delay } => self.bridge.wait(id, delay)?,
                    Message::Cleared { id } => self.bridge.clear(id),
                    Message::Print(line) => {
                        if self.reports_from.is_some_and(|from| now >= from) {
                            self.call.progress(format!("{line:.500}"));
                        }
                        self.printed.push(line);
                    }
                    Message::Reply { result: Ok(json), .. } => returned = Some(json),
                    Message::Reply { result: Err(failure), .. } | Message::Stopped(failure) => {
                        failed = Some(failure)
                    }
                    _ => {}
                }
            }
            failed.map_or(Ok(()), Err)?;
            // One that returns nothing may have left its work to a function that it didn't await.
            let is_over = |json: &mut String| {
                !(self.bridge.calls.has_calls() || json.is_empty() && self.bridge.has_timers())
            };
            if let Some(json) = returned.take_if(is_over) {
                return Ok(json);
            }
            let (reply, time) = self
                .bridge
                .next()
                .await?
                .ok_or_else(|| Failure::new(ErrorCode::ToolFailed, NEVER_ENDS))?;
            (next, now) = (reply, now.max(time));
        }
    }
}
