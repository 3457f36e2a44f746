//! The reference model: what the specification says, as pure functions that know no history.

use cordis::FiberState::{self, Active, Failed, Pending};
use cordis::event::Mode;

pub const SERVICES: usize = 3;
pub const ROOT: usize = 0;

/// A service and an isolation label.
pub type Slot = (usize, usize);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Need {
    No,
    Required,
    Optional,
}

/// A mounted plugin.
#[derive(Debug, Clone, Copy)]
pub struct Mounted {
    pub id: usize,
    pub parent: usize,
    pub labels: [usize; SERVICES],
    pub needs: [Need; SERVICES],
    pub declares: [bool; SERVICES],
    /// With its present config it fails, always or if a required service is sour.
    pub fails: bool,
    pub picky: bool,
}

impl Mounted {
    pub fn slot(&self, service: usize) -> Slot {
        (service, self.labels[service])
    }

    pub fn slots(&self, need: Need) -> impl Iterator<Item = Slot> {
        (0..SERVICES).filter(move |&it| self.needs[it] == need).map(|it| self.slot(it))
    }
}

/// One act of providing.
#[derive(Debug, Clone, Copy)]
pub struct Offer {
    pub id: usize,
    pub owner: usize,
    pub slot: Slot,
    pub sour: bool,
}

/// Where a configuration comes to rest.
pub struct Settled {
    pub fibers: Vec<Mounted>,
    offers: Vec<Offer>,
    active: Vec<usize>,
}

impl Settled {
    /// Starts from nothing but the root, and loads whatever can load until nothing more can.
    pub fn new(fibers: Vec<Mounted>, offers: Vec<Offer>) -> Self {
        let mut this = Self { fibers, offers, active: vec![ROOT] };
        while let Some(next) = this.fibers.iter().find(|fiber| {
            !this.active.contains(&fiber.id)
                && this.active.contains(&fiber.parent)
                && this.state(fiber) == Active
        }) {
            this.active.push(next.id);
        }
        this
    }

    pub fn visible(&self) -> impl Iterator<Item = &Offer> {
        self.offers.iter().filter(|offer| self.active.contains(&offer.owner))
    }

    pub fn lookup(&self, slot: Slot) -> Option<&Offer> {
        self.visible().find(|offer| offer.slot == slot)
    }

    pub fn unmet(&self, fiber: &Mounted) -> impl Iterator<Item = Slot> {
        fiber.slots(Need::Required).filter(|&slot| self.lookup(slot).is_none())
    }

    pub fn state(&self, fiber: &Mounted) -> FiberState {
        let sour = |slot| self.lookup(slot).is_some_and(|offer| offer.sour);
        if self.unmet(fiber).next().is_some() {
            Pending
        } else if fiber.fails || fiber.picky && fiber.slots(Need::Required).any(sour) {
            Failed
        } else {
            Active
        }
    }
}

/// Everything that `from` leads to, itself included.
pub fn reach(mut from: Vec<usize>, next: impl Fn(usize) -> Vec<usize>) -> Vec<usize> {
    let mut seen = Vec::new();
    while let Some(id) = from.pop() {
        if !seen.contains(&id) {
            seen.push(id);
            from.extend(next(id));
        }
    }
    seen
}

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub mode: Mode,
    pub priority: i32,
    pub prepend: bool,
    pub once: bool,
    pub global: bool,
    /// Whether its context passes a dispatch's filter.
    pub tagged: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Listener {
    pub id: usize,
    pub scope: usize,
    pub options: Options,
}

/// Whom a dispatch calls, in order. `listeners` are in order of registration, and `scopes` are the
/// dispatch's own and those above it.
pub fn audience(
    listeners: impl Iterator<Item = Listener>,
    mode: Mode,
    scopes: &[usize],
    filtered: bool,
) -> Vec<usize> {
    let mut line: Vec<Listener> = Vec::new();
    for new in listeners {
        let Options { priority, prepend, global, tagged, .. } = new.options;
        if new.options.mode == mode
            && (global || scopes.contains(&new.scope) && (tagged || !filtered))
        {
            let stays_ahead = |old: &&Listener| {
                old.options.priority > priority || old.options.priority == priority && !prepend
            };
            line.insert(line.iter().take_while(stays_ahead).count(), new);
        }
    }
    line.iter().map(|listener| listener.id).collect()
}

/// What a listener does with one call.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reply {
    Pass,
    Answer,
    /// With the number of the failure.
    Fail(usize),
}

/// The listeners that had a hand in the result, or the failures that came back.
pub type Outcome = Result<Vec<usize>, Vec<usize>>;

pub fn ends_dispatch(mode: Mode, reply: Reply) -> bool {
    reply != Reply::Pass && !matches!(mode, Mode::Emit | Mode::Parallel)
}

/// The result of a dispatch that made `calls`. In a waterfall each listener signs the payload on
/// its way in and the result on its way out, and the terminal signs as the root.
pub fn outcome(mode: Mode, calls: &[(usize, Reply)]) -> Outcome {
    let ids = calls.iter().map(|call| call.0);
    let failure = |call: &(_, Reply)| if let Reply::Fail(n) = call.1 { Some(n) } else { None };
    let failures: Vec<_> = calls.iter().filter_map(failure).collect();
    let answer = calls.iter().find(|call| call.1 == Reply::Answer).map(|call| call.0);
    match mode {
        Mode::Emit => Ok(Vec::new()),
        _ if !failures.is_empty() => Err(failures),
        Mode::Parallel => Ok(ids.collect()),
        Mode::Bail | Mode::Serial => Ok(answer.into_iter().collect()),
        Mode::Waterfall => {
            Ok(ids.clone().chain(answer.is_none().then_some(ROOT)).chain(ids.rev()).collect())
        }
    }
}
