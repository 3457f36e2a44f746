//! Waiting in a call for a subagent's answer.

use dsh_core::agent::Cancel;
use dsh_core::cordis::{BoxFuture, Effect};
use dsh_core::prelude::*;
use dsh_core::session::event::CancelCause;
use dsh_core::session::{Appended, ErrorCode, Failure, LogEvent};

/// Makes a run's outcome into what the parent is told.
pub(super) fn read_text(run: Run) -> BoxFuture<'static, Result<String, Failure>> {
    Box::pin(async {
        let outcome = run.await?;
        let (code, why) = match &outcome.reason {
            EndReason::Completed if outcome.text().trim().is_empty() => {
                return Ok("[It gave no answer.]".into());
            }
            EndReason::Completed => return Ok(outcome.text()),
            EndReason::Waiting => (ErrorCode::Waiting, "is waiting".into()),
            EndReason::Cancelled { .. } | EndReason::Interrupted => {
                (ErrorCode::Cancelled, "was stopped".into())
            }
            EndReason::Limit { limit } => {
                (ErrorCode::ToolFailed, format!("reached its limit of {limit}"))
            }
            EndReason::Blocked { reason } => {
                (ErrorCode::Denied, format!("was refused its task: {reason}"))
            }
            _ => (ErrorCode::ToolFailed, "was cut off".into()),
        };
        let last = Some(outcome.text())
            .filter(|it| !it.is_empty())
            .map(|it| format!(" It last said:\n{it}"));
        Err(Failure::new(code, format!("The subagent {why}.{}", last.unwrap_or_default())))
    })
}

/// A call that parks is dropped.
struct Undo(Option<Effect>);

impl Drop for Undo {
    fn drop(&mut self) {
        self.0.take().map(|effect| effect.dispose());
    }
}

/// Sends `prompt`, which must have a key, and puts what `child` asks to the user of `call`.
pub(super) async fn see_through<T>(
    call: &Call,
    name: &str,
    child: &Agent,
    prompt: Prompt,
    read: impl Fn(Run) -> BoxFuture<'static, Result<T, Failure>>,
) -> Result<T> {
    let (own, label) = (call.clone(), name.to_owned());
    let _progress = Undo(child.local().map(|child| {
        child.context().on(move |it: &Appended| {
            if let LogEvent::ToolCall(it) = &it.record.event {
                own.progress(format!("{label}: {:.100} {:.200}", it.call.name, it.call.arguments));
            }
        })
    }));
    let work = async {
        let mut answered = None;
        loop {
            let waiting = match call.wait_for(read(child.run(prompt.clone()))).await? {
                Err(failure) if failure.code == ErrorCode::Waiting => failure,
                ended => return ended,
            };
            let ask = child.asks().await?.into_iter().next();
            let Some(ask) =
                ask.filter(|it| answered.replace(it.id.clone()).as_ref() != Some(&it.id))
            else {
                return Err(waiting);
            };
            let answer = call.relay(name, &ask).await?;
            // That turn may be for an earlier prompt, so it is this one's outcome that counts.
            call.wait_for(read(child.answer(&ask.id, answer))).await?.ok();
        }
    };
    let ended = call.cancellation().until_cancelled(work).await;
    if let Some(ended) = ended {
        return Ok(ended?);
    }
    child.cancel_with(Cancel::by(CancelCause::Parent)).await?;
    child.idle().await?;
    Err(Failure::new(
        ErrorCode::Aborted,
        format!("{name} was cancelled. It may have done a part of its task."),
    )
    .into())
}
