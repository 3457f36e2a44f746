mod options;
mod presence;
mod writer;

use std::collections::HashSet;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use deadpool_postgres::{GenericClient, Hook, HookError, Manager, Object, Pool, PoolError};
use dsh_core::cordis;
use dsh_core::session::store::{
    Domain, Filter, LogWriter, SessionInfo, SessionStore, Storage, StoreError,
};
use dsh_core::session::{Owner, Record, SessionHeader, SessionId, SessionState};
use tokio::sync::Mutex;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Config, Row};
use tokio_postgres_rustls::MakeRustlsConnect;

pub use options::{Postgres, postgres_store};

use super::sql::{self, Listing, Values, int};
use presence::Presence;
use writer::Writer;

const MIGRATIONS: &[&str] = &[include_str!("postgres-1.sql")];

/// The statements count on this level, whatever the server's default.
const ISOLATION: &str = "SET default_transaction_isolation = 'read committed'";

/// Migrations and removals take turns: two removals would each spare the events that the other shares.
const TAKE_TURNS: &str = "SELECT pg_advisory_xact_lock(6583144, 1)";

/// Whether a session's row has no live writer.
const FREE: &str = "(writer IS NULL OR pg_try_advisory_xact_lock_shared(writer))";

/// Keeps sessions in PostgreSQL 14 or later, which any number of machines can share. Clones share its
/// connections. Make one with [`postgres_store`].
///
/// Its tables' names begin with `dsh_`. A writer shows a fencing token with each append, so one that has
/// lost its session to another writes nothing. It holds an advisory lock, so a proxy in between must pool
/// by session, not by transaction.
#[derive(Clone)]
pub struct PostgresStore(Arc<Shared>);

struct Shared {
    options: Postgres,
    config: Config,
    tls: MakeRustlsConnect,
    pool: Pool,
    presence: Mutex<Option<Arc<Presence>>>,
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PostgresStore").field(&self.0.config.get_dbname()).finish()
    }
}

/// Lets `?` take the errors of both layers.
struct Failed(StoreError);

impl From<StoreError> for Failed {
    fn from(error: StoreError) -> Self {
        Self(error)
    }
}

impl From<tokio_postgres::Error> for Failed {
    fn from(error: tokio_postgres::Error) -> Self {
        // The detail of a server's error may quote a row.
        let cause = error.as_db_error().map(|error| error.message().to_owned());
        let cause =
            cause.or_else(|| Some(format!("{error}: {}", std::error::Error::source(&error)?)));
        Self(StoreError::other(format!(
            "PostgreSQL: {}",
            cause.unwrap_or_else(|| error.to_string())
        )))
    }
}

impl From<PoolError> for Failed {
    fn from(error: PoolError) -> Self {
        match error {
            PoolError::Backend(error) => error.into(),
            other => Self(StoreError::other(other)),
        }
    }
}

fn random() -> i64 {
    (RandomState::new().hash_one(std::process::id()) >> 1) as i64
}

async fn rows(
    db: &impl GenericClient,
    sql: &str,
    parameters: &[&(dyn ToSql + Sync)],
) -> Result<Vec<Row>, Failed> {
    Ok(db.query(&db.prepare_cached(sql).await?, parameters).await?)
}

async fn find(db: &impl GenericClient, sql: &str, id: &SessionId) -> Result<Row, Failed> {
    Ok(rows(db, sql, &[&id.as_str()])
        .await?
        .pop()
        .ok_or_else(|| StoreError::NotFound(id.clone()))?)
}

fn info(row: &Row) -> Result<SessionInfo, Failed> {
    Ok(sql::info((
        row.try_get(1)?,
        row.try_get(2)?,
        row.try_get(3)?,
        row.try_get(4)?,
        row.try_get(5)?,
    ))?)
}

fn decode(id: &SessionId, from: u64, rows: &[Row]) -> Result<Vec<Arc<Record>>, Failed> {
    let decode =
        |(row, due): (&Row, u64)| Ok(sql::decode(id, due, row.try_get(0)?, row.try_get(1)?)?);
    rows.iter().zip(from..=u64::MAX).map(decode).collect()
}

/// Returns the new session's key.
async fn insert(
    db: &impl GenericClient,
    header: &SessionHeader,
    state: SessionState,
) -> Result<i64, Failed> {
    let row = sql::new_row(header, state)?;
    let inserted =
        rows(db, sql::INSERT, &[&row.0, &row.1, &row.2, &row.3, &row.4, &row.5]).await?.pop();
    let key = inserted.ok_or_else(|| StoreError::Exists(header.id.clone()))?.try_get(0)?;
    rows(db, sql::ADD_OWN_PART, &[&key, &int(header.shared_len())]).await.map(|_| key)
}

async fn migrate(db: &mut Object) -> Result<(), Failed> {
    let change = db.transaction().await?;
    change.batch_execute(TAKE_TURNS).await?;
    // A role that may not create tables can use those that exist.
    if change.query_one("SELECT to_regclass('dsh_schema') IS NULL", &[]).await?.try_get(0)? {
        change.batch_execute(sql::CREATE_VERSION).await?;
    }
    let version = change.query_one(sql::VERSION, &[]).await?.try_get(0)?;
    for (version, migration) in sql::pending(MIGRATIONS, version, "the PostgreSQL database")? {
        change.batch_execute(migration).await?;
        change.execute(sql::ADD_VERSION, &[&version]).await?;
    }
    Ok(change.commit().await?)
}

impl PostgresStore {
    async fn connect(
        options: Postgres,
        config: Config,
        tls: MakeRustlsConnect,
    ) -> Result<Self, StoreError> {
        // A process that freezes inside a transaction must not hold its rows past its lease.
        let lease = options.lease.as_millis();
        let start = format!("{ISOLATION}; SET idle_in_transaction_session_timeout = {lease}");
        let prepare = Hook::async_fn(move |client, _| {
            let start = start.clone();
            Box::pin(async move { client.batch_execute(&start).await.map_err(HookError::Backend) })
        });
        let pool = Pool::builder(Manager::new(config.clone(), tls.clone())).post_create(prepare);
        let pool = pool.max_size(options.pool_size).build().map_err(StoreError::other)?;
        let store =
            Self(Arc::new(Shared { options, config, tls, pool, presence: Mutex::default() }));
        store.in_time(store.presence()).await?;
        let mut db = store.in_time(store.connection()).await?;
        migrate(&mut db).await.map_err(|Failed(error)| error)?;
        Ok(store)
    }

    async fn connection(&self) -> Result<Object, Failed> {
        Ok(self.0.pool.get().await?)
    }

    async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, Failed>>,
    ) -> Result<T, StoreError> {
        let limit = self.0.options.timeout;
        let Ok(done) = tokio::time::timeout(limit, work).await else {
            // Its connection is back in the pool with the query pending, and the others may be as dead.
            self.0.pool.retain(|_, _| false);
            return Err(StoreError::other(format!("PostgreSQL did not answer within {limit:?}")));
        };
        done.map_err(|Failed(error)| error)
    }

    /// A new one if the last was lost. The sessions that still name that one are free until their next
    /// append.
    async fn presence(&self) -> Result<Arc<Presence>, Failed> {
        let Shared { options, config, tls, presence, .. } = &*self.0;
        let mut presence = presence.lock().await;
        if let Some(live) = presence.as_ref().filter(|presence| !presence.is_lost()) {
            return Ok(live.clone());
        }
        let new = Presence::new(config, tls.clone(), options.lease).await?;
        Ok(presence.insert(Arc::new(new)).clone())
    }

    /// Runs `claim` to its end even if the caller gives up, so that no session is left claimed by no one.
    async fn claiming<Fut>(
        &self,
        id: SessionId,
        claim: impl FnOnce(Self, Writer) -> Fut,
    ) -> Result<Box<dyn LogWriter>, StoreError>
    where
        Fut: Future<Output = Result<Writer, Failed>> + Send + 'static,
    {
        let writer = Writer::new(self.clone(), id, self.in_time(self.presence()).await?);
        let (store, claim) = (self.clone(), claim(self.clone(), writer));
        let claimed = tokio::spawn(async move { store.in_time(claim).await }).await;
        Ok(Box::new(claimed.map_err(StoreError::other)??))
    }

    async fn start(
        &self,
        source: Option<Arc<SessionHeader>>,
        header: Arc<SessionHeader>,
        state: SessionState,
    ) -> Result<Box<dyn LogWriter>, StoreError> {
        self.claiming(header.id.clone(), |store, mut writer| async move {
            let mut db = store.connection().await?;
            let change = db.transaction().await?;
            let (key, len) = (insert(&change, &header, state).await?, int(header.shared_len()));
            if let Some(source) = source {
                // This holds back the source's deletion, and not its writer.
                let row =
                    find(&change, &format!("{} FOR KEY SHARE", sql::INFO), &source.id).await?;
                info(&row)?.check_source(&source, &header)?;
                rows(&change, sql::SHARE_PARTS, &[&key, &row.try_get::<_, i64>(0)?, &len]).await?;
            }
            writer.claim(&change).await?;
            change.commit().await?;
            Ok(writer)
        })
        .await
    }

    async fn texts(&self, Values { sql, parameters }: Values) -> Result<Vec<String>, StoreError> {
        let parameters: Vec<_> = parameters.iter().map(|it| it as &(dyn ToSql + Sync)).collect();
        self.in_time(async {
            let rows = rows(&self.connection().await?, &sql, &parameters).await?;
            rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
        })
        .await
    }

    /// Removes the sessions that `query` finds, and returns as an erasure does.
    async fn remove(&self, query: &str, by: &str) -> Result<u64, Failed> {
        let mut db = self.in_time(self.connection()).await?;
        let change = self.in_time(async { Ok(db.transaction().await?) }).await?;
        change.batch_execute(TAKE_TURNS).await?;
        let (mut count, mut open, mut seen) = (0, None, HashSet::new());
        let delete = format!("{} AND {FREE} RETURNING key", sql::DELETE_SESSION);
        // A deletion waits for a fork that is being made, which only a further look finds.
        let mut found = true;
        while std::mem::take(&mut found) {
            for row in rows(&change, query, &[&by]).await? {
                let key: i64 = row.try_get(0)?;
                if !seen.insert(key) {
                    continue;
                }
                found = true;
                if rows(&change, &delete, &[&key]).await?.is_empty() {
                    open = Some(row.try_get(1)?);
                    continue;
                }
                for part in rows(&change, sql::DELETE_PARTS, &[&key]).await? {
                    rows(&change, sql::DELETE_UNCOVERED, &[&part.try_get::<_, i64>(0)?]).await?;
                }
                count += 1;
            }
        }
        change.commit().await?;
        Ok(sql::erased(count, open)?)
    }
}

#[cordis::service]
impl SessionStore for PostgresStore {
    async fn create(&self, header: Arc<SessionHeader>) -> Result<Box<dyn LogWriter>, StoreError> {
        self.start(None, header, SessionState::Idle).await
    }

    async fn fork(
        &self,
        source: Arc<SessionHeader>,
        header: Arc<SessionHeader>,
        state: SessionState,
    ) -> Result<Box<dyn LogWriter>, StoreError> {
        self.start(Some(source), header, state).await
    }

    async fn import(
        &self,
        header: Arc<SessionHeader>,
        records: Vec<Arc<Record>>,
        state: SessionState,
    ) -> Result<(), StoreError> {
        let import = async {
            let mut db = self.in_time(self.connection()).await?;
            let change = self.in_time(async { Ok(db.transaction().await?) }).await?;
            insert(&change, &header, state).await?;
            for batch in records.chunks(writer::BATCH) {
                writer::append(&change, &header.id, None, batch, state).await?;
            }
            Ok(change.commit().await?)
        };
        import.await.map_err(|Failed(error)| error)
    }

    async fn writer(&self, id: SessionId) -> Result<Box<dyn LogWriter>, StoreError> {
        self.claiming(id, |store, mut writer| async move {
            writer.claim(&store.connection().await?).await.map(|()| writer)
        })
        .await
    }

    async fn info(&self, id: SessionId) -> Result<SessionInfo, StoreError> {
        self.in_time(async { info(&find(&self.connection().await?, sql::INFO, &id).await?) }).await
    }

    async fn read_from(
        &self,
        id: SessionId,
        from: u64,
        limit: usize,
    ) -> Result<Vec<Arc<Record>>, StoreError> {
        self.in_time(async {
            let (db, (start, end)) = (self.connection().await?, sql::range(from, limit));
            let key: i64 = find(&db, sql::KEY, &id).await?.try_get(0)?;
            decode(&id, from, &rows(&db, sql::RECORDS, &[&key, &start, &end]).await?)
        })
        .await
    }

    async fn record(&self, id: SessionId, seq: u64) -> Result<Option<Arc<Record>>, StoreError> {
        self.in_time(async {
            let db = self.connection().await?;
            let key: i64 = find(&db, sql::KEY, &id).await?.try_get(0)?;
            Ok(decode(&id, seq, &rows(&db, sql::WHOLE_RECORD, &[&key, &int(seq)]).await?)?.pop())
        })
        .await
    }

    async fn list(&self, filter: Filter) -> Result<Vec<SessionInfo>, StoreError> {
        let Listing { sql, parameters: (owner, state, created_at, id, limit) } =
            Listing::new(&filter)?;
        self.in_time(async {
            let db = self.connection().await?;
            rows(&db, &sql, &[&owner, &state, &created_at, &id, &limit])
                .await?
                .iter()
                .map(info)
                .collect()
        })
        .await
    }

    async fn delete(&self, id: SessionId) -> Result<(), StoreError> {
        let count = self.remove(sql::KEY, id.as_str()).await.map_err(|Failed(error)| error)?;
        (count > 0).then_some(()).ok_or(StoreError::NotFound(id))
    }

    async fn erase(&self, owner: Owner) -> Result<u64, StoreError> {
        let parameters = vec![sql::holder(Some(&owner))];
        self.texts(Values { sql: sql::ERASE_VALUES.into(), parameters }).await?;
        self.remove(sql::OWNED, owner.as_str()).await.map_err(|Failed(error)| error)
    }
}

#[cordis::service]
impl Storage for PostgresStore {
    async fn get(&self, domain: Domain, key: String) -> Result<Option<String>, StoreError> {
        Ok(self.texts(Values::get(domain, key)).await?.pop())
    }

    async fn swap(
        &self,
        domain: Domain,
        key: String,
        old: Option<String>,
        new: Option<String>,
    ) -> Result<bool, StoreError> {
        Ok(!self.texts(Values::swap(domain, key, old, new)).await?.is_empty())
    }

    async fn keys(&self, domain: Domain) -> Result<Vec<String>, StoreError> {
        self.texts(Values::keys(domain)).await
    }
}
