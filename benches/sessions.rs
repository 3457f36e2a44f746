//! What sessions cost in each store. It prints one JSON line for each figure. PostgreSQL is measured if
//! `DATABASE_URL` names an empty database.

use std::hint::black_box;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::time::Instant;

use dsh_core::cordis::BoxPlugin;
use dsh_core::prelude::*;
use dsh_core::session::store::Filter;
use dsh_core::session::{Session, SessionHeader, SessionState, Sessions};
use dsh_core::testing::{ScriptedModel, say};
use dsh_providers::{postgres_store, sqlite_store};
use serde_json::Value;

const ROUNDS: usize = 101;
const LISTED: usize = 10_000;
const LOG_BYTES: u64 = 100_000_000;

fn print(store: &str, workload: &str, unit: &str, figure: f64) {
    println!(r#"{{"store":"{store}","workload":"{workload}","{unit}":{figure:.2}}}"#);
}

/// A counter of `/proc/self/FILE`.
fn counter(file: &str, name: &str) -> Result<f64> {
    let text = std::fs::read_to_string(format!("/proc/self/{file}"))?;
    let line = text.lines().find_map(|line| line.strip_prefix(name)).ok_or("no such counter")?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}

async fn median_ms(rounds: usize, mut work: impl AsyncFnMut(usize) -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for round in 0..rounds {
        let started = Instant::now();
        work(round).await?;
        times.push(started.elapsed());
    }
    times.sort();
    Ok(times[rounds / 2].as_secs_f64() * 1e3)
}

async fn grow(session: &Session, len: u64, text: &str) -> Result<()> {
    while session.append(Message::user(text))?.seq + 1 < len {}
    Ok(session.flush().await?)
}

async fn measure(name: &str, store: BoxPlugin) -> Result<()> {
    let harness = Harness::builder().store(store).start().await?;
    let (ctx, header) = (harness.context(), |id: String| id.parse().map(SessionHeader::new));
    let sessions = ctx.get::<Sessions>().ok_or("no sessions")?;
    for len in [1_000, 1_000_000] {
        let session = sessions.create(ctx, header(format!("of-{len}"))?).await?;
        grow(&session, len, "Some words of a user's.").await?;
        let append = median_ms(ROUNDS, async |_| grow(&session, 0, "More.").await).await?;
        print(name, &format!("append_at_{len}"), "ms", append);
        let fork = median_ms(ROUNDS, async |round| {
            Ok(session
                .fork(ctx, None, header(format!("fork-{len}-{round}"))?)
                .await?
                .close()
                .await?)
        });
        print(name, &format!("fork_at_{len}"), "ms", fork.await?);
        let cursor = median_ms(ROUNDS, async |_| {
            assert_eq!(sessions.read_from(ctx, session.id(), len / 2, 10).await?.len(), 10);
            Ok(())
        });
        print(name, &format!("read_from_cursor_at_{len}"), "ms", cursor.await?);
    }
    let text = "x".repeat(1000);
    for number in 0..LISTED {
        let mut header = header(format!("listed-{number}"))?;
        header.owner = Some(format!("owner {}", number % 10).into());
        let session = sessions.create(ctx, header).await?;
        grow(&session, 50, &text).await?;
        session.close().await?;
    }
    let filters = [
        ("list_page", Filter::all(), 100),
        ("list_page_of_owner", Filter::owned_by("owner 3"), 100),
        ("list_no_match", Filter::all().state(SessionState::Waiting), 0),
    ];
    for (workload, filter, found) in filters {
        let read = counter("io", "rchar:")?;
        let list = median_ms(11, async |_| {
            assert_eq!(harness.list_sessions(filter.clone()).await?.sessions.len(), found);
            Ok(())
        });
        print(name, workload, "ms", list.await?);
        print(name, workload, "mb_read", (counter("io", "rchar:")? - read) / 11e6);
    }
    Ok(harness.shutdown().await?)
}

/// Writes a log of turns with ten calls each, whose results have `result_bytes`.
async fn write_long_log(folder: &Path, result_bytes: usize) -> Result<()> {
    let model = ScriptedModel::from_fn(|request| {
        let reply = say("I will look at the next file, and say what I find there.");
        let more = request.history().len() % 22 < 21;
        if more { reply.call("read", json!({ "path": "src/lib.rs" })) } else { reply }
    });
    let line = "    let name = \"value\"; // A line of some source file.\n";
    let text = line.repeat(result_bytes.div_ceil(line.len()));
    let read = Tool::new("read", "Reads a file.", move |_: serde_json::Map<String, Value>| async {
        Ok(text)
    });
    let harness = Harness::builder().plugin(model).store(jsonl_store(folder)).start().await?;
    let agent = harness.agent("scripted/model").tool(read.read_only()).open("long").await?;
    while folder.join("long.jsonl").metadata()?.len() < LOG_BYTES {
        agent.run("Go on with the review.").await?;
    }
    Ok(harness.shutdown().await?)
}

/// It has a process to itself, for its peak memory.
async fn open_long_log(folder: &Path, label: &str) -> Result<()> {
    let harness = Harness::builder().store(jsonl_store(folder)).start().await?;
    let (file, before) = (folder.join("long.jsonl"), counter("status", "VmHWM:")?);
    let started = Instant::now();
    let agent = harness.agent("scripted/model").open("long").await?;
    let open = started.elapsed().as_secs_f64() * 1e3;
    let memory = (counter("status", "VmHWM:")? - before) * 1024.0;
    let parse = median_ms(3, async |_| {
        let (mut input, mut line) = (BufReader::new(std::fs::File::open(&file)?), Vec::new());
        while input.read_until(b'\n', &mut line)? > 0 {
            black_box(serde_json::from_slice::<Value>(&line)?);
            line.clear();
        }
        Ok(())
    });
    let workload = format!("open_100mb_{label}");
    print("jsonl", &workload, "events", agent.log().await?.len() as f64);
    print("jsonl", &workload, "ms", open);
    print("jsonl", &workload, "times_parsing", open / parse.await?);
    print("jsonl", &workload, "times_its_size", memory / file.metadata()?.len() as f64);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("sessions-bench");
    if let Ok(label) = std::env::var("OPEN_LOG") {
        return open_long_log(&folder.join(&label), &label).await;
    }
    std::fs::remove_dir_all(&folder).ok();
    for bytes in [50, 1_000, 20_000] {
        let label = format!("results_of_{bytes}");
        write_long_log(&folder.join(&label), bytes).await?;
        for _ in 0..3 {
            let mut opener = std::process::Command::new(std::env::current_exe()?);
            assert!(opener.env("OPEN_LOG", &label).status()?.success());
        }
    }
    measure("jsonl", jsonl_store(folder.join("jsonl"))).await?;
    measure("sqlite", sqlite_store(folder.join("sessions.db"))).await?;
    if let Ok(url) = std::env::var("DATABASE_URL") {
        measure("postgres", postgres_store(url).named("store")).await?;
    }
    Ok(std::fs::remove_dir_all(&folder)?)
}
