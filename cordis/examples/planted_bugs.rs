//! Four plugins with a realistic bug each, and what `check_plugin` says of them. The last plugin has
//! none of the bugs, and passes.
//!
//! `cargo run -p cordis --example planted_bugs`

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cordis::testing::{Check, Probe, check_plugin};
use cordis::{Context, Event, Inject, IntoPlugin, Result};
use parking_lot::Mutex;

#[cordis::service(name = "database")]
trait Database {
    /// The pool keeps the connection until it is closed.
    fn connect(&self) -> Result<Connection>;
}

#[derive(Clone)]
struct Connection(Probe);

impl Connection {
    fn write(&self, _line: &str) -> Result<()> {
        self.0.touch()
    }

    fn close(&self) {
        self.0.close();
    }
}

struct FakeDatabase {
    probe: Probe,
    pool: Mutex<Vec<Connection>>,
}

impl Database for FakeDatabase {
    fn connect(&self) -> Result<Connection> {
        self.probe.touch()?;
        let connection = Connection(self.probe.open("connection"));
        self.pool.lock().push(connection.clone());
        Ok(connection)
    }
}

#[derive(Event)]
#[event(name = "page/visited")]
struct Visited;

fn check<M>(plugin: impl IntoPlugin<M>) -> Check {
    check_plugin(plugin)
        .fake::<dyn Database>(|probe| Arc::new(FakeDatabase { probe, pool: Mutex::default() }))
        .action("visit a page", |ctx: Context| async move {
            ctx.emit(&Visited);
            Ok(())
        })
}

/// A connection that is closed when the plugin unloads.
fn connect(ctx: &Context, database: &dyn Database) -> Result<Connection> {
    let connection = database.connect()?;
    let closing = connection.clone();
    ctx.defer(move || closing.close());
    Ok(connection)
}

/// The timer is spawned straight on the runtime, so nothing stops it.
async fn timer_outside_an_effect(ctx: Context, database: Inject<dyn Database>) -> Result<()> {
    let (connection, runtime) = (connect(&ctx, &*database)?, ctx.runtime().clone());
    ctx.on(move |_: &Visited| {
        let (connection, later) = (connection.clone(), runtime.sleep(Duration::from_secs(600)));
        runtime.spawn(Box::pin(async move {
            later.await;
            connection.write("a visit, ten minutes ago").ok();
        }));
    });
    Ok(())
}

/// The cache's refresh callback holds the cache, and so the database, for ever.
async fn reference_cycle(ctx: Context, database: Inject<dyn Database>) -> Result<()> {
    struct Cache {
        database: Inject<dyn Database>,
        refresh: OnceLock<Box<dyn Fn() -> Result<()> + Send + Sync>>,
    }
    let cache = Arc::new(Cache { database, refresh: OnceLock::new() });
    let own = cache.clone();
    cache
        .refresh
        .get_or_init(|| Box::new(move || own.database.connect().map(|fresh| fresh.close())));
    ctx.on(move |_: &Visited| cache.refresh.get().map_or(Ok(()), |refresh| refresh()));
    Ok(())
}

/// Disposers run in reverse, so the connection closes before the buffer is written to it.
async fn cleanup_in_the_wrong_order(ctx: Context, database: Inject<dyn Database>) -> Result<()> {
    let (connection, buffer) = (database.connect()?, Arc::new(Mutex::new(Vec::new())));
    let (writing, buffered) = (connection.clone(), buffer.clone());
    ctx.defer(move || buffered.lock().drain(..).try_for_each(|line| writing.write(line)));
    ctx.defer(move || connection.close());
    ctx.on(move |_: &Visited| buffer.lock().push("a visit"));
    Ok(())
}

/// If it unloads during the handshake, the setup returns before the disposer is registered.
async fn race_with_setup(ctx: Context, database: Inject<dyn Database>) -> Result<()> {
    let connection = database.connect()?;
    ctx.sleep(Duration::from_millis(20)).await?;
    ctx.defer(move || connection.close());
    Ok(())
}

async fn mended(ctx: Context, database: Inject<dyn Database>) -> Result<()> {
    let connection = connect(&ctx, &*database)?;
    ctx.sleep(Duration::from_millis(20)).await?;
    let buffer = Arc::new(Mutex::new(Vec::new()));
    let buffered = buffer.clone();
    let flush = move || buffered.lock().drain(..).try_for_each(|line| connection.write(line));
    ctx.defer(flush.clone());
    ctx.interval(Duration::from_secs(60), flush);
    ctx.on(move |_: &Visited| buffer.lock().push("a visit"));
    Ok(())
}

fn checks() -> [(&'static str, Check); 5] {
    [
        ("a timer outside an effect", check(timer_outside_an_effect.named("timer"))),
        ("a reference cycle", check(reference_cycle.named("cache"))),
        ("cleanup in the wrong order", check(cleanup_in_the_wrong_order.named("buffer"))),
        ("a race with setup", check(race_with_setup.named("handshake"))),
        ("mended", check(mended)),
    ]
}

fn main() {
    for (name, check) in checks() {
        match check.try_run() {
            Ok(()) => println!("== {name}\n\nIt passes."),
            Err(counterexample) => println!("== {name}\n\n{counterexample}\n"),
        }
    }
}

#[test]
fn each_bug_is_found_and_shrunk() {
    use cordis::testing::FindingKind::{
        LeakedReference, LeakedResource, LeakedTask, UseAfterClose,
    };

    let found = checks()
        .map(|(_, check)| check.try_run().err().map(|c| (c.finding.kind, c.steps.join("; "))));
    let expected = [
        Some((LeakedTask, "mount `timer`; start `visit a page`")),
        Some((LeakedReference, "mount `cache`")),
        Some((UseAfterClose, "mount `buffer`; start `visit a page`")),
        Some((LeakedResource, "mount `handshake`")),
        None,
    ];
    assert_eq!(found, expected.map(|bug| bug.map(|(kind, steps)| (kind, steps.to_owned()))));
}
