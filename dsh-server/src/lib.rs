//! Serves dsh to other programs. It runs on Tokio.

#[cfg(feature = "mcp")]
mod mcp;

#[cfg(feature = "mcp")]
pub use mcp::McpService;
