//! What a prompt led to, read from the log.

use std::sync::Arc;

use dsh_session::event::{
    Ask, DeltaKind, EndReason, InnerCall, InnerResult, Removal, StepNumber, ToolProgress,
};
use dsh_session::{
    ErrorCode, Failure, LogEvent, Message, MessageId, RequestId, ToolCall, ToolResult, Update,
    Usage,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// How a prompt's turn ended, or that it waits.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The prompt's id.
    pub prompt: MessageId,
    /// Why it ended. Only [`EndReason::Completed`] means that the answer is whole.
    pub reason: EndReason,
    /// The turn's last reply, if it had one.
    pub reply: Option<Arc<Message>>,
    /// The tokens and cost of all its replies, those to side requests and failed attempts too.
    pub usage: Usage,
    /// How many steps it had.
    pub steps: u32,
    /// The prompt, if a plugin refused it or a budget left no step for it.
    pub refused: Option<Arc<Message>>,
    /// If it is [`Waiting`](EndReason::Waiting), the approvals and questions that hold it up.
    pub asks: Vec<Ask>,
}

impl Outcome {
    /// The text of the last reply, or nothing.
    pub fn text(&self) -> String {
        self.reply.as_deref().map(Message::text).unwrap_or_default()
    }

    /// Whether the loop finished, rather than being stopped by something.
    pub fn is_completed(&self) -> bool {
        self.reason == EndReason::Completed
    }
}

/// One thing that happened in a [`Run`](super::Run). In JSON its `type` is written like `tool-call`.
///
/// Only the last, [`Finished`](Self::Finished), waits until the log is durable.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum RunEvent {
    /// A step began.
    Step(StepNumber),
    /// More of the answer.
    Text {
        /// The delta.
        text: String,
    },
    /// More of the reasoning.
    Reasoning {
        /// The delta.
        text: String,
    },
    /// An attempt failed. Take back the text and reasoning since the step began.
    Retracted {
        /// How it failed.
        failure: Failure,
    },
    /// A call entered the pipeline.
    ToolCall(ToolCall),
    /// A call needs an approval, or its tool has a question.
    Asked {
        /// What is asked.
        ask: Ask,
    },
    /// A running tool reported.
    ToolProgress(ToolProgress),
    /// A call has its result.
    ToolResult {
        /// What the model sees.
        result: ToolResult,
        /// Set if the call failed.
        error: Option<ErrorCode>,
        /// The tool's data for display.
        meta: Value,
    },
    /// A running tool, such as a program, made a call of its own.
    InnerCall(InnerCall),
    /// Such a call has its result, which the model doesn't see.
    InnerResult(InnerResult),
    /// The prompt has its outcome, which may be an error.
    Finished(Outcome),
}

/// Follows one prompt through the log.
#[derive(Debug)]
pub(super) struct Tracker {
    outcome: Outcome,
    message: Option<Arc<Message>>,
    claimed: bool,
    /// The text of a committed side reply, which follows its reasoning.
    pub(super) queued: Option<RunEvent>,
}

impl Tracker {
    pub(super) fn new(prompt: MessageId) -> Self {
        let (reason, usage) = (EndReason::Completed, Usage::default());
        let outcome = Outcome {
            prompt,
            reason,
            reply: None,
            usage,
            steps: 0,
            refused: None,
            asks: Vec::new(),
        };
        Self { outcome, message: None, claimed: false, queued: None }
    }

    /// For a follower that begins at the start of the prompt's turn.
    pub(super) fn in_turn_of(prompt: MessageId, message: Option<Arc<Message>>) -> Self {
        Self { message, claimed: true, ..Self::new(prompt) }
    }

    pub(super) fn prompt(&self) -> &MessageId {
        &self.outcome.prompt
    }

    pub(super) fn outcome(&self, reason: EndReason) -> Outcome {
        Outcome { reason, ..self.outcome.clone() }
    }

    /// Takes in an update. `verbose` is false if only the outcome is wanted.
    pub(super) fn advance(&mut self, update: Update, verbose: bool) -> Option<RunEvent> {
        match update {
            Update::Delta(DeltaKind::Text, text) if self.claimed => Some(RunEvent::Text { text }),
            Update::Delta(DeltaKind::Reasoning, text) if self.claimed => {
                Some(RunEvent::Reasoning { text })
            }
            Update::Delta(..) => None,
            Update::Record(record) if self.claimed => {
                let finished = self.in_turn(&record.event);
                finished.or_else(|| verbose.then(|| self.describe(&record.event))?)
            }
            Update::Record(record) => self.in_inbox(&record.event),
        }
    }

    fn in_inbox(&mut self, event: &LogEvent) -> Option<RunEvent> {
        let id = &self.outcome.prompt;
        match event {
            LogEvent::InboxAdded(added) if added.message.id == *id => {
                self.message = Some(added.message.clone());
            }
            LogEvent::InboxReplaced(replaced) if replaced.message.id == *id => {
                self.message = Some(replaced.message.clone());
            }
            LogEvent::InboxClaimed(claim) => self.claimed = claim.ids.contains(id),
            LogEvent::InboxRemoved(removed) if removed.ids.contains(id) => {
                let reason = match removed.why {
                    Removal::Cancelled(cause) => cause.into(),
                    _ => EndReason::Completed,
                };
                return Some(RunEvent::Finished(self.outcome(reason)));
            }
            _ => {}
        }
        None
    }

    fn in_turn(&mut self, event: &LogEvent) -> Option<RunEvent> {
        let outcome = &mut self.outcome;
        outcome.usage += event.usage().unwrap_or_default();
        match event {
            LogEvent::StepStart(_) => outcome.steps += 1,
            LogEvent::AssistantMessage(reply) => outcome.reply = Some(reply.message.clone()),
            LogEvent::InboxRemoved(removed)
                if removed.why == Removal::Refused && removed.ids.contains(&outcome.prompt) =>
            {
                outcome.refused = self.message.take();
            }
            LogEvent::TurnEnd(end) => {
                return Some(RunEvent::Finished(self.outcome(end.reason.clone())));
            }
            _ => {}
        }
        None
    }

    fn describe(&mut self, event: &LogEvent) -> Option<RunEvent> {
        match event {
            LogEvent::StepStart(step) => Some(RunEvent::Step(step.number())),
            LogEvent::RequestError(failed) if matches!(failed.request, RequestId::Step(_)) => {
                Some(RunEvent::Retracted { failure: failed.failure.clone() })
            }
            LogEvent::AssistantMessage(reply) if matches!(reply.request, RequestId::Side(_)) => {
                let said = |text: String| Some(text).filter(|text| !text.is_empty());
                self.queued = said(reply.text()).map(|text| RunEvent::Text { text });
                let reasoning = said(reply.message.reasoning());
                reasoning.map(|text| RunEvent::Reasoning { text }).or_else(|| self.queued.take())
            }
            LogEvent::ToolCall(dispatch) => Some(RunEvent::ToolCall(dispatch.call.clone())),
            LogEvent::InnerCall(call) => Some(RunEvent::InnerCall(InnerCall::clone(call))),
            LogEvent::InnerResult(result) => {
                Some(RunEvent::InnerResult(InnerResult::clone(result)))
            }
            LogEvent::Ask(ask) => Some(RunEvent::Asked { ask: Ask::clone(ask) }),
            LogEvent::ToolProgress(progress) => Some(RunEvent::ToolProgress(progress.clone())),
            LogEvent::ToolResult(returned) => Some(RunEvent::ToolResult {
                result: returned.message.tool_result()?.clone(),
                error: returned.error.clone(),
                meta: returned.meta.clone(),
            }),
            _ => None,
        }
    }
}
