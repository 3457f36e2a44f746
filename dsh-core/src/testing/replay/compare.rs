//! Finding the first difference between two logs.

use std::collections::HashSet;

use cordis::Result;
use dsh_session::event::AskKind;
use dsh_session::{CustomEvent, Log, LogEvent};
use serde_json::{Value, json};

use crate::budget::Charge;
use crate::model::RetryScheduled;

/// How many equal lines a diff shows on each side of a change.
const CONTEXT_LINES: usize = 3;

/// The events that are the agent's doing, without what differs from run to run, and their positions.
fn behaviour(log: &Log) -> Result<Vec<(u64, Value)>> {
    let (mut events, mut header, mut inner) = (Vec::new(), None, HashSet::new());
    for record in log.records() {
        match &record.event {
            // A session that was resumed logs the same header again.
            LogEvent::RequestHeader(change)
                if header.replace(&change.header) == Some(&change.header) =>
            {
                continue;
            }
            // These are the script itself, or depend on timing.
            LogEvent::AssistantChunk(_)
            | LogEvent::SideReply(_)
            | LogEvent::RequestError(_)
            | LogEvent::RequestContext(_)
            | LogEvent::ToolCall(_)
            | LogEvent::ToolStart(_)
            | LogEvent::InnerResult(_)
            | LogEvent::ToolProgress(_)
            | LogEvent::TurnPark(_)
            | LogEvent::TurnResume(_)
            | LogEvent::Answered(_)
            | LogEvent::ToolOutcome(_)
            | LogEvent::InboxAdded(_)
            | LogEvent::InboxReplaced(_)
            | LogEvent::InboxClaimed(_)
            | LogEvent::InboxRemoved(_) => continue,
            // With logged tools, no tool calls another or asks.
            LogEvent::InnerCall(it) => {
                inner.insert(&it.dispatch.call.id);
                continue;
            }
            LogEvent::Ask(ask) if ask.kind != AskKind::Approval || inner.contains(&ask.call.id) => {
                continue;
            }
            LogEvent::Memo(memo) if memo.call.is_some() => continue,
            other if [Charge::TYPE, RetryScheduled::TYPE].contains(&other.kind()) => continue,
            _ => {}
        }
        let mut data = serde_json::to_value(record)?["data"].take();
        match (&record.event, data.as_object_mut()) {
            (LogEvent::RequestHeader(_), Some(fields)) => drop(fields.remove("reason")),
            (LogEvent::AssistantMessage(_), Some(fields)) => {
                fields.remove("request");
                // Prices change.
                fields.get_mut("usage").and_then(Value::as_object_mut).map(|it| it.remove("cost"));
            }
            (LogEvent::TurnStart(_), Some(fields)) => drop(fields.remove("prompt")),
            (LogEvent::Ask(_), Some(fields)) => drop(fields.remove("id")),
            // It may hold a time or a random number, and shows in what the loop does next.
            (LogEvent::Memo(_), Some(fields)) => drop(fields.remove("value")),
            _ => {}
        }
        remove_message_ids(&mut data);
        events.push((record.seq, json!({ record.event.kind(): data })));
    }
    Ok(events)
}

fn remove_message_ids(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_message_ids),
        Value::Object(fields)
            if ["role", "content", "source"].iter().all(|it| fields.contains_key(*it)) =>
        {
            fields.remove("id");
        }
        Value::Object(fields) => fields.values_mut().for_each(remove_message_ids),
        _ => {}
    }
}

pub(super) fn same(recorded: &Log, replayed: &Log) -> Result<()> {
    let (old, new) = (behaviour(recorded)?, behaviour(replayed)?);
    let at = old.iter().zip(&new).take_while(|(old, new)| old.1 == new.1).count();
    if at == old.len().max(new.len()) {
        return Ok(());
    }
    let place = old.get(at).map_or("after its end".into(), |(seq, _)| format!("at event {seq}"));
    let [old, new] = [old.get(at), new.get(at)].map(|event| {
        // A system prompt is one long string, which reads better in its own lines.
        event.map_or("(nothing)".into(), |(_, event)| format!("{event:#}").replace("\\n", "\\n\n"))
    });
    Err(format!(
        "it differs {place} (- recorded, + replayed):\n{}\n\
         If the change is right, run the test once with DSH_RERECORD=expected.",
        diff(&old, &new)
    )
    .into())
}

/// The lines from the first change to the last, under the event's type.
fn diff(old: &str, new: &str) -> String {
    let [old, new] = [old, new].map(|text| text.lines().collect::<Vec<_>>());
    let head = old.iter().zip(&new).take_while(|(a, b)| a == b).count();
    let rest = old[head..].iter().rev().zip(new[head..].iter().rev());
    let tail = rest.take_while(|(a, b)| a == b).count();
    let before =
        old[..head].iter().enumerate().filter(|(at, _)| *at < 2 || at + CONTEXT_LINES >= head);
    let lines = (before.map(|(_, line)| (' ', line)))
        .chain(old[head..old.len() - tail].iter().map(|line| ('-', line)))
        .chain(new[head..new.len() - tail].iter().map(|line| ('+', line)))
        .chain(old[old.len() - tail..].iter().take(CONTEXT_LINES).map(|line| (' ', line)));
    lines.map(|(mark, line)| format!("{mark} {line}\n")).collect()
}
