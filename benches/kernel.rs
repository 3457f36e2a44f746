//! The kernel's workloads, through its public API on Tokio's default executor. It prints one JSON
//! line for each; `cargo bench --bench kernel -- NAME…` runs only those.

#![allow(clippy::unwrap_used, reason = "a benchmark whose check fails must stop")]

use std::hint::black_box;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use cordis::{Context, Event, Fiber, FiberState, Inject, Next, Result, Root};

const WORKLOADS: [&str; 14] = [
    "emit_1",
    "emit_10",
    "waterfall_12",
    "lookup_depth_8",
    "effect_cycle",
    "mount_cycle",
    "swap_1000",
    "swap_10000",
    "chain_1000",
    "idle_fiber_rss",
    "scoped_emit_alone",
    "scoped_emit_10000_siblings",
    "emit_one_thread",
    "emit_two_threads",
];
const ROUNDS: usize = 5;

static SUM: AtomicU64 = AtomicU64::new(0);
static DISPOSED: AtomicU64 = AtomicU64::new(0);

/// Reads `SUM` and `DISPOSED`, and sets them back to zero.
fn counts() -> (u64, u64) {
    (SUM.swap(0, Relaxed), DISPOSED.swap(0, Relaxed))
}

#[cordis::service(name = "store")]
struct Store {
    value: u64,
}

struct Other<const N: u8>;

impl<const N: u8> cordis::Service for Other<N> {
    const NAME: &'static str = "other";
}

#[derive(Event)]
#[event(name = "tick")]
struct Tick(u64);

#[derive(Event)]
#[event(name = "flow", waterfall(u64))]
struct Flow(u64);

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Nanoseconds for one of the `n` operations of a round. `n` doubles until a round takes 40 ms.
async fn measure<Round: Future<Output = ()>>(mut round: impl FnMut(u64) -> Round) -> f64 {
    let (mut n, mut warm, mut times) = (1, false, Vec::new());
    while times.len() < ROUNDS {
        let started = Instant::now();
        round(n).await;
        match started.elapsed() {
            time if warm => times.push(time.as_nanos() as f64 / n as f64),
            time if time >= Duration::from_millis(40) => warm = true,
            _ => n *= 2,
        }
    }
    median(times)
}

async fn active(fiber: &Fiber) {
    assert_eq!(fiber.settled().await.unwrap(), FiberState::Active);
}

async fn provider(root: &Root, value: u64) -> Fiber {
    let fiber = root.plugin(move |ctx: Context| async move {
        ctx.provide(Arc::new(Store { value }))?;
        Ok(())
    });
    active(&fiber).await;
    fiber
}

async fn dependent(ctx: Context, store: Inject<Store>) -> Result<()> {
    SUM.fetch_add(store.value, Relaxed);
    ctx.defer(|| _ = DISPOSED.fetch_add(1, Relaxed));
    Ok(())
}

async fn dependents(root: &Root, count: u64, fibers: &mut Vec<Fiber>) {
    for _ in 0..count {
        let fiber = root.plugin(dependent);
        active(&fiber).await;
        fibers.push(fiber);
    }
}

fn listen(ctx: &Context) {
    ctx.on(|tick: &Tick| _ = SUM.fetch_add(tick.0, Relaxed));
}

/// The context of an active plugin that needs `Store`.
async fn plugin_context(root: &Root) -> Context {
    provider(root, 1).await;
    let fiber = root.plugin(|_: Context, _: Inject<Store>| async { Ok(()) });
    active(&fiber).await;
    fiber.context().unwrap()
}

async fn emit(ctx: &Context, listeners: u64) -> f64 {
    (0..listeners).for_each(|_| listen(ctx));
    measure(|n| async move {
        (0..n).for_each(|_| black_box(ctx).emit(&Tick(black_box(1))));
        assert_eq!(counts().0, n * listeners);
    })
    .await
}

async fn scoped_emit(root: &Root, siblings: u64) -> f64 {
    let own = root.scope("own").unwrap();
    (0..siblings).for_each(|_| listen(&root.scope("sibling").unwrap()));
    emit(&own, 1).await
}

/// The time for each emit, when `threads` share the work. The listener writes no shared memory, so
/// that only the kernel could keep it from scaling.
async fn threaded_emit(ctx: &Context, threads: u64) -> f64 {
    thread_local!(static HEARD: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });
    ctx.on(|tick: &Tick| HEARD.set(HEARD.get() + tick.0));
    let time = measure(|n| async move {
        let start = Barrier::new(threads as usize);
        let work = || {
            start.wait();
            (0..n).for_each(|_| black_box(ctx).emit(&Tick(black_box(1))));
            assert_eq!(HEARD.get(), n);
        };
        std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    });
    time.await / threads as f64
}

async fn waterfall(ctx: &Context) -> f64 {
    for _ in 0..12 {
        ctx.on(|flow: Flow, next: Next<Flow>| async move {
            SUM.fetch_add(1, Relaxed);
            next.run(flow).await
        });
    }
    measure(|n| async move {
        let mut value = 0;
        for _ in 0..n {
            let flow = ctx.waterfall(Flow(black_box(value)), |flow| async move { Ok(flow.0 + 1) });
            value = flow.await.unwrap();
        }
        assert_eq!((value, counts().0), (n, 12 * n));
    })
    .await
}

async fn lookup(ctx: &Context) -> f64 {
    let ctx = ctx.isolate::<Other<0>>().isolate::<Other<1>>().isolate::<Other<2>>();
    let ctx = ctx.isolate::<Other<3>>().isolate::<Other<4>>().isolate::<Other<5>>();
    let ctx = &ctx.isolate::<Other<6>>().isolate::<Other<7>>();
    measure(|n| async move {
        assert_eq!((0..n).map(|_| black_box(ctx).get::<Store>().unwrap().value).sum::<u64>(), n);
    })
    .await
}

async fn effect_cycle(ctx: &Context) -> f64 {
    measure(|n| async move {
        for _ in 0..n {
            black_box(ctx).defer(|| _ = DISPOSED.fetch_add(1, Relaxed)).dispose().await.unwrap();
        }
        assert_eq!(counts().1, n);
    })
    .await
}

async fn mount_cycle(root: &Root) -> f64 {
    provider(root, 1).await;
    measure(|n| async move {
        for _ in 0..n {
            let fiber = root.plugin(|ctx: Context, store: Inject<Store>| {
                listen(&ctx);
                dependent(ctx, store)
            });
            active(&fiber).await;
            fiber.dispose().await.unwrap();
        }
        root.emit(&Tick(1));
        assert_eq!(counts(), (n, n));
    })
    .await
}

async fn swap(root: &Root, size: u64) -> f64 {
    let current = &std::sync::Mutex::new((1, provider(root, 1).await));
    let mut fibers = Vec::new();
    dependents(root, size, &mut fibers).await;
    assert_eq!(counts(), (size, 0));
    let fibers = &fibers;
    measure(|n| async move {
        let (mut value, mut old) = current.lock().unwrap().clone();
        for _ in 0..n {
            value += 1;
            old.dispose().await.unwrap();
            old = provider(root, value).await;
            for fiber in fibers {
                active(fiber).await;
            }
            assert_eq!(counts(), (size * value, size));
        }
        *current.lock().unwrap() = (value, old);
    })
    .await
}

/// Services are keyed by type, so the links are one type under `size` labels.
async fn chain(size: u64) -> f64 {
    fn provide(ctx: &Context, link: u64, value: u64) -> Result<()> {
        ctx.isolate_as::<Store>(link + 1).provide(Arc::new(Store { value }))?;
        Ok(())
    }
    let mut times = Vec::new();
    for _ in 0..=ROUNDS {
        let root = Root::tokio();
        let started = Instant::now();
        let mount = |link: u64| match link {
            0 => root.plugin(|ctx: Context| async move { provide(&ctx, 0, 1) }),
            _ => root.isolate_as::<Store>(link).plugin(
                move |ctx: Context, below: Inject<Store>| async move {
                    provide(&ctx, link, below.value + 1)
                },
            ),
        };
        let fibers: Vec<_> = (0..size).rev().map(mount).collect();
        for fiber in fibers.iter().rev() {
            active(fiber).await;
        }
        times.push(started.elapsed().as_nanos() as f64);
        assert_eq!(root.isolate_as::<Store>(size).get::<Store>().unwrap().value, size);
        root.shutdown().await.unwrap();
    }
    median(times.split_off(1))
}

fn resident_bytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0
}

async fn idle_fiber_rss(root: &Root) -> f64 {
    provider(root, 1).await;
    let mut fibers = Vec::new();
    dependents(root, 1_000, &mut fibers).await;
    let before = resident_bytes();
    dependents(root, 20_000, &mut fibers).await;
    let grown = resident_bytes() - before;
    assert!(fibers.iter().all(|fiber| fiber.state() == FiberState::Active));
    assert_eq!(counts(), (21_000, 0));
    grown / 20_000.0
}

async fn run(workload: String) -> f64 {
    let root = &Root::tokio();
    match workload.as_str() {
        "emit_1" => emit(&plugin_context(root).await, 1).await,
        "emit_10" => emit(&plugin_context(root).await, 10).await,
        "waterfall_12" => waterfall(&plugin_context(root).await).await,
        "lookup_depth_8" => lookup(&plugin_context(root).await).await,
        "effect_cycle" => effect_cycle(&plugin_context(root).await).await,
        "mount_cycle" => mount_cycle(root).await,
        "swap_1000" => swap(root, 1_000).await,
        "swap_10000" => swap(root, 10_000).await,
        "chain_1000" => chain(1_000).await,
        "idle_fiber_rss" => idle_fiber_rss(root).await,
        "scoped_emit_alone" => scoped_emit(root, 0).await,
        "scoped_emit_10000_siblings" => scoped_emit(root, 10_000).await,
        "emit_one_thread" => threaded_emit(&plugin_context(root).await, 1).await,
        "emit_two_threads" => threaded_emit(&plugin_context(root).await, 2).await,
        other => panic!("there is no workload `{other}`; choose from {WORKLOADS:?}"),
    }
}

/// Each figure comes from a process of its own, so that no workload inherits another's heap.
fn in_child(workload: &str) -> f64 {
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child.args(["--child", workload]).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "`{workload}` failed");
    String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
}

fn main() {
    let mut chosen: Vec<String> =
        std::env::args().skip(1).filter(|word| word != "--bench").collect();
    if let [flag, workload] = &chosen[..]
        && flag == "--child"
    {
        let tokio = tokio::runtime::Runtime::new().unwrap();
        return println!("{}", tokio.block_on(tokio.spawn(run(workload.clone()))).unwrap());
    }
    if chosen.is_empty() {
        chosen = WORKLOADS.map(String::from).into();
    }
    for workload in chosen {
        let (unit, processes) =
            if workload.ends_with("_rss") { ("bytes_per_fiber", 5) } else { ("ns_per_op", 1) };
        let figure = median((0..processes).map(|_| in_child(&workload)).collect());
        println!(r#"{{"peer":"cordis","workload":"{workload}","{unit}":{figure:.1}}}"#);
    }
}
