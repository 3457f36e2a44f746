//! The tools by which a model starts [subagents](dsh_core::subagent), and goes on with them.
//!
//! ```
//! use dsh_core::prelude::*;
//! use dsh_core::subagent::Subagents;
//!
//! /// A kind that the model can choose, beside `fresh` and `fork`.
//! async fn reviewer(ctx: Context, subagents: Inject<Subagents>) -> Result<()> {
//!     let preset = Preset::new("reviewer").system("You find faults.").allow_tools(["read", "grep"]);
//!     subagents.register(&ctx, "reviewer", "Reviews code, and changes nothing.", preset)?;
//!     Ok(())
//! }
//!
//! let preset = dsh_tools::standard().plugin(reviewer);
//! ```

mod agent_tool;
mod background;
mod foreground;
pub(crate) mod tasks;

pub use agent_tool::{agent_tool, typed_agent_tool};
use background::{IsAwaited, Watchers};
pub use background::{answer, asks, is_awaited};
use dsh_core::agent::{Agents, Cancel, Proceeding, Status, StatusChanged};
use dsh_core::budget::Budget;
use dsh_core::prelude::*;
use dsh_core::serde_json::{Map, Value};
use dsh_core::session::event::CancelCause;
use dsh_core::session::{SessionState, Sessions};
use dsh_core::subagent::{Forked, Fresh, Subagent, Subagents};
use dsh_core::system_prompt::SystemPrompt;
use dsh_core::tool::{IntoToolOutput, Tools};
use foreground::{read_text, see_through};
use serde::Deserialize;
use tasks::Tasks;
pub use tasks::{Settled, Task, in_background};

use crate::{invalid, note, register};

pub(crate) const FRESH: &str = "fresh";
const FORK: &str = "fork";
const MAX_AT_ONCE: usize = 10;
/// Each answer starts a turn, which could start another task.
const MAX_UNATTENDED: usize = 200;

#[derive(Deserialize, JsonSchema)]
struct Start {
    /// The task, in a few words.
    description: Option<String>,
    /// The task.
    prompt: String,
    /// Return at once, and get its answer as a message.
    run_in_background: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct StartAny {
    /// The task, in a few words.
    description: Option<String>,
    /// The whole task.
    prompt: String,
    /// Return at once, and get its answer as a message.
    run_in_background: Option<bool>,
    /// Another kind of subagent, if you have been told of one.
    provider: Option<String>,
    /// The JSON Schema of an object, if you want the answer as one. It then can't be in the background.
    output_schema: Option<Map<String, Value>>,
}

#[derive(Deserialize, JsonSchema)]
struct Send {
    subagent_id: String,
    message: String,
}

/// Gives a task to the subagent `name`, or to a new one.
async fn give(
    call: Call,
    watchers: Watchers,
    name: Option<String>,
    provider: String,
    task: Start,
    output_schema: Option<Value>,
) -> Result<ToolOutput> {
    let agent = call.agent();
    let (logged, unattended) = agent.session().project(|it: &Tasks| {
        (it.all.iter().rfind(|it| it.call == *call.id()).cloned(), it.unattended)
    });
    let task = match logged {
        Some(task) => task,
        None => {
            // A subagent's answer ends its work, so it could not be told later.
            let may_outlast = agent.parent().is_none() && !Budget::caps_turns_of(agent);
            let background =
                task.run_in_background == Some(true) && may_outlast && output_schema.is_none();
            let kinds =
                agent.context().get::<Subagents>().map(|it| it.list(agent)).unwrap_or_default();
            if task.prompt.trim().is_empty() || kinds.iter().all(|(kind, _)| *kind != provider) {
                let kinds = Vec::from_iter(kinds.iter().map(|(kind, _)| kind));
                return Err(invalid(format_args!(
                    "A subagent needs a prompt, and one of the providers {kinds:?}."
                )));
            }
            let subagent = match name {
                // A new prompt would close its turn.
                Some(name) if asks(agent).await?.iter().any(|(it, _)| it.subagent == name) => {
                    return Err(format!(
                        "{name} waits for the user. Call `wait_agent`, or `interrupt_agent`, first."
                    )
                    .into());
                }
                Some(name) => name,
                None => Subagent::of_call(&call, "").await?.name().into(),
            };
            if background
                && (in_background(agent).len() >= MAX_AT_ONCE || unattended >= MAX_UNATTENDED)
            {
                return Err("Ten tasks may be in the background at once, and 200 between two messages of the user.".into());
            }
            let description = format!("{:.200}", task.description.unwrap_or_default());
            let (values, call) = (call.values(), call.id().clone());
            let task = Task {
                subagent,
                provider,
                call,
                description,
                prompt: task.prompt,
                values,
                background,
                output_schema,
            };
            note(agent, &task)?;
            agent.session().flush().await?;
            task
        }
    };
    if !task.background {
        return wait(&call, &task).await;
    }
    let started =
        async { Ok::<_, Error>(task.open(agent).await?.run(task.prompt()).start().await?) };
    match started.await {
        Ok(mut run) if call.cancellation().is_cancelled() => run.cancel(),
        Ok(_keeps_it_open) => watchers.catch_up(agent),
        Err(error) => return note(agent, &Settled { call: task.call }).and(Err(error)),
    }
    let text =
        format!("{} is at work. Its answer will come as a message, so do not poll.", task.subagent);
    Ok(ToolOutput::new(text).meta(json!({ "subagent": task.subagent })))
}

async fn wait(call: &Call, task: &Task) -> Result<ToolOutput> {
    let (name, child) = (&task.subagent, task.open(call.agent()).await?);
    let output = match &task.output_schema {
        Some(schema) => {
            let read = |run: Run| match run.typed_by(schema.clone()) {
                Ok(typed) => typed.into_future(),
                Err(invalid) => Box::pin(async { Err(invalid) }),
            };
            see_through(call, name, &child, task.prompt(), read).await?.into_output()?
        }
        None => {
            let answer = see_through(call, name, &child, task.prompt(), read_text).await?;
            // A program wants the answer alone.
            ToolOutput::new(if call.parent().is_some() {
                answer
            } else {
                format!("{answer}\n[{name} has finished]")
            })
        }
    };
    Ok(output.meta(json!({ "subagent": name })))
}

/// Waits for a subagent's latest task, and returns its answer. Meanwhile the user is asked for any approval that it needs.
#[tool(resumable, parallel)]
async fn wait_agent(subagent_id: String, call: Call) -> Result<ToolOutput> {
    let (_, task) = tasks::of(call.agent(), &subagent_id)?;
    if in_background(call.agent()).contains(&task) {
        note(call.agent(), &Settled { call: task.call.clone() })?;
    }
    wait(&call, &task).await
}

/// Stops a subagent's present turn. It can be sent another message.
#[tool(idempotent)]
async fn interrupt_agent(agent_id: String, agent: LocalAgent) -> Result<String> {
    let child = tasks::of(&agent, &agent_id)?.1.open(&agent).await?;
    child.cancel_with(Cancel::by(CancelCause::Parent).keep_inbox()).await?;
    Ok(format!("{agent_id} has been stopped."))
}

/// Lists your subagents.
#[tool(read_only)]
async fn list_agents(
    agent: LocalAgent,
    agents: Inject<Agents>,
    sessions: Inject<Sessions>,
) -> Result<String> {
    let mut lines = String::new();
    for subagent in Subagent::all(&agent) {
        let Ok((first, _)) = tasks::of(&agent, subagent.name()) else { continue };
        let is_running = match agents.get(subagent.id()) {
            Some(open) => open.status().await? == Status::Running,
            None => false,
        };
        let state = match sessions.info(agent.context(), subagent.id()).await.map(|it| it.state) {
            _ if is_running => "at work",
            Ok(SessionState::Idle) => "idle",
            Ok(SessionState::Waiting) => "waiting for the user; call `wait_agent`",
            _ => "interrupted; `wait_agent` has it go on",
        };
        lines +=
            &format!("{} ({}) is {state}. {}\n", first.subagent, first.provider, first.description);
    }
    Ok(if lines.is_empty() { "You have none.".into() } else { lines })
}

fn starters(watchers: &Watchers) -> [Tool; 3] {
    let [for_any, for_fork, for_send] = [(); 3].map(|()| watchers.clone());
    let any =
        move |StartAny { description, prompt, run_in_background, provider, output_schema },
              call: Call| {
            let provider = provider.filter(|it| !it.is_empty()).unwrap_or(FRESH.into());
            give(
                call,
                for_any,
                None,
                provider,
                Start { description, prompt, run_in_background },
                output_schema.filter(|it| !it.is_empty()).map(Value::Object),
            )
        };
    let fork = move |task: Start, call: Call| give(call, for_fork, None, FORK.into(), task, None);
    let send = move |Send { subagent_id, message }, call: Call| async move {
        let (first, _) = tasks::of(call.agent(), &subagent_id)?;
        let task = Start {
            description: Some(first.description),
            prompt: message,
            run_in_background: Some(true),
        };
        give(call, for_send, Some(subagent_id), first.provider, task, None).await
    };
    [
        Tool::new("subagent", "Gives a task to a new agent with your tools, and returns its answer. It knows nothing of this conversation. Several calls run at once.", any).parallel(),
        Tool::new("subagent_fork", "Like `subagent`, but the agent knows this conversation up to your last finished turn.", fork).parallel(),
        Tool::new("send_message", "Gives one of your subagents a further turn. Its answer comes as a message.", send),
    ]
}

/// Plugin: the providers `fresh` and `fork`, and the tools `subagent`, `subagent_fork`, `send_message`, `wait_agent`,
/// `interrupt_agent` and `list_agents`. See [the module](crate::subagents).
pub async fn subagent_tools(
    ctx: Context,
    tools: Inject<Tools>,
    subagents: Inject<Subagents>,
    prompt: Inject<SystemPrompt>,
) -> Result<()> {
    subagents.register(&ctx, FRESH, "Like you, with an empty history.", Fresh)?;
    subagents.register(&ctx, FORK, "Like you, with your history.", Forked)?;
    prompt.fact(&ctx, "subagents", move |agent| {
        let others =
            subagents.list(agent).into_iter().filter(|(name, _)| name != FRESH && name != FORK);
        Vec::from_iter(
            others.map(|(name, what)| format!("`subagent` has the provider `{name}`: {what}")),
        )
        .join("\n")
    })?;
    let watchers = Watchers::new(&ctx);
    let all = starters(&watchers).map(Tool::resumable).into_iter().chain([
        wait_agent(),
        interrupt_agent(),
        list_agents(),
    ]);
    register(&ctx, &tools, all.map(Tool::contained))?;
    let own = watchers.clone();
    ctx.on(move |IsAwaited(agent): &IsAwaited| own.is_at_work(agent).then_some(()));
    let own = watchers.clone();
    ctx.on(move |it: &Proceeding| own.catch_up(&it.agent));
    ctx.on(move |it: &StatusChanged| {
        if it.status == Status::Running {
            watchers.catch_up(&it.agent);
        }
    });
    Ok(())
}
