use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dsh_core::cordis::{self, Context, Plugin};
use dsh_core::world::{Entry, Expect, Found, Fs, Kind, Metadata, Places, Search, Version};
use parking_lot::Mutex;

use super::{NOT_A_FILE, failed_at, search_by_reading};

/// Plugin: provides [`Fs`] from memory, for tests. Clones share the files. Needs the `memory-fs` feature.
///
/// Its workspace is `/workspace`, its home `/home`, and each write is a second newer than the last. It has no
/// links, and no processes.
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_providers::MemoryFs;
///
/// let files = MemoryFs::new().file("notes.txt", "milk");
/// let builder = Harness::builder().plugin(files.clone());
/// assert_eq!(files.text("notes.txt").unwrap(), "milk");
/// ```
#[derive(Debug, Clone)]
pub struct MemoryFs {
    places: Places,
    state: Arc<Mutex<State>>,
}

#[derive(Debug, Default)]
struct State {
    nodes: BTreeMap<PathBuf, Node>,
    clock: u64,
}

#[derive(Debug)]
struct Node {
    /// `None` for a folder.
    content: Option<Vec<u8>>,
    changed: u64,
}

impl Node {
    fn metadata(&self) -> Metadata {
        Metadata {
            kind: if self.content.is_some() { Kind::File } else { Kind::Folder },
            len: self.content.as_ref().map_or(0, |content| content.len() as u64),
            modified: SystemTime::UNIX_EPOCH + Duration::from_secs(self.changed),
            version: Version(self.changed.to_string()),
        }
    }
}

impl State {
    fn get(&self, path: &Path) -> io::Result<&Node> {
        self.nodes
            .get(path)
            .ok_or_else(|| failed_at(path, ErrorKind::NotFound, "there is no such file"))
    }

    fn below<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = (&'a PathBuf, &'a Node)> {
        self.nodes.range(folder.to_owned()..).take_while(move |(path, _)| path.starts_with(folder))
    }

    fn create_folder(&mut self, path: &Path) -> io::Result<()> {
        let is_file =
            |path: &&Path| self.nodes.get(*path).is_some_and(|node| node.content.is_some());
        if let Some(file) = path.ancestors().find(is_file) {
            return Err(failed_at(file, ErrorKind::NotADirectory, "it is not a folder"));
        }
        for folder in path.ancestors() {
            self.nodes.entry(folder.into()).or_insert(Node { content: None, changed: 0 });
        }
        Ok(())
    }

    fn write(
        &mut self,
        path: &Path,
        content: Vec<u8>,
        expect: &Expect,
    ) -> io::Result<Option<Version>> {
        let old = self.nodes.get(path).map(Node::metadata);
        if old.as_ref().is_some_and(|old| old.kind != Kind::File) {
            return Err(failed_at(path, ErrorKind::InvalidInput, NOT_A_FILE));
        }
        if !expect.is_met_by(old.as_ref().map(|old| &old.version)) {
            return Ok(None);
        }
        self.create_folder(path.parent().unwrap_or(path))?;
        self.clock += 1;
        let node = Node { content: Some(content), changed: self.clock };
        let version = node.metadata().version;
        self.nodes.insert(path.into(), node);
        Ok(Some(version))
    }
}

fn normal(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => drop(normal.pop()),
            part => normal.push(part),
        }
    }
    normal
}

impl Default for MemoryFs {
    fn default() -> Self {
        let places = Places {
            workspace: "/workspace".into(),
            home: Some("/home".into()),
            temp: "/temp".into(),
        };
        let mut state = State::default();
        for folder in [&places.workspace, &places.temp].into_iter().chain(&places.home) {
            state.create_folder(folder).ok();
        }
        Self { places, state: Arc::new(Mutex::new(state)) }
    }
}

impl MemoryFs {
    /// One with no files.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes or replaces a file. A relative path is from the workspace.
    ///
    /// # Panics
    /// If a folder is at that path, or a file on the way to it.
    #[must_use = "clone it first, to change one that is in use"]
    #[track_caller]
    pub fn file(self, path: impl AsRef<Path>, content: impl Into<Vec<u8>>) -> Self {
        let path = normal(&self.places.workspace.join(path));
        if let Err(error) = self.state.lock().write(&path, content.into(), &Expect::Anything) {
            panic!("the file can't be made: {error}");
        }
        self
    }

    /// The content of a file.
    pub fn bytes(&self, path: impl AsRef<Path>) -> Option<Vec<u8>> {
        self.state.lock().nodes.get(&normal(&self.places.workspace.join(path)))?.content.clone()
    }

    /// The content of a UTF-8 file.
    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        String::from_utf8(self.bytes(path)?).ok()
    }
}

impl Plugin for MemoryFs {
    type Params = ();

    async fn setup(&self, ctx: Context, (): ()) -> cordis::Result<()> {
        ctx.provide::<dyn Fs>(Arc::new(self.clone()))?;
        Ok(())
    }
}

#[cordis::service]
impl Fs for MemoryFs {
    fn places(&self) -> &Places {
        &self.places
    }

    async fn resolve(&self, paths: Vec<PathBuf>) -> io::Result<Vec<PathBuf>> {
        Ok(paths.iter().map(|path| normal(path)).collect())
    }

    async fn stat(&self, path: &Path) -> io::Result<Option<Metadata>> {
        Ok(self.state.lock().nodes.get(path).map(Node::metadata))
    }

    async fn list(&self, path: &Path) -> io::Result<Vec<Entry>> {
        let state = self.state.lock();
        if state.get(path)?.content.is_some() {
            return Err(failed_at(path, ErrorKind::NotADirectory, "it is not a folder"));
        }
        let children = state.below(path).filter(|(inner, _)| inner.parent() == Some(path));
        let entry = |(path, node): (&PathBuf, &Node)| {
            Some(Entry { name: path.file_name()?.into(), kind: node.metadata().kind })
        };
        Ok(children.filter_map(entry).collect())
    }

    async fn read(&self, path: &Path, range: Range<u64>) -> io::Result<Vec<u8>> {
        let state = self.state.lock();
        let content = state.get(path)?.content.as_ref();
        let content =
            content.ok_or_else(|| failed_at(path, ErrorKind::InvalidInput, NOT_A_FILE))?;
        let end = range.end.min(content.len() as u64);
        Ok(content[range.start.min(end) as usize..end as usize].to_vec())
    }

    async fn write(
        &self,
        path: &Path,
        content: Vec<u8>,
        expect: Expect,
    ) -> io::Result<Option<Version>> {
        self.state.lock().write(path, content, &expect)
    }

    async fn create_folder(&self, path: &Path) -> io::Result<()> {
        self.state.lock().create_folder(path)
    }

    async fn remove(&self, path: &Path) -> io::Result<()> {
        self.state.lock().nodes.retain(|inner, _| !inner.starts_with(path));
        Ok(())
    }

    async fn search(&self, search: Search) -> io::Result<Found> {
        search_by_reading(self, search).await
    }
}
