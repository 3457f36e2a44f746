//! What an agent's commands and file tools may do.
//!
//! By default they can change only the workspace and a private temp folder, have no network, and can't read
//! credentials or sessions. A [`SandboxPolicy`] on the harness, a preset or an agent changes that.
//!
//! ```
//! use dsh_core::prelude::*;
//! use dsh_core::sandbox::{SandboxPolicy, Workspace};
//! use dsh_core::world::Command;
//!
//! /// Runs the project's tests.
//! #[tool]
//! async fn test(agent: LocalAgent) -> Result<String> {
//!     let process = Workspace::of(&agent).await?.spawn(Command::new("cargo").args(["test"])).await?;
//!     Ok(process.finish(b"").await?.stdout)
//! }
//!
//! let builder = Harness::builder().tool(test).plugin(SandboxPolicy::new().writable("~/.cargo/registry"));
//! ```

mod confinement;
mod protected;
mod workspace;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

pub use confinement::{Access, Confinement};
use cordis::{Context, Effect, Inject, Plugin, Registry, Result};
use dsh_session::{CustomEvent, Projection, Record};
pub use protected::protect;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use workspace::Workspace;

use crate::LocalAgent;
use crate::agent::PerAgent;

/// A scope has one policy, so all are registered under one name.
const POLICY: &str = "policy";
pub(crate) const POLICY_LABEL: &str = "sandbox policy";

/// How much an agent may do without approval, from least to most.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// Change nothing but its temp folder.
    ReadOnly,
    /// Change the workspace too, apart from `.git` and `.dsh`.
    #[default]
    WorkspaceWrite,
    /// Anything that the user can.
    #[serde(rename = "danger-full-access")]
    FullAccess,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Plugin: sets the sandbox of the agents in its scope. The nearest one counts, but what any
/// [hides](Self::hidden) stays hidden.
///
/// Its paths may begin with `~`, and are otherwise from the agent's workspace.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[must_use = "it does nothing until it is mounted"]
pub struct SandboxPolicy {
    mode: Mode,
    network: bool,
    writable: Vec<PathBuf>,
    readable: Vec<PathBuf>,
    hidden: Vec<PathBuf>,
}

impl SandboxPolicy {
    /// The default: [`Mode::WorkspaceWrite`], with no network.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the mode that a session has until [`Sandbox::set_mode`].
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Lets commands use the network, the machine's own ports included.
    pub fn network(self) -> Self {
        Self { network: true, ..self }
    }

    /// Lets this be changed whenever the workspace may be. If it is missing when a command starts, it is made
    /// as a folder.
    pub fn writable(mut self, path: impl Into<PathBuf>) -> Self {
        self.writable.push(path.into());
        self
    }

    /// Lets this be read, though it is among the user's credentials or lies in something hidden.
    pub fn readable(mut self, path: impl Into<PathBuf>) -> Self {
        self.readable.push(path.into());
        self
    }

    /// Keeps this from being read or changed.
    pub fn hidden(mut self, path: impl Into<PathBuf>) -> Self {
        self.hidden.push(path.into());
        self
    }
}

impl Plugin for SandboxPolicy {
    type Params = Inject<Sandbox>;

    async fn setup(&self, ctx: Context, sandbox: Inject<Sandbox>) -> Result<()> {
        sandbox.policies.insert(&ctx, POLICY, self.clone())?.label(POLICY_LABEL);
        protected::hide_in_scope(&ctx, self.hidden.clone());
        Ok(())
    }
}

/// `sandbox/mode`: the session's mode from here on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModeSet {
    /// The mode.
    pub mode: Mode,
}

impl CustomEvent for ModeSet {
    const TYPE: &'static str = "sandbox/mode";
}

#[derive(Default)]
struct LoggedMode(Option<Mode>);

impl Projection for LoggedMode {
    fn apply(&mut self, record: &Record) {
        if let Some(set) = record.event.decode::<ModeSet>() {
            self.0 = Some(set.map_or(Mode::ReadOnly, |set| set.mode));
        }
    }
}

/// Listeners, so that none can shadow another.
#[derive(cordis::Event)]
#[event(name = "sandbox/is-sealed", bail(()))]
struct IsSealed(LocalAgent);

/// The registry of sandbox policies.
#[cordis::service(name = "sandbox")]
#[derive(Debug)]
pub struct Sandbox {
    policies: Registry<SandboxPolicy>,
    temps: PerAgent<workspace::Temp>,
}

/// Plugin: provides [`Sandbox`]. It is the base plugin `sandbox`.
///
/// # Errors
/// If the service is provided already.
pub async fn sandbox(ctx: Context) -> Result<()> {
    let (policies, temps) = (Registry::new("sandbox"), PerAgent::new(&ctx, "temp folder"));
    ctx.provide(Arc::new(Sandbox { policies, temps }))?;
    Ok(())
}

impl Sandbox {
    fn policy(&self, agent: &LocalAgent) -> SandboxPolicy {
        let mut own =
            self.policies.get(agent.context(), POLICY).as_deref().cloned().unwrap_or_default();
        own.network &= !self.is_sealed(agent);
        if let Some(most) = agent.parent().map(|parent| self.policy(&parent)) {
            own.network &= most.network;
            own.writable.retain(|path| most.writable.contains(path));
            own.readable.retain(|path| most.readable.contains(path));
        }
        own
    }

    /// The mode that `agent` has now.
    pub fn mode(&self, agent: &LocalAgent) -> Mode {
        if self.is_sealed(agent) {
            return Mode::ReadOnly;
        }
        let nearest = |agent: &LocalAgent| self.policies.get(agent.context(), POLICY);
        let (logged, own) = (agent.session().project(|LoggedMode(mode)| *mode), nearest(agent));
        let Some(parent) = agent.parent() else {
            return logged.or(own.map(|it| it.mode)).unwrap_or_default();
        };
        // A policy that a subagent only inherits says no more than its parent's mode does.
        let own = own.filter(|own| nearest(&parent).is_none_or(|it| !std::ptr::eq(&*it, &**own)));
        own.map(|it| it.mode).into_iter().chain(logged).fold(self.mode(&parent), Mode::min)
    }

    /// Makes the sandbox read-only and without network, whatever else is set, for each agent in the scope of `ctx` while
    /// it passes `test`.
    #[track_caller]
    pub fn seal(
        &self,
        ctx: &Context,
        test: impl Fn(&LocalAgent) -> bool + Send + Sync + 'static,
    ) -> Effect {
        ctx.on(move |IsSealed(agent): &IsSealed| test(agent).then_some(())).label(POLICY_LABEL)
    }

    fn is_sealed(&self, agent: &LocalAgent) -> bool {
        !matches!(agent.context().bail(&IsSealed(agent.clone())), Ok(None))
    }

    /// Whether the commands of `agent` may use the network.
    pub fn has_network(&self, agent: &LocalAgent) -> bool {
        self.policy(agent).network || self.mode(agent) == Mode::FullAccess
    }

    /// Changes the mode of one session, durably, from its next call. What runs already keeps its own.
    ///
    /// # Errors
    /// If the store fails.
    pub async fn set_mode(&self, agent: &LocalAgent, mode: Mode) -> Result<()> {
        agent.record(&ModeSet { mode }).await
    }
}
