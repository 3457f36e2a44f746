//! The kernel's locking, under the `shuttle` model checker:
//!
//! ```sh
//! CARGO_TARGET_DIR=target/shuttle RUSTFLAGS="--cfg shuttle" cargo test -p cordis --test shuttle
//! ```
//!
//! The seed is fixed, so a failure repeats. `CORDIS_SCHEDULES` sets how many each scheduler tries.

#![cfg(shuttle)]
#![allow(clippy::unwrap_used, reason = "helpers fail their test as the test itself would")]

#[path = "shuttle/model.rs"]
mod model;
#[path = "kernel/transitions.rs"]
mod transitions;
#[path = "kernel/threads/witness.rs"]
mod witness;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use cordis::FiberState::{Active, Disposed, Pending};
use cordis::{Context, Fiber, Interrupted, KernelError, Root};
use model::{Run, check, check_hastily, race};
use shuttle::future::block_on;
use witness::{Ask, Loads, Ping, Resource, Tools, pause};

/// A running plugin, for a scenario to register effects on.
fn host(root: &Context) -> (Fiber, Context) {
    let fiber = root.plugin(|_: Context| async { Ok(()) });
    let ctx = fiber.context().unwrap();
    (fiber, ctx)
}

fn plain(run: &Run, ctx: &Context) -> (Fiber, Loads) {
    let loads = Loads::default();
    (ctx.plugin(run.witness.plain(&loads, &Arc::default())), loads)
}

#[test]
fn every_disposer_of_a_fiber_waits_for_the_same_end() {
    check(|run| {
        let root = run.root();
        let (parent, ctx) = host(&root);
        let (fiber, loads) = plain(run, &ctx);
        let dispose = async |target: &Fiber| {
            assert_eq!(target.dispose().await.unwrap(), Disposed);
            assert!(loads.is_clean());
        };
        race!(dispose(&fiber).await, dispose(&fiber).await, dispose(&parent).await);
        assert_eq!(loads.started(), 1);
    });
}

#[test]
fn a_child_mounted_during_an_unload_is_refused_or_undone() {
    check(|run| {
        let (root, loads) = (run.root(), Loads::default());
        let (parent, ctx) = host(&root);
        race!(ctx.plugin(run.witness.plain(&loads, &Arc::default())), {
            parent.dispose().await.unwrap();
            assert!(loads.is_clean());
        });
        assert!(loads.is_clean() && root.fiber().effects().is_empty());
    });
}

#[test]
fn a_fiber_mounted_while_its_service_arrives_loads_once() {
    check(|run| {
        let (root, loads) = (run.root(), Loads::default());
        let (provided, mut fiber) = (AtomicU32::new(0), None);
        let provide = || {
            let won = root.provide(run.witness.resource()).is_ok();
            provided.fetch_add(won.into(), SeqCst);
        };
        race!(provide(), provide(), fiber = Some(root.plugin(run.witness.dependent(&loads))));
        assert_eq!(block_on(fiber.unwrap().settled()).unwrap(), Active);
        assert_eq!((provided.into_inner(), loads.started()), (1, 1));
    });
}

#[test]
fn dependents_follow_a_swap_and_never_use_a_closed_provider() {
    check(|run| {
        let (root, witness) = (run.root(), &run.witness);
        let old = root.plugin(witness.provider(&Loads::default()));
        let (early, mut late) = (root.plugin(witness.dependent(&Loads::default())), None);
        race!(
            {
                old.dispose();
                root.plugin(witness.provider(&Loads::default()))
            },
            late = Some(root.plugin(witness.dependent(&Loads::default()))),
            early.restart().await.unwrap(),
        );
        run.quiesce();
        assert_eq!([old.state(), early.state(), late.unwrap().state()], [Disposed, Active, Active]);
        assert!(root.get::<Resource>().unwrap().is_open());
    });
}

#[test]
fn withdrawing_a_service_waits_for_a_dependent_that_is_just_loading() {
    check(|run| {
        let (root, resource, loads) = (run.root(), run.witness.resource(), Loads::default());
        let (provided, mut fiber) = (root.provide(resource.clone()).unwrap(), None);
        let withdraw = async || {
            provided.dispose().await.unwrap();
            resource.close();
            assert!(loads.is_clean());
        };
        race!(withdraw().await, withdraw().await, {
            fiber = Some(root.plugin(run.witness.dependent(&loads)));
        });
        assert_eq!(block_on(fiber.unwrap().settled()).unwrap(), Pending);
    });
}

#[test]
fn the_latest_answer_of_a_readiness_test_decides() {
    check(|run| {
        let (root, answer) = (run.root(), Arc::new(shuttle::sync::Mutex::new(false)));
        let asked = answer.clone();
        let ready = root.provide_when(run.witness.resource(), move |_| *asked.lock().unwrap());
        let (ready, mut fiber) = (ready.unwrap(), None);
        let flip = || {
            *answer.lock().unwrap() ^= true;
            ready.recheck();
        };
        race!([flip(), flip()], flip(), {
            fiber = Some(root.plugin(run.witness.dependent(&Loads::default())));
        });
        run.quiesce();
        assert_eq!(fiber.unwrap().state(), Active);
    });
}

#[test]
fn an_effect_registered_during_an_unload_is_refused_or_undone_by_it() {
    check(|run| {
        let (root, open) = (run.root(), Arc::new(AtomicU32::new(0)));
        let (fiber, ctx) = host(&root);
        let register = || {
            ctx.effect(|| {
                let (open, duty) = (open.clone(), run.witness.duty());
                open.fetch_add(1, SeqCst);
                move || {
                    open.fetch_sub(1, SeqCst);
                    duty.done();
                }
            })
        };
        race!([register(), register()], ctx.provide(run.witness.resource()).ok(), {
            fiber.dispose().await.unwrap();
            assert_eq!(open.load(SeqCst), 0);
            assert!(root.get::<Resource>().is_none());
        });
        assert_eq!(open.load(SeqCst), 0);
    });
}

#[test]
fn a_listener_or_task_added_during_an_unload_does_not_outlive_it() {
    check(|run| {
        let root = run.root();
        let (fiber, ctx) = host(&root);
        let resource = run.witness.resource();
        let task = async move {
            std::future::pending::<()>().await;
            resource.close();
        };
        race!(ctx.on(|_: &Ping| {}), ctx.spawn(task), fiber.dispose().await.unwrap());
        assert!(!root.has_listeners::<Ping>());
    });
}

#[test]
fn an_unload_waits_for_a_disposer_that_was_started_by_hand() {
    check(|run| {
        let (root, resource) = (run.root(), run.witness.resource());
        let (fiber, ctx) = host(&root);
        let (closing, runs) = (resource.clone(), Arc::new(AtomicU32::new(0)));
        ctx.defer(move || closing.close());
        let (witness, counted) = (run.witness.clone(), runs.clone());
        let effect = ctx.defer(|| async move {
            witness.work_with(&resource).await;
            counted.fetch_add(1, SeqCst);
        });
        let by_hand = async || {
            effect.dispose().await.unwrap();
            assert_eq!(runs.load(SeqCst), 1);
        };
        race!(by_hand().await, by_hand().await, {
            fiber.dispose().await.unwrap();
            assert_eq!(runs.load(SeqCst), 1);
        });
    });
}

#[test]
fn a_once_listener_runs_once_under_overlapping_dispatches() {
    check(|run| {
        let root = run.root();
        let (_, calls) = run.witness.once(&root);
        race!(root.emit(&Ping), root.emit(&Ping), root.emit(&Ping));
        assert_eq!(calls.load(SeqCst), 1);
        assert!(root.fiber().effects().is_empty());
    });
}

#[test]
fn an_async_once_listener_answers_one_of_overlapping_dispatches() {
    check(|run| {
        let (root, answers) = (run.root(), AtomicU32::new(0));
        root.listen().once().on(|_: Ask| async {
            pause().await;
            Ok(Some(1))
        });
        let ask = async || answers.fetch_add(root.serial(Ask).await.unwrap().unwrap_or(0), SeqCst);
        race!(ask().await, ask().await, ask().await);
        run.quiesce();
        assert_eq!(answers.into_inner(), 1);
        assert!(root.fiber().effects().is_empty());
    });
}

#[test]
fn a_once_listener_called_while_it_is_being_registered_leaves_no_effect() {
    check(|run| {
        let root = run.root();
        race!(run.witness.once(&root), root.emit(&Ping));
        root.emit(&Ping);
        assert!(root.fiber().effects().is_empty());
    });
}

#[test]
fn an_unload_waits_for_async_calls_and_admits_no_more() {
    check(|run| {
        let (root, tools) = (run.root(), Arc::new(Tools::new("tool")));
        let fiber = root.plugin(run.witness.server(&Loads::default(), &tools, "saw"));
        race!(root.serial(Ask).await.unwrap(), root.serial(Ask).await.unwrap(), {
            fiber.restart().await.unwrap();
            fiber.dispose().await.unwrap();
            assert!(!root.has_listeners::<Ask>());
        });
    });
}

#[test]
fn an_unload_waits_for_leases_and_grants_no_more() {
    check(|run| {
        let (root, tools) = (run.root(), Arc::new(Tools::new("tool")));
        let fiber = root.plugin(run.witness.server(&Loads::default(), &tools, "saw"));
        let work = async || run.witness.use_tools(&root, &tools).await;
        race!(work().await, work().await, {
            fiber.restart().await.unwrap();
            fiber.dispose().await.unwrap();
            assert!(tools.get(&root, "saw").is_none());
        });
    });
}

#[test]
fn a_name_is_free_once_its_entry_is_disposed_even_during_an_unload() {
    check(|run| {
        let (root, tools) = (run.root(), Tools::new("tool"));
        let (fiber, ctx) = host(&root);
        let entry = tools.insert(&ctx, "saw", run.witness.resource()).unwrap();
        race!(fiber.dispose(), {
            entry.dispose().await.unwrap();
            tools.insert(&root, "saw", run.witness.resource()).unwrap()
        });
        assert!(tools.get(&root, "saw").is_some());
    });
}

#[test]
fn the_deadline_cancels_a_lease_whenever_it_passes() {
    check_hastily(|run| {
        let root = Root::builder(run.runtime()).on_report(drop).build();
        let (tools, (fiber, ctx)) = (Tools::new("tool"), host(&root));
        tools.insert(&ctx, "saw", run.witness.resource()).unwrap();
        let work = async || {
            let Some(lease) = tools.get(&root, "saw").and_then(|saw| saw.lease()) else { return };
            assert_eq!(lease.run(std::future::pending::<()>()).await, Err(Interrupted::Unloaded));
        };
        race!(work().await, work().await, fiber.dispose().await.unwrap());
    });
}

#[test]
fn observers_hear_of_every_change_in_order() {
    check(|run| {
        let (root, witness) = (run.root(), &run.witness);
        let live = witness.observe(&root);
        race!(
            root.plugin(witness.provider(&Loads::default())).dispose().await.unwrap(),
            root.plugin(witness.dependent(&Loads::default())).restart().await.unwrap(),
            plain(run, &root).0.dispose(),
        );
        run.quiesce();
        assert_eq!(live.load(SeqCst), 1);
    });
}

#[test]
fn the_last_update_wins_over_a_restart() {
    check(|run| {
        let (root, loads, seen) = (run.root(), Loads::default(), Arc::default());
        let fiber = root.plugin(run.witness.plain(&loads, &seen));
        race!(assert_eq!(fiber.restart().await.unwrap(), Active), {
            fiber.update(1);
            assert_eq!(fiber.update(2).await.unwrap(), Active);
            assert_eq!(seen.load(SeqCst), 2);
        });
        run.quiesce();
        assert_eq!((fiber.state(), seen.load(SeqCst)), (Active, 2));
    });
}

#[test]
fn a_task_that_awaits_its_own_unload_is_refused_and_holds_nobody_up() {
    check(|run| {
        let root = run.root();
        let ((fiber, ctx), witness) = (host(&root), run.witness.clone());
        let own = fiber.clone();
        ctx.spawn(async move {
            let refused = matches!(own.dispose().await, Err(KernelError::Deadlock));
            witness.check(refused, "a task outlived its fiber");
        });
        race!(fiber.dispose().await.unwrap(), root.shutdown().await.unwrap());
    });
}

#[test]
fn dropping_the_root_during_loads_and_mounts_leaves_nothing() {
    check(|run| {
        let (root, witness) = (run.root(), &run.witness);
        let ctx = Context::clone(&root);
        let provider = ctx.plugin(witness.provider(&Loads::default()));
        race!(
            drop(root),
            ctx.plugin(witness.dependent(&Loads::default())).await.ok(),
            provider.restart().await.ok(),
            ctx.scope("late").map(|scope| witness.once(&scope)).ok(),
        );
        run.quiesce();
        assert_eq!([ctx.fiber().state(), provider.state()], [Disposed; 2]);
    });
}

#[test]
fn dropping_the_root_during_calls_steps_and_a_shutdown_leaves_nothing() {
    check(|run| {
        let (root, witness, tools) = (run.root(), &run.witness, Arc::new(Tools::new("tool")));
        let (ctx, stepping) = (Context::clone(&root), witness.clone());
        witness.observe(&ctx);
        ctx.plugin(witness.server(&Loads::default(), &tools, "saw"));
        let steps = |steps: cordis::Steps| async move {
            let duty = stepping.duty();
            steps.defer(|| duty.done()).await;
            std::future::pending().await
        };
        race!(
            drop(root),
            ctx.fiber().dispose().await.unwrap(),
            ctx.effect_in_steps(steps),
            (ctx.serial(Ask).await.unwrap(), witness.use_tools(&ctx, &tools).await),
        );
        run.quiesce();
        assert_eq!(ctx.fiber().state(), Disposed);
    });
}
