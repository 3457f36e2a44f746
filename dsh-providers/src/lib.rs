//! What connects dsh to the outside world: streaming Chat Completions, for DeepSeek, OpenAI and any
//! compatible server, and with the features `sqlite` and `postgres`, session stores. It runs on Tokio.
//!
//! ```no_run
//! use dsh_core::prelude::*;
//! use dsh_providers::Provider;
//!
//! # #[tokio::main] async fn main() -> Result<()> {
//! let harness = Harness::builder()
//!     .plugin(dsh_providers::models())
//!     .plugin(Provider::compatible("ollama", "http://localhost:11434/v1"))
//!     .start()
//!     .await?;
//! let hosted = harness.agent("deepseek/deepseek-flash").create().await?;
//! let local = harness.agent("ollama/qwen3").create().await?;
//! # Ok(()) }
//! ```

mod chat;
mod http;
mod provider;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod store;

use dsh_core::cordis::{BoxPlugin, Context, IntoPlugin};
pub use provider::Provider;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use store::*;

/// Plugin: the providers `deepseek` and `openai`, set up from the environment. See [`Provider`].
pub fn models() -> BoxPlugin {
    let mount = |ctx: Context| async move {
        ctx.plugin(Provider::deepseek());
        ctx.plugin(Provider::openai());
        Ok(())
    };
    mount.named("dsh_providers::models")
}
