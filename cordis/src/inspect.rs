//! The running tree as data, text, JSON and a diagram.

use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Write};
use std::panic::Location;

use serde::{Serialize, Serializer};

use crate::diagnosis::{Diagnosis, Examiner};
use crate::event::Mode;
use crate::kernel::{FiberId, Node};
use crate::service::Visibility;
use crate::{Context, EffectInfo, EffectKind, Fiber, FiberState};

/// Text is indented no deeper than this, so that its size stays proportional to the tree's.
const DEEPEST_INDENT: usize = 32;

/// A fiber and its descendants at one moment. Made by [`Fiber::inspect`].
///
/// `Display` gives it as text, `Serialize` as JSON, and [`to_mermaid`](Self::to_mermaid) as a diagram.
/// Elsewhere in it a fiber is named by its [`id`](FiberInfo::id).
///
/// ```
/// # use cordis::{Context, Inject, IntoPlugin, Result};
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// #[cordis::service(name = "database")]
/// struct Database;
///
/// async fn shop(_: Context, _: Inject<Database>) -> Result<()> {
///     Ok(())
/// }
///
/// let root = cordis::Root::tokio();
/// root.plugin(shop.named("shop"));
/// let tree = root.fiber().inspect();
/// assert!(tree.to_string().contains("it needs `database`, which no plugin provides"));
/// assert_eq!(serde_json::to_value(&tree).unwrap()["fibers"][1]["state"], "pending");
/// # }
/// ```
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Tree {
    /// Each fiber before its children, and those in the order of their mounting.
    pub fibers: Vec<FiberInfo>,
    /// Each slot that one of them provides or needs, by name. An isolated service has several.
    pub services: Vec<ServiceInfo>,
    /// Each event that one of them listens to, by name.
    pub events: Vec<EventInfo>,
}

/// One fiber of a [`Tree`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct FiberInfo {
    /// Unique in its kernel.
    pub id: u64,
    /// `None` for the root.
    pub parent: Option<u64>,
    /// How far below the inspected fiber it is.
    pub depth: usize,
    /// Its name, its state, and why it is pending or failed.
    #[serde(flatten)]
    pub diagnosis: Diagnosis,
    /// Its effects, oldest first.
    pub effects: Vec<EffectInfo>,
}

/// One slot of a [`Tree`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ServiceInfo {
    /// The service's name.
    pub name: &'static str,
    /// The fiber that provides it now, which may be outside the tree.
    pub provider: Option<u64>,
    /// The fibers that depend on it.
    pub dependents: Vec<u64>,
}

/// One event of a [`Tree`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct EventInfo {
    /// The event's name.
    pub name: &'static str,
    /// Its mode.
    pub mode: Mode,
    /// The fiber of each listener, by priority.
    pub listeners: Vec<u64>,
}

pub(crate) fn as_text<S: Serializer>(value: &impl fmt::Display, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(value)
}

impl Context {
    /// Like [`Fiber::inspect`] of the root, with only what applies here: the fibers of this scope and of those that it
    /// lies in.
    pub fn inspect(&self) -> Tree {
        let is_around =
            |node: &Node| self.env.scope.lineage().any(|scope| scope.id == node.env.scope.id);
        // The root is the first fiber, and the last to go.
        let root = self.kernel().graph.lock().nodes.get(0).map_or(FiberId::REFUSED, |node| node.id);
        Fiber::new(self.kernel().clone(), root).inspect_where(is_around)
    }
}

impl Fiber {
    /// What it and its descendants are doing now: their states and effects, why any is pending or
    /// failed, and who provides and listens to what. It is empty once the fiber is disposed.
    ///
    /// A cause is followed through eight pending providers; [`diagnose`](Self::diagnose) goes all the
    /// way.
    pub fn inspect(&self) -> Tree {
        self.inspect_where(|_| true)
    }

    fn inspect_where(&self, is_shown: impl Fn(&Node) -> bool) -> Tree {
        let graph = self.kernel.graph.lock();
        let mut examiner = Examiner::new(&graph);
        // Following each link of a long chain to its end would take quadratic time.
        examiner.reach = 8;
        let (mut fibers, mut services, mut slots) = (Vec::new(), Vec::new(), HashMap::new());
        let mut stack: Vec<(FiberId, usize)> = vec![(self.id, 0)];
        while let Some((id, depth)) = stack.pop() {
            let Some(node) = graph.get(id).filter(|node| is_shown(node)) else { continue };
            let provided = node.provisions.iter().map(|provision| (&provision.slot, None));
            for (slot, dependent) in
                provided.chain(node.needs.iter().map(|need| (&need.slot, Some(id.serial))))
            {
                let index = *slots.entry(std::sync::Arc::as_ptr(slot)).or_insert_with(|| {
                    let current = slot.current.read();
                    let visible =
                        current.as_ref().filter(|provision| provision.is(Visibility::Visible));
                    let provider = visible.map(|provision| provision.owner.serial);
                    services.push(ServiceInfo {
                        name: slot.key.name(),
                        provider,
                        dependents: Vec::new(),
                    });
                    services.len() - 1
                });
                services[index].dependents.extend(dependent);
            }
            stack.extend(
                graph.children(node).into_iter().rev().map(|child: &Node| (child.id, depth + 1)),
            );
            fibers.push(FiberInfo {
                id: id.serial,
                parent: node.owner.as_ref().map(|owner| owner.load.fiber.serial),
                depth,
                diagnosis: examiner.diagnose(node),
                effects: graph.effects(node),
            });
        }
        drop(graph);
        services.sort_by_key(|service| service.name);
        Tree { events: events(&fibers), fibers, services }
    }
}

/// Each effect with how many others have adopted it in turn, in order.
fn flatten(effects: &[EffectInfo]) -> impl Iterator<Item = (&EffectInfo, usize)> {
    let mut stack: Vec<_> = effects.iter().rev().map(|effect| (effect, 0)).collect();
    std::iter::from_fn(move || {
        let (effect, depth) = stack.pop()?;
        stack.extend(effect.adopted.iter().rev().map(|adopted| (adopted, depth + 1)));
        Some((effect, depth))
    })
}

fn events(fibers: &[FiberInfo]) -> Vec<EventInfo> {
    let mut by_name = BTreeMap::new();
    for fiber in fibers {
        for (effect, _) in flatten(&fiber.effects) {
            if let EffectKind::Listener { event, mode, priority } = effect.kind {
                by_name.entry(event).or_insert((mode, Vec::new())).1.push((priority, fiber.id));
            }
        }
    }
    let events = by_name.into_iter().map(|(name, (mode, mut listeners))| {
        listeners.sort_by_key(|(priority, _)| std::cmp::Reverse(*priority));
        EventInfo { name, mode, listeners: listeners.into_iter().map(|(_, id)| id).collect() }
    });
    events.collect()
}

/// Names and errors come from plugins, and must neither break a line nor drive a terminal.
fn plain(text: impl fmt::Display) -> String {
    text.to_string().replace(char::is_control, " ")
}

fn short(location: &Location<'_>) -> String {
    format!("{}:{}", location.file(), location.line())
}

impl fmt::Display for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for FiberInfo { id, depth, diagnosis, effects, .. } in &self.fibers {
            let indent = "  ".repeat(DEEPEST_INDENT.min(*depth));
            let Diagnosis { plugin, location, state, error, unmet } = diagnosis;
            writeln!(f, "{indent}{} #{id}: {state} ({})", plain(plugin), short(location))?;
            let reasons = error.iter().map(plain).chain(unmet.iter().map(plain));
            reasons.into_iter().try_for_each(|reason| writeln!(f, "{indent}  ! {reason}"))?;
            for (effect, depth) in flatten(effects).filter(|(effect, _)| effect.child.is_none()) {
                let (kind, label) = (effect.kind.to_string(), plain(&effect.label));
                let label = if label == kind { label } else { format!("{kind} {label}") };
                let (nested, busy) =
                    ("  ".repeat(depth), if effect.busy { ", running" } else { "" });
                writeln!(f, "{indent}  {nested}- {label} ({}{busy})", short(effect.location))?;
            }
        }
        let names: HashMap<_, _> =
            self.fibers.iter().map(|fiber| (fiber.id, &fiber.diagnosis.plugin)).collect();
        let list = |ids: &[u64]| {
            let name = |id| format!("{} #{id}", names.get(id).map_or("(outside)".into(), plain));
            if ids.is_empty() {
                "no one".into()
            } else {
                ids.iter().map(name).collect::<Vec<_>>().join(", ")
            }
        };
        for ServiceInfo { name, provider, dependents } in &self.services {
            writeln!(
                f,
                "service {name}: from {}, for {}",
                list(provider.as_slice()),
                list(dependents)
            )?;
        }
        self.events.iter().try_for_each(|EventInfo { name, mode, listeners }| {
            writeln!(
                f,
                "event {name} ({}): {}",
                format!("{mode:?}").to_lowercase(),
                list(listeners)
            )
        })
    }
}

/// Writes all but plain characters as entity codes, so that a name stays a label.
fn label(text: &str) -> String {
    let escape = |c: char| match c {
        ' ' | '-' | '/' | '.' => c.to_string(),
        _ if c.is_alphanumeric() => c.to_string(),
        _ => format!("#{};", u32::from(c)),
    };
    plain(text).chars().map(escape).collect()
}

impl Tree {
    /// A [Mermaid](https://mermaid.js.org) flowchart. Plain lines join parents to children, thick
    /// arrows run from a provider through its service to the dependents, and dotted ones from an event
    /// to its listeners.
    pub fn to_mermaid(&self) -> String {
        let mut chart = String::from("flowchart LR\n");
        self.draw(&mut chart).ok();
        chart
    }

    fn draw(&self, chart: &mut String) -> fmt::Result {
        for FiberInfo { id, parent, depth, diagnosis, .. } in &self.fibers {
            let state = diagnosis.state;
            writeln!(chart, "  f{id}[\"{} ({state})\"]:::{state}", label(&diagnosis.plugin))?;
            parent
                .filter(|_| *depth > 0)
                .map_or(Ok(()), |parent| writeln!(chart, "  f{parent} --- f{id}"))?;
        }
        for (index, service) in self.services.iter().enumerate() {
            writeln!(chart, "  s{index}([\"{}\"])", label(service.name))?;
            service.provider.iter().try_for_each(|id| writeln!(chart, "  f{id} ==> s{index}"))?;
            service.dependents.iter().try_for_each(|id| writeln!(chart, "  s{index} ==> f{id}"))?;
        }
        for (index, event) in self.events.iter().enumerate() {
            writeln!(chart, "  e{index}{{{{\"{}\"}}}}", label(event.name))?;
            event.listeners.iter().try_for_each(|id| writeln!(chart, "  e{index} -.-> f{id}"))?;
        }
        let (pending, failed) = (FiberState::Pending, FiberState::Failed);
        writeln!(
            chart,
            "  classDef {pending} stroke-dasharray:4\n  classDef {failed} stroke:#d00,stroke-width:3px"
        )
    }
}
