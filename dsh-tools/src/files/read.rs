//! Reading a file of any size, a page at a time.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use dsh_core::prelude::*;
use dsh_core::sandbox::Workspace;
use dsh_core::world::{Kind, Metadata};

use super::text::Format;
use super::{MAX_BYTES, observed};
use crate::{compute, counted, invalid};

const MAX_LINES: u64 = 2000;
const MAX_LINE_CHARS: usize = 2000;
const MAX_PAGE_BYTES: usize = 50 * 1024;

/// A file that is too large to hold is read in pieces, and only so far.
const PIECE_BYTES: u64 = 1 << 20;
const MAX_BYTES_TO_PAGE: u64 = 1 << 30;

/// Reads a text file with line numbers, up to 2,000 lines at a time. Read a file before you change it.
#[tool(read_only, timeout = Duration::from_secs(60))]
pub(super) async fn read(
    /// Absolute, or from the workspace.
    file_path: String,
    /// The first line to show, from 1.
    offset: Option<u64>,
    /// The most lines to show.
    limit: Option<u64>,
    call: Call,
) -> Result<ToolOutput> {
    let workspace = Workspace::of(call.agent()).await?;
    let (path, first) = (workspace.to_read(file_path).await?, offset.unwrap_or(1));
    match call.parent() {
        Some(_) => for_program(&workspace, &path, first, limit.unwrap_or(u64::MAX)).await,
        None => page(&workspace, &path, first, limit.unwrap_or(MAX_LINES)).await,
    }
}

/// A program may write back what it gets, and reads no notice. So it gets the text as it is, or an error.
async fn for_program(
    workspace: &Workspace,
    path: &Path,
    first: u64,
    count: u64,
) -> Result<ToolOutput> {
    let (agent, name) = (workspace.agent(), workspace.display(path));
    stat_file(workspace, path).await?.ok_or_else(|| missing(workspace, path))?;
    let bytes = workspace.fs().read(path, 0..MAX_BYTES + 1).await?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(
            format!("{name} has more than {} MiB. Use a command for it.", MAX_BYTES >> 20).into()
        );
    }
    #[cfg(feature = "images")]
    if super::image::is_image(&bytes) {
        return super::image::show(workspace, path).await;
    }
    let cut = move || {
        let text = Format::of(&bytes, true).and_then(|format| format.decode_exactly(&bytes));
        let text = text.ok_or_else(|| format!("{name} is not text. Use a command for it."))?;
        let [skipped, count] =
            [first.saturating_sub(1), count].map(|it| usize::try_from(it).unwrap_or(usize::MAX));
        Ok((
            String::from_iter(text.split_inclusive('\n').skip(skipped).take(count)),
            observed::digest(&bytes),
        ))
    };
    let (text, digest) = compute(agent, cut).await?;
    observed::observe(agent, path, digest)?;
    Ok(ToolOutput::new(text))
}

/// What is at `path`, which must be a regular file if it is anything.
pub(super) async fn stat_file(workspace: &Workspace, path: &Path) -> Result<Option<Metadata>> {
    let what = match workspace.fs().stat(path).await? {
        Some(Metadata { kind: Kind::Folder, .. }) => "a folder",
        Some(Metadata { kind: Kind::Link, .. }) => "a link that leads in a circle",
        Some(Metadata { kind: Kind::Other, .. }) => "a device, a pipe or a socket",
        file => return Ok(file),
    };
    Err(format!("{} is {what}, not a file.", workspace.display(path)).into())
}

pub(super) fn missing(workspace: &Workspace, path: &Path) -> Error {
    format!("There is no file {}.", workspace.display(path)).into()
}

pub(super) async fn page(
    workspace: &Workspace,
    path: &Path,
    first: u64,
    count: u64,
) -> Result<ToolOutput> {
    let (agent, fs, name) = (workspace.agent(), workspace.fs(), workspace.display(path));
    let len = stat_file(workspace, path).await?.ok_or_else(|| missing(workspace, path))?.len;
    // Some files, such as the kernel's, have more in them than their size says.
    let asked = if len <= MAX_BYTES { MAX_BYTES + 1 } else { PIECE_BYTES };
    let bytes = fs.read(path, 0..asked).await?;
    let whole = (bytes.len() as u64) < asked;
    #[cfg(feature = "images")]
    if super::image::is_image(&bytes) {
        return super::image::show(workspace, path).await;
    }
    let look =
        move || Ok((Format::of(&bytes, whole), whole.then(|| observed::digest(&bytes)), bytes));
    let (format, digest, mut bytes) = compute(agent, look).await?;
    let Some(format) = format else {
        let start = String::from_iter(bytes.iter().take(16).map(|byte| format!(" {byte:02x}")));
        digest.into_iter().try_for_each(|digest| observed::observe(agent, path, digest))?;
        return Ok(ToolOutput::new(format!(
            "{name} is a binary file of {}. It begins with{start}.",
            counted(len, "byte")
        )));
    };

    let first = first.max(1);
    let mut page = Page::new(first..first.saturating_add(count.clamp(1, MAX_LINES)), format);
    let (mut done, mut begun_at, mut ended) = (0, 0, whole);
    loop {
        done += bytes.len() as u64;
        page = compute(agent, move || Ok(page.feed(&bytes, ended))).await?;
        if page.number < first {
            begun_at = done;
        }
        if ended
            || page.number >= page.wanted.end
            || done - begun_at > MAX_BYTES
            || done > MAX_BYTES_TO_PAGE
        {
            break;
        }
        bytes = fs.read(path, done..done + done.min(8 * PIECE_BYTES)).await?;
        ended = bytes.is_empty();
    }
    let text = page.finish(ended, len)?;
    digest.into_iter().try_for_each(|digest| observed::observe(agent, path, digest))?;
    Ok(ToolOutput::new(text))
}

struct Page {
    /// It ends early once the page is full.
    wanted: Range<u64>,
    format: Format,
    decoder: encoding_rs::Decoder,
    text: String,
    /// The line that is being read: its number, its start if it is wanted, and whether it has begun.
    number: u64,
    line: String,
    begun: bool,
}

impl Page {
    fn new(wanted: Range<u64>, format: Format) -> Self {
        let (text, line) = Default::default();
        Self { wanted, format, decoder: format.decoder(), text, number: 1, line, begun: false }
    }

    fn feed(mut self, bytes: &[u8], last: bool) -> Self {
        let mut text =
            String::with_capacity(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
        let _ = self.decoder.decode_to_string(bytes, &mut text, last);
        for piece in text.split_inclusive('\n') {
            if self.wanted.contains(&self.number) {
                let room = (4 * MAX_LINE_CHARS + 8).saturating_sub(self.line.len());
                self.line += &piece[..piece.floor_char_boundary(room)];
            }
            self.begun = true;
            if piece.ends_with('\n') {
                self.end_line();
            }
        }
        self
    }

    fn end_line(&mut self) {
        if self.wanted.contains(&self.number) {
            let line = self.line.lines().next().unwrap_or_default();
            let line = match line.char_indices().nth(MAX_LINE_CHARS) {
                Some((cut, _)) => {
                    format!("{}\t{}… [the line goes on]\n", self.number, &line[..cut])
                }
                None => format!("{}\t{line}\n", self.number),
            };
            if self.text.len() + line.len() > MAX_PAGE_BYTES {
                self.wanted.end = self.number;
            } else {
                self.text += &line;
            }
            self.line.clear();
        }
        (self.number, self.begun) = (self.number + 1, false);
    }

    fn finish(mut self, ended: bool, len: u64) -> Result<String> {
        if self.begun {
            self.end_line();
        }
        let (first, lines) = (self.wanted.start, self.number - 1);
        let last = lines.min(self.wanted.end - 1);
        let size = if ended { counted(lines, "line") } else { counted(len, "byte") };
        match lines {
            0 => self.text += "[The file is empty.]",
            _ if first > lines && ended => {
                return Err(invalid(format_args!("The file has only {size}.")));
            }
            _ if first > lines => {
                return Err(invalid(format_args!(
                    "The file has {size}, and that line is past the first GiB. Use a command such as `tail`."
                )));
            }
            _ if ended && last == lines => {}
            _ => {
                self.text +=
                    &format!("[The file has {size}. To read on, start at line {}.]", last + 1)
            }
        }
        self.text.extend(
            self.format
                .unusual_name()
                .map(|name| format!("[The file is in {name}, and stays so when it is changed.]")),
        );
        Ok(self.text)
    }
}
