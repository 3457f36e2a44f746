//! The generated sequences.

use cordis::event::Mode;
use proptest::collection::vec;
use proptest::prelude::*;

use super::spec::{Need, Options, SERVICES};

const MODES: [Mode; 5] = [Mode::Emit, Mode::Bail, Mode::Parallel, Mode::Serial, Mode::Waterfall];
const BLUEPRINTS: usize = 4;

#[derive(Debug, Clone)]
pub struct Case {
    pub schedule: u64,
    /// In how many of four cases the runtime forbids running inline.
    pub deferrals: u64,
    /// An observer delays loads until it has heard of them, so some runs have none.
    pub observed: bool,
    pub blueprints: Vec<Blueprint>,
    pub steps: Vec<(Request, Pause)>,
    /// What callbacks ask for. Each is used once, so user code always terminates.
    pub requests: Vec<Request>,
}

/// What a setup does. A plugin's config is the index of one.
#[derive(Debug, Clone)]
pub struct Blueprint {
    pub ops: Vec<Op>,
    pub then: Behaviour,
    pub picky: bool,
}

/// What a setup, a disposer or a listener does besides its job, in this order.
#[derive(Debug, Clone, Copy)]
pub struct Behaviour {
    /// In milliseconds.
    pub delay: u64,
    pub requests: bool,
    pub fault: Option<Fault>,
}

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    Error,
    Panic,
}

#[derive(Debug, Clone, Copy)]
pub enum Pause {
    None,
    Millis(u64),
    Settle,
}

#[derive(Debug, Clone, Copy)]
pub struct Request {
    /// Whose context it is made through; `None` for the caller's.
    pub through: Option<Pick>,
    pub op: Op,
}

/// One of the things that exist when it is used: a live one, or one of all there have been.
#[derive(Debug, Clone, Copy)]
pub enum Pick {
    Live(usize),
    Any(usize),
}

#[derive(Debug, Clone, Copy)]
pub enum Target {
    Own,
    Parent,
    Other(Pick),
}

/// A service, and its shared label or else a fresh one.
pub type Isolation = Option<(usize, Option<usize>)>;

#[derive(Debug, Clone, Copy)]
pub enum Op {
    Mount {
        config: usize,
        needs: [Need; SERVICES],
        isolation: Isolation,
        declares: bool,
    },
    Scope(Isolation),
    Provide {
        service: usize,
        sour: bool,
    },
    Listen {
        options: Options,
        answers: bool,
        behaviour: Behaviour,
    },
    Defer {
        sync: bool,
        behaviour: Behaviour,
    },
    Spawn,
    Withdraw(Pick),
    /// Disposes a listener, a disposer or a task by hand.
    Undo {
        effect: Pick,
        awaited: bool,
    },
    Dispose(Target),
    Restart(Target),
    /// `None` is invalid config.
    Update(Target, Option<usize>),
    Dispatch {
        mode: Mode,
        filtered: bool,
    },
}

/// Reads choices off one number. Nested strategies would cost more than running the sequence.
struct Dice {
    number: u64,
    /// Leaves events out, so that dependencies are dense enough to form rings.
    tangled: bool,
}

impl Dice {
    fn below(&mut self, sides: usize) -> usize {
        let roll = self.number % sides as u64;
        self.number /= sides as u64;
        roll as usize
    }

    fn one_in(&mut self, sides: usize) -> bool {
        self.below(sides) == sides - 1
    }

    fn of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn pick(&mut self) -> Pick {
        if self.one_in(10) { Pick::Any(self.below(60)) } else { Pick::Live(self.below(60)) }
    }

    fn target(&mut self) -> Target {
        let other = Target::Other(self.pick());
        self.of(&[other, other, other, Target::Own, Target::Parent])
    }

    fn isolation(&mut self) -> Isolation {
        self.one_in(5).then(|| (self.below(SERVICES), self.of(&[None, Some(1), Some(1), Some(2)])))
    }

    fn mode(&mut self) -> Mode {
        self.of(&MODES)
    }

    fn behaviour(&mut self) -> Behaviour {
        Behaviour {
            delay: self.of(&[0, 0, 0, 1, 2, 3]),
            requests: self.one_in(3),
            fault: self.one_in(6).then(|| self.of(&[Fault::Error, Fault::Panic])),
        }
    }

    fn mount(&mut self) -> Op {
        use Need::{No, Optional, Required};
        Op::Mount {
            config: self.below(BLUEPRINTS),
            needs: [(); SERVICES]
                .map(|()| self.of(&[No, No, No, No, Required, Optional, Optional])),
            isolation: self.isolation(),
            declares: self.one_in(2),
        }
    }

    fn registration(&mut self) -> Op {
        let kinds = if self.tangled { 10 } else { 16 };
        match self.below(kinds) {
            0..5 => Op::Provide { service: self.below(SERVICES), sour: self.one_in(4) },
            5..8 => Op::Defer { sync: self.one_in(3), behaviour: self.behaviour() },
            8..10 => self.mount(),
            10 => Op::Scope(self.isolation()),
            11 => Op::Spawn,
            _ => Op::Listen {
                options: Options {
                    mode: self.mode(),
                    priority: self.of(&[0, 0, 0, 1, -1]),
                    prepend: self.one_in(3),
                    once: self.one_in(4),
                    global: self.one_in(5),
                    tagged: self.one_in(2),
                },
                answers: self.one_in(4),
                behaviour: self.behaviour(),
            },
        }
    }

    fn request(&mut self) -> Request {
        let kinds = if self.tangled { 16 } else { 20 };
        let op = match self.below(kinds) {
            5..8 if self.tangled => self.mount(),
            0..5 => self.mount(),
            5..9 => self.registration(),
            9 => Op::Withdraw(self.pick()),
            10 => Op::Undo { effect: self.pick(), awaited: self.one_in(2) },
            11 => Op::Dispose(self.target()),
            12..14 => Op::Restart(self.target()),
            14..16 => Op::Update(self.target(), (!self.one_in(6)).then(|| self.below(BLUEPRINTS))),
            _ => Op::Dispatch { mode: self.mode(), filtered: self.one_in(4) },
        };
        Request { through: self.one_in(3).then(|| self.pick()), op }
    }

    fn pause(&mut self) -> Pause {
        let millis = Pause::Millis(self.of(&[0, 1, 2]));
        self.of(&[Pause::Settle, Pause::None, Pause::None, millis, millis])
    }
}

fn rolled<T: std::fmt::Debug>(tangled: bool, read: fn(&mut Dice) -> T) -> impl Strategy<Value = T> {
    any::<u64>().no_shrink().prop_map(move |number| read(&mut Dice { number, tangled }))
}

pub fn cases() -> impl Strategy<Value = Case> {
    prop_oneof![cases_of(false), cases_of(true)]
}

fn cases_of(tangled: bool) -> impl Strategy<Value = Case> {
    let blueprint = (
        vec(rolled(tangled, Dice::registration), 0..5),
        rolled(tangled, |it| (it.behaviour(), it.one_in(4))),
    )
        .prop_map(|(ops, (then, picky))| Blueprint { ops, then, picky });
    let settings =
        rolled(tangled, |it| (it.of(&[0, 0, 1, 2, 4]), !it.one_in(3), it.mode(), it.number));
    let steps =
        vec(rolled(tangled, |it| (it.pause(), it.request())).prop_map(|(a, b)| (b, a)), 1..24);
    (settings, vec(blueprint, BLUEPRINTS), steps, vec(rolled(tangled, Dice::request), 0..8))
        .prop_map(|((deferrals, observed, favourite, schedule), blueprints, steps, requests)| {
            let mut case = Case { schedule, deferrals, observed, blueprints, steps, requests };
            case.tidy(favourite);
            case
        })
}

impl Case {
    fn tidy(&mut self, favourite: Mode) {
        // A blueprint mounts only later ones, so that the tree is finite.
        for (own, blueprint) in self.blueprints.iter_mut().enumerate() {
            blueprint.ops.retain(|op| !matches!(op, Op::Mount { config, .. } if *config <= own));
        }
        // Most events share one mode, or dispatches would seldom find several listeners.
        let requests = self.steps.iter_mut().map(|step| &mut step.0).chain(&mut self.requests);
        let ops = self.blueprints.iter_mut().flat_map(|blueprint| &mut blueprint.ops);
        for op in ops.chain(requests.map(|request| &mut request.op)) {
            if let Op::Listen { options: Options { mode, .. }, .. } | Op::Dispatch { mode, .. } = op
                && *mode != Mode::Emit
            {
                *mode = favourite;
            }
        }
    }
}
