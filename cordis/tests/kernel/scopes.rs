use std::sync::Arc;

use cordis::FiberState::Disposed;

use crate::support::*;

#[tokio::test]
async fn a_dispatch_reaches_its_scope_and_those_above_in_listener_order() {
    let ((root, _), log) = (kernel(), Log::default());
    let outer = root.scope("outer").unwrap();
    let (inner, sibling) = (outer.scope("inner").unwrap(), outer.scope("sibling").unwrap());
    outer.on(log.hear("outer"));
    inner.on(log.hear("inner"));
    sibling.on(log.hear("sibling"));
    root.on(log.hear("no scope"));
    inner.listen().priority(1).on(log.hear("urgent"));

    inner.emit(&Ping);
    assert_eq!(log.take(), ["urgent", "outer", "inner", "no scope"]);
    outer.emit(&Ping);
    assert_eq!(log.take(), ["outer", "no scope"]);
    root.emit(&Ping);
    assert_eq!(log.take(), ["no scope"]);
}

#[tokio::test]
async fn a_plugin_is_in_the_scope_that_it_was_mounted_in() {
    let ((root, _), log) = (kernel(), Log::default());
    let scope = root.scope("scope").unwrap();
    host(&scope).1.on(log.hear("heard"));
    root.emit(&Ping);
    assert_eq!(log.take(), NOTHING);
    host(&scope).1.emit(&Ping);
    assert_eq!(log.take(), ["heard"]);
}

#[tokio::test]
async fn a_global_listener_hears_every_scope_until_its_own_is_disposed() {
    let ((root, _), log) = (kernel(), Log::default());
    let (own, other) = (root.scope("own").unwrap(), root.scope("other").unwrap());
    own.listen().global().on(log.hear("heard"));
    [&*root, &*own, &*other].iter().for_each(|ctx| ctx.emit(&Ping));
    own.dispose().await.unwrap();
    other.emit(&Ping);
    assert_eq!(log.take(), ["heard"; 3]);
}

#[tokio::test]
async fn disposing_a_scope_undoes_all_that_was_registered_through_it() {
    let ((root, _), log) = (kernel(), Log::default());
    let scope = root.scope("scope").unwrap();
    scope.on(log.hear("heard"));
    scope.provide(Arc::new(Db(1))).unwrap();
    scope.plugin(traced(&log, "plugin"));
    scope.scope("inner").unwrap().defer(log.note("inner undone"));

    assert_eq!(scope.dispose().await.unwrap(), Disposed);
    scope.emit(&Ping);
    assert_eq!(log.take(), ["plugin up", "inner undone", "plugin down"]);
    assert_eq!(db(&root), None);
    assert_eq!(labels(&root.fiber()), NOTHING);
}

#[tokio::test]
async fn a_scope_ends_with_the_load_that_opened_it() {
    let (root, _) = kernel();
    let (fiber, ctx) = host(&root);
    let scope = ctx.scope("scope").unwrap();
    fiber.restart().await.unwrap();
    assert_fails!(scope.defer(|| ()).registered(), Inactive);
}

#[tokio::test]
async fn a_dispatch_does_not_even_look_at_listeners_of_sibling_scopes() {
    let ((root, _), log) = (kernel(), Log::default());
    for _ in 0..100 {
        root.scope("sibling").unwrap().on(|_: &Ping| ());
    }
    let own = root.scope("own").unwrap();
    assert!(!own.has_listeners::<Ping>());

    own.on(|_: &Ping| ());
    let seen = log.clone();
    let looking = own.filter(move |listener| {
        seen.push(listener.fiber().name());
        true
    });
    looking.emit(&Ping);
    assert_eq!(log.take(), ["own"]);
}
