//! A whole agent, with a tool, a timeout and a stored session, on the `smol` family's executor.
//!
//! `cargo run --example no_tokio --no-default-features --features smol` builds it with no Tokio.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use async_executor::Executor;
use dsh_core::cordis::{BoxFuture, Runtime};
use dsh_core::prelude::*;
use dsh_core::testing::{ScriptedModel, call, say};

/// All that dsh needs from an executor.
struct Smol {
    executor: Arc<Executor<'static>>,
    started: Instant,
}

impl Runtime for Smol {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.executor.spawn(task).detach();
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        blocking::unblock(work).detach();
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        let timer = async_io::Timer::after(duration);
        Box::pin(async move {
            timer.await;
        })
    }

    fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    fn now(&self) -> SystemTime {
        SystemTime::now()
    }

    fn random(&self) -> u64 {
        RandomState::new().hash_one(())
    }
}

/// Boils an egg.
#[tool(timeout = Duration::from_secs(5))]
async fn boil(milliseconds: u64) -> String {
    async_io::Timer::after(Duration::from_millis(milliseconds)).await;
    format!("The egg boiled for {milliseconds} ms.")
}

async fn run(runtime: Smol) -> Result<()> {
    let model = ScriptedModel::from_fn(|request| {
        match request.history().last().and_then(|message| message.tool_result()) {
            Some(result) => say(result.text()),
            None => call("boil", json!({ "milliseconds": 30 })),
        }
    });
    let store = jsonl_store(".sessions");
    let harness = Harness::builder().runtime(runtime).store(store).plugin(model).start().await?;
    let agent = harness.agent("scripted/model").tool(boil).create().await?;
    println!("{}", agent.run("A very soft egg, please.").await?.text());
    Ok(harness.shutdown().await?)
}

fn main() -> Result<()> {
    let executor = Arc::new(Executor::new());
    let runtime = Smol { executor: executor.clone(), started: Instant::now() };
    async_io::block_on(executor.run(run(runtime)))
}
