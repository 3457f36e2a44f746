use std::convert::Infallible;
use std::panic::Location;

use futures_channel::oneshot;
use futures_util::future::abortable;

use super::Outcome;
use crate::kernel::{Frame, Kind, Undo, Work};
use crate::{Context, Effect, Stage};

impl Context {
    /// Runs `task` on the runtime. Undoing the effect drops the task at its next `.await`, and waits
    /// until it has been dropped. An error or a panic is reported.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> cordis::Result<()> {
    /// let root = cordis::Root::tokio();
    /// let patrol = root.spawn(std::future::pending::<()>());
    /// patrol.dispose().await?;
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn spawn(&self, task: impl Future<Output: Outcome> + Send + 'static) -> Effect {
        self.spawn_as(Kind::Task, "task", task)
    }

    #[track_caller]
    pub(super) fn spawn_as(
        &self,
        kind: Kind,
        label: &'static str,
        task: impl Future<Output: Outcome> + Send + 'static,
    ) -> Effect {
        let (task, abort) = abortable(task);
        let (alive, dropped) = oneshot::channel::<Infallible>();
        let cancel = move || {
            abort.abort();
            async {
                dropped.await.ok();
            }
        };
        let Ok(effect) =
            self.register(kind, label, |_| Ok::<_, Infallible>(super::undo_by(cancel)));
        let (Effect { load, id }, site) = (effect.clone(), Location::caller());
        if id != 0 {
            let task = Box::pin(async { task.await.map_or(Ok(()), Outcome::into_result) });
            let span = tracing::debug_span!("task", plugin = &*load.name, at = %site);
            Work::new(Frame::effect(&load, id), task).in_span(span).spawn(
                self.kernel(),
                move |ended| {
                    if let Some(Err(error)) = ended {
                        load.report(Stage::Task, site, error);
                    }
                    // If the effect is being undone, its disposer removes the entry.
                    if let Some((Undo::Call(_), _)) = load.take(id) {
                        load.finish(id);
                    }
                    drop(alive);
                },
            );
        }
        effect
    }
}
