//! Running a check: drawing cases, judging each, and shrinking the first that fails.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use proptest::prelude::Strategy;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::shrink::{Shrinker, quietly};
use super::simulator::Random;
use super::{Case, Check, Counterexample, Finding, FindingKind, Op, Simulator, leaks};
use crate::Error;

const CARRIES_OVER: &str = "\
A case that passed before fails now, so state carries over from case to case, and these steps could \
not be shrunk. Clear that state in `.before_each(…)`.";

const UNSTABLE: &str = "\
These steps don't fail every time. Look for randomness that isn't the runtime's, such as the order of \
a `HashMap` or `tokio::select!` without `biased;`.";

impl Check {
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
        let first = self.overrides.0.unwrap_or(self.seed);
        let nothing = || Case { ops: Vec::new(), schedule: 0 };
        let (strategy, mut passed) = (self.strategy(), Vec::new());
        for seed in (0..self.overrides.1.unwrap_or(self.cases)).map(|n| first.wrapping_add(n)) {
            let mut random = Random(seed);
            let bytes = [random.next(), random.next()].map(u64::to_le_bytes).concat();
            let rng = TestRng::from_seed(RngAlgorithm::XorShift, &bytes);
            let tree = strategy.new_tree(&mut TestRunner::new_with_rng(Config::default(), rng));
            let tree = tree.map_err(|why| {
                let finding =
                    Finding::new(FindingKind::Error, format!("a config strategy gave up: {why}"));
                self.counterexample(nothing(), finding, seed, None)
            })?;
            match self.run_case(&tree.current()) {
                Ok(()) => passed.push(tree.current()),
                Err(finding) => return Err(quietly(|| self.explain(tree, finding, seed, &passed))),
            }
        }
        // Refusing some configs is right, but a plugin that refused them all was never tested.
        let untested = self.plugins.iter().zip(&self.coverage).find_map(|(plugin, coverage)| {
            let refusal = coverage.refusal.lock().clone().filter(|_| !coverage.ran.load(SeqCst))?;
            let message =
                format!("`{}` never ran: {refusal}; give it a valid `.config(…)`", plugin.name());
            Some(Finding::new(FindingKind::NotActive, message))
        });
        untested.map_or(Ok(()), |finding| Err(self.counterexample(nothing(), finding, first, None)))
    }

    fn explain(
        &self,
        tree: impl ValueTree<Value = Case>,
        finding: Finding,
        seed: u64,
        passed: &[Case],
    ) -> Box<Counterexample> {
        if passed.iter().rev().take(3).any(|case| self.run_case(case).is_err()) && !self.on_tokio {
            return self.counterexample(tree.current(), finding, seed, Some(CARRIES_OVER));
        }
        let mut shrinker =
            Shrinker::new(tree.current(), finding, |case| self.run_case(case), self.on_tokio);
        shrinker.simplify(tree);
        shrinker.shorten();
        let unstable = !self.on_tokio && (0..8).any(|_| self.run_case(&shrinker.case).is_ok());
        self.counterexample(shrinker.case, shrinker.finding, seed, unstable.then_some(UNSTABLE))
    }

    fn counterexample(
        &self,
        case: Case,
        finding: Finding,
        seed: u64,
        caveat: Option<&'static str>,
    ) -> Box<Counterexample> {
        let steps = case.ops.iter().map(|op| self.describe(op)).collect();
        Box::new(Counterexample { finding, case, steps, seed, caveat })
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
        // One plugin goes first, so that what it left with the others is seen.
        let subject =
            (case.schedule / 2).checked_rem(self.plugins.len() as u64).unwrap_or(0) as usize;
        let mut suspects = self.execute(case, subject)?;

        // What is there without the subject too is not its own. Without it a failure may hit someone
        // else, and less time may pass, so there are two such runs.
        let others =
            case.ops.iter().filter(|op| !matches!(op, Op::Mount(index, _) if *index == subject));
        let is_failure =
            |op: &&Op| matches!(op, Op::FailSetup(_) | Op::FailDependency(_) | Op::FailCall(_));
        let calm = others.clone().filter(|op| !is_failure(op)).cloned();
        for ops in
            [others.cloned().collect(), calm.chain([Op::Wait(Duration::from_secs(120))]).collect()]
        {
            if !suspects.is_empty() {
                let control = self.execute(&Case { ops, schedule: case.schedule }, subject);
                suspects = leaks::without(suspects, &control.unwrap_or_default());
            }
        }
        leaks::first(suspects)
    }

    fn execute(&self, case: &Case, subject: usize) -> Result<Vec<Finding>, Finding> {
        self.before_each.iter().for_each(|reset| reset());
        let panicked =
            |panic: Error| Err(Finding::new(FindingKind::Error, format!("a task {panic}")));
        let mut outcome =
            Error::catch(|| Ok(self.on_executor(case, subject))).unwrap_or_else(panicked);
        if let Err(finding) = &mut outcome
            && finding.message.contains("Tokio 1.x runtime")
        {
            finding.message += "; a plugin that uses Tokio is checked with `.on_tokio()`";
        }
        outcome
    }

    fn on_executor(&self, case: &Case, subject: usize) -> Result<Vec<Finding>, Finding> {
        #[cfg(feature = "tokio")]
        {
            // Tokio's timers and tasks would go to that executor, out of the check's sight.
            if tokio::runtime::Handle::try_current().is_ok() {
                let message = "a check brings its own executor; run it in a plain `#[test]`";
                return Err(Finding::new(FindingKind::Error, message));
            }
            if self.on_tokio {
                let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build();
                let tokio = tokio.map_err(|error| Finding::new(FindingKind::Error, error))?;
                let (runtime, metrics) =
                    (crate::TokioRuntime::new(tokio.handle().clone()), tokio.metrics());
                return tokio.block_on(leaks::run(self, case, subject, runtime, &|| {
                    metrics.num_alive_tasks()
                }));
            }
        }
        let simulator = Simulator::new(case.schedule);
        let run = simulator.block_on(leaks::run(self, case, subject, simulator.runtime(), &|| 0));
        run.unwrap_or_else(|stalled| Err(Finding::new(FindingKind::Hang, stalled)))
    }

    fn describe(&self, op: &Op) -> String {
        let plugin = |index: &usize| self.plugins.get(*index).map_or("?", crate::BoxPlugin::name);
        let dependency = |index: &usize| {
            self.dependencies.get(*index).map_or("?", super::check::Dependency::name)
        };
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
            Op::WaitForTimer(_) => "wait for a timer".to_owned(),
            Op::Recover => {
                "stop injecting failures, and bring back what failed or is missing".to_owned()
            }
            Op::Settle => "let everything settle".to_owned(),
        }
    }
}
