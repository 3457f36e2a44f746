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

use std::pin::Pin;
use std::sync::Arc;

use cordis::{Context, Effect, KernelError, Registry, Result};
use dsh_session::event::Finish;
use dsh_session::{ErrorCode, Failure, ModelName, Opaque, Request, RequestId, Settings, Usage};
use futures_util::{Stream, StreamExt, stream};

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
}

/// What an adapter knows of one of its models.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The most tokens that a request and its reply may have together.
    pub context_window: Option<u64>,
}

/// Speaks to one provider.
pub trait ModelAdapter: Send + Sync + 'static {
    /// Makes one attempt. Dropping the stream cancels it.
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
}

/// Plugin: provides [`Models`], with no adapter yet.
///
/// # Errors
/// If the service is provided already.
pub async fn models(ctx: Context) -> Result<()> {
    ctx.provide(Arc::new(Models { adapters: Registry::new("model provider") }))?;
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

    /// What the adapter of `model` knows of it. `None` if there is no such adapter.
    pub fn describe(&self, ctx: &Context, model: &ModelName) -> Option<ModelInfo> {
        Some(self.adapters.get(ctx, model.provider())?.describe(model.model()))
    }

    /// Hands a checked request to its adapter, which is leased until the stream is dropped.
    fn stream(&self, ctx: &Context, request: Request) -> Result<ChunkStream, Failure> {
        let provider = request.header().settings.model.provider();
        let adapter = self.adapters.get(ctx, provider);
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
        let known: Vec<_> = self.adapters.list(ctx).iter().map(|a| a.name().to_owned()).collect();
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
    /// How many attempts have failed, from 1.
    pub attempt: u32,
}

/// The answer to a [`RequestError`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Retry {
    /// Ask the same model again.
    Same,
    /// Ask this model, for this request only.
    With(ModelName),
}
