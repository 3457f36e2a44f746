//! A model that does what its prompt says, and tools that count their calls.

pub use std::sync::{Arc, Mutex};
pub use std::time::Duration;

use dsh_core::HarnessBuilder;
use dsh_core::agent::AgentBuilder;
pub use dsh_core::prelude::*;
pub use dsh_core::session::LogEvent;
use dsh_core::testing::ScriptedModel;
pub use dsh_script::{CodeMode, CreatorTools, ScriptPlugin};
pub use serde_json::Value;

#[path = "../../../dsh-tools/tests/tools/standard/parrot.rs"]
mod parrot;
pub use parrot::parrot;

pub const MODEL: &str = "scripted/model";

pub fn line(tool: &str, arguments: Value) -> String {
    format!("{tool} {arguments}")
}

pub fn program(code: &str) -> String {
    line("run_code", json!({ "code": code }))
}

pub fn harness() -> HarnessBuilder {
    Harness::builder().plugin(ScriptedModel::from_fn(parrot)).plugin(dsh_core::plugins::commands)
}

/// The notes of the calls that have run.
#[derive(Clone, Default)]
pub struct Ran(Arc<Mutex<Vec<String>>>);

#[derive(serde::Deserialize, JsonSchema)]
struct Note {
    /// What to note.
    note: String,
    /// How long to take.
    ms: Option<u64>,
}

impl Ran {
    pub fn push(&self, note: impl Into<String>) {
        self.0.lock().unwrap().push(note.into());
    }

    pub fn all(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }

    pub async fn until(&self, note: &str) {
        eventually(|| self.all().iter().any(|it| it.contains(note))).await;
    }

    /// `look` is read-only, `pay` is not, and `launch` needs approval. Each returns `{ note }`.
    pub fn tools(&self) -> [Tool; 3] {
        let tool = |name: &str| {
            let ran = self.clone();
            Tool::new(
                name,
                format!("Does `{name}`."),
                move |Note { note, ms }, call: Call| async move {
                    ran.push(&note);
                    if let Some(ms) = ms {
                        call.cancellation()
                            .until_cancelled(tokio::time::sleep(Duration::from_millis(ms)))
                            .await
                            .ok_or("cut short")?;
                    }
                    Ok(json!({ "note": note }))
                },
            )
        };
        [
            tool("look").read_only(),
            tool("pay"),
            tool("launch").parallel().policy(|_: Call| async { Ok(Verdict::ask("it is final")) }),
        ]
    }

    pub fn on(&self, builder: HarnessBuilder) -> HarnessBuilder {
        self.tools().into_iter().fold(builder, HarnessBuilder::tool)
    }
}

pub async fn eventually(holds: impl Fn() -> bool) {
    let wait = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), wait).await.unwrap();
}

pub struct User {
    pub harness: Harness,
    pub agent: LocalAgent,
    pub ran: Ran,
}

impl User {
    pub async fn new(setup: impl FnOnce(HarnessBuilder) -> HarnessBuilder) -> Result<Self> {
        Self::with_agent(setup, |it| it).await
    }

    pub async fn with_agent(
        setup: impl FnOnce(HarnessBuilder) -> HarnessBuilder,
        own: impl FnOnce(AgentBuilder) -> AgentBuilder,
    ) -> Result<Self> {
        let ran = Ran::default();
        let harness = setup(ran.on(harness())).start().await?;
        Ok(Self { agent: own(harness.agent(MODEL)).create().await?.local().unwrap(), harness, ran })
    }

    pub async fn coding() -> Result<Self> {
        Self::new(|it| it.plugin(CodeMode::new())).await
    }

    /// The answer, with all that is asked approved.
    pub async fn says(&self, prompt: impl Into<String>) -> String {
        approving(&self.agent, prompt).await
    }

    pub async fn runs(&self, code: &str) -> String {
        self.says(program(code)).await
    }

    pub async fn calls(&self, tool: &str, arguments: Value) -> String {
        self.says(line(tool, arguments)).await
    }

    pub async fn command(&self, line: &str) -> Result<String> {
        self.agent
            .context()
            .get::<dsh_core::commands::Commands>()
            .unwrap()
            .run(&self.agent, line)
            .await
    }

    pub fn events(&self) -> Vec<LogEvent> {
        self.agent.session().read(|log| log.records().map(|it| it.event.clone()).collect())
    }

    /// The system prompt and the tools of the latest request.
    pub fn header(&self) -> (String, Vec<String>) {
        let header = self.agent.session().read(|log| log.request_header().cloned()).unwrap();
        (header.system.clone(), header.tools.iter().map(|it| it.name.clone()).collect())
    }

    pub async fn resumed(self) -> Result<Self> {
        self.agent.dispose().await?;
        Ok(Self {
            agent: self.harness.agent(MODEL).open(self.agent.id()).await?.local().unwrap(),
            ..self
        })
    }
}

pub async fn approving(agent: &Agent, prompt: impl Into<String>) -> String {
    let mut outcome = agent.run(prompt.into()).await.unwrap();
    while let Some(ask) = outcome.asks.first() {
        outcome = agent.answer(&ask.id, Answer::approve("ada")).await.unwrap();
    }
    assert!(outcome.is_completed(), "{outcome:?}");
    outcome.text()
}

#[track_caller]
pub fn assert_has(text: impl AsRef<str>, parts: &[&str]) {
    let text = text.as_ref();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

/// Each fiber with its state and effects.
pub fn tree(harness: &Harness) -> String {
    harness.context().fiber().inspect().to_string()
}
