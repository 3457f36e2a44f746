//! Bounding the requests in flight.

use std::sync::Arc;

use async_lock::Semaphore;
use cordis::{Context, Next, Plugin, Result};
use futures_util::StreamExt;

use super::{ChunkStream, LlmStream};

/// Plugin: lets only so many requests to one provider be in flight, from all agents in its scope. Others
/// wait their turn, which doesn't count as [idle](super::IdleTimeout). Clones share the places.
///
/// ```
/// use dsh_core::model::ConcurrencyLimit;
/// use dsh_core::prelude::*;
///
/// let builder = Harness::builder().plugin(ConcurrencyLimit::new("ollama", 2));
/// ```
#[derive(Debug, Clone)]
#[must_use = "it does nothing until it is mounted"]
pub struct ConcurrencyLimit {
    provider: Arc<str>,
    places: Option<Arc<Semaphore>>,
}

impl ConcurrencyLimit {
    /// At most `requests` at once to the models named `provider/…`.
    pub fn new(provider: &str, requests: usize) -> Self {
        let places = (requests > 0).then(|| Arc::new(Semaphore::new(requests)));
        Self { provider: provider.into(), places }
    }
}

impl Plugin for ConcurrencyLimit {
    type Params = ();

    async fn setup(&self, ctx: Context, (): ()) -> Result<()> {
        let provider = self.provider.clone();
        let places = self.places.clone().ok_or("with a limit of 0 no request could be sent")?;
        if provider.contains('/') {
            return Err(format!("`{provider}` is a model; a limit is for a provider").into());
        }
        ctx.on(move |event: LlmStream, next: Next<LlmStream>| async move {
            if event.request().header().settings.model.provider() != &*provider {
                return next.run(event).await;
            }
            let place = places.acquire_arc().await;
            let chunks = next.run(event).await?.inspect(move |_| {
                let _held = &place;
            });
            Ok(Box::pin(chunks) as ChunkStream)
        });
        Ok(())
    }
}
