//! The files of another machine.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dsh_core::cordis;
use dsh_core::world::{Entry, Expect, Found, Fs, Kind, Metadata, Places, Search, Version};

use crate::world::failed_at;
use crate::world::machine::Machine;
use crate::world::machine::script::Script;
use crate::world::machine::workers::random_name;
use crate::world::search::by_reading::{self, Bulk, Sink};

/// For `stat`: the mode, the size, the time of the content in seconds and in full, the inode, and its time.
const VERSION: &str = "%f %s %Y %y %i %z";
/// No path has two slashes in a row, so they end it.
const LISTED: &str = "%f %s %Y %y %i %z %n//";

pub(super) struct RemoteFs {
    name: String,
    machine: Arc<Machine>,
    /// A write's last look at the old version and its rename are two steps there.
    writing: tokio::sync::Mutex<()>,
}

fn split(path: &Path) -> (&Path, &OsStr) {
    (path.parent().unwrap_or(path), path.file_name().unwrap_or(".".as_ref()))
}

fn nul_separated(paths: &[impl AsRef<Path>]) -> Vec<u8> {
    paths.iter().flat_map(|path| [path.as_ref().as_os_str().as_bytes(), b"\0"].concat()).collect()
}

fn path_of(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

fn metadata(version: &[u8]) -> io::Result<Metadata> {
    let parse = || {
        let version = str::from_utf8(version).ok()?.trim_end();
        let [mode, len, seconds, _date, time, ..] = Vec::from_iter(version.split(' '))[..] else {
            return None;
        };
        let kind = match u32::from_str_radix(mode, 16).ok()? >> 12 {
            0o10 => Kind::File,
            0o04 => Kind::Folder,
            0o12 => Kind::Link,
            _ => Kind::Other,
        };
        let nanoseconds = time.split_once('.').and_then(|(_, part)| part.parse().ok()).unwrap_or(0);
        let since = Duration::from_secs(seconds.parse().unwrap_or(0))
            .checked_add(Duration::from_nanos(nanoseconds))?;
        let modified = SystemTime::UNIX_EPOCH.checked_add(since)?;
        Some(Metadata { kind, len: len.parse().ok()?, modified, version: Version(version.into()) })
    };
    parse().ok_or_else(|| io::Error::other("that machine's `stat` is not GNU's or BusyBox's"))
}

/// The entries in what `list_all` printed, and how many folders it could not read.
fn listed(mut output: &[u8]) -> io::Result<(Vec<(PathBuf, Metadata)>, u64)> {
    let (mut entries, mut unread) = (Vec::new(), 0);
    while let Some(end) = memchr::memmem::find(output, b"//\n") {
        let record = &output[..end];
        match record.splitn(11, |byte| *byte == b' ').nth(10) {
            Some(path) => entries.push((path_of(path), metadata(&record[..end - path.len()])?)),
            None => unread += 1,
        }
        output = &output[end + 3..];
    }
    Ok((entries, unread))
}

impl RemoteFs {
    pub(super) fn new(name: String, machine: Arc<Machine>) -> Self {
        Self { name, machine, writing: tokio::sync::Mutex::default() }
    }

    async fn run(&self, script: Script, input: &[u8]) -> io::Result<Vec<u8>> {
        self.machine.workers.run(script, input).await
    }

    async fn run_at(&self, path: &Path, script: Script, input: &[u8]) -> io::Result<Vec<u8>> {
        self.run(script, input).await.map_err(|error| failed_at(path, error.kind(), error))
    }

    /// Like `run_at`, with no output where the path's folder is missing.
    async fn run_beside(
        &self,
        path: &Path,
        function: &'static str,
        words: &[&OsStr],
    ) -> io::Result<Vec<u8>> {
        match self
            .run_at(
                path,
                Script::default().call("enter", [split(path).0]).call(function, words),
                b"",
            )
            .await
        {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(Vec::new())
            }
            output => output,
        }
    }
}

#[cordis::service]
impl Fs for RemoteFs {
    fn machine(&self) -> &str {
        &self.name
    }

    fn places(&self) -> &Places {
        &self.machine.places
    }

    async fn resolve(&self, paths: Vec<PathBuf>) -> io::Result<Vec<PathBuf>> {
        let output = self.run(Script::default().call("resolve", &paths), b"").await?;
        let resolved = Vec::from_iter(
            output.split(|byte| *byte == 0).filter(|it| !it.is_empty()).map(path_of),
        );
        // A path that went missing would shift the rules of a sandbox.
        (resolved.len() == paths.len())
            .then_some(resolved)
            .ok_or_else(|| ErrorKind::UnexpectedEof.into())
    }

    async fn stat(&self, path: &Path) -> io::Result<Option<Metadata>> {
        let output = self.run_beside(path, "describe", &[VERSION.as_ref(), split(path).1]).await?;
        (!output.is_empty()).then(|| metadata(&output)).transpose()
    }

    async fn list(&self, path: &Path) -> io::Result<Vec<Entry>> {
        let list = Script::default().call("enter", [path]).call("list_all", [LISTED]);
        let (entries, 0) = listed(&self.run_at(path, list, b".\0").await?)? else {
            return Err(failed_at(path, ErrorKind::PermissionDenied, "permission denied"));
        };
        Ok(entries
            .into_iter()
            .map(|(path, it)| Entry { name: split(&path).1.into(), kind: it.kind })
            .collect())
    }

    async fn read(&self, path: &Path, range: Range<u64>) -> io::Result<Vec<u8>> {
        let [start, len] = [range.start.saturating_add(1), range.end.saturating_sub(range.start)]
            .map(|number| PathBuf::from(number.min(1 << 43).to_string()));
        self.run_at(
            path,
            Script::default().call("read_range", [split(path).0, path, &start, &len]),
            b"",
        )
        .await
    }

    async fn write(
        &self,
        path: &Path,
        content: Vec<u8>,
        expect: Expect,
    ) -> io::Result<Option<Version>> {
        let ((folder, name), may_be_new) = (split(path), expect.is_met_by(None));
        let expected = match &expect {
            Expect::Anything => "any",
            Expect::Nothing => "",
            Expect::Version(Version(version)) => version,
        };
        let (draft, len) = (random_name(), content.len().to_string());
        let words = [VERSION.as_ref(), name, expected.as_ref(), draft.as_ref(), len.as_ref()];
        let write = Script::default()
            .call(if may_be_new { "make_folder" } else { "enter" }, [folder])
            .call("write_file", words);
        let _sole = self.writing.lock().await;
        match self.run_at(path, write, &content).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(None),
            Err(error) if error.kind() == ErrorKind::NotFound && !may_be_new => Ok(None),
            output => Ok(Some(metadata(&output?)?.version)),
        }
    }

    async fn create_folder(&self, path: &Path) -> io::Result<()> {
        self.run_at(path, Script::default().call("make_folder", [path]), b"").await.map(drop)
    }

    async fn remove(&self, path: &Path) -> io::Result<()> {
        self.run_beside(path, "remove_all", &[split(path).1]).await.map(drop)
    }

    async fn search(&self, search: Search) -> io::Result<Found> {
        by_reading::run(self, self, search).await
    }
}

impl Bulk for RemoteFs {
    async fn list_all(&self, folders: &[PathBuf]) -> io::Result<(Vec<(PathBuf, Metadata)>, u64)> {
        listed(
            &self
                .run(Script::default().call("list_all", [LISTED]), &nul_separated(folders))
                .await?,
        )
    }

    async fn read_all(&self, files: &[PathBuf], limit: u64, sink: Sink<'_>) -> io::Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let separator = random_name();
        let words = [PathBuf::from(&separator), limit.to_string().into()];
        let read = Script::default().call("read_all", words.iter().chain(files));
        let (mut pending, mut indices) = (Vec::new(), 0..files.len());
        let take = |bytes: &[u8]| {
            let mut from = pending.len().saturating_sub(separator.len());
            pending.extend_from_slice(bytes);
            while let Some(end) =
                memchr::memmem::find(&pending[from..], separator.as_bytes()).map(|at| from + at)
                && let Some(status) = pending.get(end + separator.len())
            {
                indices
                    .next()
                    .into_iter()
                    .for_each(|index| sink(index, (*status == b'0').then(|| &pending[..end])));
                pending.drain(..=end + separator.len());
                from = 0;
            }
            Ok(())
        };
        self.machine.workers.stream(read, b"", take).await
    }

    async fn holding(
        &self,
        mut files: Vec<PathBuf>,
        texts: Vec<Vec<u8>>,
    ) -> io::Result<Vec<PathBuf>> {
        if !files.is_empty() {
            let search =
                Script::default().call("holding", [OsStr::from_bytes(&texts.join(&b'\n'))]);
            let output = self.run(search, &nul_separated(&files)).await?;
            let holding = HashSet::<_>::from_iter(output.split(|byte| *byte == b'\n'));
            files.retain(|file| {
                let file = file.as_os_str().as_bytes();
                holding.contains(file) || file.contains(&b'\n')
            });
        }
        Ok(files)
    }
}
