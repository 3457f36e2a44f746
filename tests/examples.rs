//! Runs the examples as a user would. `cargo test` builds them, unless it is given `--test`.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a test fails by panicking")]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use dsh_core::serde_json::{self, Value};

/// An empty folder to run examples in.
struct Folder(PathBuf);

#[derive(Debug)]
struct Ran {
    ok: bool,
    out: String,
    err: String,
}

fn path_of(example: &str) -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join(example)
}

impl Folder {
    fn new(name: &str, files: &[(&str, &str)]) -> Self {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        fs::remove_dir_all(&path).ok();
        fs::create_dir_all(&path).unwrap();
        files.iter().for_each(|(name, text)| fs::write(path.join(name), text).unwrap());
        Self(path)
    }

    /// The example sees only `environment`, so no key of the developer's can reach a provider.
    fn run(&self, example: &str, arguments: &[&str], environment: &[(&str, &str)]) -> Ran {
        let mut command = Command::new(path_of(example));
        command.args(arguments).current_dir(&self.0).env_clear().envs(environment.iter().copied());
        let output = command.output().expect("the example is built");
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran { ok: output.status.success(), out: text(output.stdout), err: text(output.stderr) }
    }

    /// The data of the stored session's events of one type.
    fn events(&self, session: &str, kind: &str) -> Vec<Value> {
        let log = fs::read_to_string(self.0.join(format!(".sessions/{session}.jsonl"))).unwrap();
        let records = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        records
            .filter(|record| record["type"] == kind)
            .map(|mut record| record["data"].take())
            .collect()
    }
}

impl Ran {
    fn stdout(&self) -> &str {
        assert!(self.ok, "{}", self.err);
        &self.out
    }

    /// The session that the quickstart says to continue.
    fn session(&self) -> &str {
        self.err.split_once("--session ").unwrap().1.split_once(' ').unwrap().0
    }
}

#[test]
fn quickstart_answers_from_real_files_and_a_second_process_continues() {
    let files =
        [("README.md", "# Kelp\n\nA seaweed farm.\n"), ("notes.txt", "Tide at \u{1b}[2Jnoon.")];
    let folder = Folder::new("quickstart", &files);
    let first = folder.run("quickstart", &[], &[]);
    let answer = "This folder has 2 entries: README.md, notes.txt.\n\n\
                  README.md begins:\n\n  # Kelp\n  A seaweed farm.\n";
    assert_eq!(first.stdout(), answer);
    assert!(first.err.starts_with("No model is set up, so a script stands in"), "{}", first.err);

    let arguments = ["--session", first.session(), "--tools", "read", "What is in notes.txt?"];
    let second = folder.run("quickstart", &arguments, &[]);
    assert_eq!(second.stdout(), "notes.txt begins:\n\n  Tide at [2Jnoon.\n");
    assert!(second.err.contains("Continuing after 6 earlier messages."), "{}", second.err);
    assert!(second.err.contains(&format!("--session {} --tools 'read' ", first.session())));
    assert_eq!(folder.events(first.session(), "turn/end").len(), 2);
}

#[test]
fn quickstart_reads_no_hidden_file_and_nothing_outside_its_folder() {
    let _neighbour = Folder::new("neighbour", &[("secret.txt", "hunter2")]);
    let folder = Folder::new("confined", &[(".env", "hunter2")]);
    for path in [".env", "../neighbour/secret.txt"] {
        let ran = folder.run("quickstart", &["--tools", "read", "Show", path], &[]);
        let refusal =
            format!("I could not read it: {path} is hidden, or outside the current folder\n");
        assert_eq!(ran.stdout(), refusal);
    }
}

#[test]
fn quickstart_explains_bad_usage() {
    let folder = Folder::new("usage", &[]);
    for (arguments, error) in [
        (&["--tools", "write"][..], "there is no tool `write`"),
        (&["--session", "../up"], "\"../up\" is not a session id"),
        (&["--model", "gpt"], "\"gpt\" is not a model name"),
        (&["--model", "opnai/gpt"], "use one of: anthropic, azure"),
        (&["--model"], "--model needs a value"),
    ] {
        let ran = folder.run("quickstart", arguments, &[]);
        assert!(!ran.ok && ran.err.contains(error), "{ran:?}");
    }
}

#[test]
fn hello_says_which_key_it_needs() {
    let ran = Folder::new("hello", &[]).run("hello", &[], &[]);
    assert_eq!(
        (ran.ok, &*ran.err),
        (false, "Error: `deepseek` needs an API key; set DEEPSEEK_API_KEY\n")
    );
}

#[test]
fn policy_denies_by_who_asks() {
    assert_eq!(
        Folder::new("policy", &[]).run("policy", &[], &[]).stdout(),
        "limit 100: The call was denied, and did not run: this clerk may refund at most 100 euros\n\
         limit 500: Refunded 250 euros for order A-17.\n"
    );
}

#[test]
fn custom_loop_revises_until_the_reviewer_passes() {
    assert_eq!(
        Folder::new("custom_loop", &[]).run("custom_loop", &[], &[]).stdout(),
        "User: Write a slogan for a tea shop.\n\
         Assistant: Our tea is a rather pleasant drink.\n\
         User: A reviewer says: Make it shorter.\n\
         Assistant: Tea. Now.\n\
         Accepted after 2 steps: Tea. Now.\n"
    );
}

#[test]
#[cfg(feature = "smol")]
fn no_tokio_runs_a_whole_agent() {
    let folder = Folder::new("no_tokio", &[]);
    assert_eq!(folder.run("no_tokio", &[], &[]).stdout(), "The egg boiled for 30 ms.\n");
    assert_eq!(fs::read_dir(folder.0.join(".sessions")).unwrap().count(), 1);
}

#[test]
#[ignore = "needs a model server at LOCAL_MODEL_BASE_URL"]
fn quickstart_calls_a_tool_on_a_real_model_and_a_second_process_continues() {
    let url = std::env::var("LOCAL_MODEL_BASE_URL").expect("LOCAL_MODEL_BASE_URL is set");
    let model =
        format!("openai/{}", std::env::var("LOCAL_MODEL_NAME").expect("LOCAL_MODEL_NAME is set"));
    let environment = [("OPENAI_BASE_URL", url.as_str())];
    let folder = Folder::new("real_model", &[("README.md", "Kelp is a seaweed.")]);

    let arguments = ["--model", &model, "--tools", "read", "Use the read tool to show README.md."];
    let first = folder.run("quickstart", &arguments, &environment);
    let session = first.session();
    assert!(!first.stdout().trim().is_empty());
    assert_eq!(folder.events(session, "tool/call")[0]["name"], "read");
    let result = &folder.events(session, "tool/result")[0]["message"]["content"][0];
    assert_eq!(result["content"][0]["text"], "Kelp is a seaweed.");
    let answer = folder.events(session, "assistant/message").pop().unwrap();
    assert_eq!(answer["finish"], "stop");
    assert_eq!(answer["message"]["content"][0]["text"].as_str().unwrap().trim(), first.out.trim());

    let arguments = ["--model", &model, "--tools", "read", "--session", session, "What is kelp?"];
    let second = folder.run("quickstart", &arguments, &environment);
    assert!(!second.stdout().trim().is_empty());
    let later = folder.events(session, "assistant/message").pop().unwrap();
    let input = |reply: &Value| reply["usage"]["inputTokens"].as_u64().unwrap();
    assert!(input(&later) > input(&answer), "the server was sent the earlier turn");
    assert_eq!(folder.events(session, "turn/end").len(), 2);
}

#[test]
fn approval_is_asked_in_one_process_and_answered_once_in_another() {
    let folder = Folder::new("approval", &[]);
    for (answer, said) in [("approve", "Order 7 is refunded."), ("reject", "the order is too old")]
    {
        let asked = folder.run("approval", &[], &[]);
        assert!(
            !asked.ok && asked.out.starts_with(r#"refund{"order":7} needs approval"#),
            "{asked:?}"
        );
        assert!(folder.run("approval", &[answer], &[]).stdout().trim_end().ends_with(said));
        assert!(folder.run("approval", &[answer], &[]).err.contains("nothing waits"));
    }
}

#[test]
fn the_fork_and_the_loops_print_their_results() {
    let trip = "Plan a trip to Oslo. (Be brief. I have read 1.)";
    let fork = format!(
        "trip: {trip} By train. (Be brief. I have read 3.)\n\
         by-sea: {trip} By sea. (Be bold. I have read 3.)\n"
    );
    let examples = [
        ("fork", &*fork),
        ("plan_and_execute", "After 5 steps: The train and the hotel are booked.\n"),
        ("best_of_three", "The sign says: Leaf it to us.\n"),
        ("state_graph", "The shop is back up.\n"),
    ];
    for (example, printed) in examples {
        assert_eq!(Folder::new(example, &[]).run(example, &[], &[]).stdout(), printed);
    }
}

#[cfg(feature = "testing")]
#[test]
fn replay_test_passes_and_shows_what_another_policy_changes() {
    let ran = Folder::new("replay_test", &[]).run("replay_test", &[], &[]);
    let denial = |line: &str| line.starts_with('+') && line.contains("tools are off");
    assert!(ran.stdout().lines().any(denial), "{ran:?}");
}

#[cfg(feature = "testing")]
#[path = "../examples"]
#[allow(dead_code, reason = "each has a `main`")]
mod crashes {
    mod approval;
    mod best_of_three;
    mod fork;
    mod plan_and_execute;
    #[path = "replay_test/main.rs"]
    mod replay_test;
    mod state_graph;

    use dsh_core::prelude::*;
    use dsh_core::testing::{Scenario, ScriptedModel, call, check_crashes, say};

    #[tokio::test]
    async fn the_examples_survive_a_crash_at_every_event() {
        check_crashes(["Arrange a weekend."], plan_and_execute::agent).await;
        check_crashes(["Publish a slogan."], best_of_three::agent).await;
        check_crashes(["The shop doesn't load."], state_graph::agent).await;
        check_crashes(["a", "b"], async |it| Ok(fork::start(it).await?.agent("scripted/model")))
            .await;
        let approving = Scenario::new(["Refund order 7."]).answer(|_| Answer::approve("ada"));
        check_crashes(approving, async |it| Ok(approval::start(it).await?.preset("support"))).await;
        check_crashes(["Where is order 7?"], async |it| {
            let model =
                ScriptedModel::new([call("track", json!({ "order": 7 })), say("In Bergen.")]);
            Ok(replay_test::support(&it.plugin(model.provider("deepseek")).start().await?))
        })
        .await;
    }
}

#[cfg(feature = "otel")]
#[test]
fn otel_exports_nested_spans_with_no_content() {
    use std::io::{BufRead, BufReader, Read, Write};

    let collector = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", collector.local_addr().unwrap());
    let received = std::thread::spawn(move || {
        let mut socket = BufReader::new(collector.accept().unwrap().0);
        let head = Vec::from_iter(
            (&mut socket).lines().map(Result::unwrap).take_while(|it| !it.is_empty()),
        );
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
        let mut body = vec![0; length.parse().unwrap()];
        socket.read_exact(&mut body).unwrap();
        socket.get_mut().write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}").unwrap();
        String::from_utf8(body).unwrap()
    });
    let ran = Folder::new("otel", &[]).run("otel", &[], &[("OTEL_EXPORTER_OTLP_ENDPOINT", &url)]);
    assert_eq!(ran.stdout(), "No coat.\n");
    let body = received.join().unwrap();
    let export: Value = serde_json::from_str(&body).unwrap();
    let spans = export["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap();
    let names = Vec::from_iter(spans.iter().map(|span| &span["name"]));
    assert_eq!(names, ["chat model", "execute_tool weather", "chat model", "invoke_agent"]);
    assert!(spans[..3].iter().all(|span| span["parentSpanId"] == spans[3]["spanId"]));
    let tokens =
        serde_json::json!({ "key": "gen_ai.usage.input_tokens", "value": { "intValue": "52" } });
    assert!(spans[0]["attributes"].as_array().unwrap().contains(&tokens) && !body.contains("Oslo"));
}

#[test]
#[cfg(feature = "tools")]
#[ignore = "needs Linux with user namespaces"]
fn coding_agent_mends_a_failing_test_through_the_real_tools() {
    let passed = ["PATH", "HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN"]
        .map(|name| Some((name, std::env::var(name).ok()?)));
    let environment =
        Vec::from_iter(passed.iter().flatten().map(|(name, value)| (*name, value.as_str())));
    let ran = Folder::new("coding", &[]).run("coding_agent", &[], &environment);
    let (before, after) = ran.stdout().split_once("+fn twice(n: u8) -> u8 { n * 2 }").unwrap();
    assert!(
        before.contains("0 passed; 1 failed") && after.contains("1 passed; 0 failed"),
        "{ran:?}"
    );
    assert!(include_str!("../examples/coding_agent.rs").lines().count() < 40);
}

#[test]
#[cfg(feature = "tools")]
#[ignore = "needs the official MCP SDK, in the Python at DSH_TEST_PYTHON"]
fn mcp_server_serves_the_official_client_by_either_handshake() {
    let folder = Folder::new("mcp/work", &[]);
    let mut python = Command::new(std::env::var("DSH_TEST_PYTHON").unwrap());
    python
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/check_mcp.py"))
        .arg(path_of("mcp_server"));
    let output = python.current_dir(&folder.0).output().unwrap();
    assert_eq!(
        output.stdout,
        b"2025-11-25\n2026-07-28\n",
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
