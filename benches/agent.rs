//! What the harness costs with a model that is in the same process. It prints one JSON line for each
//! figure.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use dsh_core::model::{Chunk, ChunkStream, ModelAdapter, Models};
use dsh_core::prelude::*;
use dsh_core::session::Request;
use dsh_core::session::event::Finish;
use dsh_core::tool::Finished;

const STEPS: usize = 5_100;
const IDLE_AGENTS: usize = 10_000;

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

async fn model(ctx: Context, models: Inject<Models>) -> Result<()> {
    models.register(&ctx, "bench", Model)?;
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
    for _ in 0..IDLE_AGENTS {
        let agent = harness.agent("bench/model").create().await?;
        agent.run("Hello").await?;
        agents.push(agent);
    }
    print("create_and_prompt", "us", started.elapsed().as_secs_f64() * 1e6 / IDLE_AGENTS as f64);
    print("idle_agent", "bytes", (resident_bytes()? - before) / IDLE_AGENTS as f64);
    Ok(harness.shutdown().await?)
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

#[tokio::main]
async fn main() -> Result<()> {
    let all = async {
        idle_agents().await?;
        steps().await?;
        reopen().await
    };
    tokio::spawn(all).await?
}
