//! Serves dsh to people and to other programs. It runs on Tokio.
//!
//! | To serve | Start at | Feature |
//! |---|---|---|
//! | an HTTP API with live events | [`Server`], [`router`], [`Caller`] | `http` |
//! | a web UI on that, or add to it | [`web_ui`], [`Slots`] | `http` |
//! | an editor, over ACP | [`AcpService`] | `acp` |
//! | an agent's tools, over MCP | [`McpService`] | `mcp` |

#[cfg(feature = "acp")]
mod acp;
#[cfg(feature = "http")]
mod http;
#[cfg(feature = "mcp")]
mod mcp;
#[cfg(any(feature = "acp", feature = "http"))]
mod picture;
#[cfg(any(feature = "http", feature = "mcp"))]
mod token;

#[cfg(feature = "acp")]
pub use acp::{AcpService, Opening, ToolServer};
#[cfg(all(feature = "http", feature = "loader"))]
pub use http::catalogue;
#[cfg(feature = "http")]
pub use http::{Caller, Server, Slots, router, web_ui, with_token};
#[cfg(feature = "mcp")]
pub use mcp::McpService;
