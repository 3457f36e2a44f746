use std::future::pending;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use cordis::FiberState::Disposed;
use cordis::{Context, Effect, Result};

use crate::support::*;

fn fail() -> Result<()> {
    Err("broken".into())
}

/// An effect that adopts `effect` between two steps of its own.
async fn adopter(ctx: &Context, log: &Log, effect: Effect) -> Effect {
    let log = log.clone();
    let staged = ctx.effect_in_steps(|steps| async move {
        steps.defer(log.note("first step")).await;
        steps.adopt(effect).await;
        steps.defer(log.note("last step")).await;
        Ok(())
    });
    staged.await.unwrap().label("adopter")
}

#[tokio::test]
async fn a_body_runs_at_once_and_a_synchronous_disposer_before_dispose_returns() {
    let ((root, _), log) = (kernel(), Log::default());
    let effect = root.effect(|| {
        log.push("body");
        log.note("disposer")
    });
    assert_eq!(log.take(), ["body"]);
    effect.dispose();
    assert_eq!(log.take(), ["disposer"]);
}

#[tokio::test]
async fn live_effects_are_listed_as_a_labelled_tree() {
    let ((root, _), log) = (kernel(), Log::default());
    let (_, line) = (root.on(log.hear("ping")), line!());
    root.provide(Arc::new(Db(1))).unwrap();
    root.timeout(Duration::MAX, || ());
    root.defer(|| ()).dispose();
    adopter(&root, &log, root.spawn(pending::<()>())).await;
    host(&root).1.defer(|| ()).label("lamp");

    assert_eq!(labels(&root.fiber()), ["ping", "db", "timeout", "adopter", "host"]);
    let effects = root.fiber().effects();
    assert_eq!((effects[0].location.file(), effects[0].location.line()), (file!(), line));
    assert_eq!(effects[3].adopted.iter().map(|it| &it.label).collect::<Vec<_>>(), ["task"]);
    assert_eq!(labels(effects[4].child.as_ref().unwrap()), ["lamp"]);
}

#[tokio::test]
async fn a_disposer_runs_once_by_hand_or_by_unload_and_never_by_a_dropped_handle() {
    let ((root, _), log) = (kernel(), Log::default());
    let (fiber, ctx) = host(&root);
    let (early, late) = (ctx.defer(log.note("early")), ctx.defer(log.note("late")));
    drop(late.clone());
    early.dispose().await.unwrap();
    early.dispose().await.unwrap();
    assert_eq!(log.take(), ["early"]);

    fiber.dispose().await.unwrap();
    late.dispose().await.unwrap();
    assert_eq!(log.take(), ["late"]);
}

#[tokio::test(start_paused = true)]
async fn disposers_run_in_reverse_each_ending_before_the_next_starts() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    root.defer(log.note("a"));
    root.defer(log.slow("b", &gate));
    host(&root).1.defer(log.note("c"));
    root.defer(log.slow("d", &gate));

    let done = root.shutdown();
    idle().await;
    assert_eq!(log.take(), ["d starts"]);
    gate.open();
    done.await.unwrap();
    assert_eq!(log.take(), ["d ends", "c", "b starts", "b ends", "a"]);
}

#[tokio::test(start_paused = true)]
async fn only_adjacent_children_unload_together() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    host(&root).1.defer(log.note("apart"));
    root.defer(log.note("between"));
    host(&root).1.defer(log.slow("older", &gate));
    host(&root).1.defer(log.slow("newer", &gate));

    let done = root.shutdown();
    idle().await;
    assert_eq!(log.take(), ["newer starts", "older starts"]);
    gate.open();
    done.await.unwrap();
    assert_eq!(log.take()[2..], ["between", "apart"]);
}

#[tokio::test]
async fn an_adopted_effect_is_undone_at_its_place_in_the_adopter() {
    let ((root, _), log) = (kernel(), Log::default());
    let adopted = root.defer(log.note("adopted"));
    root.defer(log.note("between"));
    adopter(&root, &log, adopted).await;
    root.shutdown().await.unwrap();
    assert_eq!(log.take(), ["last step", "adopted", "first step", "between"]);
}

#[tokio::test]
async fn an_effect_adopted_after_the_adopter_has_gone_is_still_undone() {
    let ((root, _), log) = (kernel(), Log::default());
    let (sender, escaped) = tokio::sync::oneshot::channel();
    let staged = root.effect_in_steps(|steps| async { Ok(sender.send(steps).or(Err("gone"))?) });
    staged.await.unwrap().dispose().await.unwrap();

    let steps = escaped.await.unwrap();
    drop(steps.adopt(root.defer(log.note("undone"))));
    root.shutdown().await.unwrap();
    assert_eq!(log.take(), ["undone"]);
}

#[tokio::test]
async fn a_failed_body_is_rolled_back_before_its_caller_gets_the_error() {
    let ((root, reports), log) = (kernel(), Log::default());
    let seen = log.clone();
    let staged = root.effect_in_steps(|steps| async move {
        steps.defer(seen.note("a")).await;
        steps.defer(tokio::task::yield_now).await;
        steps.defer(seen.note("b")).await;
        fail()
    });
    assert_eq!(staged.await.unwrap_err().to_string(), "broken");
    assert_eq!(log.take(), ["b", "a"]);
    assert_eq!(labels(&root.fiber()), NOTHING);
    assert_eq!(reports.take(), NOTHING);
}

#[tokio::test]
async fn a_synchronous_body_that_fails_or_panics_leaves_no_effect() {
    let (root, _) = kernel();
    assert_eq!(root.try_effect(|| Err::<fn(), _>("broken")).unwrap_err(), "broken");
    assert!(catch_unwind(AssertUnwindSafe(|| root.effect(boom::<fn()>))).is_err());
    assert_eq!(labels(&root.fiber()), NOTHING);
}

#[tokio::test]
async fn an_error_that_nobody_waits_for_is_reported() {
    let (root, reports) = kernel();
    root.effect_in_steps(|_| async { fail() });
    root.defer(fail).dispose();
    assert_eq!(reports.take(), ["Setup of root: broken", "Disposer of root: broken"]);
}

#[tokio::test]
async fn failing_disposers_are_reported_and_the_rest_still_run() {
    let ((root, reports), log) = (kernel(), Log::default());
    let (fiber, ctx) = host(&root);
    ctx.defer(log.note("oldest"));
    ctx.provide(Arc::new(OnDrop::bomb())).unwrap();
    ctx.defer(|| async {
        tokio::task::yield_now().await;
        boom::<()>();
    });
    ctx.defer(boom::<()>);
    ctx.defer(fail);

    assert_eq!(fiber.dispose().await.unwrap(), Disposed);
    assert_eq!(log.take(), ["oldest"]);
    let errors = ["broken", "panicked: boom", "panicked: boom", "panicked: bomb"];
    assert_eq!(reports.take(), errors.map(|error| format!("Disposer of host: {error}")));
}

#[tokio::test]
async fn whoever_disposes_by_hand_gets_the_error_instead_of_the_sink() {
    let (root, reports) = kernel();
    let later = root.defer(|| async {
        tokio::task::yield_now().await;
        fail()
    });
    for effect in [root.defer(fail), later] {
        assert_eq!(effect.dispose().await.unwrap_err().to_string(), "a disposer failed: broken");
        effect.dispose().await.unwrap();
    }
    assert_eq!(reports.take(), NOTHING);
}

#[tokio::test]
async fn a_failing_step_disposer_does_not_stop_the_earlier_ones() {
    let ((root, reports), log) = (kernel(), Log::default());
    let oldest = log.note("oldest");
    let staged = root.effect_in_steps(|steps| async move {
        steps.defer(oldest).await;
        steps.defer(boom::<()>).await;
        steps.defer(fail).await;
        Ok(())
    });
    let error = staged.await.unwrap().dispose().await.unwrap_err();
    assert_eq!(error.to_string(), "a disposer failed: broken");
    assert_eq!(reports.take(), ["Disposer of root: panicked: boom"]);
    assert_eq!(log.take(), ["oldest"]);
}

#[tokio::test(start_paused = true)]
async fn a_task_is_cancelled_and_awaited_at_its_place_in_the_order() {
    let ((root, _), log) = (kernel(), Log::default());
    root.defer(log.note("older"));
    let probe = log.probe("task dropped");
    root.spawn(async move {
        pending::<()>().await;
        probe.keep();
    });
    root.defer(log.note("newer"));
    idle().await;
    root.shutdown().await.unwrap();
    assert_eq!(log.take(), ["newer", "task dropped", "older"]);
}

#[tokio::test(start_paused = true)]
async fn a_task_that_ends_removes_its_effect_and_reports_its_failure() {
    let (root, reports) = kernel();
    root.spawn(async {});
    root.spawn(async { fail() });
    root.spawn(async { boom::<()>() });
    idle().await;
    assert_eq!(labels(&root.fiber()), NOTHING);
    assert_eq!(reports.take(), ["Task of root: broken", "Task of root: panicked: boom"]);
}

#[tokio::test]
async fn a_panic_in_the_destructor_of_a_cancelled_task_is_reported() {
    let (root, reports) = kernel();
    let bomb = OnDrop::bomb();
    root.spawn(async move { bomb.keep() }).dispose().await.unwrap();
    assert_eq!(reports.take(), ["Task of root: panicked: bomb"]);
}

#[tokio::test(start_paused = true)]
async fn a_disposer_deferred_after_its_effect_has_gone_runs_at_once() {
    let ((root, reports), log, gate) = (kernel(), Log::default(), Gate::default());
    let (sender, escaped) = std::sync::mpsc::channel();
    let staged = root.effect_in_steps(|steps| async move { Ok(sender.send(steps)?) });
    staged.await.unwrap().dispose().await.unwrap();
    let steps = escaped.recv().unwrap();

    drop(steps.defer(log.note("sync")));
    drop(steps.adopt(root.defer(log.note("adopted"))));
    drop(steps.defer(log.slow("async", &gate)));
    drop(steps.defer(fail));
    assert_eq!(log.take(), ["sync", "adopted", "async starts"]);
    assert_eq!(reports.take(), ["Disposer of root: broken"]);
    gate.open();
    idle().await;
    assert_eq!(log.take(), ["async ends"]);
}
