//! A response body, as chunks.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::time::Duration;

use bytes::Buf;
use dsh_core::model::Chunk;
use dsh_core::session::{ErrorCode, Failure};
use futures_util::{Stream, StreamExt, stream};
use reqwest::Response;
use sse_core::{SseDecoder, SseEvent};
use tokio::time::{Instant, timeout};

use super::{Endpoint, MAX_ERROR_BYTES, ReadError, Reader};

const MAX_EVENT_BYTES: NonZeroUsize = NonZeroUsize::new(32 << 20).unwrap();

/// How long to wait for the body's end after the last event, so that the connection is reused.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) struct Events<R> {
    endpoint: Endpoint,
    response: Response,
    decoder: SseDecoder,
    reader: R,
    /// The start of a body that has had no event so far, to explain what it is instead.
    opening: Option<Vec<u8>>,
    last_event: Instant,
}

/// Chunks that were read, and how the reply ended after them, if it has.
struct Batch {
    chunks: VecDeque<Chunk>,
    end: Option<Result<(), Failure>>,
}

impl<R: Reader> Events<R> {
    pub(super) fn new(endpoint: Endpoint, response: Response, reader: R) -> Self {
        let (decoder, last_event) = (SseDecoder::with_limit(MAX_EVENT_BYTES), Instant::now());
        Self { endpoint, response, decoder, reader, opening: Some(Vec::new()), last_event }
    }

    pub(super) fn into_stream(self) -> impl Stream<Item = Result<Chunk, Failure>> + Send {
        let batches = stream::unfold(Some(Box::new(self)), |events| async {
            let mut events = events?;
            let mut batch = Batch { chunks: VecDeque::new(), end: None };
            batch.end = events.read_batch(&mut batch.chunks).await.transpose();
            if let Some(Ok(())) = batch.end {
                events.reader.finish(&mut batch.chunks);
            }
            let more = batch.end.is_none().then_some(events);
            Some((batch, more))
        });
        batches.flat_map(|Batch { chunks, end }| {
            stream::iter(chunks.into_iter().map(Ok).chain(end.and_then(Result::err).map(Err)))
        })
    }

    /// Reads what the server sends next. `Some` if the reply has ended well.
    async fn read_batch(&mut self, chunks: &mut VecDeque<Chunk>) -> Result<Option<()>, Failure> {
        let idle = self.endpoint.idle_timeout;
        let patience = idle.min(idle.saturating_mul(3).saturating_sub(self.last_event.elapsed()));
        let cut_short = match timeout(patience, self.response.chunk()).await {
            Ok(Ok(Some(_))) if patience.is_zero() => self.endpoint.quiet(),
            Ok(Ok(Some(bytes))) => {
                if let Some(opening) =
                    self.opening.as_mut().filter(|text| text.len() < MAX_ERROR_BYTES)
                {
                    opening.extend_from_slice(&bytes);
                }
                let ended =
                    self.decode(bytes, chunks).map_err(|error| self.endpoint.misread(error))?;
                if ended {
                    timeout(DRAIN_TIMEOUT, self.response.chunk()).await.ok();
                }
                return Ok(ended.then_some(()));
            }
            Ok(Ok(None)) => {
                self.endpoint.failure(ErrorCode::Transport, "ended its reply early; try again")
            }
            Ok(Err(error)) => self.endpoint.lost(&error),
            Err(_) => self.endpoint.quiet(),
        };
        // A last event with no blank line after it counts, if it is whole.
        let opening =
            self.opening.take().filter(|text| !text.is_empty() && !looks_like_events(text));
        match self.decode(&b"\n\n"[..], chunks) {
            Ok(_) | Err(ReadError::Unreadable(_)) if self.reader.is_complete() => Ok(Some(())),
            Ok(_) | Err(ReadError::Unreadable(_)) => {
                Err(opening.map_or(cut_short, |text| self.endpoint.not_a_stream(&text)))
            }
            Err(error) => Err(self.endpoint.misread(error)),
        }
    }

    /// Returns whether the last event was among `bytes`.
    fn decode(
        &mut self,
        mut bytes: impl Buf,
        chunks: &mut VecDeque<Chunk>,
    ) -> Result<bool, ReadError> {
        let (mut heard, mut ended) = (false, false);
        while !ended && let Some(event) = self.decoder.next(&mut bytes) {
            let too_large = |_| {
                let why = format!("an event of more than {} MiB", MAX_EVENT_BYTES.get() >> 20);
                ReadError::Stopped(ErrorCode::InvalidResponse, why)
            };
            let SseEvent::Message(event) = event.map_err(too_large)? else { continue };
            let data = event.data.trim();
            if data.is_empty() {
                continue;
            }
            if event.event == "error" {
                return Err(ReadError::Reported(
                    serde_json::from_str(data).unwrap_or_else(|_| data.into()),
                ));
            }
            (heard, ended) = (true, self.reader.read(data, chunks)?);
        }
        if heard {
            (self.opening, self.last_event) = (None, Instant::now());
        }
        Ok(ended)
    }
}

/// A JSON document or a web page, as a wrong address gives, does not.
fn looks_like_events(text: &[u8]) -> bool {
    !matches!(text.trim_ascii_start().first(), Some(b'{' | b'[' | b'<'))
}
