//! Loading again when files change.

use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::select;

use super::source::{self, Files};
use super::tree::unloading_with;
use super::updater::Request;
use super::{LoadError, Loader};
use crate::{CancelToken, Context, Effect, Event, Fiber};

const PERIOD: Duration = Duration::from_millis(200);

/// `loader/refused`: watched files have changed, and their config was refused. The error is also reported.
#[derive(Debug)]
#[non_exhaustive]
pub struct Refused {
    /// The files that changed.
    pub paths: Vec<PathBuf>,
    /// Why.
    pub error: LoadError,
}

impl Event for Refused {
    const NAME: &'static str = "loader/refused";
}

impl crate::event::Emit for Refused {}

struct Watch {
    owner: Fiber,
    stop: CancelToken,
    /// Whether an update may have to wait for the owner to unload.
    is_in_tree: AtomicBool,
}

impl Loader {
    /// Loads again whenever the text of one of its files changes, as an effect of `ctx`. That includes files
    /// that are missing, and those that it comes to include. A failure is reported, and announced as [`Refused`].
    ///
    /// It reads the files five times a second, and takes them once two readings agree. So it works through renames
    /// and links and on any file system, and passes over a file that is being written.
    ///
    /// Undoing it waits for a load that it has begun, unless that load could be what unloads `ctx`.
    #[track_caller]
    pub fn watch(&self, ctx: &Context) -> Effect {
        let watch = Arc::new(Watch {
            owner: ctx.fiber(),
            stop: CancelToken::new(),
            is_in_tree: AtomicBool::new(false),
        });
        let (running, ended) = oneshot::channel::<()>();
        let (own, loader, owner) = (watch.clone(), self.clone(), ctx.clone());
        let undo = move || {
            own.stop.cancel();
            let may_wait = !(owner.is_stale() && own.is_in_tree.load(Ordering::SeqCst));
            async move {
                if may_wait {
                    ended.await.ok();
                }
            }
        };
        let effect = ctx.effect(|| {
            let follow = async move { (loader.follow(&watch).await, running).0 };
            self.ctx.spawn(follow).label("read the config's files");
            undo
        });
        effect.label("watch the config")
    }

    async fn follow(&self, watch: &Watch) -> crate::Result<()> {
        let mut earlier = Files::new();
        loop {
            select(pin!(watch.stop.cancelled()), self.ctx.runtime().sleep(PERIOD)).await;
            let loaded = self.state.lock().files.clone();
            let paths = Vec::from_iter(loaded.keys().cloned());
            let read = || {
                Files::from_iter(paths.into_iter().map(|path| (path.clone(), source::read(&path))))
            };
            let now = self.ctx.runtime().blocking(read).await?;
            if watch.stop.is_cancelled() {
                return Ok(());
            }
            if now != loaded && now == earlier {
                let reach = unloading_with(&self.ctx, vec![self.ctx.fiber().id]);
                watch
                    .is_in_tree
                    .store(reach.iter().any(|it| it.id == watch.owner.id), Ordering::SeqCst);
                let changed =
                    now.iter().filter(|(path, content)| loaded.get(*path) != Some(content));
                let paths = changed.map(|(path, _)| path.clone()).collect();
                if let Err(error) = self.ask(Request::Refresh(now.clone())).await {
                    self.ctx.report(error.clone());
                    self.ctx.emit(&Refused { paths, error });
                }
            }
            earlier = now;
        }
    }
}
