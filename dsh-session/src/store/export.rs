//! A log as one file, outside any store.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, BufReader, Write};
use std::path::Path;

use super::StoreError;
use super::jsonl_format::{Reader, io_error, write_header, write_line};
use crate::Log;

impl Log {
    /// Exports the whole log to `path` in the format of the JSONL store, replacing any file there. A new
    /// file is readable only by its user. It blocks.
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
            let mut options = OpenOptions::new();
            #[cfg(unix)]
            std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
            let mut file = options.write(true).create(true).truncate(false).open(&path)?;
            // A store's writer would go on appending to what this replaces.
            file.try_lock().map_err(|error| match error {
                TryLockError::WouldBlock => {
                    io::Error::other("its session is open; export elsewhere")
                }
                TryLockError::Error(error) => error,
            })?;
            let written = file.set_len(0).and_then(|()| file.write_all(&text));
            written.and_then(|()| file.sync_all()).and(file.unlock())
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
