use std::sync::Arc;

use cordis::FiberState::{Active, Disposed};
use cordis::{Context, IntoPlugin, Lifecycle};
use tracing::span;

use crate::support::*;

/// Logs every lifecycle event.
fn observe(ctx: &Context) -> Log {
    let log = Log::default();
    let seen = log.clone();
    ctx.on(move |event: &Lifecycle| match event {
        Lifecycle::Created(fiber) => seen.push(format!("{} is {}", fiber.name(), fiber.state())),
        Lifecycle::Changed { from, to, .. } => seen.push(format!("{from} > {to}")),
        Lifecycle::Service { key, visible, .. } => seen.push(format!("{} {visible}", key.name())),
        _ => seen.push("unknown"),
    });
    log
}

#[tokio::test]
async fn observers_hear_of_creation_each_transition_services_and_disposal() {
    let (root, _) = kernel();
    let log = observe(&root);
    let fiber = root.plugin(plugin("a", |ctx| drop(ctx.provide(Arc::new(Db(1))))));
    assert_eq!(log.take(), ["a is pending", "pending > loading", "loading > active", "db true"]);
    fiber.dispose().await.unwrap();
    assert_eq!(log.take(), ["db false", "active > unloading", "unloading > disposed"]);
}

#[tokio::test]
async fn a_running_fiber_passes_through_unloading_to_loading_or_pending() {
    let (root, _) = kernel();
    let provided = root.provide(Arc::new(Db(1))).unwrap();
    let (fiber, log) = (root.plugin(db_user(&Log::default())), observe(&root));

    fiber.restart().await.unwrap();
    assert_eq!(log.take(), ["active > unloading", "unloading > loading", "loading > active"]);
    provided.dispose().await.unwrap();
    assert_eq!(log.take(), ["db false", "active > unloading", "unloading > pending"]);
    fiber.dispose().await.unwrap();
    assert_eq!(log.take(), ["pending > unloading", "unloading > disposed"]);
}

#[tokio::test]
async fn a_failing_fiber_passes_through_unloading_on_its_way_in_and_out_of_failed() {
    let (root, _) = kernel();
    let provided = root.provide(Arc::new(Db(1))).unwrap();
    let (needy, plain) = (root.plugin(failing("a").needs::<Db>()), root.plugin(failing("b")));
    let log = observe(&root);

    assert_fails!(needy.restart().await, Failed { .. });
    assert_eq!(log.take(), ["failed > loading", "loading > unloading", "unloading > failed"]);
    provided.dispose().await.unwrap();
    assert_eq!(log.take(), ["db false", "failed > pending"]);
    plain.dispose().await.unwrap();
    assert_eq!(log.take(), ["failed > unloading", "unloading > disposed"]);
}

#[tokio::test]
async fn a_stale_load_never_becomes_active() {
    let ((root, _), gate) = (kernel(), Gate::default());
    let (fiber, log) = (root.plugin(gated(&Log::default(), "a", &gate)), observe(&root));
    let gone = fiber.dispose();
    gate.open();
    gone.await.unwrap();
    assert_eq!(log.take(), ["loading > unloading", "unloading > disposed"]);
}

#[tokio::test]
async fn an_observer_that_disposes_a_new_fiber_keeps_its_setup_from_running() {
    let ((root, _), log) = (kernel(), Log::default());
    let (parent, seen) = (root.fiber(), log.clone());
    root.on(move |event: &Lifecycle| {
        if let Lifecycle::Created(fiber) = event {
            seen.push(labels(&parent).join(", "));
            fiber.dispose();
        }
    });
    assert_eq!(root.plugin(traced(&log, "child")).await.unwrap(), Disposed);
    assert_eq!(log.take(), ["fiber/lifecycle, child"]);
}

#[tokio::test]
async fn an_observer_that_disposes_the_parent_keeps_the_childs_setup_from_running() {
    for parent_is_loading in [false, true] {
        let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
        let parent = root.plugin(gated(&log, "parent", &gate));
        if !parent_is_loading {
            gate.open();
            parent.settled().await.unwrap();
        }
        let (doomed, seen) = (parent.clone(), log.clone());
        root.on(move |event: &Lifecycle| {
            if let Lifecycle::Created(child) = event {
                child.context().unwrap().defer(seen.note("child's effect undone"));
                doomed.dispose();
            }
        });

        let child = parent.context().unwrap().plugin(traced(&log, "child"));
        gate.open();
        assert_eq!([parent.await.unwrap(), child.state()], [Disposed; 2]);
        assert_eq!(log.take(), ["parent up", "child's effect undone", "parent down"]);
    }
}

#[tokio::test]
async fn a_failing_observer_stops_neither_the_others_nor_the_cleanup() {
    let ((root, reports), work) = (kernel(), Log::default());
    let fiber = root.plugin(traced(&work, "a"));
    root.on(|_: &Lifecycle| boom::<()>());
    let log = observe(&root);

    assert_eq!(fiber.dispose().await.unwrap(), Disposed);
    assert_eq!(log.take(), ["active > unloading", "unloading > disposed"]);
    assert_eq!(work.take(), ["a up", "a down"]);
    assert_eq!(reports.take(), ["Listener of root: panicked: boom"; 2]);
}

#[tokio::test]
async fn an_observer_whose_destructor_panics_leaves_the_kernel_running() {
    let (root, reports) = kernel();
    let bomb = OnDrop::bomb();
    root.listen().once().on(move |_: &Lifecycle| bomb.keep());
    assert_eq!(host(&root).0.await.unwrap(), Active);
    assert_eq!(reports.take(), ["Disposer of root: panicked: bomb"]);
}

/// A tracing subscriber that logs the state of a fiber whenever anything is traced.
struct Curious(cordis::Fiber, Log);

impl tracing::Subscriber for Curious {
    fn event(&self, _: &tracing::Event<'_>) {
        self.1.push(self.0.state());
    }

    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[tokio::test]
async fn a_tracing_subscriber_may_call_the_kernel() {
    let ((root, _), log) = (kernel(), Log::default());
    let (fiber, _) = host(&root);
    // With only one subscriber, another test's thread could cache that nobody is interested.
    let _second = tracing::Dispatch::new(Curious(fiber.clone(), Log::default()));
    tracing::subscriber::with_default(Curious(fiber.clone(), log.clone()), || fiber.dispose());
    assert_eq!(log.take(), ["unloading", "disposed"]);
}
