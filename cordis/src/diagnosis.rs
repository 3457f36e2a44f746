//! What the kernel is doing, and why a fiber is not running.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use serde::Serialize;

use crate::inspect::as_text;
use crate::kernel::{Availability, FiberId, Graph, Kind, Need, Node};
use crate::service::{Slot, Visibility};
use crate::{Error, Fiber, FiberState, KernelError, ServiceKey};

pub use crate::inspect::{EventInfo, FiberInfo, ServiceInfo, Tree};

/// [`Fiber::ready`] explains at most this many fibers.
const MOST_EXPLAINED: usize = 16;

/// A fiber's state, with its error or what it lacks. `Display` gives it as a sentence.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The plugin's name.
    pub plugin: String,
    /// Where it was mounted.
    #[serde(serialize_with = "as_text")]
    pub location: &'static Location<'static>,
    /// Its state.
    pub state: FiberState,
    /// Its error, if it failed.
    pub error: Option<Error>,
    /// The required services that it lacks, and the optional ones that would close a cycle.
    pub unmet: Vec<Unmet>,
}

/// One missing service, followed to its first cause.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Unmet {
    /// The service that the fiber asks for.
    pub service: &'static str,
    /// The pending providers in between: each one's name, and the service that it waits for.
    pub through: Vec<(String, &'static str)>,
    /// Why the last of those services is missing.
    pub cause: Cause,
}

/// The first cause of a missing service. Each `String` is a plugin's name.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Cause {
    /// No plugin provides it, or has declared that it would.
    NoProvider,
    /// It is provided only under another isolation label, or outside the allow-list.
    Isolated(String),
    /// Its provider's readiness test says no.
    NotReady(String),
    /// Its provider is loading or unloading, or is active and has not provided it.
    NotProvided(String, FiberState),
    /// Its provider failed.
    Failed(String, Error),
    /// Its provider waits, directly or not, for the plugin that needs it.
    Cycle(String),
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "plugin `{}` ({}) ", self.plugin, self.location)?;
        match &self.error {
            Some(error) => write!(f, "failed: {error}")?,
            None => write!(f, "is {}", self.state)?,
        }
        self.unmet.iter().try_for_each(|unmet| write!(f, "; {unmet}"))
    }
}

impl fmt::Display for Unmet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ENDS: usize = 8;
        write!(f, "it needs `{}`", self.service)?;
        let middle = ENDS..self.through.len().saturating_sub(ENDS);
        for (index, (plugin, service)) in self.through.iter().enumerate() {
            if !middle.contains(&index) {
                write!(f, " from `{plugin}`, which needs `{service}`")?;
            } else if index == middle.start {
                write!(f, " … {} more …", middle.len())?;
            }
        }
        match &self.cause {
            Cause::NoProvider => write!(f, ", which no plugin provides: mount one that does"),
            Cause::Isolated(plugin) => {
                write!(f, ", which `{plugin}` provides, but isolation hides it here")
            }
            Cause::NotReady(plugin) => write!(f, " from `{plugin}`, which says it is not ready"),
            Cause::NotProvided(plugin, state) => {
                write!(f, " from `{plugin}`, which is {state} and has not provided it")
            }
            Cause::Failed(plugin, error) => write!(f, " from `{plugin}`, which failed: {error}"),
            Cause::Cycle(plugin) => write!(f, " from `{plugin}`, which closes a cycle"),
        }
    }
}

impl fmt::Display for FiberState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// The graph, with an index of who provides or has declared each service.
pub(crate) struct Examiner<'a> {
    graph: &'a Graph,
    by_slot: HashMap<*const Slot, &'a Node>,
    by_key: HashMap<ServiceKey, &'a Node>,
    /// How many pending providers a cause is followed through.
    pub(crate) reach: usize,
}

impl<'a> Examiner<'a> {
    pub(crate) fn new(graph: &'a Graph) -> Self {
        let (mut by_slot, mut by_key) = (HashMap::new(), HashMap::new());
        for (_, node) in &graph.nodes {
            for key in &node.declared {
                by_slot.entry(Arc::as_ptr(node.env.slot(*key))).or_insert(node);
            }
            for provision in &node.provisions {
                by_slot.insert(Arc::as_ptr(&provision.slot), node);
                if provision.is(Visibility::Visible) {
                    by_key.insert(provision.slot.key, node);
                }
            }
        }
        Self { graph, by_slot, by_key, reach: usize::MAX }
    }

    pub(crate) fn diagnose(&self, node: &'a Node) -> Diagnosis {
        let lacking = node.needs.iter().filter(|need| match self.graph.availability(node, need) {
            Availability::Present(_) => false,
            Availability::Circular(_) => true,
            _ => !need.optional,
        });
        Diagnosis {
            plugin: node.name.to_string(),
            location: node.location,
            state: node.state,
            error: node.error.clone().filter(|_| node.state == FiberState::Failed),
            unmet: lacking.map(|need| self.follow(node, need)).collect(),
        }
    }

    fn follow(&self, mut node: &'a Node, mut need: &'a Need) -> Unmet {
        let service = need.slot.key.name();
        let name_of = |id: FiberId| self.graph.nodes[id.index].name.to_string();
        let (mut through, mut seen) = (Vec::new(), HashSet::from([node.id]));
        let cause = loop {
            match self.graph.availability(node, need) {
                Availability::NotReady(provision) | Availability::Unasked(provision) => {
                    break Cause::NotReady(name_of(provision.owner));
                }
                Availability::Circular(provision) => break Cause::Cycle(name_of(provision.owner)),
                Availability::Absent | Availability::Present(_) => {}
            }
            let Some(&provider) = self.by_slot.get(&Arc::as_ptr(&need.slot)) else {
                let elsewhere = self.by_key.get(&need.slot.key);
                break elsewhere
                    .map_or(Cause::NoProvider, |node| Cause::Isolated(name_of(node.id)));
            };
            let name = name_of(provider.id);
            if !seen.insert(provider.id) {
                break Cause::Cycle(name);
            }
            let missing = |need: &&Need| {
                let availability = self.graph.availability(provider, need);
                !need.optional && !matches!(availability, Availability::Present(_))
            };
            match (provider.state, &provider.error, provider.needs.iter().find(missing)) {
                (FiberState::Failed, Some(error), _) => break Cause::Failed(name, error.clone()),
                (FiberState::Pending, _, Some(next)) if through.len() < self.reach => {
                    through.push((name, next.slot.key.name()));
                    (node, need) = (provider, next);
                }
                (state, ..) => break Cause::NotProvided(name, state),
            }
        };
        Unmet { service, through, cause }
    }
}

impl Graph {
    /// The fiber and its descendants, each before its children.
    pub(crate) fn subtree(&self, id: FiberId) -> Vec<&Node> {
        let mut nodes: Vec<&Node> = self.get(id).into_iter().collect();
        let mut next = 0;
        while let Some(&node) = nodes.get(next) {
            next += 1;
            nodes.extend(self.children(node));
        }
        nodes
    }

    pub(crate) fn children(&self, node: &Node) -> Vec<&Node> {
        let Some(load) = &node.load else { return Vec::new() };
        let effects = load.effects.lock();
        let children = effects.entries.iter().filter_map(|(_, entry)| match entry.kind {
            Kind::Plugin(child) => self.get(child),
            _ => None,
        });
        children.collect()
    }
}

impl Fiber {
    /// Why it is pending or failed. `None` once it is disposed.
    pub fn diagnose(&self) -> Option<Diagnosis> {
        let graph = self.kernel.graph.lock();
        Some(Examiner::new(&graph).diagnose(graph.get(self.id)?))
    }

    /// Waits until it and its descendants have settled, and checks that all of them are active.
    ///
    /// # Errors
    /// [`KernelError::NotReady`], which explains the failed fibers and then the pending ones, up to
    /// sixteen in all. [`KernelError::Inactive`] if this fiber is disposed.
    ///
    /// ```
    /// # use cordis::{Context, Inject, Result};
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// #[cordis::service(name = "database")]
    /// struct Database;
    ///
    /// let root = cordis::Root::tokio();
    /// root.plugin(|_: Context, _: Inject<Database>| async { Ok(()) });
    /// let error = root.fiber().ready().await.unwrap_err();
    /// assert!(error.to_string().contains("it needs `database`, which no plugin provides"));
    /// # }
    /// ```
    pub async fn ready(&self) -> Result<(), KernelError> {
        loop {
            let moving = self.check_ready()?;
            if moving.is_empty() {
                return Ok(());
            }
            for id in moving {
                if let Err(KernelError::Deadlock) = Fiber::new(self.kernel.clone(), id).await {
                    return Err(KernelError::Deadlock);
                }
            }
        }
    }

    /// The fibers that have yet to settle, or the verdict on a subtree that has.
    fn check_ready(&self) -> Result<Vec<FiberId>, KernelError> {
        let graph = self.kernel.graph.lock();
        let mut nodes = graph.subtree(self.id);
        if nodes.is_empty() {
            return Err(KernelError::Inactive);
        }
        let moving = nodes.iter().filter(|node| node.settlement().is_none());
        let moving: Vec<_> = moving.map(|node| node.id).collect();
        nodes.retain(|node| node.state != FiberState::Active);
        if !moving.is_empty() || nodes.is_empty() {
            return Ok(moving);
        }
        nodes.sort_by_key(|node| node.state != FiberState::Failed);
        let examiner = Examiner::new(&graph);
        let explained = nodes.into_iter().take(MOST_EXPLAINED).map(|node| examiner.diagnose(node));
        Err(KernelError::NotReady(explained.collect()))
    }
}
