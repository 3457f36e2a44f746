use std::panic::Location;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use slab::Slab;

use super::simulator::Random;
use crate::{BoxFuture, Runtime};

/// Where each task that is still alive was spawned.
pub(super) type LiveTasks = Arc<Mutex<Slab<&'static Location<'static>>>>;

/// Any runtime, with its tasks counted, and some of the kernel's inline work put off to vary the
/// schedule.
pub(super) struct Watched {
    inner: Box<dyn Runtime>,
    tasks: LiveTasks,
    /// `None` runs all ready work inline.
    random: Option<Mutex<Random>>,
}

impl Watched {
    pub(super) fn new(inner: impl Runtime, schedule: u64) -> (Arc<Self>, LiveTasks) {
        let random = (schedule % 2 == 1).then(|| Mutex::new(Random(schedule)));
        let tasks = LiveTasks::default();
        (Arc::new(Self { inner: Box::new(inner), tasks: tasks.clone(), random }), tasks)
    }

    #[track_caller]
    fn count(&self) -> Counted {
        Counted(self.tasks.clone(), self.tasks.lock().insert(Location::caller()))
    }
}

struct Counted(LiveTasks, usize);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.lock().remove(self.1);
    }
}

impl Runtime for Watched {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        let counted = self.count();
        self.inner.spawn(Box::pin(async {
            task.await;
            drop(counted);
        }));
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        let counted = self.count();
        self.inner.spawn_blocking(Box::new(|| {
            work();
            drop(counted);
        }));
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        self.inner.sleep(duration)
    }

    fn elapsed(&self) -> Duration {
        self.inner.elapsed()
    }

    fn now(&self) -> SystemTime {
        self.inner.now()
    }

    fn random(&self) -> u64 {
        self.inner.random()
    }

    fn enter(&self, work: &mut dyn FnMut()) {
        self.inner.enter(work);
    }

    fn may_run_inline(&self) -> bool {
        self.random.as_ref().is_none_or(|random| random.lock().next() % 2 == 0)
    }
}
