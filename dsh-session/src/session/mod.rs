//! The one writer of a log.

mod transaction;
mod writing;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::UNIX_EPOCH;

use cordis::{Context, Runtime};
use parking_lot::Mutex;

pub use transaction::Transaction;
pub use writing::Hold;

use crate::event::{AssistantChunk, Attachment};
use crate::history::Folds;
use crate::store::{LogWriter, StoreError};
use crate::{History, Log, LogError, LogEvent, Record, SessionHeader, SessionId, Sessions};

/// An open session: the one writer of its log. Clones share it.
///
/// Appending is synchronous and in memory; [`flush`](Self::flush) makes it durable.
///
/// While its turn is [parked](Log::is_parked), a session gives up its writer, so that any process can
/// take the turn further. It then takes appends only under a [`Hold`].
#[derive(Clone)]
pub struct Session(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    header: Arc<SessionHeader>,
    ctx: Context,
    sessions: Sessions,
    pub(crate) state: Mutex<State>,
    pub(crate) changed: event_listener::Event,
    writer: async_lock::Mutex<Option<Box<dyn LogWriter>>>,
    synced: AtomicU64,
    projections: Folds,
}

pub(crate) struct State {
    pub(crate) log: Log,
    /// Deltas that followers can already see, and that will be the next `assistant/chunk`.
    pub(crate) pack: Option<AssistantChunk>,
    pub(crate) closed: bool,
    /// The writer is given up, so the store may have more than `log`.
    released: bool,
    /// Another writer has taken the session.
    fenced: bool,
    holds: usize,
    /// A follower waits for a record, or also for a delta.
    pub(crate) records_awaited: bool,
    pub(crate) deltas_awaited: bool,
    /// Whether this writer has logged a request header yet.
    has_header: bool,
    announced: u64,
    /// One thread at a time announces, which keeps the records in order.
    announcing: bool,
}

/// `session/event`: a record was appended. It may not be durable yet.
///
/// It is emitted in the scope that the session was opened in, in the order of the log.
#[derive(Debug, Clone, cordis::Event)]
#[event(name = "session/event")]
#[non_exhaustive]
pub struct Appended {
    /// The session.
    pub session: Session,
    /// The record.
    pub record: Arc<Record>,
}

/// A plugin's state, as a fold over the log. It is therefore restored on resume, with no other store.
///
/// ```
/// use dsh_session::{CustomEvent, LogEvent, Projection, Record, Session};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Scored(u32);
///
/// impl CustomEvent for Scored {
///     const TYPE: &'static str = "quiz/scored";
/// }
///
/// #[derive(Default)]
/// struct Total(u32);
///
/// impl Projection for Total {
///     fn apply(&mut self, record: &Record) {
///         if let Some(Ok(Scored(points))) = record.event.decode() {
///             self.0 += points;
///         }
///     }
/// }
///
/// fn score(session: &Session, points: u32) -> cordis::Result<u32> {
///     session.append(LogEvent::custom(&Scored(points))?)?;
///     Ok(session.project(|total: &Total| total.0))
/// }
/// ```
pub trait Projection: Default + Send + 'static {
    /// Takes the next record into account.
    fn apply(&mut self, record: &Record);
}

pub(crate) fn unix_millis(runtime: &dyn Runtime) -> u64 {
    let since = runtime.now().duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_millis().try_into().unwrap_or(u64::MAX)
}

impl Session {
    pub(crate) fn new(
        ctx: Context,
        sessions: Sessions,
        log: Log,
        writer: Box<dyn LogWriter>,
    ) -> Self {
        let (header, len) = (log.header().clone(), log.len());
        Self(Arc::new(Shared {
            header,
            ctx,
            sessions,
            state: Mutex::new(State {
                log,
                pack: None,
                closed: false,
                released: false,
                fenced: false,
                holds: 0,
                records_awaited: false,
                deltas_awaited: false,
                has_header: false,
                announced: len,
                announcing: false,
            }),
            changed: event_listener::Event::new(),
            writer: async_lock::Mutex::new(Some(writer)),
            synced: AtomicU64::new(len),
            projections: Folds::default(),
        }))
    }

    /// Its id.
    pub fn id(&self) -> &SessionId {
        &self.0.header.id
    }

    /// Its fixed header.
    pub fn header(&self) -> &SessionHeader {
        &self.0.header
    }

    /// The messages that the model sees, as of now.
    pub fn history(&self) -> History {
        self.read(|log| log.history().clone())
    }

    /// A snapshot of the whole log, which shares its records.
    pub fn log(&self) -> Log {
        self.read(Log::clone)
    }

    /// Looks at the log under its lock. `read` must not use the session.
    pub fn read<R>(&self, read: impl FnOnce(&Log) -> R) -> R {
        read(&self.0.state.lock().log)
    }

    /// Brings the projection `P` up to date, at the cost of the new records only, and reads it.
    pub fn project<P: Projection, R>(&self, read: impl FnOnce(&P) -> R) -> R {
        let records = self.read(|log| log.records.clone());
        self.0.projections.advance("", records.len(), |projection: &mut P, seen| {
            records.range(seen..usize::MAX).for_each(|record| projection.apply(record));
            read(projection)
        })
    }

    /// Checks `event`, appends it, and announces it as [`Appended`].
    ///
    /// # Errors
    /// If it breaks a rule of the log, or the session is closed. Nothing has changed.
    pub fn append(&self, event: impl Into<LogEvent>) -> Result<Arc<Record>, LogError> {
        let event = event.into();
        self.transact(|log| log.append(event))
    }

    /// Reads and appends with no other writer in between. `work` must not use the session, and its
    /// appends stand even if a later one is refused. They are announced when it returns.
    pub fn transact<R>(&self, work: impl FnOnce(&mut Transaction<'_>) -> R) -> R {
        let mut state = self.0.state.lock();
        let mut transaction = Transaction { state: &mut state, ctx: &self.0.ctx, streamed: false };
        let before = transaction.len();
        let result = work(&mut transaction);
        let streamed = transaction.streamed;
        let appended = state.log.len() > before;

        let wake = appended && state.records_awaited || streamed && state.deltas_awaited;
        if wake {
            (state.records_awaited, state.deltas_awaited) = (false, false);
        }
        let ours = appended && !state.announcing;
        state.announcing |= ours && self.0.ctx.has_listeners::<Appended>();
        if !state.announcing {
            state.announced = state.log.len();
        }
        let announce = ours && state.announcing;
        drop(state);
        if wake {
            self.0.changed.notify(usize::MAX);
        }
        if announce {
            self.announce();
        }
        result
    }

    fn announce(&self) {
        loop {
            let mut state = self.0.state.lock();
            let Some(record) = state.log.get(state.announced).cloned() else {
                return state.announcing = false;
            };
            state.announced += 1;
            drop(state);
            self.0.ctx.emit(&Appended { session: self.clone(), record });
        }
    }

    /// The [`Attachment`] with this sequence number, with its content.
    ///
    /// # Errors
    /// If that event is no attachment, or the store fails.
    pub async fn attachment(&self, seq: u64) -> Result<Attachment, StoreError> {
        if let Some(record) = self.read(|log| log.get(seq).cloned())
            && let LogEvent::Attachment(attachment) = &record.event
            && attachment.content.is_some()
        {
            return Ok(Attachment::clone(attachment));
        }
        self.0.sessions.attachment(&self.0.ctx, self.id(), seq).await
    }

    /// The whole log with the content of its attachments, ready for [`Log::write_jsonl`].
    ///
    /// # Errors
    /// If the store fails.
    pub async fn export(&self) -> Result<Log, StoreError> {
        self.0.sessions.with_contents(&self.0.ctx, self.log()).await
    }

    /// Like [`Sessions::fork`], and shares the events in memory too. A fork of all of them takes
    /// constant time.
    ///
    /// # Errors
    /// Those of [`Sessions::fork`].
    pub async fn fork(
        &self,
        ctx: &Context,
        last: Option<u64>,
        header: SessionHeader,
    ) -> Result<Self, StoreError> {
        self.refresh().await?;
        let log = self.log();
        self.flush_to(log.len()).await?;
        self.0.sessions.fork_log(ctx, &log, last, header).await
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Session").field(self.id()).finish()
    }
}
