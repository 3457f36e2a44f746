//! Agents: making them, giving them input, and following what they do.

mod builder;
mod commands;
mod driver;
mod events;
pub(crate) mod gate;
mod handle;
mod live;
mod local;
mod outcome;
mod per_agent;
mod preset;
mod prompt;
mod registry;
mod run;
mod sending;
mod setup;
mod typed;

pub use builder::AgentBuilder;
pub use events::{AgentCreated, AgentDisposed, AgentFailed, Proceeding, Status, StatusChanged};
pub use handle::{Agent, Cancel};
pub(crate) use live::next_step_input;
pub use local::{LocalAgent, Maintenance};
pub use outcome::{Outcome, RunEvent};
pub use per_agent::PerAgent;
pub use preset::Preset;
#[cfg(feature = "testing")]
pub(crate) use prompt::is_keyed;
pub(crate) use prompt::read_value;
pub use prompt::{Prompt, PromptValue};
pub use registry::{Agents, agents};
pub use run::Run;
pub use setup::Limits;
pub use typed::Typed;
