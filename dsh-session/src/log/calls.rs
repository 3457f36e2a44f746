use std::sync::Arc;

use crate::event::{Answer, Ask, AskKind, ToolOutcome};
use crate::{AskId, ErrorCode, LogEvent, Record, ToolCall};

/// A call that has no result yet.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct OpenCall {
    /// The call.
    pub call: ToolCall,
    /// Whether its `tool/call` is logged.
    pub dispatched: bool,
    /// Whether its tool had declared by then that running it again is safe.
    pub repeatable: bool,
    /// What it has asked, each with its answer if that has come.
    pub asks: Vec<(Ask, Option<Answer>)>,
    /// The `turn/memo` records of its tool.
    pub memos: Vec<Arc<Record>>,
    /// How many `tool/start`s it has had since its last memo or answer.
    pub idle_starts: u32,
    /// What its tool returned, if that is logged.
    pub outcome: Option<ToolOutcome>,
    started: bool,
}

impl OpenCall {
    pub(super) fn new(call: &ToolCall) -> Self {
        Self {
            call: call.clone(),
            dispatched: false,
            repeatable: false,
            asks: Vec::new(),
            memos: Vec::new(),
            idle_starts: 0,
            outcome: None,
            started: false,
        }
    }

    /// Takes in a record that is about this call.
    pub(super) fn apply(&mut self, record: &Arc<Record>) {
        match &record.event {
            LogEvent::ToolCall(dispatch) => {
                (self.dispatched, self.repeatable) = (true, dispatch.repeatable);
            }
            LogEvent::ToolStart(_) => {
                (self.started, self.idle_starts) = (true, self.idle_starts.saturating_add(1));
            }
            LogEvent::Ask(ask) => self.asks.push((Ask::clone(ask), None)),
            LogEvent::Answered(answered) => {
                let asked = self.asks.iter_mut().filter(|(ask, _)| ask.id == answered.ask);
                asked.for_each(|(_, answer)| *answer = Some(answered.answer.clone()));
                self.idle_starts = 0;
            }
            LogEvent::Memo(_) => {
                self.memos.push(record.clone());
                self.idle_starts = 0;
            }
            LogEvent::ToolOutcome(outcome) => self.outcome = Some(ToolOutcome::clone(outcome)),
            _ => {}
        }
    }

    /// Its ask of this kind, and the answer if that has come.
    pub fn ask(&self, kind: &AskKind) -> Option<&(Ask, Option<Answer>)> {
        self.asks.iter().find(|(ask, _)| ask.kind == *kind)
    }

    pub(super) fn unanswered(&self) -> impl Iterator<Item = &Ask> {
        let waiting = self.asks.iter().filter(|(_, answer)| answer.is_none());
        waiting.filter(|_| self.outcome.is_none()).map(|(ask, _)| ask)
    }

    pub(super) fn has_asked(&self, id: &AskId) -> bool {
        self.asks.iter().any(|(ask, _)| ask.id == *id)
    }

    /// Whether its tool may have been entered.
    pub fn may_have_run(&self) -> bool {
        self.started || self.dispatched && self.ask(&AskKind::Approval).is_none()
    }

    /// What the model is told if nothing more is run for this call.
    pub fn abandoned(&self) -> ToolOutcome {
        let (code, text) = if self.may_have_run() {
            let text = "The turn was interrupted, and the outcome of this call is unknown. \
                        Check for its side effects before you try it again.";
            (ErrorCode::ToolOutcomeUnknown, text)
        } else {
            let text = "The turn was interrupted before this call started. It did not run.";
            (ErrorCode::ToolNotStarted, text)
        };
        let failed = || ToolOutcome::failed(self.call.id.clone(), code, text);
        self.outcome.clone().unwrap_or_else(failed)
    }
}
