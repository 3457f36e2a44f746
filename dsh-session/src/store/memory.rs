use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Domain, Filter, LogWriter, SessionInfo, SessionStore, Storage, StoreError};
use crate::shared_list::SharedList;
use crate::{Owner, Record, SessionHeader, SessionId, SessionState};

/// Keeps sessions in memory, until they are deleted or the last clone of the store is dropped.
///
/// It shares records with the open sessions, so it costs one pointer for each.
#[derive(Clone, Default)]
pub struct MemoryStore {
    sessions: Arc<Mutex<HashMap<SessionId, Arc<Mutex<Stored>>>>>,
    values: Arc<Mutex<HashMap<Domain, HashMap<String, String>>>>,
}

struct Stored {
    info: SessionInfo,
    records: SharedList<Arc<Record>>,
    has_writer: bool,
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

struct Writer(Arc<Mutex<Stored>>);

impl MemoryStore {
    fn find(&self, id: &SessionId) -> Result<Arc<Mutex<Stored>>, StoreError> {
        self.sessions.lock().get(id).cloned().ok_or_else(|| StoreError::NotFound(id.clone()))
    }

    fn insert(
        &self,
        info: SessionInfo,
        records: SharedList<Arc<Record>>,
    ) -> Result<Box<dyn LogWriter>, StoreError> {
        match self.sessions.lock().entry(info.header.id.clone()) {
            Entry::Occupied(taken) => Err(StoreError::Exists(taken.key().clone())),
            Entry::Vacant(place) => {
                let stored = Stored { info, records, has_writer: true };
                Ok(Box::new(Writer(place.insert(Arc::new(Mutex::new(stored))).clone())))
            }
        }
    }

    /// Becomes the writer, with the table locked so that no deletion comes between.
    fn lock(&self, id: &SessionId) -> Result<Writer, StoreError> {
        let sessions = self.sessions.lock();
        let stored = sessions.get(id).ok_or_else(|| StoreError::NotFound(id.clone()))?;
        if std::mem::replace(&mut stored.lock().has_writer, true) {
            return Err(StoreError::Locked(id.clone()));
        }
        Ok(Writer(stored.clone()))
    }
}

#[async_trait::async_trait]
impl SessionStore for MemoryStore {
    async fn create(&self, header: Arc<SessionHeader>) -> Result<Box<dyn LogWriter>, StoreError> {
        self.insert(SessionInfo::new(header, SessionState::Idle), SharedList::default())
    }

    async fn fork(
        &self,
        source: Arc<SessionHeader>,
        header: Arc<SessionHeader>,
        state: SessionState,
    ) -> Result<Box<dyn LogWriter>, StoreError> {
        let stored = self.find(&source.id)?;
        let stored = stored.lock();
        stored.info.check_source(&source, &header)?;
        let mut records = stored.records.clone();
        drop(stored);
        records.truncate(header.shared_len() as usize);
        self.insert(SessionInfo::new(header, state), records)
    }

    async fn import(
        &self,
        header: Arc<SessionHeader>,
        records: Vec<Arc<Record>>,
        state: SessionState,
    ) -> Result<(), StoreError> {
        let (mut info, mut all) = (SessionInfo::new(header, state), SharedList::default());
        for record in records {
            (info.len, info.updated_at) = (record.seq + 1, record.time);
            all.push(record);
        }
        self.insert(info, all).map(drop)
    }

    async fn writer(&self, id: SessionId) -> Result<Box<dyn LogWriter>, StoreError> {
        Ok(Box::new(self.lock(&id)?))
    }

    async fn info(&self, id: SessionId) -> Result<SessionInfo, StoreError> {
        Ok(self.find(&id)?.lock().info.clone())
    }

    async fn read_from(
        &self,
        id: SessionId,
        from: u64,
        limit: usize,
    ) -> Result<Vec<Arc<Record>>, StoreError> {
        let records = self.find(&id)?.lock().records.clone();
        let rest = records.range(usize::try_from(from).unwrap_or(usize::MAX)..usize::MAX);
        Ok(rest.take(limit).map(|it| it.without_content().unwrap_or_else(|| it.clone())).collect())
    }

    async fn record(&self, id: SessionId, seq: u64) -> Result<Option<Arc<Record>>, StoreError> {
        Ok(self.find(&id)?.lock().records.get(usize::try_from(seq).unwrap_or(usize::MAX)).cloned())
    }

    async fn list(&self, filter: Filter) -> Result<Vec<SessionInfo>, StoreError> {
        let sessions = self.sessions.lock();
        let headers = sessions.values().map(|stored| stored.lock().info.header.clone());
        Ok(filter.page(headers, |header| Some(sessions.get(&header.id)?.lock().info.clone())))
    }

    async fn delete(&self, id: SessionId) -> Result<(), StoreError> {
        let _writer = self.lock(&id)?;
        self.sessions.lock().remove(&id);
        Ok(())
    }

    async fn erase(&self, owner: Owner) -> Result<u64, StoreError> {
        self.values.lock().retain(|domain, _| domain.owner.as_ref() != Some(&owner));
        let (mut sessions, mut open) = (self.sessions.lock(), None);
        let erased = sessions.extract_if(|id, stored| {
            let stored = stored.lock();
            let owned = stored.info.header.owner.as_ref() == Some(&owner);
            if owned && stored.has_writer {
                open = Some(id.clone());
            }
            owned && !stored.has_writer
        });
        let count = erased.count() as u64;
        open.map_or(Ok(count), |id| Err(StoreError::Locked(id)))
    }
}

#[async_trait::async_trait]
impl Storage for MemoryStore {
    async fn get(&self, domain: Domain, key: String) -> Result<Option<String>, StoreError> {
        Ok(self.values.lock().get(&domain).and_then(|values| values.get(&key).cloned()))
    }

    async fn swap(
        &self,
        domain: Domain,
        key: String,
        old: Option<String>,
        new: Option<String>,
    ) -> Result<bool, StoreError> {
        let mut domains = self.values.lock();
        let values = domains.entry(domain).or_default();
        let found = values.get(&key) == old.as_ref();
        if found {
            values.remove(&key);
            values.extend(new.map(|new| (key, new)));
        }
        Ok(found)
    }

    async fn keys(&self, domain: Domain) -> Result<Vec<String>, StoreError> {
        Ok(self.values.lock().get(&domain).into_iter().flat_map(HashMap::keys).cloned().collect())
    }
}

#[async_trait::async_trait]
impl LogWriter for Writer {
    async fn append(
        &mut self,
        new: Vec<Arc<Record>>,
        state: SessionState,
    ) -> Result<(), StoreError> {
        let Stored { info, records, .. } = &mut *self.0.lock();
        for record in new {
            if record.seq == info.len {
                (info.len, info.updated_at, info.state) = (record.seq + 1, record.time, state);
                records.push(record);
            }
        }
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.lock().has_writer = false;
    }
}
