use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cordis::FiberState::{Active, Disposed, Pending};
use cordis::{
    BoxPlugin, Context, Fiber, Inject, IntoPlugin, Registry, Root, Service, TokioRuntime,
};

use crate::support::*;

#[tokio::test]
async fn the_root_is_active_from_the_start_and_usable_after_a_shutdown() {
    let ((root, _), log) = (kernel(), Log::default());
    assert_eq!(root.fiber().state(), Active);
    for _ in 0..2 {
        root.provide(Arc::new(Db(1))).unwrap();
        root.plugin(db_user(&log));
        assert_eq!(root.shutdown().await.unwrap(), Active);
        assert_eq!(log.take(), ["user of 1 up", "user of 1 down"]);
        assert_eq!(labels(&root.fiber()), NOTHING);
    }
}

#[tokio::test(start_paused = true)]
async fn dropping_the_root_runs_sync_disposers_at_once_and_async_ones_in_the_background() {
    let ((root, _), log, gate) = (kernel(), Log::default(), Gate::default());
    let (fiber, ctx) = host(&root);
    ctx.defer(log.slow("async", &gate));
    ctx.defer(log.note("sync"));
    let left_over = root.clone();

    drop(root);
    assert_eq!(log.take(), ["sync", "async starts"]);
    gate.open();
    assert_eq!(fiber.await.unwrap(), Disposed);
    assert_eq!(log.take(), ["async ends"]);
    assert_fails!(left_over.defer(|| ()).registered(), Inactive);
}

/// A service that remembers the contexts of its callers.
#[cordis::service(name = "callers")]
struct Callers(Mutex<Vec<(Context, Arc<()>)>>);

/// Registers one of everything. Each holds `token` and a context, and so is part of a cycle.
fn entangle(root: &Root, token: &Arc<()>, log: &Log) {
    let (_, ctx) = host(&root.extend(token.clone()));
    let knot = || {
        let held = (ctx.clone(), token.clone());
        OnDrop::new(move || drop(held.clone()))
    };
    ctx.defer(log.note("oldest"));
    ctx.provide(Arc::new(knot())).unwrap();
    Registry::new("tool").insert(&ctx, "a", knot()).unwrap();
    let [heard, scoped, waiting, ticking, limited, undoing] = [(); 6].map(|()| Arc::new(knot()));
    ctx.on(move |_: &Ping| heard.keep());
    ctx.scope("scope").unwrap().on(move |_: &Ping| scoped.keep());
    ctx.emit(&Ping);
    ctx.plugin(plugin("waiting", move |_| waiting.keep()).needs::<Db>());
    ctx.interval(Duration::from_secs(60), move || ticking.keep());
    ctx.debounce(Duration::from_secs(60), move |_| limited.keep()).call(knot());
    ctx.defer(|| async move { undoing.keep() });

    let [task, setup, step] = [(); 3].map(|()| Arc::new(knot()));
    ctx.spawn(forever(task));
    ctx.plugin(|_: Context| forever(setup));
    let (adopted, undo) = (ctx.provide(Arc::new(Cache)).unwrap(), log.note("step"));
    ctx.effect_in_steps(|steps| async move {
        steps.adopt(adopted).await;
        steps.defer(undo).await;
        forever(step).await
    });

    ctx.provide(Arc::new(Callers(Mutex::default()))).unwrap();
    let token = token.clone();
    ctx.plugin(|ctx: Context, callers: Inject<Callers>| async move {
        let Callers(known) = &*callers;
        known.lock().unwrap().push((ctx, token));
        Ok(())
    });
}

async fn forever(_held: Arc<OnDrop>) -> cordis::Result<()> {
    pending().await
}

/// A root whose kernel holds `token` for as long as it exists.
fn holding(token: &Arc<()>) -> Root {
    let token = token.clone();
    let builder = Root::builder(Arc::new(TokioRuntime::current().unwrap()));
    builder.on_report(move |_| drop(token.clone())).build()
}

#[tokio::test(start_paused = true)]
async fn dropping_the_root_cancels_setups_and_leaks_nothing() {
    let (token, log) = (Arc::new(()), Log::default());
    let root = holding(&token);
    entangle(&root, &token, &log);
    idle().await;
    drop(root);
    idle().await;
    assert_eq!(log.take(), ["step", "oldest"]);
    assert_eq!(Arc::strong_count(&token), 1);
}

#[test]
fn dropping_the_root_leaks_nothing_when_the_executor_stops_before_or_just_after() {
    for executor_first in [true, false] {
        let (token, log) = (Arc::new(()), Log::default());
        let executor = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let root = executor.block_on(async {
            let root = holding(&token);
            entangle(&root, &token, &log);
            tokio::task::yield_now().await;
            root
        });
        if executor_first {
            drop((executor, root));
        } else {
            drop((root, executor));
        }
        assert_eq!(log.take(), ["step", "oldest"], "executor first: {executor_first}");
        assert_eq!(Arc::strong_count(&token), 1, "executor first: {executor_first}");
    }
}

#[tokio::test]
async fn a_sink_that_panics_stops_nothing() {
    let root = Root::builder(Arc::new(TokioRuntime::current().unwrap())).on_report(|_| boom());
    let root = root.build();
    assert_fails!(root.plugin(failing("bad")).await, Failed { .. });
    assert_eq!(root.shutdown().await.unwrap(), Active);
}

const CHAIN: u64 = 100_000;

#[cordis::service(name = "even")]
#[derive(Default)]
struct Even;

#[cordis::service(name = "odd")]
#[derive(Default)]
struct Odd;

/// Mounts the plugin that needs `In` under the label `place`, and provides `Out` under the next.
fn link<In: Service, Out: Service + Default>(root: &Root, place: u64) -> Fiber {
    let link = plugin("link", |ctx| drop(ctx.provide(Arc::new(Out::default()))));
    let ctx = root.isolate_as::<In>(place).isolate_as::<Out>(place + 1);
    ctx.plugin(link.needs::<In>().provides::<Out>())
}

#[tokio::test]
async fn a_very_long_chain_is_explained_loaded_unloaded_and_dropped_on_a_default_stack() {
    let (root, reports) = kernel();
    let links = [link::<Even, Odd>, link::<Odd, Even>].into_iter().cycle();
    let chain: Vec<_> = (0..CHAIN).zip(links).map(|(place, link)| link(&root, place)).collect();
    let all_are = |state| chain.iter().all(|fiber| fiber.state() == state);

    let diagnosis = chain.last().unwrap().diagnose().unwrap();
    assert_eq!(diagnosis.unmet[0].through.len(), chain.len() - 1);
    assert!(diagnosis.to_string().len() < 1000, "the middle of the chain is left out");

    let start = || root.isolate_as::<Even>(0).provide(Arc::new(Even)).unwrap();
    let first = start();
    assert!(all_are(Active));
    first.dispose().await.unwrap();
    assert!(all_are(Pending));
    start();
    drop(root);
    assert!(all_are(Disposed));
    assert_eq!(reports.take(), NOTHING);
}

fn nest(depth: u64, innermost: Arc<Mutex<Option<Context>>>) -> BoxPlugin {
    plugin("nest", move |ctx| match depth {
        0 => *innermost.lock().unwrap() = Some(ctx.clone()),
        _ => drop(ctx.plugin(nest(depth - 1, innermost.clone()))),
    })
}

#[tokio::test]
async fn very_deep_nesting_is_loaded_unloaded_and_dropped_on_a_default_stack() {
    let ((root, _), innermost) = (kernel(), Arc::default());
    root.plugin(nest(CHAIN, Arc::clone(&innermost)));
    root.shutdown().await.unwrap();
    // This context is all that keeps its ancestors' loads.
    let ctx = innermost.lock().unwrap().take().unwrap();
    assert_eq!(ctx.fiber().state(), Disposed);
}
