use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use cordis::{BoxFuture, Runtime};
use parking_lot::Mutex;

use super::format::{End, failed_at, write_records};
use crate::store::{FileLock, LogWriter, StoreError};
use crate::{Record, SessionState};

pub(super) struct LockedFile {
    pub(super) file: FileLock,
    pub(super) path: PathBuf,
    pub(super) end: End,
    /// How many records its session has.
    pub(super) len: u64,
    /// Whether the file is known to stop at `end`, with no torn write after it.
    clean: bool,
}

impl LockedFile {
    pub(super) fn new(file: FileLock, path: PathBuf) -> Self {
        Self { file, path, end: End::default(), len: 0, clean: false }
    }

    pub(super) fn into_writer(self, runtime: Arc<dyn Runtime>) -> Box<dyn LogWriter> {
        Box::new(Writer { file: Arc::new(Mutex::new(self)), runtime, writing: None })
    }

    fn append(&mut self, records: &[Arc<Record>], state: SessionState) -> io::Result<()> {
        let new = &records[records.partition_point(|record| record.seq < self.len)..];
        let Some(last) = new.last() else { return Ok(()) };
        let mut lines = Vec::with_capacity(4096);
        lines.extend(self.end.lacks_newline.then_some(b'\n'));
        write_records(&mut lines, new.iter(), state)?;
        self.write(&lines, true)?;
        self.len = last.seq + 1;
        Ok(())
    }

    pub(super) fn write(&mut self, lines: &[u8], sync: bool) -> io::Result<()> {
        if !std::mem::take(&mut self.clean) && self.file.metadata()?.len() > self.end.offset {
            self.file.set_len(self.end.offset)?;
        }
        (&*self.file).write_all(lines)?;
        if sync {
            self.file.sync_data()?;
        }
        self.end = End { offset: self.end.offset + lines.len() as u64, lacks_newline: false };
        self.clean = true;
        Ok(())
    }
}

/// The file is shared with its blocking work, which goes on when a flush is dropped.
struct Writer {
    file: Arc<Mutex<LockedFile>>,
    runtime: Arc<dyn Runtime>,
    writing: Option<BoxFuture<'static, cordis::Result<Result<(), StoreError>>>>,
}

#[async_trait::async_trait]
impl LogWriter for Writer {
    async fn append(
        &mut self,
        records: Vec<Arc<Record>>,
        state: SessionState,
    ) -> Result<(), StoreError> {
        let file = self.file.clone();
        let append = move || {
            let mut file = file.lock();
            file.append(&records, state).map_err(failed_at(&file.path))
        };
        // Writes never overlap, so once one has returned, no earlier one still holds the file.
        if let Some(abandoned) = &mut self.writing {
            abandoned.await.ok();
        }
        let written = self.writing.insert(Box::pin(self.runtime.blocking(append))).await;
        self.writing = None;
        written.map_err(StoreError::Other)?
    }

    async fn close(mut self: Box<Self>) {
        if let Some(abandoned) = self.writing.take() {
            abandoned.await.ok();
        }
    }
}
