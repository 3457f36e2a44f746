//! The files of this machine.

use std::ffi::OsStr;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dsh_core::cordis;
use dsh_core::world::{Entry, Expect, Found, Fs, Kind, Metadata, Places, Search, Version};
use parking_lot::Mutex;
use rustix::fs::{Access, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::{direct, walk};
use crate::world::{NOT_A_FILE, failed_at};

const MAX_LINKS: usize = 40;

pub(super) struct LocalFs {
    places: Places,
    /// Held from a write's last look at the old version until its rename.
    replacing: Arc<Mutex<()>>,
}

impl LocalFs {
    pub(super) fn new(places: Places) -> Self {
        Self { places, replacing: Arc::default() }
    }
}

async fn at<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let own = path.to_owned();
    let done = tokio::task::spawn_blocking(move || work(&own)).await?;
    done.map_err(|error| failed_at(path, error.kind(), error))
}

fn resolve(path: &Path, mut done: PathBuf, links: &mut usize) -> PathBuf {
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir => drop(done.pop()),
            part => done.push(part),
        }
        if matches!(part, Component::Normal(_))
            && *links < MAX_LINKS
            && let Ok(target) = done.read_link()
        {
            *links += 1;
            done.pop();
            done = resolve(&target, done, links);
        }
    }
    done
}

#[allow(clippy::unnecessary_cast, reason = "the fields' types differ between systems")]
pub(super) fn modified(stat: &Stat) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(stat.st_mtime.max(0) as u64, stat.st_mtime_nsec as u32)
}

fn metadata(stat: &Stat) -> Metadata {
    let Stat { st_ino, st_size, st_mtime, st_mtime_nsec, st_ctime, st_ctime_nsec, .. } = *stat;
    Metadata {
        kind: direct::kind(FileType::from_raw_mode(stat.st_mode)),
        len: st_size.unsigned_abs(),
        modified: modified(stat),
        version: Version(format!(
            "{st_ino} {st_size} {st_mtime}.{st_mtime_nsec} {st_ctime}.{st_ctime_nsec}"
        )),
    }
}

fn stat_in(folder: impl AsFd, name: &OsStr) -> io::Result<Option<Stat>> {
    match rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        stat => Ok(Some(stat?)),
    }
}

fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

fn write(
    path: &Path,
    content: &[u8],
    expect: &Expect,
    replacing: &Mutex<()>,
) -> io::Result<Option<Version>> {
    let (folder, name) = match direct::parent(path, expect.is_met_by(None)) {
        Err(error) if error.kind() == ErrorKind::NotFound && !expect.is_met_by(None) => {
            return Ok(None);
        }
        parent => parent?,
    };
    let is_expected =
        |old: &Option<Stat>| expect.is_met_by(old.map(|old| metadata(&old).version).as_ref());
    let old = stat_in(&folder, name)?;
    if let Some(old) = &old {
        if metadata(old).kind != Kind::File {
            return Err(io::Error::new(ErrorKind::InvalidInput, NOT_A_FILE));
        }
        // A rename would get around the file's own permissions.
        rustix::fs::accessat(&folder, name, Access::WRITE_OK, AtFlags::empty())?;
    }
    if !is_expected(&old) {
        return Ok(None);
    }
    let draft = format!(".dsh-{:016x}", RandomState::new().hash_one(path));
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mode = Mode::from_raw_mode(if old.is_some() { 0o600 } else { 0o666 });
    let mut file = File::from(rustix::fs::openat(&folder, &draft, flags, mode)?);
    let mut replace = || {
        file.write_all(content)?;
        if let Some(old) = &old {
            // Only root may give a file away, but anyone may keep its group.
            let keep = |owner| std::os::unix::fs::fchown(&file, owner, Some(old.st_gid));
            keep(Some(old.st_uid)).or_else(|_| keep(None)).ok();
            rustix::fs::fchmod(&file, Mode::from_raw_mode(old.st_mode))?;
        }
        file.sync_all()?;
        let _sole = replacing.lock();
        if !is_expected(&stat_in(&folder, name)?) {
            return Ok(None);
        }
        rustix::fs::renameat(&folder, &draft, &folder, name)?;
        Ok(Some(metadata(&rustix::fs::fstat(&file)?).version))
    };
    let written = replace();
    if !matches!(written, Ok(Some(_))) {
        rustix::fs::unlinkat(&folder, &draft, AtFlags::empty()).ok();
    }
    written
}

fn remove(path: &Path) -> io::Result<()> {
    let (folder, name) = direct::parent(path, false)?;
    // The standard library removes a tree safely, given a path that can't be led astray.
    let held = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name);
    let path = if cfg!(target_os = "linux") { &held } else { path };
    if !path.symlink_metadata()?.is_dir() {
        return std::fs::remove_file(path);
    }
    std::fs::remove_dir_all(path).or_else(|_| {
        // Go, for one, leaves read-only folders.
        let mut folders = vec![path.to_owned()];
        while let Some(folder) = folders.pop() {
            rustix::fs::chmod(&folder, Mode::RWXU)?;
            let inner = folder
                .read_dir()?
                .flatten()
                .filter(|it| it.file_type().is_ok_and(|it| it.is_dir()));
            folders.extend(inner.map(|entry| entry.path()));
        }
        std::fs::remove_dir_all(path)
    })
}

#[cordis::service]
impl Fs for LocalFs {
    fn places(&self) -> &Places {
        &self.places
    }

    async fn resolve(&self, paths: Vec<PathBuf>) -> io::Result<Vec<PathBuf>> {
        let all = move || paths.iter().map(|path| resolve(path, "/".into(), &mut 0)).collect();
        Ok(tokio::task::spawn_blocking(all).await?)
    }

    async fn stat(&self, path: &Path) -> io::Result<Option<Metadata>> {
        let stat = |path: &Path| match direct::parent(path, false) {
            Err(error) if is_missing(&error) => Ok(None),
            parent => parent.and_then(|(folder, name)| stat_in(folder, name)),
        };
        Ok(at(path, stat).await?.as_ref().map(metadata))
    }

    async fn list(&self, path: &Path) -> io::Result<Vec<Entry>> {
        at(path, |path| {
            direct::entries(&direct::readable(direct::folder(path, false)?, ".".as_ref())?)
        })
        .await
    }

    async fn read(&self, path: &Path, range: Range<u64>) -> io::Result<Vec<u8>> {
        let read = move |path: &Path| {
            let (mut file, mut bytes) = (direct::file(path)?, Vec::new());
            file.seek(SeekFrom::Start(range.start.min(file.metadata()?.len())))?;
            file.take(range.end.saturating_sub(range.start)).read_to_end(&mut bytes).map(|_| bytes)
        };
        at(path, read).await
    }

    async fn write(
        &self,
        path: &Path,
        content: Vec<u8>,
        expect: Expect,
    ) -> io::Result<Option<Version>> {
        let replacing = self.replacing.clone();
        at(path, move |path| write(path, &content, &expect, &replacing)).await
    }

    async fn create_folder(&self, path: &Path) -> io::Result<()> {
        at(path, |path| direct::folder(path, true).map(drop)).await
    }

    async fn remove(&self, path: &Path) -> io::Result<()> {
        at(path, remove).await.or_else(|error| if is_missing(&error) { Ok(()) } else { Err(error) })
    }

    async fn search(&self, search: Search) -> io::Result<Found> {
        walk::search(self, search).await
    }
}
