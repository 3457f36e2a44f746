//! A response body, as chunks.

use std::num::NonZeroUsize;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use dsh_core::model::Chunk;
use dsh_core::session::{ErrorCode, Failure};
use futures_util::Stream;
use http_body::Body;
use reqwest::Response;
use sse_core::{SseDecoder, SseEvent};
use tokio::time::{Sleep, sleep};

use super::{Chunks, Endpoint, MAX_ERROR_BYTES, ReadError, Reader};

const MAX_EVENT_BYTES: NonZeroUsize = NonZeroUsize::new(32 << 20).unwrap();

/// How long to wait for usage or an end marker once the reply is complete.
const TRAILER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for the body's end after the last event, so that the connection is reused.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) struct Events {
    endpoint: Endpoint,
    body: reqwest::Body,
    /// What has arrived and has not been decoded.
    unread: Bytes,
    decoder: SseDecoder,
    reader: Box<dyn Reader>,
    chunks: Chunks,
    /// The start of a body that has had no event so far, to explain what it is instead.
    opening: Option<Vec<u8>>,
    stage: Stage,
    timer: Option<Pin<Box<Sleep>>>,
}

enum Stage {
    Reading,
    /// The last event has been read.
    Draining,
    /// With what follows the chunks.
    Ended(Option<Failure>),
}

impl Stream for Events {
    type Item = Result<Chunk, Failure>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let events = self.get_mut();
        loop {
            if let Some(chunk) = events.chunks.pop_front() {
                return Poll::Ready(Some(Ok(chunk)));
            }
            let step = match &mut events.stage {
                Stage::Ended(failure) => return Poll::Ready(failure.take().map(Err)),
                Stage::Draining => {
                    if events.poll_bytes(cx).is_pending() {
                        ready!(events.poll_timer(cx, DRAIN_TIMEOUT));
                    }
                    Ok(Stage::Ended(None))
                }
                Stage::Reading if events.unread.is_empty() => ready!(events.poll_more(cx)),
                Stage::Reading => events.read_next(),
            };
            events.stage = step.unwrap_or_else(|failure| Stage::Ended(Some(failure)));
        }
    }
}

impl Events {
    pub(super) fn new(endpoint: Endpoint, response: Response, reader: Box<dyn Reader>) -> Self {
        Self {
            endpoint,
            body: response.into(),
            unread: Bytes::new(),
            decoder: SseDecoder::with_limit(MAX_EVENT_BYTES),
            reader,
            chunks: Chunks::new(),
            opening: Some(Vec::new()),
            stage: Stage::Reading,
            timer: None,
        }
    }

    fn poll_bytes(&mut self, cx: &mut Context<'_>) -> Poll<reqwest::Result<Option<Bytes>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()?;
        Poll::Ready(Ok(frame.map(|frame| frame.into_data().unwrap_or_default())))
    }

    fn poll_timer(&mut self, cx: &mut Context<'_>, limit: Duration) -> Poll<()> {
        self.timer.get_or_insert_with(|| Box::pin(sleep(limit))).as_mut().poll(cx)
    }

    fn poll_more(&mut self, cx: &mut Context<'_>) -> Poll<Result<Stage, Failure>> {
        let lost = match self.poll_bytes(cx) {
            Poll::Ready(Ok(Some(bytes))) => {
                self.unread = bytes.clone();
                let stage = self.read_next();
                if let Some(opening) = self.opening.as_mut().filter(|it| it.len() < MAX_ERROR_BYTES)
                {
                    opening.extend_from_slice(&bytes);
                }
                if self.chunks.is_empty() {
                    self.chunks.push_back(Chunk::KeepAlive);
                }
                return Poll::Ready(stage);
            }
            Poll::Ready(ended) => ended.err(),
            Poll::Pending if self.reader.is_complete() => {
                ready!(self.poll_timer(cx, TRAILER_TIMEOUT));
                None
            }
            Poll::Pending => return Poll::Pending,
        };
        Poll::Ready(self.end(lost))
    }

    fn read_next(&mut self) -> Result<Stage, Failure> {
        if !self.decode().map_err(|error| self.endpoint.misread(error))? {
            // Some servers go on after a finish reason.
            self.timer.take_if(|_| !self.chunks.is_empty());
            return Ok(Stage::Reading);
        }
        self.reader.finish(&mut self.chunks);
        self.timer = None;
        Ok(Stage::Draining)
    }

    /// The body has ended, or `lost` says why no more of it will come.
    fn end(&mut self, lost: Option<reqwest::Error>) -> Result<Stage, Failure> {
        let opening = self.opening.take().filter(|it| !it.is_empty() && !looks_like_events(it));
        // A last event with no blank line after it counts, if it is whole.
        self.unread = Bytes::from_static(b"\n\n");
        match (self.decode(), opening, lost) {
            (Err(error @ (ReadError::Reported(_) | ReadError::Stopped(..))), ..) => {
                Err(self.endpoint.misread(error))
            }
            _ if self.reader.is_complete() => {
                self.reader.finish(&mut self.chunks);
                Ok(Stage::Ended(None))
            }
            (_, Some(text), _) => Err(self.endpoint.not_a_stream(&text)),
            (.., Some(error)) => Err(self.endpoint.lost(&error)),
            _ => {
                Err(self.endpoint.failure(ErrorCode::Transport, "ended its reply early; try again"))
            }
        }
    }

    /// Reads events until one gives a chunk. Returns whether that was the last.
    fn decode(&mut self) -> Result<bool, ReadError> {
        while self.chunks.is_empty()
            && let Some(event) = self.decoder.next(&mut self.unread)
        {
            let too_large = |_| {
                let why = format!("an event of more than {} MiB", MAX_EVENT_BYTES.get() >> 20);
                ReadError::Stopped(ErrorCode::InvalidResponse, why)
            };
            let SseEvent::Message(event) = event.map_err(too_large)? else { continue };
            let data = event.data.trim();
            if data.is_empty() {
                continue;
            }
            self.opening = None;
            if event.event == "error" {
                return Err(ReadError::Reported(
                    serde_json::from_str(data).unwrap_or_else(|_| data.into()),
                ));
            }
            if self.reader.read(data, &mut self.chunks)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// A JSON document or a web page, as a wrong address gives, does not.
fn looks_like_events(text: &[u8]) -> bool {
    !matches!(text.trim_ascii_start().first(), Some(b'{' | b'[' | b'<'))
}
