//! The events of a log.
//!
//! A *step* is one model request and the tool calls it asks for; a *turn* is zero or more steps.
//! Only `user/message`, `assistant/message` and `tool/result` add to the [`History`](crate::History),
//! and only `history/replace` changes it.

mod ask;
mod attachment;
mod history;
mod inbox;
mod memo;
mod model;
mod tool;
mod turn;

use std::sync::Arc;

use serde::de::{DeserializeOwned, Deserializer};
use serde::ser::SerializeStruct;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use ask::{Answer, Answered, Ask, AskKind};
pub use attachment::{Attachment, Content};
pub use history::{HistoryEdit, Replacement};
pub use inbox::{
    InboxAdded, InboxClaimed, InboxRemoved, InboxReplaced, PromptValues, Queue, Removal,
};
pub use memo::{Memo, MemoKind, Place};
pub use model::{
    AssistantChunk, DeltaKind, Finish, HeaderChange, HeaderReason, Reply, RequestContext,
    RequestFailed, SideRequest,
};
pub use tool::{
    InnerCall, InnerResult, ToolDispatch, ToolOutcome, ToolProgress, ToolReturned, ToolStart,
};
pub use turn::{
    CancelCause, EndReason, Park, StepNumber, StepStart, TurnEnd, TurnPark, TurnRestart,
    TurnResume, TurnStart,
};

use crate::{Message, RequestId, Usage};

macro_rules! log_events {
    ($($(#[$doc:meta])* $variant:ident($payload:ty) = $kind:literal,)*) => {
        /// What a [`Record`](crate::Record) says. The log checks each event before it takes it.
        #[derive(Debug, Clone, PartialEq)]
        #[non_exhaustive]
        pub enum LogEvent {
            $(#[doc = concat!("`", $kind, "`:")] $(#[$doc])* $variant($payload),)*
            /// Any other type: a plugin's, or a newer version's. It is kept unchanged.
            Custom(Custom),
        }

        impl LogEvent {
            /// The event's type, such as `turn/start`.
            pub fn kind(&self) -> &str {
                match self {
                    $(Self::$variant(_) => $kind,)*
                    Self::Custom(custom) => &custom.kind,
                }
            }

            pub(crate) fn is_built_in(kind: &str) -> bool {
                matches!(kind, $($kind)|*)
            }

            pub(crate) fn serialize_data<S: SerializeStruct>(&self, record: &mut S) -> Result<(), S::Error> {
                match self {
                    $(Self::$variant(data) => record.serialize_field("data", data),)*
                    Self::Custom(custom) => record.serialize_field("data", &custom.data),
                }
            }

            pub(crate) fn from_data<'de, D: Deserializer<'de>>(kind: &str, data: D) -> Result<Self, D::Error> {
                match kind {
                    $($kind => Deserialize::deserialize(data).map(Self::$variant),)*
                    _ => Ok(Self::Custom(Custom { kind: kind.into(), data: Deserialize::deserialize(data)? })),
                }
            }
        }
    };
}

log_events! {
    /// a turn begins.
    TurnStart(TurnStart) = "turn/start",
    /// the open turn waits, with no process at work on it.
    TurnPark(TurnPark) = "turn/park",
    /// a parked turn is to go on, though nothing was answered.
    TurnResume(TurnResume) = "turn/resume",
    /// the open turn goes on under a loop that starts from its top. Replay begins here from now on.
    TurnRestart(TurnRestart) = "turn/restart",
    /// the open turn is to end for this reason, with no further request or call.
    TurnStop(TurnEnd) = "turn/stop",
    /// a result that a loop or a tool gets again when it is replayed.
    Memo(Box<Memo>) = "turn/memo",
    /// a turn ends.
    TurnEnd(TurnEnd) = "turn/end",
    /// a step begins.
    StepStart(StepStart) = "step/start",
    /// a step ends, with every call answered.
    StepEnd(StepNumber) = "step/end",
    /// input enters the history.
    UserMessage(Arc<Message>) = "user/message",
    /// the header of this request and the following ones.
    RequestHeader(HeaderChange) = "request/header",
    /// what is known of the model in use.
    RequestContext(RequestContext) = "request/context",
    /// a request beside the conversation.
    SideRequest(SideRequest) = "request/side",
    /// an attempt failed, and its chunks don't count.
    RequestError(Box<RequestFailed>) = "request/error",
    /// streamed deltas of a step's reply.
    AssistantChunk(AssistantChunk) = "assistant/chunk",
    /// a step's reply enters the history, unless it is empty.
    AssistantMessage(Box<Reply>) = "assistant/message",
    /// the reply to a side request, which enters nothing.
    SideReply(Box<Reply>) = "side/reply",
    /// a call enters the pipeline. Its tool may have run from here on, unless an approval is asked.
    ToolCall(ToolDispatch) = "tool/call",
    /// a call's tool is entered after an approval, or entered again.
    ToolStart(ToolStart) = "tool/start",
    /// a call waits for a person.
    Ask(Box<Ask>) = "ask/opened",
    /// that person has answered.
    Answered(Box<Answered>) = "ask/answered",
    /// a running tool reports.
    ToolProgress(ToolProgress) = "tool/progress",
    /// a tool has finished, and its result can't enter the history yet.
    ToolOutcome(Box<ToolOutcome>) = "tool/outcome",
    /// a call's result enters the history.
    ToolResult(ToolReturned) = "tool/result",
    /// a running tool, such as a program, has a call of its own enter the pipeline.
    InnerCall(Box<InnerCall>) = "tool/inner-call",
    /// such a call has its result, which enters nothing.
    InnerResult(Box<InnerResult>) = "tool/inner-result",
    /// parts of the history give way to other messages. The events that added them stay.
    HistoryEdit(HistoryEdit) = "history/replace",
    /// content that stays in the store, and out of memory.
    Attachment(Box<Attachment>) = "attachment",
    /// input is accepted.
    InboxAdded(InboxAdded) = "inbox/added",
    /// waiting input is edited.
    InboxReplaced(InboxReplaced) = "inbox/replaced",
    /// the open turn takes input. What has not entered the history by its end returns.
    InboxClaimed(InboxClaimed) = "inbox/claimed",
    /// input leaves without entering the history.
    InboxRemoved(InboxRemoved) = "inbox/removed",
}

impl LogEvent {
    /// A plugin's event.
    ///
    /// # Errors
    /// If `event` can't be written as JSON.
    pub fn custom<E: CustomEvent>(event: &E) -> serde_json::Result<Self> {
        let data = serde_json::value::to_raw_value(event)?;
        Ok(Self::Custom(Custom { kind: E::TYPE.into(), data }))
    }

    /// What an attempt used, if this event ends one. A committed side reply was counted when it arrived.
    pub fn usage(&self) -> Option<Usage> {
        match self {
            Self::AssistantMessage(reply) if matches!(reply.request, RequestId::Side(_)) => None,
            Self::AssistantMessage(reply) | Self::SideReply(reply) => Some(reply.usage),
            Self::RequestError(failed) => Some(failed.usage),
            _ => None,
        }
    }

    /// The plugin's event, if this is of its type. The inner error is for data that doesn't fit `E`.
    pub fn decode<E: CustomEvent>(&self) -> Option<serde_json::Result<E>> {
        match self {
            Self::Custom(custom) if &*custom.kind == E::TYPE => {
                Some(serde_json::from_str(custom.data.get()))
            }
            _ => None,
        }
    }
}

impl From<Message> for LogEvent {
    fn from(message: Message) -> Self {
        Self::UserMessage(Arc::new(message))
    }
}

/// An event type of a plugin's own. Models never see it. See [`Projection`](crate::Projection).
pub trait CustomEvent: Serialize + DeserializeOwned {
    /// Its type in the log, such as `todo/write`. It is stored, so it must not change.
    const TYPE: &'static str;
}

/// An event that is not built in, as JSON text.
#[derive(Debug, Clone)]
pub struct Custom {
    kind: Box<str>,
    data: Box<RawValue>,
}

impl Custom {
    /// Its data, exactly as logged.
    pub fn json(&self) -> &str {
        self.data.get()
    }
}

impl PartialEq for Custom {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.json() == other.json()
    }
}
