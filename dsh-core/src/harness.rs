//! A kernel with the base plugins mounted.

use std::fmt;
use std::sync::Arc;

use cordis::{BoxPlugin, Context, Inject, IntoPlugin, Report, Root, Runtime, Service};
use dsh_session::store::{Filter, Page, StoreError};
use dsh_session::{Failure, Log, Owner, Record, Sessions};
use futures_util::Stream;

use crate::agent::{AgentBuilder, Agents};
use crate::budget::Ledger;
use crate::model::{IdleTimeout, Retries};
use crate::tool::{IntoTool, State, Tools};
use crate::{Agent, SetupError, plugins};

/// A running set of plugins, and the place to make agents. Clones share it.
///
/// It runs until [`shutdown`](Self::shutdown), or until the last clone and the last agent made
/// through it are dropped.
///
/// ```
/// # use dsh_core::{prelude::*, testing::{ScriptedModel, say}};
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// # let models = ScriptedModel::new([say("Hello.")]);
/// let harness = Harness::builder().plugin(models).start().await?;
/// let agent = harness.agent("scripted/model").system("Be brief.").open("chat-1").await?;
/// agent.run("Hi").await?;
/// assert_eq!(harness.read_session("chat-1").await?.history().len(), 2);
/// harness.shutdown().await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Harness(Arc<Running>);

#[derive(Debug)]
struct Running {
    ctx: Context,
    agents: Arc<Agents>,
    sessions: Arc<Sessions>,
    #[cfg(feature = "loader")]
    loader: std::sync::OnceLock<cordis::loader::Loader>,
    root: Root,
}

impl Drop for Running {
    fn drop(&mut self) {
        // Agents stop before any policy unloads.
        drop(self.agents.dispose_all(|_| true));
    }
}

fn registries() -> [BoxPlugin; 6] {
    [
        plugins::sessions.named("sessions").provides::<Sessions>(),
        plugins::models.named("models").provides::<crate::model::Models>(),
        plugins::tools.named("tools").provides::<Tools>(),
        plugins::system_prompt
            .named("system_prompt")
            .provides::<crate::system_prompt::SystemPrompt>(),
        plugins::loops.named("loops").provides::<crate::turn::Loops>(),
        plugins::agents.named("agents").provides::<Agents>(),
    ]
}

pub(crate) fn replaceable() -> [BoxPlugin; 11] {
    [
        plugins::memory_store.named("store"),
        plugins::default_loop.named("default_loop"),
        Retries::default().named("retry"),
        IdleTimeout::default().named("idle_timeout"),
        plugins::image_fallback.named("image_fallback"),
        plugins::storage.named("storage").provides::<dyn crate::storage::Storage>(),
        plugins::settings.named("settings").provides::<crate::settings::PluginSettings>(),
        plugins::sandbox.named("sandbox").provides::<crate::sandbox::Sandbox>(),
        plugins::jobs.named("jobs").provides::<crate::jobs::Jobs>(),
        plugins::subagents.named("subagents").provides::<crate::subagent::Subagents>(),
        plugins::ledger.named("ledger").provides::<dyn Ledger>(),
    ]
}

impl Harness {
    /// The base plugins, to be added to or changed.
    pub fn builder() -> HarnessBuilder {
        HarnessBuilder::of(registries().into_iter().chain(replaceable()).collect())
    }

    /// Like [`builder`](Self::builder), with plugins from config. Only the registries are mounted otherwise; the other
    /// base plugins are the bundle `core` of [`config::catalogue`](crate::config::catalogue). See [`crate::config`].
    #[cfg(feature = "loader")]
    pub fn from_config(
        catalogue: cordis::loader::Catalogue,
        source: cordis::loader::Source,
    ) -> HarnessBuilder {
        HarnessBuilder {
            config: Some((catalogue, source)),
            ..HarnessBuilder::of(registries().into())
        }
    }

    /// Its loader, if it was made [from config](Self::from_config).
    #[cfg(feature = "loader")]
    pub fn loader(&self) -> Option<&cordis::loader::Loader> {
        self.0.loader.get()
    }

    /// Starts an agent on `model`, which is written `provider/model`.
    pub fn agent(&self, model: impl AsRef<str>) -> AgentBuilder {
        self.0.agents.agent(model).keep_alive(self.0.clone())
    }

    /// Starts an agent from the [`Preset`](crate::Preset) with this name.
    pub fn preset(&self, name: impl Into<String>) -> AgentBuilder {
        self.0.agents.preset(name).keep_alive(self.0.clone())
    }

    /// Opens a stored session with the preset and the parameters that it names, whoever owns it.
    ///
    /// # Errors
    /// If there is no such session, its preset is not mounted, or it was not made by a preset alone.
    pub async fn resume(&self, id: impl AsRef<str>) -> Result<Agent, SetupError> {
        let builder = self.0.agents.builder_of(id.as_ref()).await?;
        builder.keep_alive(self.0.clone()).open(id).await
    }

    /// The registry of open agents.
    pub fn agents(&self) -> &Agents {
        &self.0.agents
    }

    /// One page of the stored sessions that pass `filter`, newest first. It reads no log through.
    ///
    /// # Errors
    /// If the store fails.
    pub async fn list_sessions(&self, filter: Filter) -> Result<Page, StoreError> {
        self.0.sessions.list(&self.0.ctx, filter).await
    }

    /// What the store has of a session, open or not.
    ///
    /// # Errors
    /// If there is no such session, or it is damaged.
    pub async fn read_session(&self, id: impl AsRef<str>) -> Result<Log, SetupError> {
        Ok(self.0.sessions.read(&self.0.ctx, &id.as_ref().parse()?).await?)
    }

    /// A session's durable records from the one numbered `from`, and then each that any process stores.
    /// See [`Sessions::follow`].
    ///
    /// # Errors
    /// If `id` is malformed.
    pub fn follow_session(
        &self,
        id: &str,
        from: u64,
    ) -> Result<
        impl Stream<Item = Result<Arc<Record>, StoreError>> + Send + Unpin + use<>,
        SetupError,
    > {
        Ok(self.0.sessions.follow(&self.0.ctx, &id.parse()?, from))
    }

    /// Like [`read_session`](Self::read_session), with the content of its attachments, ready for
    /// [`Log::write_jsonl`].
    ///
    /// # Errors
    /// If there is no such session, or it is damaged.
    pub async fn export_session(&self, id: impl AsRef<str>) -> Result<Log, SetupError> {
        Ok(self.0.sessions.export(&self.0.ctx, &id.as_ref().parse()?).await?)
    }

    /// Stores an [imported](dsh_session::import) log as a session of `owner`, under the id in its header.
    ///
    /// # Errors
    /// If the id is taken, or the store fails.
    pub async fn import_session(&self, log: &Log, owner: Option<Owner>) -> Result<(), StoreError> {
        self.0.sessions.import(&self.0.ctx, log, owner).await
    }

    /// Removes a session for good, with those of its subagents. Dispose its agent first.
    ///
    /// # Errors
    /// If there is no such session, or it is open.
    pub async fn delete_session(&self, id: impl AsRef<str>) -> Result<(), SetupError> {
        let (Running { sessions, ctx, .. }, mut family) = (&*self.0, vec![id.as_ref().parse()?]);
        for at in 0.. {
            let Some(id) = family.get(at) else { break };
            // A damaged log can still be deleted.
            family
                .extend(sessions.read(ctx, id).await.iter().flat_map(crate::subagent::sessions_of));
        }
        sessions.delete(ctx, &family[0]).await?;
        for id in &family[1..] {
            match sessions.delete(ctx, id).await {
                Ok(()) | Err(StoreError::NotFound(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Disposes the agents of `owner`, and removes all their sessions, with forks, children, spilled
    /// output and attachments, and their [tables](crate::storage::Table::of) and spending. Returns how many
    /// sessions there were.
    ///
    /// # Errors
    /// If the store fails, or another process has one open. The rest is removed; erase again later.
    pub async fn erase_owner(&self, owner: impl Into<Owner>) -> Result<u64, StoreError> {
        let owner = owner.into();
        // What an agent fails to store would have been removed anyway.
        self.0.agents.dispose_all(|header| header.owner.as_ref() == Some(&owner)).await.ok();
        self.0.sessions.erase(&self.0.ctx, &owner).await
    }

    /// The context that the plugins are mounted on. Use it to mount more, listen, or find services.
    pub fn context(&self) -> &Context {
        &self.0.ctx
    }

    /// Stops every agent at its next boundary between steps, and then unloads every plugin.
    ///
    /// Turns stay open, for any process to [`proceed`](Agent::proceed) with, and their runs end as
    /// [`Waiting`](dsh_session::event::EndReason::Waiting). A step that outlasts the agent's
    /// [drain limit](crate::agent::Limits::drain) is dropped, as in a crash.
    ///
    /// # Errors
    /// If a session could not be stored. Everything is shut down all the same.
    pub async fn shutdown(&self) -> Result<(), Failure> {
        let closed = self.0.agents.drain().await;
        // Only a wait from inside a plugin is refused, and the shutdown goes on without it.
        self.0.root.shutdown().await.ok();
        closed
    }
}

type Extension = Arc<dyn Fn(&Context) -> Context + Send + Sync>;

/// The plugins of a [`Harness`].
///
/// It begins with the [base plugins](plugins) under these names: `sessions`, `models`, `tools`,
/// `system_prompt`, `loops`, `agents`, `store` (in memory), `default_loop`, [`retry`](Retries),
/// [`idle_timeout`](IdleTimeout), `image_fallback`, [`storage`](crate::storage), [`settings`](crate::settings),
/// [`sandbox`](crate::sandbox), [`jobs`](crate::jobs), [`subagents`](crate::subagent) and `ledger`.
#[must_use = "nothing runs until `start` is awaited"]
pub struct HarnessBuilder {
    plugins: Vec<BoxPlugin>,
    states: Vec<Extension>,
    runtime: Option<Arc<dyn Runtime>>,
    sink: Option<Box<dyn Fn(Report) + Send + Sync>>,
    error: Option<SetupError>,
    #[cfg(feature = "loader")]
    config: Option<(cordis::loader::Catalogue, cordis::loader::Source)>,
}

impl fmt::Debug for HarnessBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HarnessBuilder").field("plugins", &self.plugins).finish_non_exhaustive()
    }
}

impl HarnessBuilder {
    fn of(plugins: Vec<BoxPlugin>) -> Self {
        Self {
            plugins,
            states: Vec::new(),
            runtime: None,
            sink: None,
            error: None,
            #[cfg(feature = "loader")]
            config: None,
        }
    }

    /// Adds a plugin, such as a model adapter, a policy or a [`Preset`](crate::Preset). Order
    /// doesn't matter: each loads when its dependencies are there.
    #[track_caller]
    pub fn plugin<M>(mut self, plugin: impl IntoPlugin<M>) -> Self {
        self.plugins.push(plugin.located_here());
        self
    }

    /// Leaves out the plugin with this name.
    pub fn without(mut self, name: &str) -> Self {
        if self.plugins.extract_if(.., |plugin| plugin.name() == name).count() == 0 {
            let known: Vec<_> = self.plugins.iter().map(BoxPlugin::name).collect();
            let message = format!("the harness has no plugin `{name}`; it has {known:?}");
            self.error.get_or_insert(SetupError::Invalid(message));
        }
        self
    }

    /// Puts `plugin` in the place of the one with this name.
    #[track_caller]
    pub fn replace<M>(self, name: &str, plugin: impl IntoPlugin<M>) -> Self {
        self.without(name).plugin(plugin.named(name))
    }

    /// Keeps sessions with this plugin, such as [`jsonl_store`](plugins::jsonl_store), in place of
    /// memory.
    #[track_caller]
    pub fn store<M>(self, plugin: impl IntoPlugin<M>) -> Self {
        self.replace("store", plugin)
    }

    /// Gives every agent this tool.
    #[track_caller]
    pub fn tool(self, tool: impl IntoTool) -> Self {
        let tool = tool.into_tool();
        let name = format!("tool {}", tool.schema().name);
        let register = |ctx: Context, tools: Inject<Tools>| async move {
            tools.register(&ctx, tool)?;
            Ok(())
        };
        self.plugin(register.named(name))
    }

    /// Gives every tool `value`, which it takes as [`State<T>`].
    pub fn state<T: Send + Sync + 'static>(mut self, value: T) -> Self {
        let state = State::new(value);
        self.states.push(Arc::new(move |ctx| ctx.extend(state.clone())));
        self
    }

    /// Provides `service` to every plugin and tool.
    #[track_caller]
    pub fn provide<S: Service + ?Sized>(self, service: Arc<S>) -> Self {
        let provide = |ctx: Context| async move {
            ctx.provide(service)?;
            Ok(())
        };
        self.plugin(provide.named(S::NAME).provides::<S>())
    }

    /// Runs on `runtime` in place of the current Tokio executor.
    pub fn runtime(mut self, runtime: impl Runtime) -> Self {
        self.runtime = Some(Arc::new(runtime));
        self
    }

    /// Receives the errors that have no caller, which are otherwise logged with `tracing`.
    pub fn on_report(mut self, sink: impl Fn(Report) + Send + Sync + 'static) -> Self {
        self.sink = Some(Box::new(sink));
        self
    }

    /// Mounts the plugins, and waits until all are active.
    ///
    /// # Errors
    /// If a plugin fails or still waits for a service. The error says which and why, and the
    /// others are unloaded again.
    pub async fn start(self) -> Result<Harness, SetupError> {
        self.error.map_or(Ok(()), Err)?;
        let mut root = Root::builder(self.runtime.or_else(ambient).ok_or(SetupError::NoRuntime)?);
        if let Some(sink) = self.sink {
            root = root.on_report(sink);
        }
        let root = root.build();
        let ctx = self.states.into_iter().fold(Context::clone(&root), |ctx, extend| extend(&ctx));
        let fibers: Vec<_> = self.plugins.into_iter().map(|plugin| ctx.plugin(plugin)).collect();

        #[cfg(feature = "loader")]
        let loader = std::sync::OnceLock::new();
        let ready = async {
            #[cfg(feature = "loader")]
            if let Some((catalogue, source)) = self.config {
                for fiber in &fibers {
                    // One that has failed is explained below, and one that waits may wait for a row.
                    fiber.settled().await.ok();
                }
                let loaded =
                    crate::config::load(&ctx, required(&ctx)?, required(&ctx)?, catalogue, source)
                        .await?;
                loader.get_or_init(|| loaded);
            }
            Ok::<_, SetupError>(root.fiber().ready().await?)
        };
        match ready.await.and_then(|()| Ok((required(&ctx)?, required(&ctx)?))) {
            Ok((agents, sessions)) => {
                let policies = fibers.into_iter().filter(crate::tool::is_policy);
                policies.for_each(|policy| Agents::require(&agents, policy));
                Ok(Harness(Arc::new(Running {
                    ctx,
                    agents,
                    sessions,
                    #[cfg(feature = "loader")]
                    loader,
                    root,
                })))
            }
            Err(error) => {
                root.shutdown().await.ok();
                Err(error)
            }
        }
    }
}

/// The plugins, apart from those of config, to be mounted elsewhere or given to `cordis::testing::check_plugins`.
impl IntoIterator for HarnessBuilder {
    type Item = BoxPlugin;
    type IntoIter = std::vec::IntoIter<BoxPlugin>;

    fn into_iter(self) -> Self::IntoIter {
        let Self { mut plugins, states, error, .. } = self;
        if !states.is_empty() {
            // Each is mounted below a plugin of its name, which adds the state to its context.
            for plugin in &mut plugins {
                let (inner, states) = (plugin.clone(), states.clone());
                let mount = |ctx: Context| async move {
                    states.iter().fold(ctx, |ctx, extend| extend(&ctx)).plugin(inner);
                    Ok(())
                };
                *plugin = mount.named(plugin.name());
            }
        }
        plugins
            .extend(error.map(|error| (|_: Context| async { Err(error.into()) }).named("harness")));
        plugins.into_iter()
    }
}

fn required<S: Service>(ctx: &Context) -> Result<Arc<S>, SetupError> {
    let missing = || format!("a harness needs the `{}` service; mount its plugin", S::NAME);
    ctx.get().ok_or_else(|| SetupError::Invalid(missing()))
}

#[cfg(feature = "tokio")]
fn ambient() -> Option<Arc<dyn Runtime>> {
    Some(Arc::new(cordis::TokioRuntime::current()?))
}

#[cfg(not(feature = "tokio"))]
fn ambient() -> Option<Arc<dyn Runtime>> {
    None
}
