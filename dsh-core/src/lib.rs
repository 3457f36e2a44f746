//! An embeddable agent runtime in which everything is a plugin.
//!
//! ```
//! use dsh_core::prelude::*;
//! use dsh_core::testing::{ScriptedModel, call, say};
//!
//! /// Current weather in a city.
//! #[tool]
//! async fn weather(city: String) -> Result<String> {
//!     Ok(format!("18 °C and clear in {city}"))
//! }
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
//! let model = ScriptedModel::new([call("weather", json!({ "city": "Oslo" })), say("No coat.")]);
//! let harness = Harness::builder().plugin(model).start().await?;
//! let agent = harness.agent("scripted/model").tool(weather).create().await?;
//! assert_eq!(agent.run("Do I need a coat in Oslo?").await?.text(), "No coat.");
//! # Ok(()) }
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | make and run agents | [`Harness`], [`Agent`], [`Run`], [`Preset`] |
//! | write tools, or a policy for them | [`mod@tool`] |
//! | approve calls, or go on after a crash | [`Agent::answer`], [`Agent::proceed`] |
//! | write a loop | [`turn`] |
//! | add to the system prompt | [`system_prompt`] |
//! | keep a long conversation going | [`compaction`] |
//! | get a value of your own type | [`Run::typed`] |
//! | cap what agents spend | [`budget`] |
//! | connect a model, or change how it is retried | [`model`] |
//! | use files and commands from a tool | [`sandbox`], [`world`], [`jobs`] |
//! | start agents inside another, or search an index | [`subagent`], [`memory`] |
//! | call tools from a tool, or run a script | [`tool::InnerCalls`], [`code`] |
//! | keep a plugin's own state | [`storage`], [`settings`] |
//! | read or extend the log | [`session`] |
//! | write any other plugin | [`cordis`] |

pub mod agent;
pub mod budget;
pub mod code;
pub mod commands;
pub mod compaction;
#[cfg(feature = "loader")]
pub mod config;
pub mod credentials;
mod error;
mod harness;
pub mod jobs;
pub mod lsp;
pub mod memory;
pub mod model;
mod output;
pub mod sandbox;
#[cfg(feature = "json-schema")]
mod schema;
pub mod settings;
pub mod storage;
pub mod subagent;
pub mod system_prompt;
#[cfg(feature = "scripted-model")]
pub mod testing;
pub mod tool;
mod trace;
pub mod turn;
pub mod web;
pub mod world;

pub use agent::{Agent, LocalAgent, Outcome, Preset, Prompt, PromptValue, Run, RunEvent};
pub use cordis::{self, Error, Result};
/// Turns a function into a [`Tool`].
///
/// The function's doc comment is the tool's description, and each parameter's describes that
/// argument. A parameter whose type is [`FromCall`](tool::FromCall) is supplied by the harness. Any
/// other is an argument for the model, and must implement `Deserialize` and `JsonSchema`; an
/// `Option` may be left out.
///
/// It returns a `String`, any `Serialize` value or a [`ToolOutput`], or a `Result` of one. A
/// function that isn't `async` runs on a thread where it may block.
///
/// The options are `name = "…"`, [`read_only`](Tool::read_only), [`idempotent`](Tool::idempotent),
/// [`resumable`](Tool::resumable), [`parallel`](Tool::parallel),
/// [`timeout = Duration::…`](Tool::timeout) and `crate = path`.
///
/// ```
/// use dsh_core::prelude::*;
///
/// struct Library(Vec<&'static str>);
///
/// /// Finds books by title.
/// #[tool(read_only)]
/// async fn find_books(
///     /// A part of the title.
///     query: String,
///     /// The most books to list.
///     limit: Option<usize>,
///     library: State<Library>,
/// ) -> Vec<&'static str> {
///     let Library(titles) = &*library;
///     let found = titles.iter().filter(|title| title.contains(&query));
///     found.take(limit.unwrap_or(10)).copied().collect()
/// }
///
/// // The function now takes nothing, and returns the tool.
/// assert_eq!(find_books().schema().parameters["required"], json!(["query"]));
/// ```
pub use dsh_derive::tool;
pub use dsh_session as session;
pub use error::SetupError;
pub use harness::{Harness, HarnessBuilder};
pub use tool::{Call, Tool, ToolOutput};
pub use turn::{Step, Turn};
pub use {schemars, serde_json};

/// The base plugins that are functions, the JSONL store, slash commands, and content in traces.
pub mod plugins {
    pub use dsh_session::{jsonl_store, memory_store, sessions};

    pub use crate::agent::agents;
    pub use crate::budget::ledger;
    pub use crate::commands::commands;
    pub use crate::jobs::jobs;
    pub use crate::model::{image_fallback, models};
    pub use crate::sandbox::sandbox;
    pub use crate::settings::settings;
    pub use crate::storage::storage;
    pub use crate::subagent::subagents;
    pub use crate::system_prompt::system_prompt;
    pub use crate::tool::tools;
    pub use crate::trace::trace_content;
    pub use crate::turn::{default_loop, loops};
}

/// What most programs use: `use dsh_core::prelude::*;`.
pub mod prelude {
    pub use cordis::{self, Config, Context, Error, Event, Inject, IntoPlugin, Next, Result};
    pub use dsh_session::event::{Answer, EndReason};
    pub use dsh_session::{Message, jsonl_store};
    pub use schemars::{self, JsonSchema};
    pub use serde_json::json;

    pub use crate::tool::{NoArgs, PreExecute, State, Verdict, With};
    pub use crate::{
        Agent, Call, Harness, LocalAgent, Outcome, Preset, Prompt, PromptValue, Run, RunEvent,
        Step, Tool, ToolOutput, Turn, tool,
    };
}

#[doc(hidden)]
pub mod __private {
    pub use crate::tool::name::stable_hash;
    pub use crate::tool::signature::{Arguments, FallibleKind, PlainKind, Signature};
}
