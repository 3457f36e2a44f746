use std::time::Duration;

use cordis::{Debounced, Throttle};
use tokio::time::{Instant, advance, sleep};

use crate::support::*;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A callback that logs its value and the milliseconds since now.
fn stamp(log: &Log) -> impl Fn(&'static str) + Clone + Send + Sync + use<> {
    let (log, start) = (log.clone(), Instant::now());
    move |value| log.push(format!("{value} at {}", start.elapsed().as_millis()))
}

/// Makes each call, and then waits for its number of milliseconds.
async fn play(function: &Debounced<&'static str>, calls: &[(&'static str, u64)]) {
    for &(value, pause) in calls {
        function.call(value);
        sleep(ms(pause)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_fires_once_and_removes_itself() {
    let ((root, _), log) = (kernel(), Log::default());
    let stamp = stamp(&log);
    root.timeout(ms(100), move || stamp("fired"));
    sleep(ms(1000)).await;
    assert_eq!(log.take(), ["fired at 100"]);
    assert_eq!(labels(&root.fiber()), NOTHING);
}

#[tokio::test(start_paused = true)]
async fn an_interval_fires_each_period_until_its_plugin_unloads() {
    let ((root, _), log) = (kernel(), Log::default());
    let ((fiber, ctx), stamp) = (host(&root), stamp(&log));
    ctx.interval(ms(100), move || stamp("tick"));
    sleep(ms(350)).await;
    fiber.dispose().await.unwrap();
    sleep(ms(1000)).await;
    assert_eq!(log.take(), ["tick at 100", "tick at 200", "tick at 300"]);
}

#[tokio::test(start_paused = true)]
async fn an_interval_keeps_its_first_tick_when_its_task_starts_late() {
    let ((root, _), log) = (kernel(), Log::default());
    let stamp = stamp(&log);
    root.interval(ms(100), move || stamp("tick"));
    advance(ms(120)).await;
    sleep(ms(100)).await;
    assert_eq!(log.take(), ["tick at 120", "tick at 200"]);
}

#[tokio::test(start_paused = true)]
async fn an_interval_skips_the_ticks_that_pass_during_a_call_and_outlives_a_panic() {
    let ((root, reports), log) = (kernel(), Log::default());
    let stamp = stamp(&log);
    root.interval(ms(100), || async move {
        stamp("tick");
        sleep(ms(150)).await;
        boom::<()>();
    });
    sleep(ms(480)).await;
    assert_eq!(log.take(), ["tick at 100", "tick at 300"]);
    assert_eq!(reports.take(), ["Task of root: panicked: boom"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_timer_that_is_due_does_not_fire_after_its_disposal() {
    let ((root, _), log) = (kernel(), Log::default());
    root.timeout(Duration::ZERO, log.note("timeout")).dispose();
    root.interval(Duration::ZERO, log.note("interval")).dispose();
    sleep(ms(100)).await;
    assert_eq!(log.take(), NOTHING);
}

#[tokio::test(start_paused = true)]
async fn a_sleep_ends_on_time_or_with_an_error_when_its_plugin_unloads() {
    let (root, _) = kernel();
    let ((fiber, ctx), start) = (host(&root), Instant::now());
    ctx.sleep(ms(100)).await.unwrap();
    let sleeper = tokio::spawn(ctx.sleep(ms(1000)));
    sleep(ms(50)).await;
    fiber.dispose();
    assert_fails!(sleeper.await.unwrap(), Disposed);
    assert_eq!(start.elapsed(), ms(150));
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_cuts_off_the_roots_sleeps_but_not_later_ones() {
    let (root, _) = kernel();
    let (polled, unpolled) = (tokio::spawn(root.sleep(ms(100))), root.sleep(ms(100)));
    idle().await;
    root.shutdown().await.unwrap();
    assert_fails!(polled.await.unwrap(), Disposed);
    assert_fails!(unpolled.await, Disposed);
    root.sleep(ms(100)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn debounce_calls_once_a_delay_after_the_last_call_with_its_value() {
    let ((root, _), log) = (kernel(), Log::default());
    let debounced = root.debounce(ms(100), stamp(&log));
    play(&debounced, &[("a", 60), ("b", 60), ("c", 180), ("d", 500)]).await;
    assert_eq!(log.take(), ["c at 220", "d at 400"]);
}

#[tokio::test(start_paused = true)]
async fn throttle_calls_at_once_and_then_at_the_periods_end_with_the_latest() {
    let ((root, _), log) = (kernel(), Log::default());
    let throttled = root.throttle(ms(100), Throttle::Trailing, stamp(&log));
    play(&throttled, &[("a", 30), ("b", 30), ("c", 90), ("d", 250), ("e", 500)]).await;
    assert_eq!(log.take(), ["a at 0", "c at 100", "d at 200", "e at 400"]);
}

#[tokio::test(start_paused = true)]
async fn throttle_without_trailing_calls_drops_those_in_between() {
    let ((root, _), log) = (kernel(), Log::default());
    let throttled = root.throttle(ms(100), Throttle::LeadingOnly, stamp(&log));
    play(&throttled, &[("a", 60), ("b", 60), ("c", 60), ("d", 500)]).await;
    assert_eq!(log.take(), ["a at 0", "c at 120"]);
}

#[tokio::test(start_paused = true)]
async fn disposal_drops_the_held_call_and_leaves_the_function_inert() {
    let ((root, _), log) = (kernel(), Log::default());
    let debounced = root.debounce(ms(100), stamp(&log));
    let throttled = root.throttle(ms(100), Throttle::Trailing, stamp(&log));
    play(&throttled, &[("leading", 10)]).await;
    for function in [throttled, debounced] {
        function.call("held");
        function.effect().dispose();
        play(&function, &[("late", 500), ("later", 500)]).await;
    }
    assert_eq!(log.take(), ["leading at 0"]);
}

#[tokio::test(start_paused = true)]
async fn ticks_keep_their_beat_and_missed_ones_count_as_one() {
    let ((root, _), start) = (kernel(), Instant::now());
    let (mut ticks, mut times) = (root.ticks(ms(10)), Vec::new());
    assert!(tokio::time::timeout(ms(4), ticks.tick()).await.is_err());
    for work in [3, 25, 0, 0] {
        ticks.tick().await.unwrap();
        times.push(start.elapsed().as_millis());
        advance(ms(work)).await;
    }
    assert_eq!(times, [10, 20, 45, 50]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_a_tick_ends_as_disposed_when_its_timer_is() {
    let ((root, _), start) = (kernel(), Instant::now());
    let mut ticks = root.ticks(ms(10));
    let timer = ticks.effect().clone();
    root.timeout(ms(4), move || timer.dispose());
    assert_fails!(ticks.tick().await, Disposed);
    assert_eq!(start.elapsed(), ms(4));
    assert_fails!(ticks.tick().await, Disposed);
}

#[tokio::test(start_paused = true)]
async fn a_setup_that_waits_for_ticks_does_not_hold_up_its_unload() {
    let ((root, _), start) = (kernel(), Instant::now());
    let fiber = root.plugin(|ctx: cordis::Context| async move {
        let mut ticks = ctx.ticks(ms(10));
        while ticks.tick().await.is_ok() {}
        Ok(())
    });
    let ctx = fiber.context().unwrap();
    fiber.dispose().await.unwrap();
    assert_fails!(ctx.ticks(ms(10)).tick().await, Disposed);
    assert_eq!(start.elapsed(), ms(0));
}

#[tokio::test]
async fn ticks_are_an_effect_until_they_are_dropped() {
    let (root, _) = kernel();
    let ticks = root.ticks(ms(10));
    assert_eq!(labels(&root.fiber()), ["ticks"]);
    drop(ticks);
    assert_eq!(labels(&root.fiber()), NOTHING);
}

#[tokio::test(start_paused = true)]
async fn a_task_or_a_setup_that_ends_because_its_sleep_was_cut_off_is_not_reported() {
    let (root, reports) = kernel();
    let fiber = root.plugin(|ctx: cordis::Context| async move {
        ctx.spawn(ctx.sleep(std::time::Duration::from_secs(9)));
        Ok(ctx.sleep(std::time::Duration::from_secs(9)).await?)
    });
    idle().await;
    fiber.dispose().await.unwrap();
    assert_eq!(reports.take(), NOTHING);
}
