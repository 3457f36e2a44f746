use std::sync::Arc;

use deadpool_postgres::GenericClient;
use dsh_core::cordis;
use dsh_core::session::store::{LogWriter, StoreError};
use dsh_core::session::{Record, SessionId, SessionState};
use tokio::runtime::Handle;
use tokio_postgres::types::ToSql;

use super::presence::Presence;
use super::{FREE, Failed, PostgresStore, find, random, rows};
use crate::store::sql::{self, int};

/// The most records in one statement, which keeps an import below the protocol's size limit.
pub(super) const BATCH: usize = 4096;

/// One statement, so one round trip. It gives no row, and inserts none, unless the fence is current.
const APPEND: &str = "
    WITH session AS (
        UPDATE dsh_sessions SET
            writer = $3,
            len = GREATEST(len, $4),
            state = CASE WHEN len < $4 THEN $5 ELSE state END,
            updated_at = CASE WHEN len < $4 THEN $6 ELSE updated_at END
        WHERE id = $1 AND fence IS NOT DISTINCT FROM $2 RETURNING key
    ), events AS (
        INSERT INTO dsh_events
        SELECT key, new.* FROM session, unnest($7::bigint[], $8::text[], $9::text[]) AS new
        ON CONFLICT DO NOTHING
    )
    SELECT key FROM session";

pub(super) struct Writer {
    store: PostgresStore,
    id: SessionId,
    fence: i64,
    /// The one that its session names. `None` once it has been released.
    presence: Option<Arc<Presence>>,
    executor: Handle,
}

impl Writer {
    pub(super) fn new(store: PostgresStore, id: SessionId, presence: Arc<Presence>) -> Self {
        Self { store, id, fence: random(), presence: Some(presence), executor: Handle::current() }
    }

    pub(super) async fn claim(&mut self, db: &impl GenericClient) -> Result<(), Failed> {
        let number = self.presence.as_ref().map(|presence| presence.number);
        let claim = format!(
            "UPDATE dsh_sessions SET writer = $2, fence = $3 WHERE id = $1 AND {FREE} RETURNING key"
        );
        if rows(db, &claim, &[&self.id.as_str(), &number, &self.fence]).await?.is_empty() {
            self.presence = None;
            find(db, sql::KEY, &self.id).await?;
            return Err(StoreError::Locked(self.id.clone()).into());
        }
        Ok(())
    }

    async fn write(&mut self, records: &[Arc<Record>], state: SessionState) -> Result<(), Failed> {
        let number = self.presence.insert(self.store.presence().await?).number;
        append(
            &self.store.connection().await?,
            &self.id,
            Some((self.fence, number)),
            records,
            state,
        )
        .await
    }
}

/// `writer` is its fence and the number of its presence, or `None` for a session that has no writer.
pub(super) async fn append(
    db: &impl GenericClient,
    id: &SessionId,
    writer: Option<(i64, i64)>,
    records: &[Arc<Record>],
    state: SessionState,
) -> Result<(), Failed> {
    let (Some(last), (fence, number)) = (records.last(), writer.unzip()) else { return Ok(()) };
    let (len, state, time) = (int(last.seq) + 1, sql::state_name(state)?, int(last.time));
    let numbers: Vec<_> = records.iter().map(|record| int(record.seq)).collect();
    let (light, whole): (Vec<_>, Vec<_>) =
        records.iter().map(|record| sql::encode(record)).collect::<Result<_, _>>()?;
    let name = id.as_str();
    let parameters: [&(dyn ToSql + Sync); _] =
        [&name, &fence, &number, &len, &state, &time, &numbers, &light, &whole];
    let fenced = rows(db, APPEND, &parameters).await?.is_empty();
    if fenced { Err(StoreError::Fenced(id.clone()).into()) } else { Ok(()) }
}

#[cordis::service]
impl LogWriter for Writer {
    async fn append(
        &mut self,
        records: Vec<Arc<Record>>,
        state: SessionState,
    ) -> Result<(), StoreError> {
        let store = self.store.clone();
        for batch in records.chunks(BATCH) {
            store.in_time(self.write(batch, state)).await?;
        }
        Ok(())
    }

    async fn close(mut self: Box<Self>) {
        if let Some(presence) = &self.presence {
            presence.release(self.id.as_str(), self.fence).await;
        }
        self.presence = None;
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some(presence) = self.presence.take() {
            let (id, fence) = (self.id.clone(), self.fence);
            self.executor.spawn(async move { presence.release(id.as_str(), fence).await });
        }
    }
}
