use std::time::{Duration, SystemTime};

use cordis::FiberState::{Active, Disposed};
use cordis::{BoxFuture, Context, Root, Runtime, TokioRuntime};

use crate::support::*;

/// A runtime that lets no setup or disposer run on its caller's stack.
struct NeverInline(TokioRuntime);

impl Runtime for NeverInline {
    fn may_run_inline(&self) -> bool {
        false
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.0.spawn(task);
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        self.0.spawn_blocking(work);
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        self.0.sleep(duration)
    }

    fn elapsed(&self) -> Duration {
        self.0.elapsed()
    }

    fn now(&self) -> SystemTime {
        self.0.now()
    }

    fn random(&self) -> u64 {
        self.0.random()
    }
}

#[tokio::test]
async fn a_runtime_can_have_loads_and_unloads_run_in_tasks() {
    let (root, log) = (Root::new(NeverInline(TokioRuntime::current().unwrap())), Log::default());
    let fiber = root.plugin(traced(&log, "a"));
    assert_eq!(log.take(), NOTHING);
    assert_eq!(fiber.settled().await.unwrap(), Active);

    let gone = fiber.dispose();
    assert_eq!(log.take(), ["a up"]);
    assert_eq!(gone.await.unwrap(), Disposed);
    assert_eq!(log.take(), ["a down"]);
}

#[tokio::test(start_paused = true)]
async fn a_plugin_mounted_from_a_plain_thread_can_use_the_executors_timers() {
    let (root, _) = kernel();
    let setup = |_: Context| async {
        idle().await;
        Ok(())
    };
    let fiber = std::thread::scope(|threads| threads.spawn(|| root.plugin(setup)).join().unwrap());
    assert_eq!(fiber.await.unwrap(), Active);
}

#[tokio::test]
async fn blocking_work_returns_its_value_or_its_panic() {
    let (root, _) = kernel();
    assert_eq!(root.runtime().blocking(|| 7).await.unwrap(), 7);
    let error = root.runtime().blocking(boom::<()>).await.unwrap_err();
    assert_eq!(error.to_string(), "panicked: boom");
}
