use dsh_core::world::{Expect, Fs};
use dsh_tools::{Instructions, file_tools};

use super::*;

async fn with(files: &MemoryFs, reports: &Reports) -> Result<User> {
    User::of(
        reports.of(harness()).plugin(files.clone()).plugin(file_tools).plugin(Instructions::new()),
    )
    .await
}

fn read(path: &str) -> String {
    line("read", json!({ "file_path": path }))
}

fn words(told: &str) -> Vec<&str> {
    told.split_whitespace().filter_map(|word| word.strip_prefix('!')).collect()
}

#[tokio::test]
async fn those_of_the_user_and_the_project_enter_in_order_and_once() -> Result<()> {
    let files = MemoryFs::new()
        .file(".git/HEAD", "")
        .file("AGENTS.md", "!top")
        .file("CLAUDE.md", "!top\n")
        .file("CLAUDE.local.md", "!local")
        .file(".claude/CLAUDE.md", "!inner")
        .file("app/AGENTS.md", "!hidden")
        .file("app/AGENTS.override.md", "!app")
        .file("other/AGENTS.md", "!other");
    let home = files.places().home.clone().unwrap();
    let files = files
        .file(home.join(".claude/CLAUDE.md"), "!claude")
        .file(home.join(".codex/AGENTS.md"), "!codex")
        .file("/AGENTS.md", "!above");
    let user = with(&files, &Reports::default()).await?;
    let user = User { agent: user.harness.agent(MODEL).cwd("app").create().await?, ..user };
    assert_eq!(
        words(&user.news("instructions", "Hi").await),
        ["codex", "claude", "top", "inner", "local", "app"]
    );
    assert_eq!(user.agent.history().await?.get(0).unwrap().text(), "Hi");
    assert_eq!(user.resumed().await?.fork().await?.news("instructions", "Hi").await, "");
    Ok(())
}

#[tokio::test]
async fn nested_changed_and_removed_ones_are_told_and_all_return_after_a_compaction() -> Result<()>
{
    let files = MemoryFs::new()
        .file("AGENTS.md", "!top")
        .file("a/CLAUDE.md", "!a")
        .file("a/b/AGENTS.md", "!b")
        .file("a/b/c/f", "x");
    let files = files.file("docs/agents.md", "!page").file("z/AGENTS.md", "!z");
    let (user, at) =
        (with(&files, &Reports::default()).await?, |name| files.places().workspace.join(name));
    assert_eq!(words(&user.news("instructions", read("a/b/c/f")).await), ["top", "a", "b"]);
    assert_eq!(user.news("instructions", read("docs/agents.md")).await, "");
    let write = line("write", json!({ "file_path": "new/AGENTS.md", "content": "!new" }));
    assert_eq!(words(&user.news("instructions", write).await), ["new"]);

    let user = user.resumed().await?;
    files.write(&at("a/b/AGENTS.md"), "!changed".into(), Expect::Anything).await?;
    files.remove(&at("a/CLAUDE.md")).await?;
    let told = user.news("instructions", "Hi").await;
    assert!(
        words(&told) == ["changed"]
            && told.contains("from=\"a\">\nThe instructions that came from here"),
        "{told}"
    );
    assert_eq!(user.news("instructions", "Hi").await, "");
    user.compact();
    assert_eq!(words(&user.news("instructions", "Hi").await), ["top", "changed", "new"]);
    Ok(())
}

#[tokio::test]
async fn each_form_that_projects_use_is_read() -> Result<()> {
    let utf16 = Vec::from_iter("\u{feff}!own\r\n".encode_utf16().flat_map(u16::to_le_bytes));
    let forms: [(&str, &[u8], &[&str]); 10] = [
        ("CLAUDE.md", b"@docs/shared.md\n", &["shared", "deeper"]),
        (
            "CLAUDE.md",
            b"- !own\n- Style: see @docs/shared.md#style, and ask @ada or a@b.example.",
            &["own", "shared", "deeper"],
        ),
        ("CLAUDE.md", b"!own `@docs/shared.md`\n```py\n@docs/shared.md\n```\n", &["own"]),
        (
            "CLAUDE.md",
            b"<!-- !remark\n@docs/shared.md\n-->\n!own\n```\n<!-- !code -->\n```",
            &["own", "code"],
        ),
        ("CLAUDE.md", b"@docs/with\\ space", &["space"]),
        ("CLAUDE.md", b"\xef\xbb\xbf@docs/shared.md\r\n\r\n!own\r\n", &["own", "shared", "deeper"]),
        ("Claude.MD", b"!own", &["own"]),
        ("agents.md", &utf16, &["own"]),
        ("AGENTS.md", b"\n\n", &[]),
        ("CLAUDE.md", b"AGENTS.md", &[]),
    ];
    for (name, content, expected) in forms {
        let files = MemoryFs::new().file(name, content).file("docs/with space", "!space");
        let files = files
            .file("docs/shared.md", "!shared @deeper.md")
            .file("docs/deeper.md", "!deeper @shared.md");
        let reports = Reports::default();
        let told = with(&files, &reports).await?.news("instructions", "Hi").await;
        assert_eq!(
            (words(&told), reports.take()),
            (expected.to_vec(), vec![]),
            "{}",
            String::from_utf8_lossy(content)
        );
        assert!(!told.contains(['\r', '\u{feff}']) && told.is_empty() == expected.is_empty());
    }
    Ok(())
}

#[tokio::test]
async fn a_project_brings_in_no_secret_and_nothing_past_the_limit() -> Result<()> {
    let files = MemoryFs::new()
        .file("AGENTS.md", "!own @~/.ssh/id @~/notes @/etc/motd")
        .file("/etc/motd", "!motd");
    let home = files.places().home.clone().unwrap();
    let files = files
        .file(home.join(".ssh/id"), "!key")
        .file(home.join("notes"), "!notes")
        .file(home.join("AGENTS.md"), "é".repeat(50_000));
    let reports = Reports::default();
    let user = with(&files.file("CLAUDE.md", [0, 1, 2]), &reports).await?;
    user.local()
        .context()
        .get::<dsh_core::sandbox::Sandbox>()
        .unwrap()
        .set_mode(&user.local(), Mode::FullAccess)
        .await?;
    let told = user.news("instructions", "Hi").await;
    assert!(
        words(&told) == ["own"] && told.contains("no room for the rest") && told.len() < 67_000
    );
    user.agent.run("Again").await?;
    assert_eq!(reports.take().len(), 4);
    Ok(())
}

#[tokio::test]
async fn a_link_to_its_twin_counts_once() -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("AGENTS.md"), "!twin")?;
    std::os::unix::fs::symlink("AGENTS.md", folder.path().join("CLAUDE.md"))?;
    let user =
        User::of(harness().plugin(local_world(folder.path())).plugin(Instructions::new())).await?;
    assert_eq!(user.news("instructions", "Hi").await.matches("!twin").count(), 1);
    Ok(())
}

fn project(builder: HarnessBuilder) -> HarnessBuilder {
    builder
        .plugin(
            MemoryFs::new().file("AGENTS.md", "!top").file("a/AGENTS.md", "!a").file("a/f", "x"),
        )
        .plugin(file_tools)
}

#[tokio::test]
async fn it_replays_and_survives_crashes() -> Result<()> {
    replays_and_survives(&[read("a/f"), "Thanks".into()], |builder| {
        project(builder).plugin(Instructions::new())
    })
    .await
}

#[test]
fn it_unloads_without_a_trace() {
    unloads([Instructions::new().into_plugin()], project(harness()), &[read("a/f")]);
}
