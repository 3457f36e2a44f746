//! How a fork shares the files of the sessions that it comes from.
//!
//! For each file that holds some of its first events, the fork `ID` has a hard link
//! `forks/ID/N.jsonl`, which gives it the events before number `N`. A link outlives the deletion of the
//! file's own session. The caller holds the store's lock while it changes links.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use super::files::{create_folder, entries, sync, write_new};
use super::format::failed_at;
use super::reading::{BULK, GLANCE, with_reader};
use crate::store::StoreError;
use crate::{SessionHeader, SessionId};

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
        create_folder(&folder)?;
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

/// Whether deleting this session can leave anything for [`sweep`].
pub(super) fn is_involved(file: &File, path: &Path) -> bool {
    #[cfg(unix)]
    let linked = !file.metadata().is_ok_and(|it| std::os::unix::fs::MetadataExt::nlink(&it) == 1);
    #[cfg(not(unix))]
    let linked = file.metadata().is_ok();
    linked || folder_of(path).exists()
}

/// Removes the links of forks that are gone, and the events of deleted sessions that no fork shares.
/// It goes by the files alone, so it also finishes what a dead process began.
pub(super) fn sweep(
    store: &Path,
    path_of: impl Fn(&SessionId) -> PathBuf,
) -> Result<(), StoreError> {
    // `Err` is a file that can't be read, which is no reason to remove anything.
    let header_of = |path: &Path| match path.try_exists() {
        Ok(false) => Ok(None),
        _ => with_reader(path, GLANCE, |_, header| Ok(header)),
    };
    let mut by_origin = HashMap::<_, Vec<_>>::new();
    for folder in entries(&store.join(FORKS))?.into_iter().filter(|path| path.is_dir()) {
        let session =
            store.join(folder.file_name().unwrap_or_default()).with_added_extension("jsonl");
        if header_of(&session).is_ok_and(|it| it.is_none_or(|it| it.forked_from.is_none())) {
            let removed = remove(&folder).and_then(|()| sync(&store.join(FORKS)));
            removed.map_err(failed_at(&folder))?;
            continue;
        }
        for link in links_in(&folder)? {
            if let Ok(Some(origin)) = header_of(&link.path) {
                by_origin.entry((origin.id, origin.created_at)).or_default().push(link);
            }
        }
    }
    for ((id, created_at), links) in by_origin {
        if header_of(&path_of(&id)).is_ok_and(|it| it.is_none_or(|it| it.created_at != created_at))
        {
            trim(&links)?;
        }
    }
    Ok(())
}

/// Points `links` at a copy that ends with the last event that any of them gives. The file itself is
/// not cut, since someone may have moved it out of the store to keep it.
fn trim(links: &[Link]) -> Result<(), StoreError> {
    let Some(longest) = links.iter().max_by_key(|link| link.upto) else { return Ok(()) };
    let needed = with_reader(&longest.path, BULK, |reader, _| {
        reader.seek_to(longest.upto).map(|()| reader.end.offset)
    })?;
    let is_long = |link: &&Link| fs::metadata(&link.path).is_ok_and(|it| it.len() > needed);
    if is_long(&longest) {
        let copy = || write_new(&longest.path, File::open(&longest.path)?.take(needed), None);
        copy().map_err(failed_at(&longest.path))?;
    }
    for Link { path, .. } in links.iter().filter(is_long) {
        let draft = path.with_extension("new");
        fs::remove_file(&draft).ok();
        let linked = fs::hard_link(&longest.path, &draft).and_then(|()| fs::rename(&draft, path));
        linked.map_err(failed_at(path))?;
    }
    Ok(())
}
