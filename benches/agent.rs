//! What the harness costs with a model that is in the same process. It prints one JSON line for each
//! figure.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dsh_core::model::{Chunk, ChunkStream, ModelAdapter, Models};
use dsh_core::prelude::*;
use dsh_core::session::Request;
use dsh_core::session::event::Finish;
use dsh_core::tool::Finished;
use futures_util::StreamExt;

const STEPS: usize = 5_100;
const AGENTS: usize = 10_000;

/// Streams 20 deltas and, if it is offered, calls `echo` for `STEPS` steps.
struct Model;

impl ModelAdapter for Model {
    fn stream(&self, request: Request) -> ChunkStream {
        let steps = if request.header().tools.is_empty() { 0 } else { STEPS };
        let (name, arguments) = ("echo".into(), r#"{"text":"hi"}"#.into());
        let call = Chunk::ToolCall { index: 0, id: String::new(), name, arguments };
        let call = (request.history().len() < 2 * steps).then_some(call);
        let chunks = (0..20).map(|_| Chunk::Text("word ".into())).chain(call);
        Box::pin(futures_util::stream::iter(chunks.chain([Chunk::Finish(Finish::Stop)]).map(Ok)))
    }
}

/// The same, with a pause before each chunk.
struct Paced;

impl ModelAdapter for Paced {
    fn stream(&self, request: Request) -> ChunkStream {
        Box::pin(Model.stream(request).then(|chunk| async {
            tokio::time::sleep(Duration::from_millis(50)).await;
            chunk
        }))
    }
}

async fn model(ctx: Context, models: Inject<Models>) -> Result<()> {
    models.register(&ctx, "bench", Model)?;
    models.register(&ctx, "paced", Paced)?;
    Ok(())
}

/// Pads the text.
#[tool]
async fn echo(text: String) -> String {
    format!("{text:.<1024}")
}

fn print(workload: &str, unit: &str, figure: f64) {
    println!(r#"{{"workload":"{workload}","{unit}":{figure:.1}}}"#);
}

fn resident_bytes() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).ok_or("no VmRSS")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0)
}

/// Each agent has had one turn.
async fn idle_agents() -> Result<()> {
    let harness = Harness::builder().plugin(model).start().await?;
    let (before, started, mut agents) = (resident_bytes()?, Instant::now(), Vec::new());
    for _ in 0..AGENTS {
        let agent = harness.agent("bench/model").create().await?;
        agent.run("Hello").await?;
        agents.push(agent);
    }
    print("create_and_prompt", "us", started.elapsed().as_secs_f64() * 1e6 / AGENTS as f64);
    print("idle_agent", "bytes", (resident_bytes()? - before) / AGENTS as f64);
    Ok(harness.shutdown().await?)
}

/// The bytes of text in the rest of a run.
async fn read_text(run: Run) -> usize {
    run.fold(
        0,
        async |sum, event| if let RunEvent::Text { text } = event { sum + text.len() } else { sum },
    )
    .await
}

/// All stream at once, for about a second each.
async fn streaming_agents() -> Result<()> {
    let harness = Harness::builder().plugin(model).start().await?;
    let (started, mut readers) = (Instant::now(), Vec::new());
    for _ in 0..AGENTS {
        readers.push(tokio::spawn(read_text(
            harness.agent("paced/model").create().await?.run("Hello"),
        )));
    }
    for reader in readers {
        assert_eq!(reader.await?, 100);
    }
    print("streaming_agents_10000", "ms", started.elapsed().as_secs_f64() * 1e3);
    Ok(harness.shutdown().await?)
}

/// A long turn whose run is read only after its end, and the same turn with no run.
async fn stalled_reader() -> Result<()> {
    let (harness, mut kept) = (Harness::builder().plugin(model).start().await?, Vec::new());
    for (workload, stalls) in [("turn_with_no_reader", false), ("turn_with_stalled_reader", true)] {
        let agent =
            harness.agent("bench/model").tool(echo).limits(|limits| limits.steps = u32::MAX);
        let (agent, before, started) = (agent.create().await?, resident_bytes()?, Instant::now());
        let mut run = agent.run("Go");
        run.next().await;
        let run = stalls.then_some(run);
        agent.idle().await?;
        print(workload, "ms", started.elapsed().as_secs_f64() * 1e3);
        print(workload, "mb", (resident_bytes()? - before) / 1e6);
        if let Some(run) = run {
            assert_eq!(read_text(run).await, (STEPS + 1) * 100);
        }
        kept.push(agent);
    }
    Ok(())
}

/// One long turn, on an agent whose session is `long`. Returns when each of its calls finished.
async fn long_turn(harness: &Harness) -> Result<Vec<Instant>> {
    let times = Arc::new(Mutex::new(Vec::with_capacity(STEPS)));
    let noted = times.clone();
    harness.context().on(move |_: &Finished| {
        noted.lock().map(|mut all| all.push(Instant::now())).or(Err("poisoned"))
    });
    let agent = harness.agent("bench/model").tool(echo).limits(|limits| limits.steps = u32::MAX);
    let agent = agent.open("long").await?;
    agent.run("Go").await?;
    agent.dispose().await?;
    Ok(times.lock().or(Err("poisoned"))?.clone())
}

async fn steps() -> Result<()> {
    let times = long_turn(&Harness::builder().plugin(model).start().await?).await?;
    for around in [50, 5_000] {
        let mut steps: Vec<_> =
            times[around - 40..around + 40].windows(2).map(|at| at[1] - at[0]).collect();
        steps.sort();
        print(&format!("step_{around}"), "us", steps[steps.len() / 2].as_secs_f64() * 1e6);
    }
    Ok(())
}

async fn reopen() -> Result<()> {
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("agent-bench");
    std::fs::remove_dir_all(&folder).ok();
    let harness = Harness::builder().plugin(model).store(jsonl_store(&folder)).start().await?;
    long_turn(&harness).await?;
    let started = Instant::now();
    harness.agent("bench/model").open("long").await?;
    print("reopen_5100_steps", "ms", started.elapsed().as_secs_f64() * 1e3);
    print(
        "file_5100_steps",
        "mb",
        std::fs::metadata(folder.join("long.jsonl"))?.len() as f64 / 1e6,
    );
    Ok(())
}

/// Each part has a process to itself, since freed memory would hide the next one's growth.
#[tokio::main]
async fn main() -> Result<()> {
    let Ok(part) = std::env::var("PART") else {
        for part in ["idle", "streaming", "stalled", "steps", "reopen"] {
            assert!(
                std::process::Command::new(std::env::current_exe()?)
                    .env("PART", part)
                    .status()?
                    .success()
            );
        }
        return Ok(());
    };
    let measure = async move {
        match part.as_str() {
            "idle" => idle_agents().await,
            "streaming" => streaming_agents().await,
            "stalled" => stalled_reader().await,
            "steps" => steps().await,
            _ => reopen().await,
        }
    };
    tokio::spawn(measure).await?
}
