//! The kernel under seeded operations from Tokio's workers and plain threads at once.

mod witness;

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use cordis::FiberState::{Active, Disposed, Pending};
use cordis::{Context, Fiber, KernelError, TokioRuntime};
use futures_util::FutureExt;
use tokio::runtime::{Builder, Runtime};
use witness::{Ask, Loads, Ping, Resource, Tools, Witness, pause};

const PLACES: usize = 8;
const WORKERS: u64 = 4;
/// Turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

struct Dice(u64);

impl Dice {
    fn roll(&mut self, sides: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % sides
    }
}

#[derive(Clone)]
struct Mounted {
    fiber: Fiber,
    loads: Loads,
    needs_resource: bool,
}

/// A few fibers that all workers fight over.
struct Arena {
    root: Context,
    witness: Witness,
    tools: Arc<Tools>,
    places: [Mutex<Option<Mounted>>; PLACES],
    names: AtomicU32,
}

impl Arena {
    fn pick(&self, dice: &mut Dice) -> Option<Mounted> {
        self.places[dice.roll(PLACES)].lock().unwrap().clone()
    }

    async fn mount(&self, ctx: &Context, dice: &mut Dice) {
        let (witness, loads, kind) = (&self.witness, Loads::default(), dice.roll(5));
        let fiber = ctx.plugin(match kind {
            0 | 1 => witness.dependent(&loads),
            2 => witness.provider(&loads),
            3 => witness.server(&loads, &self.tools, &self.names.fetch_add(1, SeqCst).to_string()),
            _ => witness.plain(&loads, &Arc::default()),
        });
        let mounted = Mounted { fiber, loads, needs_resource: kind < 2 };
        let displaced = self.places[dice.roll(PLACES)].lock().unwrap().replace(mounted);
        if let Some(Mounted { fiber, loads, .. }) = displaced {
            let state = fiber.dispose().await;
            assert!(matches!(state, Ok(Disposed) | Err(KernelError::Inactive)), "{state:?}");
            assert!(loads.is_clean());
        }
    }

    async fn step(&self, dice: &mut Dice) {
        let (witness, root) = (&self.witness, &self.root);
        let Some(Mounted { fiber, loads, .. }) = self.pick(dice) else {
            return self.mount(root, dice).await;
        };
        let ctx = fiber.context().unwrap_or_else(|| root.clone());
        match dice.roll(14) {
            0 | 1 => self.mount(root, dice).await,
            2 => self.mount(&ctx, dice).await,
            3 => {
                fiber.dispose().await.ok();
                assert!(loads.is_clean() && fiber.state() == Disposed);
            }
            4 => drop(fiber.restart().await),
            5 => drop(fiber.restart().now_or_never()),
            6 => drop(fiber.update(dice.roll(9)).await),
            7 => {
                let effect = ctx.effect(|| {
                    let duty = witness.duty();
                    || async {
                        pause().await;
                        duty.done();
                    }
                });
                if dice.roll(2) == 0 {
                    effect.dispose().await.unwrap();
                }
            }
            8 => {
                let resource = witness.resource();
                let held = resource.clone();
                let task =
                    ctx.spawn(async move { std::future::pending().map(|()| drop(held)).await });
                task.dispose().await.unwrap();
                assert_eq!(Arc::strong_count(&resource), 1, "a task outlived its effect");
            }
            9 => {
                let resource = witness.resource();
                if let Ok(provided) = root.provide(resource.clone()) {
                    pause().await;
                    provided.dispose().await.unwrap();
                    resource.close();
                }
            }
            10 => drop(witness.once(&ctx)),
            11 => root.emit(&Ping),
            12 => drop(root.serial(Ask).await.unwrap()),
            _ => witness.use_tools(root, &self.tools).await,
        }
    }

    /// Once all is quiet, a fiber waits exactly if its service is missing.
    fn check_settled(&self) -> u32 {
        let (provided, mut live) = (self.root.get::<Resource>().is_some(), 0);
        for place in &self.places {
            let Some(mounted) = place.lock().unwrap().clone() else { continue };
            let state = mounted.fiber.state();
            if state != Disposed {
                let waits =
                    mounted.needs_resource && (!provided || is_above_provider(&mounted.fiber));
                let expected = if waits { Pending } else { Active };
                assert_eq!(state, expected, "{:?}", mounted.fiber.diagnose());
                assert!(waits || mounted.loads.started() > 0);
                live += 1;
            }
            assert_eq!(mounted.loads.is_clean(), state != Active);
        }
        live
    }
}

/// A pending fiber can be given children, and can't depend on what they provide.
fn is_above_provider(fiber: &Fiber) -> bool {
    let mut children = fiber.effects().into_iter().filter_map(|effect| effect.child);
    children.any(|child| {
        child.effects().iter().any(|effect| effect.label == "resource") || is_above_provider(&child)
    })
}

fn quiesce(tokio: &Runtime) {
    let idle = async {
        while tokio.metrics().num_alive_tasks() > 0 {
            pause().await;
            std::thread::yield_now();
        }
    };
    let ended = tokio.block_on(async { tokio::time::timeout(PATIENCE, idle).await });
    assert!(ended.is_ok(), "a task never ends");
}

/// Runs `steps` operations on each worker. If `abandon`, the root is dropped halfway.
fn stress(tokio: &Runtime, seed: u64, steps: u32, abandon: bool) {
    let witness = Witness::default();
    let root = witness.root(Arc::new(TokioRuntime::new(tokio.handle().clone())));
    // With observers the kernel takes other paths, so only some rounds have one.
    let observed = seed.is_multiple_of(2).then(|| witness.observe(&root));
    let arena = Arc::new(Arena {
        root: root.clone(),
        witness: witness.clone(),
        tools: Arc::new(Tools::new("tool")),
        places: Default::default(),
        names: AtomicU32::new(0),
    });
    let (mut root, start) = (Some(root), Barrier::new(WORKERS as usize));
    std::thread::scope(|threads| {
        for worker in 0..WORKERS {
            let (arena, start, mut doomed) = (arena.clone(), &start, root.take_if(|_| abandon));
            let work = async move {
                let mut dice = Dice(seed * WORKERS + worker);
                for step in 0..steps {
                    doomed.take_if(|_| step == steps / 2);
                    arena.step(&mut dice).await;
                }
            };
            threads.spawn(move || {
                start.wait();
                let work = match worker % 2 {
                    0 => tokio.spawn(work).map(Result::unwrap).boxed(),
                    _ => work.boxed(),
                };
                let ended = tokio.block_on(async { tokio::time::timeout(PATIENCE, work).await });
                assert!(ended.is_ok(), "a wait never ends, with seed {seed}");
            });
        }
    });
    quiesce(tokio);
    let live = arena.check_settled();
    if abandon {
        assert_eq!((live, arena.root.fiber().state()), (0, Disposed));
    } else if let Some(observed) = observed {
        assert_eq!(observed.load(SeqCst), live);
    }
    drop((root, arena));
    quiesce(tokio);
    witness.verdict();
}

fn executor() -> Runtime {
    Builder::new_multi_thread().worker_threads(3).enable_time().build().unwrap()
}

#[test]
fn operations_from_many_threads_keep_every_promise_and_settle() {
    let tokio = executor();
    (0..20).for_each(|seed| stress(&tokio, seed, 500, false));
}

#[test]
fn dropping_the_root_amid_operations_from_many_threads_leaves_nothing() {
    let tokio = executor();
    (0..200).for_each(|seed| stress(&tokio, seed, 40, true));
}
