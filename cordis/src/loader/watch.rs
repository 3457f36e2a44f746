//! Loading again when files change.

use std::path::PathBuf;
use std::time::Duration;

use super::source::{self, Files};
use super::updater::Request;
use super::{LoadError, Loader};
use crate::{Effect, Event};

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

impl Loader {
    /// Loads again whenever the text of one of its files changes, until the effect is undone. That includes files
    /// that are missing, and those that it comes to include. A failure is reported, and announced as [`Refused`].
    ///
    /// It reads the files five times a second, and takes them once two readings agree. So it works through renames
    /// and links and on any file system, and passes over a file that is being written.
    #[track_caller]
    pub fn watch(&self) -> Effect {
        self.ctx.spawn(self.clone().follow()).label("watch the config")
    }

    async fn follow(self) -> crate::Result<()> {
        let mut earlier = Files::new();
        loop {
            self.ctx.runtime().sleep(PERIOD).await;
            let loaded = self.state.lock().files.clone();
            let paths = Vec::from_iter(loaded.keys().cloned());
            let read = || {
                Files::from_iter(paths.into_iter().map(|path| (path.clone(), source::read(&path))))
            };
            let now = self.ctx.runtime().blocking(read).await?;
            if now != loaded && now == earlier {
                let changed =
                    now.iter().filter(|(path, content)| loaded.get(*path) != Some(content));
                let paths = changed.map(|(path, _)| path.clone()).collect();
                if let Err(error) =
                    self.ask(Request::Update(Box::new(|same| same), now.clone())).await
                {
                    self.ctx.report(error.clone());
                    self.ctx.emit(&Refused { paths, error });
                }
            }
            earlier = now;
        }
    }
}
