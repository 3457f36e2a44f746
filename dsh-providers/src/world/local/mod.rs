//! This machine as a world.

mod child;
mod direct;
mod fs;
#[cfg(target_os = "linux")]
mod namespaces;
mod placeholders;
mod processes;
mod streams;
mod survey;
mod walk;

use std::path::PathBuf;
use std::sync::Arc;

use dsh_core::cordis::{Context, Plugin, Result};
use dsh_core::world::{Fs, Processes, Shell};

use super::machine::Machine;
use super::machine::script::Prefix;

/// Plugin: this machine as the [world](dsh_core::world), with `workspace` as the folder that agents work in.
/// Needs the `local` feature, and Unix.
///
/// ```
/// use dsh_core::prelude::*;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// let harness = Harness::builder().plugin(dsh_providers::local_world(".")).start().await?;
/// # harness.shutdown().await?; Ok(()) }
/// ```
pub fn local_world(workspace: impl Into<PathBuf>) -> LocalWorld {
    LocalWorld { workspace: workspace.into(), passed: Vec::new(), only_bubblewrap: false }
}

/// The plugin that [`local_world`] makes.
#[derive(Debug, Clone)]
#[must_use = "it does nothing until it is mounted"]
pub struct LocalWorld {
    workspace: PathBuf,
    passed: Vec<String>,
    only_bubblewrap: bool,
}

impl LocalWorld {
    /// Gives commands these variables too. Otherwise they get only those that find tools and set the locale.
    pub fn pass_env(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.passed.extend(names.into_iter().map(Into::into));
        self
    }

    /// Always confines commands with `bwrap`, and not only where the harness may make no namespaces itself.
    pub fn bubblewrap(self) -> Self {
        Self { only_bubblewrap: true, ..self }
    }
}

impl Plugin for LocalWorld {
    type Params = ();

    async fn setup(&self, ctx: Context, (): ()) -> Result<()> {
        let workspace = std::path::absolute(&self.workspace)?;
        let machine = Machine::start(
            &ctx,
            Arc::new(Prefix(Vec::new())),
            Machine::script(),
            &workspace,
            &self.passed,
        )
        .await?;
        ctx.provide::<dyn Fs>(Arc::new(fs::LocalFs::new(machine.places.clone())))?;
        let processes = processes::LocalProcesses::new(machine.clone(), self.only_bubblewrap);
        ctx.provide::<dyn Processes>(Arc::new(processes))?;
        ctx.provide::<dyn Shell>(machine)?;
        Ok(())
    }
}
