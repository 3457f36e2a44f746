use std::fmt;

use super::Case;

/// What kind of fault a check found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FindingKind {
    /// A listener, a service or another effect outlived the plugin.
    LeakedEffect,
    /// A task outlived the plugin.
    LeakedTask,
    /// A [`Probe`](super::Probe) was never closed, or a counter did not come back.
    LeakedResource,
    /// A dependency or a context is still held after everything was dropped, as by a cycle of `Arc`s.
    LeakedReference,
    /// A probe was touched after it had closed.
    UseAfterClose,
    /// A setup, a disposer, a call or an action did not end.
    Hang,
    /// Code panicked, or failed although no failure was injected.
    Error,
    /// With every dependency there and no failure injected, a plugin is not active.
    NotActive,
    /// One of the author's invariants or actions failed.
    Invariant,
}

/// One fault, in one run of a [`Case`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Finding {
    /// Its kind.
    pub kind: FindingKind,
    /// What went wrong and, where that is known, on which line.
    pub message: String,
}

impl Finding {
    pub(super) fn new(kind: FindingKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }
}

/// A failed check: what it found, and a shortest case that shows it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Counterexample {
    /// The fault.
    pub finding: Finding,
    /// The shrunk case, for [`Check::run_case`](super::Check::run_case).
    pub case: Case,
    /// Its operations, in words.
    pub steps: Vec<String>,
    /// Given to [`Check::seed`](super::Check::seed), it makes the same case the first.
    pub seed: u64,
    /// Why the steps may not show the fault again, if they may not.
    pub caveat: Option<&'static str>,
}

impl fmt::Display for Counterexample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n\nIt takes these steps:", self.finding)?;
        let last = "dispose everything".to_owned();
        for (number, step) in (1..).zip(self.steps.iter().chain([&last])) {
            writeln!(f, "  {number}. {step}")?;
        }
        self.caveat.iter().try_for_each(|caveat| writeln!(f, "\n{caveat}"))?;
        write!(f, "\nReplay it with `.seed({0})`, or CORDIS_SEED={0}.", self.seed)
    }
}

impl std::error::Error for Counterexample {}
