use dsh_core::settings::PluginSettings;

use crate::support::*;

#[tokio::test]
async fn a_command_has_a_new_shell_and_its_failure_is_no_error() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let user = User::of(unconfined(folder.path()).plugin(dsh_tools::shell_tool)).await?;
    assert_eq!(user.bash("mkdir sub; cd sub; export A=1; cat").await, "[no output]");
    assert_eq!(
        user.bash("ls; echo \"a$A\" >&2; printf 'b\\377'; exit 3").await,
        "sub\na\nb\u{fffd}\n[exit code: 3]"
    );
    assert!(
        user.ok("bash", json!({ "command": "pwd", "workdir": "sub" })).await.ends_with("/sub\n")
    );
    user.fails("bash", json!({ "command": "pwd", "workdir": "gone" }), "no such folder").await;
    user.fails("bash", json!({ "command": ":".repeat(200_000) }), "put it in a file").await;
    User::with_files(&MemoryFs::new())
        .await?
        .fails("bash", json!({ "command": "ls" }), "it needs a world")
        .await;
    Ok(())
}

#[tokio::test]
async fn of_endless_output_only_the_ends_are_kept() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let user = User::of(unconfined(folder.path()).plugin(dsh_tools::shell_tool)).await?;
    let said = user.bash("echo first; yes | head -c 50000000; echo last").await;
    assert!(said.len() <= 64_000 && said.starts_with("first\ny\n") && said.contains("y\nlast\n"));
    assert!(
        serde_json::to_string(&Vec::from_iter(user.agent.export().await?.records()))?.len()
            < 2_000_000
    );
    Ok(())
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_timeout_a_cancel_and_a_disposal_end_the_whole_tree() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let user = User::of(unconfined(folder.path()).plugin(dsh_tools::shell_tool)).await?;
    let [timed, cancelled, disposed] =
        ["a", "b", "c"].map(|name| Daemon::in_folder(folder.path(), name));
    let hang = |daemon: &Daemon| json!({ "command": format!("echo so far; {}; sleep 600", daemon.script()) });

    let mut run = user.start("bash", hang(&cancelled)).start().await?;
    eventually(|| cancelled.is_running()).await;
    run.cancel();
    let ended = returned(run).await;
    assert_eq!((ended.error, cancelled.is_running()), (Some(ErrorCode::Aborted), false));
    assert_has(&ended.result.text(), "so far\n[The command was cancelled");

    let (other, ctx) = (user.neighbour().await?, user.harness.context());
    let temp = other.bash("touch $TMPDIR/left; printf %s $TMPDIR").await;
    let _run = other.start("bash", hang(&disposed)).start().await?;
    eventually(|| disposed.is_running()).await;
    other.agent.dispose().await?;
    assert_eq!((disposed.is_running(), std::fs::exists(temp)?), (false, false));

    ctx.get::<PluginSettings>().unwrap().update(ctx, "shell", json!({ "timeoutMs": 500 })).await?;
    user.fails("bash", hang(&timed), "timed out after 500ms").await;
    assert!(!timed.is_running());
    Ok(())
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_persistent_shell_keeps_its_state_until_it_exits_or_is_stopped() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let user = User::of(unconfined(folder.path()).plugin(dsh_tools::persistent_shell_tool)).await?;
    assert_has(&user.bash("mkdir sub; cd sub; A='it'\\''s'; cat").await, "This shell is new");
    assert_eq!(user.bash("cat <<END\n$A ${PWD##*/}\nEND").await, "it's sub\n");
    assert!(user.bash("if then").await.ends_with("[exit code: 2]"));
    assert_eq!(user.bash("exec >/dev/null; false").await, "[exit code: 1]");
    assert_has(&user.neighbour().await?.bash("echo \"<$A>\"").await, "<>");
    assert_eq!(
        user.bash("echo bye >&2; exit 7").await,
        "bye\n[exit code: 7]\n[The shell has exited. The next command gets a new one.]"
    );

    for (name, by_cancel) in [("a", true), ("b", false)] {
        let daemon = Daemon::in_folder(folder.path(), name);
        user.bash(&daemon.script()).await;
        assert!(daemon.is_running());
        if by_cancel {
            let mut run =
                user.start("bash", json!({ "command": "touch asleep; sleep 600" })).start().await?;
            eventually(|| folder.path().join("asleep").exists()).await;
            run.cancel();
            run.await?;
        } else {
            user.agent.dispose().await?;
        }
        assert!(!daemon.is_running());
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs Linux with user namespaces, and bubblewrap"]
async fn one_set_of_tools_serves_agents_in_different_worlds() -> Result<()> {
    let (here, there) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let local =
        User::of(builder().plugin(local_world(here.path())).plugin(dsh_tools::coding_tools))
            .await?;
    let world = dsh_providers::command_world(["env", "LANG=there"], there.path());
    let remote = User {
        agent: local.harness.agent(MODEL).world(world).create().await?,
        harness: local.harness.clone(),
    };
    for (user, name) in [(&local, "here"), (&remote, "there")] {
        user.ok("write", json!({ "file_path": "where", "content": name })).await;
    }
    assert_eq!(local.bash("cat where").await, "here");
    assert_eq!(remote.bash("cat where; echo \" $LANG\"").await, "there there\n");
    assert_eq!(
        remote.ok("grep", json!({ "pattern": "here" })).await,
        "Found 1 line.\nwhere\n  1: there\n"
    );
    let id = id_in(&remote.ok("terminal_open", json!({})).await);
    assert_has(
        &remote.ok("terminal_send", json!({ "sessionId": id, "text": "wc -c where" })).await,
        "5 where",
    );
    Ok(local.harness.shutdown().await?)
}
