//! What a search of files asks for, and what it finds.

use std::path::PathBuf;
use std::time::SystemTime;

/// A search of the regular files below a folder, hidden ones too.
///
/// It follows no link, and passes over `.git` and what `.gitignore`, `.ignore` and `.git/info/exclude` name,
/// in the folder, below it, and above it as far as its repository or the workspace reaches. A bad glob or
/// pattern is an error of the kind `InvalidInput`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Search {
    /// The folder, or one file.
    pub root: PathBuf,
    /// Only files that match this: by name if it has no `/`, and otherwise by their path from the root.
    pub glob: Option<String>,
    /// A regular expression, in the syntax of the `regex` crate. With one, the search finds lines, and passes
    /// over binary files.
    pub pattern: Option<String>,
    /// Files and folders below the root to pass over.
    pub skip: Vec<PathBuf>,
    /// The most files, or lines, to return. The default is 10,000.
    pub limit: usize,
}

impl Search {
    /// The most bytes that are kept of a line.
    pub const MAX_LINE_BYTES: usize = 2000;

    /// A search for every file below `root`.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), glob: None, pattern: None, skip: Vec::new(), limit: 10_000 }
    }

    /// Sets [`glob`](field@Self::glob).
    #[must_use]
    pub fn glob(self, glob: impl Into<String>) -> Self {
        Self { glob: Some(glob.into()), ..self }
    }

    /// Sets [`pattern`](field@Self::pattern).
    #[must_use]
    pub fn pattern(self, pattern: impl Into<String>) -> Self {
        Self { pattern: Some(pattern.into()), ..self }
    }

    /// Sets [`limit`](field@Self::limit).
    #[must_use]
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }
}

/// The result of a [`Search`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Found {
    /// The first of those that match: by path if there was a pattern, and otherwise the newest.
    pub files: Vec<FoundFile>,
    /// How many files, or lines, match in all.
    pub total: u64,
    /// How many files and folders could not be read.
    pub unread: u64,
}

/// A file that matches.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FoundFile {
    /// Its whole path.
    pub path: PathBuf,
    /// When it last changed, if there was no pattern.
    pub modified: Option<SystemTime>,
    /// The lines that match the pattern.
    pub lines: Vec<Line>,
}

/// A line that matches.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Line {
    /// Its number, from 1.
    pub number: u64,
    /// Its text without its end. Of a long one, it is the part around the first match.
    pub text: String,
}
