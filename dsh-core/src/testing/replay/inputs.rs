//! Sending a recording's input again.

use std::collections::HashMap;

use cordis::Result;
use dsh_session::event::{EndReason, InboxAdded, InboxReplaced, Queue, TurnEnd};
use dsh_session::{Log, LogEvent, Message, Projection, Source};

use super::script::{Counts, append_missing};
use crate::LocalAgent;
use crate::agent::Prompt;
use crate::testing::crashes::family::subagents_at_rest;

/// For each turn, the input that was waiting when it started and that it claimed. The rest is what
/// plugins and tools add, and they will again.
pub(super) fn turns(log: &Log) -> Vec<Vec<InboxAdded>> {
    let (mut waiting, mut turns) = (HashMap::new(), Vec::<Vec<_>>::new());
    for record in log.records() {
        match &record.event {
            LogEvent::TurnStart(_) => turns.push(Vec::new()),
            LogEvent::InboxAdded(added) => {
                waiting.insert(&added.message.id, (turns.len(), added.clone()));
            }
            LogEvent::InboxReplaced(edit) => {
                waiting
                    .entry(&edit.message.id)
                    .and_modify(|it| it.1.message = edit.message.clone());
            }
            LogEvent::InboxClaimed(claimed) => {
                let (number, claimed) = (turns.len(), claimed.ids.iter());
                let earlier =
                    claimed.filter_map(|id| waiting.remove(id)).filter(|it| it.0 < number);
                if let Some(turn) = turns.last_mut() {
                    turn.extend(earlier.map(|(_, added)| added));
                }
            }
            _ => {}
        }
    }
    turns
}

fn ends(log: &Log) -> impl Iterator<Item = &TurnEnd> {
    log.records().filter_map(|record| match &record.event {
        LogEvent::TurnEnd(end) => Some(end),
        _ => None,
    })
}

pub(super) fn check_replayable(log: &Log) -> Result<()> {
    let cut_short =
        |end: &TurnEnd| matches!(end.reason, EndReason::Cancelled { .. } | EndReason::Interrupted);
    if log.in_turn() || ends(log).any(cut_short) {
        return Err(
            "it has a turn that was cancelled or cut short, or still waits; record one that ends"
                .into(),
        );
    }
    ends(log).next().map(drop).ok_or_else(|| "it has no turn".into())
}

pub(super) fn check_no_failure(log: &Log) -> Result<()> {
    ends(log).try_for_each(|TurnEnd { turn, reason }| match reason {
        EndReason::Error { failure } => {
            Err(format!("turn {turn} failed, so the file is left as it was: {failure}").into())
        }
        _ => Ok(()),
    })
}

/// What users sent and a turn took, in its last wording.
fn prompts(log: &Log) -> Vec<&Message> {
    let (mut waiting, mut taken) = (HashMap::new(), Vec::new());
    for record in log.records() {
        match &record.event {
            LogEvent::InboxAdded(InboxAdded { message, .. })
            | LogEvent::InboxReplaced(InboxReplaced { message }) => {
                waiting.insert(&message.id, &**message);
            }
            LogEvent::InboxClaimed(claimed) => {
                taken.extend(claimed.ids.iter().filter_map(|id| waiting.remove(id)));
            }
            _ => {}
        }
    }
    taken.retain(|message| message.source == Source::User);
    taken
}

/// Not all input is sent again, and the recording may be its only copy.
pub(super) fn check_none_lost(recorded: &Log, replayed: &Log) -> Result<()> {
    let mut kept = prompts(replayed);
    for prompt in prompts(recorded) {
        let Some(at) = kept.iter().position(|it| it.content == prompt.content) else {
            let text = prompt.text();
            return Err(format!(
                "the input {text:?} would be lost, so the file is left as it was; record it anew"
            )
            .into());
        };
        kept.remove(at);
    }
    Ok(())
}

pub(super) async fn send(recorded: &Log, agent: &LocalAgent) -> Result<()> {
    let between = events_between_turns(recorded);
    for (done, mut inputs) in (0..).zip(turns(recorded)) {
        agent.idle().await?;
        subagents_at_rest(agent).await?;
        agent.idle().await?;
        if agent.session().read(Log::is_parked) {
            break;
        }
        // A plugin may have started this turn itself, or have queued some of its input.
        if agent.session().read(|log| log.position().turn) > done {
            continue;
        }
        if let Some(events) = between.get(done as usize) {
            append_missing(agent, events)?;
        }
        for queued in agent.inbox().await? {
            let same = |added: &InboxAdded| added.message.content == queued.message.content;
            if let Some(at) = inputs.iter().position(same) {
                inputs.remove(at);
            }
        }
        // Only the last may wake the agent, or the turn would start without the others.
        inputs.sort_by_key(|added| added.queue == Queue::NextTurn);
        let last = inputs.pop();
        for added in &inputs {
            agent.inject(Prompt::logged(added)).await?;
        }
        match last {
            Some(added) if added.queue == Queue::NextTurn => {
                agent.follow_up(Prompt::logged(&added)).await?
            }
            Some(added) => agent.steer(Prompt::logged(&added)).await?,
            None => continue,
        };
    }
    agent.idle().await?;
    between
        .last()
        .filter(|_| !agent.session().read(Log::in_turn))
        .map_or(Ok(()), |events| append_missing(agent, events))
}

/// Those of plugins before each turn and after the last, such as a change of mode. Like prompts, they came from outside.
fn events_between_turns(log: &Log) -> Vec<Vec<(usize, LogEvent)>> {
    let (mut all, mut counts, mut in_turn) = (vec![Vec::new()], Counts::default(), false);
    for record in log.records() {
        match (&record.event, all.last_mut()) {
            (LogEvent::TurnStart(_), _) => in_turn = true,
            (LogEvent::TurnEnd(_), _) => {
                in_turn = false;
                all.push(Vec::new());
            }
            (event @ LogEvent::Custom(_), Some(events)) if !in_turn => {
                events.push((counts.of(event), event.clone()))
            }
            _ => {}
        }
        counts.apply(record);
    }
    all
}
