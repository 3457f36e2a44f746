mod export;
mod files;
mod forks;
mod format;
mod reading;
mod values;
mod writer;

use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordis::Runtime;

use super::file_lock::private;
use super::{FileLock, Filter, LogWriter, SessionInfo, SessionStore, StoreError};
use crate::{Log, Owner, Record, SessionHeader, SessionId, SessionState};
use files::{create_folder, entries, sync};
use format::{Reader, failed_at};
use reading::{BULK, Contents, GLANCE, with_reader};
use writer::LockedFile;

/// The extension of a file that is being imported.
const DRAFT: &str = "draft";

/// Keeps each session as a JSON Lines file in one folder, readable only by its user.
///
/// The writer holds a lock on the file, which the OS releases when its process ends. A fork shares
/// its first events through hard links, so it needs a file system that has those.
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

    /// Calls `read` with a reader that stands after the session's header.
    fn read_file<T>(
        &self,
        id: &SessionId,
        buffer: usize,
        read: impl FnOnce(&mut Reader<'_>, Arc<SessionHeader>) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let path = self.path(id);
        let file = File::open(&path).map_err(|error| open_error(id, &path, error))?;
        let mut reader = Reader::new(&file, &path, buffer);
        let header = reader.header()?.ok_or_else(|| StoreError::NotFound(id.clone()))?;
        if header.id != *id {
            // A file that was copied or renamed still names its first session.
            let why = format!("its header is that of the session `{}`", header.id);
            return Err(reader.damaged(why));
        }
        read(&mut reader, Arc::new(header))
    }

    fn load(&self, id: &SessionId) -> Result<Log, StoreError> {
        self.read_file(id, BULK, |reader, header| reader.log(header, Contents::Drop))
    }

    fn load_info(&self, id: &SessionId) -> Result<SessionInfo, StoreError> {
        self.read_file(id, GLANCE, |reader, header| Ok(reader.tail(header)?.0))
    }

    fn load_records(
        &self,
        id: &SessionId,
        from: u64,
        limit: usize,
        contents: Contents,
    ) -> Result<Vec<Arc<Record>>, StoreError> {
        let read =
            self.read_file(id, 4 * GLANCE, |it, header| it.records(&header, from, limit, contents));
        read.map_err(|error| match error {
            // Only a read from the start knows the number of the line.
            StoreError::Damaged { .. } => self.load(id).err().unwrap_or(error),
            other => other,
        })
    }

    fn lock(&self, id: &SessionId, create: bool) -> Result<LockedFile, StoreError> {
        let path = self.path(id);
        let file =
            FileLock::try_new(&path, create).map_err(|error| open_error(id, &path, error))?;
        Ok(LockedFile::new(file.ok_or_else(|| StoreError::Locked(id.clone()))?, path))
    }

    /// Held while links are made or removed.
    fn lock_store(&self) -> io::Result<FileLock> {
        FileLock::wait(&self.folder.join(".lock"))
    }

    /// Locks a file that is no session until its header is written.
    fn claim(&self, header: &SessionHeader) -> Result<LockedFile, StoreError> {
        let exists = || StoreError::Exists(header.id.clone());
        create_folder(&self.folder).map_err(failed_at(&self.folder))?;
        let locked = self.lock(&header.id, true).map_err(|error| match error {
            StoreError::Locked(_) => exists(),
            other => other,
        })?;
        if Reader::new(&locked.file, &locked.path, GLANCE).header()?.is_some() {
            return Err(exists());
        }
        Ok(locked)
    }

    fn import_file(
        &self,
        header: &SessionHeader,
        records: &[Arc<Record>],
        state: SessionState,
    ) -> Result<(), StoreError> {
        let LockedFile { file: _lock, path, .. } = self.claim(header)?;
        let (draft, mut text) = (path.with_extension(DRAFT), Vec::new());
        let mut import = || {
            format::write_header(&mut text, header, SessionState::Idle)?;
            format::write_records(&mut text, records.iter(), state)?;
            let mut file = private().write(true).create(true).truncate(true).open(&draft)?;
            file.write_all(&text).and_then(|()| file.sync_all())?;
            fs::rename(&draft, &path).and_then(|()| sync(&self.folder))
        };
        import().inspect_err(|_| drop(fs::remove_file(&draft))).map_err(failed_at(&path))
    }

    fn start_file(
        &self,
        mut locked: LockedFile,
        header: &SessionHeader,
        state: SessionState,
    ) -> Result<Box<dyn LogWriter>, StoreError> {
        // An empty session's header becomes durable with its first records.
        let mut line = Vec::new();
        locked.len = header.shared_len();
        format::write_header(&mut line, header, state)
            .and_then(|()| locked.write(&line, locked.len > 0))
            .and_then(|()| sync(&self.folder))
            .map_err(failed_at(&locked.path))?;
        Ok(locked.into_writer(self.runtime.clone()))
    }

    /// Each file of the folder that begins with a header, or can't be read.
    fn headers(
        &self,
    ) -> Result<impl Iterator<Item = Result<(PathBuf, SessionHeader), StoreError>>, StoreError>
    {
        let paths = entries(&self.folder)?.into_iter();
        let logs =
            paths.filter(|path| path.extension().is_some_and(|it| it == "jsonl" || it == DRAFT));
        Ok(logs.filter_map(|path| match with_reader(&path, GLANCE, |_, header| Ok(header)) {
            Err(_) if !path.exists() => None,
            read => read.map(|header| Some((path, header?))).transpose(),
        }))
    }

    fn page(&self, filter: &Filter) -> Result<Vec<SessionInfo>, StoreError> {
        // One bad file must not hide the rest. Opening it gives the error.
        let warn = |error: &StoreError| tracing::warn!(%error, "not listing a session");
        let headers = self.headers()?.filter_map(|read| read.inspect_err(warn).ok());
        let headers = headers.filter(|(path, header)| self.path(&header.id) == *path);
        Ok(filter.page(headers.map(|(_, header)| Arc::new(header)), |header| {
            let info = self.load_info(&header.id).inspect_err(warn).ok()?;
            // The id may have gone to someone else's session since its header was read.
            (info.header == header).then_some(info)
        }))
    }

    fn sweep(&self, matters: impl Fn(&SessionHeader) -> bool) -> Result<(), StoreError> {
        forks::sweep(&self.folder, |id| self.path(id), matters)
    }

    fn delete_file(&self, id: &SessionId) -> Result<(), StoreError> {
        let _links = self.lock_store().map_err(|error| open_error(id, &self.folder, error))?;
        let deleted = self.lock(id, false).and_then(|LockedFile { file: _lock, path, .. }| {
            fs::remove_file(path.with_extension(DRAFT)).ok();
            fs::remove_file(&path).and_then(|()| sync(&self.folder)).map_err(failed_at(&path))
        });
        if matches!(deleted, Ok(()) | Err(StoreError::NotFound(_)))
            && forks::is_involved(&self.path(id))
        {
            self.sweep(|origin| origin.id == *id)?;
        }
        deleted
    }

    fn erase_files(&self, owner: &Owner) -> Result<u64, StoreError> {
        let _links = match self.lock_store() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(0),
            lock => lock.map_err(failed_at(&self.folder))?,
        };
        let (mut erased, mut outcome) = (0, self.erase_values(owner));
        for read in self.headers()? {
            // A file that can't be read may be the owner's, so the erasure is not known to be whole.
            let removed = read.and_then(|(path, header)| {
                if header.owner.as_ref() == Some(owner) {
                    let lock = FileLock::try_new(&path, false).map_err(failed_at(&path))?;
                    let _lock = lock.ok_or(StoreError::Locked(header.id))?;
                    fs::remove_file(&path).map_err(failed_at(&path))?;
                    erased += 1;
                }
                Ok(())
            });
            outcome = outcome.and(removed);
        }
        sync(&self.folder).map_err(failed_at(&self.folder))?;
        self.sweep(|origin| origin.owner.as_ref() == Some(owner)).and(outcome).map(|()| erased)
    }
}

fn open_error(id: &SessionId, path: &Path, error: io::Error) -> StoreError {
    match error.kind() {
        ErrorKind::NotFound => StoreError::NotFound(id.clone()),
        _ => failed_at(path)(error),
    }
}

#[async_trait::async_trait]
impl SessionStore for JsonlStore {
    async fn create(&self, header: Arc<SessionHeader>) -> Result<Box<dyn LogWriter>, StoreError> {
        self.blocking(move |store| {
            store.start_file(store.claim(&header)?, &header, SessionState::Idle)
        })
        .await
    }

    async fn fork(
        &self,
        source: Arc<SessionHeader>,
        header: Arc<SessionHeader>,
        state: SessionState,
    ) -> Result<Box<dyn LogWriter>, StoreError> {
        let fork = move |store: &Self| {
            let _links =
                store.lock_store().map_err(|it| open_error(&source.id, &store.folder, it))?;
            store.load_info(&source.id)?.check_source(&source, &header)?;
            let locked = store.claim(&header)?;
            forks::link(&store.path(&source.id), &source, &locked.path, header.shared_len())?;
            store.start_file(locked, &header, state)
        };
        self.blocking(fork).await
    }

    async fn import(
        &self,
        header: Arc<SessionHeader>,
        records: Vec<Arc<Record>>,
        state: SessionState,
    ) -> Result<(), StoreError> {
        self.blocking(move |store| store.import_file(&header, &records, state)).await
    }

    async fn writer(&self, id: SessionId) -> Result<Box<dyn LogWriter>, StoreError> {
        let open = move |store: &Self| {
            let mut locked = store.lock(&id, false)?;
            let (info, end) = store.read_file(&id, GLANCE, |reader, header| reader.tail(header))?;
            (locked.end, locked.len) = (end, info.len);
            // What a dead writer left unsynced counts as durable from here on.
            locked.file.sync_data().map_err(failed_at(&locked.path))?;
            Ok(locked.into_writer(store.runtime.clone()))
        };
        self.blocking(open).await
    }

    async fn info(&self, id: SessionId) -> Result<SessionInfo, StoreError> {
        self.blocking(move |store| store.load_info(&id)).await
    }

    async fn read_from(
        &self,
        id: SessionId,
        from: u64,
        limit: usize,
    ) -> Result<Vec<Arc<Record>>, StoreError> {
        self.blocking(move |store| store.load_records(&id, from, limit, Contents::Drop)).await
    }

    async fn record(&self, id: SessionId, seq: u64) -> Result<Option<Arc<Record>>, StoreError> {
        self.blocking(move |store| Ok(store.load_records(&id, seq, 1, Contents::Keep)?.pop())).await
    }

    async fn read(&self, id: SessionId) -> Result<Log, StoreError> {
        self.blocking(move |store| store.load(&id)).await
    }

    async fn list(&self, filter: Filter) -> Result<Vec<SessionInfo>, StoreError> {
        self.blocking(move |store| store.page(&filter)).await
    }

    async fn delete(&self, id: SessionId) -> Result<(), StoreError> {
        self.blocking(move |store| store.delete_file(&id)).await
    }

    async fn erase(&self, owner: Owner) -> Result<u64, StoreError> {
        self.blocking(move |store| store.erase_files(&owner)).await
    }

    fn files(&self) -> Vec<PathBuf> {
        std::path::absolute(&self.folder).into_iter().collect()
    }
}
