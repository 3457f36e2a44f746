//! The four presets, and those that an agent saves.

use std::path::Path;

use dsh_core::config::Source;
use dsh_core::testing::ScriptedModel;
use dsh_providers::local_world;

use crate::support::*;

async fn user_of(harness: &Harness, preset: &str) -> Result<User> {
    Ok(User {
        agent: harness.preset(preset).model(MODEL).create().await?.local().unwrap(),
        harness: harness.clone(),
        ran: Ran::default(),
    })
}

async fn from_rows(folder: &Path) -> Result<Harness> {
    let own = dsh_core::config::catalogue()
        .plugin("model", ScriptedModel::from_fn(parrot))
        .plugin("world", local_world(folder));
    let presets = folder.join("presets");
    let patch = json!([{ "insert": [{ "name": "model" }, { "name": "world" }] }, { "id": "creator_tools", "config": { "presets": presets } }]);
    let source = ["core", "standard", "script", "minimal"]
        .into_iter()
        .fold(Source::empty(), Source::bundle)
        .patch("app", patch.to_string());
    let source =
        dsh_script::creator::saved_presets(presets).iter().fold(source, Source::patch_file);
    Ok(Harness::from_config(
        own.and(dsh_tools::catalogue()).and(dsh_script::catalogue(&[])),
        source,
    )
    .start()
    .await?)
}

#[tokio::test]
async fn four_run_side_by_side_from_rust_and_from_rows() -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("a.txt"), "Tea.")?;
    let all = [
        dsh_tools::standard(),
        dsh_tools::minimal(),
        dsh_script::ptc(),
        dsh_script::creator(CreatorTools::new()),
    ];
    let in_rust = all
        .into_iter()
        .fold(harness().plugin(local_world(folder.path())), |builder, it| builder.plugin(it));
    for harness in [in_rust.start().await?, from_rows(folder.path()).await?] {
        let of = |preset| user_of(&harness, preset);
        let (standard, ptc, minimal, creator) =
            tokio::try_join!(of("standard"), of("ptc"), of("minimal"), of("creator"))?;
        let said = tokio::join!(
            standard.calls("read", json!({ "file_path": "a.txt" })),
            ptc.runs("return tools.read({ file_path: 'a.txt' })"),
            minimal.calls("str_replace_editor", json!({ "command": "view", "path": "a.txt" })),
            async {
                creator.mounts("ctx.tool({ name: 'mine', description: '', uses: ['read'] }, (_, call) => call.tools.read({ file_path: 'a.txt' }))").await;
                creator.says("mine {}").await
            },
        );
        <[String; 4]>::from(said).iter().for_each(|it| assert_has(it, &["Tea."]));
        standard.says("Hi").await;
        let has = |user: &User| {
            ["read", "run_code", "cordis_run", "mine"]
                .map(|name| user.header().1.iter().any(|it| it == name))
        };
        assert_eq!(
            [has(&standard), has(&creator)],
            [[true, false, false, false], [true, false, true, true]]
        );
        assert_eq!(
            [ptc.header().1, minimal.header().1],
            [vec!["run_code", "workflow"], vec!["bash", "str_replace_editor"]]
        );
        assert_has(ptc.header().0, &[dsh_tools::STANDARD_PERSONA, "  workflow(args"]);
    }
    Ok(())
}

#[tokio::test]
async fn a_saved_preset_has_the_plugins_at_the_next_start() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let creator = user_of(&from_rows(folder.path()).await?, "creator").await?;
    creator.mounts("ctx.tool({ name: 'mine', description: '' }, () => 'saved')").await;
    let save = |name: &str| {
        line("save_preset", json!({ "name": name, "system": "You: \"{{x}}\"\n- !!js é" }))
    };
    assert_has(&creator.agent.run(save("helper")).await?.asks[0].text, &["with mine v1"]);
    assert_has(creator.says(save("helper")).await, &["is saved in"]);
    for (name, saying) in
        [("helper", "already"), ("minimal", "already"), ("../up", "lower-case letters")]
    {
        assert_has(creator.says(save(name)).await, &[saying]);
    }
    assert_eq!(std::fs::read_dir(folder.path().join("presets"))?.count(), 1);

    let next = from_rows(folder.path()).await?;
    let helper = user_of(&next, "helper").await?;
    assert_eq!(helper.says("mine {}").await, "saved");
    assert_has(helper.header().0, &["You: \"{{x}}\"\n- !!js é"]);
    assert!(helper.header().1.contains(&"read".into()));
    assert_has(user_of(&next, "standard").await?.says("mine {}").await, &["There is no tool"]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs TypeScript's compiler"]
async fn the_declarations_of_all_standard_tools_check_a_program() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let ptc = user_of(&from_rows(folder.path()).await?, "ptc").await?;
    ptc.says("Hi").await;
    let system = ptc.header().0;
    let declared = system.split("```ts").nth(1).unwrap().split("```").next().unwrap();
    let uses = "tools.read({ file_path: 'a' });\ntools.list_agents();\n// @ts-expect-error\ntools.read({ path: 'a' });\n\
                // @ts-expect-error\ntools.todo_write({ todos: [{ content: 'a', status: 'late' }] });";
    std::fs::write(folder.path().join("program.ts"), format!("{declared}{uses}"))?;
    let tsc = Path::new(&std::env::var("DSH_TEST_NODE_MODULES")?).join("typescript/bin/tsc");
    let checked = std::process::Command::new("node")
        .arg(tsc)
        .args(["--noEmit", "--strict", "--lib", "es2022", "program.ts"])
        .current_dir(&folder)
        .output()?;
    assert!(checked.status.success(), "{}", String::from_utf8_lossy(&checked.stdout));
    Ok(())
}
