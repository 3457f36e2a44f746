//! A program goes on from its log.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use dsh_core::HarnessBuilder;
use dsh_core::testing::{Replay, Scenario, ScriptedModel};
use dsh_core::tool::InnerCalls;

use crate::support::*;

/// Its calls depend on the order of results, on the clock and on chance. A replay that differs in any of them fails.
const FICKLE: &str = "const order = [];
const nap = new Promise((it) => setTimeout(it, 20)).then(() => order.push('nap'));
await Promise.all([nap, ...[40, 1].map((ms) => tools.look({ note: 'l' + ms, ms }).then((it) => order.push(it.note)))]);
const note = [order.join('<'), Date.now(), Math.random()].join(' ');
await tools.pay({ note });
await Promise.all(['one', 'two'].map((it) => tools.launch({ note: it + ' ' + note })));
return note;";

pub async fn survives(
    prompts: &[String],
    setup: impl Fn(HarnessBuilder) -> HarnessBuilder,
) -> Result<u64> {
    let start = async |builder: HarnessBuilder| {
        Ok(setup(Ran::default().on(builder.plugin(ScriptedModel::from_fn(parrot))))
            .start()
            .await?
            .agent(MODEL))
    };
    Scenario::new(prompts).answer(|_| Answer::approve("ada")).check(start).await
}

#[tokio::test(start_paused = true)]
async fn approvals_in_other_processes_replay_the_order_the_clock_and_chance() -> Result<()> {
    let (folder, ran) = (tempfile::tempdir()?, Ran::default());
    let start = async || {
        let harness = ran
            .on(harness())
            .store(jsonl_store(folder.path()))
            .plugin(CodeMode::new())
            .start()
            .await?;
        Ok::<_, Error>((harness.agent(MODEL).open("s").await?, harness))
    };
    let (agent, mut harness) = start().await?;
    let mut outcome = agent.run(program(FICKLE)).await?;
    while let [ask] = &outcome.asks[..] {
        assert_eq!(ask.to_approve().unwrap().name, "launch");
        harness.shutdown().await?;
        std::thread::sleep(Duration::from_millis(2));
        let agent;
        (agent, harness) = start().await?;
        // Looking in on it any number of times doesn't use up its tries.
        for _ in 0..5 {
            assert_eq!(agent.proceed().await?.reason, EndReason::Waiting);
        }
        outcome = agent.answer(&ask.id, Answer::approve("ada")).await?;
    }
    let note = outcome.text();
    assert!(note.starts_with("l1<nap<l40 "), "{note}");
    assert_eq!(ran.all(), ["l40", "l1", &note, &format!("one {note}"), &format!("two {note}")]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_crash_at_any_event_runs_no_finished_call_again() -> Result<()> {
    let steady = FICKLE.replace("Date.now(), ", "");
    assert!(survives(&[program(&steady)], |it| it.plugin(CodeMode::new())).await? > 25);
    Ok(())
}

#[tokio::test]
async fn a_call_that_a_crash_cut_short_throws_and_is_not_run_again() -> Result<()> {
    let user = User::coding().await?;
    let code = "await tools.pay({ note: 'a' });\nreturn tools.pay({ note: 'b', ms: 1e9 }).catch((it) => it.code)";
    let _run = user.agent.run(program(code)).start().await?;
    user.ran.until("b").await;
    let next = User::coding().await?;
    next.harness.import_session(&user.agent.session().log(), None).await?;
    assert_eq!(
        next.harness.agent(MODEL).open(user.agent.id()).await?.proceed().await?.text(),
        "TOOL_OUTCOME_UNKNOWN"
    );
    assert!(next.ran.all().is_empty());
    Ok(())
}

#[tokio::test]
async fn a_shutdown_leaves_a_waiting_program_to_the_next_process() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let start = || User::new(|it| it.plugin(CodeMode::new()).store(jsonl_store(folder.path())));
    let user = start().await?;
    let _run = user.agent.run(program("await tools.pay({ note: 'a', ms: 200 }); await tools.pay({ note: 'b' }); return 'both'")).start().await?;
    user.ran.until("a").await;
    user.harness.shutdown().await?;
    let next = start().await?;
    assert_eq!(
        next.harness.agent(MODEL).open(user.agent.id()).await?.proceed().await?.text(),
        "both"
    );
    assert_eq!([user.ran.all(), next.ran.all()], [["a"], ["b"]]);
    Ok(())
}

#[tokio::test]
async fn a_tool_that_takes_another_path_or_calls_itself_is_stopped() -> Result<()> {
    let entries = Arc::new(AtomicUsize::new(0));
    let relay = move |_: NoArgs, call: Call| async move {
        let mut calls = InnerCalls::new(&call, ["launch", "endless"])?;
        match call.name() {
            "fickle" => calls
                .start("launch", json!({ "note": entries.fetch_add(1, SeqCst).to_string() }))?,
            _ => calls.start("endless", "{}")?,
        };
        Ok(calls.next().await?.unwrap().output)
    };
    let [fickle, endless] =
        ["fickle", "endless"].map(|name| Tool::new(name, "", relay.clone()).resumable());
    let user = User::new(|it| it.tool(fickle).tool(endless)).await?;
    assert_has(user.calls("fickle", json!({})).await, &["took another path"]);
    assert_has(user.calls("endless", json!({})).await, &["only 4 deep"]);
    assert!(user.ran.all().is_empty() && user.agent.asks().await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_recording_replays_with_real_tools_and_with_logged_ones() -> Result<()> {
    let (user, folder) = (User::coding().await?, tempfile::tempdir()?);
    user.runs("await tools.pay({ note: 'a' }); return tools.launch({ note: 'b' })").await;
    let file = folder.path().join("recording");
    user.agent.export().await?.write_jsonl(&file)?;
    for (replay, calls) in [(Replay::new(&file), 2), (Replay::new(&file).logged_tools(), 0)] {
        let fresh = User::coding().await?;
        replay.check(&fresh.agent).await?;
        assert_eq!(fresh.ran.all().len(), calls);
    }
    Ok(())
}
