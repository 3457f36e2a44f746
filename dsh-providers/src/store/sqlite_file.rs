//! Opening a SQLite database, and using it off the executor.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use dsh_core::cordis;
use dsh_core::session::store::StoreError;
use rusqlite::Connection;

/// How long a statement waits for another process's transaction.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// Lets `?` take the errors of both layers.
pub(crate) enum Failed {
    Store(StoreError),
    Other(cordis::Error),
}

impl From<StoreError> for Failed {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl From<rusqlite::Error> for Failed {
    fn from(error: rusqlite::Error) -> Self {
        Self::Other(error.into())
    }
}

impl From<io::Error> for Failed {
    fn from(error: io::Error) -> Self {
        Self::Other(error.into())
    }
}

pub(crate) async fn blocking<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce() -> Result<T, Failed> + Send + 'static,
) -> Result<T, StoreError> {
    let done = tokio::task::spawn_blocking(work).await.map_err(StoreError::other)?;
    done.map_err(|failed| match failed {
        Failed::Store(error) => error,
        Failed::Other(error) => StoreError::other(format!("{}: {error}", path.display())),
    })
}

pub(crate) fn create_private(folder: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)
}

pub(crate) fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Makes the file unless it exists, readable only by its user, and returns its one true path.
pub(crate) fn create(path: &Path) -> Result<PathBuf, Failed> {
    let path = std::path::absolute(path)?;
    path.parent().map_or(Ok(()), create_private)?;
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    // Closing a file that exists would drop the locks of this process's other connections.
    match options.write(true).create_new(true).open(&path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
        _ => {}
    }
    // Every name of the database must lead to the same lock files.
    Ok(fs::canonicalize(path)?)
}

pub(crate) fn connect(path: &Path) -> Result<Connection, Failed> {
    let db = Connection::open(path)?;
    db.busy_timeout(PATIENCE)?;
    db.set_prepared_statement_cache_capacity(32);
    db.execute_batch("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")?;
    Ok(db)
}

pub(crate) fn use_wal(db: &Connection) -> Result<(), Failed> {
    // This one statement gives up at once if another process is doing the same.
    let mut tries = 0..1000;
    loop {
        match db.pragma_update(None, "journal_mode", "WAL") {
            Err(error)
                if error.sqlite_error_code() == Some(rusqlite::ErrorCode::DatabaseBusy)
                    && tries.next().is_some() =>
            {
                std::thread::sleep(Duration::from_millis(5));
            }
            switched => return Ok(switched?),
        }
    }
}
