//! What a preset and an agent's builder have in common.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cordis::{BoxPlugin, Context, Fiber, KernelError, Scope, Settled};
use dsh_session::Settings;

use super::live::Services;
use crate::SetupError;

/// The bounds of an agent. Reaching one gives an outcome that names it, not an error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Steps in one turn. The default is 2,000.
    pub steps: u32,
    /// Steps in a row that `agent/turn-stopping` may force. The default is 8.
    pub continuations: u32,
    /// Parallel calls that run at once. The default is 10.
    pub parallel_calls: usize,
    /// How long a cancelled tool may go on before it is dropped. The default is 5 seconds.
    pub grace: Duration,
    /// How long a [shutdown](crate::Harness::shutdown) waits for the step under way. The default is
    /// 10 seconds.
    pub drain: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        let (grace, drain) = (Duration::from_secs(5), Duration::from_secs(10));
        Self { steps: 2000, continuations: 8, parallel_calls: 10, grace, drain }
    }
}

type Edit<T> = Arc<dyn Fn(&mut T) + Send + Sync>;
type Derive = Arc<dyn Fn(&Context) -> Context + Send + Sync>;
type Register = Arc<dyn Fn(&Context, &Services) -> Result<(), SetupError> + Send + Sync>;

#[derive(Clone, Default)]
pub(super) struct Setup {
    pub(super) model: Option<String>,
    pub(super) settings: Vec<Edit<Settings>>,
    pub(super) limits: Vec<Edit<Limits>>,
    pub(super) derive: Vec<Derive>,
    pub(super) register: Vec<Register>,
    pub(super) plugins: Vec<BoxPlugin>,
    pub(super) tool_lists: usize,
    pub(super) has_allow_list: bool,
    pub(super) has_loop: bool,
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut setup = f.debug_struct("Setup");
        setup.field("model", &self.model).field("plugins", &self.plugins).finish_non_exhaustive()
    }
}

/// A scope that is disposed unless it is kept, so that a failed or dropped creation leaves nothing.
pub(super) struct NewScope {
    pub(super) scope: Scope,
    pub(super) plugins: Vec<Fiber>,
    pub(super) kept: bool,
}

impl NewScope {
    pub(super) fn undo(&self) -> Settled {
        self.scope.dispose()
    }
}

impl Drop for NewScope {
    fn drop(&mut self) {
        if !self.kept {
            self.undo();
        }
    }
}

impl Setup {
    /// Whether it holds anything besides a model.
    pub(super) fn is_custom(&self) -> bool {
        let Self { settings, limits, derive, register, plugins, .. } = self;
        settings.len() + limits.len() + derive.len() + register.len() + plugins.len() > 0
    }

    /// How many of its parts could be keeping a tool from running.
    pub(super) fn guards(&self) -> usize {
        self.plugins.len() + self.tool_lists
    }

    pub(super) fn open_scope(
        &self,
        parent: &Context,
        name: String,
    ) -> Result<NewScope, KernelError> {
        let ctx = self.derive.iter().fold(parent.clone(), |ctx, derive| derive(&ctx));
        Ok(NewScope { scope: ctx.scope(name)?, plugins: Vec::new(), kept: false })
    }

    pub(super) fn fill(&self, new: &mut NewScope, services: &Services) -> Result<(), SetupError> {
        self.register.iter().try_for_each(|register| register(&new.scope, services))?;
        new.plugins.extend(self.plugins.iter().map(|plugin| new.scope.plugin(plugin.clone())));
        Ok(())
    }
}

/// The methods that [`Preset`](super::Preset) and [`AgentBuilder`](super::AgentBuilder) share. They
/// are inherent, so that using them needs no import.
macro_rules! setup_methods {
    () => {
        /// Sets the model, written `provider/model`.
        pub fn model(mut self, model: impl AsRef<str>) -> Self {
            self.setup.model = Some(model.as_ref().to_owned());
            self
        }

        /// Sets the `persona` [section](crate::system_prompt::Section) of the system prompt to
        /// `text`, as it is.
        pub fn system(self, text: impl Into<String>) -> Self {
            self.section($crate::system_prompt::Section::text("persona", text))
        }

        /// Adds a section to the system prompt.
        pub fn section(self, section: $crate::system_prompt::Section) -> Self {
            self.register(move |ctx, core| Ok(core.system_prompt.section(ctx, section.clone())?))
        }

        /// Adds a tool.
        pub fn tool(self, tool: impl $crate::tool::IntoTool) -> Self {
            let tool = tool.into_tool();
            self.register(move |ctx, core| core.tools.register(ctx, tool.clone()))
        }

        /// Adds several tools.
        pub fn tools(self, tools: impl IntoIterator<Item: $crate::tool::IntoTool>) -> Self {
            tools.into_iter().fold(self, Self::tool)
        }

        /// Of the tools that it inherits, keeps only these.
        pub fn allow_tools(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
            self.setup.tool_lists += 1;
            self.setup.has_allow_list = true;
            let names: Vec<String> = names.into_iter().map(Into::into).collect();
            self.register(move |ctx, core| Ok(core.tools.allow(ctx, &names)))
        }

        /// Of the tools that it inherits, hides these.
        pub fn deny_tools(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
            self.setup.tool_lists += 1;
            let names: Vec<String> = names.into_iter().map(Into::into).collect();
            self.register(move |ctx, core| Ok(core.tools.deny(ctx, &names)))
        }

        /// Runs turns with this [loop](crate::turn) in place of the inherited one.
        pub fn run_loop(mut self, body: impl $crate::turn::IntoLoop) -> Self {
            self.setup.has_loop = true;
            let body = body.into_loop();
            self.register(move |ctx, core| Ok(core.loops.register(ctx, body.clone())?))
        }

        /// Mounts a plugin whose registrations and listeners apply here alone. While it is pending
        /// or failed, no step opens and no tool runs, so a policy that is down never means "allow".
        #[track_caller]
        pub fn plugin<M>(mut self, plugin: impl cordis::IntoPlugin<M>) -> Self {
            self.setup.plugins.push(plugin.located_here());
            self
        }

        /// Gives tools `value`, which they take as [`State<T>`](crate::tool::State).
        pub fn state<T: Send + Sync + 'static>(mut self, value: T) -> Self {
            let state = $crate::tool::State::new(value);
            self.setup.derive.push(std::sync::Arc::new(move |ctx| ctx.extend(state.clone())));
            self
        }

        /// Provides `service` here alone, in the place of any outer provider.
        pub fn provide<S: cordis::Service + ?Sized>(mut self, service: std::sync::Arc<S>) -> Self {
            self.setup.derive.push(std::sync::Arc::new(cordis::Context::isolate::<S>));
            self.register(move |ctx, _| Ok(ctx.provide(service.clone())?))
        }

        /// Works in this [world](crate::world), in the place of any outer one.
        #[track_caller]
        pub fn world<M>(mut self, plugin: impl cordis::IntoPlugin<M>) -> Self {
            use $crate::world::{Fs, Processes, Shell};
            self.setup.derive.push(std::sync::Arc::new(|ctx| {
                ctx.isolate::<dyn Fs>().isolate::<dyn Processes>().isolate::<dyn Shell>()
            }));
            self.plugin(plugin)
        }

        /// Changes the model's settings: `.settings(|s| s.temperature = Some(0.2))`.
        pub fn settings(
            mut self,
            edit: impl Fn(&mut dsh_session::Settings) + Send + Sync + 'static,
        ) -> Self {
            self.setup.settings.push(std::sync::Arc::new(edit));
            self
        }

        /// Changes the [limits](crate::agent::Limits): `.limits(|limits| limits.steps = 20)`.
        pub fn limits(
            mut self,
            edit: impl Fn(&mut $crate::agent::Limits) + Send + Sync + 'static,
        ) -> Self {
            self.setup.limits.push(std::sync::Arc::new(edit));
            self
        }

        fn register(
            mut self,
            register: impl Fn(
                &cordis::Context,
                &super::live::Services,
            ) -> Result<cordis::Effect, $crate::SetupError>
            + Send
            + Sync
            + 'static,
        ) -> Self {
            let register = move |ctx: &_, core: &_| register(ctx, core).map(drop);
            self.setup.register.push(std::sync::Arc::new(register));
            self
        }
    };
}
pub(super) use setup_methods;
