use crate::support::*;

#[tokio::test]
async fn the_answer_is_all_that_goes_to_stdout() {
    let user = User::new().await;
    user.write("project/notes.txt", "\x1b]0;title\x07 tea");
    let read = user.run(&["-s", "tea", r#"call read {"file_path":"notes.txt"}"#]).await;
    assert_eq!(read.err, "session tea\n● read notes.txt\n  1\t␛]0;title␇ tea\n");
    assert_eq!(read.ok(), "Heard: 1\t\x1b]0;title\x07 tea\n");
    let piped = user
        .pipe(&["run", "--base-url", &user.url, "--preset", "minimal", "Sum up:"], "\u{feff}a b\n")
        .await;
    assert_eq!(piped.ok(), "Heard: Sum up:\n\na b\n");

    let events = user.run(&["--json", "-s", "one", "Hi"]).await.ok();
    let events =
        Vec::from_iter(events.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(
        Vec::from_iter(events.iter().map(|it| &it["type"])),
        ["session", "step", "text", "finished"]
    );
}

#[tokio::test]
async fn the_exit_code_says_what_happened() {
    let user = User::new().await;
    user.dsh(&["run", "Hi"]).await.fails(2, "export DEEPSEEK_API_KEY=");
    user.run(&[]).await.fails(2, "give a prompt");
    user.run(&["-s", "new"]).await.fails(2, "give a prompt");
    user.run(&["--preset", "nope", "Hi"]).await.fails(2, "it has creator, minimal, ptc, standard");
    user.run(&["--patch", "gone.yml", "Hi"]).await.fails(2, "gone.yml: there is no such file");
    user.dsh(&["--model", "a/b", "run", "Hi"]).await.fails(2, "after the command");
    user.dsh(&[]).await.fails(2, "use `dsh run`");
    user.run(&["--max-retries", "0", "fail"]).await.fails(1, "503");
}

#[tokio::test]
async fn an_approval_is_given_by_another_process() {
    let user = User::new().await;
    user.run(&["-s", "one", WIDER]).await.fails(3, "dsh sessions approve one");
    user.run(&["-s", "one"]).await.fails(3, "I must");
    assert!(!user.at("proof").exists());
    user.dsh(&["sessions", "approve", "one"]).await.fails(2, "needs its `--base-url`");
    assert!(!user.at("proof").exists());
    assert_eq!(
        user.dsh(&["sessions", "approve", "one", "--base-url", &user.url]).await.ok(),
        "Heard: [no output]\n"
    );
    assert!(user.at("proof").exists());
    user.dsh(&["sessions", "approve", "one", "--base-url", &user.url])
        .await
        .fails(2, "waits for no approval");
}

#[tokio::test]
async fn a_killed_turn_is_continued() {
    let user = User::new().await;
    user.write("home/patch.yml", FULL_ACCESS);
    let prompt = r#"call bash {"command":"touch begun; sleep 60"}"#;
    let mut child =
        user.command(&["run", "--base-url", &user.url, "-s", "one", prompt]).spawn().unwrap();
    drop(child.stdin.take());
    assert!(eventually(|| user.at("project/begun").exists()).await);
    child.kill().await.unwrap();
    assert_has(&user.dsh(&["sessions", "list"]).await.ok(), "one\tunfinished");
    assert_has(&user.run(&["-s", "one"]).await.ok(), "unknown");
}

#[tokio::test]
async fn a_closed_pipe_ends_it_quietly() {
    let (user, (reader, writer)) = (User::new().await, std::io::pipe().unwrap());
    drop(reader);
    let ended = user
        .command(&["config", "schema"])
        .stdout(writer)
        .spawn()
        .unwrap()
        .wait_with_output()
        .await
        .unwrap();
    assert_eq!((ended.status.code(), &*ended.stderr), (Some(1), &b""[..]));
}

#[tokio::test]
async fn an_agent_can_neither_read_the_home_nor_change_its_config() {
    let user = User::new().await;
    user.write("project/mine.yml", "");
    user.write("home/history", "secret");
    for call in [
        r#"call read {"file_path":"../home/history"}"#,
        r#"call write {"file_path":"mine.yml","content":""}"#,
    ] {
        assert_has(&user.run(&["--patch", "mine.yml", call]).await.ok(), "The sandbox refused");
    }
}

#[tokio::test]
async fn a_session_goes_on_only_in_its_folder_with_its_layers_and_its_last_model() {
    let user = User::new().await;
    user.write("project/guard.yml", "");
    user.run(&["-s", "one", "--patch", "guard.yml", "-m", "first", "Hi"]).await.ok();
    user.run(&["-s", "one", "Hi"]).await.fails(2, "guard.yml`; add that");
    user.run(&["-s", "one", "--patch", "guard.yml", "-m", "second", "Hi"]).await.ok();
    user.run(&["-s", "one", "--patch", "guard.yml", WIDER]).await.fails(3, "approval");
    assert_has(&user.dsh(&["sessions", "show", "one", "--step", "3"]).await.ok(), "custom/second");

    let mut elsewhere = user.command(&["sessions", "approve", "one", "--base-url", &user.url]);
    let ended = elsewhere.current_dir(user.at("home")).output().await.unwrap();
    assert_has(&String::from_utf8(ended.stderr).unwrap(), "project; run this there");
    assert!(!user.at("proof").exists());
    let copy = user.dsh(&["sessions", "fork", "one"]).await.ok();
    user.run(&["-s", copy.trim(), "Hi"]).await.ok();

    user.write(
        "home/patch.yml",
        "- insert: [{ name: mcp, config: { name: x, server: no-such-program } }]",
    );
    assert_has(&user.dsh(&["sessions", "list"]).await.ok(), "one\twaiting");
}
