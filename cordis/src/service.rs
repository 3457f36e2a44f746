//! Services: providing, looking up, isolating and intercepting.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::panic::Location;
use std::sync::{Arc, Weak};

use crate::context::{Env, Overrides};
use crate::kernel::{FiberId, Frame, Kind, Load, Phase, Undo};
use crate::lease::{Leases, Registration};
use crate::sync::{AtomicU8, AtomicU64, AtomicUsize, Mutex, Ordering::SeqCst, RwLock};
use crate::util::{Ledger, TypeMap, opaque_debug};
use crate::{Context, Effect, Error, KernelError, Lease, Stage};

/// A type, usually a `dyn Trait`, that one plugin provides and others depend on.
///
/// Declare one with [`#[service]`](crate::service). Services are found by type; the name serves
/// config files and diagnostics.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a service",
    note = "put `#[cordis::service(name = \"…\")]` on its definition; for a trait, the service is `dyn Trait`"
)]
pub trait Service: Send + Sync + 'static {
    /// The service's name.
    const NAME: &'static str;
}

/// A service whose callers can adjust it with [`Context::intercept`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no settings to intercept",
    note = "name their type: `impl cordis::Configurable for {Self} {{ type Config = …; }}`"
)]
pub trait Configurable: Service {
    /// The settings that a caller can adjust.
    type Config: 'static;
}

/// A service's identity, as a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ServiceKey {
    id: TypeId,
    name: &'static str,
}

impl ServiceKey {
    /// The key of `S`.
    pub fn of<S: Service + ?Sized>() -> Self {
        Self { id: TypeId::of::<S>(), name: S::NAME }
    }

    /// The service's name.
    pub fn name(&self) -> &'static str {
        self.name
    }
}

/// A name or a number under which contexts share an isolated service. See [`Context::isolate_as`].
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Label(Result<u64, Box<str>>);

impl From<u64> for Label {
    fn from(number: u64) -> Self {
        Self(Ok(number))
    }
}

impl From<&str> for Label {
    fn from(name: &str) -> Self {
        Self(Err(name.into()))
    }
}

/// The place of one service under one isolation label. It changes only under the graph's lock.
pub(crate) struct Slot {
    pub(crate) key: ServiceKey,
    pub(crate) current: RwLock<Option<Arc<Provision>>>,
    pub(crate) dependents: Mutex<Ledger<FiberId>>,
}

impl Slot {
    fn new(key: ServiceKey) -> Arc<Self> {
        Arc::new(Self { key, current: RwLock::default(), dependents: Mutex::default() })
    }
}

/// The slots that are not private to one isolated context.
#[derive(Default)]
pub(crate) struct Namespace {
    unlabelled: TypeMap<Arc<Slot>>,
    labelled: Mutex<HashMap<(TypeId, Label), Weak<Slot>>>,
}

impl Namespace {
    fn labelled(&self, key: ServiceKey, label: Label) -> Arc<Slot> {
        let mut slots = self.labelled.lock();
        if slots.len() == slots.capacity() {
            slots.retain(|_, slot| slot.strong_count() > 0);
            // Room to spare, so that the next sweep is as far off as this one was long.
            let live = slots.len();
            slots.reserve(live);
        }
        let entry = slots.entry((key.id, label)).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let slot = Slot::new(key);
            *entry = Arc::downgrade(&slot);
            slot
        })
    }
}

impl Env {
    #[inline]
    pub(crate) fn slot(&self, key: ServiceKey) -> &Arc<Slot> {
        let shared = || self.namespace.unlabelled.get_or_insert(key.id, || Slot::new(key));
        self.isolated.get(key.id).unwrap_or_else(shared)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Visibility {
    /// The provider is still loading.
    Hidden,
    Visible,
    /// On its way out; another provider may take the slot.
    Withdrawn,
}

type ReadinessTest = Box<dyn Fn(&Context) -> bool + Send + Sync>;

/// One act of providing.
pub(crate) struct Provision {
    pub(crate) id: u64,
    pub(crate) slot: Arc<Slot>,
    pub(crate) owner: FiberId,
    pub(crate) location: &'static Location<'static>,
    /// The loads bound to it.
    pub(crate) holders: AtomicUsize,
    /// The calls in flight that looked it up.
    leases: Arc<Leases>,
    pub(crate) test: Option<ReadinessTest>,
    /// Renewed whenever the test may give other answers.
    pub(crate) test_version: AtomicU64,
    visibility: AtomicU8,
    /// An `Arc<S>`.
    value: Box<dyn Any + Send + Sync>,
}

impl Provision {
    pub(crate) fn is(&self, visibility: Visibility) -> bool {
        self.visibility.load(SeqCst) == visibility as u8
    }

    pub(crate) fn set(&self, visibility: Visibility) {
        self.visibility.store(visibility as u8, SeqCst);
    }

    pub(crate) fn is_ready_for(&self, ctx: &Context) -> bool {
        let Some(test) = &self.test else { return true };
        Error::catch(|| Ok(test(ctx))).unwrap_or_else(|error| {
            let provider = crate::Fiber::new(ctx.kernel().clone(), self.owner).name();
            ctx.kernel().report(&provider, Stage::Readiness, self.location, error);
            false
        })
    }

    #[inline]
    fn value<S: Service + ?Sized>(&self) -> Option<Arc<S>> {
        self.value.downcast_ref().cloned()
    }
}

impl Registration for Provision {
    fn hide(&self) {
        self.leases.close();
    }

    fn leases(&self) -> &Arc<Leases> {
        &self.leases
    }
}

impl Load {
    #[inline]
    fn binding(&self, slot: &Arc<Slot>) -> Option<Arc<Provision>> {
        let bindings = self.bindings.get().filter(|_| self.phase() != Phase::Ended)?;
        bindings.iter().find(|(bound, _)| Arc::ptr_eq(bound, slot))?.1.upgrade()
    }
}

/// A service provided with a readiness test. See [`Context::provide_when`].
#[derive(Clone)]
pub struct Readiness {
    effect: Effect,
    provision: Weak<Provision>,
}

opaque_debug!(Readiness);

impl Readiness {
    /// Asks the test again for each dependent.
    pub fn recheck(&self) {
        if let Some(provision) = self.provision.upgrade() {
            self.effect.load.kernel.apply(|graph| graph.recheck(&provision));
        }
    }

    /// The effect that provides the service.
    pub fn effect(&self) -> &Effect {
        &self.effect
    }
}

type Layer<S> = Arc<dyn Fn(&mut <S as Configurable>::Config) + Send + Sync>;

/// The intercept layers of `S`, from the root inwards.
struct Layers<S: Configurable + ?Sized>(Vec<Layer<S>>);

impl Context {
    /// Provides `service` until the effect is undone. Others see it while this fiber is active.
    ///
    /// Its dependents finish unloading before any of this fiber's disposers starts.
    ///
    /// # Errors
    /// [`KernelError::Duplicate`] if it is provided already, or [`KernelError::Inactive`].
    #[track_caller]
    pub fn provide<S: Service + ?Sized>(&self, service: Arc<S>) -> Result<Effect, KernelError> {
        Ok(self.provide_any(ServiceKey::of::<S>(), Box::new(service), None)?.effect)
    }

    /// Like [`provide`](Self::provide), but a dependent counts the service as absent unless `test`
    /// returns true for its context. A panic counts as false, and is reported.
    ///
    /// # Errors
    /// Those of [`provide`](Self::provide).
    #[track_caller]
    pub fn provide_when<S: Service + ?Sized>(
        &self,
        service: Arc<S>,
        test: impl Fn(&Context) -> bool + Send + Sync + 'static,
    ) -> Result<Readiness, KernelError> {
        self.provide_any(ServiceKey::of::<S>(), Box::new(service), Some(Box::new(test)))
    }

    #[track_caller]
    fn provide_any(
        &self,
        key: ServiceKey,
        value: Box<dyn Any + Send + Sync>,
        test: Option<ReadinessTest>,
    ) -> Result<Readiness, KernelError> {
        let id = self.kernel().next_id();
        let (location, mut weak) = (Location::caller(), Weak::new());
        let effect = self.register(Kind::Service(id), key.name, |effect| {
            let provision = Arc::new(Provision {
                id,
                slot: self.env.slot(key).clone(),
                owner: self.load.fiber,
                location,
                holders: AtomicUsize::new(0),
                leases: Leases::new(Frame::effect(&self.load, effect)),
                test,
                test_version: AtomicU64::new(id),
                visibility: AtomicU8::new(Visibility::Hidden as u8),
                value,
            });
            weak = Arc::downgrade(&provision);
            self.kernel().apply(|graph| graph.install(&provision))?;
            Ok::<_, KernelError>(Undo::Service(provision))
        })?;
        Ok(Readiness { effect: effect.registered()?, provision: weak })
    }

    /// The service that this load or an ancestor is bound to, else the one that is visible now.
    ///
    /// Unlike an [`Inject`](crate::Inject) parameter, a lookup ties no lifetimes: the provider may
    /// unload while the caller still holds the value.
    #[inline]
    pub fn get<S: Service + ?Sized>(&self) -> Option<Arc<S>> {
        self.find(ServiceKey::of::<S>())?.value()
    }

    /// Like [`get`](Self::get), for one piece of work. The service's effect is not undone, nor any
    /// older one of its provider, until the [`Lease`] is dropped or the unload's deadline passes.
    pub fn lease<S: Service + ?Sized>(&self) -> Option<(Arc<S>, Lease)> {
        let provision = self.find(ServiceKey::of::<S>())?;
        Some((provision.value()?, provision.leases.acquire()?))
    }

    #[inline]
    fn find(&self, key: ServiceKey) -> Option<Arc<Provision>> {
        let slot = self.env.slot(key);
        self.load.lineage().find_map(|load| load.binding(slot)).or_else(|| self.visible(slot))
    }

    fn visible(&self, slot: &Slot) -> Option<Arc<Provision>> {
        let provision = slot.current.read().clone()?;
        let own = provision.owner == self.load.fiber && self.load.phase() != Phase::Ended;
        (own || provision.is(Visibility::Visible) && provision.is_ready_for(self))
            .then_some(provision)
    }

    pub(crate) fn bound<S: Service + ?Sized>(&self) -> Option<Arc<S>> {
        self.load.binding(self.env.slot(ServiceKey::of::<S>()))?.value()
    }

    /// A context with a slot of its own for `S`. Nothing provided outside is seen inside, nor the
    /// other way round.
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> cordis::Result<()> {
    /// #[cordis::service(name = "port")]
    /// struct Port(u16);
    ///
    /// let root = cordis::Root::tokio();
    /// let admin = root.isolate::<Port>();
    /// root.provide(Arc::new(Port(80)))?;
    /// admin.provide(Arc::new(Port(9000)))?;
    /// assert_eq!(admin.get::<Port>().unwrap().0, 9000);
    /// assert_eq!(root.get::<Port>().unwrap().0, 80);
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn isolate<S: Service + ?Sized>(&self) -> Self {
        let key = ServiceKey::of::<S>();
        self.derive(|env| env.isolated.set(key.id, Slot::new(key)))
    }

    /// Like [`isolate`](Self::isolate), but all contexts that give the same label share one slot.
    #[must_use]
    pub fn isolate_as<S: Service + ?Sized>(&self, label: impl Into<Label>) -> Self {
        let key = ServiceKey::of::<S>();
        let slot = self.env.namespace.labelled(key, label.into());
        self.derive(|env| env.isolated.set(key.id, slot))
    }

    /// A context that shares only `allowed` with the outside. Every other service is isolated,
    /// under every label, so plugins below can neither use nor replace it.
    #[must_use]
    pub fn allow_only(&self, allowed: impl IntoIterator<Item = ServiceKey>) -> Self {
        let mut shared = Overrides::default();
        for key in allowed {
            shared.set(key.id, self.env.slot(key).clone());
        }
        self.derive(|env| (env.namespace, env.isolated) = (Arc::default(), shared))
    }

    /// A context whose calls to `S` use adjusted settings. The service reads them with
    /// [`intercepted`](Self::intercepted).
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// #[cordis::service(name = "http")]
    /// struct Http;
    ///
    /// struct Limits { retries: u32, seconds: u32 }
    ///
    /// impl cordis::Configurable for Http {
    ///     type Config = Limits;
    /// }
    ///
    /// let root = cordis::Root::tokio();
    /// let caller = root.intercept::<Http>(|limits| limits.retries = 0);
    /// let limits = caller.intercepted::<Http>(Limits { retries: 3, seconds: 30 });
    /// assert_eq!((limits.retries, limits.seconds), (0, 30));
    /// # }
    /// ```
    #[must_use]
    pub fn intercept<S: Configurable + ?Sized>(
        &self,
        layer: impl Fn(&mut S::Config) + Send + Sync + 'static,
    ) -> Self {
        let mut layers = self.layers::<S>().to_vec();
        layers.push(Arc::new(layer));
        self.extend(Layers::<S>(layers))
    }

    /// The settings of `S` for this caller: `base`, then each intercept layer from the root inwards.
    pub fn intercepted<S: Configurable + ?Sized>(&self, mut base: S::Config) -> S::Config {
        self.layers::<S>().iter().for_each(|layer| layer(&mut base));
        base
    }

    fn layers<S: Configurable + ?Sized>(&self) -> &[Layer<S>] {
        self.metadata::<Layers<S>>().map_or(&[], |layers| &layers.0)
    }
}
