use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Filter, LogWriter, SessionStore, StoreError};
use crate::{Log, Record, SessionHeader, SessionId};

/// Keeps sessions in memory, until they are deleted or the last clone of the store is dropped.
///
/// It shares records with the open sessions, so it costs one pointer for each.
#[derive(Debug, Clone, Default)]
pub struct MemoryStore {
    sessions: Arc<Mutex<HashMap<SessionId, Arc<Mutex<Stored>>>>>,
}

#[derive(Debug)]
struct Stored {
    header: Arc<SessionHeader>,
    records: Vec<Arc<Record>>,
    has_writer: bool,
}

impl Stored {
    fn log(&self) -> Result<Log, StoreError> {
        let mut log = Log::new(self.header.clone());
        self.records.iter().try_for_each(|record| log.push(record.clone()))?;
        Ok(log)
    }
}

struct Writer(Arc<Mutex<Stored>>);

impl MemoryStore {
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
        match self.sessions.lock().entry(header.id.clone()) {
            Entry::Occupied(_) => Err(StoreError::Exists(header.id.clone())),
            Entry::Vacant(place) => {
                let stored = Stored { header, records: Vec::new(), has_writer: true };
                Ok(Box::new(Writer(place.insert(Arc::new(Mutex::new(stored))).clone())))
            }
        }
    }

    async fn open(&self, id: SessionId) -> Result<(Log, Box<dyn LogWriter>), StoreError> {
        let writer = self.lock(&id)?;
        let log = writer.0.lock().log();
        Ok((log?, Box::new(writer)))
    }

    async fn read(&self, id: SessionId) -> Result<Log, StoreError> {
        let stored = self.sessions.lock().get(&id).cloned();
        stored.ok_or(StoreError::NotFound(id))?.lock().log()
    }

    async fn header(&self, id: SessionId) -> Result<Arc<SessionHeader>, StoreError> {
        let header = self.sessions.lock().get(&id).map(|stored| stored.lock().header.clone());
        header.ok_or(StoreError::NotFound(id))
    }

    async fn list(&self, filter: Filter) -> Result<Vec<Arc<SessionHeader>>, StoreError> {
        let sessions = self.sessions.lock();
        let headers = sessions.values().map(|stored| stored.lock().header.clone());
        Ok(headers.filter(|header| filter.matches(header)).collect())
    }

    async fn delete(&self, id: SessionId) -> Result<(), StoreError> {
        let _writer = self.lock(&id)?;
        self.sessions.lock().remove(&id);
        Ok(())
    }
}

#[async_trait::async_trait]
impl LogWriter for Writer {
    async fn append(&mut self, records: Vec<Arc<Record>>) -> Result<(), StoreError> {
        let mut stored = self.0.lock();
        let len = stored.records.len() as u64;
        stored.records.extend(records.into_iter().filter(|record| record.seq >= len));
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.lock().has_writer = false;
    }
}
