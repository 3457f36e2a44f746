//! The service through which sessions are created and opened, and the plugins of this crate.

use std::path::PathBuf;
use std::sync::Arc;

use cordis::{BoxPlugin, Context, Effect, Inject, IntoPlugin, KernelError, Registry};

use crate::log::check_json;
use crate::session::unix_millis;
use crate::store::{Filter, JsonlStore, MemoryStore, SessionStore, StoreError};
use crate::{Log, LogError, Owner, Session, SessionHeader, SessionId};

/// A scope has one store, so all are registered under one name.
const STORE: &str = "store";

/// Creates, opens and lists sessions, in whichever store is registered for the caller's scope.
#[cordis::service(name = "sessions")]
#[derive(Debug)]
pub struct Sessions {
    stores: Registry<Box<dyn SessionStore>>,
}

/// Plugin: provides [`Sessions`], with no store yet.
///
/// # Errors
/// If the service is provided already.
pub async fn sessions(ctx: Context) -> cordis::Result<()> {
    ctx.provide(Arc::new(Sessions { stores: Registry::new("session") }))?;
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
        self.stores.insert(ctx, STORE, Box::new(store))
    }

    /// Stores a new session and opens it. Its appends are announced in the scope of `ctx`.
    ///
    /// # Errors
    /// [`StoreError::Exists`] if the id is taken.
    pub async fn create(
        &self,
        ctx: &Context,
        mut header: SessionHeader,
    ) -> Result<Session, StoreError> {
        check_json(&header.params).map_err(|why| LogError::new("these parameters", why))?;
        header.created_at = unix_millis(&**ctx.runtime());
        let header = Arc::new(header);
        let writer = self.with_store(ctx, |store| store.create(header.clone())).await?;
        Ok(Session::new(ctx.clone(), Log::new(header), writer))
    }

    /// Stores `log`, such as an [imported](crate::import) one, as a session of `owner` under the id in
    /// its header.
    ///
    /// # Errors
    /// [`StoreError::Exists`] if the id is taken. If the store fails, the session is removed again.
    pub async fn import(
        &self,
        ctx: &Context,
        log: &Log,
        owner: Option<Owner>,
    ) -> Result<(), StoreError> {
        let header = Arc::new(SessionHeader { owner, ..SessionHeader::clone(log.header()) });
        let mut writer = self.with_store(ctx, |store| store.create(header)).await?;
        let written = writer.append(log.records().cloned().collect()).await;
        drop(writer);
        if written.is_err() {
            self.delete(ctx, &log.header().id).await.ok();
        }
        written
    }

    /// Opens a stored session as its one writer. That alone appends nothing.
    ///
    /// # Errors
    /// [`StoreError::NotFound`], [`StoreError::Locked`], or an error that locates damage.
    pub async fn open(&self, ctx: &Context, id: &SessionId) -> Result<Session, StoreError> {
        let (log, writer) = self.with_store(ctx, |store| store.open(id.clone())).await?;
        Ok(Session::new(ctx.clone(), log, writer))
    }

    /// What the store has of a session, whether or not it has a writer.
    ///
    /// # Errors
    /// [`StoreError::NotFound`], or an error that locates damage.
    pub async fn read(&self, ctx: &Context, id: &SessionId) -> Result<Log, StoreError> {
        self.with_store(ctx, |store| store.read(id.clone())).await
    }

    /// A stored session's header, without reading its log.
    ///
    /// # Errors
    /// [`StoreError::NotFound`], or an error that locates damage.
    pub async fn header(
        &self,
        ctx: &Context,
        id: &SessionId,
    ) -> Result<Arc<SessionHeader>, StoreError> {
        self.with_store(ctx, |store| store.header(id.clone())).await
    }

    /// The headers of the sessions that pass `filter`, oldest first.
    ///
    /// # Errors
    /// If the store fails.
    pub async fn list(
        &self,
        ctx: &Context,
        filter: Filter,
    ) -> Result<Vec<Arc<SessionHeader>>, StoreError> {
        let mut headers = self.with_store(ctx, |store| store.list(filter)).await?;
        headers.sort_by(|a, b| (a.created_at, &a.id).cmp(&(b.created_at, &b.id)));
        Ok(headers)
    }

    /// Removes a session for good.
    ///
    /// # Errors
    /// [`StoreError::NotFound`], or [`StoreError::Locked`] while it has a writer.
    pub async fn delete(&self, ctx: &Context, id: &SessionId) -> Result<(), StoreError> {
        self.with_store(ctx, |store| store.delete(id.clone())).await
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
