//! The lifecycle state machine.
//!
//! An operation records a wish and marks fibers dirty; [`Graph::settle`] then moves each of them as
//! far as it can go without running user code. Values whose destructor may be user code are never
//! dropped here: they leave as jobs.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::mem;
use std::sync::{Arc, Weak};

use futures_channel::oneshot::{Receiver, Sender};
use serde_json::Value;
use slab::Slab;
use tracing::level_filters::LevelFilter;

use super::driver::{Jobs, Notice};
use super::reloads::Reloads;
use super::services::Wish;
use super::{Awaited, FiberId, Job, Kernel, Kind, Load, Node, Phase, Undo};
use crate::FiberState::{self, Active, Disposed, Failed, Loading, Pending, Unloading};
use crate::scope::ScopeNode;
use crate::util::Waiters;
use crate::{Context, Effect, Error, KernelError, Lifecycle};

pub(crate) type Settlement = Result<FiberState, KernelError>;

pub(crate) struct Graph {
    pub(super) kernel: Weak<Kernel>,
    pub(crate) nodes: Slab<Node>,
    last_serial: u64,
    pub(super) dirty: VecDeque<FiberId>,
    pub(super) jobs: Jobs,
    /// Disposals of single provisions, waiting for the last dependent to let go.
    pub(super) releases: HashMap<u64, Sender<()>>,
    pub(super) reloads: Reloads,
    /// How many fibers are loading or unloading, plus the readiness tests yet to answer.
    pub(super) busy: usize,
    /// The waits on each disposed fiber, by serial, until it is dropped and its parent knows.
    pub(super) departing: BTreeMap<u64, Waiters<Settlement>>,
    /// Where lifecycle listeners register.
    pub(super) root_scope: Arc<ScopeNode>,
    notices: VecDeque<Notice>,
    /// One thread at a time delivers notices, which keeps them in order.
    announcing: bool,
}

impl Graph {
    pub(super) fn new(kernel: Weak<Kernel>, root_scope: Arc<ScopeNode>) -> Self {
        Self {
            kernel,
            nodes: Slab::new(),
            last_serial: 0,
            dirty: VecDeque::new(),
            jobs: Jobs::new(),
            releases: HashMap::new(),
            departing: BTreeMap::new(),
            reloads: Reloads::default(),
            busy: 0,
            root_scope,
            notices: VecDeque::new(),
            announcing: false,
        }
    }

    pub(crate) fn get(&self, id: FiberId) -> Option<&Node> {
        self.nodes.get(id.index).filter(|node| node.id == id)
    }

    pub(super) fn get_mut(&mut self, id: FiberId) -> Option<&mut Node> {
        self.nodes.get_mut(id.index).filter(|node| node.id == id)
    }

    fn vacant_id(&mut self) -> FiberId {
        self.last_serial += 1;
        FiberId { index: self.nodes.vacant_key(), serial: self.last_serial }
    }

    pub(super) fn insert_root(&mut self, kernel: &Arc<Kernel>, mut node: Node) -> Arc<Load> {
        node.id = self.vacant_id();
        node.state = Active;
        let load = Load::new(kernel.clone(), &node);
        node.load = Some(load.clone());
        self.nodes.insert(node);
        load
    }

    pub(super) fn insert(&mut self, parent: &Arc<Load>, mut node: Node) -> Option<FiberId> {
        let id = self.vacant_id();
        let Some(entry) = parent.add(Kind::Plugin(id), "", node.location, Some(Undo::Child(id)))
        else {
            self.discard(node);
            return None;
        };
        node.id = id;
        node.owner = Some(Effect { load: parent.clone(), id: entry });
        for need in &mut node.needs {
            need.ticket = need.slot.dependents.lock().push(id);
        }
        node.unannounced = self.announce(Notice::Created(id));
        self.nodes.insert(node);
        self.dirty.push_back(id);
        Some(id)
    }

    /// The current load, made ahead of time for a pending fiber.
    pub(crate) fn load_of(&mut self, id: FiberId) -> Option<Arc<Load>> {
        self.get(id).filter(|node| node.state != Failed)?;
        self.ensure_load(id)
    }

    fn ensure_load(&mut self, id: FiberId) -> Option<Arc<Load>> {
        let node = &mut self.nodes[id.index];
        if node.load.is_none() {
            node.load = Some(Load::new(self.kernel.upgrade()?, node));
        }
        node.load.clone()
    }

    pub(crate) fn dispose(&mut self, id: FiberId) {
        if let Some(node) = self.get_mut(id) {
            node.disposed = true;
            if !self.parent_is_leaving(id) {
                self.forget_reloads();
            }
            self.invalidate(id);
        }
    }

    pub(crate) fn restart(&mut self, id: FiberId) -> Result<(), KernelError> {
        self.get(id).filter(|node| !node.disposed).ok_or(KernelError::Inactive)?;
        self.forget_reloads();
        self.invalidate(id);
        Ok(())
    }

    pub(crate) fn update(
        &mut self,
        id: FiberId,
        ticket: u64,
        config: Value,
        restart: bool,
    ) -> Result<(), KernelError> {
        let node = self.get_mut(id).filter(|node| !node.disposed).ok_or(KernelError::Inactive)?;
        if ticket > node.config_ticket {
            (node.config, node.config_ticket) = (Some(Arc::new(Ok(config))), ticket);
            if restart {
                return self.restart(id);
            }
        }
        Ok(())
    }

    /// The result of a wait on `id`, or the means to wait for it.
    pub(crate) fn settlement(&mut self, id: FiberId) -> Result<Settlement, Receiver<Settlement>> {
        let Some(node) = self.get(id) else {
            if let Some(waiters) = self.departing.get_mut(&id.serial) {
                return Err(waiters.subscribe());
            }
            return Ok(if id == FiberId::REFUSED {
                Err(KernelError::Inactive)
            } else {
                Ok(Disposed)
            });
        };
        if let Some(settlement) = node.settlement() {
            return Ok(settlement);
        }
        if self.waits_for_caller(Awaited::Fiber(id)) {
            return Ok(Err(KernelError::Deadlock));
        }
        Err(self.nodes[id.index].waiters.subscribe())
    }

    /// A setup has ended, or was skipped.
    pub(super) fn loaded(&mut self, id: FiberId, error: Option<Error>) {
        let node = &mut self.nodes[id.index];
        node.error = error;
        if node.stale || node.error.is_some() {
            self.begin_unload(id);
        } else {
            self.transition(id, Active);
            self.publish(id);
        }
        self.dirty.push_back(id);
    }

    /// The last effect of a load has been undone.
    pub(super) fn unloaded(&mut self, id: FiberId) {
        let node = &mut self.nodes[id.index];
        node.unwinding = false;
        if node.owner.is_none() && !node.disposed {
            // The root keeps its load, so that its context stays usable.
            node.stale = false;
            self.set_phase(id, Phase::Live);
            self.transition(id, Loading);
            return self.loaded(id, None);
        }
        self.set_phase(id, Phase::Ended);
        self.jobs.extend(self.nodes[id.index].load.take().map(Job::Retire));
        self.release_bindings(id);
        if self.nodes[id.index].disposed {
            return self.remove(id);
        }
        let wish = self.wish(id);
        let node = &self.nodes[id.index];
        if node.error.is_some() && !node.stale && !wish.differs_from(&node.needs) {
            self.transition(id, Failed);
        } else {
            self.load_or_wait(id, wish);
        }
        self.dirty.push_back(id);
    }

    /// Moves every dirty fiber, and returns the work to do outside the lock.
    pub(super) fn settle(&mut self) -> Jobs {
        while let Some(id) = self.next_dirty() {
            if self.get(id).is_some() {
                self.advance(id);
                self.wake_if_settled(id);
            }
        }
        mem::take(&mut self.jobs)
    }

    fn next_dirty(&mut self) -> Option<FiberId> {
        if self.dirty.is_empty() && self.busy == 0 && !self.announcing {
            // Any wave of reloads is over, so only a cycle that exists may keep a service absent.
            self.forget_reloads();
        }
        self.dirty.pop_front()
    }

    fn advance(&mut self, id: FiberId) {
        let Node { state, disposed, stale, unannounced, .. } = self.nodes[id.index];
        match state {
            Pending | Failed if disposed => self.begin_unload(id),
            Pending if unannounced => {}
            Pending => {
                let wish = self.wish(id);
                self.load_or_wait(id, wish);
            }
            Failed => {
                let wish = self.wish(id);
                if stale || wish.differs_from(&self.nodes[id.index].needs) {
                    self.load_or_wait(id, wish);
                }
            }
            Active if stale => self.begin_unload(id),
            Loading | Active if !stale => {
                let wish = self.wish(id);
                if wish.differs_from(&self.nodes[id.index].needs) {
                    self.remember_reload(id, &wish);
                    self.invalidate(id);
                }
            }
            Loading | Active | Unloading | Disposed => {}
        }
        // Dependents finish unloading before the first of their provider's disposers starts.
        let node = &mut self.nodes[id.index];
        if node.state == Unloading && node.holders == 0 && !mem::replace(&mut node.unwinding, true)
        {
            self.jobs.extend(node.load.clone().map(Job::Unwind));
        }
    }

    /// Makes the latest load stale. Its services go at once, even if its setup is still running.
    fn invalidate(&mut self, id: FiberId) {
        let node = &mut self.nodes[id.index];
        let running = matches!(node.state, Loading | Active);
        if !mem::replace(&mut node.stale, true) && running {
            self.set_phase(id, Phase::Stale);
            self.withdraw_all(id);
            self.recheck_waits(id);
        }
        self.dirty.push_back(id);
    }

    fn load_or_wait(&mut self, id: FiberId, wish: Wish) {
        if self.nodes[id.index].error.is_some() {
            self.remember_reload(id, &wish);
        }
        let error = self.nodes[id.index].error.take();
        error.into_iter().for_each(|error| self.discard(error));
        let (Wish::Load(providers), false) = (wish, self.parent_is_leaving(id)) else {
            if self.nodes[id.index].state != Pending {
                self.transition(id, Pending);
            }
            return;
        };
        let Some(load) = self.ensure_load(id) else { return };
        self.bind(id, &load, providers);
        self.transition(id, Loading);
        let node = &mut self.nodes[id.index];
        node.stale = false;
        match node.setup.clone() {
            Some(setup) => self.jobs.push(Job::Load {
                ctx: Context { load, env: node.env.clone() },
                setup,
                config: node.config.clone(),
            }),
            None => self.loaded(id, None),
        }
    }

    /// Whether its parent is about to dispose it, so that a load would be for nothing.
    fn parent_is_leaving(&self, id: FiberId) -> bool {
        let owner = self.nodes[id.index].owner.as_ref();
        let parent = owner.and_then(|owner| self.get(owner.load.fiber));
        parent.is_some_and(|parent| parent.disposed || parent.state == Unloading)
    }

    fn begin_unload(&mut self, id: FiberId) {
        self.ensure_load(id);
        self.set_phase(id, Phase::Unloading);
        self.transition(id, Unloading);
        self.withdraw_all(id);
        self.recheck_waits(id);
    }

    fn remove(&mut self, id: FiberId) {
        self.transition(id, Disposed);
        let mut node = self.nodes.remove(id.index);
        self.departing.insert(id.serial, mem::take(&mut node.waiters));
        for need in &node.needs {
            need.slot.dependents.lock().remove(need.ticket);
        }
        self.jobs.push(Job::Remove(Box::new(node)));
    }

    fn set_phase(&mut self, id: FiberId, phase: Phase) {
        let waiters = self.nodes[id.index].load.as_ref().map(|load| load.set_phase(phase));
        waiters.into_iter().filter(|all| !all.is_empty()).for_each(|all| self.discard(all));
    }

    fn transition(&mut self, id: FiberId, to: FiberState) {
        let node = &mut self.nodes[id.index];
        let from = mem::replace(&mut node.state, to);
        if LevelFilter::current() >= LevelFilter::DEBUG {
            self.jobs.push(Job::Trace(node.name.clone(), from, to));
        }
        self.busy += usize::from(matches!(to, Loading | Unloading));
        self.busy -= usize::from(matches!(from, Loading | Unloading));
        self.announce(Notice::Changed(id, from, to));
    }

    fn wake_if_settled(&mut self, id: FiberId) {
        let node = &mut self.nodes[id.index];
        if !node.waiters.is_empty()
            && let Some(settlement) = node.settlement()
        {
            self.jobs.push(Job::Wake(Box::new((mem::take(&mut node.waiters), settlement))));
        }
    }

    /// Wakes the fiber's waiters with no result, so that each checks again for a deadlock.
    fn recheck_waits(&mut self, id: FiberId) {
        let waiters = mem::take(&mut self.nodes[id.index].waiters);
        if !waiters.is_empty() {
            self.discard(waiters);
        }
    }

    pub(super) fn discard(&mut self, value: impl Send + 'static) {
        self.jobs.push(Job::Drop(Box::new(value)));
    }

    /// Queues `notice` if anyone listens, and says whether it did.
    pub(super) fn announce(&mut self, notice: Notice) -> bool {
        let heard = self.root_scope.has_listeners::<Lifecycle>();
        if heard {
            self.notices.push_back(notice);
            if !mem::replace(&mut self.announcing, true) {
                self.jobs.push(Job::Announce);
            }
        }
        heard
    }

    /// The next notice to deliver, now that `delivered` has been.
    pub(super) fn next_notice(&mut self, delivered: Option<Notice>) -> Option<Notice> {
        if let Some(Notice::Created(id)) = delivered
            && let Some(node) = self.get_mut(id)
        {
            node.unannounced = false;
            self.dirty.push_back(id);
        }
        let next = self.notices.pop_front();
        self.announcing = next.is_some();
        next
    }
}
