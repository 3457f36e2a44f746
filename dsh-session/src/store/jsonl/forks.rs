//! How a fork shares the files of the sessions that it comes from.
//!
//! For each file that holds some of its first events, the fork `ID` has a hard link
//! `forks/ID/N.jsonl`, which gives it the events before number `N`. A link outlives the deletion of the
//! file's own session. That session has a folder too, even if it is empty, so that deleting it is known
//! to need a sweep. The caller holds the store's lock while it changes links.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::files::{create_folder, entries, sync, write_new};
use super::format::{failed_at, write_header};
use super::reading::{GLANCE, with_reader};
use crate::store::StoreError;
use crate::store::file_lock::identity;
use crate::{SessionHeader, SessionId, SessionState};

const FORKS: &str = "forks";

pub(super) struct Link {
    pub(super) path: PathBuf,
    pub(super) upto: u64,
}

fn folder_of(session: &Path) -> PathBuf {
    session.with_file_name(FORKS).join(session.file_stem().unwrap_or_default())
}

fn links_in(folder: &Path) -> Result<Vec<Link>, StoreError> {
    let mut links: Vec<_> = (entries(folder)?.into_iter())
        .filter_map(|path| {
            let upto = path.file_name()?.to_str()?.strip_suffix(".jsonl")?.parse().ok()?;
            Some(Link { path, upto })
        })
        .collect();
    links.sort_by_key(|link| link.upto);
    Ok(links)
}

/// The links of the session whose file is `session`, oldest first.
pub(super) fn links(session: &Path, header: &SessionHeader) -> Result<Vec<Link>, StoreError> {
    let Some(point) = header.forked_from.as_ref().filter(|point| point.len > 0) else {
        return Ok(Vec::new());
    };
    let folder = folder_of(session);
    let links = links_in(&folder)?;
    if links.last().is_none_or(|last| last.upto != point.len) {
        let why = format!(
            "the events that it shares with `{}` are missing from {}",
            point.session,
            folder.display()
        );
        return Err(StoreError::Damaged { place: format!("{}:1", session.display()), why });
    }
    Ok(links)
}

/// Gives the session at `fork` the first `len` events of the one at `source`.
pub(super) fn link(
    source: &Path,
    header: &SessionHeader,
    fork: &Path,
    len: u64,
) -> Result<(), StoreError> {
    let folder = folder_of(fork);
    let mut files = links(source, header)?;
    files.push(Link { path: source.to_owned(), upto: u64::MAX });
    let link = || {
        remove(&folder)?;
        create_folder(&folder_of(source)).and_then(|()| create_folder(&folder))?;
        let mut start = 0;
        for Link { path, upto } in files {
            if std::mem::replace(&mut start, upto) < len {
                // Its writer may have died between a write and its sync.
                sync(&path)?;
                fs::hard_link(path, folder.join(format!("{}.jsonl", upto.min(len))))?;
            }
        }
        sync(&folder)
    };
    link().map_err(failed_at(&folder))
}

fn remove(folder: &Path) -> io::Result<()> {
    fs::remove_dir_all(folder)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Whether deleting the session at `path` leaves anything for [`sweep`].
pub(super) fn is_involved(path: &Path) -> bool {
    folder_of(path).exists()
}

/// Removes the links of forks that are gone, and the events of deleted sessions that no fork shares. It
/// goes by the files alone, so it also finishes what a dead process began. A file that can't be trimmed
/// is an error if its header passes `matters`.
pub(super) fn sweep(
    store: &Path,
    path_of: impl Fn(&SessionId) -> PathBuf,
    matters: impl Fn(&SessionHeader) -> bool,
) -> Result<(), StoreError> {
    let header_of = |path: &Path| with_reader(path, GLANCE, |_, header| Ok(header));
    let file_of = |path: &Path| fs::metadata(path).map(|file| identity(&file));
    let (mut by_file, mut gone) = (HashMap::<_, Vec<_>>::new(), Vec::new());
    for folder in entries(&store.join(FORKS))?.into_iter().filter(|path| path.is_dir()) {
        let name = folder.file_name().unwrap_or_default();
        let session = store.join(name).with_added_extension("jsonl");
        // A file that can't be read is no reason to remove anything.
        let header =
            if matches!(session.try_exists(), Ok(false)) { Ok(None) } else { header_of(&session) };
        let is_fork =
            !header.as_ref().is_ok_and(|it| it.as_ref().is_none_or(|it| it.forked_from.is_none()));
        for link in links_in(&folder)? {
            match file_of(&link.path) {
                Ok(file) if is_fork => by_file.entry(file).or_default().push(link),
                _ => fs::remove_file(&link.path).map_err(failed_at(&link.path))?,
            }
        }
        gone.extend(matches!(header, Ok(None)).then_some(folder));
    }
    let mut outcome = Ok(());
    for (file, links) in by_file {
        let Ok(Some(origin)) = header_of(&links[0].path) else { continue };
        if !file_of(&path_of(&origin.id)).is_ok_and(|live| live == file) {
            let trimmed = trim(&origin, &links);
            outcome = if matters(&origin) { outcome.and(trimmed) } else { outcome };
        }
    }
    // These go last, so that a deletion that failed sweeps when it is tried again.
    outcome?;
    for folder in gone {
        remove(&folder).and_then(|()| sync(&store.join(FORKS))).map_err(failed_at(&folder))?;
    }
    Ok(())
}

/// Points `links`, which are names of one file, at a copy with a bare header and only the events that they
/// give. The file itself is not cut, since someone may have moved it out of the store to keep it.
fn trim(origin: &SessionHeader, links: &[Link]) -> Result<(), StoreError> {
    let Some(longest) = links.iter().max_by_key(|link| link.upto) else { return Ok(()) };
    let (start, end, len) = with_reader(&longest.path, GLANCE, |reader, _| {
        let start = reader.end.offset;
        reader.seek_to(longest.upto)?;
        Ok((start, reader.end.offset, reader.file_len()?))
    })?;
    let mut bare = SessionHeader::new(origin.id.clone());
    (bare.created_at, bare.owner) = (origin.created_at, origin.owner.clone());
    if end == len && bare == *origin {
        return Ok(());
    }
    let copy = || {
        let (mut header, mut events) = (Vec::new(), File::open(&longest.path)?);
        write_header(&mut header, &bare, SessionState::Idle)?;
        events.seek(SeekFrom::Start(start))?;
        write_new(&longest.path, header.chain(events.take(end - start)), None)?;
        for Link { path, .. } in links {
            let draft = path.with_extension("new");
            if *path != longest.path {
                fs::remove_file(&draft).ok();
                fs::hard_link(&longest.path, &draft).and_then(|()| fs::rename(&draft, path))?;
            }
            path.parent().map_or(Ok(()), sync)?;
        }
        Ok(())
    };
    copy().map_err(failed_at(&longest.path))
}
