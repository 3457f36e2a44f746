//! What scripts cost. It prints one JSON line for each figure, and needs Node 24 or later to compare with.

use std::time::Instant;

use dsh_core::config::Source;
use dsh_core::prelude::*;
use dsh_core::testing::{ScriptedModel, call, say};
use dsh_core::tool::InnerCalls;
use dsh_script::{CodeMode, ScriptPlugin};

const CALLS: u64 = 10_000;
const PLUGIN: &str = "export default (ctx) => ctx.tool({ name: 'scripted', description: '', parameters: { type: 'object' }, readOnly: true }, ({ n }) => n + 1)";

/// The next number.
#[tool(read_only)]
async fn next(n: u64) -> u64 {
    n + 1
}

/// The same, as a tool that could change something.
#[tool]
async fn bump(n: u64) -> u64 {
    n + 1
}

/// Makes the calls that the programs make.
#[tool(resumable)]
async fn from_rust(name: String, count: u64, at_once: bool, call: Call) -> Result<u64> {
    let (mut calls, mut sum) = (InnerCalls::new(&call, [&name])?, 0);
    for n in 0..count {
        calls.start(&name, json!({ "n": n }))?;
        while (!at_once || n + 1 == count)
            && let Some(returned) = calls.next().await?
        {
            sum += returned.output.to_json().parse::<u64>()?;
        }
    }
    Ok(sum)
}

/// Each prompt is a tool and its arguments, and the answer is the result.
fn model() -> ScriptedModel {
    ScriptedModel::from_fn(|request| match request.history().last() {
        Some(last) if let Some(result) = last.tool_result() => say(result.text()),
        last => last
            .and_then(|it| it.text().split_once(' ').map(|(tool, it)| call(tool, it)))
            .unwrap_or_default(),
    })
}

/// The median microseconds of a whole turn, each in a new session.
async fn turn(harness: &Harness, runs: usize, prompt: String, expected: u64) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..runs {
        let (agent, start) = (harness.agent("scripted/model").create().await?, Instant::now());
        let answer = agent.run(&prompt).await?.text();
        times.push(start.elapsed().as_secs_f64() * 1e6);
        assert_eq!(answer, expected.to_string());
        agent.dispose().await?;
        harness.delete_session(agent.id()).await?;
    }
    times.sort_by(f64::total_cmp);
    Ok(times[runs / 2].round())
}

fn program(code: &str) -> String {
    format!("run_code {}", json!({ "code": code }))
}

async fn starts(harness: &Harness) -> Result<()> {
    let node = std::process::Command::new("node")
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/worker.mts"))
        .output()?;
    let node: f64 = String::from_utf8(node.stdout)?
        .trim()
        .parse()
        .map_err(|_| "this needs Node 24 or later")?;
    let own = turn(harness, 501, program("const sum: number = 1 + 1; return sum;"), 2).await?;
    println!(
        "{}",
        json!({ "what": "a turn with a trivial program", "us": own, "node_worker_us": node.round(), "times_faster": node / own })
    );
    let long = String::from_iter(
        (0..2000).map(|n| format!("function f{n}(a: number): number {{ return a + {n}; }}\n")),
    );
    println!(
        "{}",
        json!({ "what": "a turn with a program of 2,000 lines", "us": turn(harness, 11, program(&(long + "return f1(1)")), 2).await? })
    );
    Ok(())
}

async fn calls(harness: &Harness, what: &str, name: &str, count: u64, at_once: bool) -> Result<()> {
    let code = match at_once {
        true => format!(
            "return (await Promise.all(Array.from({{ length: {count} }}, (_, n) => tools.{name}({{ n }})))).reduce((a, b) => a + b)"
        ),
        false => format!(
            "let sum = 0; for (let n = 0; n < {count}; n++) sum += await tools.{name}({{ n }}); return sum"
        ),
    };
    let (native, sum) = (
        format!("from_rust {}", json!({ "name": name, "count": count, "at_once": at_once })),
        count * (count + 1) / 2,
    );
    let (script, rust) =
        (turn(harness, 15, program(&code), sum).await?, turn(harness, 15, native, sum).await?);
    println!(
        "{}",
        json!({ "what": format!("{count} calls {what}"), "script_us": script, "rust_us": rust, "ratio": script / rust })
    );
    Ok(())
}

fn resident_kib() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|it| it.strip_prefix("VmRSS:")).ok_or("this needs Linux")?;
    Ok(line.trim().trim_end_matches(" kB").parse()?)
}

async fn reloads() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("plugin.ts");
    let save = |version: usize| {
        std::fs::write(&file, format!("const ballast = new Array(1e5).fill({version});\n{PLUGIN}"))
    };
    save(0)?;
    let catalogue = dsh_core::config::catalogue().and(dsh_script::catalogue(&[]));
    let harness = Harness::from_config(
        catalogue,
        Source::empty().bundle("core").create_row("plugin", None, json!({ "name": file })),
    )
    .start()
    .await?;
    let (start, mut resident) = (Instant::now(), Vec::new());
    for version in 1..=3000 {
        save(version)?;
        harness.loader().ok_or("there is no loader")?.edit(|same| same).await?;
        if [100, 1000, 3000].contains(&version) {
            resident.push(resident_kib()?);
        }
    }
    println!(
        "{}",
        json!({ "what": "a reload", "us": start.elapsed().as_micros() / 3000, "resident_kib_after_100_1000_3000": resident })
    );
    Ok(())
}

async fn programs() -> Result<()> {
    let builder = || {
        Harness::builder()
            .plugin(model())
            .tool(next)
            .tool(bump)
            .tool(from_rust)
            .plugin(CodeMode::new().both())
    };
    let harness = builder().plugin(ScriptPlugin::new("plugin", PLUGIN)).start().await?;
    starts(&harness).await?;
    calls(&harness, "one by one", "next", CALLS, false).await?;
    calls(&harness, "at once", "next", CALLS, true).await?;
    calls(&harness, "at once", "next", 9 * CALLS, true).await?;
    calls(&harness, "of a script plugin's tool", "scripted", CALLS, false).await?;
    let folder = tempfile::tempdir()?;
    let stored = builder().store(jsonl_store(folder.path())).start().await?;
    calls(&stored, "one by one, stored", "next", CALLS, false).await?;
    calls(&stored, "that are each synced to disk", "bump", CALLS / 10, false).await
}

fn main() -> Result<()> {
    let one = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    one.block_on(reloads())?;
    for (threads, executor) in
        [("one", one), ("one for each core", tokio::runtime::Runtime::new()?)]
    {
        println!("{}", json!({ "executor_threads": threads }));
        executor.block_on(programs())?;
    }
    Ok(())
}
