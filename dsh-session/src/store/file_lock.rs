use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::ops::Deref;
use std::path::Path;

/// An open file that no other `FileLock` has, in any process. The OS frees it when its process ends, so
/// a store can use one as a session's writer lock.
#[derive(Debug)]
pub struct FileLock(File);

impl FileLock {
    /// Opens `path` to read and append, and locks it. `None` if it is locked. With `create`, a missing
    /// file is made, readable only by its user. The holder may remove the file.
    ///
    /// # Errors
    /// If the file can't be opened.
    pub fn try_new(path: &Path, create: bool) -> io::Result<Option<Self>> {
        loop {
            let file = private().read(true).append(true).create(create).open(path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error),
                // A removal between the open and the lock would leave us holding a file with no name.
                Ok(()) if is_at(&file, path)? => return Ok(Some(Self(file))),
                Ok(()) => {}
            }
        }
    }

    /// Waits for the lock on a file that is never removed.
    pub(super) fn wait(path: &Path) -> io::Result<Self> {
        let file = private().append(true).create(true).open(path)?;
        file.lock().map(|()| Self(file))
    }
}

impl Deref for FileLock {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing alone would leave the lock with a child process that is between fork and exec.
        self.0.unlock().ok();
    }
}

/// Options with which a new file is readable only by its user.
pub(super) fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    let named = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        named => named?,
    };
    Ok(identity(&named) == identity(&file.metadata()?))
}

/// What the names of one file have in common.
pub(super) fn identity(file: &fs::Metadata) -> impl Eq + std::hash::Hash + use<> {
    #[cfg(unix)]
    return (std::os::unix::fs::MetadataExt::dev(file), std::os::unix::fs::MetadataExt::ino(file));
    #[cfg(not(unix))]
    return (file.created().ok(), file.len());
}
