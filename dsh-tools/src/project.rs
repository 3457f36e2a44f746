//! Finding and reading the files in which a user or a project speaks to agents.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsh_core::prelude::*;
use dsh_core::sandbox::{Mode, Workspace};
use dsh_core::world::{Entry, Fs, Kind};
use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::files::decode;

const MAX_BYTES: u64 = 1 << 20;

/// What `agent` may read, or `None` if it has no files. Even with full access, a link must not bring credentials into
/// a prompt unasked.
pub(crate) async fn readable(agent: &LocalAgent) -> Result<Option<Workspace>> {
    match agent.context().get::<dyn Fs>() {
        Some(_) => Workspace::in_mode(agent, Mode::ReadOnly).await.map(Some),
        None => Ok(None),
    }
}

/// The folders from the top of the repository down to the agent's, or that alone if it is in none.
pub(crate) async fn folders(workspace: &Workspace) -> Vec<PathBuf> {
    let fs = workspace.fs();
    let is_top = async |folder: &Path| match fs.stat(&folder.join(".git")).await {
        // An empty one is a sandbox's placeholder.
        Ok(Some(it)) if it.kind == Kind::Folder => {
            matches!(fs.stat(&folder.join(".git/HEAD")).await, Ok(Some(_)))
        }
        other => matches!(other, Ok(Some(_))),
    };
    let mut upwards = Vec::from_iter(workspace.root().ancestors().map(PathBuf::from));
    let top = join_all(upwards.iter().map(|folder| is_top(folder))).await.iter().position(|it| *it);
    upwards.truncate(top.unwrap_or(0) + 1);
    upwards.reverse();
    upwards
}

/// A path from the world's workspace, or with `~` from its home, resolved with no check.
pub(crate) async fn locate(fs: &dyn Fs, path: &Path) -> Result<PathBuf> {
    let whole = match (path.strip_prefix("~"), &fs.places().home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => fs.places().workspace.join(path),
    };
    Ok(fs.resolve(vec![whole]).await?.pop().ok_or("the path was not resolved")?)
}

/// What a resolved folder has, by name. A missing one has nothing.
pub(crate) async fn entries(fs: &dyn Fs, folder: &Path) -> Result<Vec<Entry>> {
    use std::io::ErrorKind::{NotADirectory, NotFound};

    let mut all = match fs.list(folder).await {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Vec::new(),
        listed => listed?,
    };
    all.sort();
    Ok(all)
}

/// The text of a resolved file, with plain line ends, or `None` if there is no file.
pub(crate) async fn text(fs: &dyn Fs, path: &Path) -> Result<Option<String>> {
    match fs.stat(path).await? {
        Some(file) if file.kind == Kind::File && file.len > MAX_BYTES => {
            Err("it has more than 1 MiB".into())
        }
        Some(file) if file.kind == Kind::File => {
            let text = decode(&fs.read(path, 0..MAX_BYTES).await?).ok_or("it is not text")?;
            Ok(Some(text.replace("\r\n", "\n").replace('\r', "\n")))
        }
        _ => Ok(None),
    }
}

/// Reports each problem once, though it is met at every step.
#[derive(Clone)]
pub(crate) struct Problems(Context, Arc<Mutex<HashSet<String>>>);

impl Problems {
    pub(crate) fn new(ctx: &Context) -> Self {
        Self(ctx.clone(), Arc::default())
    }

    pub(crate) fn check<T>(&self, path: &Path, result: Result<T>) -> Option<T> {
        let report = |error| {
            let problem = format!("{} is left out: {error}", path.display());
            if self.1.lock().insert(problem.clone()) {
                self.0.report(problem);
            }
        };
        result.map_err(report).ok()
    }
}
