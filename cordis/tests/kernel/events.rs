use std::sync::{Arc, Barrier, OnceLock};

use cordis::{Effect, Event, KernelError, Next, Result};

use crate::support::*;

#[derive(Event)]
#[event(name = "check", bail(bool))]
struct Check;

#[derive(Clone, Event)]
#[event(name = "flush", parallel(u32))]
struct Flush;

#[derive(Event)]
#[event(name = "render", waterfall(String))]
struct Render(String);

async fn echo(event: Render) -> Result<String> {
    Ok(event.0)
}

#[tokio::test]
async fn events_are_told_apart_by_type_not_by_name() {
    #[derive(Event)]
    #[event(name = "ping")]
    struct Namesake;

    let ((root, _), log) = (kernel(), Log::default());
    root.on(log.hear("ping"));
    root.emit(&Namesake);
    assert_eq!(log.take(), NOTHING);
    assert_eq!((root.has_listeners::<Ping>(), root.has_listeners::<Namesake>()), (true, false));
}

#[tokio::test]
async fn listeners_run_by_priority_then_in_order_with_prepended_ones_first() {
    let ((root, _), log) = (kernel(), Log::default());
    root.listen().priority(-1).prepend().on(log.hear("low"));
    root.on(log.hear("a"));
    root.on(log.hear("b"));
    root.listen().prepend().on(log.hear("prepended"));
    root.listen().prepend().on(log.hear("prepended later"));
    root.listen().priority(1).on(log.hear("high"));
    root.emit(&Ping);
    assert_eq!(log.take(), ["high", "prepended later", "prepended", "a", "b", "low"]);
}

#[tokio::test]
async fn a_reload_does_not_disturb_priority() {
    let ((root, _), log) = (kernel(), Log::default());
    let seen = log.clone();
    let high = plugin("high", move |ctx| drop(ctx.listen().priority(1).on(seen.hear("high"))));
    let fiber = root.plugin(high);
    root.on(log.hear("plain"));
    fiber.restart().await.unwrap();
    root.emit(&Ping);
    assert_eq!(log.take(), ["high", "plain"]);
}

#[tokio::test]
async fn a_dispatch_skips_listeners_added_or_removed_since_it_started() {
    let ((root, _), log) = (kernel(), Log::default());
    let removed = root.on(log.hear("removed"));
    root.on(log.hear("kept"));
    let (ctx, seen) = (root.clone(), log.clone());
    root.listen().prepend().once().on(move |_: &Ping| {
        removed.dispose();
        ctx.on(seen.hear("added"));
    });
    root.emit(&Ping);
    assert_eq!(log.take(), ["kept"]);
    root.emit(&Ping);
    assert_eq!(log.take(), ["kept", "added"]);
}

#[tokio::test]
async fn an_async_listener_removed_before_its_turn_is_skipped() {
    let (root, _) = kernel();
    let removed = root.on(|_: Ask| async { Ok(Some(1)) });
    root.on(|_: Ask| async { Ok(Some(2)) });
    root.listen().prepend().on(|_: Ask| async move {
        removed.dispose().await?;
        Ok(None)
    });
    assert_eq!(root.serial(Ask).await.unwrap(), Some(2));
}

#[tokio::test]
async fn a_once_listener_is_gone_before_its_call_so_a_nested_dispatch_misses_it() {
    let ((root, _), log) = (kernel(), Log::default());
    let (ctx, seen) = (root.clone(), log.clone());
    root.listen().once().on(move |_: &Ping| {
        seen.push("once starts");
        ctx.emit(&Ping);
        seen.push("once ends");
    });
    root.on(log.hear("other"));
    root.emit(&Ping);
    assert_eq!(log.take(), ["once starts", "other", "once ends", "other"]);
    assert_eq!(labels(&root.fiber()), ["ping"]);
}

#[tokio::test]
async fn a_once_listener_runs_once_when_dispatches_overlap() {
    let ((root, _), log) = (kernel(), Log::default());
    // Both dispatches have taken their list of listeners by the time that either passes this.
    let both = Barrier::new(2);
    root.on(move |_: &Ping| {
        both.wait();
    });
    root.listen().once().on(log.hear("once"));
    std::thread::scope(|threads| {
        threads.spawn(|| root.emit(&Ping));
        root.emit(&Ping);
    });
    assert_eq!(log.take(), ["once"]);
}

#[tokio::test]
async fn a_once_listener_whose_call_is_abandoned_leaves_no_effect() {
    let (root, _) = kernel();
    root.listen().once().on(|_: Ask| std::future::pending());
    assert!(futures_util::FutureExt::now_or_never(root.serial(Ask)).is_none());
    assert_eq!(labels(&root.fiber()), NOTHING);
}

#[tokio::test]
async fn emit_reports_errors_and_panics_and_calls_the_rest() {
    let ((root, reports), log) = (kernel(), Log::default());
    let (_, ctx) = host(&root);
    ctx.on(|_: &Ping| Err::<(), _>("broken"));
    ctx.on(|_: &Ping| boom::<()>());
    ctx.on(log.hear("last"));
    root.emit(&Ping);
    assert_eq!(log.take(), ["last"]);
    assert_eq!(reports.take(), ["Listener of host: broken", "Listener of host: panicked: boom"]);
}

#[tokio::test]
async fn the_destructor_of_a_listener_that_removes_itself_cannot_panic_the_dispatcher() {
    let (root, reports) = kernel();
    let (own, bomb) = (Arc::new(OnceLock::<Effect>::new()), OnDrop::bomb());
    let handle = own.clone();
    let listener = root.on(move |_: &Ping| {
        bomb.keep();
        handle.get().unwrap().dispose();
    });
    own.get_or_init(|| listener);
    root.emit(&Ping);
    assert_eq!(reports.take(), ["Disposer of root: panicked: bomb"]);
}

#[tokio::test]
async fn parallel_starts_all_listeners_and_returns_outputs_in_their_order() {
    let ((root, _), gate) = (kernel(), Gate::default());
    assert_eq!(root.parallel(Flush).await.unwrap(), [0_u32; 0]);
    let held = gate.clone();
    root.on(|_: Flush| async move {
        held.wait().await;
        Ok(1)
    });
    root.on(|_: Flush| async move {
        gate.open();
        Ok(2)
    });
    assert_eq!(root.parallel(Flush).await.unwrap(), [1, 2]);
}

#[tokio::test]
async fn parallel_waits_for_all_and_then_fails_with_every_error_in_order() {
    let (root, reports) = kernel();
    root.on(|_: Flush| async {
        tokio::task::yield_now().await;
        Err("slow".into())
    });
    root.on(|_: Flush| async { Ok(1) });
    root.on(|_: Flush| async { boom() });

    let Err(KernelError::Listeners(errors)) = root.parallel(Flush).await else { panic!() };
    assert_eq!(format!("{errors:?}"), "[slow, panicked: boom]");
    assert_eq!(reports.take(), NOTHING);
}

#[tokio::test]
async fn serial_awaits_one_by_one_until_the_first_answer_or_error() {
    let ((root, _), log) = (kernel(), Log::default());
    assert_eq!(root.serial(Ask).await.unwrap(), None);
    for answer in [None, Some(0), Some(1)] {
        let log = log.clone();
        root.on(move |_: Ask| async move {
            tokio::task::yield_now().await;
            log.push(format!("{answer:?}"));
            Ok(answer)
        });
    }
    assert_eq!(root.serial(Ask).await.unwrap(), Some(0));
    root.listen().prepend().on(|_: Ask| async { Err("broken".into()) });
    assert_eq!(root.serial(Ask).await.unwrap_err().to_string(), "broken");
    assert_eq!(log.take(), ["None", "Some(0)"]);
}

#[tokio::test]
async fn bail_takes_false_for_an_answer_and_stops_at_an_error() {
    let (root, _) = kernel();
    root.on(|_: &Check| None);
    assert_eq!(root.bail(&Check).unwrap(), None);
    root.on(|_: &Check| Some(false));
    root.on(|_: &Check| Some(true));
    assert_eq!(root.bail(&Check).unwrap(), Some(false));
    root.listen().prepend().on(|_: &Check| Err("broken".into()));
    assert_eq!(root.bail(&Check).unwrap_err().to_string(), "broken");
}

#[tokio::test]
async fn a_waterfall_nests_listeners_that_change_the_event_and_the_result() {
    let (root, _) = kernel();
    assert_eq!(root.waterfall(Render("x".into()), echo).await.unwrap(), "x");
    for name in ["a", "b"] {
        root.on(move |event: Render, next: Next<Render>| async move {
            Ok(format!("{name}({})", next.run(Render(event.0 + name)).await?))
        });
    }
    assert_eq!(root.waterfall(Render("x".into()), echo).await.unwrap(), "a(b(xab))");
}

#[tokio::test]
async fn a_waterfall_listener_can_skip_the_rest_or_recover_from_its_error() {
    let (root, _) = kernel();
    let render = || root.waterfall(Render("x".into()), |_| async { Err("broken".into()) });
    root.on(|event: Render, next: Next<Render>| async move {
        next.run(event).await.or_else(|error| Ok(format!("caught {error}")))
    });
    assert_eq!(render().await.unwrap(), "caught broken");
    root.listen().prepend().on(|_: Render, _: Next<Render>| async { Ok("cached".into()) });
    assert_eq!(render().await.unwrap(), "cached");
}

#[tokio::test]
async fn a_listeners_panic_is_its_error_in_the_modes_with_a_result() {
    let (root, reports) = kernel();
    root.on(|_: &Check| boom::<Option<bool>>());
    root.on(|_: Ask| boom::<std::future::Ready<_>>());
    root.on(|_: Flush| async { boom() });
    root.on(|_: Render, _: Next<Render>| async { boom() });

    let errors = [
        root.bail(&Check).unwrap_err().to_string(),
        root.serial(Ask).await.unwrap_err().to_string(),
        root.parallel(Flush).await.unwrap_err().to_string(),
        root.waterfall(Render(String::new()), echo).await.unwrap_err().to_string(),
    ];
    assert_eq!(errors, ["panicked: boom"; 4]);
    assert_eq!(reports.take(), NOTHING);
}

#[tokio::test]
async fn a_filter_picks_listeners_by_their_context_and_global_ones_pass() {
    struct Chosen;

    let ((root, _), log) = (kernel(), Log::default());
    root.listen().once().on(log.hear("plain"));
    root.extend(Chosen).on(log.hear("chosen"));
    root.listen().global().on(log.hear("global"));
    root.on(|_: Ask| async { Ok(Some(1)) });
    root.extend(Chosen).on(|_: Ask| async { Ok(Some(2)) });

    let picky = root.filter(|listener| listener.metadata::<Chosen>().is_some());
    picky.emit(&Ping);
    assert_eq!(log.take(), ["chosen", "global"]);
    assert_eq!(picky.serial(Ask).await.unwrap(), Some(2));
    root.emit(&Ping);
    assert_eq!(log.take(), ["plain", "chosen", "global"]);
}

#[tokio::test]
async fn a_waterfall_nests_up_to_its_limit_and_is_refused_past_it() {
    #[derive(cordis::Event)]
    #[event(name = "deep", waterfall(u32))]
    struct Deep;

    let (root, _) = kernel();
    let listen =
        || root.on(|deep: Deep, next: cordis::Next<Deep>| async { Ok(next.run(deep).await? + 1) });
    (0..256).for_each(|_| drop(listen()));
    assert_eq!(root.waterfall(Deep, |_| async { Ok(0) }).await.unwrap(), 256);
    listen();
    let error = root.waterfall(Deep, |_| async { Ok(0) }).await.unwrap_err();
    assert!(error.to_string().starts_with("`deep` has more than 256 listeners"), "{error}");
}
