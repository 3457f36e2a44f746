use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cordis::FiberState::{Active, Disposed, Failed, Loading, Pending, Unloading};
use cordis::{Context, Inject, IntoPlugin};
use futures_util::FutureExt;

use crate::support::*;

#[tokio::test]
async fn each_mounting_is_a_fiber_of_its_own_and_an_effect_of_its_parent() {
    let ((root, _), log) = (kernel(), Log::default());
    let ((parent, ctx), twice) = (host(&root), db_user(&log));
    let (one, other) = (ctx.plugin(twice.clone()), ctx.plugin(twice));
    assert_eq!((one.state(), other.state()), (Pending, Pending));

    root.provide(Arc::new(Db(1))).unwrap();
    one.effect().unwrap().dispose().await.unwrap();
    assert_eq!((one.state(), other.state()), (Disposed, Active));
    parent.dispose().await.unwrap();
    assert_eq!(other.state(), Disposed);
}

#[tokio::test]
async fn a_child_loads_while_its_parent_is_loading() {
    let ((root, _), log) = (kernel(), Log::default());
    let seen = log.clone();
    let parent = root.plugin(|ctx: Context| async move {
        let child = ctx.plugin(traced(&seen, "child")).await?;
        seen.push(format!("child {child}, parent {}", ctx.fiber().state()));
        Ok(())
    });
    assert_eq!(parent.await.unwrap(), Active);
    assert_eq!(log.take(), ["child up", "child active, parent loading"]);
}

#[tokio::test(start_paused = true)]
async fn a_setup_is_never_cut_short_by_a_disposal() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let (setup, late) = (log.slow("setup", &gate), log.note("late effect undone"));
    let fiber = root.plugin(|ctx: Context| async move {
        setup().await;
        ctx.defer(late).registered()?;
        Ok(())
    });

    let gone = fiber.dispose();
    idle().await;
    assert_eq!(fiber.state(), Loading);
    gate.open();
    assert_eq!(gone.await.unwrap(), Disposed);
    assert_eq!(log.take(), ["setup starts", "setup ends", "late effect undone"]);
}

#[tokio::test]
async fn wishes_made_during_a_load_collapse_into_one() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let fiber = root.plugin(gated(&log, "a", &gate));
    let restarts = [fiber.restart(), fiber.restart(), fiber.restart()];
    gate.open();
    for restart in restarts {
        assert_eq!(restart.await.unwrap(), Active);
    }
    assert_eq!(log.take(), ["a up", "a down", "a up"]);
}

#[tokio::test]
async fn a_disposal_during_an_unload_overrides_the_restart_that_began_it() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let fiber = root.plugin(traced(&log, "a"));
    fiber.context().unwrap().defer(log.slow("cleanup", &gate));
    let restart = fiber.restart();
    fiber.dispose();
    gate.open();
    assert_eq!(restart.await.unwrap(), Disposed);
    assert_eq!(log.take(), ["a up", "cleanup starts", "cleanup ends", "a down"]);
}

#[tokio::test(start_paused = true)]
async fn a_setup_can_learn_that_it_is_stale_and_its_services_never_appear() {
    let ((root, _), log) = (kernel(), Log::default());
    root.plugin(db_user(&log));
    let fiber = root.plugin(|ctx: Context| async move {
        ctx.provide(Arc::new(Db(1)))?;
        ctx.stale().await;
        Ok(())
    });
    idle().await;
    assert_eq!(fiber.state(), Loading);
    assert_eq!(fiber.dispose().await.unwrap(), Disposed);
    assert_eq!(log.take(), NOTHING);
}

#[tokio::test(start_paused = true)]
async fn a_failed_setup_is_undone_kept_reported_and_not_retried() {
    let ((root, reports), log) = (kernel(), Log::default());
    let (parent, ctx) = host(&root);
    let (sibling, seen) = (host(&ctx).0, log.clone());
    let setup = |ctx: Context| async move {
        trace(&ctx, &seen, "bad");
        ctx.provide(Arc::new(Db(1)))?;
        Err("broken".into())
    };
    let fiber = ctx.plugin(setup.named("bad"));
    idle().await;

    for _ in 0..2 {
        assert_eq!(fiber.settled().await.unwrap_err().to_string(), "plugin `bad` failed: broken");
    }
    assert_eq!([fiber.state(), parent.state(), sibling.state()], [Failed, Active, Active]);
    assert_eq!(log.take(), ["bad up", "bad down"]);
    assert_eq!(reports.take(), ["Setup of bad: broken"]);
    assert_eq!(db(&root), None);
}

#[tokio::test]
async fn a_panic_in_a_setup_fails_the_fiber_before_or_after_it_first_waits() {
    let ((root, reports), log) = (kernel(), Log::default());
    for waits in [false, true] {
        let seen = log.clone();
        let setup = move |ctx: Context| async move {
            trace(&ctx, &seen, "bad");
            if waits {
                tokio::task::yield_now().await;
            }
            boom()
        };
        assert_fails!(root.plugin(setup.named("bad")).await, Failed { .. });
        assert_eq!(log.take(), ["bad up", "bad down"]);
        assert_eq!(reports.take(), ["Setup of bad: panicked: boom"]);
    }
}

#[tokio::test]
async fn a_restart_gives_a_failed_fiber_another_try() {
    let (root, _) = kernel();
    let tried = Arc::new(AtomicBool::new(false));
    let fiber = root.plugin(|_: Context| async move {
        if tried.swap(true, SeqCst) { Ok(()) } else { Err("not yet".into()) }
    });
    assert_eq!(fiber.state(), Failed);
    assert_eq!(fiber.restart().await.unwrap(), Active);
    assert!(fiber.diagnose().unwrap().error.is_none());
}

#[tokio::test]
async fn a_failed_fiber_waits_when_it_loses_a_service_and_tries_the_next_provider() {
    let (root, _) = kernel();
    let first = root.provide(Arc::new(Db(1))).unwrap();
    let fiber = root.plugin(|_: Context, db: Inject<Db>| async move {
        if db.0.0 == 1 { Err("too old".into()) } else { Ok(()) }
    });
    assert_eq!(fiber.state(), Failed);
    first.dispose().await.unwrap();
    assert_eq!(fiber.settled().await.unwrap(), Pending);
    root.provide(Arc::new(Db(2))).unwrap();
    assert_eq!(fiber.await.unwrap(), Active);
}

#[tokio::test]
async fn a_load_that_fails_when_already_stale_is_tried_again() {
    let (root, reports) = kernel();
    let tried = Arc::new(AtomicBool::new(false));
    let setup = |ctx: Context| async move {
        if tried.swap(true, SeqCst) {
            return Ok(());
        }
        ctx.stale().await;
        Err("gave up".into())
    };
    assert_eq!(root.plugin(setup.named("a")).restart().await.unwrap(), Active);
    assert_eq!(reports.take(), ["Setup of a: gave up"]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_when_the_fiber_settles_if_only_as_pending() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let provided = root.provide(Arc::new(Db(1))).unwrap();
    let fiber = root.plugin(gated(&log, "a", &gate).needs::<Db>());
    let waiting = tokio::spawn(fiber.settled());
    idle().await;
    provided.dispose();
    idle().await;
    assert!(!waiting.is_finished());
    gate.open();
    assert_eq!(waiting.await.unwrap().unwrap(), Pending);
}

#[tokio::test(start_paused = true)]
async fn every_caller_of_dispose_waits_for_the_last_descendant() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let (fiber, ctx) = host(&root);
    let (grandchild, inner) = host(&host(&ctx).1);
    inner.defer(log.slow("cleanup", &gate));

    let (mut first, mut second) = (fiber.dispose(), fiber.dispose());
    idle().await;
    assert!((&mut first).now_or_never().is_none() && (&mut second).now_or_never().is_none());
    assert_eq!(fiber.state(), Unloading);
    gate.open();
    assert_eq!([first.await.unwrap(), second.await.unwrap(), grandchild.state()], [Disposed; 3]);
    assert_eq!(log.take(), ["cleanup starts", "cleanup ends"]);
}

#[tokio::test]
async fn a_disposed_fiber_refuses_all_even_when_another_has_taken_its_place() {
    let ((root, _), log) = (kernel(), Log::default());
    let (fiber, ctx) = host(&root);
    fiber.dispose().await.unwrap();
    root.plugin(traced(&log, "next"));

    assert_fails!(fiber.restart().await, Inactive);
    assert_fails!(fiber.update(1).await, Inactive);
    assert_fails!(ctx.defer(|| ()).registered(), Inactive);
    assert_eq!(fiber.dispose().await.unwrap(), Disposed);
    assert_eq!(log.take(), ["next up"]);
}

#[tokio::test]
async fn a_plugin_whose_destructor_panics_is_still_disposed() {
    let (root, reports) = kernel();
    let bomb = OnDrop::bomb();
    let fiber = root.plugin(plugin("bad", move |_| bomb.keep()));
    assert_eq!(fiber.dispose().await.unwrap(), Disposed);
    assert_eq!(reports.take(), ["Disposer of (a destructor): panicked: bomb"]);
    assert_eq!(labels(&root.fiber()), NOTHING);
}
