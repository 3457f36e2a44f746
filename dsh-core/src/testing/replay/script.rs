//! A recording standing in for the model and the tools.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cordis::{CancelToken, Context, Effect, Next, Result};
use dsh_session::event::{Answer, Answered, AskKind, Content, Queue, ToolReturned};
use dsh_session::{Block, CallId, ErrorCode, Failure, Log, LogEvent, Message, RequestId};
use futures_util::stream;
use parking_lot::Mutex;

use crate::model::{ChunkStream, LlmStream};
use crate::testing::recorded::{Recorded, attempt};
use crate::tool::spill::spilled_by;
use crate::tool::{Asking, Execute, PostExecute, ToolOutput};

/// How many requests past the end of a recording show that the agent will not stop by itself.
const MAX_UNANSWERED: usize = 100;

/// What each request got, in the order in which they were made. Side requests may overlap, so each
/// key has its own queue; that of steps has no key.
pub(super) struct Replies {
    queues: Mutex<HashMap<Option<String>, VecDeque<Recorded>>>,
    unanswered: AtomicUsize,
    pub(super) endless: CancelToken,
}

fn key(log: &Log, request: RequestId) -> Option<String> {
    let RequestId::Side(seq) = request else { return None };
    match &log.get(seq)?.event {
        LogEvent::SideRequest(side) => Some(side.key.clone()),
        _ => None,
    }
}

impl Replies {
    pub(super) fn of(log: &Log) -> Self {
        let mut by_position = BTreeMap::new();
        for (request, stream) in log.records().filter_map(|record| attempt(&record.event)) {
            let (RequestId::Step(position) | RequestId::Side(position)) = request;
            by_position.entry((position, key(log, request))).or_insert(stream);
        }
        let mut queues = HashMap::<_, VecDeque<_>>::new();
        for ((_, key), stream) in by_position {
            queues.entry(key).or_default().push_back(stream);
        }
        Self {
            queues: Mutex::new(queues),
            unanswered: AtomicUsize::new(0),
            endless: CancelToken::new(),
        }
    }

    /// It comes after every other listener, and so stands where the provider would.
    pub(super) fn serve(self: Arc<Self>, ctx: &Context) -> Effect {
        ctx.listen().priority(i32::MIN).on(move |event: LlmStream, _: Next<LlmStream>| {
            let key = event.agent().session().read(|log| key(log, event.request().id()));
            let next = self.queues.lock().get_mut(&key).and_then(VecDeque::pop_front);
            let chunks = next.unwrap_or_else(|| {
                if self.unanswered.fetch_add(1, Relaxed) >= MAX_UNANSWERED {
                    self.endless.cancel();
                }
                vec![Err(Failure::new(ErrorCode::Plugin, "the recording has no reply left"))]
            });
            // An agent that never waits could keep the replay from stopping it.
            let stream: ChunkStream = if self.endless.is_cancelled() {
                Box::pin(stream::pending())
            } else {
                Box::pin(stream::iter(chunks))
            };
            async { Ok(stream) }
        })
    }

    pub(super) fn check_spent(&self) -> Result<()> {
        if self.unanswered.load(Relaxed) > 0
            || self.queues.lock().values().any(|left| !left.is_empty())
        {
            let why = "the agent now makes more or fewer requests than were recorded, counting \
                       retries; if that is right, re-record it live";
            return Err(why.into());
        }
        Ok(())
    }
}

/// The result of each call that was allowed.
pub(super) struct Outputs {
    recorded: HashMap<CallId, ToolOutput>,
    served: Mutex<HashSet<CallId>>,
}

impl Outputs {
    pub(super) fn of(log: &Log) -> Self {
        let (mut recorded, mut context) = (HashMap::<_, ToolOutput>::new(), Vec::new());
        let mut spilled = Vec::new();
        for record in log.records() {
            match &record.event {
                // An output's context is logged just before its result.
                LogEvent::InboxAdded(added) if added.queue == Queue::NextStep && !added.wakes => {
                    let mut message = Message::clone(&added.message);
                    message.id = Default::default();
                    context.push(message);
                }
                LogEvent::ToolResult(returned) if returned.error != Some(ErrorCode::Denied) => {
                    recorded.extend(output(returned, std::mem::take(&mut context)));
                }
                LogEvent::Attachment(it) => spilled.extend(spilled_by(it).zip(it.content.as_ref())),
                _ => context.clear(),
            }
        }
        // The whole text is served, and so spills again.
        for (call, content) in spilled {
            if let (Some(output), Content::Text(text)) = (recorded.get_mut(&call), content) {
                output.content.splice(..output.content.len().min(1), [Block::from(&**text)]);
            }
        }
        Self { recorded, served: Mutex::default() }
    }

    pub(super) fn check_sufficed(&self) -> Result<()> {
        if self.served.lock().iter().any(|call| !self.recorded.contains_key(call)) {
            let why = "a call that the recording has no output of now runs, so the file is left as \
                       it was; re-record it with real tools";
            return Err(why.into());
        }
        Ok(())
    }

    pub(super) fn serve(self: Arc<Self>, ctx: &Context) -> [Effect; 2] {
        let outputs = self.clone();
        let body = ctx.listen().priority(i32::MIN).on(move |call: Execute, _: Next<Execute>| {
            outputs.served.lock().insert(call.id().clone());
            let output = outputs.recorded.get(call.id()).cloned().unwrap_or_else(|| {
                ToolOutput::error(ErrorCode::Plugin, "This call did not run in the recording.")
            });
            async { Ok(output) }
        });
        let first = ctx.listen().priority(i32::MAX).prepend();
        let after = first.on(move |event: PostExecute, next: Next<PostExecute>| {
            let served = self.served.lock().contains(event.id());
            async move { if served { Ok(event.output) } else { next.run(event).await } }
        });
        [body, after]
    }
}

fn output(returned: &ToolReturned, context: Vec<Message>) -> Option<(CallId, ToolOutput)> {
    let ToolReturned { message, error, meta, concludes, .. } = returned.clone();
    let result = message.tool_result()?;
    let output = ToolOutput {
        content: result.content.clone(),
        error,
        meta,
        concludes,
        context,
        shown: None,
    };
    Some((result.tool_call_id.clone(), output))
}

/// Answers each ask as it was answered in `log`, after any listener of the agent's own.
pub(super) fn serve_answers(log: &Log, ctx: &Context) -> Effect {
    let (mut asks, mut answers) = (HashMap::new(), Vec::<(CallId, AskKind, Answer)>::new());
    for record in log.records() {
        match &record.event {
            LogEvent::Ask(ask) => drop(asks.insert(&ask.id, ask)),
            LogEvent::Answered(answered) => {
                let Answered { ask, answer } = &**answered;
                answers.extend(
                    asks.get(ask).map(|it| (it.call.id.clone(), it.kind.clone(), answer.clone())),
                );
            }
            _ => {}
        }
    }
    let answers = Arc::new(answers);
    ctx.listen().priority(i32::MIN).on(move |asking: Asking| {
        let same = |(call, kind, _): &&(_, _, _)| call == asking.id() && *kind == asking.ask.kind;
        let answer = answers.iter().find(same).map(|(.., answer)| answer.clone());
        async { Ok(answer) }
    })
}
