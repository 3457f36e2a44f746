//! What the tests share: a log to compare, gates to hold code at, and a few stock plugins.

use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cordis::{
    BoxFuture, BoxPlugin, CancelToken, Context, Event, Fiber, Inject, IntoPlugin, Root,
    TokioRuntime,
};

pub const DEADLINE: Duration = Duration::from_secs(5);
pub const NOTHING: [&str; 0] = [];

#[cordis::service(name = "db")]
pub struct Db(pub u32);

#[cordis::service(name = "cache")]
pub struct Cache;

#[derive(Event)]
#[event(name = "ping")]
pub struct Ping;

#[derive(Clone, Event)]
#[event(name = "ask", serial(u32))]
pub struct Ask;

/// What happened, in order.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    pub fn push(&self, line: impl Display) {
        let line = line.to_string();
        self.0.lock().unwrap().push(line);
    }

    /// The lines since the last call.
    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    /// A callback that logs `line`.
    pub fn note<L: Display>(&self, line: L) -> impl Fn() + Clone + Send + Sync + use<L> {
        let (log, line) = (self.clone(), line.to_string());
        move || log.push(&line)
    }

    /// A listener that logs `line`.
    pub fn hear(&self, line: &'static str) -> impl Fn(&Ping) + Send + Sync + use<> {
        let note = self.note(line);
        move |_| note()
    }

    /// An async callback that logs its start, waits for `gate`, and logs its end.
    pub fn slow(
        &self,
        name: &'static str,
        gate: &Gate,
    ) -> impl FnOnce() -> BoxFuture<'static, ()> + Clone + Send + Sync + use<> {
        let (log, gate) = (self.clone(), gate.clone());
        move || {
            Box::pin(async move {
                log.push(format!("{name} starts"));
                gate.wait().await;
                log.push(format!("{name} ends"));
            })
        }
    }

    /// A value that logs `line` when it is dropped.
    pub fn probe(&self, line: &'static str) -> OnDrop {
        OnDrop::new(self.note(line))
    }
}

#[cordis::service(name = "on-drop")]
pub struct OnDrop(Box<dyn Fn() + Send + Sync>);

impl OnDrop {
    pub fn new(run: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Box::new(run))
    }

    pub fn bomb() -> Self {
        Self::new(|| panic!("bomb"))
    }

    /// Makes a closure capture the value.
    pub fn keep(&self) {}
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// Holds code until the test opens it.
#[derive(Clone, Default)]
pub struct Gate(CancelToken);

impl Gate {
    pub fn open(&self) {
        self.0.cancel();
    }

    pub async fn wait(&self) {
        self.0.cancelled().await;
    }
}

/// A kernel, and the log of its reports.
pub fn kernel() -> (Root, Log) {
    let reports = Log::default();
    let sink = reports.clone();
    let root = Root::builder(Arc::new(TokioRuntime::current().unwrap()))
        .unload_deadline(DEADLINE)
        .on_report(move |it| sink.push(format!("{:?} of {}: {}", it.stage, it.plugin, it.error)))
        .build();
    (root, reports)
}

/// Ends when no task can go on, since only then does paused time advance.
pub async fn idle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

/// Panics, with a return type that a closure's form can be inferred from.
pub fn boom<T>() -> T {
    panic!("boom")
}

/// A plugin with a synchronous setup.
pub fn plugin(name: &str, setup: impl Fn(&Context) + Send + Sync + 'static) -> BoxPlugin {
    let setup = Arc::new(setup);
    let run = |ctx: Context| async move {
        setup(&ctx);
        Ok(())
    };
    run.named(name)
}

/// A running plugin named `host`, for the test to register effects on.
pub fn host(parent: &Context) -> (Fiber, Context) {
    let fiber = parent.plugin(plugin("host", |_| {}));
    let ctx = fiber.context().unwrap();
    (fiber, ctx)
}

/// Logs `name up` now, and `name down` on unload.
pub fn trace(ctx: &Context, log: &Log, name: impl Display) {
    log.push(format!("{name} up"));
    ctx.defer(log.note(format!("{name} down")));
}

/// A plugin that only [traces](trace).
pub fn traced(log: &Log, name: &'static str) -> BoxPlugin {
    let log = log.clone();
    plugin(name, move |ctx| trace(ctx, &log, name))
}

/// A traced plugin whose setup ends when `gate` opens.
pub fn gated(log: &Log, name: &'static str, gate: &Gate) -> BoxPlugin {
    let (log, gate) = (log.clone(), gate.clone());
    let run = move |ctx: Context| async move {
        trace(&ctx, &log, name);
        gate.wait().await;
        Ok(())
    };
    run.named(name)
}

/// A plugin that needs [`Db`], and traces under the number of the one it got.
pub fn db_user(log: &Log) -> BoxPlugin {
    let log = log.clone();
    let run = |ctx: Context, db: Inject<Db>| async move {
        trace(&ctx, &log, format!("user of {}", db.0.0));
        Ok(())
    };
    run.named("user")
}

pub fn failing(name: &str) -> BoxPlugin {
    (|_: Context| async { Err("broken".into()) }).named(name)
}

/// The number of the [`Db`] that `ctx` sees.
pub fn db(ctx: &Context) -> Option<u32> {
    ctx.get::<Db>().map(|db| db.0)
}

pub fn labels(fiber: &Fiber) -> Vec<String> {
    fiber.effects().into_iter().map(|effect| effect.label).collect()
}

/// Asserts that a result is the [`cordis::KernelError`] that the pattern describes.
macro_rules! assert_fails {
    ($result:expr, $($pattern:tt)+) => {
        match $result {
            Err(cordis::KernelError::$($pattern)+) => {}
            other => panic!("expected {}, got {other:?}", stringify!($($pattern)+)),
        }
    };
}
pub(crate) use assert_fails;
