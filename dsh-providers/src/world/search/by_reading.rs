//! A search of files that are not on this machine's disk. It goes level by level, to ask few times.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;

use dsh_core::world::{Found, Fs, Kind, Metadata, Search};
use regex_syntax::hir::literal::{ExtractKind, Extractor};

use super::ignores::{self, Ignores};
use super::{Query, root_of};

/// A larger file counts as unread.
const MAX_FILE_BYTES: u64 = 64 << 20;

/// Takes a file's index and content. `None` if it can't be read.
pub(in crate::world) type Sink<'a> = &'a mut (dyn FnMut(usize, Option<&[u8]>) + Send);

/// Many operations in one.
pub(in crate::world) trait Bulk: Sync {
    /// What is in these folders, and how many can't be read.
    fn list_all(
        &self,
        folders: &[PathBuf],
    ) -> impl Future<Output = io::Result<(Vec<(PathBuf, Metadata)>, u64)>> + Send;

    /// Reads up to `limit` bytes of each file.
    fn read_all(
        &self,
        files: &[PathBuf],
        limit: u64,
        sink: Sink<'_>,
    ) -> impl Future<Output = io::Result<()>> + Send;

    /// At least those of `files` that hold one of these texts.
    fn holding(
        &self,
        files: Vec<PathBuf>,
        texts: Vec<Vec<u8>>,
    ) -> impl Future<Output = io::Result<Vec<PathBuf>>> + Send;
}

/// Answers [`Fs::search`] with nothing but the other methods of `fs`, for a provider that has no quicker way.
/// It passes over files of more than 64 MiB.
///
/// # Errors
/// If the root is missing, or the glob or the pattern is bad.
pub async fn search_by_reading(fs: &dyn Fs, search: Search) -> io::Result<Found> {
    run(fs, &OneByOne(fs), search).await
}

pub(in crate::world) async fn run(
    fs: &dyn Fs,
    bulk: &impl Bulk,
    search: Search,
) -> io::Result<Found> {
    let (root, mut query) = (root_of(fs, &search).await?, Query::new(search)?);
    let files = match root.kind {
        Kind::Folder => walk(fs, bulk, &mut query).await?,
        _ => vec![(query.search.root.clone(), root)],
    };
    let mut to_read = Vec::new();
    for (path, metadata) in files {
        match metadata.len {
            _ if !query.reads_files() => query.add_name(path, metadata.modified),
            0 => {}
            1..=MAX_FILE_BYTES => to_read.push(path),
            _ => query.add_unread(),
        }
    }
    if let Some(texts) = query.search.pattern.as_deref().and_then(telltale_texts) {
        to_read = bulk.holding(to_read, texts).await?;
    }
    let mut take = |index: usize, content: Option<&[u8]>| match content {
        Some(content) => query.add_content(to_read[index].clone(), content),
        None => query.add_unread(),
    };
    bulk.read_all(&to_read, MAX_FILE_BYTES, &mut take).await?;
    Ok(query.finish(Vec::new()))
}

async fn walk(
    fs: &dyn Fs,
    bulk: &impl Bulk,
    query: &mut Query,
) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let root = query.search.root.clone();
    let mut level = HashMap::from([(root.clone(), Ignores::above(fs, &root).await?)]);
    let mut files = Vec::new();
    while !level.is_empty() {
        let folders = Vec::from_iter(level.keys().cloned());
        let (entries, unread) = bulk.list_all(&folders).await?;
        (0..unread).for_each(|_| query.add_unread());
        let entries = HashMap::<_, _>::from_iter(entries);

        let own = |folder: &PathBuf| {
            Ignores::files_in(folder, |name| entries.contains_key(&folder.join(name)))
        };
        let wanted = Vec::from_iter(folders.iter().flat_map(own));
        let mut texts = HashMap::new();
        let mut take = |index: usize, text: Option<&[u8]>| {
            texts.insert(wanted[index].clone(), text.unwrap_or_default().to_vec());
        };
        bulk.read_all(&wanted, ignores::MAX_BYTES, &mut take).await?;
        for (folder, ignores) in &mut level {
            *ignores = ignores.inside(
                folder,
                own(folder).iter().filter_map(|it| texts.remove_entry(it)).collect(),
            );
        }

        let mut next = HashMap::new();
        for (path, metadata) in entries {
            let Some(ignores) = path.parent().and_then(|folder| level.get(folder)) else {
                continue;
            };
            match metadata.kind {
                kind if !query.admits(&path, kind, ignores) => {}
                Kind::Folder => drop(next.insert(path, ignores.clone())),
                _ => files.push((path, metadata)),
            }
        }
        level = next;
    }
    Ok(files)
}

/// Texts of which a file must hold one to match `pattern`, if there are such.
fn telltale_texts(pattern: &str) -> Option<Vec<Vec<u8>>> {
    let parsed = regex_syntax::ParserBuilder::new().utf8(false).build().parse(pattern).ok()?;
    let ends = [ExtractKind::Prefix, ExtractKind::Suffix]
        .map(|end| Extractor::new().kind(end).extract(&parsed));
    let best = ends.into_iter().max_by_key(|texts| texts.min_literal_len())?;
    let texts = Vec::from_iter(best.literals()?.iter().map(|text| text.as_bytes().to_vec()));
    let usable = |text: &Vec<u8>| !text.is_empty() && !text.contains(&b'\n') && !text.contains(&0);
    // A file in UTF-16 holds no such text, but begins with one of these.
    texts.iter().all(usable).then(|| [texts, vec![vec![0xff, 0xfe], vec![0xfe, 0xff]]].concat())
}

struct OneByOne<'a>(&'a dyn Fs);

impl Bulk for OneByOne<'_> {
    async fn list_all(&self, folders: &[PathBuf]) -> io::Result<(Vec<(PathBuf, Metadata)>, u64)> {
        let (mut all, mut unread) = (Vec::new(), 0);
        for folder in folders {
            for entry in self.0.list(folder).await.inspect_err(|_| unread += 1).unwrap_or_default()
            {
                let path = folder.join(entry.name);
                all.extend(
                    self.0.stat(&path).await.ok().flatten().map(|metadata| (path, metadata)),
                );
            }
        }
        Ok((all, unread))
    }

    async fn read_all(&self, files: &[PathBuf], limit: u64, sink: Sink<'_>) -> io::Result<()> {
        for (index, file) in files.iter().enumerate() {
            let content = self.0.read(file, 0..limit).await;
            sink(index, content.as_deref().ok());
        }
        Ok(())
    }

    async fn holding(&self, files: Vec<PathBuf>, _: Vec<Vec<u8>>) -> io::Result<Vec<PathBuf>> {
        Ok(files)
    }
}
