use dsh_core::world::{Expect, Fs};
use dsh_tools::Skills;

use super::*;

async fn with(files: &MemoryFs, reports: &Reports) -> Result<User> {
    User::of(reports.of(harness()).plugin(files.clone()).plugin(Skills::new().folder("more"))).await
}

fn listed(told: &str) -> Vec<&str> {
    told.lines().filter_map(|line| line.strip_prefix("- ")).collect()
}

fn skill(description: &str) -> String {
    format!(
        "---\ndescription: {description}\n---\nBody of {description} in ${{CLAUDE_SKILL_DIR}}: $ARGUMENTS"
    )
}

#[tokio::test]
async fn each_form_that_projects_use_is_read() -> Result<()> {
    let forms = [
        (
            "name: tea\ndescription: Brews \"tea\", uses @pot/lid - fast",
            "tea: Brews \"tea\", uses @pot/lid - fast",
        ),
        ("name: tea\ndescription: D:\\pot 차", "tea: D:\\pot 차"),
        ("name: \"tea\"\ndescription: \"Brews, \\\"hot\\\".\"", "tea: Brews, \"hot\"."),
        ("name: 'tea'\ndescription: 'It''s tea' # a remark", "tea: It's tea"),
        ("description: >-\n  Brews\n  tea\nname: tea", "tea: Brews tea"),
        ("description: |\n  Brews\n\n  - tea: green\nlicense: MIT", "pot: Brews - tea: green"),
        ("description:\n  Brews\n  tea", "pot: Brews tea"),
        ("description: Use when: asked for tea", "pot: Use when: asked for tea"),
        ("description: Brews\nargument-hint: [kind] [cups: 1|2]", "pot: Brews"),
        (
            "description: Brews\nmetadata:\n  name: other\n  description: other\n  url: https://tea.example/a",
            "pot: Brews",
        ),
        (
            "description: Brews\nmetadata: {\"bot\":{\"needs\":[\"pot\"]}}\nversion: 1.10",
            "pot: Brews",
        ),
        ("allowed-tools:\n- Read\n- Bash(sh \"${ROOT}/x\" *)\ndescription: Brews", "pot: Brews"),
        (
            "tags: [a, b]\ntriggers:\n  - command: /a:b\n# A remark\ndescription: Brews",
            "pot: Brews",
        ),
        (
            "name: Making Tea\ndescription: Brews\nwhen_to_use: At five.",
            "Making Tea: Brews At five.",
        ),
        ("Name: 2048\nDescription: no", "2048: no"),
        ("name: tea", "tea: Steps"),
    ];
    let plain = "---\nname: tea\ndescription: Brews\n---\n# Steps\n\n---\nBoil.";
    let mut all = Vec::from_iter(forms.map(|(front, line)| {
        ("pot/SKILL.md", format!("---\n{front}\n---\n# Steps\n\n---\nBoil."), line)
    }));
    all.extend([
        ("pot/SKILL.md", "# Steps\n\nBoil.".into(), "pot: Steps"),
        ("pot/SKILL.md", format!("\u{feff}{}", plain.replace('\n', "\r\n")), "tea: Brews"),
        (
            "pot/SKILL.md",
            format!("\n<!-- made -->\n{}", plain.replace("---\n", "--- \n")),
            "tea: Brews",
        ),
        ("pot/skill.md", plain.into(), "tea: Brews"),
        ("kitchen/.hot/pot/SKILL.md", plain.into(), "tea: Brews"),
        ("pot.md", plain.replace("name: tea\n", ""), "pot: Brews"),
    ]);
    for (path, text, expected) in all {
        let files = MemoryFs::new()
            .file(format!(".claude/skills/{path}"), text.clone())
            .file(".claude/skills/README.md", "# Ours");
        let reports = Reports::default();
        let user = with(&files, &reports).await?;
        assert_eq!(
            (listed(&user.news("skills", "Hi").await), reports.take()),
            (vec![expected], vec![]),
            "{text}"
        );
        let body = user.ok("skill", json!({ "name": expected.split(':').next() })).await;
        assert!(body.contains(">\n# Steps\n") && body.ends_with("Boil.\n</skill>"), "{body}");
    }
    Ok(())
}

#[tokio::test]
async fn a_malformed_one_is_reported_once_and_hides_no_other() -> Result<()> {
    let bad = [
        &b"---\nname: a\n"[..],
        b"",
        b"\0\0",
        b"---\ndescription: a\ndisable-model-invocation: perhaps\n---",
    ];
    let files = bad.iter().zip(1..).fold(MemoryFs::new(), |files, (text, number)| {
        files.file(format!("more/{number}/SKILL.md"), *text)
    });
    let reports = Reports::default();
    let user = with(&files.file("more/good/SKILL.md", skill("Good")), &reports).await?;
    assert_eq!(listed(&user.news("skills", "Hi").await), ["good: Good"]);
    user.fails("skill", json!({ "name": "../1" }), r#"The skills are: ["good"]"#).await;
    let reports = reports.take();
    assert!(
        reports.len() == 4
            && reports[0].contains("1/SKILL.md is left out: its front matter has no closing"),
        "{reports:?}"
    );
    Ok(())
}

#[tokio::test]
async fn the_nearest_wins_and_changes_and_compactions_are_followed() -> Result<()> {
    let files = MemoryFs::new()
        .file(".agents/skills/a/SKILL.md", skill("project"))
        .file("more/a/SKILL.md", skill("more"));
    let home = files.places().home.clone().unwrap();
    let files = files
        .file("more/b/SKILL.md", skill("more"))
        .file(home.join(".codex/skills/b/SKILL.md"), skill("user"));
    let files =
        files.file(home.join(".claude/skills/c/SKILL.md"), skill("own\nuser-invocable: false"));
    let files = files.file(
        "more/deploy/SKILL.md",
        skill("risky\nhint: [a] [b]\ndisable-model-invocation: True"),
    );
    let user = with(&files, &Reports::default()).await?;
    assert_eq!(listed(&user.news("skills", "Hi").await), ["a: project", "b: more", "c: own"]);
    user.fails("skill", json!({ "name": "deploy" }), "no skill").await;
    assert!(user.command("/skill c").await.is_err());
    user.command("/skill Deploy to the moon").await?;
    assert_has(&user.agent.proceed().await?.text(), "more/deploy: to the moon");

    let user = user.resumed().await?;
    assert_eq!(user.news("skills", "Hi").await, "");
    files
        .write(
            &files.places().workspace.join("more/b/SKILL.md"),
            skill("new").into(),
            Expect::Anything,
        )
        .await?;
    assert_eq!(listed(&user.news("skills", "Hi").await)[1], "b: new");
    user.compact();
    assert_eq!(listed(&user.news("skills", "Hi").await).len(), 3);
    Ok(())
}

fn project(builder: HarnessBuilder) -> HarnessBuilder {
    builder.plugin(MemoryFs::new().file(".dsh/skills/a/SKILL.md", skill("Tea")))
}

#[tokio::test]
async fn it_replays_and_survives_crashes() -> Result<()> {
    replays_and_survives(&[line("skill", json!({ "name": "a" })), "Thanks".into()], |it| {
        project(it).plugin(Skills::new())
    })
    .await
}

#[test]
fn it_unloads_without_a_trace() {
    unloads(
        [Skills::new().into_plugin()],
        project(harness()),
        &[line("skill", json!({ "name": "a" }))],
    );
}
