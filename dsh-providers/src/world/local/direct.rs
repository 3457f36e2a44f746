//! Opening a path without following any link on the way.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use dsh_core::world::{Entry, Kind};
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, mkdirat, openat, statat};
use rustix::io::Errno;

use crate::world::NOT_A_FILE;

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// A folder on the way need not be readable.
#[cfg(target_os = "linux")]
const ON_THE_WAY: OFlags = FOLDER.union(OFlags::PATH);
#[cfg(not(target_os = "linux"))]
const ON_THE_WAY: OFlags = FOLDER;

fn not_direct() -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, "a link lies on the way to it")
}

/// With `create`, it makes what is missing.
pub(super) fn folder(path: &Path, create: bool) -> io::Result<OwnedFd> {
    let mut at = rustix::fs::open("/", ON_THE_WAY, Mode::empty())?;
    for part in path.strip_prefix("/").map_err(|_| not_direct())?.components() {
        let Component::Normal(name) = part else { return Err(not_direct()) };
        let mut opened = openat(&at, name, ON_THE_WAY, Mode::empty());
        if create && matches!(opened, Err(Errno::NOENT)) {
            let made = mkdirat(&at, name, Mode::from_raw_mode(0o777));
            opened = openat(&at, name, ON_THE_WAY, Mode::empty())
                .map_err(|error| made.err().unwrap_or(error));
        }
        at = opened.map_err(|error| match kind_in(&at, name) {
            Ok(Kind::Link) => not_direct(),
            _ => error.into(),
        })?;
    }
    Ok(at)
}

/// The folder that `path` is in, and its name there.
pub(super) fn parent(path: &Path, create: bool) -> io::Result<(OwnedFd, &OsStr)> {
    let name = if path.parent().is_none() { Some(OsStr::new(".")) } else { path.file_name() };
    Ok((folder(path.parent().unwrap_or(path), create)?, name.ok_or_else(not_direct)?))
}

pub(super) fn readable(folder: impl AsFd, name: &OsStr) -> io::Result<File> {
    Ok(openat(folder, name, FOLDER, Mode::empty())?.into())
}

/// It doesn't wait for a pipe's other end.
pub(super) fn open_in(folder: impl AsFd, name: &OsStr) -> io::Result<File> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(openat(folder, name, flags, Mode::empty())?.into())
}

/// Opens a regular file. Merely opening a device can have an effect, so it looks first.
pub(super) fn file(path: &Path) -> io::Result<File> {
    let (folder, name) = parent(path, false)?;
    let file =
        (kind_in(&folder, name)? == Kind::File).then(|| open_in(&folder, name)).transpose()?;
    let file = file.filter(|file| file.metadata().is_ok_and(|it| it.is_file()));
    file.ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, NOT_A_FILE))
}

pub(super) fn kind(of: FileType) -> Kind {
    match of {
        FileType::RegularFile => Kind::File,
        FileType::Directory => Kind::Folder,
        FileType::Symlink => Kind::Link,
        _ => Kind::Other,
    }
}

fn kind_in(folder: impl AsFd, name: &OsStr) -> io::Result<Kind> {
    Ok(kind(FileType::from_raw_mode(statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode)))
}

/// What is in a folder that is open for reading.
pub(super) fn entries(folder: &File) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for entry in Dir::new(folder.try_clone()?)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let kind = match entry.file_type() {
            _ if name == "." || name == ".." => continue,
            FileType::Unknown => kind_in(folder, name).unwrap_or(Kind::Other),
            known => kind(known),
        };
        entries.push(Entry { name: name.into(), kind });
    }
    Ok(entries)
}
