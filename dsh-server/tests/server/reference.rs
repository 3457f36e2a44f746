//! With the reference servers, and the protocol's conformance suite.

use std::process::Stdio;

use dsh_core::sandbox::Confinement;
use dsh_core::session::{Block, Image};
use dsh_core::world::{Command, Processes};
use dsh_providers::{command_world, local_world};

use crate::support::*;

fn program(name: &str) -> String {
    format!("{}/.bin/{name}", std::env::var("DSH_TEST_NODE_MODULES").unwrap())
}

async fn uses_everything(client: &Harness) {
    let call = async |tool: &str, arguments| {
        use_tool(client, &format!("mcp__all__{tool}"), arguments).await
    };
    assert_eq!(call("get-sum", json!({ "a": 2, "b": 3 })).await.text(), "The sum of 2 and 3 is 5.");
    let shown = call("get-tiny-image", json!({})).await.content;
    assert!(shown.iter().any(|block| matches!(block, Block::Image(Image::Inline { media_type, .. }) if media_type == "image/png")));
    assert!(
        call("get-structured-content", json!({ "location": "Chicago" }))
            .await
            .text()
            .contains("temperature")
    );
    assert!(
        call("get-resource-links", json!({ "count": 2 }))
            .await
            .text()
            .contains("\n[A resource: demo://")
    );
    assert!(call("get-resource-reference", json!({})).await.text().contains("plaintext resource"));

    let listed = use_tool(client, "mcp_list_resources__all", json!({})).await.text();
    assert!(listed.contains("{resourceId}"), "{listed}");
    let read =
        use_tool(client, "mcp_read_resource__all", json!({ "uri": listed.split(" | ").next() }))
            .await;
    assert!(!read.is_error && read.text().starts_with('#'), "{read:?}");
    assert!(
        use_tool(client, "mcp_read_resource__all", json!({ "uri": "demo://none" })).await.is_error
    );
}

#[tokio::test]
#[ignore = "needs the reference servers in DSH_TEST_NODE_MODULES"]
async fn the_everything_server_works_over_stdio_and_is_started_again() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let launch = ["-c", "echo $$ > pid; exec \"$0\" stdio", &program("mcp-server-everything")];
    let server = McpServer::stdio("all", "sh", launch).cwd(".").set("GIVEN", "yes").allow_all();
    let client =
        builder().plugin(server.plugin()).plugin(local_world(folder.path())).start().await?;
    uses_everything(&client).await;
    let environment = use_tool(&client, "mcp__all__get-env", json!({})).await.text();
    assert!(environment.contains("GIVEN") && !environment.contains("DSH_TEST_NODE_MODULES"));

    let pid = || std::fs::read_to_string(folder.path().join("pid")).unwrap().trim().to_owned();
    let (first, mut run) = (
        pid(),
        start(&client, "mcp__all__trigger-long-running-operation", json!({ "duration": 600 }))
            .await?,
    );
    while !matches!(run.next().await, Some(RunEvent::ToolCall(_)) | None) {}
    assert!(std::process::Command::new("kill").args(["-9", &first]).status()?.success());
    assert!(result_of(run).await.is_error);
    eventually(|| pid() != first && tools_of(&client).contains(&"mcp__all__echo".into())).await;
    assert_eq!(
        use_tool(&client, "mcp__all__echo", json!({ "message": "back" })).await.text(),
        "Echo: back"
    );
    client.shutdown().await?;
    assert!(
        std::fs::read_to_string(format!("/proc/{}/cmdline", pid())).unwrap_or_default().is_empty()
    );
    Ok(())
}

#[tokio::test]
#[ignore = "needs the reference servers in DSH_TEST_NODE_MODULES, and user namespaces"]
async fn the_everything_server_works_over_http() -> Result<()> {
    // That server listens on every interface, so this runs itself in a sandbox, which has only a loopback.
    if std::env::var_os("DSH_TEST_CONFINED").is_none() {
        let harness = Harness::builder()
            .plugin(local_world(".").pass_env(["DSH_TEST_NODE_MODULES"]))
            .start()
            .await?;
        let own = Command::new(std::env::current_exe()?.to_string_lossy())
            .args(["--ignored", "works_over_http"]);
        let own = own.env("DSH_TEST_CONFINED", "1").confined(Some(Confinement::default()));
        let said = harness
            .context()
            .get::<dyn Processes>()
            .unwrap()
            .spawn(own)
            .await?
            .finish(b"")
            .await?
            .stdout;
        assert!(said.contains("1 passed"), "{said}");
        return Ok(harness.shutdown().await?);
    }
    let mut server = tokio::process::Command::new(program("mcp-server-everything"));
    let _server = server
        .arg("streamableHttp")
        .env("PORT", "3001")
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    eventually(|| std::net::TcpStream::connect("127.0.0.1:3001").is_ok()).await;
    let server = McpServer::http("all", "http://127.0.0.1:3001/mcp").allow_all();
    uses_everything(&builder().plugin(server.plugin()).start().await?).await;
    Ok(())
}

#[tokio::test]
#[ignore = "needs the reference servers in DSH_TEST_NODE_MODULES"]
async fn a_server_runs_in_a_remote_world_and_its_claim_to_be_read_only_lifts_no_approval()
-> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("note"), "from afar")?;
    let server = McpServer::stdio("files", program("mcp-server-filesystem"), ["."]).cwd(".");
    let client = builder()
        .plugin(command_world(["env"], folder.path()))
        .plugin(server.plugin())
        .start()
        .await?;
    let agent = client.agent("scripted/model").create().await?;
    let outcome = agent.run(r#"mcp__files__read_text_file {"path": "note"}"#).await?;
    assert_eq!(outcome.reason, EndReason::Waiting);
    assert_eq!(
        result_of(agent.answer(&outcome.asks[0].id, Answer::approve("ada"))).await.text(),
        "from afar"
    );
    Ok(client.shutdown().await?)
}

#[tokio::test]
#[ignore = "needs the conformance suite in DSH_TEST_NODE_MODULES"]
async fn our_server_passes_the_scenarios_for_what_it_offers() -> Result<()> {
    let progress = |_: NoArgs, call: Call| async move {
        ["0", "50", "100"].into_iter().for_each(|percent| call.progress(percent));
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        Ok("done")
    };
    let tools = [
        Tool::new("test_simple_text", "Text.", |_: NoArgs| async {
            Ok("This is a simple text response for testing.")
        }),
        Tool::new("test_image_content", "An image.", |_: NoArgs| async {
            Ok(ToolOutput::new(Image::from_bytes("image/png", b"png")))
        }),
        Tool::new("test_error_handling", "Fails.", |_: NoArgs| async {
            Err::<(), _>("This tool fails.".into())
        }),
        Tool::new("test_tool_with_progress", "Reports.", progress),
    ];
    let harness = Harness::builder().plugin(Preset::new("served").tools(tools)).start().await?;
    let listening =
        Listening::on(0, McpService::new(harness.preset("served")).await?.router_without_auth())?;
    let scenarios = "server-initialize ping tools-list tools-call-simple-text tools-call-image tools-call-error \
                     tools-call-with-progress server-sse-multiple-streams dns-rebinding-protection";
    for scenario in scenarios.split(' ') {
        let mut suite = tokio::process::Command::new(program("conformance"));
        let output = suite
            .args(["server", "--url", &listening.url(), "--scenario", scenario])
            .output()
            .await?;
        let said = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && said.contains(", 0 failed"), "{scenario}: {said}");
    }
    Ok(())
}
