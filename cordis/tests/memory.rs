//! Live heap bytes stay flat however often things come and go, and end with the root.

#![allow(clippy::unwrap_used, reason = "helpers fail their test as the test itself would")]

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use allocation_counter::{AllocationInfo, measure as count};
use cordis::{Context, Event, Inject, Lifecycle, Registry, Root};
use futures_util::FutureExt;
use tokio::runtime::Builder;
use tokio::task::yield_now;

/// Enough cycles for every table to reach its working size.
const WARM_UP: u64 = 200;
/// Room for what one cycle holds at its height. A leak of one byte a cycle would exceed it.
const PEAK: u64 = 8 << 10;

#[cordis::service(name = "db")]
struct Db;

#[cordis::service(name = "tools")]
struct Tools(Registry<u64>);

#[derive(Event)]
#[event(name = "ping")]
struct Ping;

/// Mounts a provider and its dependent, in a scope and under a label of their own.
async fn mount(root: &Context, label: u64) -> cordis::Scope {
    let scope = root.isolate_as::<Db>(label).scope("cycle").unwrap();
    let dependent = scope.plugin(|_: Context, _: Inject<Db>| async { Ok(()) });
    scope.plugin(|ctx: Context| async move {
        ctx.on(|_: &Ping| {});
        ctx.provide(Arc::new(Db))?;
        let held = ctx.clone();
        ctx.defer(move || drop(held));
        Ok(())
    });
    assert_eq!(dependent.await.unwrap(), cordis::FiberState::Active);
    scope.emit(&Ping);
    scope
}

/// Counts what `cycles` add to a warm kernel, and then drops the root while it is in use.
///
/// The count is of this thread, which runs every task.
fn churn(cycles: u64, cycle: &impl AsyncFn(&Context, u64)) -> AllocationInfo {
    let tokio = Builder::new_current_thread().enable_time().build().unwrap();
    let root = tokio.block_on(async {
        let root = Root::tokio();
        root.on(|_: &Lifecycle| {});
        mount(&root, u64::MAX).await.spawn(pending::<()>());
        root
    });
    let run = async |indices| {
        for index in indices {
            cycle(&root, index).await;
        }
    };
    tokio.block_on(run(0..WARM_UP));
    let added = count(|| tokio.block_on(run(WARM_UP..WARM_UP + cycles)));
    drop(root);
    // The executor's own end must not be what frees the tasks.
    tokio.block_on(yield_now());
    assert_eq!(tokio.metrics().num_alive_tasks(), 0);
    added
}

fn measure(name: &str, cycles: u64, cycle: impl AsyncFn(&Context, u64)) {
    // Tokio and `arc-swap` keep a little for each thread that has used them.
    churn(0, &cycle);
    let mut added = AllocationInfo::default();
    let left = count(|| added = churn(cycles, &cycle)).bytes_current;
    let AllocationInfo { bytes_current: growth, bytes_max: peak, .. } = added;
    println!("{cycles} {name}: {growth:+} bytes, at most {peak:+}; {left} outlive the root");
    assert!(peak <= PEAK, "{name} took up to {peak} bytes");
    assert_eq!(left, 0, "{name} outlived the root");
}

fn measure_all(cycles: u64) {
    measure("mounts", cycles, async |root, index| {
        // This one waits in a slot that outlives it.
        root.plugin(|_: Context, _: Inject<Db>| async { Ok(()) }).dispose().await.unwrap();
        mount(root, index).await.dispose().await.unwrap();
    });

    measure("effects", cycles, async |root, _| {
        let (older, newer) = (root.defer(|| {}), root.on(|_: &Ping| {}));
        root.listen().once().on(|_: &Ping| {});
        root.emit(&Ping);
        older.dispose().await.unwrap();
        newer.dispose().await.unwrap();
    });

    measure("tasks", cycles, async |root, _| {
        root.spawn(async {});
        let timer = root.timeout(Duration::from_secs(3600), || {});
        root.spawn(pending::<()>()).dispose().await.unwrap();
        timer.dispose().await.unwrap();
    });

    measure("abandoned waits", cycles, async |root, index| {
        if index == 0 {
            root.plugin(|_: Context| pending());
        }
        let loading = root.fiber().effects().pop().unwrap().child.unwrap();
        assert!(loading.settled().now_or_never().is_none());
        assert!(loading.context().unwrap().stale().now_or_never().is_none());
    });

    measure("registry entries", cycles, async |root, index| {
        if index == 0 {
            root.provide(Arc::new(Tools(Registry::new("tool")))).unwrap();
        }
        let (tools, scope) = (root.get::<Tools>().unwrap(), root.scope("cycle").unwrap());
        let name = index.to_string();
        let shared = tools.0.insert(root, &name, index).unwrap();
        tools.0.insert(&scope, &name, index).unwrap();
        tools.0.deny(&scope, ["other"]);
        drop(tools.0.get(&scope, &name).unwrap().lease());
        shared.dispose().await.unwrap();
        scope.dispose().await.unwrap();
    });
}

#[test]
fn memory_stays_flat_and_the_root_frees_every_byte() {
    measure_all(10_000);
}

#[test]
#[ignore = "takes minutes in a debug build"]
fn memory_stays_flat_for_a_million_cycles() {
    measure_all(1_000_000);
}
