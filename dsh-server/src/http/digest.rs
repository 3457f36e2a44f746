//! What a list shows of a session, gathered from its log once and then kept up to date.

use std::collections::HashMap;
use std::sync::Arc;

use dsh_core::prelude::*;
use dsh_core::session::store::{SessionInfo, StoreError};
use dsh_core::session::{
    LogEvent, Record, Removed, SessionHeader, SessionId, Sessions, Source, Usage,
};
use dsh_tools::plan::PlanModeSet;
use dsh_tools::titles::TitleSet;
use dsh_tools::todos::{Todo, TodosWritten};
use parking_lot::Mutex;

/// A request waits for this many records at most. The rest of a long log is read behind it.
const AT_ONCE: usize = 500;
const PAGE: usize = 4096;
const MAX_KEPT: usize = 20_000;

#[derive(Clone, Default)]
pub(super) struct Digest {
    len: u64,
    is_being_read: bool,
    pub(super) title: Option<String>,
    pub(super) model: Option<String>,
    pub(super) plan_mode: bool,
    pub(super) todos: Vec<Todo>,
    pub(super) usage: Usage,
}

impl Digest {
    fn apply(&mut self, record: &Record) {
        self.len = record.seq + 1;
        self.usage += record.event.usage().unwrap_or_default();
        match &record.event {
            LogEvent::InboxAdded(it)
                if self.title.is_none() && it.message.source == Source::User =>
            {
                self.title =
                    it.message.text().trim().lines().next().map(|line| format!("{line:.60}"));
            }
            LogEvent::RequestHeader(change) => {
                self.model = Some(change.header.settings.model.to_string())
            }
            event if let Some(Ok(TitleSet { title, .. })) = event.decode() => {
                self.title = Some(title)
            }
            event if let Some(Ok(TodosWritten { todos, .. })) = event.decode() => {
                self.todos = todos
            }
            event if let Some(Ok(PlanModeSet { on, .. })) = event.decode() => self.plan_mode = on,
            _ => {}
        }
    }
}

type Kept = HashMap<SessionId, (Arc<SessionHeader>, Digest)>;

#[derive(Clone)]
pub(super) struct Digests {
    ctx: Context,
    sessions: Arc<Sessions>,
    kept: Arc<Mutex<Kept>>,
}

impl Digests {
    pub(super) fn new(ctx: &Context, sessions: Arc<Sessions>) -> Self {
        let kept = Arc::<Mutex<Kept>>::default();
        let own = kept.clone();
        ctx.on(move |removed: Removed| async move {
            match removed {
                Removed::Session(id) => drop(own.lock().remove(&id)),
                Removed::Owner(owner) => {
                    own.lock().retain(|_, (header, _)| header.owner.as_ref() != Some(&owner))
                }
                _ => own.lock().clear(),
            }
            Ok(())
        });
        Self { ctx: ctx.clone(), sessions, kept }
    }

    fn change<T>(
        &self,
        header: &Arc<SessionHeader>,
        change: impl FnOnce(&mut Digest) -> T,
    ) -> Option<T> {
        self.kept
            .lock()
            .get_mut(&header.id)
            .filter(|(own, _)| own == header)
            .map(|(_, digest)| change(digest))
    }

    /// Reads one more page, and says whether that was full.
    async fn advance(&self, header: &Arc<SessionHeader>, limit: usize) -> Result<bool, StoreError> {
        let Some(from) = self.change(header, |it| it.len) else { return Ok(false) };
        let records = self.sessions.read_from(&self.ctx, &header.id, from, limit).await?;
        self.change(header, |it| {
            records
                .iter()
                .skip((it.len - from.min(it.len)) as usize)
                .for_each(|record| it.apply(record))
        });
        Ok(records.len() == limit)
    }

    /// A session that can't be read is listed all the same.
    pub(super) async fn of(&self, SessionInfo { header, len, .. }: &SessionInfo) -> Digest {
        if self.change(header, |_| ()).is_none() {
            let mut kept = self.kept.lock();
            if kept.len() >= MAX_KEPT {
                kept.clear();
            }
            kept.insert(header.id.clone(), (header.clone(), Digest::default()));
        }
        let is_due = self.change(header, |it| it.len < *len && !it.is_being_read).unwrap_or(false);
        if is_due
            && self.advance(header, AT_ONCE).await.unwrap_or(false)
            && self
                .change(header, |it| !std::mem::replace(&mut it.is_being_read, true))
                .unwrap_or(false)
        {
            let (all, header) = (self.clone(), header.clone());
            let read_on = async move {
                while all.advance(&header, PAGE).await.unwrap_or(false) {}
                all.change(&header, |it| it.is_being_read = false);
            };
            self.ctx.spawn(read_on).label("read a long session");
        }
        self.change(header, |it| it.clone()).unwrap_or_default()
    }
}
