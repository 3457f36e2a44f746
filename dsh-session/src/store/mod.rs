//! The store seam, and the two stores that need no database.

mod export;
mod jsonl;
mod jsonl_format;
mod memory;

use std::sync::Arc;

pub use jsonl::JsonlStore;
pub use memory::MemoryStore;

use crate::{ErrorCode, Failure, Log, LogError, Owner, Record, SessionHeader, SessionId};

/// Keeps sessions. Put `#[cordis::service]` on an `impl`, and register the store with
/// [`Sessions::register_store`](crate::Sessions::register_store).
#[async_trait::async_trait]
pub trait SessionStore: Send + Sync + 'static {
    /// Stores a session with no records, and returns its writer. Of two calls with one id, one
    /// fails with [`StoreError::Exists`].
    async fn create(&self, header: Arc<SessionHeader>) -> Result<Box<dyn LogWriter>, StoreError>;

    /// Loads a session and becomes its writer. While another writer lives, in any process, it fails
    /// with [`StoreError::Locked`].
    async fn open(&self, id: SessionId) -> Result<(Log, Box<dyn LogWriter>), StoreError>;

    /// Loads a session without changing anything or waiting for its writer.
    async fn read(&self, id: SessionId) -> Result<Log, StoreError>;

    /// A session's header alone.
    async fn header(&self, id: SessionId) -> Result<Arc<SessionHeader>, StoreError>;

    /// The headers that pass `filter`, in any order.
    async fn list(&self, filter: Filter) -> Result<Vec<Arc<SessionHeader>>, StoreError>;

    /// Removes a session that has no writer.
    async fn delete(&self, id: SessionId) -> Result<(), StoreError>;
}

/// The right to append to one session. Dropping it gives that right up.
#[async_trait::async_trait]
pub trait LogWriter: Send {
    /// Appends consecutive records, and returns once they are durable.
    ///
    /// After an error or a dropped future, the next call begins with the same record again. Those
    /// that are stored already must be skipped.
    async fn append(&mut self, records: Vec<Arc<Record>>) -> Result<(), StoreError>;
}

/// Which sessions to list.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Filter {
    owner: Option<Owner>,
}

impl Filter {
    /// Every session, of any owner or none.
    pub fn all() -> Self {
        Self { owner: None }
    }

    /// The sessions of `owner`.
    pub fn owned_by(owner: impl Into<Owner>) -> Self {
        Self { owner: Some(owner.into()) }
    }

    /// The owner asked for, if one is.
    pub fn owner(&self) -> Option<&Owner> {
        self.owner.as_ref()
    }

    /// Whether a session passes.
    pub fn matches(&self, header: &SessionHeader) -> bool {
        self.owner.is_none() || self.owner == header.owner
    }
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
    /// This writer has closed the session.
    #[error("the session `{0}` was closed before its last events could be stored")]
    Closed(SessionId),
    /// What is stored is not a valid log. It is left as it is.
    #[error("{place}: {why}; it was left as it is, so restore it from a backup or mend that line")]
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
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::new(ErrorCode::Store, error)
    }
}
