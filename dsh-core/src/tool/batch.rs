//! Scheduling the calls of one reply.
//!
//! Calls are admitted one by one in the model's order, their bodies may overlap, and their results
//! are committed one by one in that order again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cordis::{BoxFuture, Lease, Registered};
use dsh_session::event::{ToolDispatch, ToolOutcome, ToolReturned};
use dsh_session::{Failure, LogEvent, OpenCall, ToolSchema};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use serde_json::Value;

use super::pipeline::Stopped;
use super::{Call, PostExecute, Tool, ToolOutput, pipeline};
use crate::agent::gate::Pass;
use crate::turn::TurnState;

pub(crate) const OUTPUT_LOST: &str = "but its output was lost when the turn was interrupted.";

/// Which of the open calls may run. Logged outcomes are committed in any case.
#[derive(Clone, Copy)]
pub(crate) enum Mode<'a> {
    /// Those of these tools.
    Run(&'a [Arc<ToolSchema>]),
    /// Those that an earlier run of the loop dispatched.
    Settle,
    /// None.
    Close,
}

/// Runs the open calls of the log, and returns their results. `None` if one waits for an answer; those
/// that had started have then finished.
pub(crate) async fn run(
    turn: &Arc<TurnState>,
    mode: Mode<'_>,
) -> Result<Option<Vec<ToolReturned>>, Failure> {
    let open: Vec<_> = turn.agent.session().read(|log| log.open_calls().cloned().collect());
    if open.is_empty() {
        return Ok(Some(Vec::new()));
    }
    let _busy = Busy::mark(&turn.in_tools);
    let mut batch = Batch {
        turn,
        mode,
        results: Vec::with_capacity(open.len()),
        waiting: open.into_iter().map(Waiting::new).collect(),
        started: VecDeque::new(),
        tasks: FuturesUnordered::new(),
        admitting: false,
        committing: false,
        running: 0,
        parked: false,
        failure: None,
    };
    loop {
        batch.admit_next()?;
        batch.commit_next()?;
        match batch.tasks.next().await {
            Some(progress) => batch.handle(progress)?,
            None if batch.waiting.is_empty() && batch.started.is_empty() => break,
            None if batch.parked => break,
            None => drop(turn.token.until_cancelled(turn.agent.services().gate.pass()).await),
        }
    }
    if batch.parked {
        Box::pin(batch.keep_finished()).await?;
    }
    batch.failure.map_or(Ok((!batch.parked).then_some(batch.results)), Err)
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
        Self { arguments: pipeline::read_arguments(&open.call), open }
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
    /// The log has `output`, as it is.
    logged: bool,
    /// `output` has been through `tools/post-execute`.
    reviewed: bool,
    /// What the model is told if the call, which may have run before, is not entered again.
    if_refused: Option<ToolOutput>,
    _pass: Option<Pass>,
}

enum Progress {
    Admitted(Registered<Tool>, Lease),
    Stopped(Stopped),
    /// With the call's position in the batch, and no output if it waits for an answer.
    Ran(usize, Option<ToolOutput>),
    Reviewed(ToolOutput),
    Flushed,
}

struct Batch<'a> {
    turn: &'a Arc<TurnState>,
    mode: Mode<'a>,
    waiting: VecDeque<Waiting>,
    started: VecDeque<Started>,
    results: Vec<ToolReturned>,
    tasks: FuturesUnordered<BoxFuture<'static, Progress>>,
    /// The last of `started` is with the policies.
    admitting: bool,
    /// The first of `started` is in `tools/post-execute`.
    committing: bool,
    running: usize,
    /// Once either is set, no further call starts.
    parked: bool,
    failure: Option<Failure>,
}

impl Batch<'_> {
    fn admit_next(&mut self) -> Result<(), Failure> {
        let full = self.running >= self.turn.agent.limits().parallel_calls.max(1);
        if self.admitting
            || self.parked
            || full
            || self.started.back().is_some_and(|last| last.exclusive)
        {
            return Ok(());
        }
        let pass = self.turn.agent.services().gate.try_pass();
        if pass.is_none() && !self.turn.token.is_cancelled() {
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
        let repeatable = tool.as_ref().is_some_and(|tool| tool.repeatable);
        let (again, runs) = (open.may_have_run(), self.may_run(&open, repeatable));
        let abandoned = (again || !runs).then(|| {
            ToolOutput::from_outcome(self.turn.agent.session().read(|log| log.abandoned(&open)))
        });
        if runs && !open.dispatched {
            let dispatch = ToolDispatch { call: open.call.clone(), repeatable };
            self.turn.agent.session().append(LogEvent::ToolCall(dispatch))?;
        }
        let mut started = Started {
            exclusive,
            max_output: tool.as_ref().filter(|_| runs).map_or(usize::MAX, |tool| tool.max_output),
            output: None,
            unsaved: false,
            logged: open.outcome.is_some(),
            reviewed: open.outcome.as_ref().is_some_and(|outcome| outcome.reviewed),
            if_refused: abandoned,
            _pass: pass,
            call: Call::new(
                self.turn,
                None,
                open,
                arguments.clone().unwrap_or_default(),
                tool.as_deref(),
            ),
        };
        let leased = tool.and_then(|tool| Some((tool.lease()?, tool)));
        match (leased, arguments) {
            _ if !runs || self.turn.token.is_cancelled() => {
                started.refuse(pipeline::not_dispatched())
            }
            (None, _) => started.refuse(self.unknown_tool(started.call.name())),
            (_, Err(invalid)) => started.refuse(invalid.into()),
            (Some((lease, tool)), Ok(_)) => {
                self.admitting = true;
                self.tasks.push(Box::pin(admit(started.call.clone(), again, tool, lease)));
            }
        }
        self.started.push_back(started);
        Ok(())
    }

    fn find_tool(&self, name: &str) -> Option<Registered<Tool>> {
        let offered = match self.mode {
            Mode::Run(offered) => offered.iter().any(|tool| tool.name == name),
            // Only a call that was repeatable or has asked can run here, and so its tool was offered.
            Mode::Settle => true,
            Mode::Close => false,
        };
        let agent = &self.turn.agent;
        offered.then(|| agent.services().tools.find(agent.context(), name))?
    }

    fn is_parallel(&self, tool: Option<&Registered<Tool>>) -> bool {
        let arguments = self.waiting.front().and_then(|next| next.arguments.as_ref().ok());
        tool.zip(arguments).is_some_and(|(tool, arguments)| tool.is_parallel(arguments))
    }

    fn may_run(&self, open: &OpenCall, repeatable: bool) -> bool {
        let wanted = match self.mode {
            Mode::Run(_) => true,
            Mode::Settle => open.dispatched,
            Mode::Close => false,
        };
        wanted && self.failure.is_none() && pipeline::may_enter(open, repeatable)
    }

    fn unknown_tool(&self, name: &str) -> ToolOutput {
        let offered = if let Mode::Run(offered) = self.mode { offered } else { &[] };
        pipeline::unknown_tool(name, offered.iter().map(|tool| tool.name.as_str()))
    }

    fn commit_next(&mut self) -> Result<(), Failure> {
        while !self.committing
            && let Some(first) = self.started.front_mut()
            && let Some(output) = first.output.take()
        {
            let kept = first.unsaved.then(|| output.clone());
            let mut review = Box::pin(first.review(output));
            match (&mut review).now_or_never() {
                Some(output) => self.commit(output)?,
                None => {
                    self.committing = true;
                    self.tasks.push(Box::pin(review.map(Progress::Reviewed)));
                    kept.into_iter().for_each(|mut output| self.save_outcome(0, &mut output));
                }
            }
            self.admit_next()?;
        }
        Ok(())
    }

    fn commit(&mut self, mut output: ToolOutput) -> Result<(), Failure> {
        if let Some(Started { call, max_output, unsaved, .. }) = self.started.pop_front() {
            output.spill(call.agent().session(), call.id(), max_output);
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
    fn save_outcome(&mut self, index: usize, output: &mut ToolOutput) {
        let (started, session) = (&mut self.started[index], self.turn.agent.session());
        let id = started.call.id().clone();
        started.unsaved = false;
        let saved = if !started.has_reviewers() {
            output.spill(session, &id, std::mem::replace(&mut started.max_output, usize::MAX));
            output.clone()
        } else if started.call.is_read_only() {
            return;
        } else {
            // Such a listener may be there to redact, so nothing that it hasn't seen is stored.
            let ended = if output.error.is_some() { "failed" } else { "succeeded" };
            let text = format!("The tool ran and {ended}, {OUTPUT_LOST}");
            ToolOutput { error: output.error.clone(), ..ToolOutput::new(text) }
        };
        // If either fails, so will the result or the next flush, which report it.
        let logged = session.append(LogEvent::ToolOutcome(saved.into_outcome(id).into()));
        started.logged = logged.is_ok() && !started.has_reviewers();
        self.flush_soon();
    }

    /// Logs the output of the calls that finished behind one that parks, with the policies' changes.
    async fn keep_finished(&mut self) -> Result<(), Failure> {
        for mut started in std::mem::take(&mut self.started) {
            let Some(output) = started.output.take().filter(|_| !started.logged) else { continue };
            let (session, id) = (self.turn.agent.session(), started.call.id());
            let mut output = started.review(output).await;
            output.spill(session, id, started.max_output);
            let log = |output: ToolOutput| {
                let outcome = ToolOutcome { reviewed: true, ..output.into_outcome(id.clone()) };
                session.append(LogEvent::ToolOutcome(outcome.into()))
            };
            log(output).or_else(|refused| log(pipeline::invalid_output(&refused)))?;
        }
        Ok(())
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
            Progress::Stopped(Stopped::Refused(output)) => self.refuse(output),
            Progress::Stopped(Stopped::Parked) => (self.admitting, self.parked) = (false, true),
            Progress::Stopped(Stopped::StoreFailed(failure)) => {
                self.refuse(pipeline::not_stored());
                self.failure = Some(failure);
            }
            Progress::Ran(_, None) => (self.running, self.parked) = (self.running - 1, true),
            Progress::Ran(position, Some(mut output)) => {
                let index = position - self.results.len();
                self.running -= 1;
                self.started[index].unsaved = true;
                if index > 0 {
                    self.save_outcome(index, &mut output);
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
            last.refuse(output);
        }
    }
}

impl Started {
    fn refuse(&mut self, output: ToolOutput) {
        self.output = Some(self.if_refused.take().unwrap_or(output));
    }

    fn has_reviewers(&self) -> bool {
        let (agent, gate) = (self.call.agent(), &self.call.agent().services().gate);
        let epoch = gate.epoch();
        // One that is being swapped counts.
        agent.context().has_listeners::<PostExecute>() || !gate.stayed_open(epoch)
    }

    fn review(&self, output: ToolOutput) -> impl Future<Output = ToolOutput> + use<> {
        let (call, reviewed) = (self.call.clone(), self.reviewed);
        async move { if reviewed { output } else { pipeline::post_execute(call, output).await } }
    }
}

async fn admit(call: Call, again: bool, tool: Registered<Tool>, lease: Lease) -> Progress {
    match call.cancellation().until_cancelled(pipeline::admit(&call, &tool, again)).await {
        Some(Ok(())) => Progress::Admitted(tool, lease),
        Some(Err(stopped)) => Progress::Stopped(stopped),
        None => Progress::Stopped(pipeline::not_dispatched().into()),
    }
}
