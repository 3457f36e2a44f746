//! The service through which sessions are created and opened, and the plugins of this crate.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cordis::{BoxPlugin, Context, Effect, Fiber, Inject, IntoPlugin, KernelError, Registry};
use futures_util::{Stream, TryStreamExt, stream};

use crate::event::Attachment;
use crate::log::check_json;
use crate::session::unix_millis;
use crate::store::{
    Domain, Filter, JsonlStore, LogWriter, MemoryStore, PAGE, Page, SessionInfo, SessionStore,
    Storage, StoreError,
};
use crate::{
    ForkPoint, Log, LogError, LogEvent, Owner, Record, Session, SessionHeader, SessionId,
    Transaction,
};

/// A scope has one store, so all are registered under one name.
const STORE: &str = "store";
const STORE_LABEL: &str = "the session store";

/// How long a follower waits before it asks the store again: at first, and once the session is quiet.
const POLL: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_millis(250);

/// `session/removed`: sessions are gone from the store, and so what a plugin has derived from them must go too. The
/// removal waits for the listeners, and fails if one does.
#[derive(Debug, Clone, cordis::Event)]
#[event(name = "session/removed", parallel(()))]
#[non_exhaustive]
pub enum Removed {
    /// This one.
    Session(SessionId),
    /// All of this owner.
    Owner(Owner),
}

/// Creates, opens and lists sessions, in whichever store is registered for the caller's scope.
#[cordis::service(name = "sessions")]
#[derive(Debug, Clone)]
pub struct Sessions {
    stores: Arc<Registry<Box<dyn SessionStore>>>,
}

/// Plugin: provides [`Sessions`], with no store yet.
///
/// # Errors
/// If the service is provided already.
pub async fn sessions(ctx: Context) -> cordis::Result<()> {
    ctx.provide(Arc::new(Sessions { stores: Arc::new(Registry::new("session")) }))?;
    Ok(())
}

/// Plugin: keeps sessions in a [`MemoryStore`], until it unloads.
///
/// # Errors
/// If its scope has a store already.
pub async fn memory_store(ctx: Context, sessions: Inject<Sessions>) -> cordis::Result<()> {
    sessions.register_store(&ctx, MemoryStore::default())?;
    Ok(())
}

/// Plugin: keeps sessions in a [`JsonlStore`] in `folder`, which is created when it is first needed.
pub fn jsonl_store(folder: impl Into<PathBuf>) -> BoxPlugin {
    let folder = folder.into();
    let plugin = |ctx: Context, sessions: Inject<Sessions>| async move {
        let folder = std::path::absolute(folder)?;
        sessions.register_store(&ctx, JsonlStore::new(folder, ctx.runtime().clone()))?;
        Ok(())
    };
    plugin.named("dsh_session::jsonl_store")
}

impl Sessions {
    /// Makes `store` that of the scope of `ctx`, until the effect is undone.
    ///
    /// # Errors
    /// If that scope has a store already.
    #[track_caller]
    pub fn register_store(
        &self,
        ctx: &Context,
        store: impl SessionStore,
    ) -> Result<Effect, KernelError> {
        Ok(self.stores.insert(ctx, STORE, Box::new(store))?.label(STORE_LABEL))
    }

    /// Whether `fiber` has registered a store.
    pub fn has_store_of(&self, fiber: &Fiber) -> bool {
        fiber.effects().iter().any(|it| it.label == STORE_LABEL)
    }

    /// Stores a new session and opens it. Its appends are announced in the scope of `ctx`.
    ///
    /// # Errors
    /// [`StoreError::Exists`] if the id is taken. A child must have its parent's owner.
    pub async fn create(
        &self,
        ctx: &Context,
        header: SessionHeader,
    ) -> Result<Session, StoreError> {
        let header = self.complete(ctx, SessionHeader { forked_from: None, ..header }).await?;
        let writer = self.with_store(ctx, |store| store.create(header.clone())).await?;
        Ok(Session::new(ctx.clone(), self.clone(), Log::new(header), writer))
    }

    async fn complete(
        &self,
        ctx: &Context,
        header: SessionHeader,
    ) -> Result<Arc<SessionHeader>, StoreError> {
        check_header(&header)?;
        if let Some(parent) = &header.parent {
            check_same_owner(&self.info(ctx, parent).await?.header, &header)?;
        }
        Ok(Arc::new(SessionHeader { created_at: unix_millis(&**ctx.runtime()), ..header }))
    }

    /// Stores and opens a session that begins with the events of `source`, up to and including the one
    /// numbered `last`, or all that are stored. They are shared, not copied, and stay when `source` is
    /// deleted.
    ///
    /// Calls that have no result by then are not run in the fork: each gets an error that says whether
    /// it may have run. A turn that is open stays open.
    ///
    /// # Errors
    /// If the id is taken, there is no such event, or `header` has another owner than `source`.
    pub async fn fork(
        &self,
        ctx: &Context,
        source: &SessionId,
        last: Option<u64>,
        header: SessionHeader,
    ) -> Result<Session, StoreError> {
        self.fork_log(ctx, &self.read(ctx, source).await?, last, header).await
    }

    /// All of `log` must be stored.
    pub(crate) async fn fork_log(
        &self,
        ctx: &Context,
        log: &Log,
        last: Option<u64>,
        header: SessionHeader,
    ) -> Result<Session, StoreError> {
        let (source, len) = (log.header(), last.map_or(log.len(), |last| last.saturating_add(1)));
        check_same_owner(source, &header)?;
        let past_the_end = || {
            let why = format!("`{}` has {} events, numbered from 0", source.id, log.len());
            LogError::new(format_args!("a fork at event {}", last.unwrap_or(0)), why)
        };
        let shared = (len <= log.len()).then(|| log.prefix(len)).flatten();
        let shared = shared.ok_or_else(past_the_end)?;
        let forked_from = Some(ForkPoint { session: source.id.clone(), len });
        let header = self.complete(ctx, SessionHeader { forked_from, ..header }).await?;
        let (source, state) = (source.clone(), shared.state());
        let writer = self.with_store(ctx, |it| it.fork(source, header.clone(), state)).await?;
        self.start(ctx, shared.with_header(header), writer).await
    }

    /// Stores `log`, such as an [imported](crate::import) one, as a session of `owner` under the id in
    /// its header. It is no other session's fork or child.
    ///
    /// # Errors
    /// [`StoreError::Exists`] if the id is taken. If the store fails, nothing of it is stored.
    pub async fn import(
        &self,
        ctx: &Context,
        log: &Log,
        owner: Option<Owner>,
    ) -> Result<(), StoreError> {
        log.check_contents()?;
        let header = SessionHeader { owner, parent: None, ..log.standalone_header() };
        check_header(&header)?;
        let (records, state) = (log.records().cloned().collect(), log.state());
        self.with_store(ctx, |store| store.import(Arc::new(header), records, state)).await
    }

    /// Opens a stored session as its one writer. That alone appends nothing. A
    /// [torn last record](Log::torn) is [reported](Context::report).
    ///
    /// # Errors
    /// [`StoreError::NotFound`], [`StoreError::Locked`], or an error that locates damage.
    pub async fn open(&self, ctx: &Context, id: &SessionId) -> Result<Session, StoreError> {
        let writer = self.writer(ctx, id).await?;
        match self.read(ctx, id).await {
            Ok(log) => {
                log.torn().cloned().into_iter().for_each(|torn| ctx.report(torn));
                self.start(ctx, log, writer).await
            }
            Err(error) => {
                writer.close().await;
                Err(error)
            }
        }
    }

    async fn start(
        &self,
        ctx: &Context,
        log: Log,
        writer: Box<dyn LogWriter>,
    ) -> Result<Session, StoreError> {
        let session = Session::new(ctx.clone(), self.clone(), log, writer);
        // This is also for a fork whose maker died before it got this far.
        if session.read(Log::has_inherited_calls) {
            session.transact(|log: &mut Transaction<'_>| log.abandon_calls())?;
            session.flush().await?;
        }
        session.release().await?;
        Ok(session)
    }

    pub(crate) async fn writer(
        &self,
        ctx: &Context,
        id: &SessionId,
    ) -> Result<Box<dyn LogWriter>, StoreError> {
        self.with_store(ctx, |store| store.writer(id.clone())).await
    }

    /// What the store has of a session, whether or not it has a writer.
    ///
    /// # Errors
    /// [`StoreError::NotFound`], or an error that locates damage.
    pub async fn read(&self, ctx: &Context, id: &SessionId) -> Result<Log, StoreError> {
        self.with_store(ctx, |store| store.read(id.clone())).await
    }

    /// Up to `limit` stored records, from the one numbered `from`. Those before it are not read.
    ///
    /// # Errors
    /// Those of [`read`](Self::read).
    pub async fn read_from(
        &self,
        ctx: &Context,
        id: &SessionId,
        from: u64,
        limit: usize,
    ) -> Result<Vec<Arc<Record>>, StoreError> {
        self.with_store(ctx, |store| store.read_from(id.clone(), from, limit)).await
    }

    /// The stored records from the one numbered `from`, and then each that any process stores, within
    /// a quarter of a second. It ends with an error: when the session is deleted or the store fails.
    pub fn follow(
        &self,
        ctx: &Context,
        id: &SessionId,
        from: u64,
    ) -> impl Stream<Item = Result<Arc<Record>, StoreError>> + Send + Unpin + use<> {
        let start = (self.clone(), ctx.clone(), id.clone(), None, from);
        let pages = stream::try_unfold(start, |(sessions, ctx, id, header, from)| async move {
            let header: Arc<SessionHeader> = match header {
                Some(header) => header,
                None => sessions.info(&ctx, &id).await?.header,
            };
            let mut wait = *POLL.start();
            loop {
                let records = sessions.read_from(&ctx, &id, from, PAGE).await?;
                if let Some(next) = records.last().map(|last| last.seq + 1) {
                    sessions.check_same(&ctx, &header).await?;
                    let page = stream::iter(records.into_iter().map(Ok));
                    return Ok::<_, StoreError>(Some((
                        page,
                        (sessions, ctx, id, Some(header), next),
                    )));
                }
                ctx.runtime().sleep(wait).await;
                wait = (wait * 2).min(*POLL.end());
            }
        });
        Box::pin(pages.try_flatten())
    }

    /// Checks that the id in `header` has not gone to a newer session. Asked after a read, it covers that.
    pub(crate) async fn check_same(
        &self,
        ctx: &Context,
        header: &SessionHeader,
    ) -> Result<(), StoreError> {
        let same = *self.info(ctx, &header.id).await?.header == *header;
        same.then_some(()).ok_or_else(|| StoreError::NotFound(header.id.clone()))
    }

    /// The stored [`Attachment`] with this sequence number, with its content.
    ///
    /// # Errors
    /// If that event is no attachment, or those of [`read`](Self::read).
    pub async fn attachment(
        &self,
        ctx: &Context,
        id: &SessionId,
        seq: u64,
    ) -> Result<Attachment, StoreError> {
        let record = self.with_store(ctx, |store| store.record(id.clone(), seq)).await?;
        match record.as_deref().map(|record| &record.event) {
            Some(LogEvent::Attachment(it)) if it.content.is_some() => Ok(Attachment::clone(it)),
            _ => Err(StoreError::NoAttachment { session: id.clone(), seq }),
        }
    }

    /// A stored session with the content of its attachments, ready for [`Log::write_jsonl`].
    ///
    /// # Errors
    /// Those of [`read`](Self::read).
    pub async fn export(&self, ctx: &Context, id: &SessionId) -> Result<Log, StoreError> {
        self.with_contents(ctx, self.read(ctx, id).await?).await
    }

    pub(crate) async fn with_contents(
        &self,
        ctx: &Context,
        mut log: Log,
    ) -> Result<Log, StoreError> {
        let lacking: Vec<_> = log.records().filter(|it| it.lacks_content()).cloned().collect();
        for record in lacking {
            let attachment = self.attachment(ctx, &log.header().id, record.seq).await?;
            let whole = Record { event: LogEvent::Attachment(attachment.into()), ..*record };
            log.records.set(record.seq as usize, Arc::new(whole));
        }
        Ok(log)
    }

    /// A stored session's header and state, without reading its log.
    ///
    /// # Errors
    /// Those of [`read`](Self::read).
    pub async fn info(&self, ctx: &Context, id: &SessionId) -> Result<SessionInfo, StoreError> {
        self.with_store(ctx, |store| store.info(id.clone())).await
    }

    /// One page of the sessions that pass `filter`, newest first.
    ///
    /// # Errors
    /// If the store fails.
    pub async fn list(&self, ctx: &Context, filter: Filter) -> Result<Page, StoreError> {
        filter.owner.iter().try_for_each(check_owner)?;
        // One more than the page shows whether another follows.
        let limit = filter.limit.clamp(1, Filter::MAX_LIMIT);
        let mut sessions = self.with_store(ctx, |it| it.list(filter.limit(limit + 1))).await?;
        let more = sessions.len() > limit;
        sessions.truncate(limit);
        Ok(Page { next: sessions.last().filter(|_| more).map(SessionInfo::cursor), sessions })
    }

    /// Removes a session for good. Its forks keep the events that they share with it, and no others.
    ///
    /// # Errors
    /// [`StoreError::NotFound`], or [`StoreError::Locked`] while it has a writer.
    pub async fn delete(&self, ctx: &Context, id: &SessionId) -> Result<(), StoreError> {
        let deleted = self.with_store(ctx, |store| store.delete(id.clone())).await;
        // So that deleting again makes up for a listener's failure.
        if matches!(deleted, Ok(()) | Err(StoreError::NotFound(_))) {
            ctx.parallel(Removed::Session(id.clone())).await.map_err(StoreError::other)?;
        }
        deleted
    }

    /// Removes every session of `owner`, and so their forks, children and attachments, and what the store's
    /// [storage](Self::storage) has of theirs. Returns how many sessions there were.
    ///
    /// # Errors
    /// [`StoreError::Locked`] if one has a writer. The others are removed; close it, and erase again.
    pub async fn erase(&self, ctx: &Context, owner: &Owner) -> Result<u64, StoreError> {
        check_owner(owner)?;
        let erased = self.with_store(ctx, |store| store.erase(owner.clone())).await;
        ctx.parallel(Removed::Owner(owner.clone())).await.map_err(StoreError::other)?;
        erased
    }

    /// The [files](SessionStore::files) of the store that is registered for `ctx`.
    pub fn files(&self, ctx: &Context) -> Vec<PathBuf> {
        self.stores.get(ctx, STORE).map(|store| store.files()).unwrap_or_default()
    }

    /// The storage of whichever store is registered for `ctx` at the time of each call.
    pub fn storage(&self, ctx: &Context) -> Arc<dyn Storage> {
        Arc::new(CurrentStorage(self.clone(), ctx.clone()))
    }

    async fn with_store<T>(
        &self,
        ctx: &Context,
        operation: impl FnOnce(&dyn SessionStore) -> cordis::BoxFuture<'_, Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let store = self.stores.get(ctx, STORE).ok_or(StoreError::NoStore)?;
        let lease = store.lease().ok_or(StoreError::NoStore)?;
        lease.run(operation(&**store)).await.map_err(StoreError::other)?
    }
}

struct CurrentStorage(Sessions, Context);

#[async_trait::async_trait]
impl Storage for CurrentStorage {
    async fn get(&self, domain: Domain, key: String) -> Result<Option<String>, StoreError> {
        self.0.with_store(&self.1, |store| store.get(domain, key)).await
    }

    async fn swap(
        &self,
        domain: Domain,
        key: String,
        old: Option<String>,
        new: Option<String>,
    ) -> Result<bool, StoreError> {
        self.0.with_store(&self.1, |store| store.swap(domain, key, old, new)).await
    }

    async fn keys(&self, domain: Domain) -> Result<Vec<String>, StoreError> {
        self.0.with_store(&self.1, |store| store.keys(domain)).await
    }
}

fn check_header(header: &SessionHeader) -> Result<(), LogError> {
    check_json(&header.params).map_err(|why| LogError::new("these parameters", why))?;
    header.owner.iter().try_for_each(check_owner)
}

fn check_owner(owner: &Owner) -> Result<(), LogError> {
    let valid = owner.as_str().len() <= 256 && !owner.as_str().contains(char::is_control);
    let why = "it must have at most 256 bytes, and no control character";
    valid.then_some(()).ok_or_else(|| LogError::new("this owner", why))
}

/// Erasing an owner would otherwise leave their words behind in someone else's session.
fn check_same_owner(origin: &SessionHeader, new: &SessionHeader) -> Result<(), LogError> {
    let why = || format!("a fork or a child of `{}` must have the same owner", origin.id);
    (origin.owner == new.owner).then_some(()).ok_or_else(|| LogError::new("this session", why()))
}
