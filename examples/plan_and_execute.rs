//! A loop that plans first, and then works through the plan one task at a time. It needs no code for
//! crashes: replay gives it the same plan, and the results of the tasks that are done.

use dsh_core::HarnessBuilder;
use dsh_core::agent::AgentBuilder;
use dsh_core::prelude::*;
use dsh_core::testing::{ScriptedModel, call, say};

async fn plan_and_execute(turn: &mut Turn) -> Result<()> {
    let goal = turn.prompt().ok_or("there is no prompt")?.text();
    let planner = turn.side("plan").system("List the tasks for the last message, one a line.");
    let plan = planner.message(goal).await?.text();
    for task in plan.lines().filter(|line| !line.trim().is_empty()) {
        turn.add_input(format!("Now do only this: {task}"));
        while let Some(mut step) = turn.step().await? {
            let reply = step.request().await?;
            step.call_tools(&reply).await?;
        }
    }
    turn.add_input("Report what was done.");
    if let Some(mut step) = turn.step().await? {
        step.use_tools(&[]);
        step.request().await?;
    }
    Ok(())
}

/// Makes a booking.
#[tool]
async fn book(what: String) -> String {
    format!("The {what} is booked.")
}

/// The agent, on a scripted model. A test gives this to `check_crashes`.
pub async fn agent(harness: HarnessBuilder) -> Result<AgentBuilder> {
    let model = ScriptedModel::new([
        say("Book a train.\nBook a hotel."),
        call("book", json!({ "what": "train" })),
        say("You have a train."),
        call("book", json!({ "what": "hotel" })),
        say("You have a hotel."),
        say("The train and the hotel are booked."),
    ]);
    let harness = harness.plugin(model).start().await?;
    Ok(harness.agent("scripted/model").tool(book).run_loop(plan_and_execute))
}

#[tokio::main]
async fn main() -> Result<()> {
    let agent = agent(Harness::builder()).await?.create().await?;
    let outcome = agent.run("Arrange a weekend in Oslo.").await?;
    println!("After {} steps: {}", outcome.steps, outcome.text());
    Ok(())
}
