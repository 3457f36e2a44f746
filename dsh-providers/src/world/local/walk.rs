//! Searching this machine's files, on all its cores.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;

use dsh_core::cordis::CancelToken;
use dsh_core::world::{Found, Fs, Kind, Search};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::fs::AtFlags;

use super::direct;
use crate::world::search::ignores::{self, Ignores};
use crate::world::search::{Query, root_of};

const MAX_THREADS: usize = 12;
const FILES_PER_JOB: usize = 64;

/// Each is opened from the folder that it was listed in, so no link can come between.
enum Job {
    Folder { parent: Arc<File>, path: PathBuf, ignores: Ignores },
    Files { folder: Arc<File>, paths: Vec<PathBuf> },
}

#[derive(Default)]
struct Work {
    /// With the number of jobs that are under way.
    jobs: Mutex<(Vec<Job>, usize)>,
    changed: Condvar,
    dropped: CancelToken,
}

struct CancelOnDrop(CancelToken);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// A file that ends early once the search is dropped.
struct Stoppable<'a>(File, &'a CancelToken);

impl Read for Stoppable<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.is_cancelled() { Ok(0) } else { self.0.read(buffer) }
    }
}

pub(super) async fn search(fs: &dyn Fs, search: Search) -> io::Result<Found> {
    let (root, ignores) = (root_of(fs, &search).await?, Ignores::above(fs, &search.root).await?);
    let work = Work::default();
    let _stop = CancelOnDrop(work.dropped.clone());
    let run = move || {
        let (path, mut query) = (search.root.clone(), Query::new(search)?);
        let parent = Arc::new(File::from(direct::parent(&path, false)?.0));
        work.jobs.lock().0.push(match root.kind {
            Kind::Folder => Job::Folder { parent, path, ignores },
            _ => Job::Files { folder: parent, paths: vec![path] },
        });
        let helpers =
            std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS) - 1;
        let mut clones = vec![query.clone(); helpers];
        std::thread::scope(|threads| {
            for clone in &mut clones {
                // With fewer threads it only takes longer.
                std::thread::Builder::new().spawn_scoped(threads, || work.run(clone)).ok();
            }
            work.run(&mut query);
        });
        Ok(query.finish(clones))
    };
    tokio::task::spawn_blocking(run).await?
}

impl Work {
    fn run(&self, query: &mut Query) {
        let mut state = self.jobs.lock();
        while !self.dropped.is_cancelled() {
            match state.0.pop() {
                Some(job) => {
                    state.1 += 1;
                    let more = MutexGuard::unlocked(&mut state, || self.take(job, query));
                    state.0.extend(more);
                    state.1 -= 1;
                    self.changed.notify_all();
                }
                None if state.1 == 0 => return,
                None => self.changed.wait(&mut state),
            }
        }
    }

    fn take(&self, job: Job, query: &mut Query) -> Vec<Job> {
        match job {
            Job::Folder { parent, path, ignores } => list(&parent, path, &ignores, query)
                .inspect_err(|_| query.add_unread())
                .unwrap_or_default(),
            Job::Files { folder, paths } => {
                for path in paths {
                    self.look_at(&folder, path, query).unwrap_or_else(|_| query.add_unread());
                }
                Vec::new()
            }
        }
    }

    fn look_at(&self, folder: &File, path: PathBuf, query: &mut Query) -> io::Result<()> {
        let name = path.file_name().unwrap_or_default();
        if query.reads_files() {
            let file = direct::open_in(folder, name)?;
            query.add_content(path, Stoppable(file, &self.dropped));
        } else {
            let stat = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
            query.add_name(path, super::fs::modified(&stat));
        }
        Ok(())
    }
}

fn list(parent: &File, path: PathBuf, outer: &Ignores, query: &Query) -> io::Result<Vec<Job>> {
    let folder = Arc::new(direct::readable(parent, path.file_name().unwrap_or(".".as_ref()))?);
    let entries = direct::entries(&folder)?;
    let read = |path: PathBuf| {
        let mut bytes = Vec::new();
        direct::file(&path)
            .and_then(|file| file.take(ignores::MAX_BYTES).read_to_end(&mut bytes))
            .ok();
        (path, bytes)
    };
    let own = Ignores::files_in(&path, |name| entries.iter().any(|entry| entry.name == name));
    let ignores = outer.inside(&path, own.into_iter().map(read).collect());

    let (mut jobs, mut files) = (Vec::new(), Vec::new());
    for entry in entries {
        let path = path.join(entry.name);
        match entry.kind {
            kind if !query.admits(&path, kind, &ignores) => {}
            Kind::Folder => {
                jobs.push(Job::Folder { parent: folder.clone(), path, ignores: ignores.clone() })
            }
            _ => files.push(path),
        }
    }
    while !files.is_empty() {
        let paths = files.split_off(files.len().saturating_sub(FILES_PER_JOB));
        jobs.push(Job::Files { folder: folder.clone(), paths });
    }
    Ok(jobs)
}
