//! The text of a session file: a header line, then one record a line.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use serde::de::IgnoredAny;
use serde::ser::SerializeStruct;
use serde::{Deserialize, Serialize, Serializer};

use crate::store::{StoreError, TornRecord};
use crate::{Record, SessionHeader, SessionState};

const FORMAT: &str = "dsh-session";
const VERSION: u64 = 1;

/// `state` is that of a fork before its own records. Any other session begins idle.
pub(super) fn write_header(
    out: &mut Vec<u8>,
    header: &SessionHeader,
    state: SessionState,
) -> io::Result<()> {
    #[derive(Serialize)]
    struct Line<'a> {
        format: &'a str,
        version: u64,
        #[serde(flatten)]
        header: &'a SessionHeader,
        #[serde(skip_serializing_if = "Option::is_none")]
        state: Option<SessionState>,
    }
    let state = Some(state).filter(|state| *state != SessionState::Idle);
    write_line(out, &Line { format: FORMAT, version: VERSION, header, state })
}

/// The last line also says which state the records leave the session in.
pub(super) fn write_records<'a>(
    out: &mut Vec<u8>,
    mut records: impl DoubleEndedIterator<Item = &'a Arc<Record>>,
    state: SessionState,
) -> io::Result<()> {
    struct Last<'a>(&'a Record, SessionState);

    impl Serialize for Last<'_> {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let mut line = serializer.serialize_struct("Record", 5)?;
            self.0.serialize_fields(&mut line)?;
            line.serialize_field("state", &self.1)?;
            line.end()
        }
    }
    let Some(last) = records.next_back() else { return Ok(()) };
    records.try_for_each(|record| write_line(out, record))?;
    write_line(out, &Last(last, state))
}

fn write_line(out: &mut Vec<u8>, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    out.push(b'\n');
    Ok(())
}

/// A record's line, without its event.
#[derive(Deserialize)]
pub(super) struct Envelope {
    pub(super) seq: u64,
    pub(super) time: u64,
    pub(super) state: Option<SessionState>,
}

/// Where a file's last whole line ends. Anything after it is a torn write.
#[derive(Clone, Copy, Default)]
pub(super) struct End {
    pub(super) offset: u64,
    /// An editor may have dropped the last line break.
    pub(super) lacks_newline: bool,
}

pub(super) struct Reader<'a> {
    input: BufReader<&'a File>,
    pub(super) path: &'a Path,
    line: Vec<u8>,
    /// Meaningless after a seek.
    number: u64,
    pub(super) end: End,
    /// What the header says of the state.
    pub(super) first_state: SessionState,
}

impl<'a> Reader<'a> {
    /// `file` must be at its start.
    pub(super) fn new(file: &'a File, path: &'a Path, buffer: usize) -> Self {
        let (input, first_state) = (BufReader::with_capacity(buffer, file), SessionState::Idle);
        Self { input, path, line: Vec::new(), number: 0, end: End::default(), first_state }
    }

    pub(super) fn file_len(&self) -> Result<u64, StoreError> {
        self.input.get_ref().metadata().map(|it| it.len()).map_err(failed_at(self.path))
    }

    /// Goes to `offset`, which must be the start of a line.
    pub(super) fn seek(&mut self, offset: u64) -> Result<(), StoreError> {
        self.input.seek(SeekFrom::Start(offset)).map_err(failed_at(self.path))?;
        self.end = End { offset, lacks_newline: false };
        Ok(())
    }

    /// Goes to the first line that starts after `offset`.
    pub(super) fn seek_past(&mut self, offset: u64) -> Result<(), StoreError> {
        self.seek(offset)?;
        self.end.offset += self.input.skip_until(b'\n').map_err(failed_at(self.path))? as u64;
        Ok(())
    }

    /// `None` if the file's creation was cut short, which leaves no session.
    pub(super) fn header(&mut self) -> Result<Option<SessionHeader>, StoreError> {
        #[derive(Deserialize)]
        struct Version {
            format: Option<String>,
            version: Option<u64>,
            state: Option<serde_json::Value>,
        }
        let Some(Version { format, version, state }) = self.next()? else {
            // Only the start of a header counts as that. Any other text is someone's file.
            let opening = format!("{{\"format\":\"{FORMAT}\"");
            let torn = self.text().iter().zip(opening.bytes()).all(|(a, b)| *a == b || *a == 0);
            return if torn { Ok(None) } else { Err(self.damaged("this is not a session header")) };
        };
        match version.filter(|_| format.as_deref() == Some(FORMAT)) {
            Some(VERSION) => {
                let state = state.map_or(Ok(SessionState::Idle), serde_json::from_value);
                self.first_state = state.map_err(|error| self.damaged(error))?;
                serde_json::from_slice(self.text()).map_err(|error| self.damaged(error))
            }
            Some(version) if version > VERSION => {
                Err(StoreError::NewerFormat { place: self.path.display().to_string(), version })
            }
            _ => Err(self.damaged(format_args!("this is not the header of a `{FORMAT}` file"))),
        }
    }

    /// What is left once [`next`](Self::next) has given `None`.
    pub(super) fn torn(&self) -> Option<TornRecord> {
        let bytes = self.line.len() as u64;
        (bytes > 0).then(|| TornRecord { place: self.place(), bytes })
    }

    /// The next line that isn't blank. `None` at the end, or at a torn last line, which is kept.
    pub(super) fn next<T: for<'de> Deserialize<'de>>(&mut self) -> Result<Option<T>, StoreError> {
        loop {
            self.line.clear();
            let read = self.input.read_until(b'\n', &mut self.line);
            if read.map_err(failed_at(self.path))? == 0 {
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

    fn place(&self) -> String {
        format!("{}:{}", self.path.display(), self.number.max(1))
    }

    pub(super) fn damaged(&self, why: impl std::fmt::Display) -> StoreError {
        // The parser counts within one line, so its own line number would only mislead.
        let why = why.to_string().replace(" at line 1 column ", " at column ");
        StoreError::Damaged { place: self.place(), why }
    }
}

/// A torn write stops short of its value's end, or ends in the zeros of blocks that were never written.
fn is_torn(line: &[u8]) -> bool {
    let mut values = serde_json::Deserializer::from_slice(line).into_iter::<IgnoredAny>();
    line.ends_with(b"\0") || !matches!(values.next(), Some(Ok(_)))
}

/// Names `path` in an error.
pub(super) fn failed_at(path: &Path) -> impl Fn(io::Error) -> StoreError {
    move |error| {
        StoreError::other(io::Error::new(error.kind(), format!("{}: {error}", path.display())))
    }
}
