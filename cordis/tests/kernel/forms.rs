//! The ways to write a plugin, a listener and a disposer, none of which needs a further annotation.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cordis::FiberState::{Active, Pending};
use cordis::{Config, Context, Event, Inject, IntoPlugin, Next, Plugin, Result};

use crate::support::*;

#[cordis::service(name = "greeter")]
trait Greeter {
    async fn greet(&self, who: &str) -> String;
}

#[cordis::service]
impl Greeter for Log {
    async fn greet(&self, who: &str) -> String {
        self.push(format!("hello, {who}"));
        who.to_owned()
    }
}

#[derive(Debug, PartialEq)]
struct Verdict(String);

#[derive(Event)]
#[event(name = "door/open", waterfall(Verdict))]
struct DoorOpen {
    who: String,
}

struct Lamp(Log);

impl Lamp {
    fn on(ctx: &Context) -> Self {
        Self(ctx.metadata::<Log>().unwrap().clone())
    }

    fn off(self) {
        self.0.push("lamp off");
    }
}

async fn patrol(greeter: Inject<dyn Greeter>) {
    greeter.greet("night").await;
}

async fn doorman(ctx: Context, greeter: Inject<dyn Greeter>) -> Result<()> {
    ctx.on(|event: DoorOpen, next: Next<DoorOpen>| async move { next.run(event).await });
    ctx.spawn(patrol(greeter));
    ctx.effect(|| {
        let lamp = Lamp::on(&ctx);
        move || lamp.off()
    });
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_async_function_is_a_plugin_named_after_itself() {
    let ((root, _), log) = (kernel(), Log::default());
    let fiber = root.extend(log.clone()).plugin(doorman);
    assert_eq!((&*fiber.name(), fiber.state()), ("kernel::forms::doorman", Pending));

    root.provide::<dyn Greeter>(Arc::new(log.clone())).unwrap();
    let open = DoorOpen { who: "Ada".into() };
    let verdict = root.waterfall(open, |event| async { Ok(Verdict(event.who)) }).await;
    assert_eq!(verdict.unwrap(), Verdict("Ada".into()));
    idle().await;
    fiber.dispose().await.unwrap();
    assert_eq!(log.take(), ["hello, night", "lamp off"]);
}

#[tokio::test]
async fn a_struct_is_a_plugin_with_a_tuple_of_parameters() {
    struct Reporter(Log);

    impl Plugin for Reporter {
        type Params = (Inject<Db>, Option<Inject<Cache>>, Config<u8>);

        async fn setup(&self, _: Context, (db, cache, config): Self::Params) -> Result<()> {
            self.0.push(format!("{db:?} {cache:?} {config:?}"));
            Ok(())
        }
    }

    let ((root, _), log) = (kernel(), Log::default());
    root.provide(Arc::new(Db(1))).unwrap();
    assert_eq!(root.plugin(Reporter(log.clone()).config(7)).await.unwrap(), Active);
    assert_eq!(log.take(), [r#"Inject("db") None Config(7)"#]);
}

#[tokio::test]
async fn a_disposer_is_sync_or_async_and_may_return_a_result() {
    let ((root, _), log) = (kernel(), Log::default());
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|line| log.note(line));
    root.defer(a);
    root.defer(|| async move { b() });
    root.defer(move || "1".parse::<u8>().map(|_| c()));
    root.effect(|| || async move { "1".parse::<u8>().map(|_| d()) });
    root.shutdown().await.unwrap();
    assert_eq!(log.take(), ["d", "c", "b", "a"]);
}

#[tokio::test]
async fn an_async_listener_is_cloned_for_each_call_so_only_an_arc_is_shared() {
    let (root, _) = kernel();
    let (shared, mut own) = (Arc::new(AtomicUsize::new(0)), Vec::new());
    let calls = shared.clone();
    root.on(|_: Ask| async move {
        own.push(calls.fetch_add(1, SeqCst));
        Ok(Some(u32::try_from(own.len())?))
    });
    let answers = [root.serial(Ask).await.unwrap(), root.serial(Ask).await.unwrap()];
    assert_eq!((answers, shared.load(SeqCst)), ([Some(1); 2], 2));
}
