//! Compiles and runs the code in the README and the manual.

#![cfg(doctest)]

#[doc = include_str!("../README.md")]
mod readme {}

#[doc = include_str!("../docs/agents.md")]
mod agents {}

#[doc = include_str!("../docs/kernel.md")]
mod kernel {}

#[doc = include_str!("../docs/tools.md")]
mod tools {}

#[doc = include_str!("../docs/loops.md")]
mod loops {}

#[doc = include_str!("../docs/models.md")]
mod models {}

#[doc = include_str!("../docs/budgets.md")]
mod budgets {}

#[doc = include_str!("../docs/sessions.md")]
mod sessions {}

#[doc = include_str!("../docs/stores.md")]
mod stores {}

#[doc = include_str!("../docs/recovery.md")]
mod recovery {}

#[cfg(feature = "testing")]
#[doc = include_str!("../docs/testing-agents.md")]
mod testing_agents {}

#[cfg(feature = "testing")]
#[doc = include_str!("../docs/testing-plugins.md")]
mod testing_plugins {}

#[cfg(feature = "tools")]
#[doc = include_str!("../docs/worlds.md")]
mod worlds {}

#[cfg(feature = "tools")]
#[doc = include_str!("../docs/built-in-tools.md")]
mod built_in_tools {}

#[cfg(feature = "tools")]
#[doc = include_str!("../docs/mcp.md")]
mod mcp {}

#[cfg(feature = "loader")]
#[doc = include_str!("../docs/config.md")]
mod config {}

#[cfg(all(feature = "databases", feature = "tools"))]
#[doc = include_str!("../docs/standard.md")]
mod standard {}

#[cfg(feature = "tools")]
#[doc = include_str!("../docs/subagents.md")]
mod subagents {}

#[cfg(feature = "tools")]
#[doc = include_str!("../docs/minimal.md")]
mod minimal {}

#[cfg(feature = "script")]
#[doc = include_str!("../docs/ptc.md")]
mod ptc {}

#[cfg(feature = "script")]
#[doc = include_str!("../docs/creator.md")]
mod creator {}

#[cfg(feature = "script")]
#[doc = include_str!("../docs/scripts.md")]
mod scripts {}

#[cfg(feature = "server")]
#[doc = include_str!("../docs/server.md")]
mod server {}

#[cfg(feature = "server")]
#[doc = include_str!("../docs/web.md")]
mod web {}
