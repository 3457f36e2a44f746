//! The seam for files.

use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Found, Search};

/// The files of a world. It enforces no policy; a [`Workspace`](crate::sandbox::Workspace) does.
///
/// Only [`resolve`](Self::resolve) follows symbolic links. The other methods take what it returned, and
/// fail if a link has come to lie on the way, so a path that was checked is the path that is used.
///
/// Test a provider with `testing::check_fs`.
#[cordis::service(name = "fs")]
pub trait Fs {
    /// Its fixed folders.
    fn places(&self) -> &Places;

    /// What tells its machine from others that have the same folders. It is empty for this one.
    fn machine(&self) -> &str {
        ""
    }

    /// Each of these absolute paths with no link, `.` or `..` left in it. A part that is missing or can't be
    /// read counts as a plain name.
    async fn resolve(&self, paths: Vec<PathBuf>) -> io::Result<Vec<PathBuf>>;

    /// What is at `path`, if anything.
    async fn stat(&self, path: &Path) -> io::Result<Option<Metadata>>;

    /// What is in a folder, in any order.
    async fn list(&self, path: &Path) -> io::Result<Vec<Entry>>;

    /// The bytes that a regular file has in `range`. Anything else, such as a pipe, fails at once.
    async fn read(&self, path: &Path, range: Range<u64>) -> io::Result<Vec<u8>>;

    /// Makes or replaces a regular file, and any missing folder above it. A reader sees the old content or
    /// the new, and the permissions stay. Returns the new version, or `None` if the file is not as
    /// `expect` says, in which case it is left alone.
    async fn write(
        &self,
        path: &Path,
        content: Vec<u8>,
        expect: Expect,
    ) -> io::Result<Option<Version>>;

    /// Makes a folder and those above it, unless they exist.
    async fn create_folder(&self, path: &Path) -> io::Result<()>;

    /// Removes whatever is at `path`, with all that is in it.
    async fn remove(&self, path: &Path) -> io::Result<()>;

    /// Finds files, or lines in them. Dropping the future stops the work.
    async fn search(&self, search: Search) -> io::Result<Found>;
}

/// The fixed folders of a world, each [resolved](Fs::resolve).
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Places {
    /// Where agents work, unless they have a [folder of their own](crate::agent::AgentBuilder::cwd).
    pub workspace: PathBuf,
    /// The user's home, if there is one.
    pub home: Option<PathBuf>,
    /// A private folder that goes when the world is unloaded.
    pub temp: PathBuf,
}

/// What a name in a folder is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link.
    Link,
    /// A device, a pipe or a socket.
    Other,
}

/// One name in a folder.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    /// The name.
    pub name: OsString,
    /// What it is.
    pub kind: Kind,
}

/// What is known of a file without reading it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Metadata {
    /// What it is.
    pub kind: Kind,
    /// Its size in bytes.
    pub len: u64,
    /// When its content last changed.
    pub modified: SystemTime,
    /// Its present version.
    pub version: Version,
}

/// Text that differs once a file has changed. Only its provider can make sense of it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version(pub String);

/// What a [write](Fs::write) may replace.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Expect {
    /// Any file, or none.
    Anything,
    /// Nothing: the file must be new.
    Nothing,
    /// Only this version.
    Version(Version),
}

impl Expect {
    /// Whether a file of this version, or none, is as expected.
    pub fn is_met_by(&self, found: Option<&Version>) -> bool {
        match self {
            Self::Anything => true,
            Self::Nothing => found.is_none(),
            Self::Version(version) => found == Some(version),
        }
    }
}
