//! An agent whose model makes the call that each prompt spells out.

use std::path::{Path, PathBuf};
use std::time::Duration;

use dsh_core::HarnessBuilder;
pub use dsh_core::prelude::*;
pub use dsh_core::sandbox::{Mode, SandboxPolicy};
pub use dsh_core::serde_json::{self, Value};
pub use dsh_core::session::ErrorCode;
use dsh_core::session::{Role, Source, ToolResult};
use dsh_core::testing::{ScriptedModel, call, say};
pub use dsh_providers::{MemoryFs, local_world};

pub const MODEL: &str = "scripted/model";

pub fn builder() -> HarnessBuilder {
    Harness::builder().plugin(ScriptedModel::from_fn(|request| {
        let mut input =
            request.history().iter().rev().take_while(|message| message.role != Role::Assistant);
        let Some(prompt) = input.find(|message| message.source == Source::User) else {
            return say("Done.");
        };
        let prompt = prompt.text();
        let (tool, arguments) = prompt.split_once(' ').unwrap();
        call(tool, arguments)
    }))
}

/// With no sandbox, which not every machine has.
pub fn unconfined(workspace: &Path) -> HarnessBuilder {
    builder().plugin(local_world(workspace)).plugin(SandboxPolicy::new().mode(Mode::FullAccess))
}

pub struct User {
    pub harness: Harness,
    pub agent: Agent,
}

#[derive(Debug)]
pub struct Returned {
    pub result: ToolResult,
    pub error: Option<ErrorCode>,
    pub meta: Value,
}

pub async fn returned(mut run: Run) -> Returned {
    let mut returned = None;
    while let Some(event) = run.next().await {
        if let RunEvent::ToolResult { result, error, meta } = event {
            returned = Some(Returned { result, error, meta });
        }
    }
    let outcome = run.await;
    returned.unwrap_or_else(|| panic!("the call has no result: {outcome:?}"))
}

impl User {
    pub async fn of(builder: HarnessBuilder) -> Result<Self> {
        let harness = builder.start().await?;
        Ok(Self { agent: harness.agent(MODEL).create().await?, harness })
    }

    pub async fn with_files(files: &MemoryFs) -> Result<Self> {
        Self::of(
            builder()
                .plugin(files.clone())
                .plugin(dsh_tools::coding_tools)
                .plugin(dsh_tools::editor_tool),
        )
        .await
    }

    pub async fn neighbour(&self) -> Result<Self> {
        Ok(Self { agent: self.harness.agent(MODEL).create().await?, harness: self.harness.clone() })
    }

    pub fn start(&self, tool: &str, arguments: Value) -> Run {
        self.agent.run(format!("{tool} {arguments}"))
    }

    pub async fn call(&self, tool: &str, arguments: Value) -> Returned {
        returned(self.start(tool, arguments)).await
    }

    /// The text of a call that must succeed.
    pub async fn ok(&self, tool: &str, arguments: Value) -> String {
        let returned = self.call(tool, arguments.clone()).await;
        assert_eq!(returned.error, None, "{tool} {arguments}: {}", returned.result.text());
        returned.result.text()
    }

    pub async fn fails(&self, tool: &str, arguments: Value, saying: &str) {
        let Returned { result, error, .. } = self.call(tool, arguments.clone()).await;
        assert!(
            error.is_some() && result.text().contains(saying),
            "{tool} {arguments}: {error:?} {}",
            result.text()
        );
    }

    pub async fn read(&self, path: &str) -> String {
        self.ok("read", json!({ "file_path": path })).await
    }

    pub async fn bash(&self, command: &str) -> String {
        self.ok("bash", json!({ "command": command })).await
    }

    /// A call that must wait for approval. Returns what is asked, and the result once that has `answer`.
    pub async fn asked(&self, tool: &str, arguments: Value, answer: Answer) -> (String, Returned) {
        let outcome = self.start(tool, arguments).await.unwrap();
        assert_eq!(outcome.reason, EndReason::Waiting);
        (
            outcome.asks[0].text.clone(),
            returned(self.agent.answer(&outcome.asks[0].id, answer)).await,
        )
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{text:?} has no {part:?}");
}

pub async fn eventually(test: impl Fn() -> bool) {
    let poll = async {
        while !test() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    assert!(
        tokio::time::timeout(Duration::from_secs(60), poll).await.is_ok(),
        "it never came to pass"
    );
}

/// A script that starts a daemon, and a way to tell whether that still runs.
pub struct Daemon(PathBuf);

impl Daemon {
    pub fn in_folder(folder: &Path, name: &str) -> Self {
        Self(folder.join(name))
    }

    /// It holds a lock for as long as it lives, which shows from outside any namespace.
    pub fn script(&self) -> String {
        let path = self.0.display();
        format!(
            "(setsid flock {path} sh -c 'echo up > {path}; sleep 600' >/dev/null 2>&1 &); until [ -s {path} ]; do sleep 0.01; done"
        )
    }

    pub fn is_running(&self) -> bool {
        std::fs::File::open(&self.0)
            .is_ok_and(|file| file.metadata().unwrap().len() > 0 && file.try_lock().is_err())
    }
}

pub async fn serve(router: axum::Router) -> Result<String> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(url)
}

/// The id in "Started job-7. …" or "Opened terminal-7.".
pub fn id_in(said: &str) -> String {
    said.split([' ', '.']).nth(1).unwrap().into()
}
