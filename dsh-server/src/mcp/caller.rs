//! A model and a loop that make the one call which a prompt spells out.

use dsh_core::agent::AgentBuilder;
use dsh_core::model::{Chunk, ChunkStream, ModelAdapter, ModelInfo, Models, Price};
use dsh_core::prelude::*;
use dsh_core::session::event::Finish;
use dsh_core::session::{Request, Role, Source};
use dsh_core::tool::Asking;
use dsh_core::turn::Loop;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Serialize, Deserialize)]
pub(super) struct Wanted {
    pub(super) name: String,
    pub(super) arguments: Map<String, Value>,
}

pub(super) fn equip(agent: AgentBuilder) -> AgentBuilder {
    agent.model("mcp/client").plugin(mcp_client).run_loop(Loop::new("mcp-call", one_step))
}

async fn mcp_client(ctx: Context, models: Inject<Models>) -> Result<()> {
    models.register(&ctx, "mcp", Client)?;
    let refuse =
        |_: Asking| async { Ok(Some(Answer::reject("mcp", "no one is at this server to ask"))) };
    ctx.listen().priority(i32::MIN).on(refuse);
    Ok(())
}

async fn one_step(turn: &mut Turn) -> Result<()> {
    if let Some(mut step) = turn.step().await? {
        let reply = step.request().await?;
        step.call_tools(&reply).await?;
    }
    Ok(())
}

struct Client;

impl ModelAdapter for Client {
    fn stream(&self, request: Request) -> ChunkStream {
        let mut input =
            request.history().iter().rev().take_while(|message| message.role != Role::Assistant);
        let prompt = input.find(|message| message.source == Source::User);
        let chunks = match prompt.and_then(|prompt| serde_json::from_str(&prompt.text()).ok()) {
            Some(Wanted { name, arguments }) => {
                let arguments = Value::Object(arguments).to_string();
                [
                    Chunk::ToolCall { index: 0, id: String::new(), name, arguments },
                    Chunk::Finish(Finish::ToolCalls),
                ]
            }
            // A plugin has woken the agent, as the end of a job does.
            None => [Chunk::Text("(no call)".into()), Chunk::Finish(Finish::Stop)],
        };
        Box::pin(futures_util::stream::iter(chunks.map(Ok)))
    }

    fn describe(&self, _: &str) -> ModelInfo {
        ModelInfo::new().price(Price::new(0.0, 0.0))
    }
}
