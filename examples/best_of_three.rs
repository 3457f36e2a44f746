//! A loop that drafts each reply three times at once, and has a judge pick one. Only that one enters the
//! history, and only its calls run.

use dsh_core::HarnessBuilder;
use dsh_core::agent::AgentBuilder;
use dsh_core::prelude::*;
use dsh_core::testing::{ScriptedModel, call, say};
use futures_util::future::try_join_all;

const JUDGE: &str = "Which draft answers the conversation best? Say only its number.";

async fn best_of_three(turn: &mut Turn) -> Result<()> {
    while let Some(mut step) = turn.step().await? {
        let draft = |heat| step.side("draft").temperature(heat).into_future();
        let mut drafts = try_join_all([0.2, 0.6, 1.0].map(draft)).await?;

        let shown = drafts.iter().enumerate();
        let shown: Vec<_> =
            shown.map(|(n, it)| format!("{n}: {}", json!(it.message.content))).collect();
        let judge = step.side("judge").model("judge/model").header(|header| header.tools.clear());
        let verdict = judge.system(JUDGE).message(shown.join("\n")).await?.text();
        let best = verdict.trim().parse().ok().filter(|number| *number < drafts.len());

        let reply = step.commit(drafts.swap_remove(best.unwrap_or(0)))?;
        step.call_tools(&reply).await?;
    }
    Ok(())
}

/// Puts a slogan on the shop's sign.
#[tool]
async fn publish(slogan: String) -> String {
    format!("The sign says: {slogan}")
}

/// The agent, on a scripted model. A test gives this to `check_crashes`.
pub async fn agent(harness: HarnessBuilder) -> Result<AgentBuilder> {
    let writer = ScriptedModel::from_fn(|request| {
        let heat = request.header().settings.temperature.unwrap_or(0.0);
        let slogan = ["We sell tea.", "Time for tea.", "Leaf it to us."][(heat * 2.0) as usize];
        match request.history().last().and_then(|last| last.tool_result()) {
            Some(result) => say(result.text()),
            None => call("publish", json!({ "slogan": slogan })),
        }
    });
    let judge = ScriptedModel::from_fn(|_| say("2")).provider("judge");
    let harness = harness.plugin(writer).plugin(judge).start().await?;
    Ok(harness.agent("scripted/model").tool(publish).run_loop(best_of_three))
}

#[tokio::main]
async fn main() -> Result<()> {
    let agent = agent(Harness::builder()).await?.create().await?;
    println!("{}", agent.run("Publish a slogan for my tea shop.").await?.text());
    Ok(())
}
