use std::fmt;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, BufReader, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordis::{BoxFuture, Runtime};
use parking_lot::Mutex;

use super::jsonl_format::{self as format, End, Reader, io_error};
use super::{Filter, LogWriter, SessionStore, StoreError};
use crate::{Log, Record, SessionHeader, SessionId};

/// Keeps each session as a JSON Lines file in one folder, readable only by its user.
///
/// The writer holds a lock on the file, which the OS releases when its process ends.
#[derive(Clone)]
pub struct JsonlStore {
    folder: Arc<Path>,
    runtime: Arc<dyn Runtime>,
}

impl fmt::Debug for JsonlStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("JsonlStore").field(&self.folder).finish()
    }
}

impl JsonlStore {
    /// A store in `folder`, which does its file work on the blocking threads of `runtime`.
    pub fn new(folder: impl Into<PathBuf>, runtime: Arc<dyn Runtime>) -> Self {
        Self { folder: folder.into().into(), runtime }
    }

    /// The file of a session. A capital or a colon in the id is escaped with `^`, since some file
    /// systems ignore case or forbid colons.
    pub fn path(&self, id: &SessionId) -> PathBuf {
        let mut name = String::new();
        for c in id.as_str().chars() {
            match c {
                'A'..='Z' => name.extend(['^', c.to_ascii_lowercase()]),
                ':' => name.push_str("^-"),
                _ => name.push(c),
            }
        }
        self.folder.join(name + ".jsonl")
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let store = self.clone();
        self.runtime.blocking(move || work(&store)).await.map_err(StoreError::Other)?
    }

    fn writer(&self, file: LockedFile) -> Box<dyn LogWriter> {
        let (file, runtime) = (Arc::new(Mutex::new(file)), self.runtime.clone());
        Box::new(Writer { file, runtime, writing: None })
    }

    /// Opens and locks a session's file.
    fn lock(&self, id: &SessionId, create: bool) -> Result<LockedFile, StoreError> {
        let path = self.path(id);
        let mut options = OpenOptions::new();
        options.read(true).append(true).create(create);
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        loop {
            let file = options.open(&path).map_err(|error| open_error(id, &path, &error))?;
            file.try_lock().map_err(|error| match error {
                TryLockError::WouldBlock => StoreError::Locked(id.clone()),
                TryLockError::Error(error) => io_error(&path, &error),
            })?;
            // A deletion between the open and the lock would leave us writing to no name.
            if !is_unlinked(&file).map_err(|error| io_error(&path, &error))? {
                return Ok(LockedFile { file, path, end: End::default(), len: 0, clean: false });
            }
        }
    }

    fn create_file(&self, header: &SessionHeader) -> Result<LockedFile, StoreError> {
        let exists = || StoreError::Exists(header.id.clone());
        create_folder(&self.folder).map_err(|error| io_error(&self.folder, &error))?;
        let mut locked = self.lock(&header.id, true).map_err(|error| match error {
            StoreError::Locked(_) => exists(),
            other => other,
        })?;
        if Reader::new(BufReader::new(&locked.file), &locked.path).header()?.is_some() {
            return Err(exists());
        }
        // The header becomes durable with the first records, and the file's name does here.
        let mut line = Vec::new();
        format::write_header(&mut line, header)
            .and_then(|()| locked.write(&line, false))
            .and_then(|()| sync_folder(&self.folder))
            .map_err(|error| io_error(&locked.path, &error))?;
        Ok(locked)
    }

    fn headers(&self, filter: &Filter) -> Result<Vec<Arc<SessionHeader>>, StoreError> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(|error| io_error(&self.folder, &error))?,
        };
        let mut headers = Vec::new();
        for entry in entries {
            let path = entry.map_err(|error| io_error(&self.folder, &error))?.path();
            if path.extension().is_none_or(|extension| extension != "jsonl") {
                continue;
            }
            let file = File::open(&path).map_err(|error| io_error(&path, &error));
            match file.and_then(|file| Reader::new(BufReader::new(file), &path).header()) {
                Ok(header) => headers.extend(
                    header.filter(|header| filter.matches(header) && self.path(&header.id) == path),
                ),
                // One bad file must not hide the rest. Opening it gives the error.
                Err(error) => tracing::warn!(%error, "not listing a session"),
            }
        }
        Ok(headers.into_iter().map(Arc::new).collect())
    }
}

fn load(file: &File, path: &Path, id: &SessionId) -> Result<(Log, End), StoreError> {
    let mut reader = Reader::new(BufReader::with_capacity(64 * 1024, file), path);
    let log = reader.log()?.ok_or_else(|| StoreError::NotFound(id.clone()))?;
    check_id(log.header(), path, id)?;
    Ok((log, reader.end))
}

/// A file that was copied or renamed still names its first session.
fn check_id(header: &SessionHeader, path: &Path, id: &SessionId) -> Result<(), StoreError> {
    if header.id == *id {
        return Ok(());
    }
    let why = format!("its header is that of the session `{}`", header.id);
    Err(StoreError::Damaged { place: format!("{}:1", path.display()), why })
}

fn open_error(id: &SessionId, path: &Path, error: &io::Error) -> StoreError {
    match error.kind() {
        ErrorKind::NotFound => StoreError::NotFound(id.clone()),
        _ => io_error(path, error),
    }
}

fn create_folder(folder: &Path) -> io::Result<()> {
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
    missing.into_iter().try_for_each(|created| sync_folder(&created.join("..")))
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}

#[cfg(unix)]
fn is_unlinked(file: &File) -> io::Result<bool> {
    Ok(std::os::unix::fs::MetadataExt::nlink(&file.metadata()?) == 0)
}

#[cfg(not(unix))]
fn is_unlinked(_: &File) -> io::Result<bool> {
    Ok(false)
}

#[async_trait::async_trait]
impl SessionStore for JsonlStore {
    async fn create(&self, header: Arc<SessionHeader>) -> Result<Box<dyn LogWriter>, StoreError> {
        Ok(self.writer(self.blocking(move |store| store.create_file(&header)).await?))
    }

    async fn open(&self, id: SessionId) -> Result<(Log, Box<dyn LogWriter>), StoreError> {
        let open = move |store: &Self| {
            let mut locked = store.lock(&id, false)?;
            let (log, end) = load(&locked.file, &locked.path, &id)?;
            (locked.end, locked.len) = (end, log.len());
            Ok((log, store.writer(locked)))
        };
        self.blocking(open).await
    }

    async fn read(&self, id: SessionId) -> Result<Log, StoreError> {
        let read = move |store: &Self| {
            let path = store.path(&id);
            let file = File::open(&path).map_err(|error| open_error(&id, &path, &error))?;
            Ok(load(&file, &path, &id)?.0)
        };
        self.blocking(read).await
    }

    async fn header(&self, id: SessionId) -> Result<Arc<SessionHeader>, StoreError> {
        let read = move |store: &Self| {
            let path = store.path(&id);
            let file = File::open(&path).map_err(|error| open_error(&id, &path, &error))?;
            let header = Reader::new(BufReader::new(file), &path).header()?;
            let header = header.ok_or_else(|| StoreError::NotFound(id.clone()))?;
            check_id(&header, &path, &id).map(|()| Arc::new(header))
        };
        self.blocking(read).await
    }

    async fn list(&self, filter: Filter) -> Result<Vec<Arc<SessionHeader>>, StoreError> {
        self.blocking(move |store| store.headers(&filter)).await
    }

    async fn delete(&self, id: SessionId) -> Result<(), StoreError> {
        let delete = move |store: &Self| {
            let locked = store.lock(&id, false)?;
            let removed = fs::remove_file(&locked.path).and_then(|()| sync_folder(&store.folder));
            removed.map_err(|error| io_error(&locked.path, &error))
        };
        self.blocking(delete).await
    }
}

struct LockedFile {
    file: File,
    path: PathBuf,
    end: End,
    /// How many records it holds.
    len: u64,
    /// Whether the file is known to stop at `end`, with no torn write after it.
    clean: bool,
}

impl LockedFile {
    fn append(&mut self, records: &[Arc<Record>]) -> io::Result<()> {
        let new = records.iter().skip_while(|record| record.seq < self.len);
        let mut lines = Vec::with_capacity(4096);
        lines.extend(self.end.lacks_newline.then_some(b'\n'));
        new.clone().try_for_each(|record| format::write_line(&mut lines, record))?;
        if let Some(last) = new.last().map(|record| record.seq) {
            self.write(&lines, true)?;
            self.len = last + 1;
        }
        Ok(())
    }

    fn write(&mut self, lines: &[u8], sync: bool) -> io::Result<()> {
        if !std::mem::take(&mut self.clean) && self.file.metadata()?.len() > self.end.offset {
            self.file.set_len(self.end.offset)?;
        }
        self.file.write_all(lines)?;
        if sync {
            self.file.sync_data()?;
        }
        self.end = End { offset: self.end.offset + lines.len() as u64, lacks_newline: false };
        self.clean = true;
        Ok(())
    }
}

impl Drop for LockedFile {
    fn drop(&mut self) {
        // Closing alone would leave the lock with a child process that is between fork and exec.
        self.file.unlock().ok();
    }
}

/// The file is shared with its blocking work, which goes on when a flush is dropped.
struct Writer {
    file: Arc<Mutex<LockedFile>>,
    runtime: Arc<dyn Runtime>,
    writing: Option<BoxFuture<'static, cordis::Result<Result<(), StoreError>>>>,
}

#[async_trait::async_trait]
impl LogWriter for Writer {
    async fn append(&mut self, records: Vec<Arc<Record>>) -> Result<(), StoreError> {
        let file = self.file.clone();
        let append = move || {
            let mut file = file.lock();
            file.append(&records).map_err(|error| io_error(&file.path, &error))
        };
        // Writes never overlap, so once one has returned, no earlier one still holds the file.
        if let Some(abandoned) = &mut self.writing {
            abandoned.await.ok();
        }
        let written = self.writing.insert(Box::pin(self.runtime.blocking(append))).await;
        self.writing = None;
        written.map_err(StoreError::Other)?
    }
}
