use std::net::SocketAddr;
use std::time::Duration;

use dsh_core::HarnessBuilder;
pub use dsh_core::prelude::*;
pub use dsh_core::serde_json::Value;
use dsh_core::session::{Role, Source, ToolResult};
use dsh_core::testing::{ScriptedModel, call, say};
use dsh_core::tool::Tools;
pub use dsh_providers::McpServer;
pub use dsh_server::McpService;

/// Its model makes the call that each prompt spells out.
pub fn builder() -> HarnessBuilder {
    Harness::builder().plugin(ScriptedModel::from_fn(|request| match request.history().last() {
        Some(last) if last.role == Role::User && last.source == Source::User => {
            let prompt = last.text();
            let (tool, arguments) = prompt.split_once(' ').unwrap();
            call(tool, arguments)
        }
        _ => say("Done."),
    }))
}

pub async fn start(harness: &Harness, tool: &str, arguments: Value) -> Result<Run> {
    Ok(harness
        .agent("scripted/model")
        .create()
        .await?
        .run(format!("{tool} {arguments}"))
        .start()
        .await?)
}

pub async fn result_of(mut run: Run) -> ToolResult {
    while let Some(event) = run.next().await {
        if let RunEvent::ToolResult { result, .. } = event {
            return result;
        }
    }
    panic!("the call has no result: {:?}", run.await)
}

pub async fn use_tool(harness: &Harness, tool: &str, arguments: Value) -> ToolResult {
    result_of(start(harness, tool, arguments).await.unwrap()).await
}

pub fn tools_of(harness: &Harness) -> Vec<String> {
    let ctx = harness.context();
    ctx.get::<Tools>().unwrap().schemas(ctx).iter().map(|tool| tool.name.clone()).collect()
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

/// A server on an executor of its own, so that dropping it cuts every connection.
pub struct Listening {
    pub address: SocketAddr,
    executor: Option<tokio::runtime::Runtime>,
}

impl Listening {
    pub fn on(port: u16, router: axum::Router) -> Result<Self> {
        let executor =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let listener = std::net::TcpListener::bind(("127.0.0.1", port))?;
        listener.set_nonblocking(true)?;
        let (address, app) =
            (listener.local_addr()?, axum::Router::new().nest_service("/mcp", router));
        executor
            .spawn(async { axum::serve(tokio::net::TcpListener::from_std(listener)?, app).await });
        Ok(Self { address, executor: Some(executor) })
    }

    pub fn url(&self) -> String {
        format!("http://{}/mcp", self.address)
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.executor.take().unwrap().shutdown_background();
    }
}
