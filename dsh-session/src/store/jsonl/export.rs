//! A log as one file, outside any store.

use std::fs;
use std::io;
use std::path::Path;

use super::files::write_new;
use super::format::{failed_at, write_header, write_records};
use super::reading::{BULK, Contents, with_reader};
use crate::store::{FileLock, StoreError};
use crate::{Log, LogError, SessionHeader, SessionState};

impl Log {
    /// Exports the whole log to `path` as one self-contained file in the format of the JSONL store,
    /// replacing any file there whole or not at all. A new file is readable only by its user. It blocks.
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
    /// If the file can't be written, or is that of a session that is open. Also if the log lacks the
    /// content of an attachment; get it from [`Session::export`](crate::Session::export).
    pub fn write_jsonl(&self, path: impl AsRef<Path>) -> Result<(), StoreError> {
        replace(path.as_ref(), &self.to_jsonl()?).map_err(failed_at(path.as_ref()))
    }

    /// What [`write_jsonl`](Self::write_jsonl) writes.
    ///
    /// # Errors
    /// If the log lacks the content of an attachment.
    pub fn to_jsonl(&self) -> Result<Vec<u8>, StoreError> {
        self.check_contents()?;
        let mut text = Vec::new();
        write_header(&mut text, &self.standalone_header(), SessionState::Idle)
            .map_err(StoreError::other)?;
        write_records(&mut text, self.records(), self.state()).map_err(StoreError::other)?;
        Ok(text)
    }

    pub(crate) fn standalone_header(&self) -> SessionHeader {
        SessionHeader { forked_from: None, ..SessionHeader::clone(self.header()) }
    }

    pub(crate) fn check_contents(&self) -> Result<(), LogError> {
        let why = "its content is still in its store; get the log with `export`";
        let lacking = self.records().find(|record| record.lacks_content());
        lacking.map_or(Ok(()), |record| Err(LogError::refusing(&record.event, why)))
    }

    /// Reads an [exported](Self::write_jsonl) log, or a file of the JSONL store. It blocks.
    ///
    /// # Errors
    /// If the file can't be read, is damaged or is in a newer format.
    pub fn read_jsonl(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        with_reader(path.as_ref(), BULK, |reader, header| match header {
            Some(header) => reader.log(header.into(), Contents::Keep),
            None => Err(StoreError::Damaged {
                place: format!("{}:1", path.as_ref().display()),
                why: "it has no session header".into(),
            }),
        })
    }
}

fn replace(path: &Path, text: &[u8]) -> io::Result<()> {
    let old = match fs::metadata(path) {
        Ok(old) if old.is_file() => old,
        Ok(_) => return Err(io::Error::other("it is not a regular file")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return write_new(path, text, None);
        }
        Err(error) => return Err(error),
    };
    // A link stays, and its target is replaced.
    let path = fs::canonicalize(path)?;
    // A store's writer would go on appending to what this replaces.
    let open = || io::Error::other("its session is open; export elsewhere");
    let _lock = FileLock::try_new(&path, false)?.ok_or_else(open)?;
    write_new(&path, text, Some(old.permissions()))
}
