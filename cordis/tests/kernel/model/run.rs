//! Runs one sequence under its schedule.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cordis::testing::Simulator;
use cordis::{BoxFuture, KernelError, Lifecycle, Root, Runtime};
use parking_lot::Mutex;

use super::case::{Case, Pause};
use super::record::{Coverage, FiberRecord, Kind, Record, ensure};
use super::spec::{Mounted, Need, ROOT, SERVICES};
use super::world::{Shared, World};

/// The simulator, as a host that sometimes won't let setups and disposers run inline.
struct Moody<R> {
    inner: R,
    deferrals: u64,
}

impl<R: Runtime> Runtime for Moody<R> {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.inner.spawn(task);
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        self.inner.spawn_blocking(work);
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

    fn may_run_inline(&self) -> bool {
        self.random() % 4 >= self.deferrals
    }
}

/// Returns the rules that the kernel broke. `verbose` prints what happens.
pub fn run(case: &Case, coverage: &mut Coverage, verbose: bool) -> Vec<String> {
    let simulator = Simulator::new(case.schedule);
    let (requests, counts) = (case.requests.clone(), std::mem::take(coverage));
    let world = World(Arc::new(Shared {
        record: Mutex::new(Record { requests, coverage: counts, ..Record::default() }),
        blueprints: case.blueprints.clone(),
        runtime: Arc::new(Moody { inner: simulator.runtime(), deferrals: case.deferrals }),
        verbose,
    }));
    let root = start(&world, case.observed);
    let settle = |observed| {
        simulator.block_on(std::future::pending::<()>()).unwrap_err();
        world.trace(format_args!("settled"));
        let mut record = world.record.lock();
        if record.violations.is_empty() {
            record.audit(&case.blueprints, observed);
        }
        record.violations.is_empty()
    };

    let sound = case.steps.iter().all(|&(request, pause)| {
        world.detach(world.request(ROOT, request));
        match pause {
            Pause::None => true,
            Pause::Millis(it) => {
                simulator.block_on(world.runtime.sleep(Duration::from_millis(it))).is_ok()
            }
            Pause::Settle => settle(case.observed),
        }
    });
    // Every other shutdown comes in the midst of things.
    if sound && (case.schedule.is_multiple_of(2) || settle(case.observed)) {
        world.trace(format_args!("shutdown"));
        world.record.lock().targets.push(ROOT);
        let ended = simulator.block_on(root.shutdown());
        ensure!(world.record.lock(), matches!(ended, Ok(Ok(_))), "shutdown gave {ended:?}");
        // The observer went with the root's other effects.
        settle(false);
    }

    let mut record = std::mem::take(&mut *world.record.lock());
    *coverage = std::mem::take(&mut record.coverage);
    let mut violations = std::mem::take(&mut record.violations);
    if violations.is_empty() {
        drop((record, root, simulator));
        violations.extend((Arc::strong_count(&world.0) > 1).then(|| "the kernel leaked".into()));
    } else {
        // Its callbacks would look for the record that was just taken.
        std::mem::forget((root, simulator));
    }
    violations
}

fn start(world: &World, observed: bool) -> Root {
    let sink = world.clone();
    let builder = Root::builder(world.runtime.clone()).on_report(move |report| {
        if !matches!(report.error.downcast_ref(), Some(KernelError::InvalidConfig { .. })) {
            sink.record.lock().surfaced(&report.error);
        }
    });
    let root = builder.build();

    let mounted = Mounted {
        id: ROOT,
        parent: ROOT,
        labels: [0; SERVICES],
        needs: [Need::No; SERVICES],
        declares: [false; SERVICES],
        fails: false,
        picky: false,
    };
    world.record.lock().fibers.push(FiberRecord::new(mounted, 0, ROOT, None));
    world.open(ROOT, &root, None, [None; SERVICES]);
    let mut record = world.record.lock();
    record.add_effect(ROOT, |_| Kind::Fiber(ROOT));
    record.moved.clear();
    drop(record);

    if observed {
        let world = world.clone();
        root.on(move |event: &Lifecycle| {
            if let Lifecycle::Changed { fiber, from, to } = event {
                world.record.lock().transitions.push((fiber.clone(), *from, *to));
            }
        });
    }
    root
}
