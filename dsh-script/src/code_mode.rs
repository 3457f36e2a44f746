//! Code mode: the model calls tools from programs.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use dsh_core::agent::AgentDisposed;
use dsh_core::code::{Script, ScriptLimits};
use dsh_core::cordis::Plugin;
use dsh_core::prelude::*;
use dsh_core::session::{SessionId, ToolSchema};
use dsh_core::system_prompt::{Assemble, Assembly};
use dsh_core::tool::Tools;
use parking_lot::Mutex;
use serde::Deserialize;

use crate::declare::{comment, key, type_of};
use crate::engine::{Provided, runtime_of};
use crate::program::Program;

const TOOL: &str = "run_code";
/// The notice on a long result tells the model to call it.
pub(crate) const READER: &str = "read_output";
const PRELUDE: &str = concat!(include_str!("bridge.ts"), include_str!("code_mode.ts"));
const DESCRIPTION: &str = "Runs a TypeScript program that can call the tools declared in the system prompt. You see only what it prints and returns.";
const GUIDE: &str = "Call tools by writing a program for `run_code`: the body of an async TypeScript function, with `tools` as below.
- A call resolves to the tool's text, or to its value if it returns data. One that fails or is denied throws an `Error` with a `code`.
- Do as much as you can in one program. Use `Promise.all` for calls that don't depend on each other.
- Only what you `console.log` or `return` comes back, so filter long results first. To see an image, print its `[image N]` mark.
- A program has the language, `console` and `setTimeout`, and nothing else of Node or the web: no imports, `fetch`, `URL` or `setInterval`. It keeps nothing for the next one.";
/// What the tools of `dsh-tools` give to a program.
const RESULTS: [(&str, &str, &str); 4] = [
    ("read", "string", "Here it gives the file's whole text as it is, with no line numbers."),
    ("glob", "string[]", ""),
    ("grep", "{ path: string; line: number; text: string }[]", ""),
    (
        "bash",
        "string",
        "A command that fails doesn't throw; its text ends with the exit code. Past 1 MiB, the middle is left out.",
    ),
];

/// Plugin: code mode. The model gets the tool `run_code`, and its other tools as TypeScript declarations.
///
/// Each call that a program makes passes the agent's lists, policies, sandbox and approvals, and is logged under its parent.
/// After a crash or an approval the program runs again on its logged results, clock and random numbers.
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_core::testing::{ScriptedModel, call, say};
///
/// /// The price of an item, in cents.
/// #[tool(read_only)]
/// async fn price(item: String) -> usize {
///     item.len() * 100
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// let code = "const all = await Promise.all(['tea', 'milk'].map((item) => tools.price({ item })));
///             return all.reduce((a: number, b: number) => a + b);";
/// let model = ScriptedModel::new([call("run_code", json!({ "code": code })), say("7.00")]);
/// let harness = Harness::builder().plugin(model.clone()).start().await?;
/// let agent = harness.agent("scripted/model").tool(price).plugin(dsh_script::CodeMode::new()).create().await?;
/// agent.run("What do tea and milk cost?").await?;
/// assert_eq!(model.requests()[1].history().last().unwrap().tool_result().unwrap().text(), "700");
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
#[must_use = "a plugin does nothing until it is mounted"]
pub struct CodeMode {
    both: bool,
    limits: ScriptLimits,
    timeout: Duration,
}

impl Default for CodeMode {
    fn default() -> Self {
        Self { both: false, limits: ScriptLimits::default(), timeout: Duration::from_secs(600) }
    }
}

impl CodeMode {
    /// With the default [limits](ScriptLimits), and ten minutes for a program in all.
    pub fn new() -> Self {
        Self::default()
    }

    /// Offers the other tools directly as well.
    pub fn both(self) -> Self {
        Self { both: true, ..self }
    }

    /// Changes what a program may use: `.limits(|it| it.memory = 64 << 20)`.
    pub fn limits(mut self, edit: impl FnOnce(&mut ScriptLimits)) -> Self {
        edit(&mut self.limits);
        self
    }

    /// Sets how long a program may take, with its calls. The time for which its turn is parked doesn't count.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

/// The config of the row `code_mode`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct Row {
    /// Whether the other tools are offered directly as well.
    both: bool,
    /// How long a program may take, with its calls. The default is 600.
    seconds: Option<u32>,
    /// How long it may compute. The default is 60.
    compute_seconds: Option<u32>,
    /// The default is 512.
    memory_mib: Option<u16>,
    /// How many calls and timers it may have. The default is 100,000.
    calls: Option<u32>,
}

impl From<Row> for CodeMode {
    fn from(row: Row) -> Self {
        let (Self { limits: mut it, timeout, .. }, seconds) =
            (Self::new(), |count: u32| Duration::from_secs(count.into()));
        it.compute = row.compute_seconds.map_or(it.compute, seconds);
        it.memory = row.memory_mib.map_or(it.memory, |count| usize::from(count) << 20);
        it.calls = row.calls.unwrap_or(it.calls);
        Self { both: row.both, limits: it, timeout: row.seconds.map_or(timeout, seconds) }
    }
}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// The body of an async TypeScript function.
    code: String,
    /// What it does, in a few words.
    #[allow(dead_code, reason = "it is for people")]
    description: Option<String>,
}

/// The tools of each agent's latest step, and the section that declares them.
#[derive(Clone, Default)]
struct Declared(Arc<Mutex<HashMap<SessionId, Arc<Declaration>>>>);

struct Declaration {
    tools: Vec<Arc<ToolSchema>>,
    text: String,
}

impl Declaration {
    fn of(tools: Vec<Arc<ToolSchema>>) -> Self {
        let mut text = format!("{GUIDE}\n\n```ts\ndeclare const tools: {{\n");
        for tool in &tools {
            let ToolSchema { name, description, parameters } = &**tool;
            let (_, result, note) =
                RESULTS.into_iter().find(|it| it.0 == name).unwrap_or(("", "any", ""));
            let optional = if parameters["required"].get(0).is_none() { "?" } else { "" };
            writeln!(
                text,
                "{}  {}(args{optional}: {}): Promise<{result}>;",
                comment(&format!("{description} {note}"), 1),
                key(name),
                type_of(parameters, 1)
            )
            .ok();
        }
        Self { tools, text: text + "};\n```" }
    }
}

impl Declared {
    fn present(&self, agent: &SessionId, mut assembly: Assembly, both: bool) -> Assembly {
        // An agent whose lists hide this tool keeps the others.
        if assembly.tools.iter().all(|it| it.name != TOOL) {
            return assembly;
        }
        let is_direct = |tool: &Arc<ToolSchema>| [TOOL, READER].contains(&&*tool.name);
        let tools = Vec::from_iter(assembly.tools.iter().filter(|it| !is_direct(it)).cloned());
        let known = self.0.lock().get(agent).cloned().filter(|it| it.tools == tools);
        let declaration = known.unwrap_or_else(|| Arc::new(Declaration::of(tools)));
        assembly.sections.push(("code-mode".into(), declaration.text.clone()));
        // A workflow may take longer than a program can.
        assembly.tools.retain(|it| both || is_direct(it) || it.name == crate::workflow::TOOL);
        self.0.lock().insert(agent.clone(), declaration);
        assembly
    }

    /// A plugin may have hidden some of the registry's. Only a call that is settled with no step has no others.
    fn names(&self, agent: &LocalAgent, registry: &Tools) -> Vec<String> {
        let known = self.0.lock().get(agent.id()).map(|it| it.tools.clone());
        let tools = known.unwrap_or_else(|| registry.schemas(agent.context()));
        tools
            .iter()
            .map(|it| it.name.clone())
            .filter(|it| it != TOOL)
            .chain([READER.into()])
            .collect()
    }
}

impl Plugin for CodeMode {
    type Params = (Inject<Tools>, Provided);

    async fn setup(&self, ctx: Context, (tools, provided): Self::Params) -> Result<()> {
        let (Self { both, limits, timeout }, declared) = (self.clone(), Declared::default());
        let (own, runtime, registry) =
            (declared.clone(), runtime_of(&ctx, provided), tools.0.clone());
        let run = move |Arguments { code, .. }, call: Call| {
            let mut script = Script::body(code);
            (script.prelude, script.limits) = (PRELUDE, limits);
            Program {
                runtime,
                script,
                tools: own.names(call.agent(), &registry),
                args: json!(null),
                reports: false,
            }
            .run(call)
        };
        // It changes nothing itself, and each of its calls is judged alone.
        tools.register(
            &ctx,
            Tool::new(TOOL, DESCRIPTION, run).resumable().contained().timeout(timeout),
        )?;
        let own = declared.clone();
        // First, and so last to see the assembly.
        ctx.listen().priority(i32::MAX).on(
            move |event: Assemble, next: Next<Assemble>| async move {
                let agent = event.agent.id().clone();
                Ok(own.present(&agent, next.run(event).await?, both))
            },
        );
        ctx.on(move |gone: &AgentDisposed| drop(declared.0.lock().remove(&gone.id)));
        Ok(())
    }

    fn name(&self) -> &str {
        "code_mode"
    }
}
