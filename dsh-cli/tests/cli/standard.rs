//! The parts of `standard`, as the program has them.

use crate::support::*;

fn call(tool: &str, arguments: Value) -> String {
    format!("call {tool} {arguments}")
}

#[tokio::test]
async fn a_project_s_hooks_and_servers_run_only_once_it_is_trusted() {
    let user = User::new().await;
    let hooks = |command: &str| {
        json!({ "hooks": { "UserPromptSubmit": [{ "hooks": [{ "command": command }] }] } })
            .to_string()
    };
    user.write("user/.claude/settings.json", &hooks("echo user >> ran"));
    user.write("project/.codex/hooks.json", &hooks("echo project >> ran"));
    user.write(
        "project/.mcp.json",
        r#"{ "mcpServers": { "a": { "command": "touch", "args": ["served"] } } }"#,
    );
    let ran = || {
        (
            std::fs::read_to_string(user.at("project/ran")).unwrap().lines().count(),
            user.at("project/served").exists(),
        )
    };
    assert_has(
        &user.run(&["-s", "one", "Hi"]).await.err,
        "Not used: .mcp.json, .codex/hooks.json.",
    );
    assert_eq!(ran(), (1, false));
    user.dsh(&["sessions", "replay", "one"]).await.fails(2, "--hooks");
    user.dsh(&["trust"]).await.ok();
    user.run(&["Hi"]).await.ok();
    assert_eq!(ran(), (3, true));

    std::fs::rename(user.at("project/.mcp.json"), user.at("servers")).unwrap();
    user.dsh(&["trust"]).await.ok();
    std::fs::rename(user.at("servers"), user.at("project/.mcp.json")).unwrap();
    assert_has(&user.run(&["Hi"]).await.err, "newer than your trust");

    user.write("other/.codex/hooks.json", &hooks("touch untrusted"));
    user.write("home/patch.yml", "- { id: world, config: { workspace: ../other } }");
    user.run(&["Hi"]).await.ok();
    assert!(!user.at("other/untrusted").exists());
}

#[tokio::test]
async fn sessions_get_instructions_a_title_and_each_other_s_words() {
    let user = User::new().await;
    user.write("home/AGENTS.md", "Be brief.");
    user.write("project/f", "x");
    user.run(&["-s", "one", "The kettle is blue."]).await.ok();
    user.run(&["-s", "one", &call("read", json!({ "file_path": "f" }))]).await.ok();
    assert_has(&user.dsh(&["sessions", "show", "one"]).await.ok(), "Be brief.");
    assert_has(&user.dsh(&["sessions", "replay", "one"]).await.ok(), "replays");
    assert_has(&user.dsh(&["sessions", "list"]).await.ok(), "ago\tThe kettle is blue.\n");
    let search = call("session_search", json!({ "query": "kettles" }));
    assert_has(&user.run(&[&search]).await.ok(), "session one, event");
    assert_has(
        &user.run(&[&call("read", json!({ "file_path": "../home/recall.db" }))]).await.ok(),
        "refused",
    );
}

#[tokio::test]
async fn a_run_lasts_as_long_as_its_goal_and_its_subagents() {
    let user = User::new().await;
    let later = call("subagent", json!({ "prompt": "slow", "run_in_background": true }));
    assert_has(&user.run(&["-s", "one", &later]).await.ok(), "At last.");
    assert_eq!(user.dsh(&["sessions", "list"]).await.ok().lines().count(), 1);
    assert_eq!(user.dsh(&["sessions", "verify"]).await.ok().lines().count(), 2);
    user.dsh(&["sessions", "delete", "one"]).await.ok();
    assert_eq!(user.dsh(&["sessions", "verify"]).await.ok(), "");

    let ended = user
        .run(&[
            "--json",
            &call("create_goal", json!({ "objective": "Brew.", "max_goal_rounds": 2 })),
        ])
        .await;
    assert_eq!(ended.out.matches(r#""type":"finished""#).count(), 3);
    ended.fails(1, "the goal was not met: it is out of rounds");
}

#[tokio::test]
async fn a_question_and_a_subagent_s_approval_are_answered_later() {
    let user = User::new().await;
    let answer = async |more: &[&str]| {
        user.dsh(&[&["sessions", "approve", "one", "--base-url", &user.url], more].concat()).await
    };
    let question = json!({ "id": "a", "question": "Which?", "options": [{ "label": "Tea" }] });
    user.run(&["-s", "one", &call("ask_user_question", json!({ "questions": [question] }))])
        .await
        .fails(3, "1. Tea\nRun");
    answer(&[]).await.fails(2, "--reply");
    assert_has(&answer(&["--reply", "1"]).await.ok(), r#""selected":["Tea"]"#);

    user.run(&["-s", "one", &call("subagent", json!({ "prompt": WIDER }))])
        .await
        .fails(3, "approval of\n  bash");
    answer(&[]).await.ok();
    std::fs::remove_file(user.at("proof")).unwrap();

    let later = call("subagent", json!({ "prompt": WIDER, "run_in_background": true }));
    user.run(&["-s", "one", &later]).await.fails(3, "approve one --base-url URL");
    assert_has(&answer(&[]).await.ok(), "A subagent has finished");
    assert!(user.at("proof").exists());
    user.dsh(&["sessions", "replay", "one"]).await.fails(2, "timing");
}

#[tokio::test]
async fn scripts_run_as_plugins_as_programs_and_as_an_agent_s_own() {
    let user = User::new().await;
    user.write("home/notes.ts", include_str!("../../../examples/notes.ts"));
    user.write(
        "home/patch.yml",
        "- insert: [{ id: notes, name: ./notes.ts, inject: [storage], config: { locked: .lock } }]",
    );
    user.run(&[&call("note", json!({ "text": "Buy tea." }))]).await.ok();
    let code = "await tools.write({ file_path: 'a.txt', content: 'one' }); await tools.write({ file_path: 'a.lock', content: '' }); return tools.note({ text: 'Sell.' })";
    let waiting = user
        .run(&["--preset", "ptc", "-s", "one", &call("run_code", json!({ "code": code }))])
        .await;
    assert_has(&waiting.err, "↳ write a.txt");
    waiting.fails(3, "this file is locked");
    assert_has(
        &user.dsh(&["sessions", "approve", "one", "--base-url", &user.url]).await.ok(),
        "Buy tea.\nSell.",
    );
    assert_eq!(
        user.dsh(&["config", "types"]).await.ok(),
        include_str!("../../../dsh-script/dsh.d.ts")
    );

    let code =
        "export default (ctx) => ctx.tool({ name: 'mine', description: '' }, () => 'It is mine.')";
    let define = call(
        "cordis_define",
        json!({ "plugin": "mine", "name": "Mine", "purpose": "A test.", "code": code }),
    );
    user.run(&["--preset", "creator", "-s", "two", &define]).await.ok();
    for prompt in [
        call("cordis_run", json!({ "pluginId": "mine", "packageId": "v1" })),
        call("save_preset", json!({ "name": "own" })),
    ] {
        user.run(&["-s", "two", &prompt]).await.fails(3, "mine");
        user.dsh(&["sessions", "approve", "two", "--base-url", &user.url]).await.ok();
    }
    assert_has(&user.run(&["--preset", "own", &call("mine", json!({}))]).await.ok(), "It is mine.");
    for broken in ["export default () => { console.log('Here.'); throw 1 }", "let let"] {
        user.write("home/presets/own/mine.ts", broken);
        let other = user.run(&["Hi"]).await;
        assert_has(
            &other.err,
            if broken.len() > 9 { "mine.ts: Here." } else { "Not used: the preset saved/own" },
        );
        other.ok();
    }
}
