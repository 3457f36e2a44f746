//! Worlds: files and processes in memory, on this machine, or on another.

#[cfg(all(unix, feature = "local"))]
mod jail;
#[cfg(all(unix, feature = "local"))]
mod local;
#[cfg(all(unix, feature = "local"))]
mod machine;
mod memory;
#[cfg(all(unix, feature = "remote"))]
mod remote;
mod search;

use std::io::{self, ErrorKind};
use std::path::Path;

#[cfg(all(unix, feature = "local"))]
pub use local::{LocalWorld, local_world};
pub use memory::MemoryFs;
#[cfg(all(unix, feature = "remote"))]
pub use remote::*;
pub use search::search_by_reading;

const NOT_A_FILE: &str = "it is not a regular file";

/// An error that names its path.
fn failed_at(path: &Path, kind: ErrorKind, why: impl std::fmt::Display) -> io::Error {
    io::Error::new(kind, format!("{}: {why}", path.display()))
}
