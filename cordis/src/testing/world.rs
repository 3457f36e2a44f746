//! The kernel of one case, and the operations on it.

use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::FutureExt;
use parking_lot::Mutex;
use serde_json::Value;

use super::check::{AsyncCheck, Dependency, IsHeld};
use super::member::Member;
use super::probe::{INJECTED, SharedEvidence};
use super::watched::Watched;
use super::{Check, Finding, FindingKind, Op, Probe};
use crate::error::panic_message;
use crate::{Context, Fiber, FiberState, IntoPlugin, KernelError, Report, Result, Root};

/// Real waits are no longer than this.
const LONGEST_REAL_WAIT: Duration = Duration::from_millis(3);

type Checked = Result<(), Finding>;

/// The fakes made so far, each with its name.
pub(super) type Fakes = Arc<Mutex<Vec<(&'static str, IsHeld)>>>;

pub(super) struct World<'a> {
    check: &'a Check,
    root: Root,
    runtime: Arc<Watched>,
    evidence: SharedEvidence,
    /// The plugins under test, and then the dependencies.
    members: Vec<Member>,
    actions: Vec<(usize, oneshot::Receiver<()>)>,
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
        _ if failure_injected || report.error.to_string().contains(INJECTED) => return None,
        _ => FindingKind::Error,
    };
    Some(Finding::new(kind, report))
}

impl<'a> World<'a> {
    /// A kernel with the dependencies mounted.
    pub(super) async fn start(
        check: &'a Check,
        runtime: Arc<Watched>,
        evidence: &SharedEvidence,
        fakes: &Fakes,
    ) -> Result<Self, Finding> {
        let heard = evidence.clone();
        let sink = move |report: Report| {
            let failure_injected = heard.lock().failure_injected;
            let finding = judge(&report, failure_injected);
            heard.lock().findings.extend(finding);
        };
        let root = Root::builder(runtime.clone())
            .on_report(sink)
            .unload_deadline(check.deadline())
            .build();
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
        let plugins = check.plugins.iter().cloned().zip(check.coverage.iter().cloned());
        let plugins = plugins.chain(dependencies.map(|plugin| (plugin, Arc::default())));
        let members =
            plugins.map(|(plugin, coverage)| Member::new(plugin, coverage, evidence)).collect();
        let mut world =
            Self { check, root, runtime, evidence: evidence.clone(), members, actions: Vec::new() };
        for index in check.plugins.len()..world.members.len() {
            world.mount(index, None).await?;
        }
        // A dependency may in turn wait for a plugin under test, so it need not be active yet.
        world.quiesce().await?.ok();
        Ok(world)
    }

    fn first_finding(&self) -> Checked {
        let findings = std::mem::take(&mut self.evidence.lock().findings);
        findings.into_iter().find(|finding| !self.check.tolerates(finding)).map_or(Ok(()), Err)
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

    /// Two mountings at once would only clash over their names, so it waits for the last to go.
    async fn mount(&mut self, index: usize, config: Option<&Value>) -> Checked {
        let Some(member) = self.members.get(index).filter(|member| !member.mounted) else {
            return Ok(());
        };
        if let Some(last) = &member.fiber {
            self.within("an unload", last.settled()).await?.ok();
        }
        let member = &mut self.members[index];
        if let Some(config) = config {
            member.plugin = member.plugin.clone().config(config);
        }
        (member.fiber, member.mounted) = (Some(self.root.plugin(member.plugin.clone())), true);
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

    pub(super) async fn apply(&mut self, op: &Op) -> Checked {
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
            Op::Yield(times) => {
                for _ in 0..*times {
                    self.root.runtime().yield_now().await;
                }
            }
            Op::Wait(time) => self.wait(*time).await,
            Op::WaitForTimer(number) => {
                let due = self.runtime.until_timer(usize::from(*number)).unwrap_or_default();
                self.wait(due + Duration::from_nanos(1)).await;
            }
            Op::Recover => self.recover().await?,
            Op::Settle => self.settle().await?,
        }
        self.first_finding()
    }

    async fn wait(&self, time: Duration) {
        let time = if self.check.on_tokio { time.min(LONGEST_REAL_WAIT) } else { time };
        self.root.runtime().sleep(time).await;
    }

    async fn recover(&mut self) -> Checked {
        self.members.iter().for_each(|member| member.fail_next_setup.store(false, SeqCst));
        self.evidence.lock().failure_in = None;
        self.quiesce().await?.ok();
        self.wait(Duration::from_nanos(1)).await;
        self.evidence.lock().failure_injected = false;
        for index in 0..self.members.len() {
            let fibers = self.members[index].live().map(|fiber| fiber.inspect().fibers);
            if fibers
                .is_none_or(|all| all.iter().any(|it| it.diagnosis.state == FiberState::Failed))
            {
                self.swap(index).await?;
            }
        }
        self.settle().await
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

    /// Waits for the actions, and then for every fiber to settle. Says whether all are active.
    async fn quiesce(&mut self) -> Result<Result<(), KernelError>, Finding> {
        for (index, ended) in std::mem::take(&mut self.actions) {
            let action = format!("the action `{}`", self.check.actions[index].0);
            self.within(&action, ended).await?.ok();
        }
        self.within("a load or an unload", self.root.fiber().ready()).await
    }

    async fn settle(&mut self) -> Checked {
        let ready = self.quiesce().await?;
        let undisturbed = self.members.iter().all(|member| member.mounted)
            && !self.evidence.lock().failure_injected;
        // A failed setup was judged when it was reported, and what waits for it is not to blame.
        if let (true, Err(KernelError::NotReady(fibers))) = (undisturbed, &ready)
            && fibers.iter().all(|fiber| fiber.state == FiberState::Pending)
        {
            let advice = "give the check a `fake` or a `dependency` for what is missing";
            let finding = Finding::new(FindingKind::NotActive, format!("{}; {advice}", fibers[0]));
            self.evidence.lock().findings.push(finding);
        }
        for (name, invariant) in &self.check.invariants {
            let broken = self.within(name, self.call("invariant", name, invariant)).await?.err();
            self.evidence.lock().findings.extend(broken);
        }
        self.first_finding()
    }

    pub(super) async fn dispose_and_settle(&mut self, plugins: Range<usize>) -> Checked {
        plugins.for_each(|index| self.dispose(index));
        self.settle().await
    }

    pub(super) async fn shut_down(self) -> Checked {
        self.within("the shutdown", self.root.shutdown()).await.map(drop)
    }

    /// Every live effect but the check's own mountings, each as the finding that it would be.
    pub(super) fn effects(&self) -> Vec<Finding> {
        let own: Vec<_> = self.members.iter().filter_map(|member| member.fiber.as_ref()).collect();
        let (mut effects, mut found) = (self.root.fiber().effects(), Vec::new());
        while let Some(effect) = effects.pop() {
            effects.extend(effect.child.iter().flat_map(Fiber::effects).chain(effect.adopted));
            if effect.child.is_none_or(|child| !own.contains(&&child)) {
                let message = format!(
                    "the {} `{}`, registered at {}, outlived its plugin; \
                     register it through the plugin's own context",
                    effect.kind, effect.label, effect.location
                );
                found.push(Finding::new(FindingKind::LeakedEffect, message));
            }
        }
        found
    }
}
