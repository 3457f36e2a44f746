use std::sync::Arc;

use super::Log;
use crate::event::{Answer, Ask, AskKind, InnerCall, ToolOutcome};
use crate::{AskId, CallId, ErrorCode, LogEvent, Record, ToolCall};

/// A call that has no result yet.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct OpenCall {
    /// The call.
    pub call: ToolCall,
    /// The call whose tool made it, unless the model did.
    pub parent: Option<CallId>,
    /// Whether its `tool/call` is logged.
    pub dispatched: bool,
    /// Whether its tool had declared by then that running it again is safe.
    pub repeatable: bool,
    /// What it has asked, each with its answer if that has come.
    pub asks: Vec<(Ask, Option<Answer>)>,
    /// The `turn/memo` records of its tool.
    pub memos: Vec<Arc<Record>>,
    /// The `tool/inner-call` and `tool/inner-result` records of the calls that its tool has made.
    pub inner: Vec<Arc<Record>>,
    /// How many `tool/start`s it has had since its last memo, answer or inner result.
    pub idle_starts: u32,
    /// What its tool returned, if that is logged.
    pub outcome: Option<ToolOutcome>,
    started: bool,
}

impl OpenCall {
    pub(super) fn new(call: &ToolCall) -> Self {
        Self {
            call: call.clone(),
            parent: None,
            dispatched: false,
            repeatable: false,
            asks: Vec::new(),
            memos: Vec::new(),
            inner: Vec::new(),
            idle_starts: 0,
            outcome: None,
            started: false,
        }
    }

    /// An inner call, as it is once `inner` is logged.
    pub fn of_inner(InnerCall { parent, dispatch }: &InnerCall) -> Self {
        let (parent, repeatable) = (Some(parent.clone()), dispatch.repeatable);
        Self { parent, dispatched: true, repeatable, ..Self::new(&dispatch.call) }
    }

    /// Whether the tool of `outer` made it, or made one that it lies inside.
    pub(super) fn lies_in(&self, outer: &CallId) -> bool {
        self.parent.is_some() && is_inside(&self.call.id, outer)
    }

    /// Takes in a record that is about this call.
    fn apply(&mut self, record: &Arc<Record>) {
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
            LogEvent::InnerCall(_) => self.inner.push(record.clone()),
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

    pub(super) fn abandoned(&self) -> ToolOutcome {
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

pub(super) fn is_inside(id: &CallId, outer: &CallId) -> bool {
    id.as_str().strip_prefix(outer.as_str()).is_some_and(|rest| rest.starts_with('.'))
}

impl Log {
    /// The model's open calls, and then the inner ones.
    pub(super) fn all_calls(&self) -> impl Iterator<Item = &OpenCall> {
        self.open_calls.iter().chain(&self.inner_calls)
    }

    fn all_calls_mut(&mut self) -> impl Iterator<Item = &mut OpenCall> {
        self.open_calls.iter_mut().chain(&mut self.inner_calls)
    }

    /// The position among [all](Self::all_calls) of the call that `event` is about.
    pub(super) fn call_of(&self, event: &LogEvent) -> Option<usize> {
        let id = match event {
            LogEvent::ToolCall(dispatch) => &dispatch.call.id,
            LogEvent::ToolStart(start) => &start.call,
            LogEvent::ToolProgress(progress) => &progress.call,
            LogEvent::ToolOutcome(outcome) => &outcome.call,
            LogEvent::InnerCall(inner) => &inner.parent,
            LogEvent::InnerResult(result) => &result.outcome.call,
            LogEvent::Memo(memo) => memo.call.as_ref()?,
            LogEvent::Ask(ask) => &ask.call.id,
            LogEvent::Answered(answered) => {
                return self.all_calls().position(|open| open.has_asked(&answered.ask));
            }
            _ => return None,
        };
        self.all_calls().position(|open| open.call.id == *id)
    }

    pub(super) fn apply_to_calls(&mut self, record: &Arc<Record>) {
        let event = &record.event;
        if let LogEvent::ToolResult(_) = event {
            let ended = self.open_calls.pop_front();
            return self.inner_calls.retain(|it| ended.iter().all(|end| !it.lies_in(&end.call.id)));
        }
        let Some(subject) = self.call_of(event).and_then(|at| self.all_calls_mut().nth(at)) else {
            return;
        };
        subject.apply(record);
        let (id, parent) = (subject.call.id.clone(), subject.parent.clone());
        match event {
            LogEvent::InnerCall(inner) => self.inner_calls.push(OpenCall::of_inner(inner)),
            LogEvent::ToolOutcome(_) => self.inner_calls.retain(|it| !it.lies_in(&id)),
            LogEvent::InnerResult(_) => {
                self.inner_calls.retain(|it| it.call.id != id && !it.lies_in(&id));
                let maker = self.all_calls_mut().find(|it| Some(&it.call.id) == parent.as_ref());
                maker.into_iter().for_each(|it| it.inner.push(record.clone()));
            }
            // It was entered only to find that a call inside it still waits.
            LogEvent::ToolStart(_)
                if self
                    .inner_calls
                    .iter()
                    .any(|it| it.lies_in(&id) && it.unanswered().count() > 0) =>
            {
                self.all_calls_mut()
                    .filter(|it| it.call.id == id)
                    .for_each(|it| it.idle_starts = 0);
            }
            _ => {}
        }
        if let (Some(_), LogEvent::InnerResult(_) | LogEvent::Answered(_) | LogEvent::Memo(_)) =
            (parent, event)
        {
            self.all_calls_mut()
                .filter(|it| is_inside(&id, &it.call.id))
                .for_each(|it| it.idle_starts = 0);
        }
    }
}
