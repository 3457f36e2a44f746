//! The model seam: adapters, and the events around a request.
//!
//! An adapter turns a [`Request`] into a stream of [`Chunk`]s, in one attempt. The harness does the
//! rest: it assembles and logs the reply, gives calls unique ids, and decides on retries.
//!
//! ```
//! use dsh_core::model::{Chunk, ChunkStream, ModelAdapter, Models};
//! use dsh_core::prelude::*;
//! use dsh_core::session::{Request, event::Finish};
//!
//! struct Parrot;
//!
//! impl ModelAdapter for Parrot {
//!     fn stream(&self, request: Request) -> ChunkStream {
//!         let heard = request.messages().last().map(|message| message.text()).unwrap_or_default();
//!         Box::pin(futures_util::stream::iter([Chunk::Text(heard), Chunk::Finish(Finish::Stop)].map(Ok)))
//!     }
//! }
//!
//! async fn parrot(ctx: Context, models: Inject<Models>) -> Result<()> {
//!     models.register(&ctx, "parrot", Parrot)?;
//!     Ok(())
//! }
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
//! let harness = Harness::builder().plugin(parrot).start().await?;
//! let agent = harness.agent("parrot/grey").create().await?;
//! assert_eq!(agent.run("Hello").await?.text(), "Hello");
//! # Ok(()) }
//! ```

mod assemble;
pub(crate) mod attempt;
mod concurrency;
mod idle;
mod images;
mod price;
mod retry;

use std::collections::BTreeSet;
use std::pin::Pin;
use std::sync::Arc;

use cordis::{Context, Effect, KernelError, Registered, Registry, Result};
use dsh_session::event::Finish;
use dsh_session::{ErrorCode, Failure, ModelName, Opaque, Request, RequestId, Settings, Usage};
use futures_util::{Stream, StreamExt, stream};

pub use concurrency::ConcurrencyLimit;
pub use idle::IdleTimeout;
pub use images::image_fallback;
pub use price::Price;
pub use retry::{Fallback, Retries, RetryScheduled};

use crate::LocalAgent;

/// A reply as it arrives. An error ends it.
pub type ChunkStream = Pin<Box<dyn Stream<Item = Result<Chunk, Failure>> + Send>>;

/// One piece of a reply. Neighbouring pieces of text, or of reasoning, join into one block.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Chunk {
    /// More of the answer.
    Text(String),
    /// More of the reasoning.
    Reasoning(String),
    /// More of a call. Each of its texts is appended to what the call has so far.
    ToolCall {
        /// Tells the reply's calls apart. Calls keep the order in which they opened.
        index: u32,
        /// More of the provider's id for it.
        id: String,
        /// More of the tool's name.
        name: String,
        /// More of the arguments.
        arguments: String,
    },
    /// Data that must go back to this model.
    Opaque(Opaque),
    /// Token counts. A later count replaces an earlier one.
    Usage(Usage),
    /// How the reply ends. A stream that ends without this has failed.
    Finish(Finish),
    /// The provider is still there, and has nothing to say. See [`IdleTimeout`].
    KeepAlive,
}

impl Chunk {
    /// Whether the reply is no further for it.
    fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) | Self::Reasoning(text) => text.is_empty(),
            Self::KeepAlive | Self::Usage(_) => true,
            _ => false,
        }
    }
}

/// What an adapter knows of one of its models.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The most tokens that a request and its reply may have together.
    pub context_window: Option<u64>,
    /// What its tokens cost.
    pub price: Option<Price>,
}

impl ModelInfo {
    /// A model of which nothing is known.
    pub const fn new() -> Self {
        Self { context_window: None, price: None }
    }

    /// Sets the context window.
    #[must_use]
    pub const fn context_window(self, tokens: u64) -> Self {
        Self { context_window: Some(tokens), ..self }
    }

    /// Sets the price.
    #[must_use]
    pub const fn price(self, price: Price) -> Self {
        Self { price: Some(price), ..self }
    }
}

/// Speaks to one provider.
pub trait ModelAdapter: Send + Sync + 'static {
    /// Makes one attempt. The stream must not block, and dropping it cancels the attempt.
    ///
    /// [`History::fold`](dsh_session::History::fold) encodes each message only once.
    fn stream(&self, request: Request) -> ChunkStream;

    /// What is known of `model`, which is the name without the provider.
    fn describe(&self, model: &str) -> ModelInfo {
        let _ = model;
        ModelInfo::default()
    }
}

/// The registry of adapters, by provider name.
#[cordis::service(name = "models")]
#[derive(Debug)]
pub struct Models {
    adapters: Registry<Box<dyn ModelAdapter>>,
    defaults: Registry<Box<dyn ModelAdapter>>,
}

/// Plugin: provides [`Models`], with no adapter yet.
///
/// # Errors
/// If the service is provided already.
pub async fn models(ctx: Context) -> Result<()> {
    let [adapters, defaults] = ["model provider", "default model provider"].map(Registry::new);
    ctx.provide(Arc::new(Models { adapters, defaults }))?;
    Ok(())
}

impl Models {
    /// Serves the models named `provider/…` for the agents in the scope of `ctx`.
    ///
    /// # Errors
    /// If that scope has an adapter for `provider`.
    #[track_caller]
    pub fn register(
        &self,
        ctx: &Context,
        provider: &str,
        adapter: impl ModelAdapter,
    ) -> Result<Effect, KernelError> {
        self.adapters.insert(ctx, provider, Box::new(adapter))
    }

    /// Like [`register`](Self::register), for as long as no other adapter has the name. A bundle of
    /// providers uses this, so that a user can set one of them up differently.
    ///
    /// # Errors
    /// If that scope has a default for `provider`.
    #[track_caller]
    pub fn register_default(
        &self,
        ctx: &Context,
        provider: &str,
        adapter: impl ModelAdapter,
    ) -> Result<Effect, KernelError> {
        self.defaults.insert(ctx, provider, Box::new(adapter))
    }

    fn find(&self, ctx: &Context, provider: &str) -> Option<Registered<Box<dyn ModelAdapter>>> {
        self.adapters.get(ctx, provider).or_else(|| self.defaults.get(ctx, provider))
    }

    /// What the adapter of `model` knows of it. `None` if there is no such adapter.
    pub fn describe(&self, ctx: &Context, model: &ModelName) -> Option<ModelInfo> {
        Some(self.find(ctx, model.provider())?.describe(model.model()))
    }

    /// Hands a checked request to its adapter, which is leased until the stream is dropped.
    fn stream(&self, ctx: &Context, request: Request) -> Result<ChunkStream, Failure> {
        let provider = request.header().settings.model.provider();
        let adapter = self.find(ctx, provider);
        let Some((lease, adapter)) = adapter.and_then(|adapter| Some((adapter.lease()?, adapter)))
        else {
            return Err(self.no_adapter(ctx, provider));
        };
        let failed = |error| Failure::new(ErrorCode::Plugin, format!("the model adapter {error}"));
        let chunks = cordis::Error::catch(|| Ok(adapter.stream(request)));
        let state = (chunks.map_err(|panic| failed(panic.to_string()))?, lease);
        Ok(Box::pin(stream::unfold(Some(state), move |state| async move {
            let (mut chunks, lease) = state?;
            match lease.run(chunks.next()).await {
                Ok(chunk) => Some((chunk?, Some((chunks, lease)))),
                Err(interrupted) => Some((Err(failed(interrupted.to_string())), None)),
            }
        })))
    }

    fn no_adapter(&self, ctx: &Context, provider: &str) -> Failure {
        let all = [self.adapters.list(ctx), self.defaults.list(ctx)].concat();
        let known = Vec::from_iter(BTreeSet::from_iter(all.iter().map(Registered::name)));
        let way_out = if known.is_empty() {
            "mount a model plugin, such as `.plugin(dsh_providers::models())`".to_owned()
        } else {
            format!("register it, or use one of: {}", known.join(", "))
        };
        Failure::new(
            ErrorCode::NoAdapter,
            format!("no model provider is named `{provider}`; {way_out}"),
        )
    }
}

/// `agent/request`: before each attempt of a step, listeners may change the model and its settings.
/// The result carries over to the turn's later steps. It also chooses the model of a
/// [summary](crate::compaction::Summarise), if the last request did not go to the agent's own.
#[derive(Debug, cordis::Event)]
#[event(name = "agent/request", waterfall(Settings))]
#[non_exhaustive]
pub struct ChooseSettings {
    /// The agent.
    pub agent: LocalAgent,
    /// The settings so far.
    pub settings: Settings,
}

/// `llm/stream`: every request passes here. A listener may wrap the stream or answer in the model's
/// place, but can't change the request.
///
/// At the end the request is checked against the log, and the log is made durable. If the history
/// or the header has changed since the request was made, it is not sent.
#[derive(Debug, cordis::Event)]
#[event(name = "llm/stream", waterfall(ChunkStream))]
pub struct LlmStream {
    agent: LocalAgent,
    request: Request,
}

impl LlmStream {
    /// The agent that asks.
    pub fn agent(&self) -> &LocalAgent {
        &self.agent
    }

    /// All that the model will see.
    pub fn request(&self) -> &Request {
        &self.request
    }
}

/// `agent/request-error`: an attempt failed. The first listener to answer [`Retry`] starts another,
/// after any wait of its own. With no answer the failure stands, and so it does after 100 attempts.
#[derive(Debug, Clone, cordis::Event)]
#[event(name = "agent/request-error", serial(Retry))]
#[non_exhaustive]
pub struct RequestError {
    /// The agent.
    pub agent: LocalAgent,
    /// The request that failed.
    pub request: RequestId,
    /// The model that was asked.
    pub model: ModelName,
    /// How it failed.
    pub failure: Failure,
    /// The model of each attempt of this request so far, this one last.
    pub failed: Vec<ModelName>,
}

/// The answer to a [`RequestError`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Retry {
    /// Ask the same model again.
    Same,
    /// Ask this model, for this request only, whatever `agent/request` says.
    With(ModelName),
}
