//! Sessions that outlive their harness, in JSONL files.

use std::fs;
use std::path::Path;

use dsh_core::prelude::*;
use dsh_core::testing::{ScriptedModel, assert_logged, call, say};

use crate::support::*;

async fn open(folder: &Path, model: ScriptedModel) -> Result<Rig> {
    let harness =
        Harness::builder().plugin(model.clone()).store(jsonl_store(folder)).start().await?;
    let agent = harness.agent(MODEL).tool(noop).open("a").await?;
    Ok(Rig { harness, agent, model })
}

/// The lines of a session whose one turn, for the prompt `first`, made two calls.
async fn recorded(folder: &Path) -> Result<Vec<String>> {
    let script = [call("noop", "{}").call("noop", "{}"), say("all done")];
    let rig = open(folder, ScriptedModel::new(script)).await?;
    rig.agent.run("first").await?;
    rig.harness.shutdown().await?;
    let text = fs::read_to_string(folder.join("a.jsonl"))?;
    Ok(text.split_inclusive('\n').map(str::to_owned).collect())
}

#[tokio::test]
async fn another_harness_goes_on_with_the_history_the_inbox_and_the_count() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let first = open(folder.path(), echo()).await?;
    first.agent.run("a").await?;
    first.agent.inject("note").await?;
    assert_fails(open(folder.path(), echo()).await.map(drop), "open elsewhere");
    first.harness.shutdown().await?;

    let Rig { harness, agent, model } = open(folder.path(), echo()).await?;
    agent.run("b").await?;
    assert_eq!(transcript(&agent).await?, ["a", "re: a", "note", "b", "re: b"]);
    assert_eq!(agent.log().await?.position().turn, 2);
    assert_logged(&harness, &model).await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn dropping_everything_stores_and_releases_the_session() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let rig = open(folder.path(), echo()).await?;
    rig.agent.local().unwrap().session().append(Message::user("unflushed"))?;
    drop(rig);
    settle().await;
    assert_eq!(transcript(&open(folder.path(), echo()).await?.agent).await?, ["unflushed"]);
    Ok(())
}

#[tokio::test]
async fn reopening_changes_nothing_even_with_a_turn_left_open() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (lines, file) = (recorded(folder.path()).await?, folder.path().join("a.jsonl"));
    for text in [lines.concat(), lines[..lines.len() / 2].concat()] {
        fs::write(&file, &text)?;
        open(folder.path(), echo()).await?.harness.shutdown().await?;
        assert_eq!(fs::read_to_string(&file)?, text);
    }
    Ok(())
}

#[tokio::test]
async fn a_crash_at_any_line_leaves_a_session_that_goes_on() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let lines = recorded(folder.path()).await?;
    for cut in 1..=lines.len() {
        let torn = lines.get(cut).map_or("", |line| &line[..line.len() / 2]);
        fs::write(folder.path().join("a.jsonl"), lines[..cut].concat() + torn)?;
        let Rig { harness, agent, model } = open(folder.path(), echo()).await?;
        let was_open = agent.log().await?.in_turn();
        assert_eq!(agent.run("again").await?.text(), "re: again", "cut at {cut}");

        let log = harness.read_session("a").await?;
        assert_whole(&log);
        assert_eq!(endings(&log)[0] == EndReason::Interrupted, was_open, "cut at {cut}");
        let prompts = log.history().iter().filter(|message| message.text() == "first").count();
        assert_eq!(prompts, usize::from(cut > 1), "cut at {cut}");
        let calls = |text: &str| text.matches(r#""type":"tool/call""#).count();
        let stored = fs::read_to_string(folder.path().join("a.jsonl"))?;
        assert_eq!(calls(&stored), calls(&lines[..cut].concat()), "cut at {cut}");
        assert_logged(&harness, &model).await;
        harness.shutdown().await?;
    }
    Ok(())
}

#[tokio::test]
async fn cancel_discards_a_prompt_that_a_dead_process_had_claimed() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let lines = recorded(folder.path()).await?;
    let claim = lines.iter().position(|line| line.contains("inbox/claimed")).unwrap();
    fs::write(folder.path().join("a.jsonl"), lines[..=claim].concat())?;
    let Rig { agent, .. } = open(folder.path(), echo()).await?;
    agent.cancel().await?;
    agent.run("b").await?;
    assert_eq!(transcript(&agent).await?, ["b", "re: b"]);
    Ok(())
}
