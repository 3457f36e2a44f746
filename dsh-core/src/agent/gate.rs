//! Keeping agents' work out of the gap in which plugins are swapped.

#![cfg_attr(not(feature = "loader"), allow(dead_code, reason = "only a loader closes it"))]

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

use event_listener::Event;
use futures_util::future::select;

/// Work passes while it is open. An update closes it, and waits for what has passed.
#[derive(Default)]
pub(crate) struct Gate {
    used: AtomicBool,
    closed: AtomicBool,
    /// Odd while plugins are being swapped, which begins after the wait.
    swaps: AtomicU64,
    passed: AtomicUsize,
    changed: Event,
}

pub(crate) struct Pass(Option<Arc<Gate>>);

impl Drop for Pass {
    fn drop(&mut self) {
        if let Some(gate) = &self.0
            && gate.passed.fetch_sub(1, SeqCst) == 1
            && !gate.is_open()
        {
            gate.changed.notify(usize::MAX);
        }
    }
}

impl Gate {
    pub(crate) fn is_used(&self) -> bool {
        self.used.load(SeqCst)
    }

    fn is_open(&self) -> bool {
        !self.closed.load(SeqCst)
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.swaps.load(SeqCst)
    }

    /// Whether no plugin was being swapped at any time since `epoch`.
    pub(crate) fn stayed_open(&self, epoch: u64) -> bool {
        epoch.is_multiple_of(2) && self.epoch() == epoch
    }

    /// Waits until no plugin is being swapped, and returns the epoch then.
    pub(crate) async fn steady(&self) -> u64 {
        self.until(|| self.epoch().is_multiple_of(2)).await;
        self.epoch()
    }

    pub(crate) fn try_pass(self: &Arc<Self>) -> Option<Pass> {
        if !self.is_used() {
            return Some(Pass(None));
        }
        self.passed.fetch_add(1, SeqCst);
        let pass = Pass(Some(self.clone()));
        self.is_open().then_some(pass)
    }

    pub(crate) async fn pass(self: &Arc<Self>) -> Pass {
        loop {
            if let Some(pass) = self.try_pass() {
                return pass;
            }
            self.until(|| self.is_open()).await;
        }
    }

    /// Closes it, and waits for what has passed, or for `patience`.
    pub(crate) async fn close(&self, patience: impl Future) {
        self.closed.store(true, SeqCst);
        select(pin!(self.until(|| self.passed.load(SeqCst) == 0)), pin!(patience)).await;
        self.swaps.fetch_or(1, SeqCst);
    }

    pub(crate) fn open(&self) {
        self.swaps.fetch_add(self.epoch() % 2, SeqCst);
        self.used.store(true, SeqCst);
        self.closed.store(false, SeqCst);
        self.changed.notify(usize::MAX);
    }

    async fn until(&self, holds: impl Fn() -> bool) {
        loop {
            let changed = self.changed.listen();
            if holds() {
                return;
            }
            changed.await;
        }
    }
}
