//! What must hold after a restart.

use cordis::Result;
use dsh_session::event::{EndReason, MemoKind};
use dsh_session::{Log, LogEvent, Message, OpenCall};
use serde_json::{Value, json};

use super::witness::Witness;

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

/// `resumed` is what became of `stored`, which is the first part of `whole`.
pub(super) fn check(whole: &Log, stored: &Log, resumed: &Log, witness: &Witness) -> Result<()> {
    check_path(resumed)?;
    if let Some(request) = witness.repeated.lock().first() {
        return Err(format!("{request} was sent again, though its reply is logged").into());
    }
    for (id, tool) in witness.entered.lock().iter() {
        let finished = |event: &LogEvent| match event {
            LogEvent::ToolResult(it) => {
                it.message.tool_result().is_some_and(|it| it.tool_call_id == *id)
            }
            _ => false,
        };
        let barred =
            |open: &OpenCall| open.outcome.is_some() || open.may_have_run() && !open.repeatable;
        if events(stored).any(finished) || stored.open_call(id).is_some_and(barred) {
            return Err(format!("the call `{id}` of `{tool}` ran again").into());
        }
    }
    let prompts = |log| {
        let started = events(log).filter_map(|event| match event {
            LogEvent::TurnStart(start) => start.prompt.as_ref(),
            _ => None,
        });
        let is_users = |id: &&_| {
            events(log).any(|it| matches!(it, LogEvent::InboxAdded(added) if added.message.id == **id && added.message.source == dsh_session::Source::User))
        };
        started.filter(is_users).count()
    };
    if prompts(resumed) != prompts(whole) {
        let (had, has) = (prompts(whole), prompts(resumed));
        return Err(format!("the prompts got {has} turns, where they first got {had}").into());
    }
    if from_outside(whole) != from_outside(resumed) {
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

/// What tools and memos returned. Work that overlaps may finish in any order, so it is sorted.
fn from_outside(log: &Log) -> Vec<String> {
    let returned = events(log).filter_map(|event| match event {
        LogEvent::ToolResult(result) => Some(json!(result.message.content).to_string()),
        LogEvent::Memo(memo) if memo.kind == MemoKind::Value => Some(json!(memo).to_string()),
        _ => None,
    });
    let mut returned: Vec<_> = returned.collect();
    returned.sort();
    returned
}

fn conversation(log: &Log) -> Vec<Value> {
    let said = |message: &Message| json!({ "role": message.role, "content": message.content });
    let parts = events(log).filter_map(|event| match event {
        LogEvent::UserMessage(message) => Some(said(message)),
        LogEvent::AssistantMessage(reply) => Some(said(&reply.message)),
        LogEvent::TurnEnd(end) => Some(json!({ "turn/end": end })),
        _ => None,
    });
    parts.collect()
}
