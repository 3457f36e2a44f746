//! Asking a person: for a policy's approval, or a tool's question.

use std::future::ready;
use std::pin::pin;

use dsh_session::event::{Answer, Answered, Ask, AskKind};
use dsh_session::{ErrorCode, Failure, LogEvent, Update};
use futures_util::StreamExt;
use futures_util::future::{Either, select};
use serde_json::Value;

use super::{Asking, Call};

impl Call {
    /// Whether this call, with these very arguments, has been approved.
    pub fn is_approved(&self) -> bool {
        matches!(self.logged_ask(&AskKind::Approval), Some((_, Some(Answer::Approved { .. }))))
    }

    /// Its ask of this kind, and the answer if that has come.
    pub(super) fn logged_ask(&self, kind: &AskKind) -> Option<(Ask, Option<Answer>)> {
        self.agent().session().read(|log| log.open_call(self.id())?.ask(kind).cloned())
    }

    /// Logs the ask, unless the log has it, and returns its durable answer. `None` means that there
    /// is none yet, and so the turn must park.
    pub(super) async fn seek_answer(
        &self,
        kind: AskKind,
        text: String,
        details: Value,
    ) -> Result<Option<Answer>, Failure> {
        let (session, ctx) = (self.agent().session(), self.agent().context());
        let from = session.read(dsh_session::Log::len);
        let (ask, answer) = match self.logged_ask(&kind) {
            Some(logged) => logged,
            None => {
                let id = format!("a{:016x}", ctx.runtime().random()).into();
                let mut ask = Ask::new(id, self.raw().clone(), kind, text);
                ask.details = details;
                session.append(LogEvent::Ask(ask.clone().into()))?;
                (ask, None)
            }
        };
        if answer.is_none() && ctx.has_listeners::<Asking>() {
            session.flush().await?;
            self.agent().services().draining.until_cancelled(self.consult(&ask, from)).await;
        }
        let answer = self.logged_ask(&ask.kind).and_then(|(_, answer)| answer);
        match answer {
            Some(_) => session.flush().await?,
            None => self.turn().blocked_on.lock().push(ask.id),
        }
        Ok(answer)
    }

    /// Waits for the listeners, or for an answer that comes through the agent meanwhile.
    async fn consult(&self, ask: &Ask, from: u64) {
        let (session, ctx) = (self.agent().session(), self.agent().context());
        let mut follower = session.follow(from);
        follower.skip_deltas();
        let answered = follower.any(|update| {
            let Update::Record(record) = update else { return ready(false) };
            ready(matches!(&record.event, LogEvent::Answered(it) if it.ask == ask.id))
        });
        let listeners = pin!(ctx.serial(Asking { call: self.clone(), ask: ask.clone() }));
        let Either::Right((said, _)) = select(answered, listeners).await else { return };
        let logged = said.and_then(|answer| {
            session.transact(|log| {
                let answer = answer.filter(|_| log.asks().any(|open| open.id == ask.id));
                let answered = answer.map(|answer| Answered { ask: ask.id.clone(), answer });
                Ok(answered.map(|it| log.append(LogEvent::Answered(it.into()))).transpose()?)
            })
        });
        if let Err(error) = logged {
            let message =
                format!("`{}` stays unanswered, since a listener failed: {error}", ask.id);
            ctx.report(Failure::new(ErrorCode::Plugin, message));
        }
    }
}
