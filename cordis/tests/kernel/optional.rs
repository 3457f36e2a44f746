use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cordis::FiberState::Active;
use cordis::{BoxPlugin, Context, Inject, IntoPlugin, Service};

use crate::support::*;

/// Runs `setup`, and traces whether it got `S`. It fails rather than reload without end.
fn wanting<S: Service>(
    log: &Log,
    name: &'static str,
    setup: impl Fn(&Context) + Clone + Send + Sync + 'static,
) -> BoxPlugin {
    let (log, loads) = (log.clone(), Arc::new(AtomicUsize::new(0)));
    let run = move |ctx: Context, service: Option<Inject<S>>| async move {
        assert!(loads.fetch_add(1, SeqCst) < 50, "it keeps reloading");
        let with = if service.is_some() { "with" } else { "without" };
        trace(&ctx, &log, format!("{name} {with} {}", S::NAME));
        setup(&ctx);
        Ok(())
    };
    run.named(name)
}

fn provide_db(ctx: &Context) {
    ctx.provide(Arc::new(Db(1))).unwrap();
}

fn provide_cache(ctx: &Context) {
    ctx.provide(Arc::new(Cache)).unwrap();
}

#[tokio::test]
async fn an_optional_service_holds_nothing_back_and_reloads_as_it_comes_and_goes() {
    let ((root, _), log) = (kernel(), Log::default());
    root.plugin(wanting::<Db>(&log, "a", |_| {}));
    assert_eq!(log.take(), ["a without db up"]);
    let provided = root.provide(Arc::new(Db(1))).unwrap();
    assert_eq!(log.take(), ["a without db down", "a with db up"]);
    provided.dispose().await.unwrap();
    assert_eq!(log.take(), ["a with db down", "a without db up"]);
}

#[tokio::test]
async fn an_optional_service_from_a_dependent_stays_absent_and_the_diagnosis_says_so() {
    let ((root, _), log) = (kernel(), Log::default());
    let a = root.plugin(wanting::<Db>(&log, "a", provide_cache));
    let b = root.plugin(plugin("b", provide_db).needs::<Cache>());
    assert_eq!(log.take(), ["a without db up"]);
    let unmet: Vec<_> = a.diagnose().unwrap().unmet.iter().map(ToString::to_string).collect();
    assert_eq!(unmet, ["it needs `db` from `b`, which closes a cycle"]);

    assert_eq!((a.restart().await.unwrap(), b.await.unwrap()), (Active, Active));
    assert_eq!(log.take(), ["a without db down", "a without db up"]);
}

#[tokio::test]
async fn an_optional_service_from_a_descendant_stays_absent() {
    let ((root, _), log) = (kernel(), Log::default());
    root.plugin(wanting::<Db>(&log, "a", |ctx| drop(ctx.plugin(plugin("child", provide_db)))));
    root.fiber().ready().await.unwrap();
    assert_eq!((log.take(), db(&root)), (vec!["a without db up".to_owned()], Some(1)));
}

#[tokio::test]
async fn of_two_plugins_that_want_each_other_only_one_is_bound() {
    let ((root, _), log) = (kernel(), Log::default());
    root.plugin(wanting::<Db>(&log, "a", provide_cache));
    root.plugin(wanting::<Cache>(&log, "b", provide_db));
    root.shutdown().await.unwrap();
    let expected = ["a without db up", "b with cache up", "b with cache down", "a without db down"];
    assert_eq!(log.take(), expected);
}

#[tokio::test]
async fn two_plugins_that_want_the_services_of_each_others_children_settle() {
    let ((root, reports), log) = (kernel(), Log::default());
    let a = wanting::<Db>(&log, "a", |ctx| drop(ctx.plugin(plugin("cache", provide_cache))));
    let b = wanting::<Cache>(&log, "b", |ctx| drop(ctx.plugin(plugin("db", provide_db))));
    // Mounted by one setup, they advance in lockstep.
    root.plugin(plugin("both", move |ctx| drop([ctx.plugin(a.clone()), ctx.plugin(b.clone())])));

    assert_eq!(reports.take(), NOTHING);
    root.fiber().ready().await.unwrap();
    let expected =
        ["a without db up", "b without cache up", "b without cache down", "b with cache up"];
    assert_eq!(log.take(), expected);
}

#[tokio::test]
async fn a_child_does_not_reload_for_a_service_that_leaves_with_its_parent() {
    let ((root, _), log) = (kernel(), Log::default());
    let (parent, ctx) = host(&root);
    provide_db(&ctx);
    ctx.plugin(wanting::<Db>(&log, "child", |_| {}));
    parent.dispose().await.unwrap();
    assert_eq!(log.take(), ["child with db up", "child with db down"]);
}

#[cordis::service(name = "queue")]
struct Queue;

/// Three plugins, each wanting the service of the next, and each taking `turns` to unload.
fn ring(log: &Log, turns: usize) -> [BoxPlugin; 3] {
    let slow = move |provide: fn(&Context)| {
        move |ctx: &Context| {
            provide(ctx);
            (0..turns).for_each(|_| drop(ctx.defer(tokio::task::yield_now)));
        }
    };
    [
        wanting::<Cache>(log, "a", slow(provide_db)),
        wanting::<Queue>(log, "b", slow(provide_cache)),
        wanting::<Db>(log, "c", slow(|ctx| drop(ctx.provide(Arc::new(Queue))))),
    ]
}

#[tokio::test]
async fn a_ring_of_optional_services_settles_with_one_link_absent() {
    for (turns, order) in [0, 1, 2].into_iter().flat_map(|n| [(n, [0, 1, 2]), (n, [2, 1, 0])]) {
        let (root, reports) = kernel();
        let members = ring(&Log::default(), turns);
        let fibers = order.map(|index| root.plugin(members[index].clone()));
        for restarted in 0..=fibers.len() {
            fibers[..restarted].iter().for_each(|fiber| drop(fiber.restart()));
            root.fiber().ready().await.unwrap();
            let absent = fibers.iter().flat_map(|fiber| fiber.diagnose().unwrap().unmet);
            assert_eq!(absent.count(), 1, "{turns} turns, {order:?}, {restarted} restarted");
        }
        assert_eq!(reports.take(), NOTHING);
    }
}

#[tokio::test]
async fn an_optional_service_is_bound_once_the_cycle_is_gone() {
    let ((root, _), log) = (kernel(), Log::default());
    root.plugin(wanting::<Db>(&Log::default(), "a", provide_cache));
    let b = root.plugin(wanting::<Queue>(&log, "b", |_| {}));
    let child = b.context().unwrap().plugin(plugin("child", provide_db));
    root.plugin(wanting::<Cache>(&Log::default(), "c", |ctx| drop(ctx.provide(Arc::new(Queue)))));
    assert_eq!(log.take(), ["b without queue up"]);

    child.dispose().await.unwrap();
    root.fiber().ready().await.unwrap();
    assert_eq!(log.take(), ["b without queue down", "b with queue up"]);
}

#[tokio::test]
async fn an_optional_service_is_bound_once_a_wave_of_reloads_has_left_no_cycle() {
    let ((root, _), log) = (kernel(), Log::default());
    let gate = Gate::default();
    // It leans on `b` for a moment, and then takes its place as the provider.
    let slow = gate.clone();
    let a = |ctx: Context, _: Inject<Cache>, _: Option<Inject<Db>>| async move {
        ctx.provide(Arc::new(Db(1)))?;
        slow.wait().await;
        Ok(())
    };
    root.plugin(a);
    let trail = log.clone();
    root.plugin(|ctx: Context, _: Option<Inject<Cache>>, db: Option<Inject<Db>>| async move {
        trail.push(format!("b with {:?}", db.map(|db| db.0.0)));
        ctx.provide(Arc::new(Db(2))).ok();
        Ok(())
    });
    provide_cache(&root);
    gate.open();
    root.fiber().ready().await.unwrap();
    assert_eq!(log.take(), ["b with None", "b with None", "b with Some(1)"]);
}

#[tokio::test]
async fn failing_plugins_do_not_retry_without_end_for_the_services_of_each_others_children() {
    fn doomed<S: Service>(provide: fn(&Context), loads: Arc<AtomicUsize>) -> BoxPlugin {
        let run = move |ctx: Context, _: Option<Inject<S>>| async move {
            if loads.fetch_add(1, SeqCst) < 50 {
                ctx.plugin(plugin("child", provide));
                tokio::task::yield_now().await;
            }
            Err("broken".into())
        };
        run.named("doomed")
    }
    let ((root, _), loads) = (kernel(), Arc::new(AtomicUsize::new(0)));
    root.plugin(doomed::<Db>(provide_cache, loads.clone())).await.unwrap_err();
    root.plugin(doomed::<Cache>(provide_db, loads.clone()));
    root.fiber().ready().await.unwrap_err();
    assert!(loads.load(SeqCst) < 20, "{loads:?} loads");
}

#[tokio::test]
async fn a_long_chain_of_optional_services_loads_link_by_link() {
    const LINKS: u64 = 20_000;
    let (root, _) = kernel();
    for link in 0..LINKS {
        root.isolate_as::<Db>(link).plugin(
            move |ctx: cordis::Context, below: Option<cordis::Inject<Db>>| async move {
                let next = ctx.isolate_as::<Db>(link + 1);
                below.map(|cordis::Inject(below)| next.provide(below)).transpose()?;
                Ok(())
            },
        );
    }
    root.isolate_as::<Db>(0).provide(std::sync::Arc::new(Db(7))).unwrap();
    assert_eq!(root.isolate_as::<Db>(LINKS).get::<Db>().map(|db| db.0), Some(7));
}
