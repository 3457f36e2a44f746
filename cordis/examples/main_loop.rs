//! A game's synchronous main loop that pumps the kernel once a frame. Setups, disposers and timers
//! all run on the loop's thread, even when a worker thread causes them.
//!
//! `cargo run -p cordis --example main_loop --no-default-features` builds it with no Tokio.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, mpsc};
use std::thread::{self, ThreadId};
use std::time::{Duration, SystemTime};

use async_executor::Executor;
use cordis::{BoxFuture, Context, Event, Inject, Result, Root, Runtime};
use futures_channel::oneshot;
use futures_util::FutureExt;
use parking_lot::Mutex;

const FRAME: Duration = Duration::from_millis(20);

/// A runtime whose tasks run, and whose time passes, only when the main loop says so.
struct MainLoop {
    executor: Executor<'static>,
    thread: ThreadId,
    clock: Mutex<Clock>,
}

#[derive(Default)]
struct Clock {
    now: Duration,
    /// Each sleep's end, and the sender whose drop wakes it.
    sleeps: Vec<(Duration, oneshot::Sender<()>)>,
}

impl MainLoop {
    fn on_this_thread() -> Self {
        Self { executor: Executor::new(), thread: thread::current().id(), clock: Mutex::default() }
    }

    /// Lets `time` pass, and runs tasks until all of them wait.
    fn pump(&self, time: Duration) {
        let mut clock = self.clock.lock();
        clock.now += time;
        let now = clock.now;
        clock.sleeps.retain(|(end, sleeper)| *end > now && !sleeper.is_canceled());
        drop(clock);
        while self.executor.try_tick() {}
    }
}

impl Runtime for MainLoop {
    /// On any other thread the kernel spawns setups and disposers, so the next pump runs them.
    fn may_run_inline(&self) -> bool {
        thread::current().id() == self.thread
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.executor.spawn(task).detach();
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        thread::spawn(work);
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        let (sleeper, woken) = oneshot::channel();
        let mut clock = self.clock.lock();
        if !duration.is_zero() {
            let end = clock.now.saturating_add(duration);
            clock.sleeps.push((end, sleeper));
        }
        Box::pin(woken.map(drop))
    }

    fn elapsed(&self) -> Duration {
        self.clock.lock().now
    }

    fn now(&self) -> SystemTime {
        SystemTime::now()
    }

    fn random(&self) -> u64 {
        RandomState::new().hash_one(())
    }
}

/// Stands for what only the main thread may touch, such as a graphics context.
#[cordis::service(name = "screen")]
struct Screen {
    main: Arc<MainLoop>,
    lines: mpsc::Sender<String>,
}

impl Screen {
    fn show(&self, text: &str) {
        assert_eq!(thread::current().id(), self.main.thread, "`{text}` is off the main thread");
        self.lines.send(format!("{:>3} ms  {text}", self.main.elapsed().as_millis())).ok();
    }
}

#[cordis::service(name = "level")]
struct Level(&'static str);

#[derive(Event)]
#[event(name = "input/jump")]
struct Jump;

/// Waits for a level, takes two frames to upload it, and one to fade it out.
async fn world(ctx: Context, screen: Inject<Screen>, Inject(level): Inject<Level>) -> Result<()> {
    screen.show(&format!("world: uploading the {}", level.0));
    ctx.sleep(2 * FRAME).await?;
    screen.show("world: ready");

    // `ctx.sleep` is cut off by the unload, so a disposer uses the runtime's.
    let (fading, runtime) = (screen.clone(), ctx.runtime().clone());
    ctx.defer(move || async move {
        fading.show("world: fading out");
        runtime.sleep(FRAME).await;
        fading.show("world: gone");
    });
    ctx.interval(2 * FRAME, move || screen.show("world: a bat appears"));
    Ok(())
}

async fn player(ctx: Context, screen: Inject<Screen>) -> Result<()> {
    screen.show("player: ready");
    let leaving = screen.clone();
    ctx.defer(move || leaving.show("player: gone"));
    ctx.on(move |_: &Jump| screen.show("player: jumps"));
    Ok(())
}

/// Runs `work` on another thread. Waiting for it keeps the output the same on every run.
fn on_a_worker<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    thread::scope(|threads| threads.spawn(work).join()).map_err(|_| "the worker panicked".into())
}

fn play(mut print: impl FnMut(String)) -> Result<()> {
    let (main, (lines, shown)) = (Arc::new(MainLoop::on_this_thread()), mpsc::channel());
    let reports = lines.clone();
    let root = Root::builder(main.clone())
        .on_report(move |report| drop(reports.send(format!("error: {report}"))))
        .build();
    root.provide(Arc::new(Screen { main: main.clone(), lines }))?;
    root.plugin(player);
    let world = root.plugin(world);

    for frame in 0..10 {
        match frame {
            0 => drop(on_a_worker(|| root.provide(Arc::new(Level("cave"))))??),
            3 => root.emit(&Jump),
            7 => drop(on_a_worker(|| world.dispose())?),
            _ => {}
        }
        main.pump(FRAME);
        shown.try_iter().for_each(&mut print);
    }

    // Async disposers need frames too, so keep pumping until the shutdown has ended.
    let mut shutdown = root.shutdown();
    while (&mut shutdown).now_or_never().transpose()?.is_none() {
        main.pump(FRAME);
    }
    shown.try_iter().for_each(print);
    Ok(())
}

fn main() -> Result<()> {
    play(|line| println!("{line}"))
}

#[test]
fn setups_disposers_and_timers_run_on_the_main_thread_in_their_frames() -> Result<()> {
    let mut lines = Vec::new();
    play(|line| lines.push(line))?;
    let expected = [
        "  0 ms  player: ready",
        " 20 ms  world: uploading the cave",
        " 60 ms  world: ready",
        " 60 ms  player: jumps",
        "100 ms  world: a bat appears",
        "140 ms  world: a bat appears",
        "160 ms  world: fading out",
        "180 ms  world: gone",
        "200 ms  player: gone",
    ];
    assert_eq!(lines, expected);
    Ok(())
}
