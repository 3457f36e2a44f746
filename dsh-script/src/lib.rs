//! TypeScript for dsh, in an embedded engine. Users need no Node.
//!
//! | To | Start at |
//! |---|---|
//! | let a model call tools from programs | [`CodeMode`], [`ptc`] |
//! | let it direct subagents from a script | [`workflow_tool`] |
//! | write a plugin in TypeScript | [`ScriptPlugin`], [`services`], [`declarations`] |
//! | let an agent write its own | [`CreatorTools`], [`creator()`] |
//! | name any of these in config, or use `!!js` there | [`catalogue`] |
//! | run scripts in a plugin of yours | [`QuickJs`], [`dsh_core::code`] |

mod bridge;
mod code_mode;
pub mod creator;
mod declare;
mod engine;
mod expressions;
mod plugin;
mod presets;
mod program;
mod workflow;

pub use code_mode::CodeMode;
pub use creator::CreatorTools;
pub use engine::{QuickJs, quickjs};
pub use expressions::Expressions;
pub use plugin::contracts::declarations;
pub use plugin::services::{AnyService, ScriptService};
pub use plugin::{Printed, ScriptPlugin};
pub use presets::{catalogue, creator, ptc};
pub use workflow::workflow_tool;

/// The services that scripts can be [granted](ScriptPlugin::grant). [`ScriptService`] makes others.
pub mod services {
    pub use crate::plugin::services::{agents, storage, web_fetch, web_search};
}
