//! Where listeners are kept: one copy-on-write list for each event in each scope.

use std::any::{Any, TypeId};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::panic::Location;
use std::sync::Arc;

use arc_swap::{ArcSwapOption, Guard};

use crate::context::ListenerFilter;
use crate::lease::{Leases, Registration};
use crate::scope::ScopeNode;
use crate::sync::{AtomicUsize, Mutex, Ordering::SeqCst};
use crate::{Context, Effect, Error, Event, Lease, Stage};

/// Sorts listeners: by priority, then by order of registration.
pub(super) type Rank = (Reverse<i32>, i64);

/// One listener. `C` is the `dyn Fn` of its event's mode.
pub(super) struct Subscriber<C: ?Sized> {
    /// `None` only while it is being dropped.
    pub(super) function: Option<Box<C>>,
    pub(super) ctx: Context,
    pub(super) effect: u64,
    pub(super) site: &'static Location<'static>,
    pub(super) rank: Rank,
    pub(super) once: bool,
    pub(super) global: bool,
    pub(super) leases: Arc<Leases>,
    pub(super) channel: Arc<Channel<C>>,
}

impl<C: ?Sized + Send + Sync> Subscriber<C> {
    #[inline]
    pub(super) fn function(&self) -> &C {
        self.function.as_deref().unwrap_or_else(|| unreachable!("only `drop` takes it"))
    }

    #[inline]
    pub(super) fn span<E: Event>(&self) -> tracing::Span {
        tracing::trace_span!("listener", event = E::NAME, plugin = &*self.ctx.load.name, at = %self.site)
    }

    /// Whether a synchronous call may start now.
    #[inline]
    pub(super) fn admit(&self, filter: Option<&ListenerFilter>) -> bool {
        !self.leases.is_closed() && self.passes(filter) && (!self.once || self.claim())
    }

    /// A lease, if an async call may start now.
    #[inline]
    pub(super) fn admit_async(&self, filter: Option<&ListenerFilter>) -> Option<Lease> {
        let lease = self.leases.acquire()?;
        (self.passes(filter) && (!self.once || self.claim())).then_some(lease)
    }

    #[inline]
    fn passes(&self, filter: Option<&ListenerFilter>) -> bool {
        filter.is_none_or(|filter| self.global || filter(&self.ctx))
    }

    /// Removes a `once` listener. Of several dispatches, one gets true.
    fn claim(&self) -> bool {
        let claimed = self.leases.close();
        if claimed {
            self.channel.remove(self.rank);
        }
        claimed
    }

    /// Ends the effect of a `once` listener, now that its call is over.
    #[inline]
    pub(super) fn called(&self) {
        if self.once {
            Effect { load: self.ctx.load.clone(), id: self.effect }.dispose();
        }
    }
}

impl<C: ?Sized> Drop for Subscriber<C> {
    /// The last to hold a listener may be a dispatch, which its destructor must not panic.
    fn drop(&mut self) {
        let dropped = Error::catch(|| {
            self.function = None;
            Ok(())
        });
        dropped.unwrap_or_else(|panic| self.ctx.load.report(Stage::Disposer, self.site, panic));
    }
}

impl<C: ?Sized + Send + Sync> Registration for Subscriber<C> {
    fn hide(&self) {
        self.claim();
    }

    fn leases(&self) -> &Arc<Leases> {
        &self.leases
    }
}

pub(super) type List<C> = Vec<Arc<Subscriber<C>>>;

pub(super) struct Channel<C: ?Sized> {
    subscribers: Mutex<Subscribers<C>>,
    len: AtomicUsize,
    /// Built by the first dispatch after a change, so that many registrations don't each copy it.
    list: ArcSwapOption<List<C>>,
}

struct Subscribers<C: ?Sized> {
    by_rank: BTreeMap<Rank, Arc<Subscriber<C>>>,
    listed: bool,
}

impl<C: ?Sized> Channel<C> {
    /// Does nothing if an unload has hidden `subscriber` already.
    pub(super) fn insert(&self, subscriber: &Arc<Subscriber<C>>) {
        self.edit(|by_rank| {
            if !subscriber.leases.is_closed() {
                by_rank.insert(subscriber.rank, subscriber.clone());
            }
        });
    }

    fn remove(&self, rank: Rank) {
        self.edit(|by_rank| by_rank.remove(&rank));
    }

    fn edit<R>(&self, edit: impl FnOnce(&mut BTreeMap<Rank, Arc<Subscriber<C>>>) -> R) -> R {
        let mut subscribers = self.subscribers.lock();
        let result = edit(&mut subscribers.by_rank);
        self.len.store(subscribers.by_rank.len(), SeqCst);
        let outdated = std::mem::take(&mut subscribers.listed).then(|| self.list.swap(None));
        drop(subscribers);
        drop(outdated);
        result
    }

    #[inline]
    fn snapshot(&self) -> Snapshot<C> {
        let list = self.list.load();
        if list.is_some() { Snapshot(list) } else { self.rebuild() }
    }

    #[cold]
    fn rebuild(&self) -> Snapshot<C> {
        let mut subscribers = self.subscribers.lock();
        if !std::mem::replace(&mut subscribers.listed, true) {
            self.list.store(Some(Arc::new(subscribers.by_rank.values().cloned().collect())));
        }
        Snapshot(self.list.load())
    }
}

/// The listeners of one dispatch, in order. Reading it writes to no memory that threads share.
pub(super) struct Snapshot<C: ?Sized>(Guard<Option<Arc<List<C>>>>);

impl<C: ?Sized> Snapshot<C> {
    /// The list in a form that may be held across an `.await`.
    pub(super) fn into_shared(self) -> Option<Arc<List<C>>> {
        Guard::into_inner(self.0)
    }
}

impl<C: ?Sized> Deref for Snapshot<C> {
    type Target = [Arc<Subscriber<C>>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }
}

/// A channel of any event.
pub(crate) trait AnyChannel: Any + Send + Sync {
    fn is_empty(&self) -> bool;
}

impl<C: ?Sized + Send + Sync + 'static> AnyChannel for Channel<C> {
    #[inline]
    fn is_empty(&self) -> bool {
        self.len.load(SeqCst) == 0
    }
}

impl ScopeNode {
    /// `None` if `E` has listeners of another mode, which takes an event written by hand with two.
    pub(super) fn channel<E: Event, C: ?Sized + Send + Sync + 'static>(
        &self,
    ) -> Option<Arc<Channel<C>>> {
        let make = || -> Arc<dyn AnyChannel> {
            Arc::new(Channel::<C> {
                subscribers: Mutex::new(Subscribers { by_rank: BTreeMap::new(), listed: false }),
                len: AtomicUsize::new(0),
                list: ArcSwapOption::empty(),
            })
        };
        let channel = self.channels.get_or_insert(TypeId::of::<E>(), make).clone();
        (channel as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// The channels of `E`, here and above, that have a listener.
    #[inline]
    fn heard_by<E: Event>(&self) -> impl Iterator<Item = &dyn AnyChannel> {
        let channels = self.lineage().filter_map(|scope| scope.channels.get(TypeId::of::<E>()));
        channels.map(|channel| &**channel).filter(|channel| !channel.is_empty())
    }

    #[inline]
    pub(crate) fn has_listeners<E: Event>(&self) -> bool {
        self.heard_by::<E>().next().is_some()
    }

    #[inline]
    pub(super) fn snapshot<E: Event, C: ?Sized + 'static>(&self) -> Option<Snapshot<C>> {
        let channels = self.heard_by::<E>();
        let mut channels =
            channels.filter_map(|any| (any as &dyn Any).downcast_ref::<Channel<C>>());
        let nearest = channels.next()?.snapshot();
        let Some(second) = channels.next() else { return Some(nearest) };
        let mut merged = nearest.to_vec();
        for channel in [second].into_iter().chain(channels) {
            merged.extend_from_slice(&channel.snapshot());
        }
        merged.sort_by_key(|subscriber| subscriber.rank);
        Some(Snapshot(Guard::from_inner(Some(Arc::new(merged)))))
    }
}
