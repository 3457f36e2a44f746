//! Another machine as a world. All that is done there is done by `sh` and its usual utilities.

#[cfg(feature = "e2b")]
mod e2b;
mod fs;
mod processes;
mod ssh;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsh_core::cordis::{Context, Plugin, Result};
use dsh_core::world::{Fs, Processes, Shell};
#[cfg(feature = "e2b")]
pub use e2b::{E2bWorld, e2b_world};
pub use ssh::{SshWorld, ssh_world};

use super::machine::Machine;
use super::machine::script::{Prefix, Transport};

async fn provide(
    ctx: &Context,
    name: String,
    transport: impl Transport,
    workspace: &Path,
    passed: &[String],
) -> Result<()> {
    let (transport, library) =
        (Arc::new(transport), Machine::script().library(include_str!("files.sh")));
    let machine = Machine::start(ctx, transport, library, workspace, passed).await?;
    if machine.system != "Linux" {
        return Err(
            format!("a remote world must run Linux, and this runs {}", machine.system).into()
        );
    }
    ctx.provide::<dyn Fs>(Arc::new(fs::RemoteFs::new(name, machine.clone())))?;
    ctx.provide::<dyn Processes>(Arc::new(processes::RemoteProcesses::new(machine.clone())))?;
    ctx.provide::<dyn Shell>(machine)?;
    Ok(())
}

/// Plugin: the [world](dsh_core::world) that a command leads to, with `workspace` as the folder there that
/// agents work in. Needs the `remote` feature.
///
/// The command must run the words that follow it as they are, with its input and its outputs connected, and
/// exit as they do.
///
/// ```
/// use dsh_providers::command_world;
///
/// let container = command_world(["docker", "exec", "-i", "builder"], "/src");
/// let pod = command_world(["kubectl", "exec", "-i", "builder", "--"], "/src");
/// ```
pub fn command_world(
    prefix: impl IntoIterator<Item: Into<OsString>>,
    workspace: impl Into<PathBuf>,
) -> CommandWorld {
    let prefix = prefix.into_iter().map(Into::into).collect();
    CommandWorld { prefix, workspace: workspace.into(), passed: Vec::new() }
}

/// The plugin that [`command_world`] makes.
#[derive(Debug, Clone)]
#[must_use = "it does nothing until it is mounted"]
pub struct CommandWorld {
    prefix: Vec<OsString>,
    workspace: PathBuf,
    passed: Vec<String>,
}

impl CommandWorld {
    /// Gives commands these variables of that machine too.
    pub fn pass_env(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.passed.extend(names.into_iter().map(Into::into));
        self
    }
}

impl Plugin for CommandWorld {
    type Params = ();

    async fn setup(&self, ctx: Context, (): ()) -> Result<()> {
        if self.prefix.is_empty() {
            return Err("the command is empty; for this machine, use `local_world`".into());
        }
        let name = self.prefix.join(" ".as_ref()).to_string_lossy().into();
        provide(&ctx, name, Prefix(self.prefix.clone()), &self.workspace, &self.passed).await
    }
}
