#![cfg(target_os = "linux")]

use dsh_core::sandbox::Sandbox;

use crate::support::*;

struct Terminal {
    user: User,
    id: String,
    folder: tempfile::TempDir,
}

impl Terminal {
    async fn open() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let user = User::of(unconfined(folder.path()).plugin(dsh_tools::coding_tools)).await?;
        let id = id_in(&user.ok("terminal_open", json!({ "type": "shell", "name": "main" })).await);
        Ok(Self { user, id, folder })
    }

    async fn call(&self, action: &str, mut arguments: Value) -> String {
        arguments["sessionId"] = self.id.clone().into();
        self.user.ok(&format!("terminal_{action}"), arguments).await
    }

    async fn send(&self, text: &str) -> String {
        self.call("send", json!({ "text": text })).await
    }
}

#[tokio::test]
async fn it_shows_what_a_person_would_see_and_says_why_it_returns() -> Result<()> {
    let terminal = Terminal::open().await?;
    let typed = r"printf '\033[31m10%%\r100%%\033[0m\n'; false";
    assert_eq!(
        terminal.send(typed).await,
        format!("$ {typed}\n100%\n$\n[at the prompt; exit code: 1]")
    );
    assert!(
        terminal
            .send("read -p 'Name: ' name")
            .await
            .ends_with("\nName:\n[it seems to wait for input]")
    );
    assert_eq!(terminal.send("Ada").await, "Name: Ada\n$\n[at the prompt; exit code: 0]");
    assert!(
        terminal
            .send("true\nsleep 0.3; echo hello $name")
            .await
            .ends_with("\nhello Ada\n$\n[at the prompt; exit code: 0]")
    );

    let full_screen = r"printf '\033[?1049h\033[2;3Hmenu'; read -n1; printf '\033[?1049l'";
    assert_eq!(terminal.send(full_screen).await, "\n  menu\n[it seems to wait for input]");
    assert_has(
        &terminal.call("send", json!({ "text": "q", "submit": false })).await,
        "at the prompt",
    );
    assert!(terminal.send("exit 5").await.ends_with("[the shell exited with code 5]"));
    terminal
        .user
        .fails("terminal_send", json!({ "sessionId": terminal.id, "text": "ls" }), "Open another")
        .await;
    Ok(())
}

#[tokio::test]
async fn it_keeps_the_last_ten_thousand_lines() -> Result<()> {
    let terminal = Terminal::open().await?;
    let short = terminal.send("seq 100; printf 'x%.0s' $(seq 400); echo").await;
    assert_has(
        &short,
        &(String::from_iter((1..=100).map(|number| format!("\n{number}")))
            + "\n"
            + &"x".repeat(400)
            + "\n$"),
    );
    assert_has(&terminal.send("seq 12000").await, "lines are no longer kept]");
    assert!(
        terminal
            .call("read", json!({ "offset": 1, "count": 2 }))
            .await
            .ends_with(" lines before these]\n11999\n12000")
    );
    Ok(())
}

#[tokio::test]
async fn a_program_can_be_interrupted_or_left_to_a_job() -> Result<()> {
    let terminal = Terminal::open().await?;
    assert_has(&terminal.send("sh -c 'printf \"? \"; exec sleep 600'").await, "seems to wait");
    assert_has(&terminal.call("signal", json!({ "signal": "SIGINT" })).await, "exit code: 130");
    let job = id_in(
        &terminal
            .call("send", json!({ "text": "sleep 0.5; echo wo''ke", "run_in_background": true }))
            .await,
    );
    assert_has(
        &terminal.user.ok("job_output", json!({ "job_id": job, "wait": true })).await,
        "\nwoke\n",
    );
    Ok(())
}

#[tokio::test]
async fn it_is_private_and_its_tree_ends_with_it_or_with_its_agent() -> Result<()> {
    for by_closing in [true, false] {
        let terminal = Terminal::open().await?;
        let (user, daemon) = (&terminal.user, Daemon::in_folder(terminal.folder.path(), "a"));
        terminal.send(&daemon.script()).await;
        assert!(daemon.is_running());
        assert_eq!(
            user.ok("terminal_list", json!({})).await,
            format!("{} \"main\": open\n", terminal.id)
        );
        user.neighbour()
            .await?
            .fails("terminal_read", json!({ "sessionId": terminal.id }), "no such terminal")
            .await;
        if by_closing {
            terminal.call("close", json!({})).await;
        } else {
            user.agent.dispose().await?;
        }
        assert!(!daemon.is_running());
    }
    Ok(())
}

#[tokio::test]
async fn one_that_is_wider_than_the_sandbox_now_takes_no_input_without_approval() -> Result<()> {
    let Terminal { user, id, folder } = Terminal::open().await?;
    user.harness
        .context()
        .get::<Sandbox>()
        .unwrap()
        .set_mode(&user.agent.local().unwrap(), Mode::ReadOnly)
        .await?;
    let touch = json!({ "sessionId": id, "text": "touch made" });
    let (asked, _) = user.asked("terminal_send", touch, Answer::reject("ada", "no")).await;
    assert_eq!(
        (&*asked, folder.path().join("made").exists()),
        ("that terminal runs as `danger-full-access`", false)
    );
    Ok(())
}

#[tokio::test]
async fn a_tab_is_typed_as_it_is() -> Result<()> {
    let terminal = Terminal::open().await?;
    terminal.send("cat > Makefile <<EOF\nall:\n\ttrue\nEOF").await;
    assert_eq!(std::fs::read_to_string(terminal.folder.path().join("Makefile"))?, "all:\n\ttrue\n");
    Ok(())
}
