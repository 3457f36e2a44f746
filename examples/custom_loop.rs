//! A loop of one's own: a writer drafts, and another model reviews the draft on the side until it
//! passes. Scripted models play both parts.

use dsh_core::prelude::*;
use dsh_core::testing::{ScriptedModel, say};

const REVIEWER: &str = "You review slogans. Answer PASS, or say what to change.";

async fn write_and_review(turn: &mut Turn) -> Result<()> {
    for _draft in 0..3 {
        while let Some(mut step) = turn.step().await? {
            let reply = step.request().await?;
            step.call_tools(&reply).await?;
        }
        let review = turn.side("review").model("critic/strict").system(REVIEWER);
        let verdict = review.message("Review the last slogan.").await?.text();
        if verdict.trim() == "PASS" {
            break;
        }
        turn.add_input(format!("A reviewer says: {verdict}"));
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let writer = ScriptedModel::new([say("Our tea is a rather pleasant drink."), say("Tea. Now.")]);
    let critic = ScriptedModel::new([say("Make it shorter."), say("PASS")]).provider("critic");
    let harness = Harness::builder().plugin(writer).plugin(critic).start().await?;
    let agent = harness.agent("scripted/writer").run_loop(write_and_review).create().await?;

    let outcome = agent.run("Write a slogan for a tea shop.").await?;
    for message in agent.history().await?.iter() {
        println!("{:?}: {}", message.role, message.text());
    }
    println!("Accepted after {} steps: {}", outcome.steps, outcome.text());
    Ok(())
}
