use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Log, Queued};
use crate::event::{Ask, EndReason, Park, TurnRestart};
use crate::{History, LogEvent, MessageId, Record, RequestId};

/// The turn that has not ended.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct OpenTurn {
    /// The input that it is for, as it was when the turn began.
    pub prompt: Option<Queued>,
    /// The loop that runs it.
    pub running: TurnRestart,
    /// All input that it has claimed.
    pub claimed: Vec<MessageId>,
    /// Set while it waits with no process at work on it.
    pub parked: Option<Park>,
    /// Set once it is to end.
    pub stop: Option<EndReason>,
    /// The request whose deltas are logged, and whose end is not.
    pub streaming: Option<RequestId>,
    /// The sequence number of the event with which its loop started, and the history then.
    pub(super) base: (u64, History),
}

/// What a session needs next. Stores keep it, so that listing reads no log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SessionState {
    /// Nothing.
    Idle,
    /// A process: it has a turn that is open or due. One may be at work on it now.
    Unfinished,
    /// An answer to an approval or a question.
    Waiting,
    /// To be told to go on.
    Paused,
}

impl OpenTurn {
    pub(super) fn new(running: TurnRestart, prompt: Option<Queued>, base: (u64, History)) -> Self {
        let claimed = Vec::new();
        Self { prompt, running, claimed, parked: None, stop: None, streaming: None, base }
    }

    pub(super) fn apply(&mut self, record: &Record, history: &History) {
        match &record.event {
            LogEvent::InboxClaimed(claim) => self.claimed.extend_from_slice(&claim.ids),
            LogEvent::TurnPark(park) => self.parked = Some(park.why),
            LogEvent::TurnResume(_) => self.parked = None,
            LogEvent::Answered(_) | LogEvent::ToolResult(_) | LogEvent::InnerResult(_) => {
                self.parked.take_if(|why| *why == Park::Ask);
            }
            LogEvent::TurnStop(stop) => {
                (self.parked, self.stop) = (None, Some(stop.reason.clone()))
            }
            LogEvent::TurnRestart(restart) => {
                (self.running, self.base) = (restart.clone(), (record.seq, history.clone()));
            }
            LogEvent::AssistantChunk(chunk) => self.streaming = Some(chunk.request),
            LogEvent::RequestError(failed) if self.streaming == Some(failed.request) => {
                self.streaming = None;
            }
            LogEvent::AssistantMessage(_) | LogEvent::StepEnd(_) => self.streaming = None,
            _ => {}
        }
    }
}

impl Log {
    /// The latest turn, if it has yet to end.
    pub fn open_turn(&self) -> Option<&OpenTurn> {
        self.turn.as_deref()
    }

    /// Whether the latest turn has yet to end.
    pub fn in_turn(&self) -> bool {
        self.turn.is_some()
    }

    /// Whether a turn waits with no process at work on it.
    pub fn is_parked(&self) -> bool {
        self.open_turn().is_some_and(|turn| turn.parked.is_some())
    }

    /// The approvals and questions that can be answered, in the order of their calls.
    pub fn asks(&self) -> impl Iterator<Item = &Ask> {
        let live = self.open_turn().is_some_and(|turn| turn.stop.is_none());
        self.all_calls().filter(move |_| live).flat_map(|open| open.unanswered())
    }

    /// What the session needs next.
    pub fn state(&self) -> SessionState {
        match self.open_turn() {
            None if !self.inbox.wakes() => SessionState::Idle,
            Some(_) if self.asks().next().is_some() => SessionState::Waiting,
            Some(turn) if turn.parked == Some(Park::Pause) => SessionState::Paused,
            _ => SessionState::Unfinished,
        }
    }

    /// The records of the open turn from the one with which its loop started, each with the history
    /// as it was just after it. This is what a loop is replayed from.
    pub fn turn_records(&self) -> impl Iterator<Item = (&Arc<Record>, History)> {
        self.open_turn().into_iter().flat_map(|turn| {
            let (seq, mut history) = (turn.base.0, turn.base.1.branch());
            self.records_from(seq).map(move |record| {
                history.apply(&record.event);
                (record, history.clone())
            })
        })
    }
}
