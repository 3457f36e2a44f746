//! What connects dsh to the outside world. It runs on Tokio.
//!
//! | Feature | Adds |
//! |---|---|
//! | | model APIs over four protocols, and a credentials file |
//! | `sqlite`, `postgres` | session stores |
//! | `local` | `local_world`: this machine's files and processes, with a sandbox |
//! | `remote` | `ssh_world` and `command_world` |
//! | `e2b` | `e2b_world` |
//! | `memory-fs` | `MemoryFs`, for tests |
//! | `lsp` | `language_servers` |
//! | `mcp` | `McpServer` |
//! | `web` | `http_fetch`, `searxng` and `brave_search` |
//!
//! ```no_run
//! use dsh_core::prelude::*;
//! use dsh_providers::Provider;
//!
//! # #[tokio::main] async fn main() -> Result<()> {
//! let harness = Harness::builder()
//!     .plugin(dsh_providers::models())
//!     .plugin(Provider::compatible("lab", "http://localhost:1234/v1"))
//!     .start()
//!     .await?;
//! let hosted = harness.agent("anthropic/claude-sonnet-5").create().await?;
//! let own = harness.agent("lab/qwen3").create().await?;
//! # Ok(()) }
//! ```

#[cfg(feature = "acp")]
mod acp;
#[cfg(feature = "loader")]
pub mod config;
mod credentials;
mod http;
#[cfg(feature = "lsp")]
mod lsp;
#[cfg(feature = "mcp")]
mod mcp;
mod provider;
#[cfg(feature = "sqlite")]
mod recall;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod store;
#[cfg(feature = "web")]
mod web;
mod wire;
#[cfg(feature = "memory-fs")]
mod world;

#[cfg(feature = "acp")]
pub use acp::{AcpAgent, AcpPrompted};
pub use credentials::credentials_file;
#[cfg(feature = "lsp")]
pub use lsp::*;
#[cfg(feature = "mcp")]
pub use mcp::{McpServer, mcp_file};
pub use provider::{Provider, catalogue, models};
#[cfg(feature = "sqlite")]
pub use recall::sqlite_recall;
/// For [`Provider::http_client`].
pub use reqwest;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use store::*;
#[cfg(feature = "web")]
pub use web::*;
pub use wire::Protocol;
#[cfg(feature = "memory-fs")]
pub use world::*;
