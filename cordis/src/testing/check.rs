use std::fmt::Debug;
use std::sync::{Arc, Weak};
use std::time::Duration;

use proptest::prelude::Strategy;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use serde::Serialize;

use super::shrink::{Shrinker, quietly};
use super::simulator::Random;
use super::{Case, Counterexample, Finding, FindingKind, Op, Probe, Shape, Simulator, world};
use crate::plugin::raw_config;
use crate::util::opaque_debug;
use crate::{BoxFuture, BoxPlugin, Context, Error, IntoPlugin, Report, Result, Service};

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

type Tolerance = Arc<dyn Fn(&Report) -> bool + Send + Sync>;

/// A property test of plugins' lifecycles. Made by [`check_plugin`].
#[must_use = "nothing is checked until `run` is called"]
pub struct Check {
    pub(super) plugins: Vec<BoxPlugin>,
    pub(super) dependencies: Vec<Dependency>,
    pub(super) actions: Vec<(String, AsyncCheck)>,
    pub(super) invariants: Vec<(String, AsyncCheck)>,
    pub(super) counters: Vec<(String, Box<dyn Fn() -> usize>)>,
    pub(super) tolerated: Vec<Tolerance>,
    pub(super) on_tokio: bool,
    patience: Option<Duration>,
    shape: Shape,
    seed: u64,
    cases: u64,
    /// The seed and the number of cases from the environment, which win.
    overrides: (Option<u64>, Option<u64>),
    ops: usize,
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
        self
    }

    /// Draws the config of the plugin added last from `configs`, for its mounts and for updates.
    /// Config that the plugin refuses as invalid is no fault.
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
    /// It must end, and its error or panic fails the check.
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

    /// Accepts the reports that pass `test`. Otherwise any error fails the check, unless it follows
    /// an injected failure, refuses a config, or says that its plugin is unloading.
    pub fn tolerate(mut self, test: impl Fn(&Report) -> bool + Send + Sync + 'static) -> Self {
        self.tolerated.push(Arc::new(test));
        self
    }

    /// Runs each case on a new single-threaded Tokio executor, for plugins that do real I/O. Tasks
    /// from `tokio::spawn` are counted too.
    ///
    /// Time is real, so waits are cut to a few milliseconds, and a seed repeats the operations but
    /// not their timing. Call [`run`](Self::run) from a plain `#[test]`.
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

    /// Runs the check.
    ///
    /// # Panics
    /// If it finds a fault, with the [`Counterexample`] as the message.
    #[track_caller]
    pub fn run(self) {
        if let Err(counterexample) = self.try_run() {
            panic!("{counterexample}");
        }
    }

    /// Runs the check.
    ///
    /// # Errors
    /// The first fault that it finds, shrunk.
    pub fn try_run(&self) -> Result<(), Box<Counterexample>> {
        let (first, cases) =
            (self.overrides.0.unwrap_or(self.seed), self.overrides.1.unwrap_or(self.cases));
        let strategy = self.strategy();
        for seed in (0..cases).map(|number| first.wrapping_add(number)) {
            let mut random = Random(seed);
            let bytes = [random.next(), random.next()].map(u64::to_le_bytes).concat();
            let rng = TestRng::from_seed(RngAlgorithm::XorShift, &bytes);
            let tree = strategy.new_tree(&mut TestRunner::new_with_rng(Config::default(), rng));
            let tree = tree.map_err(|why| {
                let finding =
                    Finding::new(FindingKind::Error, format!("a config strategy gave up: {why}"));
                self.counterexample(Case { ops: Vec::new(), schedule: 0 }, finding, seed)
            })?;
            let case = tree.current();
            if let Err(finding) = self.run_case(&case) {
                let mut shrinker =
                    Shrinker::new(case, finding, |case| self.run_case(case), self.on_tokio);
                quietly(|| {
                    shrinker.simplify(tree);
                    shrinker.shorten();
                });
                return Err(self.counterexample(shrinker.case, shrinker.finding, seed));
            }
        }
        Ok(())
    }

    fn counterexample(&self, case: Case, finding: Finding, seed: u64) -> Box<Counterexample> {
        let steps = case.ops.iter().map(|op| self.describe(op)).collect();
        Box::new(Counterexample { finding, case, steps, seed })
    }

    /// The cases of this check, for a property test of your own around [`run_case`](Self::run_case).
    pub fn strategy(&self) -> impl Strategy<Value = Case> + use<> {
        self.shape.case(self.ops)
    }

    /// Runs one case in a kernel of its own, such as a shrunk one that is kept as a regression test.
    ///
    /// # Errors
    /// The first fault that it shows.
    pub fn run_case(&self, case: &Case) -> Result<(), Finding> {
        let panicked =
            |panic: Error| Err(Finding::new(FindingKind::Error, format!("a task {panic}")));
        Error::catch(|| Ok(self.execute(case))).unwrap_or_else(panicked)
    }

    fn execute(&self, case: &Case) -> Result<(), Finding> {
        #[cfg(feature = "tokio")]
        if self.on_tokio {
            let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let tokio = tokio.map_err(|error| Finding::new(FindingKind::Error, error))?;
            let (runtime, metrics) =
                (crate::TokioRuntime::new(tokio.handle().clone()), tokio.metrics());
            return tokio.block_on(world::run(self, case, runtime, &|| metrics.num_alive_tasks()));
        }
        let simulator = Simulator::new(case.schedule);
        let run = simulator.block_on(world::run(self, case, simulator.runtime(), &|| 0));
        run.unwrap_or_else(|stalled| Err(Finding::new(FindingKind::Hang, stalled)))
    }

    fn describe(&self, op: &Op) -> String {
        let plugin = |index: &usize| self.plugins.get(*index).map_or("?", BoxPlugin::name);
        let dependency =
            |index: &usize| self.dependencies.get(*index).map_or("?", Dependency::name);
        match op {
            Op::Mount(index, None) => format!("mount `{}`", plugin(index)),
            Op::Mount(index, Some(config)) => format!("mount `{}` with {config}", plugin(index)),
            Op::Dispose(index) => format!("dispose `{}`", plugin(index)),
            Op::Restart(index) => format!("restart `{}`", plugin(index)),
            Op::Update(index, config) => format!("update `{}` to {config}", plugin(index)),
            Op::Withdraw(index) => format!("withdraw `{}`", dependency(index)),
            Op::Swap(index) => format!("swap `{}`", dependency(index)),
            Op::FailSetup(index) => format!("make the next setup of `{}` fail", plugin(index)),
            Op::FailDependency(index) => format!("swap `{}` for one that fails", dependency(index)),
            Op::FailCall(passing) => format!("make a fake fail, after {passing} more calls"),
            Op::Act(index) => {
                format!("start `{}`", self.actions.get(*index).map_or("?", |act| &act.0))
            }
            Op::Yield(times) => format!("let other tasks run, {times}×"),
            Op::Wait(time) => format!("wait {time:?}"),
            Op::Settle => "let everything settle".to_owned(),
        }
    }
}
