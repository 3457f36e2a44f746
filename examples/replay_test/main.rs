//! A recorded session as a test: it is both the model and the expected result.
//!
//! Run it with `--features testing`. After a change that is meant, run it once with
//! `DSH_RERECORD=expected`.

use dsh_core::agent::AgentBuilder;
use dsh_core::prelude::*;
use dsh_core::testing::{Replay, assert_replays};

const RECORDING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/replay_test/parcel.jsonl");

/// Says where an order is.
#[tool(read_only)]
async fn track(order: u32) -> String {
    format!("Order {order} is in Bergen.")
}

/// The agent under test. No provider is mounted, and none is needed.
pub fn support(harness: &Harness) -> AgentBuilder {
    harness.agent("deepseek/deepseek-flash").system("You help customers.").tool(track)
}

async fn no_tools(ctx: Context) -> Result<()> {
    ctx.on(|_: PreExecute| async { Ok(Verdict::deny("tools are off")) });
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let harness = Harness::builder().start().await?;
    assert_replays(RECORDING, &support(&harness).create().await?).await;
    println!("The agent does what was recorded.");

    let stricter = support(&harness).plugin(no_tools).create().await?;
    if let Err(difference) = Replay::new(RECORDING).check(&stricter).await {
        println!("With another policy, {difference}");
    }
    Ok(())
}
