//! A user with a home and a project, and a model server that does what each prompt says.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
pub use dsh_core::prelude::*;
pub use serde_json::Value;
use tokio::io::AsyncWriteExt;

pub const DSH: &str = env!("CARGO_BIN_EXE_dsh");
/// Not every machine has a sandbox.
pub const FULL_ACCESS: &str = "- { id: policy, config: { mode: danger-full-access } }";

/// `call TOOL JSON` makes that call, `fail` fails, `slow` takes a while, and all else is echoed, as a tool's result is.
async fn model(Json(request): Json<Value>) -> axum::response::Response {
    let mut latest =
        request["messages"].as_array().unwrap().iter().rev().map(|it| match &it["content"] {
            Value::Array(parts) => parts[0]["text"].as_str().unwrap(),
            other => other.as_str().unwrap_or_default(),
        });
    let is_context = |it: &&str| {
        ["Runtime context", "Follow these", "<skills", "<hook"]
            .iter()
            .any(|start| it.starts_with(start))
    };
    let said = latest.find(|it| !is_context(it)).unwrap();
    let said = said.split("Runtime context").next().unwrap().trim();
    let (delta, reason) = match said.strip_prefix("call ").and_then(|it| it.split_once(' ')) {
        Some((name, arguments)) => {
            let call = json!({ "index": 0, "id": "c1", "type": "function", "function": { "name": name, "arguments": arguments } });
            (json!({ "tool_calls": [call] }), "tool_calls")
        }
        None if said == "slow" => {
            tokio::time::sleep(Duration::from_millis(500)).await;
            (json!({ "content": "At last." }), "stop")
        }
        None if said == "fail" => return StatusCode::SERVICE_UNAVAILABLE.into_response(),
        None => (json!({ "content": format!("Heard: {}", said.replace("ESC", "\x1b")) }), "stop"),
    };
    let chunk = json!({
        "choices": [{ "index": 0, "delta": delta, "finish_reason": reason }],
        "usage": { "prompt_tokens": 10, "completion_tokens": 2 },
    });
    ([("content-type", "text/event-stream")], format!("data: {chunk}\n\ndata: [DONE]\n\n"))
        .into_response()
}

pub struct User {
    folder: tempfile::TempDir,
    pub url: String,
}

#[derive(Debug)]
pub struct Ended {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Ended {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.out
    }

    #[track_caller]
    pub fn fails(self, code: i32, saying: &str) {
        assert!(self.code == code && self.err.contains(saying), "{self:?}");
    }
}

impl User {
    pub async fn new() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/v1", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(model)).into_future());
        let user = Self { folder: tempfile::tempdir().unwrap(), url };
        std::fs::create_dir(user.at("project")).unwrap();
        user
    }

    pub fn at(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        std::fs::create_dir_all(self.at(name).parent().unwrap()).unwrap();
        std::fs::write(self.at(name), text).unwrap();
    }

    pub fn command(&self, args: &[&str]) -> tokio::process::Command {
        let mut command = tokio::process::Command::new(DSH);
        command
            .args(args)
            .current_dir(self.at("project"))
            .env_clear()
            .env("HOME", self.at("user"))
            .env("DSH_HOME", self.at("home"));
        command.env("PATH", std::env::var("PATH").unwrap()).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub async fn pipe(&self, args: &[&str], input: &str) -> Ended {
        let mut child = self.command(args).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
        let output = tokio::time::timeout(Duration::from_secs(60), child.wait_with_output())
            .await
            .unwrap()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ended {
            code: output.status.code().unwrap(),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }

    pub async fn dsh(&self, args: &[&str]) -> Ended {
        self.pipe(args, "").await
    }

    pub async fn run(&self, args: &[&str]) -> Ended {
        self.dsh(&[&["run", "--base-url", &self.url], args].concat()).await
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{text}\nhas no {part:?}");
}

pub async fn eventually(test: impl Fn() -> bool) -> bool {
    let poll = async {
        while !test() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), poll).await.is_ok()
}

/// A call that needs approval on any machine.
pub const WIDER: &str = r#"call bash {"command":"echo ran > ../proof","sandbox_permissions":"danger-full-access","justification":"I must"}"#;
