use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use cordis::{Context, Inject, Plugin, Result};
use dsh_session::event::Finish;
use dsh_session::{ErrorCode, Failure, Request, Usage};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use crate::model::{Chunk, ChunkStream, ModelAdapter, ModelInfo, Models};

/// One reply of a [`ScriptedModel`]. Start with [`say`], [`call`] or [`fail`], and add to it.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct ScriptedReply {
    chunks: Vec<Chunk>,
    calls: u32,
    end: End,
}

#[derive(Debug, Clone, Default)]
enum End {
    #[default]
    Stop,
    MaxTokens,
    Fail(Failure),
    Hang,
}

/// A reply that streams `text`, word by word.
pub fn say(text: impl AsRef<str>) -> ScriptedReply {
    ScriptedReply::default().say(text)
}

/// A reply that calls a tool. `arguments` is usually `json!({…})`; a string is sent as it is.
pub fn call(tool: &str, arguments: impl fmt::Display) -> ScriptedReply {
    ScriptedReply::default().call(tool, arguments)
}

/// An attempt that fails.
pub fn fail(code: ErrorCode, message: &str) -> ScriptedReply {
    ScriptedReply::default().fail(code, message)
}

impl ScriptedReply {
    /// Adds text.
    pub fn say(self, text: impl AsRef<str>) -> Self {
        let words = text.as_ref().split_inclusive(' ');
        words.fold(self, |reply, word| reply.chunk(Chunk::Text(word.to_owned())))
    }

    /// Adds reasoning.
    pub fn think(self, text: impl Into<String>) -> Self {
        self.chunk(Chunk::Reasoning(text.into()))
    }

    /// Adds a call, whose id the harness chooses.
    pub fn call(mut self, tool: &str, arguments: impl fmt::Display) -> Self {
        let (index, name, arguments) = (self.calls, tool.to_owned(), arguments.to_string());
        self.calls += 1;
        self.chunk(Chunk::ToolCall { index, id: String::new(), name, arguments })
    }

    /// Reports token counts.
    pub fn usage(self, input_tokens: u64, output_tokens: u64) -> Self {
        self.chunk(Chunk::Usage(Usage::new(input_tokens, output_tokens)))
    }

    /// Adds any chunk.
    pub fn chunk(mut self, chunk: Chunk) -> Self {
        self.chunks.push(chunk);
        self
    }

    /// Ends at the output limit.
    pub fn cut_off(self) -> Self {
        Self { end: End::MaxTokens, ..self }
    }

    /// Ends in a failure, after what it has so far.
    pub fn fail(self, code: ErrorCode, message: &str) -> Self {
        self.fail_with(Failure::new(code, message))
    }

    /// Ends in this failure, which may ask for a wait.
    pub fn fail_with(self, failure: Failure) -> Self {
        Self { end: End::Fail(failure), ..self }
    }

    /// Never ends, as a stalled provider doesn't.
    pub fn hang(self) -> Self {
        Self { end: End::Hang, ..self }
    }
}

type Responder = dyn Fn(&Request) -> ScriptedReply + Send + Sync;

/// A model that answers from a script, and keeps the requests that it gets. Clones share both.
///
/// As a plugin it serves every model named `scripted/…`.
#[derive(Clone)]
pub struct ScriptedModel {
    provider: Arc<str>,
    info: ModelInfo,
    respond: Arc<Responder>,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl ScriptedModel {
    /// Gives `replies` in order. A request after the last fails.
    pub fn new(replies: impl IntoIterator<Item = ScriptedReply>) -> Self {
        let replies = Mutex::new(VecDeque::from_iter(replies));
        Self::from_fn(move |_| {
            let spent = || fail(ErrorCode::Plugin, "the scripted model has no reply left");
            replies.lock().pop_front().unwrap_or_else(spent)
        })
    }

    /// Makes each reply from its request.
    pub fn from_fn(respond: impl Fn(&Request) -> ScriptedReply + Send + Sync + 'static) -> Self {
        let (provider, info) = ("scripted".into(), ModelInfo::new());
        Self { provider, info, respond: Arc::new(respond), requests: Arc::default() }
    }

    /// Serves the models of `provider` instead, so that it can stand in for a real one.
    #[must_use]
    pub fn provider(self, provider: &str) -> Self {
        Self { provider: provider.into(), ..self }
    }

    /// Gives its models a context window or a price.
    #[must_use]
    pub fn info(self, info: ModelInfo) -> Self {
        Self { info, ..self }
    }

    /// The requests so far, oldest first.
    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().clone()
    }
}

impl ModelAdapter for ScriptedModel {
    fn stream(&self, request: Request) -> ChunkStream {
        let ScriptedReply { chunks, end, .. } = (self.respond)(&request);
        self.requests.lock().push(request);
        let end = async {
            match end {
                End::Stop => Ok(Chunk::Finish(Finish::Stop)),
                End::MaxTokens => Ok(Chunk::Finish(Finish::MaxTokens)),
                End::Fail(failure) => Err(failure),
                End::Hang => std::future::pending().await,
            }
        };
        Box::pin(stream::iter(chunks).map(Ok).chain(stream::once(end)))
    }

    fn describe(&self, _: &str) -> ModelInfo {
        self.info
    }
}

impl Plugin for ScriptedModel {
    type Params = Inject<Models>;

    async fn setup(&self, ctx: Context, models: Inject<Models>) -> Result<()> {
        models.register(&ctx, &self.provider, self.clone())?;
        Ok(())
    }
}

impl fmt::Debug for ScriptedModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScriptedModel").field("provider", &self.provider).finish_non_exhaustive()
    }
}
