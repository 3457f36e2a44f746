use std::panic::Location;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use slab::Slab;

use super::simulator::Random;
use crate::{BoxFuture, Runtime};

type Live<T> = Arc<Mutex<Slab<T>>>;

/// A wait for a timer is cut short where it would take a quicker one more than this many periods.
const MOST_PERIODS: u32 = 4_000;

/// Any runtime, with its tasks counted, and some of the kernel's inline work put off to vary the
/// schedule.
pub(super) struct Watched {
    inner: Box<dyn Runtime>,
    /// Where each was spawned.
    tasks: Live<&'static Location<'static>>,
    /// When each is due, and its length.
    timers: Live<(Duration, Duration)>,
    /// `None` runs all ready work inline.
    random: Option<Mutex<Random>>,
}

impl Watched {
    pub(super) fn new(inner: impl Runtime, schedule: u64) -> Arc<Self> {
        let random = (schedule % 2 == 1).then(|| Mutex::new(Random(schedule)));
        Arc::new(Self {
            inner: Box::new(inner),
            tasks: Live::default(),
            timers: Live::default(),
            random,
        })
    }

    pub(super) fn live_tasks(&self) -> Vec<&'static Location<'static>> {
        self.tasks.lock().iter().map(|(_, site)| *site).collect()
    }

    /// How long it is until the timer with this number, among those that are set, is due.
    pub(super) fn until_timer(&self, number: usize) -> Option<Duration> {
        let timers: Vec<_> = self.timers.lock().iter().map(|(_, timer)| *timer).collect();
        let (due, _) = timers[number.checked_rem(timers.len())?];
        let quickest = timers.iter().map(|(_, length)| *length).min()?;
        let longest = quickest.saturating_mul(MOST_PERIODS).min(Duration::from_secs(400 * 86_400));
        Some(due.saturating_sub(self.elapsed()).min(longest))
    }

    #[track_caller]
    fn count(&self) -> Counted<&'static Location<'static>> {
        Counted::new(&self.tasks, Location::caller())
    }
}

/// An entry that is there for as long as this is.
struct Counted<T>(Live<T>, usize);

impl<T> Counted<T> {
    fn new(live: &Live<T>, value: T) -> Self {
        Self(live.clone(), live.lock().insert(value))
    }
}

impl<T> Drop for Counted<T> {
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
        let counted =
            Counted::new(&self.timers, (self.elapsed().saturating_add(duration), duration));
        let sleep = self.inner.sleep(duration);
        Box::pin(async {
            sleep.await;
            drop(counted);
        })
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
