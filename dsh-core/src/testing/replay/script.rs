//! A recording standing in for the model and the tools.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cordis::{CancelToken, Context, Effect, Next, Result};
use dsh_session::event::{self, Answer, Answered, AskKind, Content, ToolReturned};
use dsh_session::{
    Block, CallId, CustomEvent, ErrorCode, Failure, Log, LogEvent, Message, Projection, Record,
    RequestId,
};
use futures_util::stream;
use parking_lot::Mutex;

use crate::LocalAgent;
use crate::agent::is_keyed;
use crate::budget::Charge;
use crate::model::{ChunkStream, LlmStream};
use crate::testing::recorded::{Recorded, attempt};
use crate::tool::spill::spilled_by;
use crate::tool::{Asking, Execute, PostExecute, ToolOutput};

/// How many requests past the end of a recording show that the agent will not stop by itself.
const MAX_UNANSWERED: usize = 100;

/// What each request got, in the order in which they were made. Side requests may overlap, so each
/// key has its own queue; that of steps has no key. Each reply has its turn's number.
pub(super) struct Replies {
    queues: Mutex<HashMap<Queue, VecDeque<(u32, Recorded)>>>,
    unanswered: AtomicUsize,
    pub(super) endless: CancelToken,
}

/// The subagent's name, and the side request's key.
type Queue = (Option<String>, Option<String>);

fn key(log: &Log, request: RequestId) -> Option<String> {
    let RequestId::Side(seq) = request else { return None };
    match &log.get(seq)?.event {
        LogEvent::SideRequest(side) => Some(side.key.clone()),
        _ => None,
    }
}

impl Replies {
    pub(super) fn of<'a>(logs: impl Iterator<Item = &'a Log>) -> Self {
        let mut queues = HashMap::<_, VecDeque<_>>::new();
        for log in logs {
            let (mut by_position, mut turn) = (BTreeMap::new(), 0);
            for record in log.records() {
                turn += u32::from(matches!(record.event, LogEvent::TurnStart(_)));
                let Some((request, stream)) = attempt(&record.event) else { continue };
                let (RequestId::Step(position) | RequestId::Side(position)) = request;
                by_position.entry((position, key(log, request))).or_insert((turn, stream));
            }
            for ((_, key), reply) in by_position {
                queues.entry((log.header().subagent.clone(), key)).or_default().push_back(reply);
            }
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
            let (name, session) = (&event.agent().header().subagent, event.agent().session());
            let (key, turn) =
                session.read(|log| (key(log, event.request().id()), log.position().turn));
            let mut queues = self.queues.lock();
            // The recording of a forked subagent begins with its parent's turns.
            for (_, queue) in queues.iter_mut().filter(|((of, _), _)| of == name && of.is_some()) {
                while queue.pop_front_if(|(of, _)| *of < turn).is_some() {}
            }
            let next = queues
                .get_mut(&(name.clone(), key))
                .and_then(VecDeque::pop_front)
                .map(|(_, it)| it);
            drop(queues);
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
    /// The plugins' events that were logged while each call was open, each with how many of its type came before.
    events: HashMap<CallId, Vec<(usize, LogEvent)>>,
    served: Mutex<HashSet<CallId>>,
}

/// How many events of each plugin's type a log has.
#[derive(Default)]
pub(super) struct Counts(HashMap<String, usize>);

impl Projection for Counts {
    fn apply(&mut self, record: &Record) {
        if let LogEvent::Custom(_) = record.event {
            *self.0.entry(record.event.kind().into()).or_default() += 1;
        }
    }
}

impl Counts {
    pub(super) fn of(&self, event: &LogEvent) -> usize {
        self.0.get(event.kind()).copied().unwrap_or(0)
    }
}

/// Appends each of `events` that the log is one short of.
pub(super) fn append_missing(agent: &LocalAgent, events: &[(usize, LogEvent)]) -> Result<()> {
    let mut missing = events
        .iter()
        .filter(|(nth, event)| agent.session().project(|it: &Counts| it.of(event) == *nth));
    Ok(missing.try_for_each(|(_, event)| agent.session().append(event.clone()).map(drop))?)
}

fn events_of_calls(log: &Log) -> HashMap<CallId, Vec<(usize, LogEvent)>> {
    let (mut events, mut counts, mut open) =
        (HashMap::<_, Vec<_>>::new(), Counts::default(), Vec::new());
    for record in log.records() {
        match &record.event {
            LogEvent::ToolCall(dispatch) => open.push(&dispatch.call.id),
            LogEvent::ToolResult(it) => {
                open.retain(|id| it.message.tool_result().is_some_and(|it| it.tool_call_id != **id))
            }
            event @ LogEvent::Custom(_) if event.kind() != Charge::TYPE => {
                for &call in &open {
                    events.entry(call.clone()).or_default().push((counts.of(event), event.clone()));
                }
            }
            _ => {}
        }
        counts.apply(record);
    }
    events
}

impl Outputs {
    pub(super) fn of(log: &Log) -> Self {
        let (mut recorded, mut context) = (HashMap::<_, ToolOutput>::new(), Vec::new());
        let mut spilled = Vec::new();
        for record in log.records() {
            match &record.event {
                LogEvent::InboxAdded(added) if is_keyed(&added.message.id) => {}
                // An output's context is logged just before its result.
                LogEvent::InboxAdded(added)
                    if added.queue == event::Queue::NextStep && !added.wakes =>
                {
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
        Self { recorded, events: events_of_calls(log), served: Mutex::default() }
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
            // Those of policies are there already.
            let logged =
                append_missing(call.agent(), outputs.events.get(call.id()).map_or(&[], |it| it));
            async { logged.map(|()| output) }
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
        is_json: false,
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
        // What a subagent asks is answered where it has been relayed to.
        let answer = answers
            .iter()
            .find(same)
            .filter(|_| asking.agent().parent().is_none())
            .map(|(.., answer)| answer.clone());
        async { Ok(answer) }
    })
}
