//! One run of a plugin's setup, and the list of effects that it owns.

use std::borrow::Cow;
use std::mem;
use std::panic::Location;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_channel::oneshot::Receiver;
use smallvec::{SmallVec, smallvec};

use super::{FiberId, Job, Kernel, Node, driver};
use crate::event::Mode;
use crate::lease::Registration;
use crate::service::{Provision, Slot};
use crate::sync::{AtomicU8, Mutex, Ordering::SeqCst};
use crate::util::{Ledger, Waiters};
use crate::{BoxFuture, Result};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Live,
    /// To be undone, but still taking registrations.
    Stale,
    Unloading,
    Ended,
}

/// What is left to do after a disposer's synchronous part.
pub(crate) type Undone = Result<Option<BoxFuture<'static, Result<()>>>>;

/// How to undo an effect.
pub(crate) enum Undo {
    Call(Box<dyn FnOnce() -> Undone + Send>),
    /// Hide it, then wait for the calls in flight.
    Leased(Arc<dyn Registration>),
    Service(Arc<Provision>),
    Child(FiberId),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Custom,
    /// With its event's name and mode, and its priority.
    Listener(&'static &'static str, Mode, i32),
    /// An entry of a registry.
    Entry,
    Task,
    Timer,
    /// With the id of its provision.
    Service(u64),
    Plugin(FiberId),
}

pub(crate) struct Entry {
    pub(crate) kind: Kind,
    pub(crate) label: Cow<'static, str>,
    pub(crate) location: &'static Location<'static>,
    /// `None` while its body or its disposer runs.
    pub(crate) undo: Option<Undo>,
    /// The effect that undoes this one, or 0.
    pub(crate) adopter: u64,
}

#[derive(Default)]
pub(crate) struct Effects {
    pub(crate) entries: Ledger<Entry>,
    /// Woken when an entry goes or the phase changes.
    pub(crate) waiters: Waiters<()>,
    pub(super) unwinding: Unwinding,
    /// How often the load has become live again, which only the root's does.
    pub(crate) revivals: u64,
}

impl Effects {
    /// Whether the effect `id` is `outer`, or was adopted by it, directly or not.
    pub(crate) fn is_within(&mut self, id: u64, outer: u64) -> bool {
        let adopter = |id: &u64| self.entries.get_mut(*id).map(|entry| entry.adopter);
        std::iter::successors(Some(id), adopter).any(|id| id == outer)
    }
}

#[derive(Default)]
pub(super) struct Unwinding {
    pub(super) begun: bool,
    /// Stopped at an entry that is busy.
    pub(super) parked: bool,
    /// When calls in flight are cancelled, by the runtime's clock.
    pub(super) deadline: Option<Duration>,
}

/// Weak, because contexts outlive their load, often inside the very service that it was bound to.
pub(crate) type Binding = (Arc<Slot>, Weak<Provision>);

pub(crate) struct Load {
    pub(crate) kernel: Arc<Kernel>,
    pub(crate) fiber: FiberId,
    pub(crate) name: Arc<str>,
    pub(super) location: &'static Location<'static>,
    parent: Option<Arc<Load>>,
    /// Set when the load starts, and read without a lock.
    pub(crate) bindings: OnceLock<SmallVec<[Binding; 2]>>,
    /// Changes only under the lock of `effects`.
    phase: AtomicU8,
    pub(crate) effects: Mutex<Effects>,
}

impl Load {
    pub(super) fn new(kernel: Arc<Kernel>, node: &Node) -> Arc<Self> {
        Arc::new(Self {
            kernel,
            fiber: node.id,
            name: node.name.clone(),
            location: node.location,
            parent: node.owner.as_ref().map(|owner| owner.load.clone()),
            bindings: OnceLock::new(),
            phase: AtomicU8::new(Phase::Live as u8),
            effects: Mutex::default(),
        })
    }

    /// This load, then those of its fiber's ancestors.
    #[inline]
    pub(crate) fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |load| load.parent.as_deref())
    }

    #[inline]
    pub(crate) fn phase(&self) -> Phase {
        use Phase::{Ended, Live, Stale, Unloading};
        [Live, Stale, Unloading, Ended][usize::from(self.phase.load(SeqCst) & 3)]
    }

    /// Returns the waiters, for the caller to drop outside the graph's lock.
    pub(super) fn set_phase(&self, phase: Phase) -> Waiters<()> {
        let mut effects = self.effects.lock();
        self.phase.store(phase as u8, SeqCst);
        effects.unwinding = Unwinding::default();
        effects.revivals += u64::from(phase == Phase::Live);
        mem::take(&mut effects.waiters)
    }

    /// A signal of the next change, if the load has been live ever since it had `revivals`.
    pub(crate) fn watch_while_live(&self, revivals: u64) -> Option<Receiver<()>> {
        let mut effects = self.effects.lock();
        let live = self.phase() == Phase::Live && effects.revivals == revivals;
        live.then(|| effects.waiters.subscribe())
    }

    /// Adds an entry, unless the load is unloading. Without `undo` it is busy until `commit`.
    pub(crate) fn add(
        &self,
        kind: Kind,
        label: impl Into<Cow<'static, str>>,
        location: &'static Location<'static>,
        undo: Option<Undo>,
    ) -> Option<u64> {
        let entry = Entry { kind, label: label.into(), location, undo, adopter: 0 };
        let mut effects = self.effects.lock();
        (self.phase() < Phase::Unloading).then(|| effects.entries.push(entry))
    }

    /// The body of a busy entry has ended.
    pub(crate) fn commit(self: &Arc<Self>, id: u64, undo: Undo) {
        self.change(|effects| {
            if let Some(entry) = effects.entries.get_mut(id) {
                entry.undo = Some(undo);
            }
            Waiters::default()
        });
    }

    /// Takes an entry's disposer, which leaves it busy until `finish`.
    pub(crate) fn take(&self, id: u64) -> Option<(Undo, &'static Location<'static>)> {
        let mut effects = self.effects.lock();
        let entry = effects.entries.get_mut(id)?;
        Some((entry.undo.take()?, entry.location))
    }

    /// Removes an entry that holds no user code any more.
    pub(crate) fn finish(self: &Arc<Self>, id: u64) {
        self.change(|effects| {
            effects.entries.remove(id);
            mem::take(&mut effects.waiters)
        });
    }

    fn change(self: &Arc<Self>, change: impl FnOnce(&mut Effects) -> Waiters<()>) {
        let mut effects = self.effects.lock();
        let waiters = change(&mut effects);
        let resume = mem::take(&mut effects.unwinding.parked);
        drop(effects);
        drop(waiters);
        if resume {
            driver::run(&self.kernel, smallvec![Job::Unwind(self.clone())]);
        }
    }
}

impl Drop for Load {
    /// Frees ancestors in a loop, since deep nesting would overflow the stack.
    fn drop(&mut self) {
        while let Some(mut parent) = self.parent.take().and_then(Arc::into_inner) {
            self.parent = parent.parent.take();
        }
    }
}
