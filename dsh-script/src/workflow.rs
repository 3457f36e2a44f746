//! Workflows: scripts that direct subagents.

use dsh_core::code::{CodeRuntime, Script};
use dsh_core::prelude::*;
use dsh_core::tool::Tools;
use serde::Deserialize;
use serde_json::Value;

use crate::engine::runtime_of;
use crate::program::Program;

pub(crate) const TOOL: &str = "workflow";
const SUBAGENT: &str = "subagent";
const MAX_AGENTS: u32 = 1000;
const DESCRIPTION: &str = "Runs a script that directs many subagents, and returns what it returns. Use it for large work that divides into parts.

The script is the body of an async TypeScript function, with no tools but these:
- `agent(prompt, { schema?, label?, provider? })` gives a task to a new subagent, and resolves to its answer. With the JSON Schema of an object, the answer is that object.
- `parallel(thunks)` runs functions at once, and resolves to their results.
- `pipeline(items, ...stages)` passes each item through the stages, without waiting for other items. A stage gets `(value, item, index)`.
- `phase(title)` and `log(text)` tell the user how it is going. `args` is the input.
In `parallel` and `pipeline`, an item that fails is null. Subagents wait for a free place, and there may be 1000 in all.";

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// The body of an async TypeScript function.
    script: String,
    #[allow(dead_code, reason = "it is for people")]
    meta: Option<Meta>,
    /// What the script gets as `args`.
    #[serde(default)]
    args: Value,
}

#[derive(Deserialize, JsonSchema)]
#[allow(dead_code, reason = "it is for people")]
struct Meta {
    /// A short name.
    name: String,
    /// What it does.
    description: Option<String>,
}

/// Plugin: the tool `workflow`, whose script directs subagents in sequence, in parallel or as a pipeline.
///
/// Each subagent is a call of the tool `subagent`, which the agent must have. As many run at once as its
/// [limit](dsh_core::agent::Limits::parallel_calls) allows. After a crash or an approval the script runs again on its
/// logged answers, and finds the subagents that were at work.
///
/// ```
/// let preset = dsh_tools::standard().plugin(dsh_script::workflow_tool);
/// ```
///
/// # Errors
/// If its scope has that tool already.
pub async fn workflow_tool(
    ctx: Context,
    tools: Inject<Tools>,
    provided: Option<Inject<dyn CodeRuntime>>,
) -> Result<()> {
    let (runtime, registry) = (runtime_of(&ctx, provided), tools.0.clone());
    let run = move |Arguments { script, args, .. }, call: Call| async move {
        if registry.schemas(call.agent().context()).iter().all(|it| it.name != SUBAGENT) {
            return Err("A workflow needs the tool `subagent`, which you don't have.".into());
        }
        // Models send an object as its JSON where the schema gives no type.
        let args = args
            .as_str()
            .filter(|it| it.starts_with(['{', '[']))
            .and_then(|it| serde_json::from_str(it).ok())
            .unwrap_or(args);
        let mut script = Script::body(script);
        (script.prelude, script.limits.calls) = (include_str!("workflow.ts"), MAX_AGENTS);
        Program { runtime, script, tools: vec![SUBAGENT.into()], args, reports: true }
            .run(call)
            .await
    };
    tools.register(&ctx, Tool::new(TOOL, DESCRIPTION, run).resumable().contained())?;
    Ok(())
}
