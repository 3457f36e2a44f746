//! The handle through which a plugin does everything.

use std::any::{Any, TypeId};
use std::fmt;
use std::sync::Arc;

use crate::kernel::{Kernel, Load, Phase};
use crate::scope::ScopeNode;
use crate::service::{Namespace, Slot};
use crate::{Fiber, Runtime};

/// A plugin's view of the kernel. Whatever is registered through it belongs to its [`Fiber`].
///
/// Clones are cheap. Deriving a context ([`extend`](Self::extend), [`isolate`](Self::isolate),
/// [`intercept`](Self::intercept)) never changes the original and keeps the owner. A plugin inherits
/// all but the owner from the context that it is mounted on.
///
/// Once its load begins to unload, a context registers nothing: bodies don't run, and the
/// [`Effect`](crate::Effect) that comes back [says so](crate::Effect::registered).
#[derive(Clone)]
pub struct Context {
    pub(crate) load: Arc<Load>,
    pub(crate) env: Arc<Env>,
}

pub(crate) type ListenerFilter = Arc<dyn Fn(&Context) -> bool + Send + Sync>;

/// What a context hands down. The tables are flat, so a lookup costs the same at any depth.
#[derive(Clone)]
pub(crate) struct Env {
    pub(crate) namespace: Arc<Namespace>,
    pub(crate) isolated: Overrides<Arc<Slot>>,
    pub(crate) scope: Arc<ScopeNode>,
    pub(crate) filter: Option<ListenerFilter>,
    metadata: Overrides<Arc<dyn Any + Send + Sync>>,
}

impl Env {
    pub(crate) fn root() -> Self {
        Self {
            namespace: Arc::default(),
            isolated: Overrides::default(),
            scope: Arc::default(),
            filter: None,
            metadata: Overrides::default(),
        }
    }
}

/// A few values by type, copied when one is set.
#[derive(Clone)]
pub(crate) struct Overrides<V>(Option<Arc<[(TypeId, V)]>>);

impl<V> Default for Overrides<V> {
    fn default() -> Self {
        Self(None)
    }
}

impl<V: Clone> Overrides<V> {
    #[inline]
    pub(crate) fn get(&self, key: TypeId) -> Option<&V> {
        self.0.as_ref()?.iter().find(|(id, _)| *id == key).map(|(_, value)| value)
    }

    pub(crate) fn set(&mut self, key: TypeId, value: V) {
        let others = self.0.iter().flat_map(|all| all.iter()).filter(|(id, _)| *id != key);
        self.0 = Some(others.cloned().chain([(key, value)]).collect());
    }
}

impl Context {
    /// A context that also carries `value`, which hides any outer value of its type.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// struct Tenant(&'static str);
    ///
    /// let root = cordis::Root::tokio();
    /// let ctx = root.extend(Tenant("acme"));
    /// assert_eq!(ctx.metadata::<Tenant>().unwrap().0, "acme");
    /// assert!(root.metadata::<Tenant>().is_none());
    /// # }
    /// ```
    #[must_use]
    pub fn extend<T: Send + Sync + 'static>(&self, value: T) -> Self {
        self.derive(|env| env.metadata.set(TypeId::of::<T>(), Arc::new(value)))
    }

    /// The nearest value of type `T` given to [`extend`](Self::extend).
    pub fn metadata<T: 'static>(&self) -> Option<&T> {
        self.env.metadata.get(TypeId::of::<T>())?.downcast_ref()
    }

    /// The fiber that owns what is registered through this context.
    pub fn fiber(&self) -> Fiber {
        Fiber::new(self.kernel().clone(), self.load.fiber)
    }

    /// The host's tasks, clocks and randomness.
    pub fn runtime(&self) -> &Arc<dyn Runtime> {
        &self.kernel().runtime
    }

    /// Whether this load is to be undone: its fiber was disposed, restarted or updated, or a
    /// provider changed. A setup is never cut short, so a long one should check, and return.
    pub fn is_stale(&self) -> bool {
        self.load.phase() != Phase::Live
    }

    /// Ends when the load [is stale](Self::is_stale).
    pub fn stale(&self) -> impl Future<Output = ()> + Send + use<> {
        let (load, revivals) = (self.load.clone(), self.load.effects.lock().revivals);
        async move {
            while let Some(change) = load.watch_while_live(revivals) {
                change.await.ok();
            }
        }
    }

    /// Hands an error that has no caller to the root's [sink](crate::RootBuilder::on_report).
    #[track_caller]
    pub fn report(&self, error: impl Into<crate::Error>) {
        self.load.report(crate::Stage::Work, std::panic::Location::caller(), error.into());
    }

    pub(crate) fn kernel(&self) -> &Arc<Kernel> {
        &self.load.kernel
    }

    pub(crate) fn derive(&self, change: impl FnOnce(&mut Env)) -> Self {
        let mut env = Env::clone(&self.env);
        change(&mut env);
        Self { load: self.load.clone(), env: Arc::new(env) }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("plugin", &self.load.name).finish_non_exhaustive()
    }
}
