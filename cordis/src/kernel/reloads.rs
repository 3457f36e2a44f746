//! Keeps a ring of optional dependencies from reloading without end.
//!
//! A fiber that reloads has no bindings, and its dependents load without it meanwhile. So a wave of
//! reloads can circle a ring although the bindings never form a cycle. The graph therefore remembers
//! whom each fiber in such a wave leaned on, until it ends or an outside change breaks in.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem;

use super::services::Wish;
use super::{FiberId, Graph};

#[derive(Default)]
pub(super) struct Reloads {
    /// For each fiber in a wave, its providers and their ancestors, which outlast a reload.
    pub(super) leanings: HashMap<FiberId, HashSet<FiberId>>,
    /// All the fibers in those sets.
    pub(super) leaned_on: HashSet<FiberId>,
    /// The fibers that may have gone without a service because of those. Sorted, so runs repeat.
    pub(super) held_back: BTreeSet<FiberId>,
}

impl Graph {
    /// Notes that `id` is about to reload for `wish`, if that starts or continues a wave.
    pub(super) fn remember_reload(&mut self, id: FiberId, wish: &Wish) {
        let node = &self.nodes[id.index];
        let wished = if let Wish::Load(providers) = wish { providers.as_slice() } else { &[] };
        // A retry counts too: the children of a failing setup provide their services for a while.
        let starts = node.error.is_some()
            || wished.iter().zip(&node.needs).any(|(to, need)| to.is_some() && need.bound == 0);
        let leanings = &self.reloads.leanings;
        if !starts && leanings.is_empty() {
            return;
        }
        let providers = node.bindings.iter().chain(wished.iter().flatten());
        let loads = providers.filter_map(|provision| self.get(provision.owner)?.load.as_ref());
        let leaned_on: Vec<_> = loads.flat_map(|load| load.lineage()).map(|it| it.fiber).collect();
        if starts || leaned_on.iter().any(|fiber| leanings.contains_key(fiber)) {
            self.reloads.leaned_on.extend(&leaned_on);
            self.reloads.leanings.entry(id).or_default().extend(leaned_on);
        }
    }

    /// The wave has ended, or a change from outside may have broken a ring.
    pub(super) fn forget_reloads(&mut self) {
        if !self.reloads.leanings.is_empty() {
            self.dirty.extend(mem::take(&mut self.reloads).held_back);
        }
    }
}
