//! A fiber's record in the graph.

use std::panic::Location;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Load, Settlement};
use crate::context::Env;
use crate::param::ConfigCheck;
use crate::plugin::{RawConfig, Setup};
use crate::service::{Provision, Slot};
use crate::util::Waiters;
use crate::{BoxPlugin, Effect, Error, FiberState, KernelError, ServiceKey};

/// A place in the slab, and a serial number that tells its occupants apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FiberId {
    pub(crate) index: usize,
    pub(crate) serial: u64,
}

impl FiberId {
    /// The id of a fiber that was never mounted.
    pub(crate) const REFUSED: Self = Self { index: usize::MAX, serial: 0 };
}

/// One declared dependency.
pub(crate) struct Need {
    pub(crate) slot: Arc<Slot>,
    pub(crate) optional: bool,
    /// Its entry among the slot's dependents.
    pub(crate) ticket: u64,
    /// The provision that the latest load started with, or 0.
    pub(crate) bound: u64,
    /// The version of a readiness test that was last asked, and its answer once there is one.
    pub(crate) asked: u64,
    pub(crate) ready: Option<bool>,
}

pub(crate) struct Node {
    pub(crate) id: FiberId,
    pub(crate) name: Arc<str>,
    pub(crate) location: &'static Location<'static>,
    pub(crate) env: Arc<Env>,
    /// Its entry among its parent's effects. `None` for the root.
    pub(crate) owner: Option<Effect>,

    pub(crate) setup: Option<Arc<dyn Setup>>,
    pub(crate) config: Option<Arc<RawConfig>>,
    pub(crate) config_ticket: u64,
    pub(crate) check_config: Option<ConfigCheck>,
    pub(crate) needs: SmallVec<[Need; 1]>,
    pub(crate) declared: Box<[ServiceKey]>,

    pub(crate) state: FiberState,
    pub(crate) disposed: bool,
    /// Its latest load must be undone, or tried again if it failed.
    pub(crate) stale: bool,
    /// Its creation has yet to be announced.
    pub(crate) unannounced: bool,
    /// It waits for the answer of a readiness test.
    pub(crate) asking: bool,
    /// Its disposers have been started.
    pub(crate) unwinding: bool,
    pub(crate) error: Option<Error>,

    pub(crate) load: Option<Arc<Load>>,
    /// The provisions that its load is bound to.
    pub(crate) bindings: SmallVec<[Arc<Provision>; 2]>,
    pub(crate) provisions: Vec<Arc<Provision>>,
    /// How many bindings other loads have to its provisions.
    pub(crate) holders: usize,
    pub(crate) waiters: Waiters<Settlement>,
}

impl Node {
    pub(crate) fn new(
        plugin: BoxPlugin,
        env: Arc<Env>,
        location: &'static Location<'static>,
    ) -> Self {
        let need = |&(key, optional): &(ServiceKey, bool)| {
            let slot = env.slot(key).clone();
            Need { slot, optional, ticket: 0, bound: 0, asked: 0, ready: None }
        };
        Self {
            id: FiberId::REFUSED,
            name: plugin.shared_name(),
            location,
            needs: plugin.manifest.needs.iter().map(need).collect(),
            env,
            owner: None,
            setup: plugin.setup,
            config: plugin.config,
            config_ticket: 0,
            check_config: plugin.manifest.check_config,
            declared: plugin.manifest.provides.into(),
            state: FiberState::Pending,
            disposed: false,
            stale: false,
            unannounced: false,
            asking: false,
            unwinding: false,
            error: None,
            load: None,
            bindings: SmallVec::new(),
            provisions: Vec::new(),
            holders: 0,
            waiters: Waiters::default(),
        }
    }

    /// What a wait on this fiber returns now, if it has settled.
    pub(crate) fn settlement(&self) -> Option<Settlement> {
        match (self.state, &self.error) {
            (FiberState::Loading | FiberState::Unloading, _) => None,
            _ if self.unannounced || self.asking => None,
            (FiberState::Failed, Some(error)) => Some(Err(KernelError::Failed {
                plugin: self.name.to_string(),
                error: error.clone(),
            })),
            (state, _) => Some(Ok(state)),
        }
    }
}
