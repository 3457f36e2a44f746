use std::collections::BTreeMap;
use std::pin::{Pin, pin};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use slab::Slab;

use crate::util::opaque_debug;
use crate::{BoxFuture, Runtime};

/// The clock also moves after this many polls, so that a task which only yields can't stop it.
const POLLS_PER_INSTANT: u32 = 10_000;

/// The id of the future given to `block_on`.
const MAIN: usize = usize::MAX;

/// SplitMix64. It is written out so that a seed means the same run in every version.
pub(super) struct Random(pub(super) u64);

impl Random {
    pub(super) fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }
}

/// A deterministic executor with virtual time.
///
/// It runs everything on one thread, and its seed picks which ready task goes next. When all tasks
/// wait, its clock jumps to the next timer. The same seed always gives the same run.
///
/// ```
/// use std::time::Duration;
/// use cordis::{Root, testing::Simulator};
///
/// let simulator = Simulator::new(7);
/// let root = Root::new(simulator.runtime());
/// simulator.block_on(root.sleep(Duration::from_secs(3600)))??;
/// assert_eq!(root.runtime().elapsed(), Duration::from_secs(3600));
/// # Ok::<(), cordis::Error>(())
/// ```
pub struct Simulator(Arc<Shared>);

opaque_debug!(Simulator);

/// Nothing can wake the future any more: every task waits, and no timer is set.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the future can never end: every task waits, and no timer is set")]
pub struct Stalled;

struct Shared(Mutex<State>);

struct State {
    /// `None` while it is being polled.
    tasks: Slab<Option<BoxFuture<'static, ()>>>,
    ready: Vec<usize>,
    /// By when each is due, and then by when it was set.
    timers: BTreeMap<(Duration, u64), Waker>,
    timers_set: u64,
    now: Duration,
    random: Random,
    shut_down: bool,
}

struct TaskWaker(Weak<Shared>, usize);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.0.upgrade() {
            let ready = &mut shared.0.lock().ready;
            if !ready.contains(&self.1) {
                ready.push(self.1);
            }
        }
    }
}

impl Simulator {
    /// An executor at time zero, whose time of day is the start of 2000.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Shared(Mutex::new(State {
            tasks: Slab::new(),
            ready: Vec::new(),
            timers: BTreeMap::new(),
            timers_set: 0,
            now: Duration::ZERO,
            random: Random(seed),
            shut_down: false,
        }))))
    }

    /// Its [`Runtime`]. Tasks run only inside [`block_on`](Self::block_on), and are dropped with the
    /// simulator.
    pub fn runtime(&self) -> impl Runtime + use<> {
        Handle(self.0.clone())
    }

    /// Runs tasks until `future` ends. A task's panic unwinds through this.
    ///
    /// # Errors
    /// [`Stalled`] if it never can end. While an interval keeps the clock going, bound the future
    /// with the runtime's `timeout` instead.
    pub fn block_on<F: IntoFuture>(&self, future: F) -> Result<F::Output, Stalled> {
        let mut future = pin!(future.into_future());
        self.waker(MAIN).wake();
        let mut polls = 0;
        loop {
            polls += 1;
            if polls >= POLLS_PER_INSTANT || self.0.0.lock().ready.is_empty() {
                polls = 0;
                self.advance_clock();
            }
            let id = self.pick().ok_or(Stalled)?;
            let waker = self.waker(id);
            let cx = &mut Context::from_waker(&waker);
            if id != MAIN {
                self.poll_task(id, cx);
            } else if let Poll::Ready(output) = future.as_mut().poll(cx) {
                return Ok(output);
            }
        }
    }

    fn waker(&self, id: usize) -> Waker {
        Arc::new(TaskWaker(Arc::downgrade(&self.0), id)).into()
    }

    fn pick(&self) -> Option<usize> {
        let mut state = self.0.0.lock();
        let index = state.random.next().checked_rem(state.ready.len() as u64)?;
        Some(state.ready.swap_remove(index as usize))
    }

    fn poll_task(&self, id: usize, cx: &mut Context<'_>) {
        let Some(mut task) = self.0.0.lock().tasks.get_mut(id).and_then(Option::take) else {
            return;
        };
        if task.as_mut().poll(cx).is_ready() {
            self.0.0.lock().tasks.remove(id);
        } else {
            self.0.0.lock().tasks[id] = Some(task);
        }
    }

    /// Jumps from timer to timer until one has woken a task.
    fn advance_clock(&self) {
        loop {
            let mut state = self.0.0.lock();
            let Some((&(due, _), _)) = state.timers.first_key_value() else { return };
            state.now = state.now.max(due);
            let later = state.timers.split_off(&(due, u64::MAX));
            let due = std::mem::replace(&mut state.timers, later);
            drop(state);
            due.into_values().for_each(Waker::wake);
            if !self.0.0.lock().ready.is_empty() {
                return;
            }
        }
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.shut_down = true;
        let tasks = std::mem::take(&mut state.tasks);
        drop(state);
        drop(tasks);
    }
}

struct Handle(Arc<Shared>);

impl Runtime for Handle {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        let mut state = self.0.0.lock();
        if !state.shut_down {
            let id = state.tasks.insert(Some(task));
            state.ready.push(id);
        }
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        self.spawn(Box::pin(async { work() }));
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        let mut state = self.0.0.lock();
        state.timers_set += 1;
        let key = (state.now.saturating_add(duration), state.timers_set);
        Box::pin(Sleep { shared: self.0.clone(), key })
    }

    fn elapsed(&self) -> Duration {
        self.0.0.lock().now
    }

    fn now(&self) -> SystemTime {
        let start = SystemTime::UNIX_EPOCH + Duration::from_secs(946_684_800);
        start.checked_add(self.elapsed()).unwrap_or(start)
    }

    fn random(&self) -> u64 {
        self.0.0.lock().random.next()
    }
}

struct Sleep {
    shared: Arc<Shared>,
    key: (Duration, u64),
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.shared.0.lock();
        if state.now >= self.key.0 {
            return Poll::Ready(());
        }
        let replaced = state.timers.insert(self.key, cx.waker().clone());
        drop(state);
        drop(replaced);
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        let waker = self.shared.0.lock().timers.remove(&self.key);
        drop(waker);
    }
}
