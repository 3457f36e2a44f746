//! The stages of one call.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use cordis::{CancelToken, Interrupted, Lease, Registered};
use dsh_session::event::{Answer, AskKind, ToolReturned, ToolStart};
use dsh_session::{ErrorCode, Failure, LogError, LogEvent, OpenCall, ToolCall};
use futures_util::FutureExt;
use serde_json::Value;
use tracing::Instrument;

use super::signature::invalid_arguments;
use super::{Call, Execute, Finished, Guard, PostExecute, PreExecute, Tool, ToolOutput, Verdict};
use crate::trace;

/// How often a tool is entered again with nothing to show for it. It may be what kills the process.
const MAX_IDLE_STARTS: u32 = 3;

pub(super) fn read_arguments(call: &ToolCall) -> Result<Arc<Value>, Failure> {
    match serde_json::from_str(call.arguments_json()) {
        Ok(object @ Value::Object(_)) => Ok(Arc::new(object)),
        Ok(_) => Err(invalid_arguments("they must be a JSON object")),
        Err(error) => Err(invalid_arguments(format_args!("they are not JSON ({error})"))),
    }
}

/// To enter a tool again, both the build that dispatched the call and this one must have said that it is safe.
pub(super) fn may_enter(open: &OpenCall, repeatable: bool) -> bool {
    let safe = open.repeatable && repeatable && open.idle_starts < MAX_IDLE_STARTS;
    open.outcome.is_none() && (safe || !open.may_have_run())
}

pub(super) fn unknown_tool<'a>(name: &str, offered: impl Iterator<Item = &'a str>) -> ToolOutput {
    let names: Vec<_> = offered.filter(|offered| *offered != name).collect();
    let name: String = name.chars().take(100).collect();
    let message = format!("There is no tool {name:?}. The tools are: {names:?}.");
    ToolOutput::error(ErrorCode::UnknownTool, message)
}

pub(super) fn not_stored() -> ToolOutput {
    let message = "The call did not run, because the session could not be stored.";
    ToolOutput::error(ErrorCode::ToolNotStarted, message)
}

fn denied(reason: impl std::fmt::Display) -> ToolOutput {
    ToolOutput::error(ErrorCode::Denied, format!("The call was denied, and did not run: {reason}"))
}

pub(super) fn not_dispatched() -> ToolOutput {
    let message = "The call was cancelled before it started. It did not run.";
    ToolOutput::error(ErrorCode::AbortedBeforeDispatch, message)
}

pub(super) fn invalid_output(refused: &LogError) -> ToolOutput {
    let message = format!("The tool ran, but its output is invalid: {refused}");
    ToolOutput::error(ErrorCode::InvalidToolOutput, message)
}

/// Why a call doesn't run now.
pub(super) enum Stopped {
    /// With what the model is told.
    Refused(ToolOutput),
    /// It waits for an answer.
    Parked,
    StoreFailed(Failure),
}

impl From<ToolOutput> for Stopped {
    fn from(output: ToolOutput) -> Self {
        Self::Refused(output)
    }
}

impl From<Failure> for Stopped {
    fn from(failure: Failure) -> Self {
        Self::StoreFailed(failure)
    }
}

/// Gets a call past the policies and, unless it is read-only, makes its dispatch durable. `again` says
/// that its tool may have been entered before.
pub(super) async fn admit(call: &Call, tool: &Tool, again: bool) -> Result<(), Stopped> {
    let session = call.agent().session();
    let log_start = || {
        let start = LogEvent::ToolStart(ToolStart { call: call.id().clone() });
        session.append(start).map_err(Failure::from)
    };
    if again {
        // The call would get no further than the asks that it has open.
        let own = session.read(|log| log.open_call(call.id()).map(|open| open.asks.clone()));
        for (ask, _) in own.into_iter().flatten() {
            call.seek_answer(ask.kind, ask.text, ask.details).await?.ok_or(Stopped::Parked)?;
        }
        log_start()?;
    }
    let approved = authorise(call, tool).await?;
    if approved && !again {
        log_start()?;
    }
    if again || !call.is_read_only() {
        session.flush().await.map_err(Failure::from)?;
    }
    Ok(())
}

/// Asks the policies, a person if need be, and the guards. Returns whether a person approved.
async fn authorise(call: &Call, tool: &Tool) -> Result<bool, Stopped> {
    let (agent, ctx) = (call.agent(), call.agent().context());
    let epoch = agent.services().gate.epoch();
    let down = |error| denied(format_args!("a policy is down: {error}"));
    agent.check_policies().await.map_err(down)?;
    let verdicts = ctx.parallel(PreExecute(call.clone())).await;
    let mut verdicts =
        verdicts.map_err(|error| denied(format_args!("a policy failed: {error}")))?;
    for policy in &tool.policies {
        let mut verdict = policy(call.clone());
        let caught = poll_fn(|cx| cordis::Error::catch(|| Ok(verdict.poll_unpin(cx)))?).await;
        verdicts.push(caught.map_err(|error| denied(format_args!("its policy failed: {error}")))?);
    }
    // An ask that is logged binds, even if the policy that made it is gone.
    let mut asked = call.logged_ask(&AskKind::Approval).map(|(ask, _)| ask.text);
    let mut reasons = Vec::new();
    for verdict in verdicts {
        match verdict {
            Verdict::Allow => {}
            Verdict::Ask(reason) => reasons.push(reason),
            Verdict::Deny(reason) => return Err(denied(reason).into()),
        }
    }
    asked = asked.or_else(|| (!reasons.is_empty()).then(|| reasons.join("\n")));
    let needs_approval = asked.is_some();
    if let Some(reason) = asked {
        match Box::pin(call.seek_answer(AskKind::Approval, reason, Value::Null)).await? {
            Some(Answer::Approved { .. }) => {}
            Some(Answer::Rejected { reason, .. }) => {
                return Err(denied(format_args!("it was not approved: {reason}")).into());
            }
            _ => return Err(Stopped::Parked),
        }
    }
    // One that began to unload just now was not asked.
    agent.check_policies().await.map_err(down)?;
    match ctx.bail(&Guard(call.clone())) {
        Ok(None) if !agent.services().gate.stayed_open(epoch) => {
            Err(denied("the config changed while it was being checked; make it again").into())
        }
        Ok(None) => Ok(needs_approval),
        Ok(Some(reason)) => Err(denied(reason).into()),
        Err(error) => Err(denied(format_args!("a guard failed: {error}")).into()),
    }
}

/// Runs the body until it ends, or is cancelled or timed out and has had its grace. `None` if it waits
/// for the answer to a question.
pub(super) async fn execute(
    call: Call,
    tool: Registered<Tool>,
    lease: Lease,
) -> Option<ToolOutput> {
    let mut unfinished = CancelOnDrop(Some(call.cancellation()));
    let span = trace::call(&call);
    let output = call.until_parked(run_body(&call, tool, lease)).instrument(span.clone()).await?;
    trace::returned(&span, &call, &output);
    unfinished.0 = None;
    Some(output)
}

/// Dropping a body's future doesn't stop a blocking function, or a task that it started.
struct CancelOnDrop<'a>(Option<&'a CancelToken>);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(token) = self.0 {
            token.cancel();
        }
    }
}

async fn run_body(call: &Call, tool: Registered<Tool>, lease: Lease) -> ToolOutput {
    let (ctx, token) = (call.agent().context(), call.cancellation());
    let (own, body) = (call.clone(), tool.body.clone());
    // The terminal ignores the event, so a listener can't slip another call past the policies.
    let terminal = move |_| async move {
        // A listener may have held the call back until after a cancel or the timeout.
        if own.cancellation().is_cancelled() {
            return Ok(not_dispatched());
        }
        match lease.run(own.holding_services(async { body(own.clone()).await })).await {
            Ok(Some(output)) => Ok(output.unwrap_or_else(failed)),
            Ok(None) | Err(Interrupted::Unloaded) => {
                own.cancellation().cancel();
                Ok(abandoned(ErrorCode::Aborted, "was unloaded"))
            }
            Err(panic) => Ok(ToolOutput::error(ErrorCode::ToolFailed, format!("The tool {panic}"))),
        }
    };
    let mut running = pin!(
        ctx.waterfall(Execute(call.clone()), terminal).map(|output| output.unwrap_or_else(failed))
    );
    if token.is_cancelled() {
        return not_dispatched();
    }
    let in_time = match tool.timeout {
        Some(limit) => ctx.runtime().timeout(limit, token.until_cancelled(&mut running)).await,
        None => Some(token.until_cancelled(&mut running).await),
    };
    if let Some(Some(output)) = in_time {
        return output;
    }
    token.cancel();
    let late = if tool.read_only {
        running.now_or_never()
    } else {
        ctx.runtime().timeout(call.agent().limits().grace, running).await
    };
    match (tool.timeout.filter(|_| in_time.is_none()), late) {
        (None, Some(output)) => output,
        (None, None) => abandoned(ErrorCode::Aborted, "was cancelled"),
        (Some(limit), None) => {
            abandoned(ErrorCode::ToolTimeout, &format!("timed out after {limit:?}"))
        }
        (Some(limit), Some(mut output)) => {
            let notice = format!("The tool timed out after {limit:?}, and then returned:\n");
            output.content.insert(0, notice.into());
            ToolOutput {
                error: Some(ErrorCode::ToolTimeout),
                concludes: false,
                is_json: false,
                ..output
            }
        }
    }
}

fn failed(error: cordis::Error) -> ToolOutput {
    Failure::from_error(&error, ErrorCode::ToolFailed).into()
}

fn abandoned(code: ErrorCode, how: &str) -> ToolOutput {
    let advice = "It may have done part of its work, so check before you try it again.";
    ToolOutput::error(code, format!("The tool {how}. {advice}"))
}

/// Passes an output through the listeners that may change it.
pub(super) async fn post_execute(call: Call, output: ToolOutput) -> ToolOutput {
    let gate = &call.agent().services().gate;
    if !gate.is_used() {
        return review(call, output).await;
    }
    // A listener that redacts must not be missed because it was being swapped.
    loop {
        let epoch = gate.steady().await;
        let reviewed = Box::pin(review(call.clone(), output.clone())).await;
        if gate.stayed_open(epoch) {
            return reviewed;
        }
    }
}

async fn review(call: Call, output: ToolOutput) -> ToolOutput {
    let ctx = call.agent().context().clone();
    let changed = ctx.waterfall(PostExecute { call, output }, |event| async { Ok(event.output) });
    changed.await.unwrap_or_else(|error| {
        let message = format!("The call's output is withheld, because a policy failed: {error}");
        ToolOutput::error(ErrorCode::Denied, message)
    })
}

/// Adds the result to the history, and its context to the inbox.
pub(super) fn commit(call: Call, output: ToolOutput) -> Result<ToolReturned, Failure> {
    let record = call.agent().session().transact(|log| {
        log.commit_outcome(output.into_outcome(call.id().clone())).or_else(|refused| {
            log.commit_outcome(invalid_output(&refused).into_outcome(call.id().clone()))
        })
    })?;
    let LogEvent::ToolResult(result) = &record.event else {
        return Err(Failure::new(ErrorCode::Plugin, "the result was not logged"));
    };
    let finished = Finished { call, result: result.clone() };
    finished.agent().context().emit(&finished);
    Ok(finished.result)
}
