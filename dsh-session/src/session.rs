//! The one writer of a log.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::UNIX_EPOCH;

use cordis::{Context, Runtime};
use parking_lot::Mutex;

use crate::event::{
    AssistantChunk, DeltaKind, EndReason, HeaderChange, HeaderReason, SideRequest, TurnEnd,
};
use crate::history::Folds;
use crate::store::{LogWriter, StoreError};
use crate::{
    History, Log, LogError, LogEvent, Message, Record, Request, RequestHeader, RequestId,
    SessionHeader, SessionId,
};

/// Deltas are logged once this many bytes of them have gathered.
const PACK_BYTES: usize = 16 * 1024;

/// An open session: the one writer of its log. Clones share it.
///
/// Appending is synchronous and in memory; [`flush`](Self::flush) makes it durable.
#[derive(Clone)]
pub struct Session(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    header: Arc<SessionHeader>,
    ctx: Context,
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
    pub(crate) fn new(ctx: Context, log: Log, writer: Box<dyn LogWriter>) -> Self {
        let (header, len) = (log.header().clone(), log.len());
        Self(Arc::new(Shared {
            header,
            ctx,
            state: Mutex::new(State {
                log,
                pack: None,
                closed: false,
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

    /// How many records the store has made durable.
    pub fn synced(&self) -> u64 {
        self.0.synced.load(SeqCst)
    }

    /// Makes all records so far durable. It is safe to drop the future, and to call it again after
    /// an error.
    ///
    /// # Errors
    /// If the store fails. The records stay in memory, and the next flush writes them.
    pub async fn flush(&self) -> Result<(), StoreError> {
        self.flush_to(self.read(Log::len)).await
    }

    /// Like [`flush`](Self::flush), but content once the first `len` records are durable.
    ///
    /// # Errors
    /// Those of [`flush`](Self::flush).
    pub async fn flush_to(&self, len: u64) -> Result<(), StoreError> {
        if self.synced() >= len {
            return Ok(());
        }
        let mut writer = self.0.writer.lock().await;
        let from = self.synced();
        let records: Vec<_> = self.read(|log| log.records_from(from).cloned().collect());
        if from < len && !records.is_empty() {
            let to = from + records.len() as u64;
            let closed = || StoreError::Closed(self.id().clone());
            writer.as_mut().ok_or_else(closed)?.append(records).await?;
            self.0.synced.store(to, SeqCst);
        }
        Ok(())
    }

    /// Refuses further appends, flushes, and lets another writer open the session.
    ///
    /// # Errors
    /// If the flush fails. The writer is released all the same.
    pub async fn close(&self) -> Result<(), StoreError> {
        self.0.state.lock().closed = true;
        self.0.changed.notify(usize::MAX);
        let flushed = self.flush().await;
        self.0.writer.lock().await.take();
        flushed
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Session").field(self.id()).finish()
    }
}

/// Sole access to a session's [`Log`], which it dereferences to. See [`Session::transact`].
pub struct Transaction<'a> {
    state: &'a mut State,
    ctx: &'a Context,
    streamed: bool,
}

impl Deref for Transaction<'_> {
    type Target = Log;

    fn deref(&self) -> &Log {
        &self.state.log
    }
}

impl fmt::Debug for Transaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Transaction").field(&**self).finish()
    }
}

impl Transaction<'_> {
    /// Checks `event` and appends it. A message with no id gets one.
    ///
    /// # Errors
    /// If it breaks a rule of the log, or the session is closed. Nothing has changed.
    pub fn append(&mut self, event: impl Into<LogEvent>) -> Result<Arc<Record>, LogError> {
        use LogEvent::{AssistantChunk, AssistantMessage, RequestError, StepEnd};
        let mut event = event.into();
        if self.state.closed {
            return Err(LogError::refusing(&event, "the session is closed"));
        }
        if matches!(event, AssistantChunk(_) | AssistantMessage(_) | RequestError(_) | StepEnd(_))
            && self.state.pack.is_some()
        {
            // The deltas go first, but only if the event will follow them.
            self.check_next(&event)?;
            self.state.pack.take().map(|pack| self.append(AssistantChunk(pack))).transpose()?;
        }
        let seq = self.len();
        if let Some(message) =
            message_of(&mut event).filter(|message| message.id.as_str().is_empty())
        {
            Arc::make_mut(message).id = format!("m{seq}").into();
        }
        if let LogEvent::HistoryEdit(edit) = &mut event {
            let new =
                edit.replacements.iter_mut().flat_map(|replacement| &mut replacement.messages);
            for (index, message) in
                new.enumerate().filter(|(_, message)| message.id.as_str().is_empty())
            {
                Arc::make_mut(message).id = format!("m{seq}.{index}").into();
            }
        }
        let record = Arc::new(Record { seq, time: unix_millis(&**self.ctx.runtime()), event });
        self.state.log.push(record.clone())?;
        Ok(record)
    }

    /// Shows one delta of the step's reply to followers now, and logs it later, packed with its
    /// neighbours.
    ///
    /// # Errors
    /// If no step is open.
    pub fn stream(
        &mut self,
        request: RequestId,
        kind: DeltaKind,
        text: &str,
    ) -> Result<(), LogError> {
        let refuse = |why| LogError::new("a delta", why);
        let len = u32::try_from(text.len()).map_err(|_| refuse("it is too long"))?;
        if !self.in_step() || self.state.closed {
            return Err(refuse("no step is open"));
        }
        let ended = |pack: &mut AssistantChunk| {
            (pack.request, pack.kind) != (request, kind) || pack.text.len() >= PACK_BYTES
        };
        if let Some(pack) = self.state.pack.take_if(ended) {
            self.append(LogEvent::AssistantChunk(pack))?;
        }
        let pack = self.state.pack.get_or_insert_with(|| AssistantChunk {
            request,
            kind,
            text: String::new(),
            lengths: Vec::new(),
        });
        pack.text.push_str(text);
        pack.lengths.push(len);
        self.streamed = true;
        Ok(())
    }

    /// Makes `header` that of the next requests. It is logged if it differs from the last one, or
    /// is the first since the session was opened.
    ///
    /// # Errors
    /// If the log refuses it.
    pub fn set_header(&mut self, header: RequestHeader) -> Result<(), LogError> {
        let reason = match self.request_header() {
            None => HeaderReason::Initial,
            Some(_) if !self.state.has_header => HeaderReason::Resume,
            Some(last) if **last == header => return Ok(()),
            Some(_) => HeaderReason::Change,
        };
        self.append(LogEvent::RequestHeader(HeaderChange { header: Arc::new(header), reason }))?;
        self.state.has_header = true;
        Ok(())
    }

    /// Logs a request beside the conversation, and returns it.
    ///
    /// # Errors
    /// If its range is out of bounds, or it would hold a call without its result.
    pub fn side_request(&mut self, side: SideRequest) -> Result<Request, LogError> {
        self.append(LogEvent::SideRequest(side))?;
        self.last_side_request().ok_or_else(|| LogError::new("a side request", "it was not logged"))
    }

    /// Ends the open step, if there is one. Each call without a result gets an error that says
    /// whether it may have run.
    ///
    /// # Errors
    /// If the session is closed.
    pub fn end_step(&mut self) -> Result<(), LogError> {
        while let Some(outcome) = { self.open_calls().next().map(crate::OpenCall::abandoned) } {
            self.append(LogEvent::ToolResult(outcome.into()))?;
        }
        if self.in_step() {
            self.append(LogEvent::StepEnd(self.position()))?;
        }
        Ok(())
    }

    /// Ends the open step and the open turn, if there are any.
    ///
    /// # Errors
    /// If the session is closed.
    pub fn end_turn(&mut self, reason: EndReason) -> Result<(), LogError> {
        self.end_step()?;
        if self.in_turn() {
            self.append(LogEvent::TurnEnd(TurnEnd { turn: self.position().turn, reason }))?;
        }
        Ok(())
    }
}

fn message_of(event: &mut LogEvent) -> Option<&mut Arc<Message>> {
    match event {
        LogEvent::UserMessage(message) => Some(message),
        LogEvent::AssistantMessage(reply) | LogEvent::SideReply(reply) => Some(&mut reply.message),
        LogEvent::ToolResult(result) => Some(&mut result.message),
        LogEvent::InboxAdded(added) => Some(&mut added.message),
        _ => None,
    }
}
