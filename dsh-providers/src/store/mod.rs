//! Session stores in databases. Both have the same tables, and share their SQL where they can.

#[cfg(feature = "postgres")]
mod postgres;
mod sql;
#[cfg(feature = "sqlite")]
mod sqlite;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite_file;

#[cfg(feature = "postgres")]
pub use postgres::{Postgres, PostgresStore, postgres_store};
#[cfg(feature = "sqlite")]
pub use sqlite::{SqliteStore, sqlite_store};
