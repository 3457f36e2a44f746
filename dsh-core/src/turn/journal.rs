//! What a loop has done in the open turn, as the log shows it. Steps and replies match by their order.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use dsh_session::event::{Finish, Memo, MemoKind, Reply, StepStart, ToolReturned};
use dsh_session::{History, Log, LogEvent, Message, RequestId, Settings};
use serde::Deserialize;

use super::memos::{Memos, Operation};

#[derive(Debug)]
pub(super) enum Entry {
    /// With the input that entered.
    Step(StepStart, Vec<Arc<Message>>),
    Reply(Reply, Calls),
    /// A step that didn't open, or an operation that failed.
    Noted(Memo),
}

/// What became of a reply's calls.
#[derive(Debug)]
pub(super) struct Calls {
    /// The loop had begun to run them.
    pub(super) began: bool,
    pub(super) results: Vec<ToolReturned>,
    pub(super) history: History,
}

#[derive(Debug, Default)]
pub(super) struct Journal {
    /// Each with the history as it was when the operation returned.
    pub(super) entries: VecDeque<(Entry, History)>,
    /// The history as the loop knew it, until it does something new.
    pub(super) then: Option<History>,
    /// Whether a replacement has moved the positions of `then` since.
    pub(super) edited: bool,
    /// The settings that a listener last chose for the turn.
    pub(super) settings: Option<Settings>,
}

impl Journal {
    /// Reads the open turn, and puts the results that match by key in `memos`.
    pub(super) fn read(log: &Log, memos: &Memos) -> Self {
        let (mut journal, mut sides) = (Self::default(), HashMap::new());
        for (record, history) in log.turn_records() {
            let entry = match (&record.event, journal.entries.back_mut()) {
                (LogEvent::StepStart(start), _) => Entry::Step(*start, Vec::new()),
                (LogEvent::AssistantMessage(reply), _) => {
                    let calls =
                        Calls { began: false, results: Vec::new(), history: history.clone() };
                    Entry::Reply(Reply::clone(reply), calls)
                }
                (LogEvent::Memo(memo), _) if memo.call.is_some() => continue,
                (LogEvent::Memo(memo), _) if memo.kind == MemoKind::Settings => {
                    journal.settings = Settings::deserialize(&memo.value).ok();
                    continue;
                }
                (LogEvent::Memo(memo), _)
                    if !matches!(memo.kind, MemoKind::Value | MemoKind::Side) =>
                {
                    Entry::Noted(Memo::clone(memo))
                }
                (event, last) => {
                    match (event, last) {
                        (LogEvent::TurnStart(_) | LogEvent::TurnRestart(_), _) => {
                            journal.then = Some(history);
                        }
                        (
                            LogEvent::UserMessage(message),
                            Some((Entry::Step(start, input), then)),
                        ) if input.len() < start.inputs => {
                            input.push(message.clone());
                            *then = history;
                        }
                        (LogEvent::HistoryEdit(_), _) => journal.edited = true,
                        (LogEvent::ToolCall(_), Some((Entry::Reply(_, calls), _))) => {
                            calls.began = true;
                        }
                        (LogEvent::ToolResult(result), Some((Entry::Reply(_, calls), _))) => {
                            calls.results.push(result.clone());
                            calls.history = history;
                        }
                        (LogEvent::Memo(memo), _) => {
                            memos.insert(Operation::of(memo), Some(record.clone()));
                        }
                        (LogEvent::SideRequest(side), _) => {
                            let Some(place) = side.place else { continue };
                            let side =
                                Operation { kind: MemoKind::Side, key: side.key.clone(), place };
                            memos.insert(side.clone(), None);
                            sides.insert(RequestId::Side(record.seq), side);
                        }
                        (LogEvent::SideReply(reply), _) => {
                            let Some(side) = sides.remove(&reply.request) else { continue };
                            memos.insert(side, Some(record.clone()));
                        }
                        _ => {}
                    }
                    continue;
                }
            };
            journal.entries.push_back((entry, history));
        }
        journal
    }
}

/// Whether the model has yet to answer the open turn's last step, and whether its reply was cut off.
pub(super) fn progress(log: &Log) -> (bool, bool) {
    let (mut results, mut concluded) = (false, false);
    for record in log.records().rev() {
        match &record.event {
            LogEvent::ToolResult(result) => {
                (results, concluded) = (true, concluded | result.concludes)
            }
            LogEvent::AssistantMessage(reply) => {
                return (results && !concluded, reply.finish == Finish::MaxTokens);
            }
            LogEvent::StepStart(_) => return (true, false),
            LogEvent::TurnStart(_) => break,
            _ => {}
        }
    }
    (false, false)
}
