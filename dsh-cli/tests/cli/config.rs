use crate::support::*;

#[tokio::test]
async fn layers_apply_in_order_and_a_project_s_only_once_it_is_trusted() {
    let user = User::new().await;
    let retries = |count| format!("\u{feff}- id: retry\r\n  config: {{ up_to: {count} }}\r\n");
    let dumped = async |args: &[&str]| {
        user.dsh(&[&["config", "dump", "--profile", "work"], args].concat()).await.ok()
    };
    user.dsh(&["config", "dump", "--profile", "work"]).await.fails(2, "no bundle `work`");
    user.write("home/profiles/work/bundles", "\u{feff}# Mine.\r\ninteractive\r\n");
    user.write("home/profiles/work/patch.yml", &retries(1));
    assert_has(&dumped(&[]).await, "work/patch.yml:2\n  config:\n    up_to: 1");
    assert_has(&dumped(&[]).await, "- id: slash  # bundle interactive:2");
    user.write("home/patch.yml", &retries(2));
    user.write("project/.dsh/patch.yml", &retries(3));
    assert_has(&dumped(&[]).await, "up_to: 2");
    user.dsh(&["config", "check"]).await.fails(0, "run `dsh trust`");
    user.dsh(&["trust"]).await.ok();
    assert_has(&dumped(&[]).await, "up_to: 3");
    user.write("project/last.yml", &retries(4));
    assert_has(&dumped(&["--patch", "last.yml"]).await, "up_to: 4");
    user.dsh(&["trust", "--revoke"]).await.ok();
    assert_has(&dumped(&[]).await, "up_to: 2");
}

#[tokio::test]
async fn bad_config_is_explained() {
    let user = User::new().await;
    for (patch, saying) in [
        (
            "- id: world\n  config:\n    workspce: .",
            "patch.yml:3: row `world` (local_world): there is no config field `workspce`",
        ),
        (
            "- { id: sandbox, disabled: true }\n- { id: policy, disabled: true }",
            "row `coding_tools` (coding_tools) did not start",
        ),
        (
            "- { id: standard-preset, config: { model: nonsense } }",
            "patch.yml:1: row `standard-preset`",
        ),
        ("- insert: [{ name: lsp_tool, inject: [lsp] }]", "it needs `lsp`"),
        (
            "- insert: [{ name: preset, config: { name: mine } }]",
            "put a preset in the `config` of a `cordis:scope`",
        ),
        ("- { id: world, config: { workspace: !!js env.NO_SUCH.x } }", "TypeError"),
    ] {
        user.write("home/patch.yml", patch);
        user.run(&["Hi"]).await.fails(2, saying);
    }
}

#[tokio::test]
async fn a_preset_of_rows_has_a_world_and_tools_of_its_own() {
    let user = User::new().await;
    user.write("user/other/there.txt", "");
    user.write(
        "home/patch.yml",
        "
- insert:
  - name: cordis:scope
    isolate: { fs: true, subprocess: true, shell: true }
    config:
    - { name: preset, inject: [fs], config: { name: finder, system: !!js '`You are in ${ctx.fs.workspace}.`' } }
    - { name: local_world, config: { workspace: ~/other } }
    - name: search_tools",
    );
    let glob = r#"call glob {"pattern":"*"}"#;
    assert_eq!(
        user.run(&["--preset", "finder", "-s", "one", glob]).await.ok(),
        "Heard: Found 1 file.\nthere.txt\n"
    );
    assert_eq!(user.run(&[glob]).await.ok(), "Heard: Found 0 files.\n");
    assert_has(
        &user.run(&["-s", "one", "call bash {}"]).await.ok(),
        r#"The tools are: ["glob", "grep"]"#,
    );
    assert_has(
        &user.run(&["--preset", "minimal", glob]).await.ok(),
        r#"The tools are: ["bash", "str_replace_editor"]"#,
    );
    assert_has(&user.dsh(&["sessions", "show", "one", "--step", "1"]).await.ok(), "/other.");
}

#[tokio::test]
async fn it_shows_its_plugins_its_schema_and_its_health() {
    let user = User::new().await;
    assert_has(&user.dsh(&["plugins"]).await.ok(), "default_loop");
    assert_has(&user.dsh(&["plugins", "events"]).await.ok(), "retry");
    assert_has(&user.dsh(&["plugins", "why", "world"]).await.ok(), "It provides `fs`");
    assert_has(&user.dsh(&["plugins", "why", "store"]).await.ok(), "is disabled");
    user.dsh(&["plugins", "why", "wrold"]).await.fails(2, "the nearest is `world`");
    user.write("project/waits.yml", "- insert: [{ id: waits, name: lsp_tool, inject: [lsp] }]");
    let why = user.dsh(&["plugins", "why", "waits", "--patch", "waits.yml"]).await;
    assert_has(&why.out, "name: lsp_tool");
    why.fails(2, "it needs `lsp`");
    user.dsh(&["doctor", "--patch", "waits.yml"]).await.fails(2, "it needs `lsp`");
    assert_has(&user.dsh(&["config", "schema"]).await.ok(), "The folder that agents work in.");
    assert_has(&user.dsh(&["completions", "zsh"]).await.ok(), "#compdef dsh");
    assert_has(&user.dsh(&["doctor"]).await.out, "FIX   keys");
    user.write("home/credentials", "OPENAI_API_KEY=hunter2");
    user.dsh(&["doctor"]).await.fails(2, "chmod 600");
    std::fs::set_permissions(
        user.at("home/credentials"),
        std::os::unix::fs::PermissionsExt::from_mode(0o600),
    )
    .unwrap();
    assert_has(&user.dsh(&["doctor"]).await.out, "ok    keys: OPENAI_API_KEY\n");
}
