//! What the preset `standard` costs, with a model that answers at once. It prints one JSON line for each figure.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use dsh_core::memory::{Query, Retriever};
use dsh_core::prelude::*;
use dsh_core::testing::{ScriptedModel, call, say};
use dsh_providers::{local_world, sqlite_recall};

const STEPS: usize = 2000;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn report(what: &str, micros: f64) {
    println!("{}", json!({ "what": what, "us": micros.round() }));
}

/// A repository with 8 KB of instructions, a folder with its own, and skills.
fn project(skills: usize) -> Result<tempfile::TempDir> {
    let folder = tempfile::tempdir()?;
    let own = [
        (".git/HEAD", String::new()),
        ("AGENTS.md", "- Keep each change small.\n".repeat(320)),
        ("src/AGENTS.md", "Use tabs.".into()),
        ("src/f", ".".repeat(1024)),
    ];
    let skill = |number| {
        (
            format!(".agents/skills/{number}/SKILL.md"),
            format!("---\ndescription: Skill {number}.\n---\n{}", "A step.\n".repeat(500)),
        )
    };
    for (name, text) in
        own.map(|(name, text)| (name.to_owned(), text)).into_iter().chain((0..skills).map(skill))
    {
        let path = folder.path().join(name);
        path.parent().map(std::fs::create_dir_all).transpose()?;
        std::fs::write(path, text)?;
    }
    Ok(folder)
}

/// One turn, in which each step reads a file or, one time in ten, writes the to-do list.
async fn steps(name: &str, preset: Preset) -> Result<()> {
    let (folder, times) = (project(20)?, Arc::new(Mutex::new(Vec::new())));
    let (own, count) = (times.clone(), AtomicUsize::new(0));
    let model = ScriptedModel::from_fn(move |_| {
        own.lock().map(|mut it| it.push(Instant::now())).ok();
        match count.fetch_add(1, Relaxed) + 1 {
            STEPS => say("Done."),
            step if step % 10 == 0 => call(
                "todo_write",
                json!({ "todos": [{ "content": step.to_string(), "status": "pending" }] }),
            ),
            _ => call("read", json!({ "file_path": "src/f" })),
        }
    });
    let harness = Harness::builder()
        .plugin(model)
        .plugin(local_world(folder.path()))
        .plugin(preset.model("scripted/model"))
        .start()
        .await?;
    assert!(harness.preset("standard").create().await?.run("Go.").await?.is_completed());
    let times = times.lock().map_err(|_| "a panic")?.clone();
    let spans =
        Vec::from_iter(times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1e6));
    report(&format!("{name}: steps 1 to 200"), median(spans[..200].into()));
    report(&format!("{name}: steps 1,800 to 2,000"), median(spans[1799..].into()));
    Ok(())
}

async fn time(what: &str, work: impl AsyncFn() -> Result<()>) -> Result<()> {
    let mut spans = Vec::new();
    for _ in 0..51 {
        let start = Instant::now();
        work().await?;
        spans.push(start.elapsed().as_secs_f64() * 1e6);
    }
    report(what, median(spans));
    Ok(())
}

async fn turns(skills: usize) -> Result<()> {
    let folder = project(skills)?;
    let model = ScriptedModel::from_fn(|request| match request.history().last() {
        Some(last) if last.text() == "Delegate." => call("subagent", json!({ "prompt": "Hi" })),
        _ => say("Done."),
    });
    let preset = dsh_tools::standard().model("scripted/model");
    let harness = Harness::builder()
        .plugin(model)
        .plugin(local_world(folder.path()))
        .plugin(preset)
        .start()
        .await?;
    let agent = harness.preset("standard").create().await?;
    time(&format!("a turn of one step, {skills} skills"), async || {
        Ok(agent.run("Hi").await.map(drop)?)
    })
    .await?;
    time(&format!("a turn with a subagent, {skills} skills"), async || {
        Ok(agent.run("Delegate.").await.map(drop)?)
    })
    .await
}

async fn recall(sessions: usize) -> Result<()> {
    let (folder, model) = (tempfile::tempdir()?, ScriptedModel::from_fn(|_| say("Done.")));
    let harness = Harness::builder()
        .plugin(model)
        .plugin(sqlite_recall(folder.path().join("db")))
        .start()
        .await?;
    let words = |seed: usize| {
        String::from_iter((0..100).map(|at| format!("w{} ", (seed * 7919 + at * at * 31) % 20_000)))
    };
    for number in 0..sessions {
        let agent =
            harness.agent("scripted/model").owner((number % 2).to_string()).create().await?;
        for turn in 0..10 {
            agent.run(words(number * 10 + turn)).await?;
        }
    }
    let agent =
        harness.agent("scripted/model").owner("0").create().await?.local().ok_or("it is local")?;
    let retriever = harness.context().get::<dyn Retriever>().ok_or("it is mounted")?;
    let query = Query::new(&agent, "w0 w31 w124 w279 w496", 10);
    time(&format!("a search of {sessions} sessions"), async || {
        retriever.retrieve(&query).await.map(|it| assert!(!it.is_empty()))
    })
    .await?;
    time(&format!("a turn that is indexed, {sessions} sessions"), async || {
        Ok(agent.run(words(1)).await.map(drop)?)
    })
    .await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    steps("standard", dsh_tools::standard()).await?;
    steps(
        "only the tools",
        Preset::new("standard").plugin(dsh_tools::coding_tools).plugin(dsh_tools::todo_tool),
    )
    .await?;
    for size in [20, 1000] {
        turns(size).await?;
    }
    for size in [100, 5000] {
        recall(size).await?;
    }
    Ok(())
}
