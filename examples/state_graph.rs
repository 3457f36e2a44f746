//! A state graph as a loop: the nodes are an enum, and the edges a `match`. The state needs no
//! checkpoints, since replay walks the same edges. What comes from outside is in a memo.

use dsh_core::HarnessBuilder;
use dsh_core::agent::AgentBuilder;
use dsh_core::prelude::*;
use dsh_core::testing::{ScriptedModel, call, say};

enum Node {
    Triage,
    Fix { attempt: u32 },
    Verify { attempt: u32 },
    Reply(&'static str),
}

async fn support_graph(turn: &mut Turn) -> Result<()> {
    let mut node = Node::Triage;
    loop {
        node = match node {
            Node::Triage => {
                let ticket = turn.prompt().ok_or("there is no prompt")?.text();
                let kind =
                    turn.side("triage").system("Say `outage` or `question`.").message(ticket);
                match kind.await?.text().trim() {
                    "outage" => Node::Fix { attempt: 1 },
                    _ => Node::Reply("Answer the question."),
                }
            }
            Node::Fix { attempt } => {
                work(turn, "The service is down. Try a fix.").await?;
                Node::Verify { attempt }
            }
            Node::Verify { attempt } => match turn.memo("health", is_healthy(attempt)).await? {
                true => Node::Reply("It is up. Tell the customer."),
                false if attempt < 3 => Node::Fix { attempt: attempt + 1 },
                false => Node::Reply("It is still down. Say that an engineer will take over."),
            },
            Node::Reply(instruction) => return work(turn, instruction).await,
        };
    }
}

async fn work(turn: &mut Turn, instruction: &str) -> Result<()> {
    turn.add_input(instruction);
    while let Some(mut step) = turn.step().await? {
        let reply = step.request().await?;
        step.call_tools(&reply).await?;
    }
    Ok(())
}

/// Stands in for a request to a monitoring system.
async fn is_healthy(attempt: u32) -> Result<bool> {
    Ok(attempt > 1)
}

/// Restarts a part of the service.
#[tool(idempotent)]
async fn restart(part: String) -> String {
    format!("The {part} has restarted.")
}

/// The agent, on a scripted model. A test gives this to `check_crashes`.
pub async fn agent(harness: HarnessBuilder) -> Result<AgentBuilder> {
    let fix = |part| [call("restart", json!({ "part": part })), say("Restarted.")];
    let script = [say("outage")].into_iter().chain(fix("cache")).chain(fix("database"));
    let model = ScriptedModel::new(script.chain([say("The shop is back up.")]));
    let harness = harness.plugin(model).start().await?;
    Ok(harness.agent("scripted/model").tool(restart).run_loop(support_graph))
}

#[tokio::main]
async fn main() -> Result<()> {
    let agent = agent(Harness::builder()).await?.create().await?;
    println!("{}", agent.run("The shop doesn't load.").await?.text());
    Ok(())
}
