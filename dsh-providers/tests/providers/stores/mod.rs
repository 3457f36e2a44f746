//! The three durable stores, with real files, servers and processes.

mod cluster;
mod full_disk;
mod kills;
mod postgres;
mod sqlite;

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use dsh_core::cordis::{BoxPlugin, Runtime, TokioRuntime};
use dsh_core::prelude::*;
use dsh_core::testing::{ScriptedModel, call, say};
use dsh_providers::{postgres_store, sqlite_store};
use tokio::process::Command;

const MODEL: &str = "scripted/model";

/// Set in a test's second process, to the store that it is to use.
const CHILD_STORE: &str = "DSH_TEST_CHILD_STORE";

fn runtime() -> Arc<dyn Runtime> {
    Arc::new(TokioRuntime::current().unwrap())
}

/// The store at `place`: a URL, a `.db` file or a folder.
fn store_at(place: &str) -> BoxPlugin {
    match place {
        url if url.starts_with("postgres:") => {
            postgres_store(url).lease(Duration::from_secs(2)).named("store")
        }
        file if file.ends_with(".db") => sqlite_store(file),
        folder => jsonl_store(folder),
    }
}

/// Runs the calling test again in another process, where `CHILD_STORE` is `place`. `wrapper` is a
/// command that ends by running its last arguments.
fn child(place: &str, wrapper: &[&str]) -> Command {
    let (this, test) = (std::env::current_exe().unwrap(), std::thread::current());
    let mut words = wrapper.iter().copied().chain([this.to_str().unwrap(), test.name().unwrap()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(["--exact", "--include-ignored", "--nocapture", "--quiet"]);
    command.env(CHILD_STORE, place).stdout(Stdio::piped()).kill_on_drop(true);
    command
}

/// Calls `act` for a prompt, and then says so.
fn acting() -> ScriptedModel {
    ScriptedModel::from_fn(|request| match request.history().last().unwrap().tool_result() {
        Some(result) => say(result.text()),
        None => call("act", ""),
    })
}
