//! Goes back to an earlier point of a conversation and takes it another way, with another prompt.

use dsh_core::HarnessBuilder;
use dsh_core::prelude::*;
use dsh_core::session::LogEvent;
use dsh_core::testing::{ScriptedModel, say};

/// Adds a scripted model, and starts.
pub async fn start(harness: HarnessBuilder) -> Result<Harness> {
    let model = ScriptedModel::from_fn(|request| {
        let (system, seen) = (&request.header().system, request.history().len());
        say(format!("({system} I have read {seen}.)"))
    });
    Ok(harness.plugin(model).start().await?)
}

async fn print(agent: &Agent) -> Result<()> {
    let texts: Vec<_> = agent.history().await?.iter().map(|message| message.text()).collect();
    println!("{}: {}", agent.id(), texts.join(" "));
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let harness = start(Harness::builder()).await?;
    let trip = harness.agent("scripted/model").system("Be brief.").open("trip").await?;
    trip.run("Plan a trip to Oslo.").await?;
    trip.run("By train.").await?;

    // Any event will do. This is the end of the first turn.
    let log = trip.log().await?;
    let end = log.records().find(|record| matches!(record.event, LogEvent::TurnEnd(_)));
    let fork = harness.agent("scripted/model").system("Be bold.");
    let fork = fork.fork_at("trip", end.ok_or("no turn")?.seq).open("by-sea").await?;
    fork.run("By sea.").await?;
    print(&trip).await?;

    // The fork shares the first turn, and keeps it when its source goes.
    trip.dispose().await?;
    harness.delete_session("trip").await?;
    print(&fork).await
}
