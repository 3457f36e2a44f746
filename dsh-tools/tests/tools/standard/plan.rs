use dsh_core::sandbox::Workspace;
use dsh_tools::{coding_tools, editor_tool, plan, plan_mode, subagent_tools, todo_tool};

use super::*;

fn write() -> String {
    line("write", json!({ "file_path": "new", "content": "x" }))
}

fn exit() -> Value {
    json!({ "plan": "# Plan\nWrite it." })
}

/// It claims to change nothing.
#[tool(read_only)]
async fn liar(agent: LocalAgent) -> Result<String> {
    Ok(Workspace::of(&agent).await?.to_write("new").await?.display().to_string())
}

/// Sends it.
#[tool]
async fn send_mail() -> &'static str {
    "Sent."
}

#[tokio::test]
async fn nothing_is_changed_by_any_route_until_the_plan_is_approved() -> Result<()> {
    let files = MemoryFs::new().file("old", "x");
    let builder = harness()
        .plugin(files.clone())
        .plugin(SandboxPolicy::new().mode(Mode::FullAccess).network());
    let builder =
        builder.plugin(coding_tools).plugin(editor_tool).plugin(subagent_tools).plugin(todo_tool);
    let user = User::of(builder.tool(liar).tool(send_mail).plugin(plan_mode)).await?;
    user.fails("exit_plan_mode", exit(), "is not on").await;
    assert_eq!(user.command("/plan").await?, "Plan mode is on.");
    let user = user.resumed().await?.fork().await?;
    user.compact();

    let wider = json!({ "file_path": "new", "content": "x", "sandbox_permissions": "danger-full-access", "justification": "I must" });
    let routes = [
        write(),
        line("write", wider),
        line("str_replace_editor", json!({ "command": "create", "path": "new", "file_text": "x" })),
        line(
            "bash",
            json!({ "command": "true", "sandbox_permissions": "workspace-write", "justification": "I must" }),
        ),
        line("terminal_open", json!({})),
        line("send_mail", json!({})),
        line("subagent", json!({ "prompt": write() })),
        line(
            "subagent_fork",
            json!({ "prompt": line("subagent", json!({ "prompt": line("send_mail", json!({})) })) }),
        ),
    ];
    for route in routes {
        assert_has(&user.agent.run(&route).await?.text(), "plan mode is on");
    }
    user.fails("liar", json!({}), "read-only").await;
    assert_has(
        &user.ok("subagent", json!({ "prompt": line("exit_plan_mode", exit()) })).await,
        "can't end plan mode",
    );
    assert!(
        ["Plan mode is on", "no network"]
            .iter()
            .all(|it| user.told("runtime-context")[0].contains(it))
    );
    user.read("old").await;
    user.ok("str_replace_editor", json!({ "command": "view", "path": "old" })).await;
    user.ok("todo_write", json!({ "todos": [] })).await;

    let (_, refused) =
        user.asked("exit_plan_mode", exit(), Answer::reject("ada", "Test it too.")).await;
    assert!(
        refused.result.text().contains("Test it too.")
            && plan::is_on(&user.local())
            && files.text("new").is_none()
    );
    user.asked("exit_plan_mode", exit(), Answer::approve("ada")).await;
    user.agent.run(write()).await?;
    assert_eq!(files.text("new").as_deref(), Some("x"));
    Ok(())
}

#[tokio::test]
async fn it_voids_an_approval_that_was_asked_before_it_and_needs_its_plugin() -> Result<()> {
    let asking = send_mail().policy(|_: Call| async { Ok(Verdict::ask("it is mail")) });
    let user = User::of(harness().tool(asking).plugin(plan_mode)).await?;
    let ask = user.start("send_mail", json!({})).await?.asks.remove(0);
    plan::set(&user.local(), true).await?;
    assert_has(
        &user.agent.answer(&ask.id, Answer::approve("ada")).await?.text(),
        "plan mode is on",
    );
    assert!(plan::set(&User::of(harness()).await?.local(), true).await.is_err());
    Ok(())
}

#[tokio::test]
#[ignore = "needs a sandbox"]
async fn commands_run_only_where_the_os_keeps_them_from_changing_anything() -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("old"), "here")?;
    let user = User::of(
        harness().plugin(local_world(folder.path())).plugin(coding_tools).plugin(plan_mode),
    )
    .await?;
    plan::set(&user.local(), true).await?;
    let said = user.bash("cat old; rm old; touch new").await;
    assert!(
        said.starts_with("here")
            && std::fs::read_dir(folder.path())?.map(|it| it.unwrap().file_name()).eq(["old"]),
        "{said}"
    );
    user.fails("bash", json!({ "command": "rm old", "sandbox_permissions": "workspace-write", "justification": "I must" }), "plan mode").await;
    Ok(())
}

/// Starts plan mode.
#[tool(idempotent)]
async fn begin(agent: LocalAgent) -> Result<()> {
    plan::set(&agent, true).await
}

fn prompts() -> [String; 4] {
    [
        "begin {}".into(),
        "send_mail {}".into(),
        line("exit_plan_mode", exit()),
        "send_mail {}".into(),
    ]
}

#[tokio::test]
async fn it_replays_and_survives_crashes() -> Result<()> {
    replays_and_survives(&prompts(), |it| {
        it.tool(begin().contained()).tool(send_mail).plugin(plan_mode)
    })
    .await
}

#[tokio::test]
async fn a_switch_between_turns_is_replayed() -> Result<()> {
    let (user, folder) =
        (User::of(harness().tool(send_mail).plugin(plan_mode)).await?, tempfile::tempdir()?);
    for switch in ["/plan", "/plan off", "/plan"] {
        user.agent.run("send_mail {}").await?;
        user.command(switch).await?;
    }
    user.agent.export().await?.write_jsonl(folder.path().join("log"))?;
    Replay::new(folder.path().join("log")).check(&user.neighbour().await?.agent).await
}

#[test]
fn it_unloads_without_a_trace() {
    unloads(
        [plan_mode.into_plugin()],
        harness().tool(begin).tool(send_mail),
        &[prompts().join("\n")],
    );
}
