//! Making a session durable, and giving up and taking back its writer.

use std::sync::atomic::Ordering::SeqCst;

use super::{Session, State};
use crate::store::{LogWriter, PAGE, StoreError};
use crate::{Log, Record};

/// Keeps a [`Session`] from giving up its writer. See [`Session::hold`].
#[derive(Debug)]
#[must_use = "a parked session takes appends only while this lives"]
pub struct Hold(Session);

impl Hold {
    fn new(session: &Session, state: &mut State) -> Self {
        state.holds += 1;
        Self(session.clone())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = self.0.0.state.lock();
        state.holds -= 1;
        if state.may_release() {
            drop(state);
            self.0.0.changed.notify(usize::MAX);
            let session = self.0.clone();
            self.0.0.ctx.spawn(async move { session.release().await }).label("release a session");
        }
    }
}

impl State {
    fn may_release(&self) -> bool {
        self.holds == 0 && self.log.is_parked() && !self.released && !self.closed
    }
}

impl Session {
    /// How many records the store has made durable.
    pub fn synced(&self) -> u64 {
        self.0.synced.load(SeqCst)
    }

    /// Makes all records so far durable. It is safe to drop the future, and to call it again after
    /// an error.
    ///
    /// # Errors
    /// If the store fails. The records stay in memory, and the next flush writes them.
    pub async fn flush(&self) -> Result<(), StoreError> {
        self.flush_to(self.read(Log::len)).await
    }

    /// Like [`flush`](Self::flush), but content once the first `len` records are durable.
    ///
    /// # Errors
    /// Those of [`flush`](Self::flush).
    pub async fn flush_to(&self, len: u64) -> Result<(), StoreError> {
        if self.synced() >= len {
            return Ok(());
        }
        let mut writer = self.0.writer.lock().await;
        if self.synced() >= len { Ok(()) } else { self.write(&mut writer).await }
    }

    async fn write(&self, writer: &mut Option<Box<dyn LogWriter>>) -> Result<(), StoreError> {
        let from = self.synced();
        let (records, state): (Vec<_>, _) =
            self.read(|log| (log.records_from(from).cloned().collect(), log.state()));
        let Some(to) = records.last().map(|last| last.seq + 1) else { return Ok(()) };
        if self.is_fenced() {
            return Err(StoreError::Fenced(self.id().clone()));
        }
        let lightened: Vec<_> = records.iter().filter_map(|it| it.without_content()).collect();
        let writer = writer.as_mut().ok_or_else(|| StoreError::Closed(self.id().clone()))?;
        writer.append(records, state).await.inspect_err(|error| {
            self.0.state.lock().fenced |= matches!(error, StoreError::Fenced(_));
        })?;
        self.0.synced.store(to, SeqCst);
        for record in lightened {
            self.0.state.lock().log.records.set(record.seq as usize, record);
        }
        Ok(())
    }

    /// Whether a flush found that another writer has taken the session. This one can then only be
    /// closed.
    pub fn is_fenced(&self) -> bool {
        self.0.state.lock().fenced
    }

    /// Makes sure that the session is its log's writer, until the [`Hold`] is dropped. If it had given
    /// that up, it first reads what other processes have appended since.
    ///
    /// # Errors
    /// [`StoreError::Locked`] if another process has the session now, or any failure of the store.
    pub async fn hold(&self) -> Result<Hold, StoreError> {
        if let Some(hold) = self.try_hold() {
            return Ok(hold);
        }
        let mut slot = self.0.writer.lock().await;
        if let Some(hold) = self.try_hold() {
            return Ok(hold);
        }
        let writer = self.0.sessions.writer(&self.0.ctx, self.id()).await?;
        self.catch_up().await?;
        *slot = Some(writer);
        let mut state = self.0.state.lock();
        state.released = false;
        Ok(Hold::new(self, &mut state))
    }

    /// Like [`hold`](Self::hold), or `None` where that would have to ask the store.
    pub fn try_hold(&self) -> Option<Hold> {
        let mut state = self.0.state.lock();
        (!state.released || state.closed).then(|| Hold::new(self, &mut state))
    }

    /// Reads what other processes have appended, if the session has given up its writer.
    ///
    /// # Errors
    /// If the store fails, or no longer has the session.
    pub async fn refresh(&self) -> Result<(), StoreError> {
        let is_stale = || self.try_hold().is_none();
        if is_stale() {
            let _sole_access = self.0.writer.lock().await;
            if is_stale() {
                self.catch_up().await?;
            }
        }
        Ok(())
    }

    async fn catch_up(&self) -> Result<(), StoreError> {
        loop {
            let (sessions, ctx) = (&self.0.sessions, &self.0.ctx);
            let records = sessions.read_from(ctx, self.id(), self.synced(), PAGE).await?;
            sessions.check_same(ctx, self.header()).await?;
            if records.is_empty() {
                return Ok(());
            }
            self.transact(|log| {
                let push = |record: std::sync::Arc<Record>| log.state.log.push(record);
                let pushed = records.into_iter().try_for_each(push);
                self.0.synced.store(log.len(), SeqCst);
                pushed
            })?;
        }
    }

    /// Flushes and gives up the writer, if the turn is parked and there is no [`Hold`].
    ///
    /// # Errors
    /// If the flush fails, in which case the writer is kept.
    pub async fn release(&self) -> Result<(), StoreError> {
        if !self.read(Log::is_parked) {
            return Ok(());
        }
        let mut slot = self.0.writer.lock().await;
        loop {
            self.write(&mut slot).await?;
            let mut state = self.0.state.lock();
            if !state.may_release() {
                return Ok(());
            }
            if state.log.len() == self.synced() {
                state.released = true;
                break;
            }
        }
        if let Some(writer) = slot.take() {
            writer.close().await;
        }
        Ok(())
    }

    /// Like [`release`](Self::release), but waits for any [`Hold`] to be dropped.
    ///
    /// # Errors
    /// Those of [`release`](Self::release).
    pub async fn release_when_free(&self) -> Result<(), StoreError> {
        while self.read(Log::is_parked) {
            let changed = self.0.changed.listen();
            self.release().await?;
            {
                let mut state = self.0.state.lock();
                if state.released || state.closed || !state.log.is_parked() {
                    break;
                }
                state.records_awaited = true;
            }
            changed.await;
        }
        Ok(())
    }

    /// Refuses further appends, flushes, and lets another writer open the session.
    ///
    /// # Errors
    /// If the flush fails. The writer is given up all the same.
    pub async fn close(&self) -> Result<(), StoreError> {
        self.0.state.lock().closed = true;
        self.0.changed.notify(usize::MAX);
        let mut slot = self.0.writer.lock().await;
        let flushed = self.write(&mut slot).await;
        if let Some(writer) = slot.take() {
            writer.close().await;
        }
        flushed
    }
}
