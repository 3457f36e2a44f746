use std::collections::HashMap;
use std::panic::Location;

use crate::Fiber;
use crate::kernel::EffectKind;

/// A live effect. See [`Fiber::effects`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct EffectInfo {
    /// Its [label](crate::Effect::label), or the name of its event, service or plugin.
    pub label: String,
    /// Where it was registered.
    pub location: &'static Location<'static>,
    /// The fiber that it mounted, which has effects of its own.
    pub child: Option<Fiber>,
    /// The effects that it has [adopted](crate::Steps::adopt).
    pub adopted: Vec<EffectInfo>,
}

impl Fiber {
    /// Its live effects, in order of registration. One that is being undone is still listed.
    pub fn effects(&self) -> Vec<EffectInfo> {
        let graph = self.kernel.graph.lock();
        let Some(load) = graph.get(self.id).and_then(|node| node.load.as_ref()) else {
            return Vec::new();
        };
        let mut by_adopter: HashMap<u64, Vec<(u64, EffectInfo)>> = HashMap::new();
        for (id, entry) in load.effects.lock().entries.iter() {
            let child = match entry.kind {
                EffectKind::Plugin(child) => graph.get(child),
                _ => None,
            };
            let label = child.filter(|_| entry.label.is_empty()).map(|child| &*child.name);
            let info = EffectInfo {
                label: label.unwrap_or(&entry.label).to_owned(),
                location: entry.location,
                child: child.map(|child| Self::new(self.kernel.clone(), child.id)),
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
