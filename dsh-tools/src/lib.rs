//! Tools for a model, as plugins. They know only the seams of `dsh-core`, so they work in any
//! [world](dsh_core::world), and keep to the agent's [sandbox](dsh_core::sandbox).
//!
//! ```
//! use dsh_core::prelude::*;
//! use dsh_core::testing::{ScriptedModel, call, say};
//! use dsh_providers::MemoryFs;
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
//! let files = MemoryFs::new().file("greeting.txt", "Helo\n");
//! let model = ScriptedModel::new([
//!     call("read", json!({ "file_path": "greeting.txt" })),
//!     call("edit", json!({ "file_path": "greeting.txt", "old_string": "Helo", "new_string": "Hello" })),
//!     say("Done."),
//! ]);
//! let harness = Harness::builder().plugin(model).plugin(files.clone()).plugin(dsh_tools::file_tools).start().await?;
//! harness.agent("scripted/model").create().await?.run("Mend the greeting.").await?;
//! assert_eq!(files.text("greeting.txt").unwrap(), "Hello\n");
//! # Ok(()) }
//! ```

#![allow(
    clippy::missing_errors_doc,
    reason = "each plugin fails only if its scope has one of its tools already"
)]

mod approval;
mod context;
pub mod files;
pub mod goals;
#[cfg(feature = "hooks")]
mod hooks;
mod instructions;
mod jobs;
mod lsp;
pub mod plan;
mod presets;
mod project;
mod questions;
mod recall;
pub mod schedule;
mod search;
mod shell;
mod skills;
pub mod subagents;
mod terminal;
pub mod titles;
pub mod todos;
mod web;

pub use context::{TimeContext, TmuxContext, repeat_reminder, sandbox_context};
use dsh_core::prelude::*;
use dsh_core::session::{CustomEvent, ErrorCode, Failure, LogEvent};
use dsh_core::tool::Tools;
pub use files::{editor_tool, file_tools};
pub use goals::goal_tools;
#[cfg(feature = "hooks")]
pub use hooks::{HookRan, Hooks};
pub use instructions::Instructions;
pub use jobs::job_tools;
pub use lsp::lsp_tool;
pub use plan::plan_mode;
#[cfg(feature = "loader")]
pub use presets::catalogue;
pub use presets::{STANDARD_PERSONA, minimal, standard};
pub use questions::question_tool;
pub use recall::Recall;
pub use schedule::schedule_tools;
pub use search::search_tools;
pub use shell::{persistent_shell_tool, shell_tool};
pub use skills::Skills;
pub use subagents::{agent_tool, subagent_tools, typed_agent_tool};
pub use terminal::terminal_tools;
pub use titles::Titles;
pub use todos::todo_tool;
pub use web::{web_fetch_tool, web_search_tool};

/// Plugin: what an agent needs to work on code. It mounts [`file_tools`], [`search_tools`], [`shell_tool`],
/// [`job_tools`], [`terminal_tools`] and [`sandbox_context`].
pub async fn coding_tools(ctx: Context) -> Result<()> {
    ctx.plugin(file_tools);
    ctx.plugin(search_tools);
    ctx.plugin(shell_tool);
    ctx.plugin(job_tools);
    ctx.plugin(terminal_tools);
    ctx.plugin(sandbox_context);
    Ok(())
}

fn register(ctx: &Context, tools: &Tools, all: impl IntoIterator<Item = Tool>) -> Result<()> {
    all.into_iter().try_for_each(|tool| Ok(tools.register(ctx, tool).map(drop)?))
}

/// Appends a plugin's event during a turn, which stores it with the rest.
fn note(agent: &LocalAgent, event: &impl CustomEvent) -> Result<()> {
    Ok(agent.session().append(LogEvent::custom(event)?).map(drop)?)
}

fn invalid(why: impl std::fmt::Display) -> Error {
    Failure::new(ErrorCode::InvalidArgs, why).into()
}

/// Runs work that may take a while off the executor.
async fn compute<T: Send + 'static>(
    agent: &LocalAgent,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    agent.context().runtime().blocking(work).await?
}

/// Such as "1 line" or "2 lines".
fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
