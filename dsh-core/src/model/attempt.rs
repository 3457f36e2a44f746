//! Sending a logged request, and logging what comes of it.

use std::collections::HashSet;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use cordis::CancelToken;
use dsh_session::event::{DeltaKind, Finish, Reply, RequestFailed};
use dsh_session::{
    Block, CallId, ErrorCode, Failure, LogError, LogEvent, Message, ModelName, Projection, Record,
    Request, RequestId, Session, Usage,
};
use futures_util::StreamExt;
use tracing::{Instrument, Span};

use super::assemble::Assembler;
use super::{ChunkStream, LlmStream, Price, RequestError, Retry};
use crate::budget::account::Account;
use crate::turn::{cancelled, plugin_failure};
use crate::{LocalAgent, trace};

const MAX_ATTEMPTS: usize = 100;
const BATCH: usize = 256;

/// One request in flight. However it ends, dropped too, the log says so and its budgets are charged.
pub(crate) struct Attempt<'a> {
    agent: &'a LocalAgent,
    turn: &'a CancelToken,
    request: Request,
    price: Option<Price>,
    account: Option<Account>,
    span: Span,
    assembler: Assembler,
    /// Kept until the attempt is charged, since it may hold a place that another request waits for.
    chunks: Option<ChunkStream>,
    open: bool,
}

impl<'a> Attempt<'a> {
    /// Sends `request`, and logs its reply or its failure. `Ok(Err(_))` asks for another attempt, and
    /// `failed` has the models of those before.
    pub(crate) async fn run(
        agent: &'a LocalAgent,
        turn: &'a CancelToken,
        request: Request,
        failed: &mut Vec<ModelName>,
    ) -> Result<Result<Reply, Retry>, Failure> {
        let (id, model) = (request.id(), request.header().settings.model.clone());
        let pass = agent.services().gate.pass().await;
        let info = agent.services().models.describe(agent.context(), &model);
        let (price, account) = (info.and_then(|info| info.price), Account::of(agent)?);
        drop(pass);
        let (span, assembler) = (trace::attempt(agent, &request), Assembler::default());
        let mut attempt = Self {
            agent,
            turn,
            request,
            price,
            account,
            span: span.clone(),
            assembler,
            chunks: None,
            open: true,
        };
        // With no adapter the attempt fails anyway, and says so better.
        let priced = info.is_none() || price.is_some();
        let received = attempt.receive(priced).instrument(span).await;
        if let Some(failure) = received.as_ref().err().cloned() {
            if turn.is_cancelled() {
                return Err(failure);
            }
            attempt.fail(failure);
        }
        if let Some(account) = &attempt.account {
            Box::pin(account.settle()).await.ok();
        }
        drop(attempt);
        let failure = match received {
            Ok(reply) => return Ok(Ok(reply)),
            Err(failure) => failure,
        };
        failed.push(model.clone());
        if failed.len() >= MAX_ATTEMPTS || failure.code == ErrorCode::Limit {
            return Err(failure);
        }
        let event = RequestError {
            agent: agent.clone(),
            request: id,
            model,
            failure,
            failed: failed.clone(),
        };
        let retry =
            Box::pin(agent.context().serial(event.clone())).await.map_err(plugin_failure)?;
        retry.map(Err).ok_or(event.failure)
    }

    async fn receive(&mut self, priced: bool) -> Result<Reply, Failure> {
        if let Some(account) = &self.account {
            if !priced {
                account.require_price(&self.request.header().settings.model)?;
            }
            Box::pin(account.allow_request()).await?;
        }
        let (agent, id) = (self.agent.clone(), self.request.id());
        let event = LlmStream { agent: agent.clone(), request: self.request.clone() };
        let stream =
            self.agent.context().waterfall(event, move |event| send(agent, id, event.request));
        self.chunks = Some(stream.await.map_err(plugin_failure)?);
        let mut deltas = Vec::new();
        poll_fn(|cx| {
            loop {
                let ended = self.gather(&mut deltas, cx);
                self.show(&mut deltas)?;
                if ready!(ended)? {
                    return Poll::Ready(Ok::<_, Failure>(()));
                }
            }
        })
        .await?;
        let (content, finish) = self.assembler.finish()?;
        self.succeed(content, finish)
    }

    /// Takes in the chunks that are ready, up to a batch. Returns whether the stream has ended.
    fn gather(
        &mut self,
        deltas: &mut Vec<(DeltaKind, String)>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<bool, Failure>> {
        let Some(chunks) = &mut self.chunks else { return Poll::Ready(Ok(true)) };
        while deltas.len() < BATCH {
            let Some(chunk) = ready!(chunks.poll_next_unpin(cx)) else {
                return Poll::Ready(Ok(true));
            };
            if self.turn.is_cancelled() {
                return Poll::Ready(Err(cancelled()));
            }
            if let Some(delta) = self.assembler.push(chunk?)? {
                deltas.push(delta);
            }
        }
        Poll::Ready(Ok(false))
    }

    /// Deltas that arrive together take the session's lock, and wake its followers, once.
    fn show(&self, deltas: &mut Vec<(DeltaKind, String)>) -> Result<(), LogError> {
        let (id, mut deltas) = (self.request.id(), deltas.drain(..));
        if deltas.len() == 0 || matches!(id, RequestId::Side(_)) {
            return Ok(());
        }
        self.agent
            .session()
            .transact(|log| deltas.try_for_each(|(kind, text)| log.stream(id, kind, &text)))
    }

    fn usage(&self) -> Usage {
        let mut usage = self.assembler.usage;
        usage.cost = usage.cost.or_else(|| self.price?.of(&usage));
        usage
    }

    fn succeed(&mut self, content: Vec<Block>, finish: Finish) -> Result<Reply, Failure> {
        let message = Message::assistant(self.request.header().settings.model.clone(), content);
        let reply = Reply::new(self.request.id(), message, finish, self.usage());
        let event = match self.request.id() {
            RequestId::Step(_) => LogEvent::AssistantMessage,
            RequestId::Side(_) => LogEvent::SideReply,
        };
        let logged = log_reply(self.agent.session(), reply, event)?;
        trace::replied(&self.span, self.agent, &logged);
        self.close(true);
        Ok(logged)
    }

    fn fail(&mut self, failure: Failure) {
        trace::failed(&self.span, &failure.code);
        // A model may have been reasoning in silence.
        let silent = self.chunks.is_some()
            && matches!(failure.code, ErrorCode::Timeout | ErrorCode::Cancelled);
        let failed = RequestFailed { request: self.request.id(), failure, usage: self.usage() };
        // Only a closed session refuses this, and then there is no one left to tell.
        self.agent.session().append(LogEvent::RequestError(failed.into())).ok();
        self.close(silent || self.assembler.bytes > 0);
    }

    fn close(&mut self, worked: bool) {
        self.open = false;
        trace::used(&self.span, &self.usage());
        if let Some(account) = &self.account {
            account.count_attempt(
                &self.request,
                self.usage(),
                worked.then_some(self.assembler.bytes),
                self.price,
            );
        }
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if self.open && self.turn.is_cancelled() && matches!(self.request.id(), RequestId::Step(_))
        {
            let so_far = self.assembler.without_calls();
            if !so_far.is_empty() {
                self.succeed(so_far, Finish::Interrupted).ok();
            }
        }
        if self.open {
            self.fail(Failure::new(ErrorCode::Cancelled, "the request was cancelled"));
        }
    }
}

/// The end of `llm/stream`. Nothing reaches an adapter but through here.
async fn send(agent: LocalAgent, id: RequestId, request: Request) -> cordis::Result<ChunkStream> {
    // Others may have spent the rest while a listener held this request back.
    if let Some(account) = Account::of(&agent)? {
        Box::pin(account.allow_request()).await?;
    }
    let session = agent.session();
    if request.id() != id || !session.read(|log| log.vouches_for(&request)) {
        let message = "the request was not sent, because it is no longer what the log says; \
                       add input in `agent/pre-step` or through the inbox, not during `llm/stream`";
        return Err(Failure::new(ErrorCode::UnloggedRequest, message).into());
    }
    session.flush().await.map_err(Failure::from)?;
    let _pass = agent.services().gate.pass().await;
    Ok(agent.services().models.stream(agent.context(), request)?)
}

/// The ids of all calls that have ever been in the history.
#[derive(Default)]
struct CallIds(HashSet<CallId>);

impl Projection for CallIds {
    fn apply(&mut self, record: &Record) {
        match &record.event {
            LogEvent::AssistantMessage(reply) => {
                self.0.extend(reply.tool_calls().map(|call| call.id.clone()))
            }
            LogEvent::HistoryEdit(edit) => {
                let new = edit.replacements.iter().flat_map(|replacement| &replacement.messages);
                self.0.extend(
                    new.flat_map(|message| message.tool_calls()).map(|call| call.id.clone()),
                );
            }
            _ => {}
        }
    }
}

/// Logs `reply` as `event`, with a new id for each call whose own is missing or taken.
pub(crate) fn log_reply(
    session: &Session,
    mut reply: Reply,
    event: fn(Box<Reply>) -> LogEvent,
) -> Result<Reply, Failure> {
    if reply.tool_calls().next().is_some() {
        session.project(|CallIds(taken)| {
            let mut used = HashSet::new();
            let mut fresh = (taken.len()..).map(|number| CallId::from(format!("dsh{number:06}")));
            for block in &mut Arc::make_mut(&mut reply.message).content {
                let Block::ToolCall(call) = block else { continue };
                let mut free = |id: &CallId| !taken.contains(id) && used.insert(id.clone());
                if call.id.as_str().is_empty() || !free(&call.id) {
                    call.id = fresh.find(&mut free).unwrap_or_else(|| call.id.clone());
                }
            }
        });
    }
    match &session.append(event(Box::new(reply)))?.event {
        LogEvent::AssistantMessage(reply) | LogEvent::SideReply(reply) => Ok(Reply::clone(reply)),
        other => Err(Failure::new(ErrorCode::Plugin, format!("`{}` is not a reply", other.kind()))),
    }
}
