//! The store seam, and the two stores that need no database.

mod file_lock;
mod jsonl;
mod listing;
mod memory;
mod storage;

use std::sync::Arc;

pub use file_lock::FileLock;
pub use jsonl::JsonlStore;
pub use listing::{Cursor, Filter, Page, SessionInfo};
pub use memory::MemoryStore;
pub use storage::{Domain, Storage};

use crate::{
    ErrorCode, Failure, Log, LogError, Owner, Record, SessionHeader, SessionId, SessionState,
};

/// How many records are asked of a store at once.
pub(crate) const PAGE: usize = 4096;

/// Keeps sessions. Put `#[cordis::service]` on an `impl`, register the store with
/// [`Sessions::register_store`](crate::Sessions::register_store), and test it with
/// `testing::check_store`.
///
/// A method that names a session fails with [`StoreError::NotFound`] if there is none. Only
/// [`writer`](Self::writer), [`delete`](Self::delete) and [`erase`](Self::erase) mind its writer.
#[async_trait::async_trait]
pub trait SessionStore: Storage {
    /// Stores a session with no records, and returns its writer. Of two calls with one id, one
    /// fails with [`StoreError::Exists`].
    async fn create(&self, header: Arc<SessionHeader>) -> Result<Box<dyn LogWriter>, StoreError>;

    /// Like [`create`](Self::create), for a session whose first
    /// [`shared_len`](SessionHeader::shared_len) records are those of `source`, and leave it in `state`.
    /// If the session with that id now has another header, it is not found.
    async fn fork(
        &self,
        source: Arc<SessionHeader>,
        header: Arc<SessionHeader>,
        state: SessionState,
    ) -> Result<Box<dyn LogWriter>, StoreError>;

    /// Stores a session with `records`, which leave it in `state`. A crash leaves all of it or none.
    async fn import(
        &self,
        header: Arc<SessionHeader>,
        records: Vec<Arc<Record>>,
        state: SessionState,
    ) -> Result<(), StoreError>;

    /// Becomes a session's writer. While another lives, in any process, it fails with
    /// [`StoreError::Locked`].
    async fn writer(&self, id: SessionId) -> Result<Box<dyn LogWriter>, StoreError>;

    /// What is known of a session without reading its log.
    async fn info(&self, id: SessionId) -> Result<SessionInfo, StoreError>;

    /// Up to `limit` records from the one numbered `from`, each
    /// [without its content](Record::without_content).
    async fn read_from(
        &self,
        id: SessionId,
        from: u64,
        limit: usize,
    ) -> Result<Vec<Arc<Record>>, StoreError>;

    /// One record, with its content.
    async fn record(&self, id: SessionId, seq: u64) -> Result<Option<Arc<Record>>, StoreError>;

    /// A whole log, as [`read_from`](Self::read_from) gives it.
    async fn read(&self, id: SessionId) -> Result<Log, StoreError> {
        let SessionInfo { header, len, .. } = self.info(id.clone()).await?;
        let mut log = Log::new(header);
        while log.len() < len {
            let records = self.read_from(id.clone(), log.len(), PAGE).await?;
            if records.is_empty() {
                return Err(StoreError::damaged_event(&id, log.len(), "it is missing"));
            }
            for record in records {
                log.push(record).map_err(|why| StoreError::damaged_event(&id, log.len(), why))?;
            }
        }
        // The id may have gone to a new session between two pages.
        let same = self.info(id.clone()).await?.header == *log.header();
        same.then_some(log).ok_or(StoreError::NotFound(id))
    }

    /// Up to `filter.limit` sessions that pass `filter`, in descending order of their
    /// [cursors](SessionInfo::cursor).
    async fn list(&self, filter: Filter) -> Result<Vec<SessionInfo>, StoreError>;

    /// Removes a session that has no writer, and every record that no other session has.
    async fn delete(&self, id: SessionId) -> Result<(), StoreError>;

    /// Deletes every session and every [domain](Domain) of `owner`, and returns how many sessions there
    /// were. If one has a writer, it deletes the rest and fails with [`StoreError::Locked`].
    async fn erase(&self, owner: Owner) -> Result<u64, StoreError>;

    /// The absolute paths of its files and folders on this machine, which a sandbox hides from agents.
    fn files(&self) -> Vec<std::path::PathBuf> {
        Vec::new()
    }
}

/// The right to append to one session. Dropping it gives that right up, though maybe not at once.
#[async_trait::async_trait]
pub trait LogWriter: Send + 'static {
    /// Appends consecutive records that leave the session in `state`, and returns once they are durable.
    ///
    /// After an error or a dropped future, the next call begins with the same record again. Those
    /// that are stored already must be skipped.
    async fn append(
        &mut self,
        records: Vec<Arc<Record>>,
        state: SessionState,
    ) -> Result<(), StoreError>;

    /// Gives the right up, and returns once another writer can have it.
    async fn close(self: Box<Self>) {}
}

/// A half-written last record, such as a power cut leaves. It was never acknowledged.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{place}: the last record is torn, so its {bytes} bytes are left out")]
#[non_exhaustive]
pub struct TornRecord {
    /// Where, such as a file and a line.
    pub place: String,
    /// How much of it there is.
    pub bytes: u64,
}

/// Why a store could not do what was asked.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// No store is registered.
    #[error("no session store is registered; mount one, such as `memory_store` or `jsonl_store`")]
    NoStore,
    /// The id is taken.
    #[error("the session `{0}` exists already; open it, or choose another id")]
    Exists(SessionId),
    /// No session has the id.
    #[error("there is no session `{0}` in this store")]
    NotFound(SessionId),
    /// The session has another writer.
    #[error("the session `{0}` is open elsewhere; close it there, or wait for that process to end")]
    Locked(SessionId),
    /// This writer went quiet for too long, and another has taken its place.
    #[error("another process has taken over the session `{0}`, or deleted it; open it again")]
    Fenced(SessionId),
    /// The event is no attachment.
    #[error("the session `{session}` has no attachment at event {seq}")]
    NoAttachment {
        /// The session.
        session: SessionId,
        /// The number asked for.
        seq: u64,
    },
    /// This writer has closed the session.
    #[error("the session `{0}` was closed before its last events could be stored")]
    Closed(SessionId),
    /// What is stored is not a valid log. It is left as it is.
    #[error("{place}: {why}; it was left as it is, so restore it from a backup or mend it")]
    Damaged {
        /// Where, such as a file and a line.
        place: String,
        /// What is wrong.
        why: String,
    },
    /// A newer version wrote the session.
    #[error("{place} has format version {version}, which is newer than this program; upgrade it")]
    NewerFormat {
        /// Where the session is.
        place: String,
        /// Its format's version.
        version: u64,
    },
    /// What was to be stored breaks a rule of the log.
    #[error(transparent)]
    Refused(#[from] LogError),
    /// The disk or the database failed.
    #[error("the session store failed: {0}")]
    Other(cordis::Error),
}

impl StoreError {
    /// Wraps a failure of the disk or the database.
    pub fn other(error: impl Into<cordis::Error>) -> Self {
        Self::Other(error.into())
    }

    /// [`Damaged`](Self::Damaged), at the event `seq` of a session.
    pub fn damaged_event(id: &SessionId, seq: u64, why: impl std::fmt::Display) -> Self {
        Self::Damaged { place: format!("event {seq} of the session `{id}`"), why: why.to_string() }
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::new(ErrorCode::Store, error)
    }
}
