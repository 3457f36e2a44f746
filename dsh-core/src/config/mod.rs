//! A harness from YAML, which can change while agents run. Needs the `loader` feature.
//!
//! ```
//! use dsh_core::config::{Source, catalogue};
//! use dsh_core::prelude::*;
//! use dsh_core::testing::{ScriptedModel, say};
//!
//! const ROWS: &str = "
//! - insert:
//!   - name: my_model
//!   - id: support
//!     name: cordis:scope
//!     config:
//!     - { name: preset, config: { name: support, model: scripted/model, system: Be kind. } }
//!     - { name: budget, config: { per: turn, steps: 20 } }
//! ";
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
//! let catalogue = catalogue().plugin("my_model", ScriptedModel::new([say("Hello.")]));
//! let harness = Harness::from_config(catalogue, Source::empty().bundle("core").patch("app", ROWS)).start().await?;
//! assert_eq!(harness.preset("support").create().await?.run("Hi").await?.text(), "Hello.");
//! # Ok(()) }
//! ```

mod rows;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

pub use cordis::loader::{Catalogue, LoadError, Loader, LocalPath, Source};
use cordis::loader::{Updated, Updating};
use cordis::{Context, Effect};
use dsh_session::Sessions;
use parking_lot::Mutex;
pub use rows::{PresetConfig, catalogue};

use crate::SetupError;
use crate::agent::Agents;
use crate::sandbox::{Access, protect};

/// How long an update waits for tool calls under way, while it holds back new work.
const PATIENCE: Duration = Duration::from_secs(2);

pub(crate) async fn load(
    ctx: &Context,
    agents: Arc<Agents>,
    sessions: Arc<Sessions>,
    catalogue: Catalogue,
    source: Source,
) -> Result<Loader, SetupError> {
    let loader = Loader::new(ctx, catalogue)?;
    // A policy that waits guards nothing.
    loader.refuse_pending();
    let (own, registry, rows) = (ctx.clone(), agents.clone(), loader.clone());
    let guards = Mutex::new(Vec::<Effect>::new());
    let policies = Mutex::new(HashSet::new());
    let reopen = move |_: &Updated| {
        let mut known = policies.lock();
        // A row that has failed has no effects to tell by, so it is known by its id.
        for fiber in rows.fibers() {
            if crate::tool::is_policy(&fiber) || known.contains(&fiber.name()) {
                known.insert(fiber.name());
                registry.require(fiber);
            }
        }
        let files = rows.files().into_iter().map(|file| protect(&own, file, Access::Read));
        let outdated = std::mem::replace(&mut *guards.lock(), files.collect());
        outdated.iter().for_each(|guard| drop(guard.dispose()));
        registry.services().gate.open();
    };
    ctx.on(reopen);
    loader.load(source).await?;

    let runtime = ctx.runtime().clone();
    ctx.on(|update: Updating| async move {
        agents.services().gate.close(runtime.sleep(PATIENCE)).await;
        match agents.count() {
            open @ 1.. if update.stopping.iter().any(|fiber| sessions.has_store_of(fiber)) => Err(format!(
                "it changes the session store, which is in use by open sessions ({open}). They go on in that store; \
                 close them, and apply the change again"
            )
            .into()),
            _ => Ok(()),
        }
    });
    Ok(loader)
}
