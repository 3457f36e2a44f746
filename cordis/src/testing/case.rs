use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::{BoxedStrategy, Just, Strategy, any};
use proptest::strategy::Union;
use serde_json::Value;

/// One thing that a check does. None waits for what it starts, so the next races with it.
///
/// An index counts the plugins under test, the dependencies or the actions, in the order in which
/// they were added. An operation that doesn't apply, such as disposing what isn't mounted, does
/// nothing.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Op {
    /// Mounts a plugin, with this config or else its own, once its last mounting has gone.
    Mount(usize, Option<Value>),
    /// Disposes a plugin.
    Dispose(usize),
    /// Restarts a plugin.
    Restart(usize),
    /// Updates a plugin's config.
    Update(usize, Value),
    /// Disposes a dependency.
    Withdraw(usize),
    /// Restarts a dependency, which makes it a new provider, or mounts it again.
    Swap(usize),
    /// Makes a plugin's next setup fail just as it ends.
    FailSetup(usize),
    /// Swaps a dependency for one whose setup fails just as it ends.
    FailDependency(usize),
    /// Makes one [`Probe::touch`](super::Probe::touch) fail, after this many more have passed.
    FailCall(u8),
    /// Starts an action.
    Act(usize),
    /// Lets other tasks run, this many times.
    Yield(u8),
    /// Lets time pass.
    Wait(Duration),
    /// Lets time pass until one of the timers that are set, picked by this number, is due.
    WaitForTimer(u8),
    /// Stops injecting failures, mounts what is missing, restarts what failed, and settles. From then
    /// on an error is a fault again.
    Recover,
    /// Waits until the actions have ended and nothing loads or unloads, and checks the invariants.
    Settle,
}

/// A sequence of operations, and the seed of its schedule.
///
/// It starts with every dependency active and no plugin mounted. It ends by disposing the plugins
/// and looking for what they left.
#[derive(Debug, Clone, PartialEq)]
pub struct Case {
    /// The operations, in order.
    pub ops: Vec<Op>,
    /// Picks the order of tasks. When it is even, the kernel runs all ready work inline.
    pub schedule: u64,
}

/// What there is to operate on, and the source of the strategies that checks use.
#[derive(Debug, Clone, Default)]
pub struct Shape {
    /// For each plugin, the strategy of its config, if it has one.
    pub plugins: Vec<Option<BoxedStrategy<Value>>>,
    /// How many dependencies there are.
    pub dependencies: usize,
    /// How many actions there are.
    pub actions: usize,
}

impl Shape {
    /// Any one operation.
    pub fn op(&self) -> BoxedStrategy<Op> {
        // Most waits are short, as races are.
        let millis = Union::new_weighted(vec![(3, 1..50u64), (2, 50..2_000), (1, 2_000..120_000)]);
        let mut ops = vec![
            (4, Just(Op::Settle).boxed()),
            (3, Just(Op::Recover).boxed()),
            (2, any::<u8>().prop_map(Op::WaitForTimer).boxed()),
            (3, (1..8u8).prop_map(Op::Yield).boxed()),
            (5, millis.prop_map(|millis| Op::Wait(Duration::from_millis(millis))).boxed()),
        ];
        let indexed = [
            (self.plugins.len(), 3, Op::Dispose as fn(usize) -> Op),
            (self.plugins.len(), 2, Op::Restart),
            (self.plugins.len(), 1, Op::FailSetup),
            (self.dependencies, 1, Op::Withdraw),
            (self.dependencies, 4, Op::Swap),
            (self.dependencies, 1, Op::FailDependency),
            (self.actions, 6, Op::Act),
        ];
        for (count, weight, op) in indexed.into_iter().filter(|(count, ..)| *count > 0) {
            ops.push((weight, (0..count).prop_map(op).boxed()));
        }
        if self.dependencies > 0 {
            ops.push((1, (0..4u8).prop_map(Op::FailCall).boxed()));
        }
        if !self.plugins.is_empty() {
            ops.push((
                5,
                Union::new((0..self.plugins.len()).map(|index| self.mount(index))).boxed(),
            ));
        }
        for (index, config) in self.plugins.iter().cloned().enumerate() {
            ops.extend(
                config
                    .map(|config| (3, config.prop_map(move |new| Op::Update(index, new)).boxed())),
            );
        }
        Union::new_weighted(ops).boxed()
    }

    fn mount(&self, index: usize) -> BoxedStrategy<Op> {
        match self.plugins[index].clone() {
            Some(config) => config.prop_map(move |config| Op::Mount(index, Some(config))).boxed(),
            None => Just(Op::Mount(index, None)).boxed(),
        }
    }

    /// A case that mounts every plugin in some order, and then does up to `ops` operations.
    pub fn case(&self, ops: usize) -> BoxedStrategy<Case> {
        let mounts: Vec<_> = (0..self.plugins.len()).map(|index| self.mount(index)).collect();
        (mounts.prop_shuffle(), vec(self.op(), 0..=ops), any::<u64>())
            .prop_map(|(mounts, ops, schedule)| Case { ops: [mounts, ops].concat(), schedule })
            .boxed()
    }
}
