//! One run of one case.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Poll;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::FutureExt;
use parking_lot::Mutex;
use serde_json::Value;

use super::check::{AsyncCheck, Dependency, IsHeld};
use super::probe::SharedEvidence;
use super::watched::{LiveTasks, Watched};
use super::{Case, Check, Finding, FindingKind, Op, Probe};
use crate::error::panic_message;
use crate::plugin::Setup;
use crate::{
    BoxFuture, BoxPlugin, Context, Fiber, FiberState, IntoPlugin, KernelError, Report, Result,
    Root, Runtime,
};

/// Real waits are no longer than this.
const LONGEST_REAL_WAIT: Duration = Duration::from_millis(3);

type Checked = Result<(), Finding>;

/// A plugin whose setup can be made to fail just as it ends, with all its effects in place.
struct Saboteur {
    inner: Arc<dyn Setup>,
    armed: Arc<AtomicBool>,
    evidence: SharedEvidence,
}

impl Setup for Saboteur {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn run(
        self: Arc<Self>,
        ctx: Context,
        config: &Value,
    ) -> Result<BoxFuture<'static, Result<()>>> {
        let setup = self.inner.clone().run(ctx, config)?;
        Ok(Box::pin(async move {
            setup.await?;
            if self.armed.swap(false, SeqCst) {
                self.evidence.lock().failure_injected = true;
                return Err("an injected failure of the setup".into());
            }
            Ok(())
        }))
    }
}

/// A plugin under test, or a dependency.
struct Member {
    plugin: BoxPlugin,
    fail_next_setup: Arc<AtomicBool>,
    /// Its latest mounting.
    fiber: Option<Fiber>,
    mounted: bool,
}

impl Member {
    fn new(mut plugin: BoxPlugin, evidence: &SharedEvidence) -> Self {
        let armed = Arc::<AtomicBool>::default();
        plugin.setup = plugin.setup.take().map(|inner| {
            Arc::new(Saboteur { inner, armed: armed.clone(), evidence: evidence.clone() }) as _
        });
        Self { plugin, fail_next_setup: armed, fiber: None, mounted: false }
    }

    fn live(&self) -> Option<&Fiber> {
        self.fiber.as_ref().filter(|_| self.mounted)
    }

    fn dispose(&mut self) {
        self.live().map(Fiber::dispose);
        self.mounted = false;
    }
}

/// The fakes made so far, each with its name.
type Fakes = Arc<Mutex<Vec<(&'static str, IsHeld)>>>;

struct World<'a> {
    check: &'a Check,
    root: Root,
    evidence: SharedEvidence,
    /// The plugins under test, and then the dependencies.
    members: Vec<Member>,
    actions: Vec<(usize, oneshot::Receiver<()>)>,
}

pub(super) async fn run(
    check: &Check,
    case: &Case,
    runtime: impl Runtime,
    other_tasks: &dyn Fn() -> usize,
) -> Checked {
    let (runtime, tasks) = Watched::new(runtime, case.schedule);
    let (evidence, fakes) = (SharedEvidence::default(), Fakes::default());
    let counts = || check.counters.iter().map(|(_, count)| count()).collect::<Vec<_>>();
    let counted = counts();
    let mut world = World::new(check, runtime.clone(), &evidence, &fakes);
    world.restore_dependencies().await?;
    let before = (world.effects(), tasks.lock().len(), other_tasks());

    for op in &case.ops {
        world.apply(op).await?;
        world.first_finding()?;
    }
    world.dispose_plugins().await?;
    let still_open = || evidence.lock().unclosed().map_or(Ok(()), Err);
    world.eventually(|| still_open().and_then(|()| world.no_new_effect(&before.0))).await?;
    world
        .eventually(|| no_new_task(&tasks, before.1, other_tasks().saturating_sub(before.2)))
        .await?;
    world.within("the shutdown", world.root.shutdown()).await?.ok();
    world.first_finding()?;

    let (patience, on_tokio) = (check.deadline(), check.on_tokio);
    drop(world);
    let released = || {
        no_new_task(&tasks, 0, other_tasks())?;
        same_counts(check, &counted, &counts())?;
        let held =
            fakes.lock().iter().find(|(_, is_held)| is_held()).map(|(name, _)| format!("`{name}`"));
        // Every context, fiber and effect handle holds the kernel, and that holds the runtime.
        match held.or((Arc::strong_count(&runtime) > 1).then(|| "a context or a handle".into())) {
            Some(what) => {
                let why = "look for a cycle of `Arc`s, or for state that outlives the plugin";
                let message = format!("{what} is still held after the kernel was dropped; {why}");
                Err(Finding::new(FindingKind::LeakedReference, message))
            }
            None => Ok(()),
        }
    };
    eventually(&*runtime, on_tokio.then_some(patience), released).await
}

/// Lets ready tasks finish, and then checks. In real time it tries again for a while.
async fn eventually(
    runtime: &dyn Runtime,
    real: Option<Duration>,
    check: impl Fn() -> Checked,
) -> Checked {
    let give_up = runtime.elapsed() + real.unwrap_or_default() / 20;
    while check().is_err() {
        runtime.sleep(Duration::from_nanos(1)).await;
        if runtime.elapsed() > give_up {
            return check();
        }
    }
    Ok(())
}

fn no_new_task(tasks: &LiveTasks, allowed: usize, others: usize) -> Checked {
    let tasks = tasks.lock();
    // The kernel's own tasks are those of effects, which a dependency may have.
    let kernel_source = file!().trim_end_matches("world.rs").trim_end_matches(['/', '\\']);
    let kernel_source = kernel_source.trim_end_matches("testing");
    let stray =
        tasks.iter().map(|(_, site)| site).find(|site| !site.file().starts_with(kernel_source));
    let site = match stray.or_else(|| tasks.iter().map(|(_, site)| site).next()) {
        Some(site) if tasks.len() > allowed => format!("at {site}"),
        _ if others > 0 => "on Tokio".to_owned(),
        _ => return Ok(()),
    };
    let message =
        format!("a task spawned {site} outlived its plugin; use `ctx.spawn` or a timer of `ctx`");
    Err(Finding::new(FindingKind::LeakedTask, message))
}

fn same_counts(check: &Check, before: &[usize], after: &[usize]) -> Checked {
    let mut counts = check.counters.iter().zip(before.iter().zip(after));
    counts.find(|(_, (before, after))| after > before).map_or(
        Ok(()),
        |((name, _), (before, after))| {
            let message = format!(
                "the count of `{name}` was {before} before the plugin, and is {after} after it"
            );
            Err(Finding::new(FindingKind::LeakedResource, message))
        },
    )
}

/// What a report says about the plugin, if anything.
fn judge(report: &Report, failure_injected: bool) -> Option<Finding> {
    let kind = match report.error.downcast_ref() {
        Some(KernelError::Overdue { .. } | KernelError::Deadlock) => FindingKind::Hang,
        Some(KernelError::Panicked(_)) => FindingKind::Error,
        Some(KernelError::Vetoed(why)) => match why.downcast_ref() {
            Some(KernelError::Panicked(_)) => FindingKind::Error,
            _ => return None,
        },
        Some(KernelError::Disposed | KernelError::Inactive | KernelError::InvalidConfig { .. }) => {
            return None;
        }
        _ if failure_injected => return None,
        _ => FindingKind::Error,
    };
    Some(Finding::new(kind, report))
}

impl<'a> World<'a> {
    fn new(
        check: &'a Check,
        runtime: Arc<dyn Runtime>,
        evidence: &SharedEvidence,
        fakes: &Fakes,
    ) -> Self {
        let (heard, tolerated) = (evidence.clone(), check.tolerated.clone());
        let sink = move |report: Report| {
            if !tolerated.iter().any(|test| test(&report)) {
                let mut evidence = heard.lock();
                let finding = judge(&report, evidence.failure_injected);
                evidence.findings.extend(finding);
            }
        };
        let root = Root::builder(runtime).on_report(sink).unload_deadline(check.deadline()).build();
        let dependencies = check.dependencies.iter().map(|dependency| match dependency {
            Dependency::Real(plugin) => plugin.clone(),
            Dependency::Fake(name, make) => {
                let (name, make, evidence, fakes) =
                    (*name, make.clone(), evidence.clone(), fakes.clone());
                let provide = move |ctx: Context| async move {
                    let probe = Probe::new(name, evidence);
                    let closing = probe.clone();
                    ctx.defer(move || closing.close());
                    let is_held = make(&ctx, probe)?;
                    fakes.lock().push((name, is_held));
                    Ok(())
                };
                provide.named(name)
            }
        });
        let plugins = check.plugins.iter().cloned().chain(dependencies);
        let members = plugins.map(|plugin| Member::new(plugin, evidence)).collect();
        Self { check, root, evidence: evidence.clone(), members, actions: Vec::new() }
    }

    fn first_finding(&self) -> Checked {
        self.evidence.lock().findings.first().cloned().map_or(Ok(()), Err)
    }

    /// Awaits `future`, which is a hang if it outlasts the kernel's own deadline.
    async fn within<F: IntoFuture>(&self, what: &str, future: F) -> Result<F::Output, Finding> {
        let limit = self.check.deadline() + self.check.deadline() / 10;
        let output = self.root.runtime().timeout(limit, future.into_future()).await;
        self.first_finding()?;
        output.ok_or_else(|| {
            let message =
                format!("{what} did not end in {limit:?}:\n\n{}", self.root.fiber().inspect());
            Finding::new(FindingKind::Hang, message)
        })
    }

    async fn eventually(&self, check: impl Fn() -> Checked) -> Checked {
        let real = self.check.on_tokio.then(|| self.check.deadline());
        eventually(&**self.root.runtime(), real, check).await
    }

    async fn restore_dependencies(&mut self) -> Checked {
        for index in self.check.plugins.len()..self.members.len() {
            self.mount(index, None).await?;
        }
        // A dependency may in turn wait for a plugin under test, so it need not be active yet.
        self.within("loading the dependencies", self.root.fiber().ready()).await?.ok();
        self.root.runtime().sleep(Duration::from_nanos(1)).await;
        Ok(())
    }

    /// Two mountings at once would only clash over their names, so it waits for the last to go.
    async fn mount(&mut self, index: usize, config: Option<&Value>) -> Checked {
        let Some(member) = self.members.get(index).filter(|member| !member.mounted) else {
            return Ok(());
        };
        if let Some(last) = &member.fiber {
            self.within("an unload", last.settled()).await?.ok();
        }
        let plugin =
            config.into_iter().fold(member.plugin.clone(), |plugin, config| plugin.config(config));
        let fiber = self.root.plugin(plugin);
        (self.members[index].fiber, self.members[index].mounted) = (Some(fiber), true);
        Ok(())
    }

    async fn swap(&mut self, index: usize) -> Checked {
        self.members.get(index).and_then(Member::live).map(Fiber::restart);
        self.mount(index, None).await
    }

    fn dispose(&mut self, index: usize) {
        self.members.get_mut(index).into_iter().for_each(Member::dispose);
    }

    fn arm(&self, index: usize) {
        self.members.get(index).inspect(|member| member.fail_next_setup.store(true, SeqCst));
    }

    async fn apply(&mut self, op: &Op) -> Checked {
        let first_dependency = self.check.plugins.len();
        let live = |index: &usize| self.members.get(*index).and_then(Member::live);
        match op {
            Op::Mount(index, config) => self.mount(*index, config.as_ref()).await?,
            Op::Dispose(index) => self.dispose(*index),
            Op::Restart(index) => drop(live(index).map(Fiber::restart)),
            Op::Update(index, config) => drop(live(index).map(|fiber| fiber.update(config))),
            Op::Withdraw(index) => self.dispose(first_dependency + index),
            Op::Swap(index) => self.swap(first_dependency + index).await?,
            Op::FailSetup(index) => self.arm(*index),
            Op::FailDependency(index) => {
                self.arm(first_dependency + index);
                self.swap(first_dependency + index).await?;
            }
            Op::FailCall(passing) => self.evidence.lock().failure_in = Some(*passing),
            Op::Act(index) => self.act(*index),
            Op::Yield(times) => yield_times(*times).await,
            Op::Wait(time) if self.check.on_tokio => {
                self.root.runtime().sleep(LONGEST_REAL_WAIT.min(*time)).await;
            }
            Op::Wait(time) => self.root.runtime().sleep(*time).await,
            Op::Settle => self.settle().await?,
        }
        Ok(())
    }

    fn act(&mut self, index: usize) {
        let Some((name, action)) = self.check.actions.get(index) else { return };
        let (done, ended) = oneshot::channel();
        let (outcome, evidence) = (self.call("action", name, action), self.evidence.clone());
        self.actions.push((index, ended));
        let mut action = Box::pin(async move {
            let finding = outcome.await.err();
            evidence.lock().findings.extend(finding);
            drop(done);
        });
        if (&mut action).now_or_never().is_none() {
            self.root.runtime().spawn(action);
        }
    }

    fn call(
        &self,
        kind: &str,
        name: &str,
        check: &AsyncCheck,
    ) -> impl Future<Output = Checked> + use<> {
        let which = format!("the {kind} `{name}`");
        AssertUnwindSafe(check(Context::clone(&self.root))).catch_unwind().map(move |outcome| {
            let why = match outcome {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(error)) => format!("failed: {error}"),
                Err(panic) => format!("panicked: {}", panic_message(&*panic)),
            };
            Err(Finding::new(FindingKind::Invariant, format!("{which} {why}")))
        })
    }

    async fn settle(&mut self) -> Checked {
        for (index, ended) in std::mem::take(&mut self.actions) {
            self.within(&format!("the action `{}`", self.check.actions[index].0), ended)
                .await?
                .ok();
        }
        let ready = self.within("a load or an unload", self.root.fiber().ready()).await?;
        let undisturbed = self.members.iter().all(|member| member.mounted)
            && !self.evidence.lock().failure_injected;
        // A failed setup was judged when it was reported, and what waits for it is not to blame.
        if let (true, Err(KernelError::NotReady(fibers))) = (undisturbed, &ready)
            && fibers.iter().all(|fiber| fiber.state == FiberState::Pending)
        {
            let advice = "give the check a `fake` or a `dependency` for what is missing";
            return Err(Finding::new(FindingKind::NotActive, format!("{}; {advice}", fibers[0])));
        }
        for (name, invariant) in &self.check.invariants {
            self.within(name, self.call("invariant", name, invariant)).await??;
        }
        Ok(())
    }

    async fn dispose_plugins(&mut self) -> Checked {
        self.members[..self.check.plugins.len()].iter_mut().for_each(Member::dispose);
        self.settle().await
    }

    /// The label and the line of every live effect but the root's own mountings, sorted.
    fn effects(&self) -> Vec<String> {
        let own: Vec<_> = self.members.iter().filter_map(|member| member.fiber.as_ref()).collect();
        let mut effects: Vec<_> = self.root.fiber().effects();
        let mut found = Vec::new();
        while let Some(effect) = effects.pop() {
            effects.extend(effect.child.iter().flat_map(Fiber::effects).chain(effect.adopted));
            if effect.child.is_none_or(|child| !own.contains(&&child)) {
                found.push(format!(
                    "the {} `{}`, registered at {},",
                    effect.kind, effect.label, effect.location
                ));
            }
        }
        found.sort();
        found
    }

    fn no_new_effect(&self, before: &[String]) -> Checked {
        let mut before = before.to_vec();
        let mut left = self.effects().into_iter();
        let is_new =
            |effect: &String| before.binary_search(effect).map(|at| before.remove(at)).is_err();
        left.find(is_new).map_or(Ok(()), |effect| {
            let message = format!(
                "{effect} outlived its plugin; register it through the plugin's own context"
            );
            Err(Finding::new(FindingKind::LeakedEffect, message))
        })
    }
}

async fn yield_times(mut times: u8) {
    std::future::poll_fn(|cx| {
        let Some(left) = times.checked_sub(1) else { return Poll::Ready(()) };
        times = left;
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
