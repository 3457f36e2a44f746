//! A log as one file, outside any store.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufReader, Write};
use std::path::Path;

use super::StoreError;
use super::jsonl_format::{Reader, io_error, write_header, write_line};
use crate::Log;

impl Log {
    /// Exports the whole log to `path` in the format of the JSONL store, replacing any file there whole
    /// or not at all. A new file is readable only by its user. It blocks.
    ///
    /// ```
    /// use dsh_session::{Log, SessionHeader};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("chat.jsonl");
    /// Log::new(SessionHeader::new("chat".parse()?)).write_jsonl(&path)?;
    /// assert_eq!(Log::read_jsonl(&path)?.header().id.as_str(), "chat");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If the file can't be written, or is that of a session that is open.
    pub fn write_jsonl(&self, path: impl AsRef<Path>) -> Result<(), StoreError> {
        let write = || {
            let mut text = Vec::new();
            write_header(&mut text, self.header())?;
            self.records().try_for_each(|record| write_line(&mut text, record))?;
            replace(path.as_ref(), &text)
        };
        write().map_err(|error| io_error(path.as_ref(), &error))
    }

    /// Reads an [exported](Self::write_jsonl) log, or a file of the JSONL store. It blocks.
    ///
    /// # Errors
    /// If the file can't be read, is damaged or is in a newer format.
    pub fn read_jsonl(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        let path = path.as_ref();
        let file = File::open(path).map_err(|error| io_error(path, &error))?;
        Reader::new(BufReader::new(file), path).log()?.ok_or_else(|| StoreError::Damaged {
            place: format!("{}:1", path.display()),
            why: "it has no session header".into(),
        })
    }
}

fn replace(path: &Path, text: &[u8]) -> io::Result<()> {
    let old = match fs::metadata(path) {
        Ok(old) if old.is_file() => old,
        Ok(_) => return Err(io::Error::other("it is not a regular file")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => return put(path, text, None),
        Err(error) => return Err(error),
    };
    // A link stays, and its target is replaced.
    let path = fs::canonicalize(path)?;
    let file = OpenOptions::new().write(true).open(&path)?;
    // A store's writer would go on appending to what this replaces.
    file.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => io::Error::other("its session is open; export elsewhere"),
        TryLockError::Error(error) => error,
    })?;
    put(&path, text, Some(old.permissions())).and(file.unlock())
}

/// Writes beside `path` and renames, so that neither a reader nor a full disk meets half a file.
fn put(path: &Path, text: &[u8], permissions: Option<fs::Permissions>) -> io::Result<()> {
    let draft = path.with_file_name(format!(".{:x}.new", RandomState::new().hash_one(path)));
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let mut file = options.write(true).create_new(true).open(&draft)?;
    (file.write_all(text))
        .and_then(|()| permissions.map_or(Ok(()), |it| file.set_permissions(it)))
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}
