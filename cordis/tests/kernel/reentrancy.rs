use std::sync::{Arc, OnceLock};

use cordis::FiberState::{Active, Disposed, Pending, Unloading};
use cordis::{Context, Effect, Inject, IntoPlugin, KernelError, Registry};
use futures_util::FutureExt;

use crate::support::*;

/// Awaits `wait`, and logs whether it was refused as a deadlock.
async fn attempt<T>(log: Log, wait: impl IntoFuture<Output = Result<T, KernelError>>) {
    match wait.await {
        Ok(_) => log.push("ended"),
        Err(KernelError::Deadlock) => log.push("deadlock"),
        Err(error) => log.push(error),
    }
}

#[tokio::test]
async fn an_unload_that_begins_inside_a_body_waits_for_it() {
    let ((root, _), log) = (kernel(), Log::default());
    let (fiber, ctx) = host(&root);
    ctx.defer(log.note("older undone"));
    ctx.effect(|| {
        fiber.dispose();
        log.push(format!("body ends while {}", fiber.state()));
        log.note("body undone")
    });
    assert_eq!(fiber.await.unwrap(), Disposed);
    assert_eq!(log.take(), ["body ends while unloading", "body undone", "older undone"]);
}

#[tokio::test(start_paused = true)]
async fn an_unload_waits_for_the_rollback_of_a_body_that_fails() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let (fiber, ctx) = host(&root);
    ctx.defer(log.note("older undone"));
    let (step, undo) = (log.slow("step", &gate), log.note("rolled back"));
    let staged = ctx.effect_in_steps(|steps| async move {
        steps.defer(undo).await;
        step().await;
        Err("broken".into())
    });

    let gone = fiber.dispose();
    idle().await;
    gate.open();
    gone.await.unwrap();
    assert_eq!(log.take(), ["step starts", "step ends", "rolled back", "older undone"]);
    assert_eq!(staged.await.unwrap_err().to_string(), "broken");
}

#[tokio::test]
async fn disposal_lets_the_step_in_progress_end_and_starts_no_other() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let (seen, step) = (log.clone(), log.slow("step", &gate));
    let staged = root.effect_in_steps(|steps| async move {
        steps.defer(seen.note("first undone")).await;
        step().await;
        steps.defer(seen.note("second undone")).await;
        seen.push("third step");
        Ok(())
    });
    let undone = staged.effect().dispose();
    gate.open();
    undone.await.unwrap();
    assert_eq!(log.take(), ["step starts", "step ends", "second undone", "first undone"]);
}

#[tokio::test(start_paused = true)]
async fn a_fiber_or_an_adopter_waits_for_a_cleanup_begun_by_hand() {
    for adopted in [false, true] {
        let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
        root.defer(log.note("older"));
        let effect = root.defer(log.slow("cleanup", &gate));
        if adopted {
            let effect = effect.clone();
            root.effect_in_steps(|steps| async move { steps.adopt(effect).map(Ok).await });
        }
        effect.dispose();
        let done = root.shutdown();
        idle().await;
        assert_eq!(log.take(), ["cleanup starts"]);
        gate.open();
        done.await.unwrap();
        assert_eq!(log.take(), ["cleanup ends", "older"]);
    }
}

#[tokio::test]
async fn a_disposer_may_dispose_itself_an_older_effect_and_its_fiber() {
    let ((root, _), log) = (kernel(), Log::default());
    let (fiber, ctx) = host(&root);
    let oldest = ctx.defer(log.note("oldest"));
    ctx.defer(log.note("middle"));
    let own = Arc::new(OnceLock::<Effect>::new());
    let (handle, owner, ends) = (own.clone(), fiber.clone(), log.note("newest ends"));
    let newest = ctx.defer(move || {
        handle.get().unwrap().dispose();
        oldest.dispose();
        owner.dispose();
        ends();
    });
    own.get_or_init(|| newest).dispose().await.unwrap();
    assert_eq!(fiber.await.unwrap(), Disposed);
    assert_eq!(log.take(), ["oldest", "newest ends", "middle"]);
}

/// Checks that each kind of registration is refused, and that none of its code runs.
async fn assert_registers_nothing(ctx: &Context) {
    let log = Log::default();
    let body = || {
        log.push("body");
        log.note("disposer")
    };
    let (task, steps) = (log.note("task"), log.note("steps"));
    assert_fails!(ctx.effect(body).registered(), Inactive);
    assert_fails!(ctx.on(log.hear("listener")).registered(), Inactive);
    assert_fails!(ctx.spawn(async move { task() }).registered(), Inactive);
    assert_fails!(ctx.provide(Arc::new(Db(1))), Inactive);
    assert_fails!(ctx.plugin(traced(&log, "child")).await, Inactive);
    assert_fails!(ctx.scope("scope"), Inactive);
    assert_fails!(Registry::new("tool").insert(ctx, "name", ()), Inactive);
    let staged = ctx.effect_in_steps(|_| async move {
        steps();
        Ok(())
    });
    assert_eq!(staged.await.unwrap_err().to_string(), KernelError::Inactive.to_string());
    ctx.emit(&Ping);
    idle().await;
    assert_eq!(log.take(), NOTHING);
}

#[tokio::test(start_paused = true)]
async fn nothing_registers_during_an_unload_or_through_a_context_of_an_earlier_load() {
    let ((root, _), gate) = (kernel(), Gate::default());
    let (fiber, ctx) = host(&root);
    ctx.defer(Log::default().slow("cleanup", &gate));
    let restarted = fiber.restart();
    assert_eq!(fiber.state(), Unloading);
    assert_registers_nothing(&ctx).await;

    gate.open();
    assert_eq!(restarted.await.unwrap(), Active);
    assert_registers_nothing(&ctx).await;
}

#[tokio::test(start_paused = true)]
async fn nothing_registers_on_a_failed_fiber() {
    let (root, _) = kernel();
    let fiber = root.plugin(failing("bad").needs::<Cache>());
    let ctx = fiber.context().unwrap();
    root.provide(Arc::new(Cache)).unwrap();
    assert!(fiber.context().is_none());
    assert_registers_nothing(&ctx).await;
}

#[tokio::test]
async fn effects_of_a_pending_fiber_are_undone_although_it_never_loaded() {
    let ((root, _), log) = (kernel(), Log::default());
    let fiber = root.plugin(db_user(&log));
    fiber.context().unwrap().defer(log.note("undone"));
    assert_eq!(fiber.state(), Pending);
    fiber.dispose().await.unwrap();
    assert_eq!(log.take(), ["undone"]);
}

#[tokio::test]
async fn a_load_that_goes_stale_before_its_setup_starts_skips_the_setup() {
    let ((root, _), log) = (kernel(), Log::default());
    let seen = log.clone();
    // Work that a setup causes starts only once that setup has yielded.
    root.plugin(plugin("parent", move |ctx| {
        let child = ctx.plugin(traced(&seen, "child"));
        seen.push(child.state());
        child.dispose();
    }));
    root.fiber().ready().await.unwrap();
    assert_eq!(log.take(), ["loading"]);
}

#[tokio::test]
async fn a_setup_that_awaits_its_own_fiber_gets_an_error_and_its_request_stands() {
    let ((root, _), log) = (kernel(), Log::default());
    let seen = log.clone();
    let fiber = root.plugin(|ctx: Context| async move {
        attempt(seen.clone(), ctx.fiber()).await;
        attempt(seen.clone(), ctx.fiber().ready()).await;
        attempt(seen.clone(), ctx.fiber().restart()).await;
        attempt(seen, ctx.fiber().dispose()).await;
        Ok(())
    });
    assert_eq!(fiber.await.unwrap(), Disposed);
    assert_eq!(log.take(), ["deadlock"; 4]);
}

#[tokio::test(start_paused = true)]
async fn a_task_that_awaits_the_restart_of_an_ancestor_gets_an_error() {
    let ((root, _), log) = (kernel(), Log::default());
    let ancestor = root.plugin(traced(&log, "ancestor"));
    let (_, ctx) = host(&host(&ancestor.context().unwrap()).1);
    let seen = log.clone();
    ctx.spawn(async move { attempt(seen, ancestor.restart()).await });
    idle().await;
    assert_eq!(log.take(), ["ancestor up", "deadlock", "ancestor down", "ancestor up"]);
}

#[tokio::test]
async fn a_disposer_that_awaits_its_own_effect_or_fiber_gets_an_error() {
    let ((root, _), log) = (kernel(), Log::default());
    let (fiber, ctx) = host(&root);
    let own = Arc::new(OnceLock::<Effect>::new());
    let (seen, handle, owner) = (log.clone(), own.clone(), fiber.clone());
    let effect = ctx.defer(|| async move {
        attempt(seen.clone(), handle.get().unwrap().dispose()).await;
        attempt(seen, owner.dispose()).await;
    });
    own.get_or_init(|| effect);
    assert_eq!(fiber.restart().await.unwrap(), Disposed);
    assert_eq!(log.take(), ["deadlock"; 2]);
}

#[tokio::test(start_paused = true)]
async fn an_adopted_disposer_that_awaits_its_adopter_gets_an_error() {
    let ((root, _), log) = (kernel(), Log::default());
    let adopter = Arc::new(OnceLock::<Effect>::new());
    let (seen, handle) = (log.clone(), adopter.clone());
    let adopted = root.defer(move || attempt(seen, handle.get().unwrap().dispose()));
    let staged = root.effect_in_steps(|steps| async move { steps.adopt(adopted).map(Ok).await });
    adopter.get_or_init(|| staged.effect().clone()).dispose();
    idle().await;
    assert_eq!(log.take(), ["deadlock"]);
    assert_eq!(labels(&root.fiber()), NOTHING);
}

#[tokio::test]
async fn a_dependent_that_awaits_the_end_of_its_provider_gets_an_error() {
    let ((root, _), log) = (kernel(), Log::default());
    let (provider, ctx) = host(&root);
    let provided = ctx.provide(Arc::new(Db(1))).unwrap();
    let (seen, doomed) = (log.clone(), provider.clone());
    let user = root.plugin(|_: Context, _: Inject<Db>| async move {
        attempt(seen.clone(), provided.dispose()).await;
        attempt(seen, doomed.dispose()).await;
        Ok(())
    });
    assert_eq!((provider.await.unwrap(), user.await.unwrap()), (Disposed, Pending));
    assert_eq!(log.take(), ["deadlock"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_becomes_a_deadlock_later_gets_the_error_then() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let parent = root.plugin(gated(&Log::default(), "parent", &gate));
    let (seen, awaited) = (log.clone(), parent.clone());
    parent.context().unwrap().plugin(|_: Context| attempt(seen, awaited).map(Ok));
    idle().await;
    assert_eq!(log.take(), NOTHING);

    let gone = parent.dispose();
    gate.open();
    assert_eq!(gone.await.unwrap(), Disposed);
    assert_eq!(log.take(), ["deadlock"]);
}

#[tokio::test]
async fn a_disposer_may_await_the_end_of_a_child_or_a_stranger() {
    let ((root, _), log) = (kernel(), Log::default());
    let (fiber, ctx) = host(&root);
    for (other, inner) in [host(&ctx), host(&root)] {
        inner.defer(tokio::task::yield_now);
        let seen = log.clone();
        ctx.defer(move || attempt(seen, other.dispose()));
    }
    fiber.dispose().await.unwrap();
    assert_eq!(log.take(), ["ended"; 2]);
}

#[tokio::test]
async fn destructors_may_call_the_kernel() {
    let ((root, _), log) = (kernel(), Log::default());
    let registry = Arc::new(Registry::new("tool"));
    let meddler = || {
        let (ctx, registry, log) = (root.clone(), registry.clone(), log.clone());
        OnDrop::new(move || {
            ctx.on(|_: &Ping| ()).dispose();
            ctx.plugin(plugin("other", |_| {})).dispose();
            log.push(registry.list(&ctx).len());
        })
    };
    let (captured, heard) = (meddler(), meddler());
    let fiber = root.extend(meddler()).plugin(plugin("a", move |_| captured.keep()));
    let ctx = fiber.context().unwrap();
    ctx.provide(Arc::new(meddler())).unwrap();
    ctx.on(move |_: &Ping| heard.keep());
    registry.insert(&ctx, "name", meddler()).unwrap();
    drop(ctx);

    fiber.dispose().await.unwrap();
    assert_eq!(log.take(), ["0"; 5]);
}

#[tokio::test(start_paused = true)]
async fn abandoning_a_wait_does_not_abandon_the_transition() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let (fiber, ctx) = host(&root);
    ctx.defer(log.slow("cleanup", &gate));
    assert!(fiber.dispose().now_or_never().is_none());
    gate.open();
    idle().await;
    assert_eq!(fiber.state(), Disposed);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn threads_may_provide_mount_restart_and_dispose_at_the_same_time() {
    let ((root, reports), log) = (kernel(), Log::default());
    let user = root.plugin(db_user(&log));
    std::thread::scope(|threads| {
        for _ in 0..4 {
            threads.spawn(|| {
                for _ in 0..300 {
                    let fiber = root.plugin(plugin("provider", |ctx| {
                        // Only one of the racing providers gets the slot.
                        ctx.provide(Arc::new(Db(1))).ok();
                        ctx.defer(tokio::task::yield_now);
                    }));
                    user.restart();
                    fiber.dispose();
                }
            });
        }
    });
    root.shutdown().await.unwrap();

    let lines = log.take();
    assert!(lines.chunks(2).all(|load| load == ["user of 1 up", "user of 1 down"]), "{lines:?}");
    assert_eq!(labels(&root.fiber()), NOTHING);
    assert_eq!(reports.take(), NOTHING);
}
