use std::future::pending;
use std::time::Duration;

use cordis::FiberState::{Disposed, Unloading};
use cordis::{Context, Interrupted, KernelError, Lease, Registry};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::support::*;

/// Starts a dispatch, and lets it run as far as it can.
async fn ask(ctx: &Context) -> JoinHandle<cordis::Result<Option<u32>>> {
    let ctx = ctx.clone();
    let call = tokio::spawn(async move { ctx.serial(Ask).await });
    idle().await;
    call
}

/// A lease on a new entry named `name`.
fn leased(ctx: &Context, name: &str) -> Lease {
    let registry = Registry::new("tool");
    registry.insert(ctx, name, ()).unwrap();
    registry.get(ctx, name).unwrap().lease().unwrap()
}

fn overdue(label: &str) -> String {
    format!("Disposer of host: `{label}` is still running after 5s, and holds up the unload")
}

#[tokio::test(start_paused = true)]
async fn an_unload_awaits_a_call_in_flight_at_its_place_in_the_order() {
    let ((root, reports), log, gate) = (kernel(), Log::default(), Gate::default());
    let (fiber, ctx) = host(&root);
    ctx.defer(log.note("older"));
    let work = log.slow("call", &gate);
    ctx.on(|_: Ask| async move {
        work().await;
        Ok(Some(1))
    });
    ctx.defer(log.note("newer"));
    let call = ask(&root).await;

    let gone = fiber.dispose();
    idle().await;
    gate.open();
    assert_eq!((call.await.unwrap().unwrap(), gone.await.unwrap()), (Some(1), Disposed));
    assert_eq!(log.take(), ["call starts", "newer", "call ends", "older"]);
    assert_eq!(reports.take(), NOTHING);
}

#[tokio::test]
async fn an_unload_hides_all_its_listeners_and_entries_at_once() {
    let ((root, _), log) = (kernel(), Log::default());
    let ((fiber, ctx), registry) = (host(&root), Registry::new("tool"));
    ctx.on(log.hear("heard"));
    registry.insert(&ctx, "a", ()).unwrap();
    ctx.defer(pending::<()>);
    let found = registry.get(&root, "a").unwrap();

    fiber.dispose();
    root.emit(&Ping);
    assert_eq!(log.take(), NOTHING);
    assert!(registry.get(&root, "a").is_none() && found.lease().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_call_that_outlasts_the_deadline_is_cancelled_and_reported() {
    let ((root, reports), log) = (kernel(), Log::default());
    let (fiber, ctx) = host(&root);
    ctx.defer(log.note("older"));
    let seen = log.clone();
    ctx.on(|_: Ask| async move {
        let _probe = seen.probe("call dropped");
        pending().await
    });
    let (call, start) = (ask(&root).await, Instant::now());

    fiber.dispose().await.unwrap();
    assert_eq!(start.elapsed(), DEADLINE);
    assert_eq!(call.await.unwrap().unwrap_err().to_string(), KernelError::Disposed.to_string());
    assert_eq!(log.take(), ["call dropped", "older"]);
    assert_eq!(reports.take(), [overdue("ask")]);
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_the_destructor_of_a_cancelled_call_is_that_calls_error() {
    let (root, _) = kernel();
    let listener = root.on(|_: Ask| async {
        let _bomb = OnDrop::bomb();
        pending().await
    });
    let call = ask(&root).await;
    listener.dispose().await.unwrap();
    assert_eq!(call.await.unwrap().unwrap_err().to_string(), "panicked: bomb");
}

#[tokio::test(start_paused = true)]
async fn the_leases_of_one_load_share_one_deadline() {
    let (root, reports) = kernel();
    let (fiber, ctx) = host(&root);
    let calls = ["a", "b", "c"].map(|name| {
        let lease = leased(&ctx, name);
        tokio::spawn(async move { lease.run(pending::<()>()).await })
    });

    let start = Instant::now();
    fiber.dispose().await.unwrap();
    assert_eq!(start.elapsed(), DEADLINE);
    for call in calls {
        assert_eq!(call.await.unwrap(), Err(Interrupted::Unloaded));
    }
    assert_eq!(reports.take(), ["tool c", "tool b", "tool a"].map(overdue));
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_nobody_polls_does_not_hold_the_unload_for_ever() {
    let (root, _) = kernel();
    let (fiber, ctx) = host(&root);
    let (lease, start) = (leased(&ctx, "a"), Instant::now());
    fiber.dispose().await.unwrap();
    assert_eq!(start.elapsed(), 2 * DEADLINE);
    assert_eq!(lease.run(async {}).await, Err(Interrupted::Unloaded));
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_dispatch_releases_its_lease() {
    let (root, _) = kernel();
    let listener = root.on(|_: Ask| pending());
    let (call, start) = (ask(&root).await, Instant::now());
    let removed = listener.dispose();
    call.abort();
    removed.await.unwrap();
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test]
async fn a_panic_under_a_lease_goes_to_its_holder() {
    let (root, _) = kernel();
    let outcome = leased(&root, "a").run(async { boom::<()>() }).await;
    assert_eq!(outcome, Err(Interrupted::Panicked("boom".into())));
}

#[tokio::test]
async fn a_call_that_awaits_the_unload_of_its_own_plugin_gets_an_error() {
    let (root, _) = kernel();
    let (fiber, ctx) = host(&root);
    let own = fiber.clone();
    ctx.on(|_: Ask| async move { Ok(own.dispose().await.map(|_| None)?) });
    assert_eq!(root.serial(Ask).await.unwrap_err().to_string(), KernelError::Deadlock.to_string());
    assert_eq!(fiber.await.unwrap(), Disposed);
}

#[tokio::test(start_paused = true)]
async fn an_overdue_disposer_is_reported_once_and_still_awaited() {
    let ((root, reports), log, gate) = (kernel(), Log::default(), Gate::default());
    let (fiber, ctx) = host(&root);
    ctx.defer(log.slow("flush", &gate)).label("flush");
    let gone = fiber.dispose();

    sleep(DEADLINE / 2).await;
    assert_eq!(reports.take(), NOTHING);
    sleep(DEADLINE * 10).await;
    assert_eq!((reports.take(), fiber.state()), (vec![overdue("flush")], Unloading));
    gate.open();
    assert_eq!(gone.await.unwrap(), Disposed);
    assert_eq!(log.take(), ["flush starts", "flush ends"]);
}

#[tokio::test(start_paused = true)]
async fn a_leased_service_is_hidden_at_once_and_outlives_the_lease() {
    #[cordis::service(name = "pool")]
    struct Pool;

    let ((root, _), log) = (kernel(), Log::default());
    let (fiber, ctx) = host(&root);
    ctx.defer(log.note("closed"));
    ctx.provide(std::sync::Arc::new(Pool)).unwrap();
    let (_pool, lease) = root.lease::<Pool>().unwrap();
    let disposed = fiber.dispose();
    idle().await;
    assert_eq!(
        (fiber.state(), root.lease::<Pool>().is_none(), log.take().len()),
        (Unloading, true, 0)
    );
    drop(lease);
    assert_eq!(disposed.await.unwrap(), Disposed);
    assert_eq!(log.take(), ["closed"]);
}
