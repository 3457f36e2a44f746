//! Another program as a subagent, over the Agent Client Protocol.
//!
//! The subagent is an agent like any other, whose model is that program. So it has a log, and the program's requests
//! for permission are calls that pass the pipeline.

mod adapter;
mod link;

use std::fmt;

use dsh_core::agent::AgentBuilder;
use dsh_core::cordis::BoxPlugin;
use dsh_core::model::Models;
use dsh_core::prelude::*;
use dsh_core::serde_json::{Map, Value};
use dsh_core::subagent::{SubagentProvider, Subagents};
use dsh_core::world::Command;

pub use adapter::AcpPrompted;
use adapter::{Adapter, Waiting};

const PERMISSION: &str = "request_permission";

/// A [kind of subagent](SubagentProvider): a program that speaks the Agent Client Protocol on its input and output.
/// Needs the `acp` feature.
///
/// It is started for each turn, in its parent's world and sandbox, so it needs a policy that grants the network and
/// the folders that it uses. What it asks permission for is put to the parent's user. It goes on with its own session if
/// it can load one, and is otherwise told the conversation so far. If this process dies in its turn, that turn fails.
///
/// ```
/// use dsh_providers::AcpAgent;
///
/// let gemini = AcpAgent::new("gemini", ["--acp"]).secret("GEMINI_API_KEY", "GEMINI_API_KEY");
/// let builder = dsh_core::Harness::builder().plugin(gemini.plugin("gemini", "Another coding agent."));
/// ```
#[derive(Clone)]
#[must_use]
pub struct AcpAgent {
    command: Command,
    /// Variables, each with the name of a credential.
    secrets: Vec<(String, String)>,
    waiting: Waiting,
}

impl AcpAgent {
    /// This program of the parent's world.
    pub fn new(program: impl Into<String>, args: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            command: Command::new(program).args(args),
            secrets: Vec::new(),
            waiting: Waiting::default(),
        }
    }

    /// Sets a variable for it.
    pub fn env(self, name: impl Into<String>, value: impl AsRef<str>) -> Self {
        Self { command: self.command.env(name, value), ..self }
    }

    /// Sets a variable to the [credential](dsh_core::credentials) with this name.
    pub fn secret(mut self, name: impl Into<String>, credential: impl Into<String>) -> Self {
        self.secrets.push((name.into(), credential.into()));
        self
    }

    /// The plugin that [offers](Subagents::register) it to models.
    pub fn plugin(self, name: impl Into<String>, description: impl Into<String>) -> BoxPlugin {
        let (name, description) = (name.into(), description.into());
        let label = format!("acp {name}");
        let register = |ctx: Context, subagents: Inject<Subagents>| async move {
            let waiting = Waiting::default();
            subagents.register(
                &ctx,
                &name,
                &description,
                Self { waiting: waiting.clone(), ..self },
            )?;
            ctx.defer(move || waiting.lock().clear());
            Ok(())
        };
        register.named(label)
    }
}

impl SubagentProvider for AcpAgent {
    fn describe(&self, parent: &LocalAgent, builder: AgentBuilder) -> AgentBuilder {
        let adapter = Adapter { program: self.clone(), parent: parent.clone() };
        let register = |ctx: Context, models: Inject<Models>| async move {
            models.register(&ctx, "acp", adapter)?;
            Ok(())
        };
        let permission =
            Tool::new(PERMISSION, "Asks for permission.", |_: Map<String, Value>| async {
                Ok("Allowed.")
            });
        let ask = |call: Call| async move {
            Ok(Verdict::ask(call.arguments()["title"].as_str().unwrap_or("it asks")))
        };
        let preset = Preset::new("acp")
            .model("acp/agent")
            .plugin(register)
            .tool(permission.idempotent().policy(ask));
        preset.describe(parent, builder)
    }
}

impl fmt::Debug for AcpAgent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AcpAgent").field(&self.command.program).finish()
    }
}
