use std::sync::Arc;

use cordis::{BoxPlugin, Fiber, IntoPlugin, KernelError};

use crate::support::*;

fn empty(name: &str) -> BoxPlugin {
    plugin(name, |_| {})
}

fn unmet(fiber: &Fiber) -> Vec<String> {
    fiber.diagnose().unwrap().unmet.iter().map(ToString::to_string).collect()
}

#[tokio::test]
async fn a_pending_fiber_names_its_place_and_each_service_that_nobody_provides() {
    let (root, _) = kernel();
    let (fiber, line) = (root.plugin(empty("a").needs::<Db>().needs::<Cache>()), line!());
    let diagnosis = fiber.diagnose().unwrap();
    assert_eq!((diagnosis.location.file(), diagnosis.location.line()), (file!(), line));
    assert_eq!(
        diagnosis.to_string(),
        format!(
            "plugin `a` ({}) is pending; \
             it needs `db`, which no plugin provides: mount one that does; \
             it needs `cache`, which no plugin provides: mount one that does",
            diagnosis.location
        )
    );
}

#[tokio::test]
async fn a_service_under_another_label_is_told_from_a_missing_one() {
    let (root, _) = kernel();
    host(&root).1.provide(Arc::new(Db(1))).unwrap();
    for ctx in [root.isolate::<Db>(), root.allow_only([])] {
        assert_eq!(
            unmet(&ctx.plugin(empty("a").needs::<Db>())),
            ["it needs `db`, which `host` provides, but isolation hides it here"]
        );
    }
}

#[tokio::test]
async fn a_provider_that_is_not_ready_is_named() {
    let (root, _) = kernel();
    host(&root).1.provide_when(Arc::new(Db(1)), |_| false).unwrap();
    let fiber = root.plugin(empty("a").needs::<Db>());
    assert_eq!(unmet(&fiber), ["it needs `db` from `host`, which says it is not ready"]);
}

#[tokio::test]
async fn a_declared_provider_that_has_not_provided_is_named_with_its_state() {
    let (root, _) = kernel();
    root.plugin(gated(&Log::default(), "slow", &Gate::default()).provides::<Db>());
    let fiber = root.plugin(empty("a").needs::<Db>());
    assert_eq!(
        unmet(&fiber),
        ["it needs `db` from `slow`, which is loading and has not provided it"]
    );
}

#[tokio::test]
async fn pending_providers_are_followed_to_the_first_cause() {
    let (root, _) = kernel();
    root.plugin(failing("c").provides::<Db>());
    root.plugin(empty("b").needs::<Db>().provides::<Cache>());
    assert_eq!(
        unmet(&root.plugin(empty("a").needs::<Cache>())),
        ["it needs `cache` from `b`, which needs `db` from `c`, which failed: broken"]
    );
}

#[tokio::test]
async fn a_cycle_is_listed_in_order_and_its_members_stay_pending() {
    let (root, _) = kernel();
    let a = root.plugin(empty("a").needs::<Cache>().provides::<Db>());
    let b = root.plugin(empty("b").needs::<Db>().provides::<Cache>());
    assert_eq!(
        unmet(&a),
        ["it needs `cache` from `b`, which needs `db` from `a`, which closes a cycle"]
    );
    assert_eq!([a.await.unwrap(), b.await.unwrap()], [cordis::FiberState::Pending; 2]);
}

#[tokio::test]
async fn ready_waits_for_descendants_and_explains_the_failed_before_the_pending() {
    let ((root, _), gate) = (kernel(), Gate::default());
    root.plugin(empty("waiting").needs::<Db>());
    let (held, (_, ctx)) = (gate.clone(), host(&root));
    let late = |_: cordis::Context| async move {
        held.wait().await;
        Err("broken".into())
    };
    ctx.plugin(late.named("late"));
    gate.open();

    let Err(KernelError::NotReady(all)) = root.fiber().ready().await else { panic!() };
    let all: Vec<_> = all.iter().map(|it| format!("{} {}", it.plugin, it.state)).collect();
    assert_eq!(all, ["late failed", "waiting pending"]);
}

#[tokio::test]
async fn a_disposed_fiber_has_no_diagnosis_and_is_never_ready() {
    let (root, _) = kernel();
    let (fiber, _) = host(&root);
    fiber.dispose().await.unwrap();
    assert!(fiber.diagnose().is_none());
    assert_fails!(fiber.ready().await, Inactive);
}
