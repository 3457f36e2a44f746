//! Work that starts in the middle of other work on the same thread, and must be kept apart from it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use cordis::{Context, FiberState, Lifecycle, Readiness};

use crate::support::{Db, Log, NOTHING, db_user, host, idle, kernel};

#[tokio::test(start_paused = true)]
async fn a_setup_may_await_the_unload_of_the_plugin_whose_task_mounted_it() {
    let ((root, reports), log) = (kernel(), Log::default());
    let ((fiber, ctx), outer, seen) = (host(&root), root.clone(), log.clone());
    ctx.spawn(async move {
        outer.plugin(|_: Context| async move {
            seen.push(format!("{:?}", fiber.dispose().await?));
            Ok(())
        });
    });
    idle().await;
    assert_eq!(reports.take(), NOTHING);
    assert_eq!(log.take(), ["Disposed"]);
}

#[tokio::test(start_paused = true)]
async fn a_readiness_answer_that_a_recheck_has_overtaken_starts_no_load() {
    let ((root, _), log) = (kernel(), Log::default());
    let (handle, ready) = (Arc::new(OnceLock::<Readiness>::new()), AtomicBool::new(true));
    let own = Arc::downgrade(&handle);
    let test = move |_: &Context| {
        let was_ready = ready.swap(false, SeqCst);
        if was_ready {
            own.upgrade().unwrap().get().unwrap().recheck();
        }
        was_ready
    };
    handle.set(root.provide_when(Arc::new(Db(1)), test).unwrap()).unwrap();
    let seen = log.clone();
    root.on(move |event: &Lifecycle| {
        if let Lifecycle::Changed { to, .. } = event {
            seen.push(format!("{to:?}"));
        }
    });
    assert_eq!(root.plugin(db_user(&log)).await.unwrap(), FiberState::Pending);
    assert_eq!(log.take(), NOTHING);
}
