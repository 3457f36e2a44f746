//! The part of the graph that binds fibers to providers.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;

use futures_channel::oneshot::{self, Receiver};
use smallvec::SmallVec;

use super::driver::Notice;
use super::{FiberId, Frame, Graph, Job, Load, Need, Node, Phase};
use crate::service::{Provision, Visibility};
use crate::sync::Ordering::Relaxed;
use crate::{Context, FiberState, KernelError};

type Providers = SmallVec<[Option<Arc<Provision>>; 2]>;

/// What a fiber's dependencies allow it to do now.
pub(super) enum Wish {
    /// Load, with one entry for each need.
    Load(Providers),
    /// Wait for a required service.
    Wait,
    /// Wait for the answer of a readiness test. `changed` tells whether a binding differs anyway.
    Ask { changed: bool },
}

impl Wish {
    pub(super) fn differs_from(&self, needs: &[Need]) -> bool {
        match self {
            Self::Load(providers) => differ(providers, needs),
            Self::Wait => true,
            Self::Ask { changed } => *changed,
        }
    }
}

fn differ(providers: &Providers, needs: &[Need]) -> bool {
    let ids = providers.iter().map(|provider| provider.as_ref().map_or(0, |provider| provider.id));
    ids.ne(needs.iter().map(|need| need.bound))
}

/// Whether one need can be met.
pub(crate) enum Availability {
    Present(Arc<Provision>),
    Absent,
    /// Its readiness test said no.
    NotReady(Arc<Provision>),
    /// Its readiness test has not answered for this version.
    Unasked(Arc<Provision>),
    /// Its provider depends on the fiber that needs it.
    Circular(Arc<Provision>),
}

/// What a caller is about to wait for.
#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    Fiber(FiberId),
    /// The dependents of the provision with this id.
    Release(u64),
}

impl Graph {
    pub(crate) fn install(&mut self, provision: &Arc<Provision>) -> Result<(), KernelError> {
        let mut current = provision.slot.current.write();
        if let Some(holder) = current.as_ref().filter(|held| !held.is(Visibility::Withdrawn)) {
            return Err(KernelError::Duplicate {
                kind: "service",
                name: holder.slot.key.name().to_owned(),
                holder: self.nodes[holder.owner.index].name.to_string(),
                location: holder.location,
            });
        }
        let displaced = current.replace(provision.clone());
        drop(current);
        displaced.into_iter().for_each(|displaced| self.discard(displaced));

        let node = &mut self.nodes[provision.owner.index];
        node.provisions.push(provision.clone());
        match node.state {
            FiberState::Pending => {}
            FiberState::Loading if !node.stale => {}
            FiberState::Active if !node.stale => self.show(provision),
            _ => provision.set(Visibility::Withdrawn),
        }
        Ok(())
    }

    /// Takes a provision out of its slot. If loads still hold it, returns a signal of their end.
    pub(super) fn uninstall(&mut self, provision: &Arc<Provision>) -> Option<Receiver<()>> {
        if provision.is(Visibility::Visible) {
            self.forget_reloads();
        }
        self.withdraw(provision);
        provision.slot.current.write().take_if(|current| Arc::ptr_eq(current, provision));
        let provisions = &mut self.nodes[provision.owner.index].provisions;
        if let Some(index) = provisions.iter().rposition(|own| Arc::ptr_eq(own, provision)) {
            provisions.remove(index);
        }
        (provision.holders.load(Relaxed) > 0).then(|| {
            let (sender, receiver) = oneshot::channel();
            self.releases.insert(provision.id, sender);
            receiver
        })
    }

    pub(super) fn publish(&mut self, id: FiberId) {
        self.for_each_provision(id, |graph, provision| {
            if provision.is(Visibility::Hidden) {
                graph.show(provision);
            }
        });
    }

    pub(super) fn withdraw_all(&mut self, id: FiberId) {
        self.for_each_provision(id, Self::withdraw);
    }

    fn for_each_provision(&mut self, id: FiberId, visit: impl Fn(&mut Self, &Provision)) {
        let provisions = mem::take(&mut self.nodes[id.index].provisions);
        provisions.iter().for_each(|provision| visit(self, provision));
        self.nodes[id.index].provisions = provisions;
    }

    fn show(&mut self, provision: &Provision) {
        provision.set(Visibility::Visible);
        self.announce(Notice::Service(provision.owner, provision.slot.key, true));
        self.touch_dependents(provision);
    }

    fn withdraw(&mut self, provision: &Provision) {
        let was_visible = provision.is(Visibility::Visible);
        provision.set(Visibility::Withdrawn);
        if was_visible {
            self.announce(Notice::Service(provision.owner, provision.slot.key, false));
            self.touch_dependents(provision);
        }
    }

    fn touch_dependents(&mut self, provision: &Provision) {
        self.dirty.extend(provision.slot.dependents.lock().iter().map(|(_, id)| *id));
    }

    pub(crate) fn recheck(&mut self, provision: &Provision) {
        if let Some(kernel) = self.kernel.upgrade() {
            self.forget_reloads();
            provision.test_version.store(kernel.next_id(), Relaxed);
            self.touch_dependents(provision);
        }
    }

    /// A readiness test has answered for one need.
    pub(super) fn answered(&mut self, id: FiberId, need: usize, version: u64, ready: bool) {
        self.busy -= 1;
        let need = self.get_mut(id).map(|node| &mut node.needs[need]);
        if let Some(need) = need.filter(|need| need.asked == version) {
            need.ready = Some(ready);
            self.dirty.push_back(id);
        }
    }

    pub(crate) fn availability(&self, node: &Node, need: &Need) -> Availability {
        let current = need.slot.current.read().clone();
        let Some(provision) = current.filter(|provision| provision.is(Visibility::Visible)) else {
            return Availability::Absent;
        };
        if provision.id != need.bound && self.may_be_leaned_on(node) {
            let mut leaving = false;
            for support in self.supports([provision.owner], false) {
                if support.id == node.id {
                    return Availability::Circular(provision);
                }
                leaving |= support.load.as_ref().is_some_and(|load| load.phase() != Phase::Live);
            }
            // Two fibers that reloaded for each other's departing services would never settle.
            if leaving {
                return Availability::Absent;
            }
            if need.optional && self.supports([provision.owner], true).any(|it| it.id == node.id) {
                return Availability::Circular(provision);
            }
        }
        if provision.test.is_none() {
            return Availability::Present(provision);
        }
        match need.ready.filter(|_| need.asked == provision.test_version.load(Relaxed)) {
            Some(true) => Availability::Present(provision),
            Some(false) => Availability::NotReady(provision),
            None => Availability::Unasked(provision),
        }
    }

    /// If not, no cycle can pass through it, which spares the usual case a walk of the graph.
    fn may_be_leaned_on(&self, node: &Node) -> bool {
        node.error.is_some()
            || node.load.is_some()
                && (!node.provisions.is_empty()
                    || node.holders > 0
                    || self.reloads.leaned_on.contains(&node.id)
                    || !self.children(node).is_empty())
    }

    pub(super) fn wish(&mut self, id: FiberId) -> Wish {
        let mut providers = Providers::new();
        let (mut missing, mut asking) = (false, false);
        for index in 0..self.nodes[id.index].needs.len() {
            let node = &self.nodes[id.index];
            let Need { optional, bound, .. } = node.needs[index];
            providers.push(match self.availability(node, &node.needs[index]) {
                Availability::Present(provision) => Some(provision),
                Availability::Unasked(provision) => {
                    asking = true;
                    self.ask(id, index, &provision);
                    // A binding holds until the test says otherwise.
                    Some(provision).filter(|provision| provision.id == bound)
                }
                Availability::Circular(_) if optional && !self.reloads.leanings.is_empty() => {
                    self.reloads.held_back.insert(id);
                    None
                }
                _ => {
                    missing |= !optional;
                    None
                }
            });
        }
        let node = &mut self.nodes[id.index];
        node.asking = asking;
        match (missing, asking) {
            (true, _) => Wish::Wait,
            (false, true) => Wish::Ask { changed: differ(&providers, &node.needs) },
            (false, false) => Wish::Load(providers),
        }
    }

    fn ask(&mut self, id: FiberId, index: usize, provision: &Arc<Provision>) {
        let version = provision.test_version.load(Relaxed);
        let node = &mut self.nodes[id.index];
        let need = &mut node.needs[index];
        if mem::replace(&mut need.asked, version) != version {
            need.ready = None;
            // The dependent may have no load, so the test sees its environment under its parent.
            let Some(load) = node.owner.as_ref().map(|owner| owner.load.clone()) else { return };
            let (ctx, provision) = (Context { load, env: node.env.clone() }, provision.clone());
            self.busy += 1;
            self.jobs.push(Job::Ask(Box::new((ctx, provision, id, index, version))));
        }
    }

    pub(super) fn bind(&mut self, id: FiberId, load: &Load, providers: Providers) {
        for (need, provider) in self.nodes[id.index].needs.iter_mut().zip(&providers) {
            need.bound = provider.as_ref().map_or(0, |provider| provider.id);
        }
        let bindings: SmallVec<[_; 2]> = providers.into_iter().flatten().collect();
        let weak = |provision: &Arc<Provision>| (provision.slot.clone(), Arc::downgrade(provision));
        load.bindings.get_or_init(|| bindings.iter().map(weak).collect());
        for provision in &bindings {
            provision.holders.fetch_add(1, Relaxed);
            self.nodes[provision.owner.index].holders += 1;
        }
        self.nodes[id.index].bindings = bindings;
    }

    pub(super) fn release_bindings(&mut self, id: FiberId) {
        for provision in mem::take(&mut self.nodes[id.index].bindings) {
            let provider = &mut self.nodes[provision.owner.index];
            provider.holders -= 1;
            if provider.holders == 0 && provider.state == FiberState::Unloading {
                self.dirty.push_back(provision.owner);
            }
            // Otherwise its slot or another holder keeps it, so no destructor runs here.
            if provision.holders.fetch_sub(1, Relaxed) == 1 && provision.is(Visibility::Withdrawn) {
                let release = self.releases.remove(&provision.id);
                self.discard((provision, release));
            }
        }
    }

    /// Whether `awaited` can't happen until the code that is being polled has returned.
    pub(crate) fn waits_for_caller(&self, awaited: Awaited) -> bool {
        let callers = Frame::callers(self.kernel.as_ptr());
        if let Awaited::Fiber(id) = awaited
            && self.get(id).is_some_and(|node| !node.stale && node.state != FiberState::Unloading)
        {
            return callers.iter().any(|frame| frame.is_setup_of(id));
        }
        self.supports(callers.iter().map(|frame| frame.fiber), false).any(|node| match awaited {
            Awaited::Fiber(id) => node.id == id,
            Awaited::Release(held) => node.bindings.iter().any(|provision| provision.id == held),
        })
    }

    /// `fibers`, and all that are above them through parentage and bindings, and if `remembered`
    /// also through what they [leaned on](super::reloads).
    fn supports(
        &self,
        fibers: impl IntoIterator<Item = FiberId>,
        remembered: bool,
    ) -> impl Iterator<Item = &Node> {
        let mut stack: Vec<FiberId> = fibers.into_iter().collect();
        let mut seen = HashSet::new();
        std::iter::from_fn(move || {
            let mut unseen = std::iter::from_fn(|| stack.pop()).filter(|id| seen.insert(*id));
            let node = unseen.find_map(|id| self.get(id))?;
            stack.extend(node.bindings.iter().map(|provision| provision.owner));
            stack.extend(node.owner.as_ref().map(|owner| owner.load.fiber));
            if remembered {
                stack.extend(self.reloads.leanings.get(&node.id).into_iter().flatten());
            }
            Some(node)
        })
    }
}
