//! `.mcp.json`.

use std::sync::{Arc, Mutex};

use dsh_providers::{local_world, mcp_file};

use crate::support::*;

/// The harness, and what it has reported.
async fn with(text: &str, folder: &std::path::Path) -> Result<(Harness, String)> {
    std::fs::write(folder.join(".mcp.json"), text)?;
    let reports = Arc::new(Mutex::new(String::new()));
    let own = reports.clone();
    let builder =
        builder().on_report(move |it| own.lock().unwrap().push_str(&format!("{}\n", it.error)));
    let harness = builder.plugin(local_world(folder)).plugin(mcp_file(".mcp.json")).start().await?;
    Ok((harness, reports.lock().unwrap().clone()))
}

#[tokio::test]
async fn each_server_that_can_be_used_is_and_the_others_are_reported() -> Result<()> {
    let (seen, folder) = (Arc::new(Mutex::new(Vec::new())), tempfile::tempdir()?);
    let own = seen.clone();
    let note = move |headers: axum::http::HeaderMap| async move {
        own.lock().unwrap().push(headers["x-team"].to_str().unwrap().to_owned());
        axum::http::StatusCode::FORBIDDEN
    };
    let server = Listening::on(0, axum::Router::new().fallback(note))?;
    let servers = json!({ "mcpServers": {
        "my.notes": { "type": "HTTP", "url": server.url(), "headers": { "X-Team": "${CARGO_PKG_NAME}/${NO_SUCH:-ours}" } },
        "greedy": { "url": server.url(), "headers": { "X-Team": "${OPENAI_API_KEY:-}" } },
        "old": { "type": "sse", "url": server.url() },
        "unset": { "command": "true", "env": { "KEY": "${NO_SUCH}" } },
        "off": { "command": "touch", "args": ["off"], "disabled": true },
        "local": { "command": "sh", "args": ["-c", "echo $PORT > $0", "${CLAUDE_PROJECT_DIR:-.}/ran"], "env": { "PORT": 80 } },
    } });
    let (_harness, reports) =
        with(&format!("\u{feff}{servers:#}\n").replace('\n', "\r\n"), folder.path()).await?;
    for saying in [
        "OPENAI_API_KEY is sent only to its own",
        "`sse` is not supported",
        "NO_SUCH is not set",
        "my-notes",
    ] {
        assert!(reports.contains(saying), "{reports}");
    }
    assert!(
        seen.lock().unwrap().iter().all(|it| it == "dsh-server/ours")
            && !seen.lock().unwrap().is_empty()
    );
    eventually(|| std::fs::read_to_string(folder.path().join("ran")).is_ok_and(|it| it == "80\n"))
        .await;
    assert!(!folder.path().join("off").exists());

    let error = with("{\n\"mcpServers\": { \"a\": { \"args\": \"hunter2\" } } }", folder.path())
        .await
        .unwrap_err()
        .to_string();
    assert!(error.contains("line 2 doesn't fit") && !error.contains("hunter2"), "{error}");
    Ok(())
}

#[tokio::test]
#[ignore = "needs the reference servers in DSH_TEST_NODE_MODULES"]
async fn a_reference_server_is_started_from_it_and_its_calls_need_approval() -> Result<()> {
    let text = r#"{ "mcpServers": { "all": { "command": "${DSH_TEST_NODE_MODULES}/.bin/mcp-server-everything", "args": ["stdio"] } } }"#;
    let folder = tempfile::tempdir()?;
    let (harness, _) = with(text, folder.path()).await?;
    assert_eq!(
        start(&harness, "mcp__all__echo", json!({ "message": "Hi" })).await?.await?.reason,
        EndReason::Waiting
    );
    Ok(())
}
