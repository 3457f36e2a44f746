//! A refund waits for approval. One process asks and exits, and another answers.
//!
//! ```sh
//! cargo run --example approval              # asks, and exits with code 3
//! cargo run --example approval -- approve   # or `reject`
//! ```

use std::process::ExitCode;

use dsh_core::HarnessBuilder;
use dsh_core::prelude::*;
use dsh_core::session::SessionState;
use dsh_core::session::store::Filter;
use dsh_core::testing::{ScriptedModel, call, say};

/// Pays an order back.
#[tool]
async fn refund(order: u32) -> String {
    format!("Order {order} is refunded.")
}

async fn ask_before_changes(ctx: Context) -> Result<()> {
    ctx.on(|call: PreExecute| async move {
        Ok(if call.is_read_only() { Verdict::Allow } else { Verdict::ask("it moves money") })
    });
    Ok(())
}

/// Adds a scripted model, and starts.
pub async fn start(harness: HarnessBuilder) -> Result<Harness> {
    let model = ScriptedModel::from_fn(|request| {
        let result = request.history().last().and_then(|last| last.tool_result());
        result.map_or(call("refund", json!({ "order": 7 })), |result| say(result.text()))
    });
    // With a preset, any process can make the agent again from its session alone.
    let support = Preset::new("support").model("scripted/model").tool(refund);
    Ok(harness.plugin(model).plugin(support.plugin(ask_before_changes)).start().await?)
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let harness = start(Harness::builder().store(jsonl_store(".sessions"))).await?;
    let answer = match std::env::args().nth(1).as_deref() {
        None => {
            let agent = harness.preset("support").create().await?;
            for ask in agent.run("Refund order 7.").await?.asks {
                println!("{}{} needs approval: {}", ask.call.name, ask.call.arguments, ask.text);
            }
            println!("Run this again with `approve` or `reject`.");
            return Ok(ExitCode::from(3));
        }
        Some("approve") => Answer::approve("the operator"),
        Some("reject") => Answer::reject("the operator", "the order is too old"),
        Some(_) => return Err("pass `approve`, `reject` or nothing".into()),
    };
    let waiting = harness.list_sessions(Filter::all().state(SessionState::Waiting)).await?;
    let newest =
        waiting.sessions.first().ok_or("nothing waits; run this with no argument first")?;
    let agent = harness.resume(&newest.header.id).await?;
    for ask in agent.asks().await? {
        println!("{}", agent.answer(&ask.id, answer.clone()).await?.text());
    }
    harness.shutdown().await?;
    Ok(ExitCode::SUCCESS)
}
