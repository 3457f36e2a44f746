//! Our client with our server.

use std::sync::Arc;

use dsh_core::cordis::CancelToken;
use dsh_core::session::Image;
use dsh_core::tool::{Asking, Tools};
use parking_lot::Mutex;

use crate::support::*;

const TOKEN: &str = "a long and secret token";

#[derive(Default)]
struct Seen {
    started: CancelToken,
    cancelled: CancelToken,
}

/// Adds two numbers.
#[tool(read_only)]
async fn add(a: i64, b: i64) -> ToolOutput {
    ToolOutput::new((a + b).to_string()).and(Image::from_bytes("image/png", b"png"))
}

/// Waits to be cancelled.
#[tool]
async fn hang(seen: State<Arc<Seen>>, cancel: CancelToken) {
    seen.started.cancel();
    cancel.cancelled().await;
    seen.cancelled.cancel();
}

struct Server {
    harness: Harness,
    service: McpService,
    seen: Arc<Seen>,
    listening: Listening,
}

impl Server {
    async fn start(port: u16) -> Result<Self> {
        let seen = Arc::<Seen>::default();
        let preset = Preset::new("served").tool(add).tool(hang).state(seen.clone());
        let harness = Harness::builder().plugin(preset).start().await?;
        let service = McpService::new(harness.preset("served")).await?;
        Ok(Self { listening: Listening::on(port, service.router(TOKEN))?, harness, service, seen })
    }

    fn described(&self) -> McpServer {
        McpServer::http("sums", self.listening.url())
            .set("Authorization", format!("Bearer {TOKEN}"))
    }

    async fn client(&self) -> Result<Harness> {
        Ok(builder().plugin(self.described().allow_all().plugin()).start().await?)
    }
}

#[tokio::test]
async fn a_call_passes_the_pipeline_on_both_sides() -> Result<()> {
    let server = Server::start(0).await?;
    let (client, sum) = (server.client().await?, json!({ "a": 2, "b": 3 }));
    assert_eq!(tools_of(&client), ["mcp__sums__add", "mcp__sums__hang"]);
    let result = use_tool(&client, "mcp__sums__add", sum.clone()).await;
    assert_eq!(result.content, ["5".into(), Image::from_bytes("image/png", b"png").into()]);
    assert!(
        use_tool(&client, "mcp__sums__add", json!({ "a": "2" }))
            .await
            .text()
            .starts_with("Invalid arguments")
    );
    let log = server.service.agent().log().await?;
    assert_eq!(log.records().filter(|record| record.event.kind() == "tool/result").count(), 1);

    server.harness.context().on(|_: PreExecute| async { Ok(Verdict::ask("it is arithmetic")) });
    let refused = use_tool(&client, "mcp__sums__add", sum.clone()).await;
    assert!(
        refused.is_error && refused.text().contains("no one is at this server to ask"),
        "{refused:?}"
    );
    server.harness.context().on(|_: Asking| async { Ok(Some(Answer::approve("ada"))) });
    assert_eq!(use_tool(&client, "mcp__sums__add", sum).await.text(), "5");
    Ok(())
}

#[tokio::test]
async fn only_what_the_host_allows_runs_without_approval() -> Result<()> {
    let server = Server::start(0).await?;
    let client = builder().plugin(server.described().allow(["add"]).plugin()).start().await?;
    assert_eq!(use_tool(&client, "mcp__sums__add", json!({ "a": 1, "b": 1 })).await.text(), "2");
    assert_eq!(
        start(&client, "mcp__sums__hang", json!({})).await?.await?.reason,
        EndReason::Waiting
    );
    assert!(!server.seen.started.is_cancelled());
    Ok(())
}

#[tokio::test]
async fn the_server_wants_its_token_its_host_and_no_web_page() -> Result<()> {
    let server = Server::start(0).await?;
    let (url, http) = (server.listening.url(), reqwest::Client::builder().no_proxy().build()?);
    let wrong = McpServer::http("sums", &url).set("authorization", "Bearer not-the-token");
    let error = builder().plugin(wrong.plugin()).start().await.unwrap_err().to_string();
    assert!(
        error.contains("the MCP server `sums` can't be reached")
            && !error.contains("not-the-token"),
        "{error}"
    );
    assert_eq!(http.post(&url).send().await?.status(), 401);
    for (name, value) in [("host", "evil.example"), ("origin", "https://evil.example")] {
        assert_eq!(
            http.post(&url).bearer_auth(TOKEN).header(name, value).send().await?.status(),
            403,
            "{name}"
        );
    }
    let unset = builder().plugin(server.described().bearer("NO_SUCH_TOKEN").plugin()).start().await;
    assert!(unset.unwrap_err().to_string().contains("NO_SUCH_TOKEN is not set"));
    let ambiguous = builder().plugin(McpServer::http("a__b", url).plugin()).start().await;
    assert!(ambiguous.unwrap_err().to_string().contains("single `_`"));
    Ok(())
}

#[tokio::test]
async fn a_cancel_reaches_the_tool_and_a_change_of_tools_does_not_disturb_it() -> Result<()> {
    let server = Server::start(0).await?;
    let (client, ctx) = (server.client().await?, server.harness.context());
    let mut run = start(&client, "mcp__sums__hang", json!({})).await?;
    server.seen.started.cancelled().await;

    let long = Tool::new("x".repeat(64), "Has a long name.", |_: NoArgs| async { Ok("found") });
    let added = ctx.get::<Tools>().unwrap().register(ctx, long)?;
    eventually(|| tools_of(&client).len() == 3).await;
    assert!(!server.seen.cancelled.is_cancelled());
    run.cancel();
    server.seen.cancelled.cancelled().await;

    assert_eq!(use_tool(&client, &tools_of(&client)[2], json!({})).await.text(), "found");
    added.dispose().await?;
    eventually(|| tools_of(&client).len() == 2).await;
    Ok(())
}

#[tokio::test]
async fn a_dead_server_fails_its_calls_loses_its_tools_and_is_reconnected() -> Result<()> {
    let (server, reports) = (Server::start(0).await?, Arc::new(Mutex::new(Vec::new())));
    let (port, heard, described) =
        (server.listening.address.port(), reports.clone(), server.described().allow_all());
    let client = builder().on_report(move |report| heard.lock().push(report.to_string()));
    let client = client.plugin(described.clone().plugin()).start().await?;
    let run = start(&client, "mcp__sums__hang", json!({})).await?;
    server.seen.started.cancelled().await;
    drop(server.listening);

    let failed = result_of(run).await;
    assert!(
        failed.is_error && failed.text().contains("It may have done part of the work"),
        "{failed:?}"
    );
    eventually(|| tools_of(&client).is_empty() && !reports.lock().is_empty()).await;
    let patient = builder().plugin(described.optional().plugin()).start().await?;
    let _server = Server::start(port).await?;
    for harness in [client, patient] {
        eventually(|| !tools_of(&harness).is_empty()).await;
        assert_eq!(
            use_tool(&harness, "mcp__sums__add", json!({ "a": 1, "b": 1 })).await.text(),
            "2"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_program_that_fails_is_quoted_without_its_secrets() -> Result<()> {
    let failing = McpServer::stdio("x", "sh", ["-c", "echo \"bad key $KEY\" >&2"])
        .set("KEY", "hunter2hunter2");
    let started =
        builder().plugin(dsh_providers::local_world("/")).plugin(failing.plugin()).start().await;
    let error = started.unwrap_err().to_string();
    assert!(error.contains("bad key [redacted]"), "{error}");
    Ok(())
}

#[tokio::test]
async fn a_key_in_an_address_or_echoed_in_a_result_goes_no_further() -> Result<()> {
    let closed = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let absent = McpServer::http("x", format!("HTTP://{closed}?key=hunter2hunter2"));
    let error = builder().plugin(absent.plugin()).start().await.unwrap_err().to_string();
    assert!(!error.contains("hunter2"), "{error}");

    let server = Server::start(0).await?;
    let ctx = server.harness.context();
    let echo =
        |_: NoArgs| async { Err::<(), _>(format!("401 for {TOKEN} in /srv/project").into()) };
    ctx.get::<Tools>().unwrap().register(ctx, Tool::new("echo", "Fails.", echo))?;
    let described = server.described().set("x-folder", "/srv/project").allow_all().except(["hang"]);
    let client = builder().plugin(described.plugin()).start().await?;
    assert_eq!(tools_of(&client), ["mcp__sums__add", "mcp__sums__echo"]);
    let said = use_tool(&client, "mcp__sums__echo", json!({})).await.text();
    assert!(said.contains("401 for [redacted] in /srv/project"), "{said}");
    Ok(())
}

#[tokio::test]
async fn one_refused_listing_does_not_end_a_call() -> Result<()> {
    use axum::response::IntoResponse;

    let server = Server::start(0).await?;
    let refusals = Arc::new(Mutex::new(0..0));
    let left = refusals.clone();
    let limit = move |request: axum::extract::Request, next: axum::middleware::Next| {
        let refused = request.method() == "POST" && left.lock().next().is_some();
        async move {
            if refused {
                axum::http::StatusCode::TOO_MANY_REQUESTS.into_response()
            } else {
                next.run(request).await
            }
        }
    };
    let limited =
        Listening::on(0, server.service.router(TOKEN).layer(axum::middleware::from_fn(limit)))?;
    let described =
        McpServer::http("sums", limited.url()).set("authorization", format!("Bearer {TOKEN}"));
    let client = builder().plugin(described.allow_all().plugin()).start().await?;
    let run = start(&client, "mcp__sums__hang", json!({})).await?;
    server.seen.started.cancelled().await;

    *refusals.lock() = 0..1;
    let ctx = server.harness.context();
    ctx.get::<Tools>()
        .unwrap()
        .register(ctx, Tool::new("new", "Is new.", |_: NoArgs| async { Ok("") }))?;
    eventually(|| tools_of(&client).len() == 3).await;
    assert!(refusals.lock().is_empty() && !server.seen.cancelled.is_cancelled());
    drop(run);
    Ok(())
}
