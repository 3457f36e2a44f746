//! What the test has asked for and seen, and the rules that must hold at every moment.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use cordis::{Context, Effect, Fiber, FiberState};

use super::case::{Pick, Request};
use super::spec::{Listener, Mounted, Offer, ROOT, SERVICES, Slot};

/// How often each situation was reached.
pub type Coverage = BTreeMap<&'static str, u64>;

/// Notes a broken rule. A panic would be contained by the kernel.
macro_rules! ensure {
    ($record:expr, $holds:expr, $($message:tt)+) => {
        if !$holds {
            let message = format!($($message)+);
            $record.violations.push(message);
        }
    };
}
pub(super) use ensure;

pub struct FiberRecord {
    pub mounted: Mounted,
    pub handle: Option<Fiber>,
    /// The effect by which its parent owns it.
    pub effect: usize,
    /// The nearest scope's fiber, which may be this one.
    pub scope: usize,
    /// `None` if it is invalid.
    pub config: Option<usize>,
    /// How many restarts and updates it has accepted.
    pub wishes: usize,
    pub load: Option<usize>,
    /// The state that the observer last heard of.
    pub heard: FiberState,
    /// Setups that succeeded without being stale, less the activations that were heard of.
    pub successes: isize,
}

impl FiberRecord {
    pub fn new(mounted: Mounted, effect: usize, scope: usize, config: Option<usize>) -> Self {
        let heard = FiberState::Pending;
        Self {
            mounted,
            handle: None,
            effect,
            scope,
            config,
            wishes: 0,
            load: None,
            heard,
            successes: 0,
        }
    }
}

pub struct LoadRecord {
    pub fiber: usize,
    pub ctx: Context,
    pub config: Option<usize>,
    pub wishes: usize,
    pub bound: [Option<usize>; SERVICES],
    pub in_setup: bool,
    pub failure: Option<usize>,
    pub unwinding: bool,
    pub ended: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Fiber(usize),
    Offer(Offer),
    Listener(Listener),
    Disposer { started: bool, ended: bool },
    Task,
}

pub struct EffectRecord {
    pub load: usize,
    pub kind: Kind,
    pub handle: Option<Effect>,
    /// It was refused, disposed by hand, or used up.
    pub removed: bool,
    /// It was gone when the kernel last settled.
    pub buried: bool,
    /// Alive while the kernel holds the effect's value or closure.
    pub probe: Weak<()>,
}

#[derive(Default)]
pub struct Record {
    pub fibers: Vec<FiberRecord>,
    pub loads: Vec<LoadRecord>,
    pub effects: Vec<EffectRecord>,
    pub requests: Vec<Request>,
    /// How often each injected failure has surfaced.
    pub failures: Vec<usize>,
    pub open_waits: usize,
    pub transitions: Vec<(Fiber, FiberState, FiberState)>,
    /// Since the kernel last settled: what operations aimed at, and who loaded or unloaded.
    pub targets: Vec<usize>,
    pub target_slots: Vec<Slot>,
    pub moved: Vec<usize>,
    pub coverage: Coverage,
    pub violations: Vec<String>,
}

impl Record {
    pub fn reached(&mut self, situation: &'static str, reached: bool) {
        if reached {
            *self.coverage.entry(situation).or_default() += 1;
        }
    }

    pub fn is_live(&self, effect: usize) -> bool {
        let effect = &self.effects[effect];
        !effect.removed && !self.loads[effect.load].unwinding
    }

    /// Whether its fiber is unloading. Until a disposer runs, the test can't tell if the kernel has
    /// begun to undo effects.
    pub fn is_leaving(&self, effect: usize) -> bool {
        self.loads[self.effects[effect].load].ctx.fiber().state() == FiberState::Unloading
    }

    pub fn offer(&self, effect: usize) -> Option<Offer> {
        if let Kind::Offer(offer) = self.effects[effect].kind { Some(offer) } else { None }
    }

    pub fn live_offers(&self) -> impl Iterator<Item = Offer> {
        (0..self.effects.len()).filter(|&id| self.is_live(id)).filter_map(|id| self.offer(id))
    }

    pub fn open_load(&self, fiber: usize) -> Option<&LoadRecord> {
        self.fibers[fiber].load.map(|load| &self.loads[load]).filter(|load| !load.ended)
    }

    pub fn pick_load(&self, pick: Pick) -> Option<usize> {
        choose(pick, 0..self.loads.len(), |load| !self.loads[load].ended)
    }

    pub fn pick_effect(&self, pick: Pick, fits: fn(Kind) -> bool) -> Option<usize> {
        // The first stands for the root.
        let fitting = (1..self.effects.len()).filter(|&id| fits(self.effects[id].kind));
        choose(pick, fitting, |id| self.is_live(id))
    }

    /// Comes before the kernel's call, which may run other callbacks before it returns.
    pub fn add_effect(
        &mut self,
        load: usize,
        kind: impl FnOnce(usize) -> Kind,
    ) -> (usize, Arc<()>) {
        let (id, probe) = (self.effects.len(), Arc::new(()));
        self.effects.push(EffectRecord {
            load,
            kind: kind(id),
            handle: None,
            removed: self.loads[load].unwinding,
            buried: false,
            probe: Arc::downgrade(&probe),
        });
        (id, probe)
    }

    pub fn registered(&mut self, id: usize, accepted: bool) {
        let EffectRecord { load, removed, kind, .. } = self.effects[id];
        if accepted {
            // A fiber can be disposed by its own setup before mounting returns.
            let late = removed && !matches!(kind, Kind::Fiber(_));
            ensure!(self, !late, "{kind:?} was accepted by load {load}, which is unloading");
        } else {
            ensure!(self, self.loads[load].ctx.is_stale(), "live load {load} refused {kind:?}");
            self.effects[id].removed = true;
            self.reached("registration refused", true);
        }
    }

    pub fn begin_load(
        &mut self,
        fiber: usize,
        ctx: &Context,
        config: Option<usize>,
        bound: [Option<usize>; SERVICES],
    ) -> usize {
        ensure!(self, self.open_load(fiber).is_none(), "two loads of fiber {fiber} overlap");
        let FiberRecord { mounted, wishes, effect, config: wanted, .. } = self.fibers[fiber];
        let disposed = fiber != ROOT && self.effects[effect].removed;
        ensure!(self, !disposed, "fiber {fiber} loads after its disposal");
        ensure!(self, config == wanted, "fiber {fiber} loads with old config");
        for (service, id) in bound.into_iter().enumerate() {
            let Some(id) = id else { continue };
            let slot = self.offer(id).map(|offer| offer.slot);
            ensure!(self, slot == Some(mounted.slot(service)), "fiber {fiber} crossed a label");
            ensure!(self, self.is_live(id), "fiber {fiber} starts with the closed service {id}");
            let early = self.loads[self.effects[id].load].in_setup;
            ensure!(self, !early, "fiber {fiber} got service {id} while its provider loads");
        }
        self.reached("reload", self.fibers[fiber].load.is_some());
        self.reached(
            "bound under a label",
            (0..SERVICES).any(|it| bound[it].is_some() && mounted.labels[it] != 0),
        );
        self.moved.push(fiber);
        self.fibers[fiber].load = Some(self.loads.len());
        self.fibers[fiber].handle = Some(ctx.fiber());
        self.loads.push(LoadRecord {
            fiber,
            ctx: ctx.clone(),
            config,
            wishes,
            bound,
            in_setup: false,
            failure: None,
            unwinding: false,
            ended: false,
        });
        self.loads.len() - 1
    }

    /// A load that is still open and bound to the service.
    pub fn user_of(&self, offer: usize) -> Option<usize> {
        self.loads.iter().position(|load| !load.ended && load.bound.contains(&Some(offer)))
    }

    /// The unload of `load` has come to a disposer, which is older than the effects from `newer` on.
    pub fn unwind_to(&mut self, load: usize, newer: usize) {
        ensure!(self, !self.loads[load].in_setup, "load {load} unwinds during its setup");
        self.loads[load].unwinding = true;
        for id in 0..self.effects.len() {
            if self.effects[id].load != load {
                continue;
            }
            let over = match self.effects[id].kind {
                Kind::Offer(_) => {
                    ensure!(self, self.user_of(id).is_none(), "service {id} closes while in use");
                    true
                }
                Kind::Fiber(child) => id == 0 || self.open_load(child).is_none(),
                Kind::Disposer { ended, .. } => ended || self.effects[id].handle.is_none(),
                Kind::Task => self.effects[id].probe.strong_count() == 0,
                Kind::Listener(_) => true,
            };
            ensure!(self, over || id < newer, "load {load} unwinds past effect {id}");
        }
    }

    pub fn end_load(&mut self, load: usize) {
        self.unwind_to(load, 0);
        self.loads[load].ended = true;
        self.moved.push(self.loads[load].fiber);
    }

    pub fn start_disposer(&mut self, id: usize) {
        let EffectRecord { load, removed, kind, .. } = self.effects[id];
        let fresh = matches!(kind, Kind::Disposer { started: false, .. });
        ensure!(self, fresh && !self.loads[load].ended, "disposer {id} runs twice or late");
        self.effects[id].kind = Kind::Disposer { started: true, ended: false };
        if !removed {
            self.unwind_to(load, id + 1);
        }
    }

    pub fn inject(&mut self) -> usize {
        self.failures.push(0);
        self.failures.len() - 1
    }

    /// Counts the injected failure that `error` tells of, and returns its number.
    pub fn surfaced(&mut self, error: &dyn std::fmt::Display) -> Option<usize> {
        let number = failure_in(error);
        ensure!(self, number.is_some(), "an error that nobody injected: {error}");
        number.inspect(|&number| self.failures[number] += 1)
    }
}

pub fn failure_in(error: &dyn std::fmt::Display) -> Option<usize> {
    error.to_string().rsplit_once('#')?.1.parse().ok()
}

fn choose(
    pick: Pick,
    all: impl Iterator<Item = usize> + Clone,
    is_live: impl Fn(usize) -> bool,
) -> Option<usize> {
    let (Pick::Live(number) | Pick::Any(number)) = pick;
    let mut fitting = all.filter(|&id| matches!(pick, Pick::Any(_)) || is_live(id));
    fitting.nth(number.checked_rem(fitting.clone().count())?)
}
