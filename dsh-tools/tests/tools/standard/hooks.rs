use std::os::unix::fs::PermissionsExt;

use dsh_core::world::{Command, Control, Process, Processes, Shell, Signal, Tree};
use dsh_tools::{Hooks, coding_tools, editor_tool, subagent_tools};
use futures_util::io;

use super::*;

struct Project(tempfile::TempDir, Reports);

fn hook(matcher: &str, command: &str) -> Value {
    json!({ "matcher": matcher, "hooks": [{ "type": "command", "command": command }] })
}

fn says(output: Value) -> String {
    format!("echo '{output}'")
}

impl Project {
    fn with(hooks: Value) -> Self {
        let project = Self(tempfile::tempdir().unwrap(), Reports::default());
        project.write(".claude/settings.json", json!({ "hooks": hooks }).to_string());
        project
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, text).unwrap();
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }

    fn text(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap_or_default()
    }

    /// What hooks have added to the file `seen`.
    fn seen(&self) -> Vec<Value> {
        let seen =
            self.text("seen").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        self.write("seen", "");
        seen
    }

    fn setup(&self, builder: HarnessBuilder, mode: Mode) -> HarnessBuilder {
        let builder = self
            .1
            .of(builder)
            .plugin(local_world(self.0.path()))
            .plugin(SandboxPolicy::new().mode(mode));
        builder
            .plugin(coding_tools)
            .plugin(editor_tool)
            .plugin(subagent_tools)
            .plugin(Hooks::new().of_project())
    }

    async fn user(&self) -> Result<User> {
        User::of(self.setup(harness(), Mode::FullAccess)).await
    }
}

const RECORD: &str = "cat >> seen";

#[tokio::test]
async fn hooks_get_the_json_that_their_product_gives() -> Result<()> {
    let points = [
        "SessionStart",
        "UserPromptSubmit",
        "PreToolUse",
        "PostToolUse",
        "PostToolUseFailure",
        "SubagentStart",
        "SubagentStop",
        "Stop",
        "SessionEnd",
    ];
    let project =
        Project::with(Value::from_iter(points.map(|point| (point, json!([hook("", RECORD)])))));
    let (user, root) = (project.user().await?, project.0.path().canonicalize()?);
    let order = |seen: &[Value]| {
        Vec::from_iter(seen.iter().map(|it| it["hook_event_name"].as_str().unwrap().to_owned()))
            .join(" ")
    };
    user.ok("bash", json!({ "command": "echo hi", "timeoutMs": 5000, "workdir": null })).await;
    let seen = project.seen();
    assert_eq!(order(&seen), "SessionStart UserPromptSubmit PreToolUse PostToolUse Stop");
    assert!(seen.iter().all(|it| it["session_id"] == user.agent.id().as_str()
        && it["cwd"] == json!(root)
        && it["transcript_path"].is_string()));
    assert_eq!((&seen[0]["source"], &seen[2]["tool_name"]), (&json!("startup"), &json!("Bash")));
    assert_eq!(seen[2]["tool_input"], json!({ "command": "echo hi", "timeout": 5000 }));
    assert_has(seen[3]["tool_response"]["stdout"].as_str().unwrap(), "hi");
    assert!(
        seen[1]["prompt"].as_str().unwrap().starts_with("bash")
            && seen[4]["stop_hook_active"] == false
    );

    user.ok("subagent", json!({ "prompt": line("str_replace_editor", json!({ "command": "view", "path": "./none" })) })).await;
    let seen = project.seen();
    assert_eq!(
        order(&seen[1..7]),
        "PreToolUse SubagentStart PreToolUse PostToolUseFailure SubagentStop PostToolUse"
    );
    assert_eq!(
        (&seen[3]["tool_name"], &seen[3]["tool_input"]),
        (&json!("Read"), &json!({ "file_path": root.join("none") }))
    );
    assert_eq!(
        (&seen[3]["agent_id"], &seen[3]["agent_type"]),
        (&json!("agent-1"), &json!("general-purpose"))
    );

    let user = user.resumed().await?;
    user.agent.run("Hi").await?;
    user.compact();
    user.agent.run("Hi").await?;
    let seen = project.seen();
    assert_eq!(
        (&*order(&seen[..1]), &seen[1]["source"], &seen[4]["source"]),
        ("SessionEnd", &json!("resume"), &json!("compact"))
    );
    Ok(())
}

#[tokio::test]
async fn a_call_is_denied_asked_about_or_let_through_as_they_decide() -> Result<()> {
    let decides = |it: &str| {
        says(
            json!({ "hookSpecificOutput": { "hookEventName": "PreToolUse", "permissionDecision": it, "permissionDecisionReason": "I say" } }),
        )
    };
    let cases = [
        (
            vec!["echo 'Nej, för helvete' >&2; exit 2".into()],
            "denied, and did not run: Nej, för helvete",
            0,
        ),
        (vec![decides("allow"), decides("deny"), decides("ask")], "did not run: I say", 0),
        (vec![decides("allow"), decides("ask")], "asked: I say", 0),
        (vec![format!("{}; exit 2", decides("allow"))], "denied", 0),
        (vec![format!("{}; exit 1", decides("deny"))], "denied", 0),
        (
            vec![says(json!({ "decision": "block", "reason": "Old style" }))],
            "did not run: Old style",
            0,
        ),
        (
            vec![says(
                json!({ "hookSpecificOutput": { "updatedInput": { "command": "echo safe" } } }),
            )],
            "echo safe",
            0,
        ),
        (
            vec![says(json!({ "continue": false, "stopReason": "Enough" }))],
            "Cancelled { cause: Hook }",
            1,
        ),
        (vec![says(json!({ "decision": "approve", "invented": true }))], "ran", 0),
        (vec!["echo plain text".into()], "ran", 0),
        (vec!["echo '{ bad }'".into(), "exit 1".into(), "/no/such/script".into()], "ran", 3),
    ];
    for (commands, expected, reports) in cases {
        let project = Project::with(
            json!({ "PreToolUse": Vec::from_iter(commands.iter().map(|it| hook("Bash", it))) }),
        );
        let outcome =
            project.user().await?.start("bash", json!({ "command": "echo ran | tee ran" })).await?;
        let said =
            outcome.asks.first().map_or(format!("{} {:?}", outcome.text(), outcome.reason), |it| {
                format!("asked: {}", it.text)
            });
        assert_has(&said, expected);
        assert_eq!(
            (project.text("ran").is_empty(), project.1.take().len()),
            (expected != "ran", reports),
            "{commands:?}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_hook_that_times_out_blocks_only_if_it_says_so() -> Result<()> {
    for (on_failure, expected) in [("continue", "ran"), ("block", "timed out after 100ms")] {
        let handler = json!({ "type": "command", "command": "sleep 600", "timeout": 0.1, "onFailure": on_failure });
        let project = Project::with(json!({ "PreToolUse": [{ "hooks": [handler] }] }));
        assert_has(
            &project.user().await?.start("bash", json!({ "command": "echo ran" })).await?.text(),
            expected,
        );
    }
    Ok(())
}

#[tokio::test]
async fn matchers_and_conditions_choose_the_calls() -> Result<()> {
    let calls = [
        line("bash", json!({ "command": "true && X=1 git --version" })),
        line("write", json!({ "file_path": "src/a.ts", "content": "x" })),
        line("edit", json!({ "file_path": "src/a.ts", "old_string": "x", "new_string": "y" })),
        line("subagent", json!({ "prompt": "Hi" })),
    ];
    let cases = [
        ("*", None, "Bash Write Edit Agent"),
        (".*", None, "Bash Write Edit Agent"),
        ("Edit|MultiEdit|Write", None, "Write Edit"),
        ("Bash, Task", None, "Bash Agent"),
        ("^(?:Shell|Bash)$", None, "Bash"),
        ("^(?!Bash)[A-Z].*t$", None, "Edit Agent"),
        ("Ed|BASH", None, ""),
        ("write", None, "Write"),
        ("", Some("Bash(git *)"), "Bash"),
        ("", Some("Bash(git push:*)"), ""),
        ("", Some("Edit(src/**/*.ts)"), "Write Edit"),
        ("", Some("Edit(*.rs)"), ""),
    ];
    for (matcher, condition, expected) in cases {
        let group = json!({ "matcher": matcher, "hooks": [{ "type": "command", "command": RECORD, "if": condition }] });
        let project = Project::with(json!({ "PreToolUse": [group, group] }));
        project.user().await?.agent.run(calls.join("\n")).await?;
        let seen = Vec::from_iter(
            project.seen().iter().map(|it| it["tool_name"].as_str().unwrap().to_owned()),
        );
        assert_eq!(seen.join(" "), expected, "{matcher} {condition:?}");
    }
    Ok(())
}

#[tokio::test]
async fn hooks_add_context_refuse_prompts_answer_asks_and_keep_a_turn_going() -> Result<()> {
    let own = |fields: Value| says(json!({ "hookSpecificOutput": fields }));
    let project = Project::with(json!({
        "SessionStart": [hook("startup|resume", "echo Branch: main"), hook("clear", "echo Never")],
        "UserPromptSubmit": [hook("ignored", "if grep -q hunter2; then echo No keys >&2; exit 2; fi")],
        "PreToolUse": [hook("Glob", &own(json!({ "permissionDecision": "ask", "additionalContext": "Before" })))],
        "PermissionRequest": [hook("Glob", &own(json!({ "decision": { "behavior": "allow" } })))],
        "PostToolUse": [hook("Glob", "echo Lint failed >&2; exit 2"), hook("Bash", &own(json!({ "updatedToolOutput": { "stdout": "[hidden]" } })))],
        "Stop": [hook("", "grep -q '\"stop_hook_active\":true' || { echo Run the tests >&2; exit 2; }")],
    }));
    let user = project.user().await?;
    assert_eq!(
        user.agent.run("My key is hunter2").await?.reason,
        EndReason::Blocked { reason: "No keys".into() }
    );
    let told = user.news("hook", line("glob", json!({ "pattern": "*" }))).await;
    assert_eq!(
        Vec::from_iter(told.lines().filter(|it| !it.starts_with('<'))),
        ["Branch: main", "Before", "Lint failed", "Run the tests"]
    );
    assert_eq!(user.bash("echo secret").await, "[hidden]");

    let endless = Project::with(
        json!({ "Stop": [hook("", &says(json!({ "decision": "block", "reason": "More" })))] }),
    );
    assert_eq!(
        endless.user().await?.agent.run("Hi").await?.reason,
        EndReason::Limit { limit: "continuations".into() }
    );
    Ok(())
}

#[tokio::test]
async fn each_form_of_claude_code_s_settings_runs() -> Result<()> {
    let handlers = [
        json!({ "command": "\"$CLAUDE_PROJECT_DIR\"/.claude/hooks/mark quoted" }),
        json!({ "command": "$CLAUDE_PROJECT_DIR/.claude/hooks/mark bare", "timeout": 30, "statusMessage": "Marking", "blocking": true }),
        json!({ "type": "command", "command": "sh .claude/hooks/mark relative || exit 2", "shell": "bash", "once": true }),
        json!({ "command": "sh -c '.claude/hooks/mark \"$FROM_SETTINGS\"'" }),
        json!({ "command": "${CLAUDE_PROJECT_DIR}/.claude/hooks/mark", "args": ["no $shell"] }),
        json!({ "command": ".claude/hooks/mark later", "async": true }),
        json!({ "command": r#".claude/hooks/mark "$(sed -n 's/.*"prompt":"\([^"]*\)".*/\1/p')""# }),
        json!({ "type": "prompt", "prompt": "Is it done?" }),
    ];
    let project = Project::with(json!({ "PreCompact": [hook("auto", "true")] }));
    project.write(".claude/hooks/mark", "#!/bin/sh\necho \"$1\" >> \"$CLAUDE_PROJECT_DIR/marks\"");
    let hooks = json!({ "UserPromptSubmit": [{ "hooks": handlers }], "Stop": [] });
    let settings = json!({ "$schema": "x", "env": { "FROM_SETTINGS": "env" }, "statusLine": { "type": "command", "command": "false" }, "hooks": hooks });
    project.write(
        ".claude/settings.local.json",
        format!("\u{feff}\n{settings:#}\n").replace('\n', "\r\n"),
    );
    project.user().await?.agent.run("compact").await?;
    eventually(|| project.text("marks").lines().count() == 7).await;
    let marks = project.text("marks");
    assert!(
        ["quoted", "bare", "relative", "env", "no $shell", "later", "compact"]
            .iter()
            .all(|it| marks.lines().any(|mark| mark == *it)),
        "{marks}"
    );
    let reports = project.1.take();
    assert!(
        reports.len() == 2
            && reports[0].ends_with("the event `PreCompact`")
            && reports[1].ends_with("type `prompt`"),
        "{reports:?}"
    );

    let off = Project::with(json!({ "UserPromptSubmit": [hook("", "exit 2")] }));
    off.write(".claude/settings.local.json", r#"{ "disableAllHooks": true }"#);
    assert!(off.user().await?.agent.run("Hi").await?.is_completed());
    Ok(())
}

#[tokio::test]
async fn each_form_of_codex_s_settings_runs() -> Result<()> {
    let project = Project::with(json!({}));
    let group = json!({ "matcher": "apply_patch|Edit|Write", "hooks": [{ "type": "command", "command": RECORD, "commandWindows": "x" }] });
    project.write(
        ".codex/hooks.json",
        json!({ "description": "Ours", "hooks": { "PreToolUse": [group] } }).to_string(),
    );
    project.write(
        ".codex/config.toml",
        "model = 'x'\r\n[[hooks.PostToolUse]]\r\nmatcher = '^Bash$'\r\n[[hooks.PostToolUse.hooks]]\r\ntype = 'command'\r\n\
         command = 'echo Withheld >&2; exit 2'\r\ntimeout = 5\r\n[hooks.state.'a:b']\r\nenabled = true\r\n",
    );
    let user = project.user().await?;
    user.ok("write", json!({ "file_path": "a", "content": "one\ntwo" })).await;
    let [seen] = &project.seen()[..] else { panic!("it did not run once") };
    assert_eq!(
        (&seen["tool_name"], &seen["turn_id"], &seen["model"]),
        (&json!("apply_patch"), &json!("1"), &json!(MODEL))
    );
    assert!(
        seen["tool_input"]["command"]
            .as_str()
            .unwrap()
            .ends_with("/a\n+one\n+two\n*** End Patch\n")
    );
    assert_eq!(user.bash("echo secret").await, "Withheld");
    assert_has(
        &user
            .call("bash", json!({ "command": "echo secret", "workdir": "none" }))
            .await
            .result
            .text(),
        "Withheld",
    );
    Ok(())
}

#[tokio::test]
async fn settings_that_are_not_valid_keep_the_harness_from_starting() -> Result<()> {
    for (name, text, saying) in [
        (".claude/settings.json", "{ \"hooks\": {, }", "line 1 column 13"),
        (".claude/settings.json", "{ \"hooks\": [] }", "an object of events"),
        (
            ".claude/settings.json",
            r#"{ "hooks": { "Stop": [{ "command": "x" }] } }"#,
            "`Stop` hooks: missing field `hooks`",
        ),
        (
            ".codex/hooks.json",
            r#"{ "hooks": { "PreToolUse": [{ "matcher": "(", "hooks": [{ "command": "x" }] }] } }"#,
            "is no pattern",
        ),
        (".codex/config.toml", "\nkey = hunter2", "at line 2"),
    ] {
        let project = Project::with(json!({}));
        project.write(name, text);
        let error = project.user().await.err().unwrap().to_string();
        assert!(
            error.contains(name) && error.contains(saying) && !error.contains("hunter2"),
            "{error}"
        );
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a sandbox"]
async fn an_agent_can_neither_change_nor_plant_a_hook() -> Result<()> {
    let commands = [
        "sh \"${CLAUDE_PROJECT_DIR:-.}/my hooks/check\" 2>/dev/null || true",
        "cd \"$CLAUDE_PROJECT_DIR\" && cd tools && ./a; bash -c 'python3 -B ../more/missing.py'",
        "./top.sh && sh absent.sh && sh deep/link.sh && cat notes.md >> logs/all; npm run lint; eslint src/a.js",
    ];
    let project = Project::with(json!({ "SessionEnd": commands.map(|it| hook("never", it)) }));
    [
        "my hooks/check",
        "tools/a",
        "more/helper.py",
        "top.sh",
        "real/target",
        "src/a.js",
        "deep/x",
        "notes.md",
    ]
    .iter()
    .for_each(|it| project.write(it, "true"));
    std::os::unix::fs::symlink("../real/target", project.0.path().join("deep/link.sh"))?;
    let user = User::of(project.setup(harness(), Mode::WorkspaceWrite)).await?;
    let guarded = [
        ".claude/settings.local.json",
        ".codex/hooks.json",
        "my hooks/check",
        "tools/a",
        "more/missing.py",
        "more/helper.py",
        "top.sh",
        "absent.sh",
        "deep/link.sh",
        "real/target",
    ];
    for path in guarded {
        user.fails("write", json!({ "file_path": path, "content": "x" }), "refused").await;
        user.bash(&format!("d=$(dirname '{path}'); mv \"$d\" moved; rm -rf '{path}'; mkdir -p \"$d\"; echo planted > '{path}'")).await;
        assert!(!project.text(path).contains("planted"), "{path}");
    }
    user.bash("mkdir lint && touch src/b.js && echo mine > notes.md").await;
    assert!(project.text("notes.md") == "mine\n" && !project.0.path().join(".codex").exists());

    let linked = Project::with(json!({ "SessionEnd": [hook("never", "./link.sh")] }));
    linked.write("real/target", "true");
    std::os::unix::fs::symlink("real/target", linked.0.path().join("link.sh"))?;
    let user = User::of(linked.setup(harness(), Mode::WorkspaceWrite)).await?;
    let said = user
        .call("bash", json!({ "command": "rm link.sh; echo planted > link.sh; echo went on" }))
        .await
        .result
        .text();
    assert!(linked.text("link.sh") == "true" && said.contains("went on"), "{said}");
    Ok(())
}

#[tokio::test]
#[ignore = "needs a sandbox"]
async fn a_sandboxed_hook_can_do_no_more_than_its_agent_and_blocks_if_it_fails() -> Result<()> {
    let project = Project::with(json!({}));
    project.write(
        "work/hooks.json",
        json!({ "hooks": { "UserPromptSubmit": [hook("", "touch ran ../escaped")] } }).to_string(),
    );
    let world = local_world(project.0.path().join("work"));
    let user = User::of(
        project
            .1
            .of(harness())
            .plugin(world)
            .plugin(Hooks::new().claude_code("hooks.json").sandboxed()),
    )
    .await?;
    assert!(matches!(user.agent.run("Hi").await?.reason, EndReason::Blocked { .. }));
    assert!(
        project.0.path().join("work/ran").exists() && !project.0.path().join("escaped").exists()
    );
    Ok(())
}

#[tokio::test]
async fn no_link_or_prefix_gets_a_call_past_a_guard_and_no_catch_all_approves_a_plan() -> Result<()>
{
    let guard = |rule: &str| json!({ "hooks": [{ "command": "exit 2", "if": rule }] });
    let allow = says(json!({ "hookSpecificOutput": { "decision": { "behavior": "allow" } } }));
    let project = Project::with(
        json!({ "PreToolUse": [guard("Read(.env)"), guard("Bash(touch *)")], "PermissionRequest": [hook("", &allow)] }),
    );
    ["secret", "a/.env"].iter().for_each(|it| project.write(it, "key"));
    std::os::unix::fs::symlink("secret", project.0.path().join(".env"))?;
    std::os::unix::fs::symlink("a/.env", project.0.path().join("alias"))?;
    let user =
        User::of(project.setup(harness(), Mode::FullAccess).plugin(dsh_tools::plan_mode)).await?;
    for path in [".env", "alias", "a/../.env"] {
        user.fails("read", json!({ "file_path": path }), "denied").await;
    }
    for command in ["X=\"a b\" touch b", "timeout 5 /bin/touch c", "until to'uch' d; do :; done"] {
        user.fails("bash", json!({ "command": command }), "denied").await;
    }
    dsh_tools::plan::set(&user.local(), true).await?;
    assert_eq!(
        user.start("exit_plan_mode", json!({ "plan": "# Go" })).await?.reason,
        EndReason::Waiting
    );
    Ok(())
}

#[tokio::test]
async fn it_replays_and_survives_crashes() -> Result<()> {
    let project = Project::with(json!({
        "SessionStart": [hook("startup", "echo Hello")],
        "UserPromptSubmit": [hook("", "echo Think")],
        "PreToolUse": [hook("Glob", &says(json!({ "hookSpecificOutput": { "additionalContext": "Before" } })))],
        "Stop": [hook("", "grep -q '\"stop_hook_active\":true' || exit 2")],
    }));
    let glob = line("glob", json!({ "pattern": "none" }));
    replays_and_survives(std::slice::from_ref(&glob), |it| project.setup(it, Mode::FullAccess))
        .await?;
    Ok(())
}

/// Its processes succeed at once, since real ones don't run under the simulator.
struct Idle;

#[cordis::service]
impl Processes for Idle {
    async fn spawn(&self, _: Command) -> std::io::Result<Process> {
        Ok(Process {
            stdin: Box::pin(io::sink()),
            stdout: Box::pin(io::empty()),
            stderr: Box::pin(io::empty()),
            tree: Tree::new(Self),
        })
    }

    async fn can_confine(&self) -> Result<(), String> {
        Ok(())
    }
}

impl Control for Idle {
    fn wait(&self) -> BoxFuture<'static, std::io::Result<i32>> {
        Box::pin(async { Ok(0) })
    }

    fn stop(&self) {}

    fn signal(&self, _: Signal) -> BoxFuture<'static, std::io::Result<()>> {
        Box::pin(async { Ok(()) })
    }
}

impl Shell for Idle {
    fn script(&self, script: &str) -> Command {
        Command::new(script)
    }

    fn session(&self) -> Command {
        Command::new("sh")
    }
}

#[test]
fn it_unloads_without_a_trace() {
    let points = [
        "SessionStart",
        "PreToolUse",
        "PermissionRequest",
        "PostToolUseFailure",
        "Stop",
        "SessionEnd",
    ];
    let settings = json!({ "hooks": Value::from_iter(points.map(|point| (point, json!([hook("", "true")])))) });
    let with = harness()
        .plugin(MemoryFs::new().file("hooks.json", settings.to_string()))
        .plugin(dsh_tools::file_tools);
    let with = with.provide::<dyn Processes>(Arc::new(Idle)).provide::<dyn Shell>(Arc::new(Idle));
    let plugins = [
        Hooks::new().claude_code("hooks.json").into_plugin(),
        dsh_tools::TmuxContext::pane("socket", "%0").into_plugin(),
    ];
    unloads(plugins, with, &[line("read", json!({ "file_path": "none" }))]);
}
