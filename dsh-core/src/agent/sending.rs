//! How a run begins: its command, and where in the log it then follows from.

use dsh_session::event::{Answered, CancelCause, Queue};
use dsh_session::{ErrorCode, Failure, Follower, Hold, Log, LogEvent, MessageId};

use super::outcome::Tracker;
use super::{Agent, Cancel, Proceeding, Prompt};

/// What a run does before it follows the log.
pub(super) enum Command {
    Prompt(Prompt),
    /// A prompt that is logged only so that it can be cancelled.
    Withdrawn(Prompt),
    Attach,
    Proceed,
    Answer(Answered),
}

pub(super) struct Following {
    pub(super) follower: Follower,
    /// Set if it is not the one that the run began with.
    pub(super) tracker: Option<Box<Tracker>>,
    /// How many records the follower has passed.
    pub(super) seen: u64,
    /// The length of the log once the command was in it.
    pub(super) sent: u64,
    /// Events before this many records are not streamed.
    pub(super) quiet: u64,
}

impl Agent {
    pub(super) fn carry_out(
        &self,
        hold: &Hold,
        id: &MessageId,
        command: Command,
    ) -> Result<Following, Failure> {
        let session = &self.0.live.session;
        let follow = |from, tracker, sent, quiet| Following {
            follower: session.follow(from),
            tracker,
            seen: from,
            sent,
            quiet,
        };
        let unknown = |what: String| {
            Failure::new(ErrorCode::InvalidRequest, format!("the session `{}` {what}", self.id()))
        };
        // The log before the command shows which turn it is for, however soon that ends.
        let before = || session.log();
        let log = match command {
            Command::Prompt(prompt) => {
                let seq = self.add(hold, prompt, Queue::NextTurn, true)?;
                // A turn that starts now stores the prompt before its first request. One that must
                // wait is stored meanwhile.
                if !self.wake() {
                    let session = session.clone();
                    let store = async move { session.flush().await };
                    self.0.live.scope.spawn(store).label("store a prompt");
                }
                return Ok(follow(seq, None, seq + 1, 0));
            }
            Command::Withdrawn(prompt) => {
                let seq = self.add(hold, prompt, Queue::NextTurn, false)?;
                self.cancel_input(hold, Cancel::by(CancelCause::User), Some(id))?;
                return Ok(follow(seq, None, seq + 1, 0));
            }
            Command::Attach => {
                let seq = added_at(&before(), id);
                let seq = seq.ok_or_else(|| unknown(format!("has no prompt `{id}`")))?;
                // After a restart nothing is running that would give the prompt its outcome.
                self.wake();
                return Ok(follow(seq, None, seq + 1, 0));
            }
            Command::Proceed => {
                let log = before();
                self.unpark(hold)?;
                self.0.live.scope.emit(&Proceeding { agent: self.to_local() });
                log
            }
            Command::Answer(answered) => {
                let log = before();
                self.log_answer(hold, answered).map(|()| log)?
            }
        };
        let sent = session.read(Log::len);
        let (from, tracker) =
            current_turn(&log).ok_or_else(|| unknown("has had no turn".into()))?;
        self.wake();
        Ok(follow(from, Some(Box::new(tracker)), sent, log.len()))
    }
}

fn added_at(log: &Log, id: &MessageId) -> Option<u64> {
    log.records().rev().find_map(|record| match &record.event {
        LogEvent::InboxAdded(added) if added.message.id == *id => Some(record.seq),
        _ => None,
    })
}

/// Where to follow the turn that is open, or else next, or else last.
pub(super) fn current_turn(log: &Log) -> Option<(u64, Tracker)> {
    let inbox = log.inbox();
    if !log.in_turn() && inbox.wakes() {
        let steering = || inbox.waiting(Queue::NextStep).find(|queued| queued.wakes);
        let id = &inbox.waiting(Queue::NextTurn).next().or_else(steering)?.message.id;
        return Some((added_at(log, id)?, Tracker::new(id.clone())));
    }
    let message = log.open_turn().and_then(|turn| Some(turn.prompt.as_ref()?.message.clone()));
    let (seq, prompt) = log.records().rev().find_map(|record| match &record.event {
        LogEvent::TurnStart(start) => Some((record.seq, start.prompt.clone().unwrap_or_default())),
        _ => None,
    })?;
    Some((seq, Tracker::in_turn_of(prompt, message)))
}
