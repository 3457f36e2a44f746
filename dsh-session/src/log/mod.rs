//! A log's records, and the state that is derived from them as they are appended.

mod account;
mod calls;
mod inbox;
mod rules;
mod turn;

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

pub use calls::OpenCall;
pub use inbox::{Inbox, Queued};
pub use rules::LogError;
pub(crate) use rules::{check_conversation, check_json};
pub use turn::{OpenTurn, SessionState};

use crate::event::{RequestContext, StepNumber, TurnRestart};
use crate::shared_list::SharedList;
use crate::store::TornRecord;
use crate::{CallId, History, LogEvent, Record, Request, RequestHeader, RequestId, SessionHeader};

/// A valid log: its records, and what follows from them. It is a value; a [`Session`](crate::Session)
/// is the writer of a stored one.
///
/// Nothing is ever scanned twice: each record updates the derived state as it is pushed.
pub struct Log {
    header: Arc<SessionHeader>,
    pub(crate) records: SharedList<Arc<Record>>,
    history: History,
    inbox: Inbox,
    request_header: Option<Arc<RequestHeader>>,
    request_context: Option<RequestContext>,
    /// The latest turn and its latest step, whether or not they are open.
    position: StepNumber,
    turn: Option<Box<OpenTurn>>,
    in_step: bool,
    open_calls: VecDeque<OpenCall>,
    /// Those that the tools of open calls have made.
    inner_calls: Vec<OpenCall>,
    /// The length of the history before the reply that made the open calls.
    settled: usize,
    /// The sequence number of the latest reply.
    replied_at: u64,
    pub(crate) torn: Option<Arc<TornRecord>>,
}

impl Log {
    /// A log with no records.
    pub fn new(header: impl Into<Arc<SessionHeader>>) -> Self {
        Self {
            header: header.into(),
            records: SharedList::default(),
            history: History::new(),
            inbox: Inbox::default(),
            request_header: None,
            request_context: None,
            position: StepNumber { turn: 0, step: 0 },
            turn: None,
            in_step: false,
            open_calls: VecDeque::new(),
            inner_calls: Vec::new(),
            settled: 0,
            replied_at: 0,
            torn: None,
        }
    }

    /// Adds the next record.
    ///
    /// # Errors
    /// If it is out of sequence or breaks a rule of the log, which then stays as it was.
    pub fn push(&mut self, record: impl Into<Arc<Record>>) -> Result<(), LogError> {
        let record = record.into();
        self.check(&record)?;
        self.apply(&record);
        self.records.push(record);
        Ok(())
    }

    fn apply(&mut self, record: &Arc<Record>) {
        let event = &record.event;
        self.inbox.apply(event);
        self.history.apply(event);
        if let Some(turn) = &mut self.turn {
            turn.apply(record, &self.history);
        }
        match event {
            LogEvent::TurnStart(start) => {
                self.position = StepNumber { turn: start.turn, step: 0 };
                let (loop_name, loop_version) = (start.loop_name.clone(), start.loop_version);
                let prompt = start.prompt.as_ref().and_then(|id| self.inbox.get(id)).cloned();
                let base = (record.seq, self.history.clone());
                let turn = OpenTurn::new(TurnRestart { loop_name, loop_version }, prompt, base);
                self.turn = Some(Box::new(turn));
            }
            LogEvent::TurnEnd(_) => self.turn = None,
            LogEvent::StepStart(step) => (self.position, self.in_step) = (step.number(), true),
            LogEvent::StepEnd(_) => self.in_step = false,
            LogEvent::RequestHeader(change) => self.request_header = Some(change.header.clone()),
            LogEvent::RequestContext(context) => self.request_context = Some(context.clone()),
            LogEvent::AssistantMessage(reply) => {
                self.replied_at = record.seq;
                self.open_calls.extend(reply.tool_calls().map(OpenCall::new));
            }
            _ => self.apply_to_calls(record),
        }
        if self.open_calls.is_empty() {
            self.settled = self.history.len();
        }
    }

    /// The log as it was when it had `len` records. It shares them, and takes constant time if that is
    /// all of them; otherwise it goes through them once.
    pub fn prefix(&self, len: u64) -> Option<Self> {
        if len == self.len() {
            return Some(self.clone());
        }
        let mut then = Self::new(self.header.clone());
        for seq in 0..len {
            let record = self.get(seq)?;
            then.apply(record);
            then.records.push(record.clone());
        }
        Some(then)
    }

    /// The same events under another header, such as to import them with a new id or a preset.
    #[must_use]
    pub fn with_header(self, header: impl Into<Arc<SessionHeader>>) -> Self {
        Self { header: header.into(), torn: None, ..self }
    }

    /// Whether it has open calls that the session which it was forked from has too.
    pub(crate) fn has_inherited_calls(&self) -> bool {
        !self.open_calls.is_empty() && self.replied_at < self.header.shared_len()
    }

    /// The half-written last record that was left out when this log was read, if there was one.
    pub fn torn(&self) -> Option<&TornRecord> {
        self.torn.as_deref()
    }

    /// The session's fixed header.
    pub fn header(&self) -> &Arc<SessionHeader> {
        &self.header
    }

    /// How many records it has, which is also the next sequence number.
    pub fn len(&self) -> u64 {
        self.records.len() as u64
    }

    /// Whether it has no records.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The record with this sequence number.
    pub fn get(&self, seq: u64) -> Option<&Arc<Record>> {
        self.records.get(usize::try_from(seq).ok()?)
    }

    /// All records, in order.
    pub fn records(&self) -> impl DoubleEndedIterator<Item = &Arc<Record>> {
        self.records_from(0)
    }

    /// The records from `seq` on.
    pub fn records_from(&self, seq: u64) -> impl DoubleEndedIterator<Item = &Arc<Record>> {
        self.records.range(usize::try_from(seq).unwrap_or(usize::MAX)..usize::MAX)
    }

    /// The messages that the model sees.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// How many messages of the history come before the reply whose calls are open, if one is.
    pub fn settled_len(&self) -> usize {
        self.settled
    }

    /// The input that has not entered the history.
    pub fn inbox(&self) -> &Inbox {
        &self.inbox
    }

    /// The latest `request/header`.
    pub fn request_header(&self) -> Option<&Arc<RequestHeader>> {
        self.request_header.as_ref()
    }

    /// The latest `request/context`.
    pub fn request_context(&self) -> Option<&RequestContext> {
        self.request_context.as_ref()
    }

    /// The latest turn and its latest step, open or not. Either is 0 before the first.
    pub fn position(&self) -> StepNumber {
        self.position
    }

    /// Whether the latest step has yet to end.
    pub fn in_step(&self) -> bool {
        self.in_step
    }

    /// The model's calls that have no result yet, in its order.
    pub fn open_calls(&self) -> impl ExactSizeIterator<Item = &OpenCall> {
        self.open_calls.iter()
    }

    /// The call with this id, the model's or an inner one, if it has no result yet.
    pub fn open_call(&self, id: &CallId) -> Option<&OpenCall> {
        self.all_calls().find(|open| open.call.id == *id)
    }

    /// The request that the history and the latest header make now.
    ///
    /// # Errors
    /// If no header is logged, or a call has no result.
    pub fn next_request(&self) -> Result<Request, LogError> {
        self.check_no_open_call("a request")?;
        let header = self.request_header.clone();
        let header = header.ok_or_else(|| LogError::new("a request", "no header is logged yet"))?;
        let (session, id) = (self.header.id.clone(), RequestId::Step(self.len()));
        Ok(Request { session, id, header, history: self.history.clone(), extra: Vec::new() })
    }

    /// The request of the newest record, if that is a `request/side`.
    pub(crate) fn last_side_request(&self) -> Option<Request> {
        let record = self.records().next_back()?;
        let LogEvent::SideRequest(side) = &record.event else { return None };
        Some(Request {
            session: self.header.id.clone(),
            id: RequestId::Side(record.seq),
            header: side.header.clone(),
            history: self.history.part(side.history.clone()),
            extra: side.extra.clone(),
        })
    }

    /// Rebuilds a past request from the records alone, in time proportional to the log.
    pub fn request(&self, id: RequestId) -> Option<Request> {
        let len = match id {
            RequestId::Step(len) => len,
            RequestId::Side(seq) => seq.checked_add(1)?,
        };
        let then = self.prefix(len)?;
        match id {
            RequestId::Step(_) => then.next_request().ok(),
            RequestId::Side(_) => then.last_side_request(),
        }
    }

    /// Whether `request` is what this log would send now, or a side request that it has logged.
    /// It takes constant time.
    pub fn vouches_for(&self, request: &Request) -> bool {
        let same_header = |header: &Arc<RequestHeader>| Arc::ptr_eq(header, &request.header);
        request.history.is_from_same_log(&self.history)
            && match request.id {
                RequestId::Side(_) => true,
                RequestId::Step(_) => {
                    self.history.continues(&request.history)
                        && request.history.len() == self.history.len()
                        && self.request_header.as_ref().is_some_and(same_header)
                }
            }
    }
}

/// A snapshot that shares the records, and can grow on its own.
impl Clone for Log {
    fn clone(&self) -> Self {
        Self {
            header: self.header.clone(),
            records: self.records.clone(),
            history: self.history.branch(),
            inbox: self.inbox.clone(),
            request_header: self.request_header.clone(),
            request_context: self.request_context.clone(),
            turn: self.turn.clone(),
            open_calls: self.open_calls.clone(),
            inner_calls: self.inner_calls.clone(),
            torn: self.torn.clone(),
            ..*self
        }
    }
}

impl fmt::Debug for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Log").field("id", &self.header.id).field("len", &self.len()).finish()
    }
}
