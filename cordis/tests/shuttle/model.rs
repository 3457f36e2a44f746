//! Runs a scenario under many schedules, on the model checker's threads and executor.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use cordis::{BoxFuture, Root, Runtime};
use shuttle::future::{JoinHandle, block_on};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, Runner};

use crate::witness::{Witness, pause};

const SEED: u64 = 0x00c0_4d15;

/// A runtime whose clock stands still, so that a lost wake-up is a deadlock and not a timeout.
#[derive(Default)]
struct Executor {
    tasks: Mutex<Vec<JoinHandle<()>>>,
    /// Lets every sleep end at any moment instead.
    hasty: bool,
}

impl Runtime for Executor {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        let task = shuttle::future::spawn(task);
        self.tasks.lock().unwrap().push(task);
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        self.spawn(Box::pin(async { work() }));
    }

    fn sleep(&self, _: Duration) -> BoxFuture<'static, ()> {
        if self.hasty { Box::pin(pause()) } else { Box::pin(std::future::pending()) }
    }

    fn elapsed(&self) -> Duration {
        Duration::ZERO
    }

    fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH
    }

    fn random(&self) -> u64 {
        SEED
    }
}

/// One run of a scenario.
pub struct Run {
    pub witness: Witness,
    executor: Arc<Executor>,
}

impl Run {
    pub fn runtime(&self) -> Arc<dyn Runtime> {
        self.executor.clone()
    }

    pub fn root(&self) -> Root {
        self.witness.root(self.runtime())
    }

    /// Waits until every task has ended.
    pub fn quiesce(&self) {
        while let Some(task) = { self.executor.tasks.lock().unwrap().pop() } {
            block_on(task).unwrap();
        }
    }
}

/// Runs blocks, which may `.await`, on a thread each, and waits for all.
macro_rules! race {
    ($($body:expr),+ $(,)?) => {
        shuttle::thread::scope(|threads| {
            $(threads.spawn(|| shuttle::future::block_on(async { $body; }));)+
        })
    };
}
pub(crate) use race;

/// Every schedule must end, with no fault noted and nothing left alive.
pub fn check(scenario: fn(&Run)) {
    explore(scenario, false);
}

/// Like [`check`], with deadlines that may pass at any moment.
pub fn check_hastily(scenario: fn(&Run)) {
    explore(scenario, true);
}

fn explore(scenario: fn(&Run), hasty: bool) {
    let schedules = std::env::var("CORDIS_SCHEDULES").map_or(400, |count| count.parse().unwrap());
    let once = move || {
        let executor = Arc::new(Executor { hasty, ..Executor::default() });
        let run = Run { witness: Witness::default(), executor };
        scenario(&run);
        run.quiesce();
        run.witness.verdict();
    };
    let mut config = Config::new();
    config.stack_size = 1 << 20;
    // The warning is that relaxed atomics are modelled as sequentially consistent.
    config.silence_warnings = true;
    Runner::new(RandomScheduler::new_from_seed(SEED, schedules), config.clone()).run(once);
    for depth in [2, 3] {
        Runner::new(PctScheduler::new_from_seed(SEED, depth, schedules), config.clone()).run(once);
    }
}
