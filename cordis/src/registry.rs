//! A table of named values that follows the scope tree.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::ops::Deref;
use std::panic::Location;
use std::sync::{Arc, Weak};

use crate::kernel::{Frame, Kind, Undo};
use crate::lease::{Leases, Registration};
use crate::scope::ScopeNode;
use crate::sync::RwLock;
use crate::util::opaque_debug;
use crate::{Context, Effect, KernelError, Lease};

/// Named values, each an effect of the context that registered it and visible from that context's
/// scope down. A nearer name hides a farther one. Roots that share a registry see only their own.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> cordis::Result<()> {
/// let root = cordis::Root::tokio();
/// let colours = cordis::Registry::new("colour");
/// colours.insert(&root, "sky", "blue")?;
///
/// let night = root.scope("night")?;
/// colours.insert(&night, "sky", "black")?;
/// assert_eq!(*colours.get(&night, "sky").unwrap(), "black");
/// assert_eq!(*colours.get(&root, "sky").unwrap(), "blue");
/// # Ok(()) }
/// ```
pub struct Registry<T> {
    kind: &'static str,
    layers: Arc<Layers<T>>,
}

opaque_debug!(Registry<T>);

/// A layer exists only while it holds something.
struct Layers<T>(RwLock<HashMap<ScopeKey, Layer<T>>>);

/// A kernel's address and a scope's id, since each root numbers its own scopes.
type ScopeKey = (usize, u64);

fn key(ctx: &Context, scope: &ScopeNode) -> ScopeKey {
    (Arc::as_ptr(ctx.kernel()).addr(), scope.id)
}

struct Layer<T> {
    entries: BTreeMap<Arc<str>, Registered<T>>,
    lists: Vec<Arc<NameList>>,
}

/// An allow list or a deny list.
struct NameList {
    names: BTreeSet<String>,
    allows: bool,
}

impl<T> Layers<T> {
    fn edit<R>(&self, scope: ScopeKey, edit: impl FnOnce(&mut Layer<T>) -> R) -> R {
        let mut layers = self.0.write();
        let empty = || Layer { entries: BTreeMap::new(), lists: Vec::new() };
        let layer = layers.entry(scope).or_insert_with(empty);
        let result = edit(layer);
        if layer.entries.is_empty() && layer.lists.is_empty() {
            layers.remove(&scope);
        }
        result
    }
}

impl<T: Send + Sync + 'static> Registry<T> {
    /// An empty registry. `kind` is what errors call its values, such as `tool`.
    pub fn new(kind: &'static str) -> Self {
        Self { kind, layers: Arc::new(Layers(RwLock::default())) }
    }

    /// Registers `value` in the scope of `ctx`, until the effect is undone.
    ///
    /// # Errors
    /// [`KernelError::Duplicate`] if that scope has the name already, or [`KernelError::Inactive`].
    #[track_caller]
    pub fn insert(&self, ctx: &Context, name: &str, value: T) -> Result<Effect, KernelError> {
        let (scope, location) = (key(ctx, &ctx.env.scope), Location::caller());
        let effect = ctx.register(Kind::Entry, format!("{} {name}", self.kind), |id| {
            let entry = Arc::new(Entry {
                name: name.into(),
                value,
                leases: Leases::new(Frame::effect(&ctx.load, id)),
                holder: ctx.load.name.clone(),
                location,
                scope,
                layers: Arc::downgrade(&self.layers),
            });
            self.layers.edit(scope, |layer| {
                if let Some(Registered(taken)) = layer.entries.get(name) {
                    let (holder, location) = (taken.holder.to_string(), taken.location);
                    let (kind, name) = (self.kind, name.to_owned());
                    return Err(KernelError::Duplicate { kind, name, holder, location });
                }
                layer.entries.insert(entry.name.clone(), Registered(entry.clone()));
                Ok(())
            })?;
            Ok(Undo::Leased(entry))
        })?;
        effect.registered()
    }

    /// Narrows what the scope of `ctx` inherits to `names`. Its own values stay, and several lists
    /// intersect. In no scope, where nothing is inherited, it narrows what is registered there.
    #[track_caller]
    pub fn allow(&self, ctx: &Context, names: impl IntoIterator<Item: Into<String>>) -> Effect {
        self.restrict(ctx, names.into_iter().map(Into::into).collect(), true)
    }

    /// Like [`allow`](Self::allow), but hides `names` and leaves the rest.
    #[track_caller]
    pub fn deny(&self, ctx: &Context, names: impl IntoIterator<Item: Into<String>>) -> Effect {
        self.restrict(ctx, names.into_iter().map(Into::into).collect(), false)
    }

    #[track_caller]
    fn restrict(&self, ctx: &Context, names: BTreeSet<String>, allows: bool) -> Effect {
        let (scope, layers) = (key(ctx, &ctx.env.scope), self.layers.clone());
        let list = Arc::new(NameList { names, allows });
        let effect = ctx.effect(|| {
            layers.edit(scope, |layer| layer.lists.push(list.clone()));
            move || layers.edit(scope, |layer| layer.lists.retain(|own| !Arc::ptr_eq(own, &list)))
        });
        effect.label(format!("{} {} list", self.kind, if allows { "allow" } else { "deny" }))
    }

    /// The value that `name` means in the scope of `ctx`.
    pub fn get(&self, ctx: &Context, name: &str) -> Option<Registered<T>> {
        let mut found = None;
        self.visit(ctx, |layer, passes| {
            if found.is_none() {
                found = layer.entries.get(name).filter(|_| passes(name)).cloned();
            }
        });
        found
    }

    /// All that the scope of `ctx` sees, in order of name.
    pub fn list(&self, ctx: &Context) -> Vec<Registered<T>> {
        let mut seen: Vec<Registered<T>> = Vec::new();
        self.visit(ctx, |layer, passes| {
            seen.extend(layer.entries.values().filter(|entry| passes(entry.name())).cloned());
        });
        // The sort is stable, so the nearest of each name comes first and stays.
        seen.sort_by(|a, b| a.name().cmp(b.name()));
        seen.dedup_by(|a, b| a.name() == b.name());
        seen
    }

    /// Visits layers from the nearest outwards, each with the test that its names must pass.
    fn visit(&self, ctx: &Context, mut visit: impl FnMut(&Layer<T>, &dyn Fn(&str) -> bool)) {
        let layers = self.layers.0.read();
        let mut lists: Vec<&Arc<NameList>> = Vec::new();
        for scope in ctx.env.scope.lineage() {
            let Some(layer) = layers.get(&key(ctx, scope)) else { continue };
            let nearer = lists.len();
            lists.extend(&layer.lists);
            let binding = if scope.parent.is_some() { &lists[..nearer] } else { &lists };
            visit(layer, &|name| {
                binding.iter().all(|list| list.names.contains(name) == list.allows)
            });
        }
    }
}

struct Entry<T> {
    name: Arc<str>,
    value: T,
    leases: Arc<Leases>,
    holder: Arc<str>,
    location: &'static Location<'static>,
    scope: ScopeKey,
    layers: Weak<Layers<T>>,
}

impl<T: Send + Sync> Registration for Entry<T> {
    fn hide(&self) {
        // Closed only once removed, so that a second caller can't return while the name is taken.
        if !self.leases.is_closed()
            && let Some(layers) = self.layers.upgrade()
        {
            layers.edit(self.scope, |layer| {
                layer.entries.get(&self.name).filter(|held| std::ptr::eq(&*held.0, self))?;
                layer.entries.remove(&self.name)
            });
        }
        self.leases.close();
    }

    fn leases(&self) -> &Arc<Leases> {
        &self.leases
    }
}

/// A value found in a [`Registry`].
pub struct Registered<T>(Arc<Entry<T>>);

impl<T> Registered<T> {
    /// The name it is registered under.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Keeps its plugin from finishing an unload while the value is in use. `None` if the
    /// registration has ended since it was found.
    pub fn lease(&self) -> Option<Lease> {
        self.0.leases.acquire()
    }
}

impl<T> Clone for Registered<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for Registered<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T> fmt::Debug for Registered<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registered").field(&self.name()).finish()
    }
}
