use std::collections::HashMap;
use std::fmt;
use std::panic::Location;

use serde::Serialize;

use crate::Fiber;
use crate::event::Mode;
use crate::kernel::{Graph, Kind, Node};

/// A live effect. See [`Fiber::effects`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct EffectInfo {
    /// Its [label](crate::Effect::label), or the name of its event, service or plugin.
    pub label: String,
    /// What it is.
    #[serde(flatten)]
    pub kind: EffectKind,
    /// Whether its body or its disposer is running.
    pub busy: bool,
    /// Where it was registered.
    #[serde(serialize_with = "crate::inspect::as_text")]
    pub location: &'static Location<'static>,
    /// The fiber that it mounted, which has effects of its own.
    #[serde(skip)]
    pub child: Option<Fiber>,
    /// The effects that it has [adopted](crate::Steps::adopt).
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub adopted: Vec<EffectInfo>,
}

/// What an effect is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
#[non_exhaustive]
pub enum EffectKind {
    /// One with a disposer of the plugin's own.
    Effect,
    /// A listener.
    Listener {
        /// Its event's name.
        event: &'static str,
        /// That event's mode.
        mode: Mode,
        /// Its priority.
        priority: i32,
    },
    /// An entry of a [`Registry`](crate::Registry).
    Entry,
    /// A spawned task.
    Task,
    /// A timeout, an interval or a rate limit.
    Timer,
    /// A provided service.
    Service,
    /// A plugin or a scope.
    Plugin,
}

impl From<Kind> for EffectKind {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Custom => Self::Effect,
            Kind::Listener(event, mode, priority) => Self::Listener { event, mode, priority },
            Kind::Entry => Self::Entry,
            Kind::Task => Self::Task,
            Kind::Timer => Self::Timer,
            Kind::Service(_) => Self::Service,
            Kind::Plugin(_) => Self::Plugin,
        }
    }
}

impl fmt::Display for EffectKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Listener { .. } => f.write_str("listener"),
            other => f.write_str(&format!("{other:?}").to_lowercase()),
        }
    }
}

impl Fiber {
    /// Its live effects, in order of registration. One that is being undone is still listed.
    pub fn effects(&self) -> Vec<EffectInfo> {
        let graph = self.kernel.graph.lock();
        graph.get(self.id).map(|node| graph.effects(node)).unwrap_or_default()
    }
}

impl Graph {
    pub(crate) fn effects(&self, node: &Node) -> Vec<EffectInfo> {
        let Some(load) = &node.load else { return Vec::new() };
        let mut by_adopter: HashMap<u64, Vec<(u64, EffectInfo)>> = HashMap::new();
        for (id, entry) in load.effects.lock().entries.iter() {
            let child = match entry.kind {
                Kind::Plugin(child) => self.get(child),
                _ => None,
            };
            let label = child.filter(|_| entry.label.is_empty()).map(|child| &*child.name);
            let info = EffectInfo {
                label: label.unwrap_or(&entry.label).to_owned(),
                kind: entry.kind.into(),
                busy: entry.undo.is_none(),
                location: entry.location,
                child: child.map(|child| Fiber::new(load.kernel.clone(), child.id)),
                adopted: Vec::new(),
            };
            by_adopter.entry(entry.adopter).or_default().push((id, info));
        }
        adopted_by(0, &mut by_adopter)
    }
}

fn adopted_by(adopter: u64, all: &mut HashMap<u64, Vec<(u64, EffectInfo)>>) -> Vec<EffectInfo> {
    let own = all.remove(&adopter).unwrap_or_default().into_iter();
    own.map(|(id, info)| EffectInfo { adopted: adopted_by(id, all), ..info }).collect()
}
