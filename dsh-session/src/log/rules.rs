//! What a log accepts. A log that passes these rules gives a history that providers accept, and can
//! be read back from JSON.

use std::collections::{HashSet, VecDeque};
use std::fmt::Display;
use std::sync::Arc;

use serde_json::Value;

use super::calls::is_inside;
use super::{Log, OpenCall};
use crate::event::{
    Answer, Answered, Ask, AskKind, AssistantChunk, Attachment, HistoryEdit, SideRequest,
    StepNumber, ToolOutcome,
};
use crate::{Block, CallId, ErrorCode, Failure, LogEvent, Message, Record, RequestHeader, Role};

/// JSON readers stop at 128 levels, and a record's envelope takes some of those.
const MAX_DEPTH: usize = 100;

/// `serde_json` writes a key with this prefix like any other, but reads it as an instruction.
const RESERVED_KEY: &str = "$serde_json::private::";

/// An event that the log refuses, or a request that it can't make.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the log can't take {what}: {why}")]
pub struct LogError {
    what: String,
    why: String,
}

impl LogError {
    pub(crate) fn new(what: impl Display, why: impl Display) -> Self {
        Self { what: what.to_string(), why: why.to_string() }
    }

    pub(crate) fn refusing(event: &LogEvent, why: impl Display) -> Self {
        Self::new(format_args!("`{}`", event.kind()), why)
    }
}

impl From<LogError> for Failure {
    fn from(error: LogError) -> Self {
        Self::new(ErrorCode::Plugin, error)
    }
}

type Checked = Result<(), String>;

fn require(holds: bool, why: &str) -> Checked {
    if holds { Ok(()) } else { Err(why.to_owned()) }
}

impl Log {
    pub(super) fn check(&self, record: &Record) -> Result<(), LogError> {
        if record.seq != self.len() {
            let why = format!("its number is {}, but the next is {}", record.seq, self.len());
            return Err(LogError::refusing(&record.event, why));
        }
        self.check_next(&record.event)
    }

    pub(crate) fn check_next(&self, event: &LogEvent) -> Result<(), LogError> {
        self.check_event(event).map_err(|why| LogError::refusing(event, why))
    }

    pub(super) fn check_no_open_call(&self, what: &str) -> Result<(), LogError> {
        self.no_open_call().map_err(|why| LogError::new(what, why))
    }

    fn no_open_call(&self) -> Checked {
        match self.open_calls.front() {
            Some(open) => Err(format!("the call `{}` has no result yet", open.call.id)),
            None => Ok(()),
        }
    }

    /// The open call that `event` is about.
    fn subject(&self, event: &LogEvent) -> Result<&OpenCall, String> {
        let open = self.call_of(event).and_then(|at| self.all_calls().nth(at));
        open.ok_or_else(|| "its call is not waiting for a result".to_owned())
    }

    fn dispatched(&self, event: &LogEvent) -> Checked {
        require(self.subject(event)?.dispatched, "its call has no `tool/call`")
    }

    fn check_event(&self, event: &LogEvent) -> Checked {
        let StepNumber { turn, step } = self.position;
        let in_step = || require(self.in_step, "no step is open");
        let in_turn = || require(self.in_turn(), "no turn is open");
        let between_steps = || in_turn().and_then(|()| require(!self.in_step, "a step is open"));
        let going_on = || {
            let stopped = self.open_turn().is_some_and(|turn| turn.stop.is_some());
            in_turn().and_then(|()| require(!stopped, "the turn is stopped"))
        };
        let numbered = |holds| require(holds, "it has the wrong number");
        match event {
            LogEvent::TurnStart(start) => {
                require(!self.in_turn(), "a turn is open")?;
                start.prompt.iter().try_for_each(|id| self.waiting(id))?;
                numbered(start.turn.checked_sub(1) == Some(turn))
            }
            LogEvent::TurnPark(_) | LogEvent::TurnResume(_) => going_on(),
            LogEvent::TurnRestart(_) => between_steps(),
            LogEvent::TurnStop(stop) => going_on().and_then(|()| numbered(stop.turn == turn)),
            LogEvent::Memo(memo) if memo.call.is_some() => {
                self.dispatched(event).and_then(|()| check_json(&memo.value))
            }
            LogEvent::Memo(memo) => in_turn().and_then(|()| check_json(&memo.value)),
            LogEvent::TurnEnd(end) => between_steps().and_then(|()| numbered(end.turn == turn)),
            LogEvent::StepStart(next) => {
                between_steps()?;
                numbered(next.turn == turn && next.step.checked_sub(1) == Some(step))
            }
            LogEvent::StepEnd(ending) => {
                in_step()?;
                numbered(*ending == self.position)?;
                self.no_open_call()
            }
            LogEvent::UserMessage(message) => {
                let hint = |why| format!("{why}; inject it through the agent's inbox instead");
                self.no_open_call().map_err(hint)?;
                check_input(message)
            }
            LogEvent::HistoryEdit(edit) => self.no_open_call().and_then(|()| self.check_edit(edit)),
            LogEvent::RequestHeader(change) => check_header(&change.header),
            LogEvent::SideRequest(side) => self.check_side(side),
            LogEvent::AssistantChunk(chunk) => in_step().and_then(|()| check_chunk(chunk)),
            LogEvent::AssistantMessage(reply) => {
                in_step()?;
                self.no_open_call()?;
                check_reply(&reply.message)
            }
            LogEvent::SideReply(reply) => check_reply(&reply.message),
            LogEvent::ToolCall(dispatch) => {
                let open = self.subject(event)?;
                require(!open.dispatched, "the call has one already")?;
                require(open.call == dispatch.call, "it differs from the model's call")
            }
            LogEvent::ToolStart(_) => self.dispatched(event),
            LogEvent::Ask(ask) => {
                self.dispatched(event).and_then(|()| self.check_ask(ask, self.subject(event)?))
            }
            LogEvent::Answered(answered) => self.check_answer(answered),
            LogEvent::Attachment(attachment) => {
                require(attachment.bytes <= Attachment::MAX_BYTES, "it is larger than 64 MiB")
            }
            LogEvent::ToolProgress(_) => self.subject(event).map(drop),
            LogEvent::ToolOutcome(outcome) => {
                require(self.subject(event)?.parent.is_none(), "its call is an inner one")?;
                check_outcome(outcome)
            }
            LogEvent::InnerCall(inner) => {
                let (id, parent) = (&inner.dispatch.call.id, self.subject(event)?);
                require(
                    parent.dispatched && parent.outcome.is_none(),
                    "its parent is not running",
                )?;
                require(is_inside(id, &inner.parent), "its id doesn't begin with its parent's")?;
                require(self.open_call(id).is_none(), "its id is taken")
            }
            LogEvent::InnerResult(result) => {
                require(self.subject(event)?.parent.is_some(), "its call is the model's")?;
                check_outcome(&result.outcome)
            }
            LogEvent::ToolResult(result) => {
                let first = self.open_calls.front().map(|open| &open.call.id);
                check_result(&result.message, first).and_then(|()| check_json(&result.meta))
            }
            LogEvent::InboxAdded(added) => {
                require(self.inbox.get(&added.message.id).is_none(), "its id is in the inbox")?;
                added.values.values().try_for_each(check_json)?;
                check_input(&added.message)
            }
            LogEvent::InboxReplaced(replaced) => {
                self.waiting(&replaced.message.id).and_then(|()| check_input(&replaced.message))
            }
            LogEvent::InboxClaimed(claim) => {
                in_turn()?;
                let mut ids = HashSet::new();
                require(claim.ids.iter().all(|id| ids.insert(id)), "it claims a message twice")?;
                claim.ids.iter().try_for_each(|id| self.waiting(id))
            }
            LogEvent::InboxRemoved(removed) => {
                let known = removed.ids.iter().all(|id| self.inbox.get(id).is_some());
                require(known, "a message is not in the inbox")
            }
            LogEvent::Custom(custom) => {
                require(!LogEvent::is_built_in(event.kind()), "that type is built in; rename it")?;
                require(!custom.json().contains(['\n', '\r']), "its raw JSON has a line break")
            }
            LogEvent::RequestContext(_) | LogEvent::RequestError(_) => Ok(()),
        }
    }

    fn waiting(&self, id: &crate::MessageId) -> Checked {
        let waiting = self.inbox.get(id).is_some_and(|queued| !queued.claimed);
        if waiting { Ok(()) } else { Err(format!("no message `{id}` is waiting in the inbox")) }
    }

    fn check_ask(&self, ask: &Ask, open: &OpenCall) -> Checked {
        require(open.call == ask.call, "its call differs from the model's")?;
        require(open.ask(&ask.kind).is_none(), "the call has asked that already")?;
        require(!self.all_calls().any(|open| open.has_asked(&ask.id)), "its id is taken")?;
        check_json(&ask.details)
    }

    fn check_answer(&self, Answered { ask: id, answer }: &Answered) -> Checked {
        let ask = self.asks().find(|ask| ask.id == *id);
        let gone = || format!("`{id}` is not waiting; it was answered already, or its turn ended");
        match (&ask.ok_or_else(gone)?.kind, answer) {
            (AskKind::Approval | AskKind::Inner { .. }, Answer::Replied { .. }) => {
                Err(format!("`{id}` is an approval; approve or reject it"))
            }
            (AskKind::Question { .. }, Answer::Approved { .. }) => {
                Err(format!("`{id}` is a question; reply to it or reject it"))
            }
            (_, Answer::Replied { value, .. }) => check_json(value),
            _ => Ok(()),
        }
    }

    fn check_edit(&self, edit: &HistoryEdit) -> Checked {
        let ends = edit.replacements.iter().flat_map(|it| [it.range.start, it.range.end]);
        require(
            ends.chain([self.history.len()]).is_sorted(),
            "its ranges overlap, or are past the history",
        )?;
        check_conversation(self.history.replaced(&edit.replacements)).map_err(|(_, why)| why)
    }

    fn check_side(&self, side: &SideRequest) -> Checked {
        check_header(&side.header)?;
        let (start, end) = (side.history.start, side.history.end);
        require(start <= end && end <= self.settled, "its range is past the answered history")?;
        let splits = |at| self.history.get(at).is_some_and(|next| next.tool_result().is_some());
        require(start == end || !splits(start) && !splits(end), "it parts a call from its result")?;
        require(start < end || !side.extra.is_empty(), "it has no message")?;
        check_conversation(&side.extra).map_err(|(_, why)| why)
    }
}

/// Checks a whole conversation. An error has the position of the message at fault.
pub(crate) fn check_conversation<'a>(
    messages: impl IntoIterator<Item = &'a Arc<Message>>,
) -> Result<(), (usize, String)> {
    let (mut open, mut caller) = (VecDeque::new(), 0);
    for (at, message) in messages.into_iter().enumerate() {
        let checked = if message.tool_result().is_some() || !open.is_empty() {
            check_result(message, open.pop_front())
        } else if message.role == Role::Assistant {
            open.extend(message.tool_calls().map(|call| &call.id));
            caller = at;
            require(!message.content.is_empty(), "the message is empty")
                .and_then(|()| check_reply(message))
        } else {
            check_input(message)
        };
        checked.map_err(|why| (at, why))?;
    }
    require(open.is_empty(), "a call has no result").map_err(|why| (caller, why))
}

fn check_input(message: &Message) -> Checked {
    require(message.role == Role::User, "it is not a user message")?;
    let blank = |block: &Block| block.as_text().is_some_and(|text| text.trim().is_empty());
    require(!message.content.iter().all(blank), "the message is empty")?;
    check_content(&message.content)
}

fn check_content(blocks: &[Block]) -> Checked {
    let plain = blocks.iter().all(|block| matches!(block, Block::Text { .. } | Block::Image(_)));
    require(plain, "only text and images can be sent to a model")
}

fn check_outcome(outcome: &ToolOutcome) -> Checked {
    outcome.context.iter().try_for_each(check_input)?;
    check_content(&outcome.content).and_then(|()| check_json(&outcome.meta))
}

fn check_reply(message: &Message) -> Checked {
    require(message.role == Role::Assistant, "it is not an assistant message")?;
    let mut ids = HashSet::new();
    message.content.iter().try_for_each(|block| match block {
        Block::ToolCall(call) => require(ids.insert(&call.id), "two calls have the same id"),
        Block::ToolResult(_) => Err("a reply can't hold a tool result".into()),
        Block::Opaque(opaque) => check_json(&opaque.data),
        _ => Ok(()),
    })
}

fn check_result(message: &Message, first_open: Option<&CallId>) -> Checked {
    let result = message.tool_result().filter(|_| message.role == Role::User);
    let result = result.ok_or("a tool result is due, as the only block of a user message")?;
    require(first_open == Some(&result.tool_call_id), "it doesn't answer the first open call")?;
    check_content(&result.content)
}

fn check_header(header: &RequestHeader) -> Checked {
    let finite = header.settings.temperature.is_none_or(f64::is_finite);
    require(finite, "the temperature is not a finite number")?;
    header.tools.iter().try_for_each(|tool| check_json(&tool.parameters))
}

fn check_chunk(chunk: &AssistantChunk) -> Checked {
    let rest = chunk.lengths.iter().try_fold(&*chunk.text, |rest, len| rest.get(*len as usize..));
    require(rest == Some(""), "its lengths don't divide its text")
}

/// Checks that `value` can be read back once it is written.
pub(crate) fn check_json(value: &Value) -> Checked {
    fn check(value: &Value, depth: usize) -> Checked {
        match value {
            Value::Array(_) | Value::Object(_) if depth == MAX_DEPTH => {
                Err(format!("a JSON value is nested more than {MAX_DEPTH} levels deep"))
            }
            Value::Array(items) => items.iter().try_for_each(|item| check(item, depth + 1)),
            Value::Object(map) => map.iter().try_for_each(|(key, item)| {
                require(!key.starts_with(RESERVED_KEY), "a JSON key is reserved by the reader")?;
                check(item, depth + 1)
            }),
            _ => Ok(()),
        }
    }
    check(value, 0)
}
