use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use cordis::Context;

use super::{State, unix_millis};
use crate::event::{
    AssistantChunk, DeltaKind, EndReason, HeaderChange, HeaderReason, InboxAdded, Queue,
    SideRequest, ToolOutcome, TurnEnd,
};
use crate::{Log, LogError, LogEvent, Message, Record, Request, RequestHeader, RequestId};

/// Deltas are logged once this many bytes of them have gathered.
const PACK_BYTES: usize = 16 * 1024;

/// Sole access to a session's [`Log`], which it dereferences to. See [`Session::transact`](super::Session::transact).
pub struct Transaction<'a> {
    pub(super) state: &'a mut State,
    pub(super) ctx: &'a Context,
    pub(super) streamed: bool,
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
    /// Whether the session is its log's writer, and so has all of it. See
    /// [`Session::hold`](super::Session::hold).
    pub fn is_writer(&self) -> bool {
        !self.state.released
    }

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
        if self.state.released {
            let why = "the session gave up its writer when its turn parked; `hold` it first";
            return Err(LogError::refusing(&event, why));
        }
        if matches!(&event, LogEvent::Attachment(attachment) if attachment.content.is_none()) {
            return Err(LogError::refusing(&event, "it has no content"));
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

    /// Logs `outcome` as the result of the first open call, and its context as input for the next step.
    ///
    /// # Errors
    /// If the log refuses either.
    pub fn commit_outcome(&mut self, mut outcome: ToolOutcome) -> Result<Arc<Record>, LogError> {
        for (index, mut message) in std::mem::take(&mut outcome.context).into_iter().enumerate() {
            // A crash may have left the context without the result.
            message.id = format!("c{index}.{}", outcome.call).into();
            if self.inbox().get(&message.id).is_none() {
                let (message, values) = (Arc::new(message), Arc::default());
                let added = InboxAdded { queue: Queue::NextStep, wakes: false, message, values };
                self.append(LogEvent::InboxAdded(added))?;
            }
        }
        self.append(LogEvent::ToolResult(outcome.into()))
    }

    /// Gives each open call its logged outcome, or else an error that says whether it may have run.
    ///
    /// # Errors
    /// If the session is closed.
    pub fn abandon_calls(&mut self) -> Result<(), LogError> {
        while let Some(outcome) = { self.open_calls().next().map(|open| self.abandoned(open)) } {
            self.commit_outcome(outcome)?;
        }
        Ok(())
    }

    /// Ends the open step, if there is one, and [abandons](Self::abandon_calls) its calls.
    ///
    /// # Errors
    /// If the session is closed.
    pub fn end_step(&mut self) -> Result<(), LogError> {
        self.abandon_calls()?;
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
