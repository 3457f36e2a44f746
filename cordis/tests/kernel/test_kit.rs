//! The simulator, and what `check_plugin` finds.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use cordis::testing::proptest::prelude::*;
use cordis::testing::{Case, Check, FindingKind, Op, Probe, Simulator, Stalled, check_plugin};
use cordis::{Config, Context, Event, Inject, IntoPlugin, Result, Root, Runtime};
use parking_lot::Mutex;
use serde_json::json;

#[cordis::service(name = "db")]
struct Db {
    probe: Probe,
}

#[derive(Event)]
#[event(name = "tick")]
struct Tick;

fn with_db<M>(plugin: impl IntoPlugin<M>) -> Check {
    check_plugin(plugin.named("p")).fake(|probe| Arc::new(Db { probe }))
}

/// The finding's kind and message, and the steps joined.
fn found(check: Check) -> (FindingKind, String, String) {
    let counterexample = check.try_run().unwrap_err();
    assert_eq!(check.run_case(&counterexample.case), Err(counterexample.finding.clone()));
    let steps = counterexample.steps.join("; ");
    (counterexample.finding.kind, counterexample.finding.message, steps)
}

fn order_of_tasks(seed: u64) -> Vec<u8> {
    let simulator = Simulator::new(seed);
    let (runtime, order) = (simulator.runtime(), Arc::new(Mutex::new(Vec::new())));
    for task in 0..8 {
        let order = order.clone();
        runtime.spawn(Box::pin(async move { order.lock().push(task) }));
    }
    simulator.block_on(runtime.sleep(Duration::from_secs(1))).unwrap();
    order.lock().clone()
}

#[test]
fn a_seed_fixes_the_schedule_and_seeds_differ() {
    assert_eq!((order_of_tasks(1), order_of_tasks(1).len()), (order_of_tasks(1), 8));
    assert_ne!(order_of_tasks(1), order_of_tasks(2));
}

#[test]
fn virtual_time_jumps_to_each_timer_even_past_a_task_that_only_yields() {
    let simulator = Simulator::new(0);
    let root = Root::new(simulator.runtime());
    root.spawn(std::future::poll_fn(|cx| {
        cx.waker().wake_by_ref();
        std::task::Poll::<()>::Pending
    }));
    let (fired, runtime) = (Arc::new(Mutex::new(Vec::new())), root.runtime().clone());
    let noted = fired.clone();
    root.interval(Duration::from_secs(100), move || noted.lock().push(runtime.elapsed().as_secs()));
    simulator.block_on(root.sleep(Duration::from_secs(350))).unwrap().unwrap();
    assert_eq!(*fired.lock(), [100, 200, 300]);
}

#[test]
fn a_future_that_nothing_can_wake_is_a_stall() {
    assert_eq!(Simulator::new(0).block_on(std::future::pending::<()>()), Err(Stalled));
}

#[test]
fn a_listener_on_someone_elses_context_is_found_with_its_line() {
    #[cordis::service(name = "bus")]
    struct Bus(Context);

    let bus = |ctx: Context| async move { Ok(ctx.provide(Arc::new(Bus(ctx.clone()))).map(drop)?) };
    let line = line!() + 2;
    let plugin = |_: Context, Inject(bus): Inject<Bus>| async move {
        bus.0.on(|_: &Tick| {});
        Ok(())
    };
    let (kind, message, steps) = found(check_plugin(plugin.named("p")).dependency(bus));
    assert_eq!((kind, &*steps), (FindingKind::LeakedEffect, "mount `p`"));
    assert!(
        message.starts_with(&format!("the listener `tick`, registered at {}:{line}:", file!())),
        "{message}"
    );
}

#[test]
fn a_service_provided_through_someone_elses_context_is_found() {
    #[cordis::service(name = "host")]
    struct Host(Context);
    #[cordis::service(name = "guest")]
    struct Guest;

    let host =
        |ctx: Context| async move { Ok(ctx.provide(Arc::new(Host(ctx.clone()))).map(drop)?) };
    let plugin = |_: Context, Inject(host): Inject<Host>| async move {
        host.0.provide(Arc::new(Guest)).ok();
        Ok(())
    };
    let (kind, message, _) = found(check_plugin(plugin).dependency(host));
    assert!(
        kind == FindingKind::LeakedEffect && message.starts_with("the service `guest`"),
        "{message}"
    );
}

#[test]
fn a_dependency_that_was_only_looked_up_is_found_in_use_after_its_swap() {
    let plugin = |ctx: Context| async move {
        let db = ctx.get::<Db>();
        ctx.defer(move || db.map_or(Ok(()), |db| db.probe.touch()));
        Ok(())
    };
    let (kind, message, steps) = found(with_db(plugin));
    assert_eq!(kind, FindingKind::UseAfterClose);
    assert!(["mount `p`; swap `db`", "mount `p`; withdraw `db`"].contains(&&*steps), "{steps}");
    assert!(message.starts_with(&format!("`db` was used at {}:", file!())), "{message}");
}

#[test]
fn a_context_kept_past_the_plugin_is_found() {
    static KEPT: Mutex<Vec<Context>> = Mutex::new(Vec::new());
    let plugin = |ctx: Context| async move {
        KEPT.lock().push(ctx);
        Ok(())
    };
    let (kind, message, _) = found(check_plugin(plugin));
    assert!(kind == FindingKind::LeakedReference && message.starts_with("a context"), "{message}");
}

#[test]
fn a_setup_and_a_disposer_that_hang_are_named() {
    let setup = |_: Context| std::future::pending::<Result<()>>();
    let (kind, message, steps) = found(check_plugin(setup.named("p")));
    assert_eq!((kind, &*steps), (FindingKind::Hang, "mount `p`"));
    assert!(message.contains("p #2: loading"), "{message}");

    let disposer = |ctx: Context| async move {
        ctx.defer(std::future::pending::<()>).label("drain");
        Ok(())
    };
    let (kind, message, _) = found(check_plugin(disposer));
    assert!(kind == FindingKind::Hang && message.contains("`drain` is still running"), "{message}");
}

#[test]
fn a_leak_on_the_error_path_takes_an_injected_failure() {
    let plugin = |ctx: Context, db: Inject<Db>| async move {
        let cursor = db.probe.open("cursor");
        db.probe.touch().inspect_err(|_| std::mem::forget(cursor.clone()))?;
        ctx.defer(move || cursor.close());
        Ok(())
    };
    let (kind, _, steps) = found(with_db(plugin));
    assert_eq!(kind, FindingKind::LeakedResource);
    assert!(steps.contains("make a fake fail") && steps.matches("; ").count() <= 2, "{steps}");
}

#[test]
fn a_bad_config_is_shrunk_to_its_threshold_and_an_invalid_one_is_no_fault() {
    let plugin = |_: Context, size: Config<u8>| async move {
        assert!(size.0 < 100, "too big");
        Ok(())
    };
    let (kind, message, steps) = found(check_plugin(plugin.named("p")).config(0..200));
    assert_eq!((kind, &*steps), (FindingKind::Error, "mount `p` with 100"));
    assert!(message.ends_with("panicked: too big"), "{message}");
    check_plugin(plugin).config(prop_oneof![Just(json!(1)), Just(json!("big"))]).run();
}

#[test]
fn a_veto_of_an_update_is_no_fault() {
    let plugin = |ctx: Context, _: Config<u8>| async move {
        ctx.on(|_: cordis::ConfigUpdate, _: cordis::Next<_>| async { Err("not now".into()) });
        Ok(())
    };
    assert!(check_plugin(plugin).config(0..9u8).try_run().is_ok());
}

#[test]
fn an_error_fails_the_check_unless_it_is_tolerated() {
    let plugin = |_: Context| async { Err("offline".into()) };
    assert_eq!(found(check_plugin(plugin)).0, FindingKind::Error);
    check_plugin(plugin).tolerate(|finding| finding.message.ends_with(": offline")).run();
}

#[test]
fn a_plugin_that_could_never_load_does_not_pass() {
    let (kind, message, _) = found(check_plugin(|_: Context, _: Inject<Db>| async { Ok(()) }));
    assert_eq!(kind, FindingKind::NotActive);
    assert!(message.contains("it needs `db`, which no plugin provides"), "{message}");
}

#[test]
fn an_invariant_sees_state_that_a_restart_got_wrong() {
    #[cordis::service(name = "loads")]
    struct Loads(AtomicUsize);

    let loads = |ctx: Context| async move { Ok(ctx.provide(Arc::new(Loads(0.into()))).map(drop)?) };
    let plugin = |_: Context, Inject(loads): Inject<Loads>| async move {
        loads.0.fetch_add(1, SeqCst);
        Ok(())
    };
    let check = check_plugin(plugin.named("p")).dependency(loads).invariant(
        "one at most",
        |ctx: Context| async move {
            assert!(
                ctx.get::<Loads>().is_none_or(|loads| loads.0.load(SeqCst) <= 1),
                "counted twice"
            );
            Ok(())
        },
    );
    let (kind, message, steps) = found(check);
    assert_eq!((kind, &*steps), (FindingKind::Invariant, "mount `p`; restart `p`"));
    assert_eq!(message, "the invariant `one at most` panicked: counted twice");
}

#[test]
fn a_counter_that_does_not_come_back_is_found_also_without_a_dependency_at_the_end() {
    let open = Arc::<AtomicUsize>::default();
    let opened = open.clone();
    let plugin = move |_: Context, _: Inject<Db>| async move {
        opened.fetch_add(1, SeqCst);
        Ok(())
    };
    let check = with_db(plugin).counter("files", move || open.load(SeqCst));
    let ops = vec![Op::Mount(0, None), Op::FailDependency(0), Op::Withdraw(0)];
    let finding = check.run_case(&Case { ops, schedule: 0 }).unwrap_err();
    assert_eq!(finding.message, "the count of `files` was 0 before the plugin, and is 1 after it");
}

#[test]
fn plugins_that_depend_on_each_other_are_checked_together() {
    #[cordis::service(name = "middle")]
    struct Middle(Inject<Db>);

    let middle = |ctx: Context, db: Inject<Db>| async move {
        Ok(ctx.provide(Arc::new(Middle(db))).map(drop)?)
    };
    let touched = Arc::<AtomicUsize>::default();
    let count = touched.clone();
    let top = move |ctx: Context, Inject(middle): Inject<Middle>| async move {
        ctx.defer(move || middle.0.probe.touch().map(|()| _ = count.fetch_add(1, SeqCst)));
        Ok(())
    };
    with_db(middle).plugin(top).run();
    assert!(touched.load(SeqCst) > 256, "the upper plugin was loaded often");
}

#[test]
fn the_seed_of_a_counterexample_finds_it_again_in_one_case() {
    let plugin = |_: Context, size: Config<u8>| async move {
        if size.0 == 7 { Err("seven".into()) } else { Ok(()) }
    };
    let check = || check_plugin(plugin.named("p")).config(0..100u8);
    let first = check().try_run().unwrap_err();
    let again = check().seed(first.seed).cases(1).try_run().unwrap_err();
    assert!(first.seed > 0 && first.case == again.case);
    let replay = format!("\n\nReplay it with `.seed({0})`, or CORDIS_SEED={0}.", first.seed);
    let steps = "It takes these steps:\n  1. mount `p` with 7\n  2. dispose everything";
    assert!(again.to_string().ends_with(&format!("{steps}{replay}")), "{again}");
}

#[test]
fn a_plugin_that_refuses_every_config_does_not_pass() {
    let check = check_plugin((|_: Context, _: Config<u8>| async { Ok(()) }).named("p"));
    let finding = check.try_run().unwrap_err().finding;
    assert_eq!(finding.kind, FindingKind::NotActive);
    assert!(finding.message.starts_with("`p` never ran: invalid config at `.`"), "{finding}");
}

/// Takes a lock that a failure in between leaves taken.
fn stuck(locked: Arc<AtomicUsize>) -> Check {
    with_db(move |ctx: Context, db: Inject<Db>| async move {
        locked.compare_exchange(0, 1, SeqCst, SeqCst).or(Err("already running"))?;
        db.probe.touch()?;
        ctx.defer(move || locked.store(0, SeqCst));
        Ok(())
    })
}

#[test]
fn a_plugin_that_never_recovers_from_a_failure_is_found() {
    let locked = Arc::<AtomicUsize>::default();
    let (kind, message, steps) =
        found(stuck(locked.clone()).before_each(move || locked.store(0, SeqCst)));
    assert!(kind == FindingKind::Error && message.ends_with("already running"), "{message}");
    assert!(
        steps.contains("make a fake fail") && steps.ends_with("what failed or is missing"),
        "{steps}"
    );
}

#[test]
fn state_that_carries_over_between_cases_is_pointed_out() {
    let counterexample = stuck(Arc::default()).try_run().unwrap_err();
    assert!(
        counterexample.to_string().contains("Clear that state in `.before_each(…)`"),
        "{counterexample}"
    );
}

#[test]
fn what_a_dependency_adds_for_itself_is_not_blamed_on_the_plugin() {
    let warming = |ctx: Context, db: Option<Inject<Db>>| async move {
        let later = ctx.clone();
        ctx.timeout(Duration::from_secs(1), move || drop(later.on(|_: &Tick| {})));
        db.is_none().then(|| ctx.on(|_: &Tick| {}));
        Ok(())
    };
    let slow = |ctx: Context| async move { Ok(ctx.sleep(Duration::from_secs(5)).await?) };
    assert!(with_db(slow).dependency(warming).try_run().is_ok());
}

#[test]
fn a_leak_from_one_plugin_under_test_into_another_is_found() {
    #[cordis::service(name = "bus")]
    struct Bus(Context);

    let bus = |ctx: Context| async move { Ok(ctx.provide(Arc::new(Bus(ctx.clone()))).map(drop)?) };
    let guest = |_: Context, Inject(bus): Inject<Bus>| async move {
        Ok(bus.0.on(|_: &Tick| {}).registered().map(drop)?)
    };
    assert_eq!(found(check_plugin(bus).plugin(guest)).0, FindingKind::LeakedEffect);
}

#[test]
fn a_resource_closes_with_its_provider() {
    let plugin = |ctx: Context| async move {
        let cursor = ctx.get::<Db>().map(|db| db.probe.open("cursor"));
        ctx.defer(move || cursor.map_or(Ok(()), |cursor| cursor.touch()));
        Ok(())
    };
    let (kind, message, _) = found(with_db(plugin));
    assert!(kind == FindingKind::UseAfterClose && message.starts_with("`cursor`"), "{message}");
}

#[test]
fn a_slow_timer_beside_a_quick_one_gets_to_fire() {
    let plugin = |ctx: Context| async move {
        ctx.interval(Duration::from_secs(10), || {});
        ctx.interval(Duration::from_secs(3600), || Err::<(), _>("hourly"));
        Ok(())
    };
    let (_, message, steps) = found(check_plugin(plugin.named("p")).cases(32));
    assert!(
        message.ends_with("hourly") && steps.ends_with("wait for a timer"),
        "{message}: {steps}"
    );
}

#[test]
fn a_loop_that_ignores_being_cut_off_can_still_be_dropped() {
    let plugin = |ctx: Context| async move {
        let own = ctx.clone();
        ctx.spawn(async move {
            while own.sleep(Duration::from_secs(1)).await.is_ok() || own.is_stale() {}
        });
        let pause = ctx.runtime().yield_now();
        ctx.defer(|| pause);
        Ok(())
    };
    assert!(check_plugin(plugin).cases(16).try_run().is_ok());
}

#[test]
fn a_plugin_that_needs_tokio_is_pointed_to_it_and_a_check_refuses_to_run_inside_it() {
    let plugin = |_: Context| async {
        tokio::time::sleep(Duration::ZERO).await;
        Ok(())
    };
    assert!(found(check_plugin(plugin)).1.ends_with("is checked with `.on_tokio()`"));
    let tokio = tokio::runtime::Builder::new_current_thread().build().unwrap();
    assert!(
        tokio
            .block_on(async { found(check_plugin(plugin)).1 })
            .ends_with("run it in a plain `#[test]`")
    );
}
