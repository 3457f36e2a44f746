//! Looking at this machine's files before a confined command starts.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use dsh_core::sandbox::Confinement;
use dsh_core::world::{Entry, Kind};
use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD};

use super::direct;
use crate::world::jail::{self, Survey};

/// A file system's clock may be this coarse, so a folder that changed more recently can change unnoticed.
const SETTLED: Duration = Duration::from_secs(2);
const MAX_PROJECTS: usize = 64;

/// Remembers the folders of each project, and lists again only those that have changed.
#[derive(Default)]
pub(super) struct Surveyor(Mutex<HashMap<PathBuf, Folder>>);

#[derive(Default)]
struct Folder {
    /// Its inode and the time of its last change, when it was listed.
    listed_as: Option<(u64, i64, i64)>,
    of_git: Vec<(OsString, bool)>,
    inner: Vec<(OsString, Folder)>,
}

impl Surveyor {
    pub(super) fn survey(&self, confinement: &Confinement) -> Survey {
        let look = |path: PathBuf| Some((path.clone(), path.symlink_metadata().ok()?.is_dir()));
        let mut survey = Survey {
            named: jail::paths_of(confinement).into_iter().filter_map(look).collect(),
            ..Survey::default()
        };
        if let Some(project) = &confinement.project {
            let mut known = self.0.lock().remove(project).unwrap_or_default();
            let settled = (SystemTime::now() - SETTLED)
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap_or_default();
            known.search(
                CWD,
                project.as_os_str(),
                &mut project.clone(),
                (1, settled),
                &mut survey.of_git,
            );
            let mut projects = self.0.lock();
            if projects.len() >= MAX_PROJECTS {
                projects.clear();
            }
            projects.insert(project.clone(), known);
        }
        survey
    }
}

impl Folder {
    /// It is `name` in `parent`, and that is `path`.
    fn search(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &OsStr,
        path: &mut PathBuf,
        (depth, settled): (usize, Duration),
        found: &mut BTreeMap<PathBuf, bool>,
    ) {
        let Ok(stat) = rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) else { return };
        #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between systems")]
        let state = (stat.st_ino as u64, stat.st_ctime as i64, stat.st_ctime_nsec as i64);
        let is_known = self.listed_as == Some(state);
        let opened = (!is_known || !self.inner.is_empty())
            .then(|| direct::readable(parent, name).ok())
            .flatten();
        if !is_known {
            self.list(opened.as_ref(), depth < Confinement::GIT_DEPTH);
            self.listed_as = Some(state)
                .filter(|_| opened.is_some() && state.1.unsigned_abs() < settled.as_secs());
        }
        found.extend(self.of_git.iter().map(|(name, is_folder)| (path.join(name), *is_folder)));
        let Some(opened) = opened else { return };
        for (name, inner) in &mut self.inner {
            path.push(&*name);
            inner.search(opened.as_fd(), name, path, (depth + 1, settled), found);
            path.pop();
        }
    }

    fn list(&mut self, opened: Option<&File>, go_deeper: bool) {
        let mut known = HashMap::<_, _>::from_iter(self.inner.drain(..));
        self.of_git.clear();
        for Entry { name, kind } in
            opened.and_then(|it| direct::entries(it).ok()).unwrap_or_default()
        {
            if Confinement::GIT_NAMES.iter().any(|it| name == *it) {
                self.of_git.push((name, kind == Kind::Folder));
            } else if go_deeper
                && kind == Kind::Folder
                && !jail::NOT_SEARCHED.iter().any(|it| name == *it)
            {
                self.inner.push(known.remove_entry(&name).unwrap_or((name, Folder::default())));
            }
        }
    }
}
