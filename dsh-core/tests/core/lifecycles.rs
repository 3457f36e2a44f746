//! Every plugin that this crate and the session crate ship passes `check_plugin`, while agents work.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use dsh_core::agent::Agents;
use dsh_core::budget::Budget;
use dsh_core::cordis::testing::{Check, check_plugin, check_plugins};
use dsh_core::model::{ConcurrencyLimit, Fallback};
use dsh_core::prelude::*;
use dsh_core::testing::{ScriptedModel, call, say};
use dsh_core::{HarnessBuilder, plugins};

use crate::support::*;

/// Takes a while.
#[tool]
async fn slow(agent: LocalAgent) {
    agent.context().runtime().sleep(Duration::from_millis(2)).await;
}

fn model() -> ScriptedModel {
    ScriptedModel::from_fn(|request| {
        match request.history().last().and_then(|last| last.tool_result()) {
            Some(_) => say("Done."),
            None => call("slow", "{}"),
        }
    })
}

fn harness() -> HarnessBuilder {
    let preset = Preset::new("worker").model(MODEL).plugin(|ctx: Context| async move {
        ctx.on(|_: PreExecute| async { Ok(Verdict::Allow) });
        Ok(())
    });
    let budget = Budget::per_owner().steps(1_000_000).time(Duration::MAX);
    (Harness::builder().state(7u8).plugin(model().named("model")).plugin(preset).tool(slow))
        .plugin(budget)
        .plugin(ConcurrencyLimit::new("scripted", 2))
        .plugin(Fallback::to(["scripted/other"]))
        .plugin(plugins::trace_content)
}

/// A prompt may fail while plugins come and go, but it must end.
fn run_with_prompts(check: Check) {
    let completed = Arc::<AtomicUsize>::default();
    let prompt = |preset: bool| {
        let completed = completed.clone();
        move |ctx: Context| async move {
            let Some(agents) = ctx.get::<Agents>() else { return Ok(()) };
            let opened = if preset {
                agents.preset("worker").open("kept").await
            } else {
                agents.agent(MODEL).create().await
            };
            let Ok(agent) = opened else { return Ok(()) };
            if agent.run("Go.").await.is_ok_and(|outcome| outcome.is_completed()) {
                completed.fetch_add(1, SeqCst);
            }
            agent.idle().await?;
            Ok(())
        }
    };
    check
        .action("prompt a preset's agent", prompt(true))
        .action("prompt a new agent", prompt(false))
        .run();
    assert!(completed.load(SeqCst) > 0, "no turn ever ran to its end");
}

#[test]
fn a_whole_harness_leaves_nothing_behind() {
    run_with_prompts(check_plugins(harness()).ops(40));
}

#[test]
fn each_plugin_alone_leaves_nothing_behind() {
    let names: Vec<_> = harness().into_iter().map(|plugin| plugin.name().to_owned()).collect();
    assert_eq!(names.len(), 24);
    for name in names {
        let (own, others): (Vec<_>, Vec<_>) =
            harness().into_iter().partition(|plugin| plugin.name() == name);
        run_with_prompts(check_plugins(own).dependencies(others).cases(64));
    }
}

#[test]
fn the_jsonl_store_leaves_nothing_behind_on_either_executor() {
    let folder = tempfile::tempdir().unwrap();
    let check = || {
        check_plugin(plugins::jsonl_store(folder.path())).dependencies(harness().without("store"))
    };
    run_with_prompts(check().cases(48));
    run_with_prompts(check().on_tokio().patience(Duration::from_secs(20)).cases(24));
}

#[test]
fn the_system_prompt_takes_any_tool_order() {
    use dsh_core::cordis::testing::proptest::prelude::*;
    let orders = prop::collection::vec("slow|\\*|other", 0..3)
        .prop_map(|order| json!({ "tool_order": order }));
    let check = check_plugin(plugins::system_prompt).config(orders);
    run_with_prompts(check.dependencies(harness().without("system_prompt")).cases(48));
}
