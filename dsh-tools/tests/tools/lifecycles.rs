use dsh_core::cordis::testing::check_plugins;
use dsh_tools::*;

use crate::support::*;

#[test]
fn every_plugin_unloads_without_a_trace() {
    let plugins = [
        coding_tools.named("coding"),
        editor_tool.named("editor"),
        lsp_tool.named("lsp"),
        web_fetch_tool.named("fetch"),
        web_search_tool.named("search"),
        MemoryFs::new().named("files"),
        SandboxPolicy::new().hidden(".env").named("policy"),
    ];
    check_plugins(plugins).dependencies(Harness::builder()).cases(50).run();
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn unloading_the_tools_ends_their_processes_though_the_agent_stays() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let user = User::of(unconfined(folder.path())).await?;
    let [in_terminal, in_shell, in_job] =
        ["a", "b", "c"].map(|name| Daemon::in_folder(folder.path(), name));
    let ctx = user.harness.context();
    let (terminals, shell) = (ctx.plugin(terminal_tools), ctx.plugin(persistent_shell_tool));
    let id = id_in(&user.ok("terminal_open", json!({})).await);
    user.ok("terminal_send", json!({ "sessionId": id, "text": in_terminal.script() })).await;
    user.bash(&in_shell.script()).await;
    assert!(in_terminal.is_running() && in_shell.is_running());
    terminals.dispose().await?;
    shell.dispose().await?;
    assert!(!in_terminal.is_running() && !in_shell.is_running());

    let shell = ctx.plugin(shell_tool);
    user.ok(
        "bash",
        json!({ "command": in_job.script() + "; sleep 600", "run_in_background": true }),
    )
    .await;
    eventually(|| in_job.is_running()).await;
    shell.dispose().await?;
    assert!(!in_job.is_running());
    Ok(())
}
