//! What must hold after a restart.

use cordis::Result;
use dsh_session::event::{EndReason, MemoKind, TurnEnd};
use dsh_session::{
    CallId, ErrorCode, Failure, Log, LogEvent, Message, MessageId, SessionId, Source,
};
use serde_json::{Value, json};

use super::family::Family;
use super::witness::{Entry, Witness, Witnesses};
use crate::tool::batch::OUTPUT_LOST;

const ANOTHER_PATH: &str = "the loop took another path than its log shows, and was started over; \
    put what it reads from outside (a clock, a random number, shared state, I/O) in a `memo`";

fn events(log: &Log) -> impl Iterator<Item = &LogEvent> {
    log.records().map(|record| &record.event)
}

fn check_path(log: &Log) -> Result<()> {
    let restarted = events(log).any(|event| matches!(event, LogEvent::TurnRestart(_)));
    if restarted { Err(ANOTHER_PATH.into()) } else { Ok(()) }
}

/// A scenario that fails with no crash would pass for the wrong reason.
pub(super) fn check_scenario(whole: &Log) -> Result<()> {
    check_path(whole)?;
    let last = events(whole).filter_map(|event| match event {
        LogEvent::TurnEnd(end) => Some(&end.reason),
        _ => None,
    });
    match last.last() {
        None => Err("the scenario has no turn".into()),
        Some(EndReason::Error { failure }) => {
            Err(format!("its last turn fails with no crash at all: {failure}").into())
        }
        Some(_) => Ok(()),
    }
}

pub(super) fn sent_by_users(log: &Log) -> impl Iterator<Item = &MessageId> {
    events(log).filter_map(|event| match event {
        LogEvent::InboxAdded(it) if it.message.source == Source::User => Some(&it.message.id),
        _ => None,
    })
}

fn turns_of_prompts(log: &Log) -> usize {
    let is_of_prompt = |event: &&LogEvent| match event {
        LogEvent::TurnStart(start) => {
            sent_by_users(log).any(|id| start.prompt.as_ref() == Some(id))
        }
        _ => false,
    };
    events(log).filter(is_of_prompt).count()
}

fn panics(log: &Log) -> impl Iterator<Item = &Failure> {
    events(log).filter_map(|event| match event {
        LogEvent::TurnEnd(TurnEnd { reason: EndReason::Error { failure }, .. }) => {
            failure.message.starts_with("the loop panicked").then_some(failure)
        }
        _ => None,
    })
}

/// Whether `call` must not be entered after a crash that leaves `len` records of `whole`.
fn is_barred(call: &CallId, (whole, first): Run<'_>, len: u64) -> bool {
    let (mut repeatable, mut finished) = (false, false);
    for event in events(whole).take(len as usize) {
        match event {
            LogEvent::ToolCall(it) if it.call.id == *call => repeatable = it.repeatable,
            LogEvent::InnerCall(it) if it.dispatch.call.id == *call => {
                repeatable = it.dispatch.repeatable
            }
            LogEvent::InnerResult(it) => finished |= it.outcome.call == *call,
            LogEvent::ToolOutcome(it) => finished |= it.call == *call,
            LogEvent::ToolResult(it) => {
                finished |= it.message.tool_result().is_some_and(|it| it.tool_call_id == *call);
            }
            _ => {}
        }
    }
    let ran = first.entries.lock().iter().any(|entry| entry.call == *call && entry.at <= len);
    finished || ran && !repeatable
}

/// A log, and what was seen while it was made.
pub(super) type Run<'a> = (&'a Log, &'a Witness);

/// The second run went on from what was `stored` of the first.
pub(super) fn check_family(
    root: &SessionId,
    (whole, first): (&Family, &Witnesses),
    stored: &Family,
    (resumed, second): (&Family, &Witnesses),
) -> Result<()> {
    for (id, log) in whole {
        let Some(now) = resumed.get(id) else { continue };
        let (first_run, second_run) = ((log, &*first.of(id)), (now, &*second.of(id)));
        let checked = check(
            first_run,
            stored.get(id).map_or(log.header().shared_len(), Log::len),
            second_run,
        );
        checked.map_err(|error| match &log.header().subagent {
            Some(name) => format!("in {name} {error}").into(),
            None => error,
        })?;
        if id == root && resumed.len() > whole.len() && !has_other_input(first_run, second_run) {
            return Err("a subagent was started again; get it with `Subagent::of_call`".into());
        }
    }
    Ok(())
}

fn check(first_run: Run<'_>, len: u64, second_run: Run<'_>) -> Result<()> {
    let ((whole, _), (resumed, witness)) = (first_run, second_run);
    check_path(resumed)?;
    if let Some(request) = witness.repeated.lock().first() {
        return Err(format!("{request} was sent again, though its reply is logged").into());
    }
    if let Some(entry) =
        witness.entries.lock().iter().find(|it| is_barred(&it.call, first_run, len))
    {
        return Err(format!("the call `{}` of `{}` ran again", entry.call, entry.tool).into());
    }
    if let Some(panic) = panics(resumed).nth(panics(whole).count()) {
        return Err(panic.clone().into());
    }
    let (had, has) = (turns_of_prompts(whole), turns_of_prompts(resumed));
    if had != has {
        return Err(format!("the prompts got {has} turns, where they first got {had}").into());
    }
    if has_other_input(first_run, second_run) {
        return Ok(());
    }
    let (first, now) = (conversation(whole), conversation(resumed));
    let at = first.iter().zip(&now).take_while(|(first, now)| first == now).count();
    if at == first.len().max(now.len()) {
        return Ok(());
    }
    let [first, now] =
        [&first, &now].map(|it| it.get(at).map_or("nothing".into(), Value::to_string));
    let advice = "some state is not in the log, and so was lost; use a `memo` or a `Projection`";
    Err(format!("the conversation has\n  {now}\nwhere it first had\n  {first}\n{advice}").into())
}

/// Whether the crash cost a result, or a tool or a memo now returned something else.
fn has_other_input((whole, first): Run<'_>, (resumed, second): Run<'_>) -> bool {
    let lost = events(resumed).any(|event| match event {
        LogEvent::ToolResult(result) => {
            result.error == Some(ErrorCode::ToolOutcomeUnknown)
                || result.message.tool_result().is_some_and(|it| it.text().contains(OUTPUT_LOST))
        }
        LogEvent::InnerResult(it) => it.outcome.error == Some(ErrorCode::ToolOutcomeUnknown),
        _ => false,
    });
    let (first, second) = (first.entries.lock(), second.entries.lock());
    let differs = |now: &Entry, then: &Entry| {
        now.call == then.call
            && now.returned.as_ref().zip(then.returned.as_ref()).is_some_and(|(a, b)| a != b)
    };
    let is_new = |event: &LogEvent| {
        matches!(event, LogEvent::Memo(memo) if memo.kind == MemoKind::Value)
            && events(whole).all(|then| then != event)
    };
    lost || second.iter().any(|now| first.iter().any(|then| differs(now, then)))
        || events(resumed).any(is_new)
}

fn conversation(log: &Log) -> Vec<Value> {
    let said = |message: &Message| json!({ "from": message.source, "content": message.content });
    let parts = events(log).filter_map(|event| match event {
        LogEvent::UserMessage(message) => Some(said(message)),
        LogEvent::AssistantMessage(reply) => Some(said(&reply.message)),
        LogEvent::ToolResult(result) => Some(said(&result.message)),
        LogEvent::TurnEnd(end) => Some(json!({ "turn/end": end })),
        _ => None,
    });
    parts.collect()
}
