//! Script plugins as rows of config.

use std::path::Path;

use dsh_core::config::Source;
use dsh_core::testing::ScriptedModel;

use crate::support::*;

fn counter(word: &str) -> String {
    format!(
        "import type {{ Context }} from \"dsh\";\n\nexport default function (ctx: Context) {{\n  let count = 0;\n  \
         ctx.tool({{ name: \"count\", description: \"\" }}, () => `{word} ${{ctx.config.unit}} ${{++count}}`);\n}}\n"
    )
}

async fn start(folder: &Path, rows: &str) -> Result<User> {
    std::fs::write(folder.join("patch.yml"), format!("- insert: [{{ name: model }}, {rows}]"))?;
    let (catalogue, ran) =
        (dsh_core::config::catalogue().and(dsh_script::catalogue(&[])), Ran::default());
    let source = Source::empty().bundle("core").patch_file(folder.join("patch.yml"));
    let reports = ran.clone();
    let builder =
        Harness::from_config(catalogue.plugin("model", ScriptedModel::from_fn(parrot)), source);
    let harness = builder.on_report(move |it| reports.push(it.error.to_string())).start().await?;
    harness.loader().unwrap().watch(harness.context());
    Ok(User { agent: harness.agent(MODEL).create().await?.local().unwrap(), harness, ran })
}

#[tokio::test]
async fn saving_reloads_it_and_a_broken_save_leaves_the_old_one() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("count.ts");
    std::fs::write(&file, counter("old"))?;
    let user = start(
        folder.path(),
        "{ id: counter, name: ./count.ts, config: { unit: !!js \"'k' + 'g'\" } }",
    )
    .await?;
    assert_eq!(user.says("count {}").await, "old kg 1");
    assert_has(tree(&user.harness), &["counter #", "tool count"]);
    assert!(user.harness.loader().unwrap().files().contains(&file));

    std::fs::write(&file, counter("new").replace("let count", "let let"))?;
    user.ran.until("at line 4: let let = 0;").await;
    assert_eq!(user.says("count {}").await, "old kg 2");
    std::fs::remove_file(&file)?;
    user.ran.until("there is no file").await;
    assert_eq!(user.says("count {}").await, "old kg 3");

    // One that fails only when it runs has to be tried, and so the old one starts again.
    std::fs::write(&file, "export default () => { throw new Error('not today'); }")?;
    eventually(|| {
        user.ran.all().iter().any(|it| it.contains("not today") && it.contains("patch.yml"))
    })
    .await;
    assert_eq!(user.says("count {}").await, "old kg 1");

    std::fs::write(folder.path().join("draft"), counter("new"))?;
    std::fs::rename(folder.path().join("draft"), &file)?;
    while user.says("count {}").await.starts_with("old") {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    assert_eq!(user.says("count {}").await, "new kg 2");
    Ok(())
}

#[tokio::test]
async fn a_guard_has_no_gap_while_it_reloads() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let save = |version: usize| {
        let guard = "ctx.on('tools/pre-execute', (call) => call.name == 'pay' ? { deny: 'no' } : undefined)";
        std::fs::write(
            folder.path().join("guard.ts"),
            format!("export default (ctx) => {guard}; // {version}"),
        )
    };
    save(0)?;
    let (user, paid) = (start(folder.path(), "{ name: guard.ts }").await?, Ran::default());
    let agent =
        user.harness.agent(MODEL).tools(paid.tools()).plugin(CodeMode::new()).create().await?;
    let run = agent
        .run(program("for (;;) await tools.pay({ note: 'a' }).catch(() => {})"))
        .start()
        .await?;
    for version in 1..3 {
        save(version)?;
        user.harness.loader().unwrap().edit(|same| same).await?;
    }
    agent.cancel().await?;
    run.await?;
    assert!(paid.all().is_empty());
    assert!(agent.log().await?.records().any(|it| matches!(it.event, LogEvent::InnerResult(_))));
    Ok(())
}

#[tokio::test]
async fn a_row_grants_what_it_injects_and_files_read_as_people_save_them() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let source = "export default (ctx) =>\n  ctx.tool({ name: 'keys', description: '' }, () => ctx.services.storage.keys());\n";
    for saved in [
        source.into(),
        format!("\u{feff}{}", source.replace('\n', "\r\n")),
        format!("#!/bin/dsh\n\n{}", source.trim()),
    ] {
        std::fs::write(folder.path().join("Keys.TS"), saved)?;
        assert_eq!(
            start(folder.path(), "{ name: Keys.TS, inject: [storage] }")
                .await?
                .says("keys {}")
                .await,
            "[]"
        );
    }
    assert_has(
        start(folder.path(), "{ name: Keys.TS }").await?.says("keys {}").await,
        &["`storage` is not granted"],
    );
    start(folder.path(), "{ name: none.ts, disabled: true }").await?;
    for (bytes, saying) in [
        (&b"\xff\xfee\0"[..], "not UTF-8"),
        (b"", "must `export default`"),
        (b"import a from 'a';\nexport default a", "at line 1"),
    ] {
        std::fs::write(folder.path().join("bad.ts"), bytes)?;
        assert_has(
            start(folder.path(), "{ name: bad.ts }").await.err().unwrap().to_string(),
            &[saying, "bad.ts"],
        );
    }
    Ok(())
}
