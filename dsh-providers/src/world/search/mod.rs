//! What the searches of all worlds share: which files to look at, what matches in them, and what to keep.

pub(super) mod by_reading;
pub(super) mod ignores;

use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub use by_reading::search_by_reading;
use dsh_core::world::{Found, FoundFile, Fs, Kind, Line, Metadata, Search};
use globset::{GlobBuilder, GlobMatcher};
use grep_matcher::Matcher;
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, sinks};
use ignores::Ignores;

use super::failed_at;

/// The most memory that one line may take.
const MAX_LINE: usize = 64 << 20;

/// A search, compiled. Each thread has a clone, since matchers have caches.
#[derive(Clone)]
pub(super) struct Query {
    pub(super) search: Search,
    /// And whether it is for names, rather than paths.
    glob: Option<(GlobMatcher, bool)>,
    matcher: Option<RegexMatcher>,
    searcher: Searcher,
    found: Found,
    kept: usize,
    /// Set once it has as many as it may return.
    oldest_kept: Option<SystemTime>,
}

fn invalid(what: &str, error: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, format!("the {what} is not valid: {error}"))
}

/// What is at the root of `search`, which must exist.
pub(super) async fn root_of(fs: &dyn Fs, search: &Search) -> io::Result<Metadata> {
    let missing =
        || failed_at(&search.root, ErrorKind::NotFound, "there is no such file or folder");
    let root = fs.stat(&search.root).await?.ok_or_else(missing)?;
    match root.kind {
        Kind::File | Kind::Folder => Ok(root),
        _ => Err(failed_at(&search.root, ErrorKind::InvalidInput, "it is not a file or a folder")),
    }
}

impl Query {
    pub(super) fn new(mut search: Search) -> io::Result<Self> {
        let glob = search.glob.as_deref().map(|glob| {
            // The matcher's compiler panics on a glob that is too large or too deep for it.
            if glob.len() > 1000 || glob.matches('{').count() > 30 {
                return Err(invalid("glob", "it has over 1,000 bytes or 30 groups"));
            }
            let built =
                GlobBuilder::new(glob.trim_start_matches("./")).literal_separator(true).build();
            Ok((
                built.map_err(|error| invalid("glob", error))?.compile_matcher(),
                !glob.contains('/'),
            ))
        });
        let matcher = search.pattern.as_deref().map(|pattern| {
            let mut builder = RegexMatcherBuilder::new();
            let builder = builder.multi_line(true).crlf(true).line_terminator(Some(b'\n'));
            builder.build(pattern).map_err(|error| invalid("pattern", error))
        });
        let mut searcher = SearcherBuilder::new();
        searcher.binary_detection(BinaryDetection::quit(0)).heap_limit(Some(MAX_LINE));
        search.skip.retain(|path| path.starts_with(&search.root));
        Ok(Self {
            glob: glob.transpose()?,
            matcher: matcher.transpose()?,
            searcher: searcher.build(),
            search,
            found: Found::default(),
            kept: 0,
            oldest_kept: None,
        })
    }

    pub(super) fn reads_files(&self) -> bool {
        self.matcher.is_some()
    }

    /// Whether to enter this folder, or to take this file.
    pub(super) fn admits(&self, path: &Path, kind: Kind, ignores: &Ignores) -> bool {
        let name = path.file_name().unwrap_or_default();
        let fits = match (kind, &self.glob) {
            (Kind::Folder, _) | (Kind::File, None) => true,
            (Kind::File, Some((glob, true))) => glob.is_match(name),
            (Kind::File, Some((glob, false))) => {
                glob.is_match(path.strip_prefix(&self.search.root).unwrap_or(path))
            }
            _ => false,
        };
        fits && name != ".git"
            && !self.search.skip.iter().any(|it| it.as_os_str() == path.as_os_str())
            && !ignores.ignore(path, kind == Kind::Folder)
    }

    /// Takes a file, in a search that doesn't read them.
    pub(super) fn add_name(&mut self, path: PathBuf, modified: SystemTime) {
        self.found.total += 1;
        if Some(modified) >= self.oldest_kept {
            self.keep(FoundFile { path, modified: Some(modified), lines: Vec::new() });
        }
    }

    /// Takes the lines of a file that match. A binary file counts only if it was named.
    pub(super) fn add_content(&mut self, path: PathBuf, content: impl Read) {
        let Some(matcher) = &self.matcher else { return };
        if path.as_os_str() == self.search.root.as_os_str() {
            self.searcher.set_binary_detection(BinaryDetection::none());
        }
        let (mut lines, mut total) = (Vec::new(), 0);
        let sink = sinks::Bytes(|number, line| {
            total += 1;
            if lines.len() < self.search.limit {
                lines.push(Line { number, text: excerpt(matcher, line) });
            }
            Ok(true)
        });
        self.found.unread +=
            u64::from(self.searcher.search_reader(matcher, content, sink).is_err());
        self.found.total += total;
        if !lines.is_empty() {
            self.keep(FoundFile { path, modified: None, lines });
        }
    }

    pub(super) fn add_unread(&mut self) {
        self.found.unread += 1;
    }

    fn keep(&mut self, file: FoundFile) {
        self.kept += file.lines.len().max(1);
        self.found.files.push(file);
        if self.kept / 2 > self.search.limit {
            self.prune();
            self.oldest_kept = self.found.files.last().and_then(|file| file.modified);
        }
    }

    fn prune(&mut self) {
        let Self { found: Found { files, .. }, search, kept, .. } = self;
        // Comparing bytes is many times quicker than comparing parts.
        files.sort_by(|a, b| {
            b.modified.cmp(&a.modified).then_with(|| a.path.as_os_str().cmp(b.path.as_os_str()))
        });
        *kept = 0;
        files.retain_mut(|file| {
            let room = search.limit - *kept;
            file.lines.truncate(room);
            *kept += file.lines.len().max(1).min(room);
            room > 0
        });
    }

    /// All that it and its clones have found.
    pub(super) fn finish(mut self, clones: Vec<Self>) -> Found {
        for Self { found, .. } in clones {
            self.found.files.extend(found.files);
            self.found.total += found.total;
            self.found.unread += found.unread;
        }
        self.prune();
        self.found
    }
}

fn excerpt(matcher: &RegexMatcher, line: &[u8]) -> String {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    if line.len() <= Search::MAX_LINE_BYTES {
        return String::from_utf8_lossy(line).into_owned();
    }
    let first = matcher.find(line).ok().flatten().map_or(0, |found| found.start());
    let start = first.saturating_sub(Search::MAX_LINE_BYTES / 4);
    let end = line.len().min(start + Search::MAX_LINE_BYTES - "……".len());
    let mark = |cut| if cut { "…" } else { "" };
    let text = String::from_utf8_lossy(&line[start..end]);
    [mark(start > 0), text.trim_matches('\u{fffd}'), mark(end < line.len())].concat()
}
