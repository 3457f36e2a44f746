//! Plugins that check the kernel's promises from the inside, for the tests that race it.
//!
//! The kernel contains panics, so a broken promise is noted and raised at the end. No lock here is
//! held across a call into the kernel, where a model checker may switch threads.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::Poll;

use cordis::FiberState::{Active, Disposed, Loading, Pending};
use cordis::{
    BoxPlugin, Config, Context, Effect, Event, Inject, IntoPlugin, Lifecycle, Registry, Root,
    Runtime,
};

#[derive(Event)]
#[event(name = "ping")]
pub struct Ping;

#[derive(Clone, Event)]
#[event(name = "ask", serial(u32))]
pub struct Ask;

/// Something that must not be used once it is closed.
#[cordis::service(name = "resource")]
#[derive(Default)]
pub struct Resource {
    closed: AtomicBool,
    /// Makes a leaked resource show.
    _witness: Witness,
}

impl Resource {
    pub fn close(&self) {
        self.closed.store(true, SeqCst);
    }

    pub fn is_open(&self) -> bool {
        !self.closed.load(SeqCst)
    }
}

/// Lets other tasks run, on any executor.
pub async fn pause() {
    let mut paused = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut paused, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Collects broken promises. All that the kernel is given holds a clone, so a leak shows too.
#[derive(Clone, Default)]
pub struct Witness(Arc<Mutex<Vec<String>>>);

/// A disposer's share of the witness: dropping it undone is a fault.
pub struct Duty(Option<Witness>);

impl Duty {
    pub fn done(mut self) {
        self.0 = None;
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        if let Some(witness) = &self.0 {
            witness.check(false, "a disposer was dropped without running to its end");
        }
    }
}

/// What can be seen of one fiber's loads from outside.
#[derive(Clone, Default)]
pub struct Loads(Arc<LoadCounts>);

#[derive(Default)]
struct LoadCounts {
    started: AtomicU32,
    /// The disposers that have yet to finish.
    depth: AtomicU32,
}

impl Loads {
    pub fn started(&self) -> u32 {
        self.0.started.load(SeqCst)
    }

    pub fn is_clean(&self) -> bool {
        self.0.depth.load(SeqCst) == 0
    }
}

impl Witness {
    pub fn check(&self, holds: bool, fault: &str) {
        if !holds {
            self.0.lock().unwrap().push(fault.to_owned());
        }
    }

    /// To be called once the root and every task have gone.
    pub fn verdict(self) {
        let faults = self.0.lock().unwrap().clone();
        assert!(faults.is_empty(), "{faults:?}");
        assert_eq!(Arc::strong_count(&self.0), 1, "something outlived the root");
    }

    /// A kernel for which any report is a fault.
    pub fn root(&self, runtime: Arc<dyn Runtime>) -> Root {
        let witness = self.clone();
        Root::builder(runtime).on_report(move |it| witness.check(false, &it.to_string())).build()
    }

    pub fn duty(&self) -> Duty {
        Duty(Some(self.clone()))
    }

    pub fn resource(&self) -> Arc<Resource> {
        Arc::new(Resource { closed: AtomicBool::new(false), _witness: self.clone() })
    }

    /// Uses `resource` across a pause.
    pub async fn work_with(&self, resource: &Resource) {
        pause().await;
        self.check(resource.is_open(), "a resource was used after it closed");
    }

    /// Starts a load with three disposers, which check that they and the loads never overlap.
    pub fn track(&self, ctx: &Context, loads: &Loads) {
        loads.0.started.fetch_add(1, SeqCst);
        self.check(loads.0.depth.swap(3, SeqCst) == 0, "two loads of a fiber overlap");
        let undo = |depth| {
            let (witness, loads, duty) = (self.clone(), loads.clone(), self.duty());
            move || {
                witness.check(loads.0.depth.fetch_sub(1, SeqCst) == depth, "out of order");
                duty.done();
            }
        };
        ctx.defer(undo(1));
        let slow = undo(2);
        ctx.defer(|| async {
            pause().await;
            slow();
        });
        ctx.defer(undo(3));
    }

    /// A plugin that is only [tracked](Self::track), and shows its config in `seen`.
    pub fn plain(&self, loads: &Loads, seen: &Arc<AtomicU32>) -> BoxPlugin {
        let (witness, loads, seen) = (self.clone(), loads.clone(), seen.clone());
        let setup = |ctx: Context, config: Config<u32>| async move {
            witness.track(&ctx, &loads);
            seen.store(config.0, SeqCst);
            pause().await;
            Ok(())
        };
        setup.config(0)
    }

    /// Provides a resource if the slot is free, and closes it in its first disposer.
    pub fn provider(&self, loads: &Loads) -> BoxPlugin {
        let (witness, loads) = (self.clone(), loads.clone());
        let setup = |ctx: Context| async move {
            witness.track(&ctx, &loads);
            let resource = witness.resource();
            ctx.provide(resource.clone()).ok();
            ctx.defer(move || resource.close());
            Ok(())
        };
        setup.named("provider")
    }

    /// Uses the resource in its setup and in its last disposer.
    pub fn dependent(&self, loads: &Loads) -> BoxPlugin {
        let (witness, loads) = (self.clone(), loads.clone());
        let setup = |ctx: Context, Inject(resource): Inject<Resource>| async move {
            let (last, held) = (witness.clone(), resource.clone());
            ctx.defer(|| async move { last.work_with(&held).await });
            witness.track(&ctx, &loads);
            witness.work_with(&resource).await;
            let found = ctx.get::<Resource>().is_some_and(|it| Arc::ptr_eq(&it, &resource));
            witness.check(found, "a load lost the provider that it started with");
            Ok(())
        };
        setup.named("dependent")
    }

    /// Lends a resource to the calls of [`Ask`] and as `name` in `tools`, and closes it after them.
    pub fn server(&self, loads: &Loads, tools: &Arc<Tools>, name: &str) -> BoxPlugin {
        let (witness, loads, tools) = (self.clone(), loads.clone(), tools.clone());
        let name = name.to_owned();
        let setup = |ctx: Context| async move {
            witness.track(&ctx, &loads);
            let resource = witness.resource();
            let closing = resource.clone();
            ctx.defer(move || closing.close());
            tools.insert(&ctx, &name, resource.clone())?;
            ctx.on(|_: Ask| async move {
                witness.work_with(&resource).await;
                Ok(None)
            });
            Ok(())
        };
        setup.named("server")
    }

    /// Uses each of `tools` that can still be leased.
    pub async fn use_tools(&self, ctx: &Context, tools: &Tools) {
        for tool in tools.list(ctx) {
            if let Some(lease) = tool.lease() {
                let used = lease.run(self.work_with(&tool)).await;
                self.check(used.is_ok(), "a lease was cancelled before the deadline");
            }
        }
    }

    /// Listens once to [`Ping`], and counts the calls.
    pub fn once(&self, ctx: &Context) -> (Effect, Arc<AtomicU32>) {
        let (witness, calls) = (self.clone(), Arc::new(AtomicU32::new(0)));
        let counted = calls.clone();
        let effect = ctx.listen().once().on(move |_: &Ping| {
            witness.check(counted.fetch_add(1, SeqCst) == 0, "a `once` listener ran twice");
        });
        (effect, calls)
    }

    /// Checks that notices come one at a time and form legal histories. Counts the live fibers.
    pub fn observe(&self, root: &Context) -> Arc<AtomicU32> {
        let (witness, live) = (self.clone(), Arc::new(AtomicU32::new(0)));
        let (counted, states) = (live.clone(), Mutex::new(vec![(root.fiber(), Active)]));
        let (busy, provided) = (AtomicBool::new(false), AtomicBool::new(false));
        root.on(move |event: &Lifecycle| {
            witness.check(!busy.swap(true, SeqCst), "two notices overlap");
            match event {
                Lifecycle::Created(fiber) => {
                    witness.check(fiber.state() != Loading, "a fiber loaded unannounced");
                    states.lock().unwrap().push((fiber.clone(), Pending));
                    counted.fetch_add(1, SeqCst);
                }
                Lifecycle::Changed { fiber, from, to } => {
                    let legal = crate::transitions::is_transition(*from, *to);
                    let mut states = states.lock().unwrap();
                    let known = states.iter().position(|it| it.0 == *fiber && it.1 == *from);
                    witness.check(legal && known.is_some(), "a transition is out of order");
                    known.map(|index| states.swap_remove(index));
                    if *to == Disposed {
                        counted.fetch_sub(1, SeqCst);
                    } else {
                        states.push((fiber.clone(), *to));
                    }
                }
                Lifecycle::Service { visible, .. } => {
                    let alternates = provided.swap(*visible, SeqCst) != *visible;
                    witness.check(alternates, "a service came or went twice");
                }
                _ => {}
            }
            busy.store(false, SeqCst);
        });
        live
    }
}

pub type Tools = Registry<Arc<Resource>>;
