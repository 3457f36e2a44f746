use cordis::{BoxPlugin, Context, EffectInfo, Fiber, Inject, IntoPlugin, Plugin, Result, Scope};

use super::Agents;
use super::setup::{Setup, setup_methods};

/// A named recipe for agents: model, prompt, tools, policies and loop. It is a plugin, and is mounted
/// once, in a scope that its agents join.
///
/// A session stores its preset's name and parameters, so any process that has the preset can
/// [resume](crate::Harness::resume) it, and none can without. Unloading it disposes its agents.
///
/// ```
/// # use dsh_core::{prelude::*, testing::{ScriptedModel, say}};
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// # let models = ScriptedModel::new([say("Hello.")]);
/// let support = Preset::new("support").model("scripted/model").system("You help customers.");
/// let harness = Harness::builder().plugin(models).plugin(support).start().await?;
///
/// // For each web request: the open agent, the stored session or a new one.
/// let agent = harness.preset("support").owner("ada").open("ticket-17").await?;
/// agent.run("Hi").await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
#[must_use = "a preset does nothing until it is mounted"]
pub struct Preset {
    name: String,
    pub(super) setup: Setup,
    pub(super) each_agent: Vec<BoxPlugin>,
}

const LABEL: &str = "preset";

/// A preset that is mounted.
pub(super) struct Mounted {
    pub(super) preset: Preset,
    pub(super) scope: Scope,
    pub(super) plugins: Vec<Fiber>,
}

impl Preset {
    /// An empty preset. Sessions store `name`, so it must not change.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), setup: Setup::default(), each_agent: Vec::new() }
    }

    /// The same recipe under another name, to build a preset on another.
    pub fn renamed(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Mounts `plugin` once for each agent, in that agent's scope. Its
    /// [`Config<T>`](cordis::Config) is the agent's [parameters](super::AgentBuilder::params).
    #[track_caller]
    pub fn each_agent<M>(mut self, plugin: impl IntoPlugin<M>) -> Self {
        self.each_agent.push(plugin.located_here());
        self
    }

    setup_methods!();

    pub(crate) fn is_registered_by(effect: &EffectInfo) -> bool {
        effect.label == LABEL
    }
}

impl Plugin for Preset {
    type Params = Inject<Agents>;

    async fn setup(&self, ctx: Context, agents: Inject<Agents>) -> Result<()> {
        let mut new = self.setup.open_scope(&ctx, format!("preset {}", self.name))?;
        self.setup.fill(&mut new, agents.services())?;
        let (scope, plugins) = (new.scope.clone(), new.plugins.clone());
        // Its name is the harness's, in whatever scope it is mounted.
        let mounted = Mounted { preset: self.clone(), scope, plugins };
        let entry = agents.presets().insert(agents.context(), &self.name, mounted)?;
        let undo = entry.clone();
        let own = ctx.defer(move || undo.dispose()).label(LABEL).registered();
        own.inspect_err(|_| drop(entry.dispose()))?;
        new.kept = true;
        Ok(())
    }

    fn name(&self) -> &str {
        &self.name
    }
}
