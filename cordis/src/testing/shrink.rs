//! From a failing case to a short one that fails in the same way.

use std::cell::Cell;
use std::sync::Once;

use proptest::strategy::ValueTree;

use super::{Case, Finding, Op};

/// Bounds the work, since a run on a real executor takes real time.
const MAX_RUNS: u32 = 4_000;

/// A removal changes what a schedule's seed means, so a race gets this many fresh tries.
const SCHEDULES: u64 = 6;

pub(super) struct Shrinker<F> {
    pub(super) case: Case,
    pub(super) finding: Finding,
    run: F,
    runs_left: u32,
}

impl<F: Fn(&Case) -> Result<(), Finding>> Shrinker<F> {
    pub(super) fn new(case: Case, finding: Finding, run: F, is_costly: bool) -> Self {
        Self { case, finding, run, runs_left: if is_costly { MAX_RUNS / 50 } else { MAX_RUNS } }
    }

    /// Takes `case` if it fails with the same kind of finding.
    fn accepts(&mut self, case: Case) -> bool {
        let Some(left) = self.runs_left.checked_sub(1) else { return false };
        self.runs_left = left;
        let finding = (self.run)(&case).err().filter(|finding| finding.kind == self.finding.kind);
        finding.map(|finding| (self.case, self.finding) = (case, finding)).is_some()
    }

    /// Drops operations and simplifies their values, as far as their strategies can.
    pub(super) fn simplify(&mut self, mut tree: impl ValueTree<Value = Case>) {
        let reserve = self.runs_left / 2;
        let mut more = tree.simplify();
        while more && self.runs_left > reserve {
            more = if self.accepts(tree.current()) { tree.simplify() } else { tree.complicate() };
        }
    }

    /// Removes one operation or two, or puts one in the place of two, until none of that helps.
    pub(super) fn shorten(&mut self) {
        while shorter(&self.case.ops).into_iter().any(|ops| self.accepts_on_some_schedule(&ops)) {}
    }

    fn accepts_on_some_schedule(&mut self, ops: &[Op]) -> bool {
        let mut schedules = [self.case.schedule].into_iter().chain(0..SCHEDULES);
        schedules.any(|schedule| self.accepts(Case { ops: ops.to_vec(), schedule }))
    }
}

fn shorter(ops: &[Op]) -> Vec<Vec<Op>> {
    let without = |at: usize| [&ops[..at], &ops[at + 1..]].concat();
    let mut candidates: Vec<_> = (0..ops.len()).map(without).collect();
    for second in 1..ops.len() {
        for first in 0..second {
            let merged = match (&ops[first], &ops[second]) {
                (Op::Mount(a, _), Op::Update(b, config)) if a == b => {
                    Some(Op::Mount(*a, Some(config.clone())))
                }
                (Op::Dispose(a), Op::Mount(b, _)) if a == b => Some(Op::Restart(*a)),
                _ => None,
            };
            for replacement in [None, Some(Op::Settle)].into_iter().chain(merged.map(Some)) {
                let mut candidate = without(second);
                candidate.splice(first..=first, replacement);
                candidates.push(candidate);
            }
        }
    }
    candidates
}

/// Runs `work` without printing this thread's panics. The first run has printed the one that counts,
/// and shrinking would repeat it hundreds of times.
pub(super) fn quietly<R>(work: impl FnOnce() -> R) -> R {
    thread_local!(static QUIET: Cell<bool> = const { Cell::new(false) });
    static WRAP_HOOK: Once = Once::new();
    WRAP_HOOK.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !QUIET.get() {
                print(panic);
            }
        }));
    });
    QUIET.set(true);
    let result = work();
    QUIET.set(false);
    result
}
