//! Scheduling the calls of one reply.
//!
//! Calls are admitted one by one in the model's order, their bodies may overlap, and their results
//! are committed one by one in that order again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cordis::{BoxFuture, Error, Lease, Registered};
use dsh_session::event::ToolReturned;
use dsh_session::{ErrorCode, Failure, LogEvent, OpenCall, ToolSchema};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use serde_json::Value;

use super::signature::invalid_arguments;
use super::{Call, PostExecute, Tool, ToolOutput, pipeline};
use crate::turn::TurnState;

/// Runs the open calls of the log. With nothing `offered`, it only settles what a dead process left:
/// logged outcomes are committed, and no tool runs.
pub(crate) async fn run(
    turn: &Arc<TurnState>,
    offered: Option<&[Arc<ToolSchema>]>,
) -> Result<Vec<ToolReturned>, Failure> {
    let open: Vec<_> = turn.agent.session().read(|log| log.open_calls().cloned().collect());
    if open.is_empty() {
        return Ok(Vec::new());
    }
    let _busy = Busy::mark(&turn.in_tools);
    let mut batch = Batch {
        turn,
        offered,
        results: Vec::with_capacity(open.len()),
        waiting: open.into_iter().map(Waiting::new).collect(),
        started: VecDeque::new(),
        tasks: FuturesUnordered::new(),
        admitting: false,
        committing: false,
        running: 0,
        failure: None,
    };
    loop {
        batch.admit_next()?;
        batch.commit_next()?;
        match batch.tasks.next().await {
            Some(progress) => batch.handle(progress)?,
            None if batch.waiting.is_empty() && batch.started.is_empty() => break,
            None => {}
        }
    }
    batch.failure.map_or(Ok(batch.results), Err)
}

struct Busy<'a>(&'a AtomicBool);

impl<'a> Busy<'a> {
    fn mark(flag: &'a AtomicBool) -> Self {
        flag.store(true, SeqCst);
        Self(flag)
    }
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

struct Waiting {
    open: OpenCall,
    arguments: Result<Arc<Value>, Failure>,
}

impl Waiting {
    fn new(open: OpenCall) -> Self {
        let arguments = match serde_json::from_str(open.call.arguments_json()) {
            Ok(object @ Value::Object(_)) => Ok(Arc::new(object)),
            Ok(_) => Err(invalid_arguments("they must be a JSON object")),
            Err(error) => Err(invalid_arguments(format_args!("they are not JSON ({error})"))),
        };
        Self { open, arguments }
    }
}

/// A call that has been taken up and has no result in the history yet.
struct Started {
    call: Call,
    exclusive: bool,
    max_output: usize,
    output: Option<ToolOutput>,
    /// Its body ran, and what came of it is not in the log yet.
    unsaved: bool,
}

enum Progress {
    Admitted(Registered<Tool>, Lease),
    Refused(ToolOutput),
    StoreFailed(Failure),
    /// With the call's position in the batch.
    Ran(usize, ToolOutput),
    Reviewed(ToolOutput),
    Flushed,
}

struct Batch<'a> {
    turn: &'a Arc<TurnState>,
    offered: Option<&'a [Arc<ToolSchema>]>,
    waiting: VecDeque<Waiting>,
    started: VecDeque<Started>,
    results: Vec<ToolReturned>,
    tasks: FuturesUnordered<BoxFuture<'static, Progress>>,
    /// The last of `started` is with the policies.
    admitting: bool,
    /// The first of `started` is in `tools/post-execute`.
    committing: bool,
    running: usize,
    /// Once set, no further call runs.
    failure: Option<Failure>,
}

impl Batch<'_> {
    fn admit_next(&mut self) -> Result<(), Failure> {
        let full = self.running >= self.turn.agent.limits().parallel_calls.max(1);
        if self.admitting || full || self.started.back().is_some_and(|last| last.exclusive) {
            return Ok(());
        }
        // A call is classified just before it starts, since the tools may have changed.
        let Some(tool) = self.waiting.front().map(|next| self.find_tool(&next.open.call.name))
        else {
            return Ok(());
        };
        let exclusive = !self.is_parallel(tool.as_ref());
        let alone = self.started.is_empty();
        let Some(Waiting { open, arguments }) = self.waiting.pop_front_if(|_| alone || !exclusive)
        else {
            return Ok(());
        };
        let settled = self.settled_output(&open);
        let read_only = tool.as_ref().is_some_and(|tool| tool.read_only);
        let max_output = tool.as_ref().map_or(usize::MAX, |tool| tool.max_output);
        let call =
            Call::new(self.turn, open.call, arguments.clone().unwrap_or_default(), read_only);
        if settled.is_none() {
            call.agent().session().append(LogEvent::ToolCall(call.raw().clone()))?;
        }
        let leased = tool.and_then(|tool| Some((tool.lease()?, tool)));
        let output = match (settled, leased, arguments) {
            (Some(output), ..) => Some(output),
            _ if self.turn.token.is_cancelled() => Some(pipeline::not_dispatched()),
            (_, None, _) => Some(self.unknown_tool(call.name())),
            (.., Err(invalid)) => Some(invalid.into()),
            (_, Some((lease, tool)), Ok(_)) => {
                self.admitting = true;
                self.tasks.push(Box::pin(admit(call.clone(), tool, lease)));
                None
            }
        };
        self.started.push_back(Started { call, exclusive, max_output, output, unsaved: false });
        Ok(())
    }

    fn find_tool(&self, name: &str) -> Option<Registered<Tool>> {
        self.offered?.iter().find(|offered| offered.name == name)?;
        let agent = &self.turn.agent;
        agent.services().tools.registry.get(agent.context(), name)
    }

    /// Whether the next call may overlap others. Any doubt means that it may not.
    fn is_parallel(&self, tool: Option<&Registered<Tool>>) -> bool {
        let arguments = self.waiting.front().and_then(|next| next.arguments.as_ref().ok());
        let test = tool.and_then(|tool| tool.parallel.as_ref());
        test.zip(arguments)
            .is_some_and(|(test, arguments)| Error::catch(|| Ok(test(arguments))).unwrap_or(false))
    }

    /// The output of a call that must not be dispatched: it was before, or nothing may be any more.
    fn settled_output(&self, open: &OpenCall) -> Option<ToolOutput> {
        (open.dispatched || self.offered.is_none() || self.failure.is_some()).then(|| {
            ToolOutput::from_outcome(open.outcome.clone().unwrap_or_else(|| open.abandoned()))
        })
    }

    fn unknown_tool(&self, name: &str) -> ToolOutput {
        let names = self.offered.unwrap_or_default().iter().map(|tool| tool.name.as_str());
        let names: Vec<_> = names.filter(|offered| *offered != name).collect();
        let name: String = name.chars().take(100).collect();
        let message = format!("There is no tool {name:?}. The tools are: {names:?}.");
        ToolOutput::error(ErrorCode::UnknownTool, message)
    }

    fn commit_next(&mut self) -> Result<(), Failure> {
        while !self.committing
            && let Some(first) = self.started.front_mut()
            && let Some(output) = first.output.take()
        {
            let kept = first.unsaved.then(|| output.clone());
            let mut review = Box::pin(pipeline::post_execute(first.call.clone(), output));
            match (&mut review).now_or_never() {
                Some(output) => self.commit(output)?,
                None => {
                    self.committing = true;
                    self.tasks.push(Box::pin(review.map(Progress::Reviewed)));
                    kept.into_iter().for_each(|output| self.save_outcome(0, output));
                }
            }
            self.admit_next()?;
        }
        Ok(())
    }

    fn commit(&mut self, mut output: ToolOutput) -> Result<(), Failure> {
        if let Some(Started { call, max_output, unsaved, .. }) = self.started.pop_front() {
            output.bound(max_output);
            // The calls after it may take long, and a crash meanwhile must not lose its effect.
            let last = self.started.is_empty() && self.waiting.is_empty();
            if unsaved && !last && !call.is_read_only() {
                self.flush_soon();
            }
            self.results.push(pipeline::commit(call, output)?);
        }
        Ok(())
    }

    /// Makes a body's output durable while its result has to wait, so that a crash can't lose it.
    fn save_outcome(&mut self, index: usize, mut output: ToolOutput) {
        let (started, session) = (&mut self.started[index], self.turn.agent.session());
        started.unsaved = false;
        if started.call.agent().context().has_listeners::<PostExecute>() {
            // Such a listener may be there to redact, so nothing that it hasn't seen is stored.
            let ended = if output.error.is_some() { "failed" } else { "succeeded" };
            let text = format!(
                "The tool ran and {ended}, but its output was lost when the turn was interrupted."
            );
            output = ToolOutput { error: output.error, ..ToolOutput::new(text) };
        }
        output.bound(started.max_output);
        // If either fails, so will the result or the next flush, which report it.
        session.append(LogEvent::ToolOutcome(output.into_outcome(started.call.id().clone()))).ok();
        self.flush_soon();
    }

    /// The flush starts when it is first polled, so one write also serves the next call's dispatch.
    fn flush_soon(&mut self) {
        let session = self.turn.agent.session().clone();
        self.tasks.push(Box::pin(async move { session.flush().map(|_| Progress::Flushed).await }));
    }

    fn handle(&mut self, progress: Progress) -> Result<(), Failure> {
        match progress {
            Progress::Admitted(tool, lease) => {
                let position = self.results.len() + self.started.len() - 1;
                let call = self.started[self.started.len() - 1].call.clone();
                let body = pipeline::execute(call, tool, lease);
                self.tasks.push(Box::pin(body.map(move |output| Progress::Ran(position, output))));
                (self.admitting, self.running) = (false, self.running + 1);
            }
            Progress::Refused(output) => self.refuse(output),
            Progress::StoreFailed(failure) => {
                let message = "The call did not run, because the session could not be stored.";
                self.refuse(ToolOutput::error(ErrorCode::ToolNotStarted, message));
                self.failure = Some(failure);
            }
            Progress::Ran(position, output) => {
                let index = position - self.results.len();
                self.running -= 1;
                self.started[index].unsaved = true;
                if index > 0 {
                    self.save_outcome(index, output.clone());
                }
                self.started[index].output = Some(output);
            }
            Progress::Reviewed(output) => {
                self.committing = false;
                self.commit(output)?;
            }
            Progress::Flushed => {}
        }
        Ok(())
    }

    fn refuse(&mut self, output: ToolOutput) {
        self.admitting = false;
        if let Some(last) = self.started.back_mut() {
            last.output = Some(output);
        }
    }
}

/// Gets a call past the policies and, unless it is read-only, makes its dispatch durable.
async fn admit(call: Call, tool: Registered<Tool>, lease: Lease) -> Progress {
    let checks = async {
        pipeline::authorise(&call).await.map_err(Progress::Refused)?;
        if !tool.read_only {
            let flushed = call.agent().session().flush().await;
            flushed.map_err(|error| Progress::StoreFailed(error.into()))?;
        }
        Ok(())
    };
    match call.cancellation().until_cancelled(checks).await {
        Some(Ok(())) => Progress::Admitted(tool, lease),
        Some(Err(stopped)) => stopped,
        None => Progress::Refused(pipeline::not_dispatched()),
    }
}
