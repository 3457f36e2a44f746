//! Testing agents with no network. Needs the `testing` feature.
//!
//! A [`ScriptedModel`] stands in for the provider. All else is real: the loop, the policies, the
//! tools and the store.
//!
//! ```
//! use dsh_core::prelude::*;
//! use dsh_core::testing::{ScriptedModel, assert_logged, call, say};
//!
//! /// Adds two numbers.
//! #[tool]
//! async fn add(a: i64, b: i64) -> i64 {
//!     a + b
//! }
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
//! let model = ScriptedModel::new([call("add", json!({ "a": 2, "b": 3 })), say("It is 5.")]);
//! let harness = Harness::builder().plugin(model.clone()).start().await?;
//! harness.agent("scripted/model").tool(add).create().await?.run("2 + 3?").await?;
//!
//! let second = &model.requests()[1];
//! assert_eq!(second.history().last().unwrap().tool_result().unwrap().text(), "5");
//! assert_logged(&harness, &model).await;
//! # Ok(()) }
//! ```

#[cfg(feature = "testing")]
mod adapter;
#[cfg(feature = "testing")]
mod code;
#[cfg(feature = "testing")]
mod crashes;
#[cfg(feature = "testing")]
mod lookups;
#[cfg(feature = "testing")]
mod recorded;
#[cfg(feature = "testing")]
mod replay;
mod scripted;
#[cfg(feature = "testing")]
mod seams;
#[cfg(feature = "testing")]
mod sources;
#[cfg(feature = "testing")]
mod world;

#[cfg(feature = "testing")]
pub use adapter::{Canned, FakeProvider, check_adapter};
#[cfg(feature = "testing")]
pub use code::check_code_runtime;
#[cfg(feature = "testing")]
pub use crashes::{Scenario, check_crashes};
use dsh_session::Log;
#[cfg(feature = "testing")]
pub use lookups::{LspSample, check_lsp, check_web_fetch, check_web_search};
#[cfg(feature = "testing")]
pub use replay::{Replay, Rerecord, assert_replays};
pub use scripted::{ScriptedModel, ScriptedReply, call, fail, say};
#[cfg(feature = "testing")]
pub use seams::{check_credentials, check_ledger};
#[cfg(feature = "testing")]
pub use sources::{check_retriever, check_subagents};
#[cfg(feature = "testing")]
pub use world::{check_confinement, check_fs, check_world};

use crate::Harness;

/// Asserts that each request which `model` received is, byte for byte, the one that is rebuilt from
/// the store after a round trip through JSON.
///
/// # Panics
/// If one differs, or its session can't be read.
pub async fn assert_logged(harness: &Harness, model: &ScriptedModel) {
    for request in model.requests() {
        let rebuilt = async {
            let stored = harness.read_session(request.session()).await?;
            let mut log = Log::new(stored.header().clone());
            for record in stored.records() {
                log.push(serde_json::from_str::<dsh_session::Record>(&serde_json::to_string(
                    record,
                )?)?)?;
            }
            let rebuilt = log.request(request.id()).ok_or("the store doesn't have it")?;
            Ok::<_, cordis::Error>([
                serde_json::to_string(&rebuilt)?,
                serde_json::to_string(&request)?,
            ])
        };
        let which = format!("request {:?} of session `{}`", request.id(), request.session());
        match rebuilt.await {
            Ok([rebuilt, sent]) => assert_eq!(rebuilt, sent, "{which} differs from the log"),
            Err(error) => panic!("{which} can't be rebuilt: {error}"),
        }
    }
}
