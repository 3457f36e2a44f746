//! Making files and folders private and durable.

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use super::format::failed_at;
use crate::store::StoreError;
use crate::store::file_lock::private;

pub(super) fn create_folder(folder: &Path) -> io::Result<()> {
    let missing =
        folder.ancestors().take_while(|path| !path.as_os_str().is_empty() && !path.is_dir());
    let missing: Vec<_> = missing.collect();
    if missing.is_empty() {
        return Ok(());
    }
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)?;
    missing.into_iter().try_for_each(|created| sync(&created.join("..")))
}

/// Makes a file's content, or a folder's names, durable.
pub(super) fn sync(path: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(path)?.sync_all() } else { Ok(()) }
}

/// What is in `folder`, which may not exist.
pub(super) fn entries(folder: &Path) -> Result<Vec<PathBuf>, StoreError> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.and_then(|all| all.map(|entry| Ok(entry?.path())).collect()),
    }
    .map_err(failed_at(folder))
}

/// Writes beside `path` and renames, so that neither a reader nor a full disk meets half a file.
pub(super) fn write_new(
    path: &Path,
    mut content: impl Read,
    permissions: Option<fs::Permissions>,
) -> io::Result<()> {
    let draft = path.with_file_name(format!(".{:x}.new", RandomState::new().hash_one(path)));
    let mut file = private().write(true).create_new(true).open(&draft)?;
    io::copy(&mut content, &mut file)
        .and_then(|_| permissions.map_or(Ok(()), |it| file.set_permissions(it)))
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}
