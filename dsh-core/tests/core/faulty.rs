//! A store whose writes fail when a test says so.

use std::sync::Arc;

use dsh_core::cordis::BoxPlugin;
use dsh_core::prelude::*;
use dsh_core::session::store::{
    Domain, Filter, LogWriter, MemoryStore, SessionInfo, SessionStore, Storage, StoreError,
};
use dsh_core::session::{Owner, Record, SessionHeader, SessionId, SessionState, Sessions};

type Fault = Arc<dyn Fn(&[Arc<Record>]) -> Option<StoreError> + Send + Sync>;
type Stored<T> = Result<T, StoreError>;

/// A store, or its writer.
struct Faulty<T> {
    inner: T,
    fault: Fault,
}

/// Plugin: registers `store`, which several harnesses can share.
pub fn store_plugin(store: impl SessionStore + Clone) -> BoxPlugin {
    let register = |ctx: Context, sessions: Inject<Sessions>| async move {
        sessions.register_store(&ctx, store)?;
        Ok(())
    };
    register.named("store")
}

/// Plugin: a store in memory, where a write fails with the error that `fault` gives for it.
pub fn faulty_store(
    fault: impl Fn(&[Arc<Record>]) -> Option<StoreError> + Send + Sync + 'static,
) -> BoxPlugin {
    store_plugin(Faulty { inner: MemoryStore::default(), fault: Arc::new(fault) })
}

impl Clone for Faulty<MemoryStore> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), fault: self.fault.clone() }
    }
}

impl Faulty<MemoryStore> {
    fn wrap(&self, inner: Box<dyn LogWriter>) -> Stored<Box<dyn LogWriter>> {
        Ok(Box::new(Faulty { inner, fault: self.fault.clone() }))
    }
}

#[cordis::service]
impl SessionStore for Faulty<MemoryStore> {
    async fn create(&self, header: Arc<SessionHeader>) -> Stored<Box<dyn LogWriter>> {
        self.wrap(self.inner.create(header).await?)
    }

    async fn fork(
        &self,
        source: Arc<SessionHeader>,
        header: Arc<SessionHeader>,
        state: SessionState,
    ) -> Stored<Box<dyn LogWriter>> {
        self.wrap(self.inner.fork(source, header, state).await?)
    }

    async fn import(
        &self,
        header: Arc<SessionHeader>,
        records: Vec<Arc<Record>>,
        state: SessionState,
    ) -> Stored<()> {
        self.inner.import(header, records, state).await
    }

    async fn writer(&self, id: SessionId) -> Stored<Box<dyn LogWriter>> {
        self.wrap(self.inner.writer(id).await?)
    }

    async fn info(&self, id: SessionId) -> Stored<SessionInfo> {
        self.inner.info(id).await
    }

    async fn read_from(&self, id: SessionId, from: u64, limit: usize) -> Stored<Vec<Arc<Record>>> {
        self.inner.read_from(id, from, limit).await
    }

    async fn record(&self, id: SessionId, seq: u64) -> Stored<Option<Arc<Record>>> {
        self.inner.record(id, seq).await
    }

    async fn list(&self, filter: Filter) -> Stored<Vec<SessionInfo>> {
        self.inner.list(filter).await
    }

    async fn delete(&self, id: SessionId) -> Stored<()> {
        self.inner.delete(id).await
    }

    async fn erase(&self, owner: Owner) -> Stored<u64> {
        self.inner.erase(owner).await
    }
}

#[cordis::service]
impl Storage for Faulty<MemoryStore> {
    async fn get(&self, domain: Domain, key: String) -> Stored<Option<String>> {
        self.inner.get(domain, key).await
    }

    async fn swap(
        &self,
        domain: Domain,
        key: String,
        old: Option<String>,
        new: Option<String>,
    ) -> Stored<bool> {
        self.inner.swap(domain, key, old, new).await
    }

    async fn keys(&self, domain: Domain) -> Stored<Vec<String>> {
        self.inner.keys(domain).await
    }
}

#[cordis::service]
impl LogWriter for Faulty<Box<dyn LogWriter>> {
    async fn append(&mut self, records: Vec<Arc<Record>>, state: SessionState) -> Stored<()> {
        (self.fault)(&records).map_or(Ok(()), Err)?;
        self.inner.append(records, state).await
    }
}
