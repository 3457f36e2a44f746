use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use dsh_core::cordis::{self, BoxPlugin, Context, Inject, IntoPlugin};
use dsh_core::session::store::{
    Domain, FileLock, Filter, LogWriter, SessionInfo, SessionStore, Storage, StoreError,
};
use dsh_core::session::{Owner, Record, SessionHeader, SessionId, SessionState, Sessions};
use rusqlite::TransactionBehavior::Immediate;
use rusqlite::{Connection, Params, Row};
use tokio::sync::Mutex;

use super::sql::{self, Listing, Values, int};
use super::sqlite_file::{
    Failed, PATIENCE, beside, blocking, connect, create, create_private, use_wal,
};

const MIGRATIONS: &[&str] = &[include_str!("sqlite-1.sql")];

/// Plugin: keeps sessions in the [SQLite database](SqliteStore) at `path`. Needs the `sqlite` feature.
///
/// ```
/// use dsh_core::prelude::*;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("sessions.db");
/// let harness = Harness::builder().store(dsh_providers::sqlite_store(path)).start().await?;
/// # Ok(()) }
/// ```
pub fn sqlite_store(path: impl Into<PathBuf>) -> BoxPlugin {
    let path = path.into();
    let plugin = |ctx: Context, sessions: Inject<Sessions>| async move {
        sessions.register_store(&ctx, SqliteStore::open(path).await?)?;
        Ok(())
    };
    plugin.named("dsh_providers::sqlite_store")
}

/// Keeps sessions in a SQLite database, which several processes of one machine can share.
///
/// Its tables' names begin with `dsh_`, and it puts the database in WAL mode. A session's writer holds a
/// lock file in the folder `PATH-writers`, which the OS releases when its process ends.
#[derive(Debug, Clone)]
pub struct SqliteStore {
    path: Arc<Path>,
    /// Reads have a connection of their own, so that they wait for no sync.
    reading: Arc<Mutex<Connection>>,
    writing: Arc<Mutex<Connection>>,
}

/// SQLite numbers `$n` by first use, and `?n` by `n`.
fn rows<T>(
    db: &Connection,
    sql: &str,
    parameters: impl Params,
    mut read: impl FnMut(&Row<'_>) -> Result<T, Failed>,
) -> Result<Vec<T>, Failed> {
    db.prepare_cached(&sql.replace('$', "?"))?.query(parameters)?.and_then(&mut read).collect()
}

fn execute(db: &Connection, sql: &str, parameters: impl Params) -> Result<(), Failed> {
    rows(db, sql, parameters, |_| Ok(())).map(drop)
}

fn first_column(row: &Row<'_>) -> Result<i64, Failed> {
    Ok(row.get(0)?)
}

fn key_and_info(row: &Row<'_>) -> Result<(i64, SessionInfo), Failed> {
    let columns = (row.get(1)?, row.get(2)?, row.get(3)?, row.get(4)?, row.get(5)?);
    Ok((row.get(0)?, sql::info(columns)?))
}

fn find<T>(
    db: &Connection,
    sql: &str,
    id: &SessionId,
    read: fn(&Row<'_>) -> Result<T, Failed>,
) -> Result<T, Failed> {
    Ok(rows(db, sql, [id.as_str()], read)?.pop().ok_or_else(|| StoreError::NotFound(id.clone()))?)
}

fn writers_of(path: &Path) -> PathBuf {
    beside(path, "-writers")
}

fn migrate(db: &mut Connection, path: &Path) -> Result<(), Failed> {
    let change = db.transaction_with_behavior(Immediate)?;
    change.execute_batch(sql::CREATE_VERSION)?;
    let version = change.query_row(sql::VERSION, [], |row| row.get(0))?;
    for (version, migration) in sql::pending(MIGRATIONS, version, &path.display().to_string())? {
        change.execute_batch(migration)?;
        execute(&change, sql::ADD_VERSION, [version])?;
    }
    change.commit()?;
    use_wal(db)
}

impl SqliteStore {
    /// Opens the database at `path`, and brings its tables up to date. A missing file or folder is made,
    /// readable only by its user.
    ///
    /// # Errors
    /// If the file can't be opened, is no database, or was migrated by a newer version.
    pub async fn open(path: impl Into<PathBuf>) -> Result<Self, StoreError> {
        let given = path.into();
        let path = given.clone();
        let open = move || {
            let path = create(&path)?;
            let mut writing = connect(&path)?;
            migrate(&mut writing, &path)?;
            create_private(&writers_of(&path))?;
            let [reading, writing] = [connect(&path)?, writing].map(|db| Arc::new(Mutex::new(db)));
            Ok(Self { path: path.into(), reading, writing })
        };
        blocking(&given, open).await
    }

    async fn on<T: Send + 'static>(
        &self,
        connection: &Arc<Mutex<Connection>>,
        work: impl FnOnce(&Self, &mut Connection) -> Result<T, Failed> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (store, mut db) = (self.clone(), connection.clone().lock_owned().await);
        blocking(&self.path, move || work(&store, &mut db)).await
    }

    /// `work` sees one moment of the database.
    async fn look<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, Failed> + Send + 'static,
    ) -> Result<T, StoreError> {
        self.on(&self.reading, |_, db| work(&*db.transaction()?)).await
    }

    async fn change<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self, &Connection) -> Result<T, Failed> + Send + 'static,
    ) -> Result<T, StoreError> {
        let commit = |store: &Self, db: &mut Connection| {
            let change = db.transaction_with_behavior(Immediate)?;
            let done = work(store, &change)?;
            Ok(change.commit().map(|()| done)?)
        };
        self.on(&self.writing, commit).await
    }

    /// It is taken inside a write transaction, so that no deletion comes between.
    fn lock(&self, key: i64) -> io::Result<Option<Lock>> {
        let path = writers_of(&self.path).join(key.to_string());
        Ok(FileLock::try_new(&path, true)?.map(|file| Lock { path, _file: file }))
    }

    fn writer_of(&self, id: &SessionId, key: i64) -> Result<Box<dyn LogWriter>, Failed> {
        let lock = self.lock(key)?.ok_or_else(|| StoreError::Locked(id.clone()))?;
        Ok(Box::new(Writer { store: self.clone(), key, lock: Arc::new(Mutex::new(Some(lock))) }))
    }

    /// Removes the sessions that `query` finds, and returns as an erasure does.
    async fn remove(&self, query: &'static str, by: String) -> Result<u64, StoreError> {
        let remove = move |store: &Self, db: &Connection| {
            let (mut count, mut open) = (0, None);
            for (key, id) in rows(db, query, [by], |row| Ok((row.get(0)?, row.get(1)?)))? {
                if store.lock(key)?.is_none() {
                    open = Some(id);
                    continue;
                }
                execute(db, sql::DELETE_SESSION, [key])?;
                for log in rows(db, sql::DELETE_PARTS, [key], first_column)? {
                    execute(db, sql::DELETE_UNCOVERED, [log])?;
                }
                count += 1;
            }
            Ok((count, open))
        };
        let (count, open) = self.change(remove).await?;
        self.empty_write_ahead_log().await?;
        sql::erased(count, open)
    }

    /// Until this, it has the old pages. Appends go on while this waits for readers to finish.
    async fn empty_write_ahead_log(&self) -> Result<(), StoreError> {
        let try_once = |_: &Self, db: &mut Connection| {
            db.busy_timeout(Duration::ZERO)?;
            let busy = rows(db, "PRAGMA wal_checkpoint(TRUNCATE)", [], first_column);
            db.busy_timeout(PATIENCE)?;
            Ok(busy? == [0])
        };
        let deadline = Instant::now() + PATIENCE;
        while !self.on(&self.writing, try_once).await? {
            if Instant::now() > deadline {
                let why = "a long read keeps what was removed in the write-ahead log; try again";
                return Err(StoreError::other(why));
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }
}

#[cordis::service]
impl SessionStore for SqliteStore {
    async fn create(&self, header: Arc<SessionHeader>) -> Result<Box<dyn LogWriter>, StoreError> {
        self.change(move |it, db| {
            it.writer_of(&header.id, insert(db, &header, SessionState::Idle)?)
        })
        .await
    }

    async fn fork(
        &self,
        source: Arc<SessionHeader>,
        header: Arc<SessionHeader>,
        state: SessionState,
    ) -> Result<Box<dyn LogWriter>, StoreError> {
        self.change(move |store, db| {
            let (source_key, info) = find(db, sql::INFO, &source.id, key_and_info)?;
            info.check_source(&source, &header)?;
            let key = insert(db, &header, state)?;
            execute(db, sql::SHARE_PARTS, [key, source_key, int(header.shared_len())])?;
            store.writer_of(&header.id, key)
        })
        .await
    }

    async fn import(
        &self,
        header: Arc<SessionHeader>,
        records: Vec<Arc<Record>>,
        state: SessionState,
    ) -> Result<(), StoreError> {
        self.change(move |_, db| append(db, insert(db, &header, state)?, &records, state)).await
    }

    async fn writer(&self, id: SessionId) -> Result<Box<dyn LogWriter>, StoreError> {
        self.change(move |store, db| store.writer_of(&id, find(db, sql::KEY, &id, first_column)?))
            .await
    }

    async fn info(&self, id: SessionId) -> Result<SessionInfo, StoreError> {
        self.look(move |db| Ok(find(db, sql::INFO, &id, key_and_info)?.1)).await
    }

    async fn read_from(
        &self,
        id: SessionId,
        from: u64,
        limit: usize,
    ) -> Result<Vec<Arc<Record>>, StoreError> {
        let (start, end) = sql::range(from, limit);
        self.look(move |db| {
            let key = find(db, sql::KEY, &id, first_column)?;
            rows(db, sql::RECORDS, [key, start, end], decoder(&id, from))
        })
        .await
    }

    async fn record(&self, id: SessionId, seq: u64) -> Result<Option<Arc<Record>>, StoreError> {
        self.look(move |db| {
            let key = find(db, sql::KEY, &id, first_column)?;
            Ok(rows(db, sql::WHOLE_RECORD, [key, int(seq)], decoder(&id, seq))?.pop())
        })
        .await
    }

    async fn list(&self, filter: Filter) -> Result<Vec<SessionInfo>, StoreError> {
        let Listing { sql, parameters } = Listing::new(&filter)?;
        self.look(move |db| rows(db, &sql, parameters, |row| Ok(key_and_info(row)?.1))).await
    }

    async fn delete(&self, id: SessionId) -> Result<(), StoreError> {
        let count = self.remove(sql::KEY, id.to_string()).await?;
        (count > 0).then_some(()).ok_or(StoreError::NotFound(id))
    }

    async fn erase(&self, owner: Owner) -> Result<u64, StoreError> {
        let holder = sql::holder(Some(&owner));
        self.change(|_, db| execute(db, sql::ERASE_VALUES, [holder])).await?;
        self.remove(sql::OWNED, owner.to_string()).await
    }

    fn files(&self) -> Vec<PathBuf> {
        ["", "-wal", "-shm", "-journal", "-writers"].map(|suffix| beside(&self.path, suffix)).into()
    }
}

#[cordis::service]
impl Storage for SqliteStore {
    async fn get(&self, domain: Domain, key: String) -> Result<Option<String>, StoreError> {
        Ok(self.look(|db| texts(db, Values::get(domain, key))).await?.pop())
    }

    async fn swap(
        &self,
        domain: Domain,
        key: String,
        old: Option<String>,
        new: Option<String>,
    ) -> Result<bool, StoreError> {
        Ok(!self.change(|_, db| texts(db, Values::swap(domain, key, old, new))).await?.is_empty())
    }

    async fn keys(&self, domain: Domain) -> Result<Vec<String>, StoreError> {
        self.look(|db| texts(db, Values::keys(domain))).await
    }
}

fn texts(db: &Connection, Values { sql, parameters }: Values) -> Result<Vec<String>, Failed> {
    rows(db, &sql, rusqlite::params_from_iter(parameters), |row| Ok(row.get(0)?))
}

/// Returns the new session's key.
fn insert(db: &Connection, header: &SessionHeader, state: SessionState) -> Result<i64, Failed> {
    let inserted = rows(db, sql::INSERT, sql::new_row(header, state)?, first_column)?.pop();
    let key = inserted.ok_or_else(|| StoreError::Exists(header.id.clone()))?;
    execute(db, sql::ADD_OWN_PART, [key, int(header.shared_len())]).map(|()| key)
}

fn append(
    db: &Connection,
    key: i64,
    records: &[Arc<Record>],
    state: SessionState,
) -> Result<(), Failed> {
    let Some(last) = records.last() else { return Ok(()) };
    let advance =
        "UPDATE dsh_sessions SET len = $2, state = $3, updated_at = $4 WHERE key = $1 AND len < $2";
    execute(db, advance, (key, int(last.seq) + 1, sql::state_name(state)?, int(last.time)))?;
    let mut insert = db.prepare_cached("INSERT OR IGNORE INTO dsh_events VALUES (?, ?, ?, ?)")?;
    for record in records {
        let (light, whole) = sql::encode(record)?;
        insert.execute((key, int(record.seq), light, whole))?;
    }
    Ok(())
}

fn decoder(id: &SessionId, mut due: u64) -> impl FnMut(&Row<'_>) -> Result<Arc<Record>, Failed> {
    move |row| {
        let json =
            row.get_ref(1)?.as_str().map_err(|why| StoreError::damaged_event(id, due, why))?;
        let record = sql::decode(id, due, row.get(0)?, json)?;
        due += 1;
        Ok(record)
    }
}

struct Lock {
    path: PathBuf,
    _file: FileLock,
}

impl Drop for Lock {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}

struct Writer {
    store: SqliteStore,
    key: i64,
    /// A write has it until it ends, which may be after its future is dropped.
    lock: Arc<Mutex<Option<Lock>>>,
}

#[cordis::service]
impl LogWriter for Writer {
    async fn append(
        &mut self,
        records: Vec<Arc<Record>>,
        state: SessionState,
    ) -> Result<(), StoreError> {
        let (key, lock) = (self.key, self.lock.clone().lock_owned().await);
        self.store
            .change(move |_, db| append(db, key, &records, state).map(|()| lock))
            .await
            .map(drop)
    }

    async fn close(self: Box<Self>) {
        self.lock.lock().await.take();
    }
}
