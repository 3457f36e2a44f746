//! From a failing case to a short one that fails in the same way.

use proptest::strategy::ValueTree;

use super::{Case, Finding};

/// Bounds the work, since a run on a real executor takes real time.
const MAX_RUNS: u32 = 2_000;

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
        Self { case, finding, run, runs_left: if is_costly { MAX_RUNS / 25 } else { MAX_RUNS } }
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

    /// Removes operations until no one of them, and no two, can go.
    pub(super) fn shorten(&mut self) {
        loop {
            let len = self.case.ops.len();
            let singles = (0..len).map(|at| (at, at));
            let pairs =
                (0..len).flat_map(|first| (first + 1..len).map(move |second| (first, second)));
            if !singles.chain(pairs).any(|(first, second)| self.accepts_without(first, second)) {
                return;
            }
        }
    }

    fn accepts_without(&mut self, first: usize, second: usize) -> bool {
        let mut ops = self.case.ops.clone();
        ops.remove(second);
        if first != second {
            ops.remove(first);
        }
        let mut schedules = [self.case.schedule].into_iter().chain(0..SCHEDULES);
        schedules.any(|schedule| self.accepts(Case { ops: ops.clone(), schedule }))
    }
}
