//! Reading a session's files: whole, from a cursor, or only their end.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use super::forks;
use super::format::{End, Envelope, Reader, failed_at};
use crate::store::{SessionInfo, StoreError};
use crate::{Log, Record, SessionHeader};

/// Buffer sizes: for a header or a few lines, and for a whole file.
pub(super) const GLANCE: usize = 2 * 1024;
pub(super) const BULK: usize = 64 * 1024;

/// Whether attachments keep their content.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Contents {
    Keep,
    Drop,
}

impl Contents {
    fn of(self, record: Record) -> Arc<Record> {
        let lightened = (self == Self::Drop).then(|| record.without_content()).flatten();
        lightened.unwrap_or_else(|| Arc::new(record))
    }
}

/// Calls `read` with a reader that stands after the header of `path`, if it has one.
pub(super) fn with_reader<T>(
    path: &Path,
    buffer: usize,
    read: impl FnOnce(&mut Reader<'_>, Option<SessionHeader>) -> Result<T, StoreError>,
) -> Result<T, StoreError> {
    let file = File::open(path).map_err(failed_at(path))?;
    let mut reader = Reader::new(&file, path, buffer);
    let header = reader.header()?;
    read(&mut reader, header)
}

impl Reader<'_> {
    /// The whole log, with the events that it shares. The reader must stand after `header`.
    pub(super) fn log(
        &mut self,
        header: Arc<SessionHeader>,
        contents: Contents,
    ) -> Result<Log, StoreError> {
        let mut log = Log::new(header);
        for link in forks::links(self.path, log.header())? {
            with_reader(&link.path, BULK, |shared, _| {
                shared.push_all(&mut log, link.upto, contents)?;
                let whole = log.len() == link.upto;
                whole.then_some(()).ok_or_else(|| shared.damaged("events are missing at its end"))
            })?;
        }
        self.push_all(&mut log, u64::MAX, contents)?;
        log.torn = self.torn().map(Arc::new);
        Ok(log)
    }

    fn push_all(&mut self, log: &mut Log, upto: u64, contents: Contents) -> Result<(), StoreError> {
        while log.len() < upto
            && let Some(record) = self.next()?
        {
            log.push(contents.of(record)).map_err(|error| self.damaged(error))?;
        }
        Ok(())
    }

    /// Up to `limit` records from `from`, shared ones too. The reader must stand after `header`.
    pub(super) fn records(
        &mut self,
        header: &SessionHeader,
        from: u64,
        limit: usize,
        contents: Contents,
    ) -> Result<Vec<Arc<Record>>, StoreError> {
        let (mut records, end) = (Vec::new(), from.saturating_add(limit as u64));
        let mut take = |reader: &mut Reader<'_>, upto: u64| {
            let (mut next, upto) = (from + records.len() as u64, upto.min(end));
            if next < upto {
                reader.seek_to(next)?;
            }
            while next < upto
                && let Some(record) = reader.next::<Record>()?
            {
                if record.seq != next {
                    return Err(reader.damaged(format_args!("event {next} is missing")));
                }
                records.push(contents.of(record));
                next += 1;
            }
            Ok(())
        };
        if from < header.shared_len() {
            for link in forks::links(self.path, header)?.iter().filter(|link| link.upto > from) {
                with_reader(&link.path, BULK, |shared, _| take(shared, link.upto))?;
            }
        }
        take(self, u64::MAX)?;
        Ok(records)
    }

    /// From the start of a line, goes on to the first record that is numbered `seq` or higher, by
    /// halving.
    pub(super) fn seek_to(&mut self, seq: u64) -> Result<(), StoreError> {
        let (mut low, mut high) = (self.end.offset, self.file_len()?);
        while high.saturating_sub(low) > BULK as u64 {
            let middle = low + (high - low) / 2;
            self.seek_past(middle)?;
            match self.next::<Envelope>()? {
                Some(line) if line.seq < seq => low = self.end.offset,
                _ => high = middle,
            }
        }
        self.seek(low)?;
        while self.next::<Envelope>()?.is_some_and(|line| line.seq < seq) {
            low = self.end.offset;
        }
        self.seek(low)
    }

    /// What the last line says, and where it ends. The reader must stand after `header`.
    pub(super) fn tail(
        &mut self,
        header: Arc<SessionHeader>,
    ) -> Result<(SessionInfo, End), StoreError> {
        let mut info = SessionInfo::new(header, self.first_state);
        let after_header = self.end;
        match self.last_line() {
            Ok(None) => Ok((
                info,
                if self.end.offset > after_header.offset { self.end } else { after_header },
            )),
            Ok(Some(Envelope { seq, time, state: Some(state) })) => {
                (info.len, info.updated_at, info.state) = (seq.saturating_add(1), time, state);
                Ok((info, self.end))
            }
            // A write that was cut short has no state, and only a whole read can locate damage.
            _ => with_reader(self.path, BULK, |whole, _| {
                let log = whole.log(info.header.clone(), Contents::Drop)?;
                let own = log.records_from(info.len).next_back();
                info.updated_at = own.map_or(info.updated_at, |last| last.time);
                (info.len, info.state) = (log.len(), log.state());
                Ok((info, whole.end))
            }),
        }
    }

    fn last_line(&mut self) -> Result<Option<Envelope>, StoreError> {
        let (first, len, mut window) = (self.end.offset, self.file_len()?, GLANCE as u64);
        loop {
            let start = len.saturating_sub(window);
            if start > first {
                self.seek_past(start)?
            } else {
                self.seek(first)?
            };
            let mut last = None;
            while let Some(line) = self.next()? {
                last = Some(line);
            }
            if last.is_some() || start <= first {
                return Ok(last);
            }
            window *= 8;
        }
    }
}
