//! A plugin that denies a tool call, depending on who asks. A scripted model makes the calls.

use dsh_core::prelude::*;
use dsh_core::testing::{ScriptedModel, call, say};

/// Who is asking. It is logged with the prompt, and hidden from the model.
#[derive(serde::Serialize, serde::Deserialize)]
struct Clerk {
    refund_limit: u64,
}

impl PromptValue for Clerk {
    const NAME: &'static str = "clerk";
}

/// Refunds an order.
#[tool]
async fn refund(order: String, euros: u64) -> String {
    format!("Refunded {euros} euros for order {order}.")
}

/// Denies a refund above the clerk's limit. With no clerk it fails, which also denies.
async fn refund_limit(ctx: Context) -> Result<()> {
    ctx.on(|call: PreExecute| async move {
        if call.name() != "refund" {
            return Ok(Verdict::Allow);
        }
        let limit = call.value::<Clerk>()?.ok_or("no clerk is signed in")?.refund_limit;
        Ok(match call.arguments()["euros"].as_u64() {
            Some(euros) if euros <= limit => Verdict::Allow,
            _ => Verdict::deny(format!("this clerk may refund at most {limit} euros")),
        })
    });
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    // It asks for the refund, and then repeats what came of it.
    let model = ScriptedModel::from_fn(|request| {
        match request.history().last().and_then(|message| message.tool_result()) {
            Some(result) => say(result.text()),
            None => call("refund", json!({ "order": "A-17", "euros": 250 })),
        }
    });
    let harness = Harness::builder().plugin(model).start().await?;
    let agent = harness.agent("scripted/model").tool(refund).plugin(refund_limit).create().await?;

    for limit in [100, 500] {
        let outcome = agent.run("Refund order A-17.").with(Clerk { refund_limit: limit }).await?;
        println!("limit {limit}: {}", outcome.text());
    }
    Ok(())
}
