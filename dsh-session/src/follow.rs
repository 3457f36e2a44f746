//! Reading a session as it grows.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use event_listener::EventListener;
use futures_util::Stream;

use crate::event::{AssistantChunk, DeltaKind};
use crate::session::State;
use crate::{LogEvent, Record, Session};

/// What a [`Follower`] yields.
#[derive(Debug, Clone, PartialEq)]
pub enum Update {
    /// The next record.
    Record(Arc<Record>),
    /// One delta of a reply, as soon as it arrives. The `assistant/chunk` that holds it follows.
    Delta(DeltaKind, String),
}

/// A stream of a session's records and deltas, which ends when the session is closed.
///
/// It is a cursor, not a queue. A follower that stalls costs nothing and holds no one up, and when
/// it goes on it gets the same deltas that a quick one got.
#[derive(Debug)]
pub struct Follower {
    session: Session,
    next: u64,
    deltas: bool,
    /// How many deltas, and bytes, of the coming `assistant/chunk` it has yielded.
    seen: (usize, usize),
    changed: Option<EventListener>,
}

impl Session {
    /// Follows the log from the sequence number `from`.
    pub fn follow(&self, from: u64) -> Follower {
        Follower { session: self.clone(), next: from, deltas: true, seen: (0, 0), changed: None }
    }
}

impl Follower {
    /// From now on, yields records only.
    pub fn skip_deltas(&mut self) {
        self.deltas = false;
    }

    fn next_delta(seen: &mut (usize, usize), pack: &AssistantChunk) -> Option<Update> {
        let (count, start) = *seen;
        let end = start + *pack.lengths.get(count)? as usize;
        *seen = (count + 1, end);
        Some(Update::Delta(pack.kind, pack.text.get(start..end)?.to_owned()))
    }
}

impl Stream for Follower {
    type Item = Update;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Update>> {
        let Self { session, next, deltas, seen, changed } = self.get_mut();
        loop {
            if let Some(listener) = changed {
                ready!(Pin::new(listener).poll(cx));
                *changed = None;
            }
            let State { log, pack, closed, records_awaited, deltas_awaited, .. } =
                &mut *session.0.state.lock();
            let record = log.get(*next);
            let pack = match record.map(|record| &record.event) {
                Some(LogEvent::AssistantChunk(pack)) => Some(pack),
                Some(_) => None,
                None => pack.as_ref().filter(|_| *next == log.len()),
            };
            if let Some(delta) =
                pack.filter(|_| *deltas).and_then(|pack| Self::next_delta(seen, pack))
            {
                return Poll::Ready(Some(delta));
            }
            if let Some(record) = record {
                *next += 1;
                *seen = if pack.is_some() { (0, 0) } else { *seen };
                return Poll::Ready(Some(Update::Record(record.clone())));
            }
            if *closed {
                return Poll::Ready(None);
            }
            *records_awaited = true;
            *deltas_awaited |= *deltas;
            *changed = Some(session.0.changed.listen());
        }
    }
}
