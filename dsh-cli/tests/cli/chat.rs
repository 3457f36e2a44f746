//! On a real pseudo-terminal.

use std::sync::{Arc, Mutex};

use dsh_core::world::{Command, Input, Process, Processes, Streams, Tree};
use futures_util::AsyncWriteExt;

use crate::support::*;

struct Chat {
    _machine: Harness,
    keys: Input,
    tree: Tree,
    screen: Arc<Mutex<vt100::Parser>>,
}

impl Chat {
    async fn start(user: &User, no_color: &str) -> Result<Self> {
        let machine = Harness::builder()
            .plugin(dsh_providers::local_world(user.at("project")))
            .start()
            .await?;
        let command = Command::new(DSH)
            .args(["--base-url", &user.url])
            .streams(Streams::Terminal { rows: 100, columns: 200 });
        let command = command
            .env("DSH_HOME", user.at("home").to_string_lossy())
            .env("HOME", user.at("user").to_string_lossy())
            .env("TERM", "xterm")
            .env("NO_COLOR", no_color);
        let Process { stdin, stdout, tree, .. } =
            machine.context().get::<dyn Processes>().unwrap().spawn(command).await?;
        let screen = Arc::new(Mutex::new(vt100::Parser::new(100.try_into()?, 200.try_into()?, 0)));
        let own = screen.clone();
        tokio::spawn(Process::drain(stdout, move |bytes| own.lock().unwrap().process(bytes)));
        let chat = Self { _machine: machine, keys: stdin, tree, screen };
        chat.shows("commands.\n>").await;
        Ok(chat)
    }

    /// Types, and waits until the screen ends in `end`.
    async fn type_in(&mut self, keys: &str, end: &str) {
        self.keys.write_all(keys.as_bytes()).await.unwrap();
        self.shows(end).await;
    }

    async fn shows(&self, end: &str) {
        let text = || self.screen.lock().unwrap().screen().contents();
        assert!(
            eventually(|| text().trim_end().ends_with(end)).await,
            "{}\ndoesn't end in {end:?}",
            text()
        );
    }

    /// The cell at which `part` first begins.
    fn cell(&self, part: &str) -> vt100::Cell {
        let parser = self.screen.lock().unwrap();
        let found = parser
            .screen()
            .rows(0, 200)
            .enumerate()
            .find_map(|(row, text)| Some((row, text.find(part)?)));
        let (row, column) = found.unwrap();
        parser.screen().cell(row as u16, column as u16).unwrap().clone()
    }
}

const FIGURES: &str = " out\n\n>";

#[tokio::test]
async fn it_shows_markdown_diffs_and_figures_and_has_history_and_commands() -> Result<()> {
    let user = User::new().await;
    user.write("project/f", "old\n");
    let mut chat = Chat::start(&user, "").await?;
    chat.type_in("**a** ESC[2J\r", "Heard: **a** ␛[2J\n10 tokens in, 2 out\n\n>").await;
    chat.type_in("call read {\"file_path\":\"f\"}\r", "20 tokens in, 4 out\n\n>").await;
    chat.type_in("/COST\r", "30 tokens in, 6 out\n>").await;
    chat.type_in(
        "call edit {\"file_path\":\"f\",\"old_string\":\"old\",\"new_string\":\"new\"}\r",
        "20 tokens in, 4 out\n\n>",
    )
    .await;
    assert!(chat.cell("a** ␛").bold());
    assert_eq!(chat.cell("+new").fgcolor(), vt100::Color::Idx(2));
    chat.type_in("/nope\r", "/help lists them\n>").await;
    chat.type_in("/mode read-only\r", "The sandbox is read-only.\n>").await;
    chat.keys.write_all(b"\x04").await?;
    assert_eq!(chat.tree.wait().await?, 0);

    let mut chat = Chat::start(&user, "1").await?;
    chat.type_in("\x1b[A", "> /mode read-only").await;
    chat.type_in("\x15**a**!\r", FIGURES).await;
    assert!(!chat.cell("10 tokens").dim());
    Ok(())
}

#[tokio::test]
async fn it_asks_for_approval_and_takes_a_new_config() -> Result<()> {
    let user = User::new().await;
    let mut chat = Chat::start(&user, "").await?;
    chat.type_in(&format!("{WIDER}\r"), "y, n, or why not:").await;
    chat.type_in("not today\r", "not approved: not today\n20 tokens in, 4 out\n\n>").await;
    chat.type_in("\x1b[A\r", "y, n, or why not:").await;
    assert!(!user.at("proof").exists());
    chat.type_in("y\r", FIGURES).await;
    assert!(user.at("proof").exists());

    user.write("home/patch.yml", "- { id: standard-preset, config: { allow_tools: [grep] } }");
    chat.shows("The config has changed.").await;
    chat.type_in("/tools\r", "\ngrep\n>").await;
    Ok(())
}

#[tokio::test]
async fn a_line_steers_and_ctrl_c_cancels_and_then_quits() -> Result<()> {
    let user = User::new().await;
    user.write("home/patch.yml", FULL_ACCESS);
    let mut chat = Chat::start(&user, "").await?;
    chat.type_in(
        "call bash {\"command\":\"until [ -e go ]; do sleep 0.05; done\"}\r",
        "0.05; done",
    )
    .await;
    chat.type_in("Use tabs.\r", "at its next step.").await;
    user.write("project/go", "");
    chat.shows("Heard: Use tabs.\n20 tokens in, 4 out\n\n>").await;

    chat.type_in("call bash {\"command\":\"sleep 600\"}\r", "● bash sleep 600").await;
    chat.type_in("\x03", "the turn was cancelled\n\n>").await;
    chat.keys.write_all(b"\x03").await?;
    assert_eq!(chat.tree.wait().await?, 0);
    assert_has(&user.dsh(&["sessions", "list"]).await.ok(), "\tidle\t");
    Ok(())
}

#[tokio::test]
async fn it_asks_questions_and_shows_the_turns_that_begin_by_themselves() -> Result<()> {
    let user = User::new().await;
    let mut chat = Chat::start(&user, "").await?;
    let question = r#"{"questions":[{"id":"a","question":"Which?","options":[{"label":"Tea"},{"label":"Coffee"}]}]}"#;
    chat.type_in(&format!("call ask_user_question {question}\r"), "  2. Coffee\nYour answer:")
        .await;
    chat.type_in("2\r", "[\"Coffee\"]}]}\n20 tokens in, 4 out\n\n>").await;
    let reminder = "call schedule_create {\"prompt\":\"Sip.\",\"after_seconds\":1}\r";
    chat.type_in(reminder, "Sip.\n</reminder>\n10 tokens in, 2 out\n\n>").await;
    chat.type_in("\x1b[200~one\ntwo\x1b[201~\r", "Heard: one\ntwo\n10 tokens in, 2 out\n\n>").await;
    chat.type_in("/plan Think\r", "Heard: Think\n10 tokens in, 2 out\n\n>").await;
    user.write("project/.agents/skills/greet/SKILL.md", "Greet $ARGUMENTS[1].");
    chat.type_in("/greet Bob Al\r", "Greet Al.\n</skill>\nBob Al\n10 tokens in, 2 out\n\n>").await;
    chat.type_in("/plan off\r", "Plan mode is off.\n>").await;
    let later = json!({ "prompt": WIDER, "run_in_background": true });
    chat.type_in(&format!("call subagent {later}\r"), "why not:").await;
    chat.type_in("y\r", "</answer>\n10 tokens in, 2 out\n\n>").await;
    Ok(())
}
