//! The calls that a tool makes itself.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt;
use std::iter::successors;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use cordis::{BoxFuture, Lease, Registered};
use dsh_session::event::{InnerCall, InnerResult, MemoKind, Place, ToolDispatch, ToolOutcome};
use dsh_session::{CallId, ErrorCode, Failure, LogEvent, Message, OpenCall, Record, ToolCall};
use futures_util::future::{Either, select};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use serde_json::Value;

use super::pipeline::{self, Stopped};
use super::{Call, Finished, Tool, ToolOutput};
use crate::turn::cancelled;
use crate::turn::memos::Operation;

/// How many calls may lie above one.
const MAX_DEPTH: usize = 4;
/// The log keeps results whole, and in memory.
const MAX_RESULT_BYTES: usize = 256 << 20;
const TIMER: &str = "inner/timer";

/// Lets a [resumable](Tool::resumable) tool call the agent's other tools, as a program does in code mode.
///
/// Each call passes the whole pipeline, with the agent's lists, policies, sandbox and approvals, and is logged under its
/// parent. Calls start in order, and overlap as the model's do. The model sees none of their results.
///
/// When the tool is entered again, after a crash or an approval, it must start the same calls in the same order. It then
/// gets the logged results in their logged order, and no finished call runs twice.
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_core::tool::InnerCalls;
///
/// /// Counts the lines of several files.
/// #[tool(resumable)]
/// async fn count_lines(paths: Vec<String>, call: Call) -> Result<ToolOutput> {
///     let (mut calls, mut lines) = (InnerCalls::new(&call, ["read"])?, 0);
///     for path in paths {
///         calls.start("read", json!({ "file_path": path }))?;
///     }
///     while let Some(returned) = calls.next().await? {
///         lines += returned.output.text().lines().count();
///     }
///     Ok(calls.finish(ToolOutput::new(lines.to_string())).await)
/// }
/// ```
pub struct InnerCalls {
    outer: Call,
    allowed: Vec<String>,
    /// How many calls and timers have been started.
    count: u32,
    /// What earlier entries logged and this one has yet to start: each call's record, and the numbers that have ended.
    earlier: (HashMap<u32, Arc<Record>>, HashSet<u32>),
    /// Results that are logged and not yet handed over. The first `replayed` are from earlier entries.
    ready: VecDeque<(u32, Arc<Record>)>,
    replayed: usize,
    /// The calls whose results have not been handed over.
    owed: usize,
    waiting: VecDeque<Waiting>,
    tasks: FuturesUnordered<BoxFuture<'static, Progress>>,
    timers: usize,
    running: usize,
    admitting: bool,
    exclusive: bool,
    /// Once it is set, no further call starts.
    stop: Option<Stop>,
    result_bytes: usize,
    context: Vec<Message>,
    concludes: bool,
}

/// What came of an inner call or a timer.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Returned {
    /// What [`start`](InnerCalls::start) or [`wait`](InnerCalls::wait) gave.
    pub number: u32,
    /// When it was logged, in milliseconds since 1970.
    pub time: u64,
    /// The output, whole and after the policies. That of a timer is empty.
    pub output: ToolOutput,
}

struct Waiting {
    number: u32,
    call: ToolCall,
    arguments: Result<Arc<Value>, Failure>,
}

enum Stop {
    Park,
    Fail(Failure),
}

enum Progress {
    /// With the rest of the call.
    Admitted(BoxFuture<'static, Progress>),
    Ended(u32, Call, Box<ToolOutput>),
    Parked,
    StoreFailed(Failure),
    Steady,
    /// `None` if the timer was cut short.
    Rang(Option<u32>),
    Flushed,
}

fn number_in(id: &CallId) -> Option<u32> {
    id.as_str().rsplit('.').next()?.parse().ok()
}

impl InnerCalls {
    /// For the tool of `call`, which may reach only those of the agent's tools that are in `names`.
    ///
    /// # Errors
    /// If the tool isn't resumable, or four calls lie above it.
    pub fn new(call: &Call, names: impl IntoIterator<Item: Into<String>>) -> Result<Self, Failure> {
        call.check_resumable("InnerCalls")?;
        if successors(call.parent(), |it| it.parent()).count() >= MAX_DEPTH {
            let message = format!("Tools may call each other only {MAX_DEPTH} deep.");
            return Err(Failure::new(ErrorCode::Limit, message));
        }
        let mut this = Self {
            outer: call.clone(),
            allowed: names.into_iter().map(Into::into).collect(),
            count: 0,
            earlier: Default::default(),
            ready: VecDeque::new(),
            replayed: 0,
            owed: 0,
            waiting: VecDeque::new(),
            tasks: FuturesUnordered::new(),
            timers: 0,
            running: 0,
            admitting: false,
            exclusive: false,
            stop: None,
            result_bytes: 0,
            context: Vec::new(),
            concludes: false,
        };
        let own = |open: &OpenCall| [&open.inner[..], &open.memos].concat();
        let mut records = call
            .agent()
            .session()
            .read(|log| log.open_call(call.id()).map(own))
            .unwrap_or_default();
        records.sort_by_key(|record| record.seq);
        for record in records {
            let ended = match &record.event {
                LogEvent::InnerCall(it) => {
                    this.earlier.0.extend(
                        number_in(&it.dispatch.call.id).map(|number| (number, record.clone())),
                    );
                    None
                }
                LogEvent::InnerResult(it) => number_in(&it.outcome.call),
                LogEvent::Memo(it) => (it.key == TIMER).then_some(it.place.nth),
                _ => None,
            };
            this.earlier.1.extend(ended);
            ended.into_iter().for_each(|number| this.keep(number, record.clone()));
        }
        this.replayed = this.ready.len();
        Ok(this)
    }

    /// Queues a call with these arguments, as JSON, and returns its number. It runs while this is polled.
    ///
    /// # Errors
    /// If an earlier entry did something else at this point.
    pub fn start(&mut self, tool: &str, arguments: impl ToString) -> Result<u32, Failure> {
        let id = format!("{}.{}", self.outer.id(), self.count).into();
        let call = ToolCall { id, name: format!("{tool:.100}"), arguments: arguments.to_string() };
        let (number, has_ended) = self.begin(Some(&call))?;
        self.owed += 1;
        if !has_ended {
            self.waiting.push_back(Waiting {
                number,
                arguments: pipeline::read_arguments(&call),
                call,
            });
        }
        Ok(number)
    }

    /// Starts a timer, whose end is logged among the results. If it had not ended, a later entry waits anew.
    ///
    /// # Errors
    /// Those of [`start`](Self::start).
    pub fn wait(&mut self, duration: Duration) -> Result<u32, Failure> {
        let (number, has_ended) = self.begin(None)?;
        if !has_ended {
            let (outer, sleep) =
                (self.outer.clone(), self.outer.agent().context().runtime().sleep(duration));
            self.timers += 1;
            self.tasks.push(Box::pin(async move {
                let slept = outer.agent().services().draining.until_cancelled(sleep);
                Progress::Rang(
                    outer.cancellation().until_cancelled(slept).await.flatten().map(|()| number),
                )
            }));
        }
        Ok(number)
    }

    /// Takes the next number, and says whether what has it ended in an earlier entry.
    fn begin(&mut self, call: Option<&ToolCall>) -> Result<(u32, bool), Failure> {
        let number = self.count;
        let (logged, has_ended) = (self.earlier.0.remove(&number), self.earlier.1.remove(&number));
        let logged = logged.as_deref().and_then(|record| match &record.event {
            LogEvent::InnerCall(it) => Some(&it.dispatch.call),
            _ => None,
        });
        if (logged.is_some() || has_ended) && logged != call {
            let message = "It was interrupted, and took another path when it was run again, so it was stopped. \
                           Check what its calls had done.";
            return Err(Failure::new(ErrorCode::ToolOutcomeUnknown, message));
        }
        self.count += 1;
        Ok((number, has_ended))
    }

    /// Whether a call has been started whose result has not been handed over. Timers don't count.
    pub fn has_calls(&self) -> bool {
        self.owed > 0
    }

    /// The next result, or `None` if there can be none until more is started. Nothing is lost if it is dropped.
    ///
    /// If a call must wait for a person, or the harness shuts down, the running calls finish and the tool's future is
    /// dropped here.
    ///
    /// # Errors
    /// If the tool is cancelled, the store fails, or the results pass 256 MiB. The running calls have finished.
    pub async fn next(&mut self) -> Result<Option<Returned>, Failure> {
        loop {
            if self.outer.cancellation().is_cancelled() {
                self.stop = Some(Stop::Fail(cancelled()));
            }
            match (&self.stop, self.ready.front()) {
                (None, Some((number, _))) if *number >= self.count => return Ok(None),
                (None, Some(_)) => return Ok(self.hand_over()),
                (None, None) if self.owed + self.timers == 0 => return Ok(None),
                (Some(Stop::Fail(failure)), _) if self.running == 0 => return Err(failure.clone()),
                (Some(Stop::Park), _) if self.running == 0 => return self.outer.park().await,
                _ => self.advance().await,
            };
        }
    }

    /// Awaits `work`, and lets the calls go on meanwhile.
    pub async fn beside<T>(&mut self, work: impl Future<Output = T>) -> T {
        let calls = async { while self.advance().await {} };
        match select(pin!(work), pin!(calls)).await {
            Either::Left((done, _)) => done,
            Either::Right(((), work)) => work.await,
        }
    }

    /// Lets the running calls finish, and drops those that have not begun. Returns `output` with the
    /// [context](ToolOutput::context) of all calls, and concluding the turn if one of them did.
    pub async fn finish(mut self, mut output: ToolOutput) -> ToolOutput {
        self.stop = Some(Stop::Fail(cancelled()));
        while self.running > 0 && self.advance().await {}
        output.context.splice(..0, self.context);
        output.concludes |= self.concludes && output.error.is_none();
        output
    }

    fn hand_over(&mut self) -> Option<Returned> {
        let (number, record) = self.ready.pop_front()?;
        self.replayed = self.replayed.saturating_sub(1);
        let output = match &record.event {
            LogEvent::InnerResult(result) => {
                self.owed -= 1;
                ToolOutput {
                    is_json: result.json,
                    ..ToolOutput::from_outcome(result.outcome.clone())
                }
            }
            _ => ToolOutput::new(""),
        };
        Some(Returned { number, time: record.time, output })
    }

    fn keep(&mut self, number: u32, record: Arc<Record>) {
        if let LogEvent::InnerResult(result) = &record.event {
            let ToolOutcome { content, context, concludes, .. } = &result.outcome;
            self.result_bytes +=
                content.iter().filter_map(|it| it.as_text()).map(str::len).sum::<usize>();
            // A thousand calls may each add the same.
            let is_new =
                |it: &&Message| self.context.iter().all(|known| known.content != it.content);
            self.context.extend(Vec::from_iter(context.iter().filter(is_new).cloned()));
            self.concludes |= concludes;
        }
        if self.result_bytes > MAX_RESULT_BYTES {
            let message = "Its calls have returned more than 256 MiB. Ask them for less.";
            self.stop = Some(Stop::Fail(Failure::new(ErrorCode::Limit, message)));
        }
        self.ready.push_back((number, record));
    }

    /// Takes one step, and returns false if there is none to take.
    async fn advance(&mut self) -> bool {
        let had_stopped = self.stop.is_some();
        let stepped = match self.admit_next() {
            Err(failure) => Err(failure),
            Ok(()) if self.stop.is_some() && !had_stopped => Ok(()),
            Ok(()) => match self.tasks.next().await {
                Some(progress) => self.handle(progress),
                None => return false,
            },
        };
        if let Err(failure) = stepped {
            self.stop = Some(Stop::Fail(failure));
        }
        true
    }

    fn admit_next(&mut self) -> Result<(), Failure> {
        let agent = self.outer.agent();
        let (services, full) =
            (agent.services(), self.running >= agent.limits().parallel_calls.max(1));
        let is_held =
            self.admitting || self.exclusive || full || self.replayed > 0 || self.stop.is_some();
        let Some(next) = self.waiting.front().filter(|_| !is_held) else { return Ok(()) };
        if self.outer.cancellation().is_cancelled() {
            return Err(cancelled());
        }
        if services.draining.is_cancelled() {
            self.stop = Some(Stop::Park);
            return Ok(());
        }
        if !services.gate.stayed_open(services.gate.epoch()) {
            let gate = services.gate.clone();
            self.tasks.push(Box::pin(async move { gate.steady().map(|_| Progress::Steady).await }));
            self.admitting = true;
            return Ok(());
        }
        let name = &next.call.name;
        let tool = self
            .allowed
            .contains(name)
            .then(|| services.tools.find(agent.context(), name))
            .flatten();
        let exclusive = !tool
            .as_ref()
            .zip(next.arguments.as_ref().ok())
            .is_some_and(|(tool, it)| tool.is_parallel(it));
        let may_start = self.running == 0 || !exclusive;
        let Some(Waiting { number, call, arguments }) = self.waiting.pop_front_if(|_| may_start)
        else {
            return Ok(());
        };
        let repeatable = tool.as_ref().is_some_and(|tool| tool.repeatable);
        let (open, is_logged) = agent.session().transact(|log| match log.open_call(&call.id) {
            Some(open) if open.parent.is_some() => Ok((open.clone(), true)),
            _ => {
                let inner = InnerCall {
                    parent: self.outer.id().clone(),
                    dispatch: ToolDispatch { call, repeatable },
                };
                let open = OpenCall::of_inner(&inner);
                log.append(LogEvent::InnerCall(inner.into())).map(|_| (open, false))
            }
        })?;
        let again = is_logged && open.may_have_run();
        let (may_enter, unknown) = (
            !is_logged || pipeline::may_enter(&open, repeatable),
            again.then(|| self.outer.agent().session().read(|log| log.abandoned(&open))),
        );
        let call = Call::new(
            self.outer.turn(),
            Some(&self.outer),
            open,
            arguments.clone().unwrap_or_default(),
            tool.as_deref(),
        );
        let runs = match (tool.and_then(|tool| Some((tool.lease()?, tool))), arguments) {
            _ if !may_enter => Err(pipeline::not_dispatched()),
            (None, _) => {
                let known = self
                    .allowed
                    .iter()
                    .filter(|it| services.tools.find(agent.context(), it).is_some());
                Err(pipeline::unknown_tool(call.name(), known.map(String::as_str)))
            }
            (_, Err(invalid)) => Err(invalid.into()),
            (Some(leased), Ok(_)) => Ok(leased),
        };
        self.tasks.push(Box::pin(admit(number, call, runs, unknown).map(Progress::Admitted)));
        (self.admitting, self.exclusive, self.running) = (true, exclusive, self.running + 1);
        Ok(())
    }

    fn handle(&mut self, progress: Progress) -> Result<(), Failure> {
        if let Progress::Ended(..) | Progress::Parked | Progress::StoreFailed(_) = progress {
            (self.running, self.exclusive) = (self.running - 1, false);
        }
        match progress {
            Progress::Admitted(mut rest) => {
                self.admitting = false;
                // One that parks must keep the next from starting.
                match (&mut rest).now_or_never() {
                    Some(progress) => return self.handle(progress),
                    None => self.tasks.push(rest),
                }
            }
            Progress::Ended(number, call, output) => self.commit(number, call, *output)?,
            Progress::Parked => _ = self.stop.get_or_insert(Stop::Park),
            Progress::StoreFailed(failure) => return Err(failure),
            Progress::Steady => self.admitting = false,
            Progress::Rang(None) => {
                self.timers -= 1;
                self.stop.get_or_insert(Stop::Park);
            }
            Progress::Rang(Some(nth)) => {
                self.timers -= 1;
                let timer = Operation {
                    kind: MemoKind::Value,
                    key: TIMER.into(),
                    place: Place { step: 0, nth },
                };
                let memo = timer.memo(Some(self.outer.id().clone()), Ok(Value::Null));
                self.keep(nth, self.outer.agent().session().append(LogEvent::Memo(memo.into()))?);
            }
            Progress::Flushed => {}
        }
        Ok(())
    }

    fn commit(&mut self, number: u32, call: Call, output: ToolOutput) -> Result<(), Failure> {
        let agent = call.agent().clone();
        let log = |output: ToolOutput| {
            let result = InnerResult {
                json: output.is_json,
                outcome: output.into_outcome(call.id().clone()),
            };
            agent.session().append(LogEvent::InnerResult(result.into()))
        };
        let record = log(output).or_else(|refused| log(pipeline::invalid_output(&refused)))?;
        if !call.is_read_only() {
            // It starts when it is first polled, so one write also serves the next call's dispatch.
            let session = agent.session().clone();
            self.tasks
                .push(Box::pin(async move { session.flush().map(|_| Progress::Flushed).await }));
        }
        if let LogEvent::InnerResult(result) = &record.event
            && agent.context().has_listeners::<Finished>()
        {
            agent.context().emit(&Finished { call, result: result.outcome.clone().into() });
        }
        self.keep(number, record);
        Ok(())
    }
}

/// Gets a call past the policies, and returns the rest of it. `unknown` is set if it may have run before, and is what
/// comes of it unless it runs again.
async fn admit(
    number: u32,
    call: Call,
    runs: Result<(Lease, Registered<Tool>), ToolOutput>,
    unknown: Option<ToolOutcome>,
) -> BoxFuture<'static, Progress> {
    let admitted = match &runs {
        Ok((_, tool)) => {
            call.cancellation()
                .until_cancelled(pipeline::admit(&call, tool, unknown.is_some()))
                .await
        }
        Err(refusal) => Some(Err(refusal.clone().into())),
    };
    Box::pin(async move {
        let output = match (admitted, runs) {
            (Some(Ok(())), Ok((lease, tool))) => pipeline::execute(call.clone(), tool, lease).await,
            (Some(Err(Stopped::Parked)), _) => None,
            (Some(Err(Stopped::StoreFailed(failure))), _) => return Progress::StoreFailed(failure),
            _ if let Some(unknown) = unknown => Some(ToolOutput::from_outcome(unknown)),
            (Some(Err(Stopped::Refused(refusal))), _) => Some(refusal),
            _ => Some(pipeline::not_dispatched()),
        };
        let Some(output) = output else { return Progress::Parked };
        Progress::Ended(number, call.clone(), pipeline::post_execute(call, output).await.into())
    })
}

impl fmt::Debug for InnerCalls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InnerCalls")
            .field("of", self.outer.id())
            .field("started", &self.count)
            .finish_non_exhaustive()
    }
}
