//! A process that runs tool-using turns is killed at random moments, again and again.
//!
//! `DSH_TEST_KILLS` sets how often, for each store.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use dsh_core::SetupError;
use dsh_core::prelude::*;
use dsh_core::session::import::Chat;
use dsh_core::session::store::StoreError;
use dsh_core::session::{ErrorCode, Log, LogEvent, SessionState};
use dsh_core::testing::{ScriptedModel, say};
use dsh_core::tool::Asking;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::time::sleep;

use super::cluster::Cluster;
use super::{CHILD_STORE, MODEL, child, store_at};

const KILLS_PER_SESSION: u64 = 20;

/// Its tools write their names and keys in `ledger`.
async fn open(place: &str, id: &str, ledger: &Path) -> Result<(Harness, Agent)> {
    let model = ScriptedModel::from_fn(|request| {
        let last = request.history().iter().rev().find(|message| message.tool_result().is_none());
        match last.unwrap().text().as_str() {
            "First." => {
                say("Then.").call("read", "").call("send", "").call("send", "").call("put", "")
            }
            "Then." => say("All is done."),
            _ => say("First.").call("send", "").call("pay", "").call("put", ""),
        }
    });
    let ledger = ledger.to_owned();
    let body = move |_: NoArgs, call: Call| async move {
        let line = format!("{} {}\n", call.name(), call.idempotency_key());
        File::options().append(true).create(true).open(ledger)?.write_all(line.as_bytes())?;
        println!("synced {}", call.agent().session().synced());
        sleep(Duration::from_millis(1)).await;
        Ok("done")
    };
    let tool = |name| Tool::new(name, "", body.clone());
    let tools =
        [tool("send").parallel(), tool("pay"), tool("put").idempotent(), tool("read").read_only()];
    let harness = Harness::builder().plugin(model).store(store_at(place)).start().await?;
    harness.context().on(|call: PreExecute| async move {
        Ok(if call.name() == "pay" { Verdict::ask("it costs") } else { Verdict::Allow })
    });
    harness.context().on(|_: Asking| async { Ok(Some(Answer::approve("a test"))) });
    loop {
        match harness.agent(MODEL).tools(tools.clone()).open(id).await {
            // A server takes a moment to see that a connection has closed.
            Err(SetupError::Store(StoreError::Locked(_))) => sleep(Duration::from_millis(2)).await,
            opened => return Ok((harness, opened?)),
        }
    }
}

async fn finish(agent: &Agent) -> Result<()> {
    if agent.log().await?.state() != SessionState::Idle {
        assert_eq!(agent.proceed().await?.text(), "All is done.");
    }
    Ok(())
}

/// Prints what the store has acknowledged.
async fn work_until_killed(place: &str) -> Result<()> {
    let (id, ledger) = (std::env::var("SESSION")?, std::env::var("LEDGER")?);
    let (_harness, agent) = open(place, &id, ledger.as_ref()).await?;
    println!("open");
    finish(&agent).await?;
    loop {
        let run = agent.run("Go.").start().await?;
        println!("accepted {}", run.id());
        assert_eq!(run.await?.text(), "All is done.");
        println!("synced {}", agent.local().unwrap().session().synced());
    }
}

fn check_ledger(log: &Log, ledger: &str) {
    let mut runs = HashMap::<_, u32>::new();
    ledger.lines().for_each(|line| *runs.entry(line.to_owned()).or_default() += 1);
    let calls = log.history().iter().flat_map(|message| message.tool_calls());
    let results = log.records().filter_map(|record| match &record.event {
        LogEvent::ToolResult(result) => Some(&result.error),
        _ => None,
    });
    for (call, error) in calls.zip(results) {
        let key =
            format!("{} {}/{}/{}", call.name, log.header().id, log.header().created_at, call.id);
        let (ran, is_safe) =
            (runs.remove(&key).unwrap_or(0), ["put", "read"].contains(&&*call.name));
        match error {
            None => assert!(ran == 1 || is_safe && ran > 1, "{key} ran {ran} times"),
            Some(ErrorCode::ToolOutcomeUnknown) => {
                assert!(ran <= 1 || is_safe, "{key} ran {ran} times")
            }
            Some(other) => panic!("{key}: {other:?}"),
        }
    }
    assert!(runs.is_empty(), "these ran, and are not in the log: {runs:?}");
}

async fn kill_repeatedly(place: impl FnOnce(&Path) -> String) -> Result<()> {
    if let Ok(place) = std::env::var(CHILD_STORE) {
        return work_until_killed(&place).await;
    }
    let kills = std::env::var("DSH_TEST_KILLS").map_or(Ok(KILLS_PER_SESSION), |it| it.parse())?;
    let folder = tempfile::tempdir()?;
    let (place, mut in_turn, mut unknown) = (place(folder.path()), 0, 0);
    let reader = Harness::builder().store(store_at(&place)).start().await?;
    for session in 0..kills.div_ceil(KILLS_PER_SESSION) {
        let (id, ledger) = (format!("s{session}"), folder.path().join(format!("ledger{session}")));
        let (mut before, mut accepted) = (Vec::new(), HashSet::new());
        for kill in session * KILLS_PER_SESSION..(session + 1) * KILLS_PER_SESSION {
            let mut worker =
                child(&place, &[]).env("SESSION", &id).env("LEDGER", &ledger).spawn()?;
            let mut output = BufReader::new(worker.stdout.take().unwrap()).lines();
            while output.next_line().await?.unwrap() != "open" {}
            let second = reader.agent(MODEL).open(&id).await;
            assert!(matches!(second, Err(SetupError::Store(StoreError::Locked(_)))), "{second:?}");
            std::thread::sleep(Duration::from_micros(kill.wrapping_mul(0x9e37_79b9) % 60_000));
            assert!(worker.try_wait()?.is_none(), "it ended by itself");
            worker.kill().await?;

            let mut said = String::new();
            output.get_mut().read_to_string(&mut said).await?;
            let log = reader.read_session(&id).await?;
            for (word, value) in said.lines().filter_map(|line| line.split_once(' ')) {
                match word {
                    "synced" => assert!(log.len() >= value.parse()?, "kill {kill} lost events"),
                    _ => drop(accepted.insert(value.to_owned())),
                }
            }
            assert!(log.records().take(before.len()).eq(&before), "kill {kill} changed the past");
            before = log.records().cloned().collect();
            in_turn += u64::from(log.in_turn());
        }
        let (harness, agent) = open(&place, &id, &ledger).await?;
        finish(&agent).await?;
        harness.shutdown().await?;
        let log = reader.read_session(&id).await?;
        // A chat is checked as a provider would check it.
        Chat::new(log.history().iter().map(|message| Message::clone(message)))?;
        let prompts: Vec<_> = log.history().iter().filter(|it| it.text() == "Go.").collect();
        let ids: HashSet<_> = prompts.iter().map(|prompt| prompt.id.to_string()).collect();
        assert!(ids.is_superset(&accepted) && ids.len() == prompts.len());
        assert_eq!(
            log.history().iter().filter(|it| it.text() == "All is done.").count(),
            ids.len()
        );
        check_ledger(&log, &fs::read_to_string(&ledger)?);
        unknown += log
            .history()
            .iter()
            .filter(|it| it.tool_result().is_some_and(|it| it.is_error))
            .count();
    }
    println!("{kills} kills, {in_turn} in a turn, {unknown} calls of unknown outcome");
    assert!(in_turn > 0);
    Ok(())
}

#[tokio::test]
async fn jsonl() -> Result<()> {
    kill_repeatedly(|folder| format!("{}/sessions", folder.display())).await
}

#[tokio::test]
async fn sqlite() -> Result<()> {
    kill_repeatedly(|folder| format!("{}/sessions.db", folder.display())).await
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs in DSH_TEST_POSTGRES"]
async fn postgres() -> Result<()> {
    let mut cluster = None;
    kill_repeatedly(|_| cluster.insert(Cluster::start()).url()).await
}
