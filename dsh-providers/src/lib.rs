//! What connects dsh to the outside world: model APIs over four protocols, credentials, and with the features
//! `sqlite` and `postgres`, session stores. It runs on Tokio.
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

mod credentials;
mod http;
mod provider;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod store;
mod wire;
#[cfg(feature = "memory-fs")]
mod world;

pub use credentials::credentials_file;
pub use provider::{Provider, catalogue, models};
/// For [`Provider::http_client`].
pub use reqwest;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use store::*;
pub use wire::Protocol;
#[cfg(feature = "memory-fs")]
pub use world::*;
