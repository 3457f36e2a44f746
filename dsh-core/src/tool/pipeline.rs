//! The stages of one call.

use std::pin::pin;
use std::sync::Arc;

use cordis::{CancelToken, Interrupted, Lease, Registered};
use dsh_session::event::{InboxAdded, Queue, ToolReturned};
use dsh_session::{ErrorCode, Failure, LogEvent};
use futures_util::FutureExt;

use super::{Call, Execute, Finished, Guard, PostExecute, PreExecute, Tool, ToolOutput, Verdict};

fn denied(reason: impl std::fmt::Display) -> ToolOutput {
    ToolOutput::error(ErrorCode::Denied, format!("The call was denied, and did not run: {reason}"))
}

pub(super) fn not_dispatched() -> ToolOutput {
    let message = "The call was cancelled before it started. It did not run.";
    ToolOutput::error(ErrorCode::AbortedBeforeDispatch, message)
}

/// Asks the policies and the guards. An error is the output of a call that may not run.
pub(super) async fn authorise(call: &Call) -> Result<(), ToolOutput> {
    let (agent, ctx) = (call.agent(), call.agent().context());
    let down = |error| denied(format_args!("a policy is down: {error}"));
    agent.check_policies().await.map_err(down)?;
    let verdicts = ctx.parallel(PreExecute(call.clone())).await;
    let verdicts = verdicts.map_err(|error| denied(format_args!("a policy failed: {error}")))?;
    let mut asked = None;
    for verdict in verdicts {
        match verdict {
            Verdict::Allow => {}
            Verdict::Ask(reason) => asked = asked.or(Some(reason)),
            Verdict::Deny(reason) => return Err(denied(reason)),
        }
    }
    if let Some(reason) = asked {
        return Err(denied(format_args!(
            "it needs approval, and there is no one to ask ({reason})"
        )));
    }
    // One that began to unload just now was not asked.
    agent.check_policies().await.map_err(down)?;
    match ctx.bail(&Guard(call.clone())) {
        Ok(None) => Ok(()),
        Ok(Some(reason)) => Err(denied(reason)),
        Err(error) => Err(denied(format_args!("a guard failed: {error}"))),
    }
}

/// Runs the body until it ends, or is cancelled or timed out and has had its grace.
pub(super) async fn execute(call: Call, tool: Registered<Tool>, lease: Lease) -> ToolOutput {
    let mut unfinished = CancelOnDrop(Some(call.cancellation()));
    let output = run_body(&call, tool, lease).await;
    unfinished.0 = None;
    output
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
            ToolOutput { error: Some(ErrorCode::ToolTimeout), concludes: false, ..output }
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
    let ctx = call.agent().context().clone();
    let changed = ctx.waterfall(PostExecute { call, output }, |event| async { Ok(event.output) });
    changed.await.unwrap_or_else(|error| {
        let message = format!("The call's output is withheld, because a policy failed: {error}");
        ToolOutput::error(ErrorCode::Denied, message)
    })
}

/// Adds the result to the history, and its context to the inbox.
pub(super) fn commit(call: Call, mut output: ToolOutput) -> Result<ToolReturned, Failure> {
    let session = call.agent().session();
    let context = std::mem::take(&mut output.context);
    let result = ToolReturned::from(output.into_outcome(call.id().clone()));
    let record = session.transact(|log| {
        let added = context.into_iter().try_for_each(|message| {
            let (message, values) = (Arc::new(message), Arc::default());
            let added = InboxAdded { queue: Queue::NextStep, wakes: false, message, values };
            log.append(LogEvent::InboxAdded(added)).map(drop)
        });
        added.and_then(|()| log.append(LogEvent::ToolResult(result))).or_else(|refused| {
            let message = format!("The tool ran, but its output is invalid: {refused}");
            let output = ToolOutput::error(ErrorCode::InvalidToolOutput, message);
            log.append(LogEvent::ToolResult(output.into_outcome(call.id().clone()).into()))
        })
    })?;
    let LogEvent::ToolResult(result) = &record.event else {
        return Err(Failure::new(ErrorCode::Plugin, "the result was not logged"));
    };
    let finished = Finished { call, result: result.clone() };
    finished.agent().context().emit(&finished);
    Ok(finished.result)
}
