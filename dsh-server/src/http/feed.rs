//! A session's events for one client. It is a cursor, so a client that stalls holds nothing but its place.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use dsh_core::agent::AgentCreated;
use dsh_core::prelude::*;
use dsh_core::session::event::DeltaKind;
use dsh_core::session::store::StoreError;
use dsh_core::session::{Follower, Log, Owner, Record, Session, SessionHeader, SessionId, Update};
use futures_util::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::Notify;

use super::hub::Hub;
use super::problem::Problem;

const PAGE: usize = 256;
/// How often it looks for what another process has stored.
const POLL: Duration = Duration::from_millis(500);

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Item {
    Record(Arc<Record>),
    Note(Note),
}

#[derive(Serialize)]
#[serde(tag = "type", content = "data", rename_all = "lowercase")]
pub(super) enum Note {
    Delta {
        kind: DeltaKind,
        text: String,
    },
    /// The stream ends, and trying again may help.
    Error {
        error: String,
    },
    Deleted {},
}

#[derive(Default)]
struct Open {
    count: usize,
    of_owner: HashMap<Option<Owner>, usize>,
    /// Notified when the session's agent is opened. Each feed holds one share.
    of_session: HashMap<SessionId, Arc<Notify>>,
}

pub(super) struct Streams(Arc<Mutex<Open>>);

impl Streams {
    pub(super) fn new(ctx: &Context) -> Self {
        let open = Arc::<Mutex<Open>>::default();
        let own = open.clone();
        ctx.on(move |it: &AgentCreated| {
            own.lock().of_session.get(it.agent.id()).into_iter().for_each(|it| it.notify_waiters())
        });
        Self(open)
    }
}

struct Feed {
    hub: Arc<Hub>,
    header: Arc<SessionHeader>,
    opened: Option<Arc<Notify>>,
    next: u64,
    stored: VecDeque<Arc<Record>>,
    /// It doesn't keep the agent open.
    live: Option<(Session, Follower)>,
}

impl Drop for Feed {
    fn drop(&mut self) {
        let (open, owner) = (&mut *self.hub.streams.0.lock(), &self.header.owner);
        open.count -= 1;
        open.of_owner.get_mut(owner).into_iter().for_each(|count| *count -= 1);
        if open.of_owner.get(owner) == Some(&0) {
            open.of_owner.remove(owner);
        }
        if self.opened.take().is_some_and(|it| Arc::strong_count(&it) == 2) {
            open.of_session.remove(&self.header.id);
        }
    }
}

/// Work that takes the session's writer has a task of its own, since a slow client's stream is not polled.
async fn detached(
    work: impl Future<Output = Result<(), StoreError>> + Send + 'static,
) -> Result<(), StoreError> {
    tokio::spawn(work).await.map_err(StoreError::other)?
}

impl Feed {
    async fn next(&mut self) -> Result<Item, StoreError> {
        loop {
            if let Some(record) = self.stored.pop_front() {
                self.next = record.seq + 1;
                return Ok(Item::Record(record));
            }
            match self.live.is_some() {
                true if let Some(item) = self.follow().await? => return Ok(item),
                true => {}
                false => self.read_store().await?,
            }
        }
    }

    async fn follow(&mut self) -> Result<Option<Item>, StoreError> {
        let Some((session, follower)) = &mut self.live else { return Ok(None) };
        // A parked session has no writer, so another process may take it further.
        let update = match session.read(Log::is_parked) {
            true => tokio::time::timeout(POLL, follower.next()).await,
            false => Ok(follower.next().await),
        };
        match update {
            // Its chunk is logged already, and comes next.
            Ok(Some(Update::Delta(..))) if session.synced() > self.next => {}
            Ok(Some(Update::Delta(kind, text))) => {
                return Ok(Some(Item::Note(Note::Delta { kind, text })));
            }
            Ok(Some(Update::Record(record))) => {
                let (own, seq) = (session.clone(), record.seq);
                // What a client has seen must not be lost in a crash, and its number given to another event.
                if session.synced() <= seq {
                    detached(async move { own.flush_to(seq + 1).await }).await?;
                }
                // The log's own copy has lost any attachment's content by now.
                self.stored.extend(session.read(|log| log.get(seq).cloned()));
            }
            Ok(None) => self.live = None,
            Err(_) => {
                let own = session.clone();
                detached(async move { own.refresh().await }).await?;
            }
        }
        Ok(None)
    }

    async fn read_store(&mut self) -> Result<(), StoreError> {
        let (Hub { agents, sessions, ctx, .. }, id) = (&*self.hub, &self.header.id);
        let opened = self.opened.clone().unwrap_or_default().notified_owned();
        let open = agents.get(id).and_then(|it| Some(it.local()?.session().clone()));
        if let Some(session) = open.filter(|it| *it.header() == *self.header) {
            self.live = Some((session.clone(), session.follow(self.next)));
            return Ok(());
        }
        let records = sessions.read_from(ctx, id, self.next, PAGE).await?;
        // Asked after the read, it covers that: the id may have gone to another's session.
        if sessions.info(ctx, id).await?.header != self.header {
            return Err(StoreError::NotFound(id.clone()));
        }
        if records.is_empty() {
            tokio::time::timeout(POLL, opened).await.ok();
        }
        self.stored.extend(records);
        Ok(())
    }
}

/// The durable records from the one numbered `from`, with the deltas of a reply as they come. It ends with the server.
pub(super) fn open(
    hub: Arc<Hub>,
    header: Arc<SessionHeader>,
    from: u64,
) -> Result<impl Stream<Item = Item> + Send + use<>, Problem> {
    let opened = {
        let (open, config) = (&mut *hub.streams.0.lock(), &hub.config);
        let own = open.of_owner.get(&header.owner).copied().unwrap_or(0);
        if open.count >= config.max_streams || own >= config.max_streams_per_owner {
            return Err(Problem::new(
                StatusCode::TOO_MANY_REQUESTS,
                "too many event streams are open; close one",
            ));
        }
        open.count += 1;
        open.of_owner.insert(header.owner.clone(), own + 1);
        open.of_session.entry(header.id.clone()).or_default().clone()
    };
    let unloaded = hub.ctx.stale();
    let feed =
        Feed { hub, header, opened: Some(opened), next: from, stored: VecDeque::new(), live: None };
    let items = stream::unfold(Some(feed), async |feed| {
        let mut feed = feed?;
        Some(match feed.next().await {
            Ok(item) => (item, Some(feed)),
            Err(StoreError::NotFound(_)) => (Item::Note(Note::Deleted {}), None),
            Err(error) => {
                let Problem { error, cause, .. } = error.into();
                cause.into_iter().for_each(|cause| {
                    feed.hub.ctx.report(format!("an event stream ended: {cause}"))
                });
                (Item::Note(Note::Error { error }), None)
            }
        })
    });
    Ok(items.take_until(unloaded))
}
