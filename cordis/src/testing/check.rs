use std::fmt::Debug;
use std::sync::{Arc, Weak};
use std::time::Duration;

use proptest::prelude::Strategy;
use serde::Serialize;

use super::member::Coverage;
use super::{Finding, Probe, Shape};
use crate::plugin::raw_config;
use crate::util::opaque_debug;
use crate::{BoxFuture, BoxPlugin, Context, IntoPlugin, Result, Service};

/// Starts a check of `plugin`. See the [module](super).
#[track_caller]
pub fn check_plugin<M>(plugin: impl IntoPlugin<M>) -> Check {
    check_plugins([plugin.located_here()])
}

/// Starts a check of several plugins, each mounted and disposed on its own, that may depend on one
/// another.
pub fn check_plugins(plugins: impl IntoIterator<Item = BoxPlugin>) -> Check {
    let plugins: Vec<_> = plugins.into_iter().collect();
    let setting = |name| std::env::var(name).ok().and_then(|number| number.trim().parse().ok());
    Check {
        shape: Shape { plugins: vec![None; plugins.len()], ..Shape::default() },
        coverage: plugins.iter().map(|_| Arc::default()).collect(),
        before_each: Vec::new(),
        plugins,
        dependencies: Vec::new(),
        actions: Vec::new(),
        invariants: Vec::new(),
        counters: Vec::new(),
        tolerated: Vec::new(),
        seed: 0,
        cases: 256,
        overrides: (setting("CORDIS_SEED"), setting("CORDIS_CASES")),
        ops: 24,
        patience: None,
        on_tokio: false,
    }
}

pub(super) type AsyncCheck = Arc<dyn Fn(Context) -> BoxFuture<'static, Result<()>> + Send + Sync>;

/// Provides a fake, and returns a way to tell whether anything still holds it.
pub(super) type MakeFake = Arc<dyn Fn(&Context, Probe) -> Result<IsHeld> + Send + Sync>;
pub(super) type IsHeld = Box<dyn Fn() -> bool + Send>;

pub(super) enum Dependency {
    Fake(&'static str, MakeFake),
    Real(BoxPlugin),
}

impl Dependency {
    pub(super) fn name(&self) -> &str {
        match self {
            Self::Fake(name, _) => name,
            Self::Real(plugin) => plugin.name(),
        }
    }
}

type Tolerance = Box<dyn Fn(&Finding) -> bool>;

/// A property test of plugins' lifecycles. Made by [`check_plugin`].
#[must_use = "nothing is checked until `run` is called"]
pub struct Check {
    pub(super) plugins: Vec<BoxPlugin>,
    pub(super) dependencies: Vec<Dependency>,
    pub(super) actions: Vec<(String, AsyncCheck)>,
    pub(super) invariants: Vec<(String, AsyncCheck)>,
    pub(super) counters: Vec<(String, Box<dyn Fn() -> usize>)>,
    pub(super) before_each: Vec<Box<dyn Fn()>>,
    pub(super) coverage: Vec<Arc<Coverage>>,
    tolerated: Vec<Tolerance>,
    pub(super) on_tokio: bool,
    patience: Option<Duration>,
    pub(super) shape: Shape,
    pub(super) seed: u64,
    pub(super) cases: u64,
    /// The seed and the number of cases from the environment, which win.
    pub(super) overrides: (Option<u64>, Option<u64>),
    pub(super) ops: usize,
}

opaque_debug!(Check);

fn async_check<Fut>(
    check: impl FnOnce(Context) -> Fut + Clone + Send + Sync + 'static,
) -> AsyncCheck
where
    Fut: Future<Output = Result<()>> + Send + 'static,
{
    Arc::new(move |ctx| {
        let check = check.clone();
        Box::pin(async { check(ctx).await })
    })
}

impl Check {
    /// Adds a plugin to those under test.
    #[track_caller]
    pub fn plugin<M>(mut self, plugin: impl IntoPlugin<M>) -> Self {
        self.plugins.push(plugin.located_here());
        self.shape.plugins.push(None);
        self.coverage.push(Arc::default());
        self
    }

    /// Draws the config of the plugin added last from `configs`, for its mounts and for updates.
    /// Config that the plugin refuses as invalid is no fault, unless it refuses all.
    pub fn config(mut self, configs: impl Strategy<Value: Serialize + Debug> + 'static) -> Self {
        let raw = configs.prop_map(|config| raw_config(config).unwrap_or_default());
        self.shape.plugins.last_mut().map(|slot| slot.insert(raw.boxed()));
        self
    }

    /// Provides `S` with a new value of `make` for each swap. Its [`Probe`] closes when that
    /// provider unloads, and by the end nothing may hold the value.
    pub fn fake<S: Service + ?Sized>(
        self,
        make: impl Fn(Probe) -> Arc<S> + Send + Sync + 'static,
    ) -> Self {
        let provide = move |ctx: &Context, probe| {
            let service = make(probe);
            let held: Weak<S> = Arc::downgrade(&service);
            ctx.provide(service)?;
            Ok(Box::new(move || held.strong_count() > 0) as IsHeld)
        };
        self.add_dependency(Dependency::Fake(S::NAME, Arc::new(provide)))
    }

    /// Mounts a real plugin for those under test to depend on. It is swapped and withdrawn as a
    /// fake is.
    #[track_caller]
    pub fn dependency<M>(self, plugin: impl IntoPlugin<M>) -> Self {
        self.add_dependency(Dependency::Real(plugin.located_here()))
    }

    /// Adds each of `plugins` as a [`dependency`](Self::dependency).
    pub fn dependencies(self, plugins: impl IntoIterator<Item = BoxPlugin>) -> Self {
        plugins.into_iter().map(Dependency::Real).fold(self, Self::add_dependency)
    }

    fn add_dependency(mut self, dependency: Dependency) -> Self {
        self.dependencies.push(dependency);
        self.shape.dependencies += 1;
        self
    }

    /// Something that users of the plugin do, such as dispatching an event or calling its service.
    /// It starts at random moments, also while the plugin is absent, and races with what follows.
    /// It must end, and its error or panic fails the check. To call a service across an `.await`, take
    /// it with [`Context::lease`], or it may close meanwhile.
    pub fn action<Fut>(
        mut self,
        name: impl Into<String>,
        action: impl FnOnce(Context) -> Fut + Clone + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output = Result<()>> + Send + 'static,
    {
        self.actions.push((name.into(), async_check(action)));
        self.shape.actions += 1;
        self
    }

    /// Something that holds whenever the kernel has settled, whether or not the plugin is active
    /// then. Its error or panic fails the check.
    pub fn invariant<Fut>(
        mut self,
        name: impl Into<String>,
        invariant: impl FnOnce(Context) -> Fut + Clone + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output = Result<()>> + Send + 'static,
    {
        self.invariants.push((name.into(), async_check(invariant)));
        self
    }

    /// A count of real resources, such as open sockets. Once everything has unloaded it must be
    /// no more than it was at the start.
    pub fn counter(mut self, name: impl Into<String>, count: impl Fn() -> usize + 'static) -> Self {
        self.counters.push((name.into(), Box::new(count)));
        self
    }

    /// Accepts the findings that pass `test`, such as an error that the plugin is meant to give, or a
    /// timer that a dependency starts for itself when it is first used.
    pub fn tolerate(mut self, test: impl Fn(&Finding) -> bool + 'static) -> Self {
        self.tolerated.push(Box::new(test));
        self
    }

    /// Calls `reset` before each case, to clear state that the plugin shares with the test.
    pub fn before_each(mut self, reset: impl Fn() + 'static) -> Self {
        self.before_each.push(Box::new(reset));
        self
    }

    /// Runs each case on a new single-threaded Tokio executor, for plugins that do real I/O. Tasks
    /// from `tokio::spawn` are counted too.
    ///
    /// Time is real, so waits are cut to a few milliseconds, and a seed repeats the operations but
    /// not their timing.
    #[cfg(feature = "tokio")]
    pub fn on_tokio(self) -> Self {
        Self { on_tokio: true, ..self }
    }

    /// The seed of the first case. The default is 0, and `CORDIS_SEED` overrides it.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How many cases to run. The default is 256, and `CORDIS_CASES` overrides it.
    pub fn cases(self, cases: u64) -> Self {
        Self { cases, ..self }
    }

    /// The most operations in a case, after its first mounts. The default is 24.
    pub fn ops(self, ops: usize) -> Self {
        Self { ops, ..self }
    }

    /// How long a setup, a disposer or a call may take before it counts as a hang. The default is
    /// five minutes of virtual time, or two seconds on Tokio.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self }
    }

    pub(super) fn deadline(&self) -> Duration {
        self.patience.unwrap_or(Duration::from_secs(if self.on_tokio { 2 } else { 300 }))
    }

    pub(super) fn tolerates(&self, finding: &Finding) -> bool {
        self.tolerated.iter().any(|test| test(finding))
    }
}
