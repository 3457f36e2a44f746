//! The text of a session file: a header line, then one record a line.

use std::io::{self, BufRead};
use std::path::Path;
use std::sync::Arc;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::StoreError;
use crate::{Log, Record, SessionHeader};

const FORMAT: &str = "dsh-session";
const VERSION: u64 = 1;

#[derive(Serialize)]
struct HeaderLine<'a> {
    format: &'a str,
    version: u64,
    #[serde(flatten)]
    header: &'a SessionHeader,
}

pub(super) fn write_header(out: &mut Vec<u8>, header: &SessionHeader) -> io::Result<()> {
    write_line(out, &HeaderLine { format: FORMAT, version: VERSION, header })
}

pub(super) fn write_line(out: &mut Vec<u8>, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    out.push(b'\n');
    Ok(())
}

/// Where a file's last whole line ends. Anything after it is a torn write.
#[derive(Clone, Copy, Default)]
pub(super) struct End {
    pub(super) offset: u64,
    /// An editor may have dropped the last line break.
    pub(super) lacks_newline: bool,
}

pub(super) struct Reader<'a, R> {
    input: R,
    path: &'a Path,
    line: Vec<u8>,
    number: u64,
    pub(super) end: End,
}

impl<'a, R: BufRead> Reader<'a, R> {
    pub(super) fn new(input: R, path: &'a Path) -> Self {
        Self { input, path, line: Vec::new(), number: 0, end: End::default() }
    }

    /// `None` if the file's creation was cut short, which leaves no session.
    pub(super) fn header(&mut self) -> Result<Option<SessionHeader>, StoreError> {
        #[derive(Deserialize)]
        struct Version {
            format: Option<String>,
            version: Option<u64>,
        }
        let Some(Version { format, version }) = self.next()? else {
            // Only the start of a header counts as that. Any other text is someone's file.
            let opening = format!("{{\"format\":\"{FORMAT}\"");
            let torn = self.text().iter().zip(opening.bytes()).all(|(a, b)| *a == b || *a == 0);
            return if torn { Ok(None) } else { Err(self.damaged("this is not a session header")) };
        };
        match version.filter(|_| format.as_deref() == Some(FORMAT)) {
            Some(VERSION) => {
                serde_json::from_slice(self.text()).map_err(|error| self.damaged(error))
            }
            Some(version) if version > VERSION => {
                Err(StoreError::NewerFormat { place: self.path.display().to_string(), version })
            }
            _ => Err(self.damaged(format_args!("this is not the header of a `{FORMAT}` file"))),
        }
    }

    pub(super) fn log(&mut self) -> Result<Option<Log>, StoreError> {
        let Some(header) = self.header()? else { return Ok(None) };
        let mut log = Log::new(header);
        while let Some(record) = self.next::<Record>()? {
            log.push(Arc::new(record)).map_err(|error| self.damaged(error))?;
        }
        if !self.line.is_empty() {
            let (path, bytes) = (self.path.display(), self.line.len());
            tracing::warn!(%path, line = self.number, bytes, "ignoring a torn last record");
        }
        Ok(Some(log))
    }

    /// The next line that isn't blank. `None` at the end, or at a torn last line, which is kept.
    fn next<T: for<'de> Deserialize<'de>>(&mut self) -> Result<Option<T>, StoreError> {
        loop {
            self.line.clear();
            let read = self.input.read_until(b'\n', &mut self.line);
            if read.map_err(|error| io_error(self.path, &error))? == 0 {
                return Ok(None);
            }
            self.number += 1;
            let lacks_newline = !self.line.ends_with(b"\n");
            let text = self.text();
            let value = match (!text.is_empty()).then(|| serde_json::from_slice(text)).transpose() {
                Ok(value) => value,
                Err(_) if lacks_newline && is_torn(text) => return Ok(None),
                Err(_) if text.contains(&b'\r') => {
                    return Err(self.damaged("its lines end in CR alone, where LF is needed"));
                }
                Err(error) => return Err(self.damaged(error)),
            };
            self.end = End { offset: self.end.offset + self.line.len() as u64, lacks_newline };
            if value.is_some() {
                return Ok(value);
            }
        }
    }

    fn text(&self) -> &[u8] {
        self.line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.line).trim_ascii()
    }

    fn damaged(&self, why: impl std::fmt::Display) -> StoreError {
        // The parser counts within one line, so its own line number would only mislead.
        let why = why.to_string().replace(" at line 1 column ", " at column ");
        StoreError::Damaged { place: format!("{}:{}", self.path.display(), self.number), why }
    }
}

/// A torn write stops short of its value's end, or ends in the zeros of blocks that were never written.
fn is_torn(line: &[u8]) -> bool {
    let mut values = serde_json::Deserializer::from_slice(line).into_iter::<IgnoredAny>();
    line.ends_with(b"\0") || !matches!(values.next(), Some(Ok(_)))
}

pub(super) fn io_error(path: &Path, error: &io::Error) -> StoreError {
    StoreError::other(io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}
