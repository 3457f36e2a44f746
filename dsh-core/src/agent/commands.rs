//! What can be done to an agent. Each command is a change to its log, after which the driver is woken.
//!
//! A command needs a [`Hold`] on the session. It takes the session's lock and then `control`, so the log
//! and the driver always agree.

use std::sync::{Arc, Weak};

use dsh_session::event::{
    Answered, CancelCause, EndReason, InboxAdded, InboxRemoved, Park, Queue, Removal, TurnEnd,
    TurnPark, TurnResume,
};
use dsh_session::{
    ErrorCode, Failure, Hold, LogError, LogEvent, MessageId, Queued, Record, Source, Transaction,
};

use super::live::disposed;
use super::prompt::Keys;
use super::{Agent, Cancel, Prompt};
use crate::tool::Asking;

/// Has the open turn end for `reason`, unless there is none or it has a reason already. Returns whether
/// it did.
pub(super) fn stop_turn(log: &mut Transaction<'_>, reason: EndReason) -> Result<bool, LogError> {
    if log.open_turn().is_none_or(|turn| turn.stop.is_some()) {
        return Ok(false);
    }
    log.append(LogEvent::TurnStop(TurnEnd { turn: log.position().turn, reason })).map(|_| true)
}

impl Agent {
    /// Runs `command`, and returns once what it has logged is durable.
    pub(super) async fn durably<T>(
        &self,
        command: impl FnOnce(&Hold) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let session = &self.0.live.session;
        let done = command(&session.hold().await?);
        if done.is_ok() {
            session.flush().await?;
        }
        let released = session.release().await;
        done.and_then(|done| Ok(released.map(|()| done)?))
    }

    pub(super) fn change<T>(
        &self,
        _: &Hold,
        change: impl FnOnce(&mut Transaction<'_>) -> Result<T, LogError>,
    ) -> Result<T, Failure> {
        let live = &self.0.live;
        let changed =
            live.session.transact(|log| (!live.closing.is_cancelled()).then(|| change(log)));
        changed.ok_or_else(disposed)?.map_err(|why| Failure::new(ErrorCode::InvalidRequest, why))
    }

    /// Logs input, and returns its sequence number.
    pub(super) fn add(
        &self,
        hold: &Hold,
        prompt: Prompt,
        queue: Queue,
        wakes: bool,
    ) -> Result<u64, Failure> {
        let (message, values) = (Arc::new(prompt.message), Arc::new(prompt.values?));
        let moves_on = wakes && queue == Queue::NextTurn && message.source == Source::User;
        let session = &self.0.live.session;
        let known = prompt
            .key
            .map(|id| session.project(|keys: &Keys| (keys.added_at.get(&id).copied(), keys.len)));
        self.change(hold, |log| {
            // Those that came in since the look are searched under the lock.
            let is_twin = |it: &&Arc<Record>| matches!(&it.event, LogEvent::InboxAdded(it) if it.message.id == message.id);
            if let Some(seq) = known.and_then(|(seq, len)| seq.or(log.records_from(len).find(is_twin).map(|it| it.seq))) {
                return Ok(seq);
            }
            let added =
                log.append(LogEvent::InboxAdded(InboxAdded { queue, wakes, message, values }));
            let seq = added?.seq;
            // A person's new prompt closes a turn that no one is at work on.
            if moves_on && (log.is_parked() || !self.0.live.control.lock().has_driver) {
                stop_turn(log, EndReason::Interrupted)?;
            }
            Ok(seq)
        })
    }

    /// Cancels the open turn and the waiting input or, given `only`, that message or the turn that
    /// has claimed it.
    pub(super) fn cancel_input(
        &self,
        hold: &Hold,
        Cancel { cause, keep_inbox }: Cancel,
        only: Option<&MessageId>,
    ) -> Result<(), Failure> {
        let mut running = None;
        let stopped = self.change(hold, |log| {
            let hit = log.open_turn().is_some_and(|turn| {
                let prompt =
                    turn.prompt.as_ref().map(|it| it.message.id.clone()).unwrap_or_default();
                only.is_none_or(|id| *id == prompt || turn.claimed.contains(id))
            });
            if hit {
                stop_turn(log, cause.into())?;
                running.clone_from(&self.0.live.control.lock().turn);
            }
            let inbox = log.inbox();
            let chosen: Vec<&Queued> = match only {
                _ if keep_inbox => Vec::new(),
                Some(id) => inbox.get(id).into_iter().collect(),
                None => inbox
                    .claimed()
                    .chain(inbox.waiting(Queue::NextStep))
                    .chain(inbox.waiting(Queue::NextTurn))
                    .collect(),
            };
            let ids: Vec<_> = chosen.into_iter().map(|it| it.message.id.clone()).collect();
            if !ids.is_empty() {
                let removed = InboxRemoved { ids, why: Removal::Cancelled(cause) };
                log.append(LogEvent::InboxRemoved(removed))?;
            }
            Ok(hit)
        });
        running.inspect(|turn| turn.token.cancel());
        let stopped = stopped?;
        if stopped || only.is_none() {
            self.cancel_subagents();
        }
        if stopped {
            self.wake();
        }
        Ok(())
    }

    fn cancel_subagents(&self) {
        let (live, by_parent) = (&self.0.live, Cancel::by(CancelCause::Parent));
        let open = Vec::from_iter(live.control.lock().subagents.iter().filter_map(Weak::upgrade));
        for child in open.into_iter().map(Agent) {
            // Only one that is closing refuses.
            match child.0.live.session.try_hold() {
                Some(hold) => drop(child.cancel_input(&hold, by_parent, None)),
                None => {
                    drop(live.scope.spawn(async move { drop(child.cancel_with(by_parent).await) }))
                }
            }
        }
    }

    pub(super) fn log_answer(&self, hold: &Hold, answered: Answered) -> Result<(), Failure> {
        self.change(hold, |log| log.append(LogEvent::Answered(answered.into())).map(drop))
    }

    /// Takes back a pause, and has the listeners consulted about an ask.
    pub(super) fn unpark(&self, hold: &Hold) -> Result<(), Failure> {
        let live = &self.0.live;
        self.change(hold, |log| {
            live.control.lock().pause = false;
            let parked = log.open_turn().and_then(|turn| turn.parked);
            if parked.is_some_and(|why| why != Park::Ask || live.scope.has_listeners::<Asking>()) {
                log.append(LogEvent::TurnResume(TurnResume {}))?;
            }
            Ok(())
        })
    }

    pub(super) fn request_pause(&self, hold: &Hold) -> Result<(), Failure> {
        self.change(hold, |log| {
            let mut control = self.0.live.control.lock();
            control.pause = control.has_driver;
            let open =
                log.open_turn().filter(|it| it.stop.is_none() && it.parked != Some(Park::Pause));
            if open.is_some_and(|turn| turn.parked.is_some() || !control.has_driver) {
                log.append(LogEvent::TurnPark(TurnPark { why: Park::Pause }))?;
            }
            Ok(())
        })
    }
}
