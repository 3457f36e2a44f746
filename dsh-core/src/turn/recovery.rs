//! Taking up a turn that has begun: replaying its loop, or starting one over.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use dsh_session::event::{
    InboxAdded, InboxReplaced, Memo, MemoKind, Place, Removal, StepStart, TurnRestart,
};
use dsh_session::{Failure, Log, LogEvent, Message, MessageId, RequestHeader};
use serde::Deserialize;
use serde_json::Value;

use super::journal::{Entry, Journal};
use super::memos::Operation;
use super::{Admission, Halt, Turn, remove_claimed};
use crate::tool::batch::{self, Mode};

impl Turn {
    /// Has each operation that is in the log return its logged result.
    pub(crate) fn replay(&mut self) {
        let log = self.agent().session().log();
        self.journal = Journal::read(&log, &self.state.memos);
        self.state.replaying.store(!self.journal.entries.is_empty(), SeqCst);
        if let Some(chosen) = self.journal.settings.take() {
            self.settings = chosen;
        }
        // The steps before a restart are not replayed.
        let steps = self.journal.entries.iter().filter(|(it, _)| matches!(it, Entry::Step(..)));
        self.position.step = log.position().step - steps.count() as u32;
        self.resumed = true;
    }

    /// Settles the open step, so that `running` can start on the history as it stands.
    pub(crate) async fn restart(&mut self, running: TurnRestart) -> Result<(), Failure> {
        let settled = batch::run(&self.state, Mode::Settle).await?;
        self.state.check_live()?;
        if settled.is_none() {
            return self.state.wait_for_calls().await;
        }
        self.position = self.agent().session().transact(|log| {
            log.end_step()?;
            log.append(LogEvent::TurnRestart(running)).map(|_| log.position())
        })?;
        self.resumed = true;
        Ok(())
    }

    /// Whether the loop has returned short of what the log shows it to have done.
    pub(crate) fn stopped_short(&self) -> bool {
        self.owes_calls || !self.journal.entries.is_empty()
    }

    /// The next logged operation. `None` if the loop has caught up, and so acts for real.
    pub(super) fn next_logged(&mut self) -> Option<Entry> {
        let (entry, history) = self.journal.entries.pop_front().unzip();
        self.journal.then = history;
        self.state.replaying.store(!self.journal.entries.is_empty(), SeqCst);
        entry
    }

    /// Notes a result that no other event shows.
    pub(super) fn note(&self, kind: MemoKind, result: Result<Value, Failure>) {
        let place = Place { step: self.position.step, nth: 0 };
        self.state.note(Operation { kind, key: String::new(), place }.memo(None, result));
    }

    pub(super) async fn replay_step(
        &mut self,
        entry: Entry,
    ) -> Result<Option<RequestHeader>, Failure> {
        match entry {
            Entry::Step(start, entered) => self.reenter(start, &entered).await.map(Some),
            Entry::Noted(Memo { kind: MemoKind::Step, failure: Some(failure), .. }) => Err(failure),
            Entry::Noted(Memo { kind: MemoKind::Step, value, .. }) => {
                self.ending = Deserialize::deserialize(value).unwrap_or_default();
                self.refuse_input().map(|()| None)
            }
            _ => self.state.halt(Halt::Diverged).await,
        }
    }

    /// The header of a step that will make no request of its own.
    fn past_header(&self) -> RequestHeader {
        let (agent, mut header) = (self.agent(), RequestHeader::new(self.settings.clone()));
        let last = agent.session().read(|log| log.request_header().cloned());
        header.system = last.map(|last| last.system.clone()).unwrap_or_default();
        header.tools = agent.services().tools.offered(agent);
        header
    }

    async fn reenter(
        &mut self,
        start: StepStart,
        entered: &[Arc<Message>],
    ) -> Result<RequestHeader, Failure> {
        let (session, own) = (self.agent().session().clone(), std::mem::take(&mut self.input));
        self.position = start.number();
        if !session.read(|log| log.in_step() && log.position() == self.position) {
            return Ok(self.past_header());
        }
        // The open step goes on with the prompt and the tools of this build.
        let claimed =
            |log: &Log| log.inbox().claimed().map(|it| Message::clone(&it.message)).collect();
        let mut messages: Vec<_> = session.read(claimed);
        messages.extend(own);
        let header = match self.prepare(&mut messages).await {
            // The step has had its request, and only its calls are left.
            Err(failure) if !self.journal.entries.is_empty() => {
                self.agent().context().report(failure);
                self.past_header()
            }
            prepared => prepared?,
        };
        if entered.len() < start.inputs && self.journal.entries.is_empty() {
            // The log was cut among its input. All of that passes the listeners again, and the rest enters.
            let sent = session
                .read(|log| Vec::from_iter(entered.iter().filter_map(|it| as_sent(log, &it.id))));
            messages.splice(..0, sent);
            let mut entered: Vec<_> = entered.iter().collect();
            let Admission::Enter(mut rest) = self.admit(self.position, messages).await? else {
                return self.state.halt(Halt::Diverged).await;
            };
            rest.retain(|new| {
                let same = |old: &&Arc<Message>| {
                    old.id == new.id || old.content == new.content && old.source == new.source
                };
                entered.iter().position(same).map(|at| entered.remove(at)).is_none()
            });
            session.transact(|log| rest.into_iter().try_for_each(|it| log.append(it).map(drop)))?;
            self.journal.then = None;
        }
        session.transact(|log| remove_claimed(log, Removal::Handled, |_| true))?;
        Ok(header)
    }
}

/// Input as it was in the inbox.
fn as_sent(log: &Log, id: &MessageId) -> Option<Message> {
    log.records().rev().find_map(|record| match &record.event {
        LogEvent::InboxAdded(InboxAdded { message, .. })
        | LogEvent::InboxReplaced(InboxReplaced { message })
            if message.id == *id =>
        {
            Some(Message::clone(message))
        }
        _ => None,
    })
}
