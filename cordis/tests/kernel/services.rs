use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cordis::FiberState::{Active, Disposed, Loading, Pending, Unloading};
use cordis::{Context, Inject, IntoPlugin};
use futures_util::FutureExt;

use crate::support::*;

#[tokio::test]
async fn services_are_told_apart_by_type_not_by_name() {
    #[cordis::service(name = "db")]
    struct Namesake(u32);

    let (root, _) = kernel();
    root.provide(Arc::new(Db(1))).unwrap();
    root.provide(Arc::new(Namesake(2))).unwrap();
    assert_eq!((db(&root), root.get::<Namesake>().map(|it| it.0)), (Some(1), Some(2)));
}

#[tokio::test]
async fn a_second_provider_is_refused_with_the_name_of_the_first() {
    let ((root, _), log) = (kernel(), Log::default());
    let (_, first) = host(&root);
    let (_, line) = (first.provide(Arc::new(Db(1))).unwrap(), line!());
    root.plugin(db_user(&log));

    let error = root.provide(Arc::new(Db(2))).unwrap_err().to_string();
    let start = format!("service `db` is already registered by `host` at {}:{line}:", file!());
    assert!(error.starts_with(&start), "{error}");
    assert_eq!(log.take(), ["user of 1 up"]);
    assert_eq!(labels(&root.fiber()), ["host", "user"]);
}

#[tokio::test]
async fn others_see_a_service_only_while_its_provider_is_active() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let provider = root.plugin(gated(&log, "provider", &gate));
    let own = provider.context().unwrap();
    own.provide(Arc::new(Db(1))).unwrap();
    assert_eq!((db(&own), db(&root)), (Some(1), None));

    gate.open();
    provider.settled().await.unwrap();
    assert_eq!(db(&root), Some(1));

    own.defer(log.slow("cleanup", &Gate::default()));
    provider.dispose();
    assert_eq!((provider.state(), db(&own), db(&root)), (Unloading, Some(1), None));
}

#[tokio::test]
async fn a_plugin_loads_once_all_its_services_are_there_in_any_order() {
    let ((root, reports), log) = (kernel(), Log::default());
    let early = root.plugin(db_user(&log).needs::<Cache>());
    root.provide(Arc::new(Db(1))).unwrap();
    assert_eq!(early.settled().await.unwrap(), Pending);

    root.provide(Arc::new(Cache)).unwrap();
    let late = root.plugin(db_user(&log).needs::<Cache>());
    assert_eq!((early.state(), late.state()), (Active, Active));
    assert_eq!(reports.take(), NOTHING);
}

#[tokio::test]
async fn a_load_and_its_children_keep_their_provider_to_the_last_disposer() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let old = root.provide(Arc::new(Db(1))).unwrap();
    let user = root.plugin(plugin("user", |_| {}).needs::<Db>()).context().unwrap();
    for ctx in [user.clone(), host(&user).1, host(&user.isolate::<Db>()).1] {
        let log = log.clone();
        ctx.clone().defer(move || log.push(format!("{:?}", db(&ctx))));
    }
    user.defer(log.slow("cleanup", &gate));

    let withdrawn = old.dispose();
    root.provide(Arc::new(Db(2))).unwrap();
    gate.open();
    withdrawn.await.unwrap();
    assert_eq!(log.take(), ["cleanup starts", "cleanup ends", "Some(1)", "None", "Some(1)"]);
    assert_eq!(db(&user), Some(2), "the binding ends with the load");
}

#[tokio::test]
async fn a_lookup_ties_no_lifetimes() {
    let (root, _) = kernel();
    let (fiber, ctx) = host(&root);
    assert_eq!(db(&ctx), None);
    let provided = root.provide(Arc::new(Db(1))).unwrap();
    assert_eq!(db(&ctx), Some(1));

    provided.dispose().await.unwrap();
    assert_eq!((db(&ctx), fiber.state(), ctx.is_stale()), (None, Active, false));
}

#[tokio::test]
async fn a_dependent_follows_its_service_out_and_back_even_with_the_same_value() {
    let ((root, _), log) = (kernel(), Log::default());
    let (value, user) = (Arc::new(Db(1)), root.plugin(db_user(&log)));
    root.provide(value.clone()).unwrap().dispose().await.unwrap();
    assert_eq!(user.state(), Pending);

    root.provide(value).unwrap();
    assert_eq!(log.take(), ["user of 1 up", "user of 1 down", "user of 1 up"]);
}

#[tokio::test]
async fn a_provider_replaced_during_a_setup_reloads_the_dependent_once_with_the_latest() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let first = root.provide(Arc::new(Db(1))).unwrap();
    let (seen, held) = (log.clone(), gate.clone());
    let user = root.plugin(|ctx: Context, _: Inject<Db>| async move {
        held.wait().await;
        trace(&ctx, &seen, format!("{:?}", db(&ctx)));
        Ok(())
    });

    first.dispose();
    root.provide(Arc::new(Db(2))).unwrap().dispose();
    root.provide(Arc::new(Db(3))).unwrap();
    assert_eq!(user.state(), Loading);
    gate.open();
    assert_eq!(user.await.unwrap(), Active);
    assert_eq!(log.take(), ["Some(1) up", "Some(1) down", "Some(3) up"]);
}

#[tokio::test(start_paused = true)]
async fn dependents_finish_unloading_transitively_before_their_provider_starts() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let (provider, ctx) = host(&root);
    ctx.provide(Arc::new(Db(1))).unwrap();
    ctx.defer(log.note("provider down"));
    root.plugin(db_user(&log)).context().unwrap().provide(Arc::new(Cache)).unwrap();
    let last = root.plugin(plugin("last", |_| {}).needs::<Cache>());
    last.context().unwrap().defer(log.slow("last", &gate));

    let gone = provider.dispose();
    idle().await;
    assert_eq!(log.take(), ["user of 1 up", "last starts"]);
    gate.open();
    assert_eq!(gone.await.unwrap(), Disposed);
    assert_eq!(log.take(), ["last ends", "user of 1 down", "provider down"]);
}

#[tokio::test(start_paused = true)]
async fn withdrawing_a_service_hides_it_at_once_and_ends_after_its_dependents() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let provided = root.provide(Arc::new(Db(1))).unwrap();
    let user = root.plugin(db_user(&log));
    user.context().unwrap().defer(log.slow("cleanup", &gate));

    let mut withdrawn = provided.dispose();
    assert_eq!(db(&root), None);
    idle().await;
    assert!((&mut withdrawn).now_or_never().is_none());
    gate.open();
    withdrawn.await.unwrap();
    assert_eq!(user.state(), Pending);
}

#[tokio::test]
async fn a_child_that_needs_its_parents_service_unloads_before_the_parent() {
    let ((root, _), log) = (kernel(), Log::default());
    let inner = log.clone();
    let parent = root.plugin(plugin("parent", move |ctx| {
        ctx.plugin(db_user(&inner));
        ctx.provide(Arc::new(Db(1))).unwrap();
        trace(ctx, &inner, "parent");
    }));
    parent.dispose().await.unwrap();
    assert_eq!(log.take(), ["parent up", "user of 1 up", "user of 1 down", "parent down"]);
}

#[tokio::test]
async fn a_value_is_replaced_only_by_providing_anew() {
    let ((root, _), log) = (kernel(), Log::default());
    let first = root.provide(Arc::new(Db(1))).unwrap();
    root.plugin(db_user(&log));
    assert_fails!(root.provide(Arc::new(Db(2))), Duplicate { .. });

    first.dispose().await.unwrap();
    root.provide(Arc::new(Db(2))).unwrap();
    first.dispose().await.unwrap();
    assert_eq!(log.take(), ["user of 1 up", "user of 1 down", "user of 2 up"]);
}

#[tokio::test]
async fn a_readiness_test_is_asked_for_each_dependent() {
    struct Trusted;

    let ((root, _), log) = (kernel(), Log::default());
    let (_, provider) = host(&root);
    provider.provide_when(Arc::new(Db(1)), |ctx| ctx.metadata::<Trusted>().is_some()).unwrap();
    let trusted = root.extend(Trusted);

    assert_eq!(trusted.plugin(db_user(&log)).await.unwrap(), Active);
    assert_eq!(root.plugin(db_user(&log)).await.unwrap(), Pending);
    assert_eq!((db(&trusted), db(&root)), (Some(1), None));
}

#[tokio::test]
async fn a_recheck_moves_dependents_only_if_the_answer_changed() {
    let ((root, _), log) = (kernel(), Log::default());
    let ready = Arc::new(AtomicBool::new(false));
    let asked = ready.clone();
    let readiness = root.provide_when(Arc::new(Db(1)), move |_| asked.load(SeqCst)).unwrap();
    let user = root.plugin(db_user(&log));

    for (answer, state) in [(false, Pending), (true, Active), (true, Active), (false, Pending)] {
        ready.store(answer, SeqCst);
        readiness.recheck();
        assert_eq!(user.settled().await.unwrap(), state);
    }
    assert_eq!(log.take(), ["user of 1 up", "user of 1 down"]);
}

#[tokio::test]
async fn a_readiness_test_that_panics_counts_as_false_and_is_reported() {
    let (root, reports) = kernel();
    host(&root).1.provide_when(Arc::new(Db(1)), |_| boom()).unwrap();
    assert_eq!(root.plugin(db_user(&Log::default())).await.unwrap(), Pending);
    assert_eq!(reports.take(), ["Readiness of host: panicked: boom"]);
}

#[tokio::test]
async fn a_context_left_over_from_a_dependent_does_not_keep_the_service_alive() {
    let ((root, _), log) = (kernel(), Log::default());
    let provided = root.provide(Arc::new(log.probe("dropped"))).unwrap();
    let _left_over = root.plugin(plugin("user", |_| {}).needs::<OnDrop>()).context().unwrap();
    provided.dispose().await.unwrap();
    assert_eq!(log.take(), ["dropped"]);
}
