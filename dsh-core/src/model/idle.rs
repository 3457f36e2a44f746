//! Giving up on a provider that has gone quiet.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};
use std::time::Duration;

use cordis::{BoxFuture, Context, Next, Plugin, Result, Runtime};
use dsh_session::{ErrorCode, Failure, ModelName};
use futures_util::{Stream, StreamExt};

use super::{Chunk, ChunkStream, LlmStream};

/// A stream of nothing but keep-alives gets this many times the limit.
const KEEP_ALIVE_FACTOR: u32 = 3;

/// Plugin: fails an attempt with [`ErrorCode::Timeout`] when its provider sends nothing for this long,
/// or only keep-alives for three times as long. It is the base plugin `idle_timeout`.
///
/// ```
/// use dsh_core::model::IdleTimeout;
/// use dsh_core::prelude::*;
///
/// let builder = Harness::builder().replace("idle_timeout", IdleTimeout(std::time::Duration::from_secs(60)));
/// ```
#[derive(Debug, Clone, Copy)]
pub struct IdleTimeout(pub Duration);

/// Five minutes, since a model may reason for long in silence.
impl Default for IdleTimeout {
    fn default() -> Self {
        Self(Duration::from_secs(300))
    }
}

impl Plugin for IdleTimeout {
    type Params = ();

    async fn setup(&self, ctx: Context, (): ()) -> Result<()> {
        let Self(limit) = *self;
        // Innermost, so that it times the provider and not another listener.
        ctx.listen().priority(-1000).on(
            move |event: LlmStream, next: Next<LlmStream>| async move {
                let runtime = event.agent().context().runtime().clone();
                let model = event.request().header().settings.model.clone();
                let chunks = next.run(event).await?;
                let (heard, said, timer) = (None, None, None);
                Ok(Box::pin(Watched { chunks, runtime, model, limit, heard, said, timer })
                    as ChunkStream)
            },
        );
        Ok(())
    }
}

/// The clock is read only when the stream has to wait, and the timer is set again only when it fires.
struct Watched {
    chunks: ChunkStream,
    runtime: Arc<dyn Runtime>,
    model: ModelName,
    limit: Duration,
    /// When the last chunk came, and the last with content. `None` for just now.
    heard: Option<Duration>,
    said: Option<Duration>,
    timer: Option<BoxFuture<'static, ()>>,
}

impl Watched {
    fn time_left(&mut self) -> Result<Duration, Failure> {
        let now = self.runtime.elapsed();
        let left = |since: &mut Option<Duration>, limit: Duration| {
            limit.saturating_sub(now.saturating_sub(*since.get_or_insert(now)))
        };
        let for_content = left(&mut self.said, self.limit.saturating_mul(KEEP_ALIVE_FACTOR));
        match left(&mut self.heard, self.limit).min(for_content) {
            Duration::ZERO => {
                let (model, limit) = (&self.model, self.limit);
                let message = format!(
                    "`{model}` sent no reply for {limit:?} or more; try again, or raise `IdleTimeout`"
                );
                Err(Failure::new(ErrorCode::Timeout, message))
            }
            left => Ok(left),
        }
    }
}

impl Stream for Watched {
    type Item = Result<Chunk, Failure>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Option<Self::Item>> {
        let watched = self.get_mut();
        if let Poll::Ready(item) = watched.chunks.poll_next_unpin(cx) {
            watched.heard = None;
            match &item {
                Some(Ok(chunk)) if chunk.is_empty() => drop(watched.time_left()?),
                _ => watched.said = None,
            }
            return Poll::Ready(item);
        }
        loop {
            let left = watched.time_left()?;
            ready!(
                watched.timer.get_or_insert_with(|| watched.runtime.sleep(left)).as_mut().poll(cx)
            );
            watched.timer = None;
        }
    }
}
