use std::sync::Arc;

use dsh_core::cordis::BoxFuture;
use dsh_core::prelude::*;
use dsh_core::session::Failure;
use dsh_core::subagent::{Subagent, SubagentProvider};
use dsh_core::tool::IntoToolOutput;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::foreground::{read_text, see_through};

type Reader<T> = fn(Run) -> BoxFuture<'static, Result<T, Failure>>;

/// An agent as a tool of another. Each call starts a new [subagent](dsh_core::subagent) from `provider`, which is
/// usually a [`Preset`], and returns its answer.
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_core::testing::{ScriptedModel, call, say};
/// use dsh_tools::agent_tool;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// let model = ScriptedModel::new([call("translate", json!({ "prompt": "Thank you" })), say("Takk"), say("Say takk.")]);
/// let harness = Harness::builder().plugin(model).start().await?;
///
/// let translator = Preset::new("translator").system("Translate into Norwegian.");
/// let agent = harness.agent("scripted/model").tool(agent_tool("translate", "Translates.", translator)).create().await?;
/// assert_eq!(agent.run("How do I thank her?").await?.text(), "Say takk.");
/// # Ok(()) }
/// ```
pub fn agent_tool(
    name: impl Into<String>,
    description: impl Into<String>,
    provider: impl SubagentProvider,
) -> Tool {
    tool(name.into(), description.into(), Arc::new(provider), read_text)
}

/// Like [`agent_tool`], with a subagent that must answer with a [`T`](Run::typed). That is checked, and returned as JSON.
pub fn typed_agent_tool<T>(
    name: impl Into<String>,
    description: impl Into<String>,
    provider: impl SubagentProvider,
) -> Tool
where
    T: Serialize + DeserializeOwned + JsonSchema + Send + 'static,
{
    tool(name.into(), description.into(), Arc::new(provider), |run| run.typed::<T>().into_future())
}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// The whole task. It knows nothing of this conversation.
    prompt: String,
}

fn tool<T: Serialize + Send + 'static>(
    name: String,
    description: String,
    provider: Arc<dyn SubagentProvider>,
    read: Reader<T>,
) -> Tool {
    let body = move |Arguments { prompt }, call: Call| async move {
        let subagent = Subagent::of_call(&call, "").await?;
        let prompt = Prompt::new(prompt).key(call.id()).with_values(call.values());
        let answer =
            see_through(&call, subagent.name(), &subagent.open(&*provider).await?, prompt, read)
                .await?;
        Ok(answer.into_output()?.meta(json!({ "subagent": subagent.name() })))
    };
    Tool::new(name, description, body).resumable().parallel().contained()
}
