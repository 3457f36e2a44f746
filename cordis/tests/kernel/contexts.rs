use std::sync::Arc;

use cordis::FiberState::{Active, Pending};
use cordis::{Configurable, Context, IntoPlugin, ServiceKey};

use crate::support::*;

#[derive(Debug, PartialEq)]
struct Tenant(&'static str);

impl Configurable for Db {
    type Config = Vec<&'static str>;
}

#[tokio::test]
async fn deriving_a_context_leaves_the_original_alone() {
    let (root, _) = kernel();
    root.provide(Arc::new(Db(1))).unwrap();
    let derived = root.extend(Tenant("a")).isolate::<Db>().intercept::<Db>(|all| all.push("x"));

    let view = |ctx: &Context| {
        (ctx.metadata::<Tenant>().map(|it| it.0), db(ctx), ctx.intercepted::<Db>(vec![]))
    };
    assert_eq!(view(&derived), (Some("a"), None, vec!["x"]));
    assert_eq!(view(&root), (None, Some(1), vec![]));
}

#[tokio::test]
async fn two_roots_share_nothing() {
    let ((one, _), (other, _), log) = (kernel(), kernel(), Log::default());
    one.provide(Arc::new(Db(1))).unwrap();
    one.isolate_as::<Db>("label").provide(Arc::new(Db(2))).unwrap();
    one.on(log.hear("heard"));

    other.emit(&Ping);
    assert_eq!((db(&other), db(&other.isolate_as::<Db>("label"))), (None, None));
    assert_eq!(log.take(), NOTHING);
    assert_ne!(one.fiber(), other.fiber());
}

#[tokio::test]
async fn the_nearest_metadata_wins() {
    let (root, _) = kernel();
    let outer = root.extend(Tenant("outer")).extend(7_u8);
    let inner = outer.extend(Tenant("inner"));
    assert_eq!((inner.metadata(), inner.metadata()), (Some(&Tenant("inner")), Some(&7_u8)));
    assert_eq!(outer.metadata(), Some(&Tenant("outer")));
}

#[tokio::test]
async fn a_derived_context_keeps_its_owner() {
    let ((root, _), log) = (kernel(), Log::default());
    let (fiber, ctx) = host(&root);
    let derived = ctx.extend(Tenant("a")).isolate::<Db>();
    derived.defer(log.note("undone"));

    assert_eq!(derived.fiber(), fiber);
    fiber.dispose().await.unwrap();
    assert_eq!(log.take(), ["undone"]);
}

#[tokio::test]
async fn a_plugin_inherits_all_but_the_owner() {
    let (root, _) = kernel();
    let outer = root.extend(Tenant("a")).isolate::<Db>().intercept::<Db>(|all| all.push("x"));
    outer.provide(Arc::new(Db(1))).unwrap();
    let (_, ctx) = host(&outer);

    assert_eq!(ctx.metadata(), Some(&Tenant("a")));
    assert_eq!((db(&ctx), ctx.intercepted::<Db>(vec![])), (Some(1), vec!["x"]));
    assert_ne!(ctx.fiber(), outer.fiber());
}

#[tokio::test]
async fn isolation_has_no_fallback_and_leaks_nothing_out() {
    let ((root, _), log) = (kernel(), Log::default());
    let outer = root.provide(Arc::new(Db(1))).unwrap();
    root.provide(Arc::new(Cache)).unwrap();
    let inside = root.isolate::<Db>();
    let user = inside.plugin(db_user(&log).needs::<Cache>());
    assert_eq!((db(&inside), user.state()), (None, Pending));

    inside.provide(Arc::new(Db(2))).unwrap();
    outer.dispose().await.unwrap();
    assert_eq!((db(&root), db(&inside), db(&root.isolate::<Db>())), (None, Some(2), None));
    assert_eq!(log.take(), ["user of 2 up"]);
}

#[tokio::test]
async fn contexts_with_the_same_label_share_a_slot() {
    let (root, _) = kernel();
    root.isolate_as::<Db>("blue").provide(Arc::new(Db(1))).unwrap();
    root.isolate_as::<Db>(7).provide(Arc::new(Db(2))).unwrap();

    assert_eq!(db(&root.isolate::<Db>().isolate_as::<Db>("blue")), Some(1));
    assert_eq!(db(&root.isolate_as::<Db>(7)), Some(2));
    assert_eq!(db(&root.isolate_as::<Db>("7")), None);
    assert_fails!(root.isolate_as::<Db>("blue").provide(Arc::new(Db(3))), Duplicate { .. });
}

#[tokio::test]
async fn intercept_layers_apply_from_the_base_inwards() {
    let (root, _) = kernel();
    let (_, ctx) = host(&root.intercept::<Db>(|all| all.push("outer")));
    let call = ctx.intercept::<Db>(|all| all.push("inner")).intercept::<Db>(|all| all.push("call"));
    assert_eq!(call.intercepted::<Db>(vec!["base"]), ["base", "outer", "inner", "call"]);
}

#[tokio::test]
async fn an_allow_list_hides_every_other_service_under_every_label() {
    let ((root, _), log) = (kernel(), Log::default());
    root.provide(Arc::new(Db(1))).unwrap();
    root.isolate_as::<Db>("blue").provide(Arc::new(Db(2))).unwrap();
    root.provide(Arc::new(Cache)).unwrap();
    let bound = root.plugin(db_user(&log)).context().unwrap();
    let inside = bound.allow_only([ServiceKey::of::<Cache>()]);

    assert_eq!(inside.plugin(traced(&log, "cached").needs::<Cache>()).state(), Active);
    assert_eq!(inside.plugin(db_user(&log)).state(), Pending);
    assert_eq!((db(&inside), db(&inside.isolate_as::<Db>("blue"))), (None, None));
    assert_eq!(db(&inside.allow_only([ServiceKey::of::<Db>()])), None);
}

#[tokio::test]
async fn a_service_provided_behind_an_allow_list_stays_there() {
    let (root, _) = kernel();
    let inside = root.allow_only([]);
    inside.provide(Arc::new(Db(1))).unwrap();
    assert_eq!((db(&inside), db(&root), db(&root.allow_only([]))), (Some(1), None, None));
}

#[tokio::test]
async fn a_plugins_own_intercept_layers_come_after_its_contexts_and_before_a_calls() {
    let (root, _) = kernel();
    let outer = root.intercept::<Db>(|all| all.push("outer"));
    let layered = plugin("layered", |_| {})
        .intercept::<Db>(|all| all.push("first"))
        .intercept::<Db>(|all| all.push("second"));
    let ctx = outer.plugin(layered).context().unwrap();

    let call = ctx.intercept::<Db>(|all| all.push("call"));
    assert_eq!(call.intercepted::<Db>(vec![]), ["outer", "first", "second", "call"]);
    assert_eq!(host(&ctx).1.intercepted::<Db>(vec![]), ["outer", "first", "second"]);
    assert_eq!(host(&outer).1.intercepted::<Db>(vec![]), ["outer"]);
}

#[tokio::test]
async fn a_plugins_own_intercept_layer_is_seen_by_a_readiness_test_and_applied_once_after_a_reload()
{
    let (root, _) = kernel();
    let asks_nicely = |ctx: &Context| ctx.intercepted::<Db>(vec![]) == ["please"];
    root.provide_when(Arc::new(Db(1)), asks_nicely).unwrap();
    let user = plugin("user", |_| {}).needs::<Db>();
    assert_eq!(root.plugin(user.clone()).await.unwrap(), Pending);

    let polite = root.plugin(user.intercept::<Db>(|all| all.push("please")));
    assert_eq!(polite.restart().await.unwrap(), Active);
    assert!(asks_nicely(&polite.context().unwrap()));
}
