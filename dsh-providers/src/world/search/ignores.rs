//! The ignore files that apply in a folder.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsh_core::world::{Fs, Kind};
use ignore::gitignore::{Gitignore, GitignoreBuilder};

/// The most that is read of an ignore file.
pub(in crate::world) const MAX_BYTES: u64 = 1 << 20;

/// From weakest to strongest, each with the name in a folder that tells that it may be there.
const FILES: [(&str, &str); 5] = [
    (".git", SIGNS_OF_GIT[0]),
    (".git", SIGNS_OF_GIT[1]),
    (".git", ".git/info/exclude"),
    (".gitignore", ".gitignore"),
    (".ignore", ".ignore"),
];

/// A repository has one of these files. The empty `.git` that a sandbox makes has neither.
const SIGNS_OF_GIT: [&str; 2] = [".git", ".git/HEAD"];

#[derive(Clone, Default)]
pub(in crate::world) struct Ignores(Option<Arc<Level>>);

struct Level {
    rules: Gitignore,
    outer: Ignores,
}

impl Ignores {
    /// The ignore files that `folder` may have, going by the names in it.
    pub(in crate::world) fn files_in(folder: &Path, has: impl Fn(&str) -> bool) -> Vec<PathBuf> {
        FILES.iter().filter(|(name, _)| has(name)).map(|(_, file)| folder.join(file)).collect()
    }

    /// Those inside `folder`, given each of [its files](Self::files_in) with what it holds.
    pub(in crate::world) fn inside(&self, folder: &Path, files: Vec<(PathBuf, Vec<u8>)>) -> Self {
        if files.is_empty() {
            return self.clone();
        }
        // A repository doesn't heed the one that it lies in.
        let (signs, files): (Vec<_>, Vec<_>) = files
            .into_iter()
            .partition(|(path, _)| SIGNS_OF_GIT.iter().any(|it| path.ends_with(it)));
        let own_repository = signs.iter().any(|(_, bytes)| !bytes.is_empty());
        let mut builder = GitignoreBuilder::new(folder);
        for (_, bytes) in &files {
            for line in String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').lines() {
                // Git, too, passes over a line that it can't read.
                builder.add_line(None, line).ok();
            }
        }
        let outer = if own_repository { Self::default() } else { self.clone() };
        Self(Some(Arc::new(Level {
            rules: builder.build().unwrap_or_else(|_| Gitignore::empty()),
            outer,
        })))
    }

    /// Those that the folders above `root` have for it.
    pub(in crate::world) async fn above(fs: &dyn Fs, root: &Path) -> io::Result<Self> {
        let folders = Vec::from_iter(root.ancestors());
        let mut repository = None;
        for (at, folder) in folders.iter().enumerate() {
            if let Ok(Some(found)) = fs.stat(&folder.join(SIGNS_OF_GIT[0])).await
                && (found.kind != Kind::Folder
                    || matches!(fs.stat(&folder.join(SIGNS_OF_GIT[1])).await, Ok(Some(_))))
            {
                repository = Some(at);
                break;
            }
        }
        let workspace = folders.iter().position(|folder| *folder == fs.places().workspace);
        let top = repository.or(workspace).unwrap_or(0);

        let mut ignores = Self::default();
        for at in (1..=top).rev() {
            let mut files = Vec::new();
            for path in Self::files_in(folders[at], |name| name != ".git" || repository == Some(at))
            {
                let bytes = fs.read(&path, 0..MAX_BYTES).await.unwrap_or_default();
                files.push((path, bytes));
            }
            ignores = ignores.inside(folders[at], files);
        }
        Ok(ignores)
    }

    pub(in crate::world) fn ignore(&self, path: &Path, is_folder: bool) -> bool {
        let mut levels = std::iter::successors(self.0.as_deref(), |level| level.outer.0.as_deref());
        let verdict =
            levels.find_map(|level| level.rules.matched(path, is_folder).inner().cloned());
        verdict.is_some_and(|glob| !glob.is_whitelist())
    }
}
