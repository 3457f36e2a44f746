//! A script's function as a tool.

use std::pin::pin;
use std::time::Duration;

use dsh_core::code::Message;
use dsh_core::prelude::{Call, Result, Tool, ToolOutput, json};
use dsh_core::session::{ErrorCode, Failure};
use dsh_core::tool::IntoToolOutput;
use futures_util::future::{Either, pending, select};
use serde_json::Value;
use serde_json::value::RawValue;

use super::actor::{Handle, Invocation};
use super::contracts::{CallInfo, ToolSpec};
use crate::bridge::{Bridge, now};

/// A tool of an agent's own plugin can act only through other tools, so it is contained, and its word is not needed.
pub(super) fn make(spec: ToolSpec, script: Handle, is_trusted: bool) -> Tool {
    let ToolSpec { name, description, parameters, uses, read_only, timeout_seconds } = spec;
    let none = json!({ "type": "object", "properties": {}, "additionalProperties": false });
    let is_resumable = !uses.is_empty();
    let run = move |_: Value, call: Call| run(script, call, uses);
    let tool = Tool::from_schema(name, description, parameters.map_or(none, Value::Object), run);
    let tool = tool.timeout(Duration::from_secs(timeout_seconds.unwrap_or(600).into()));
    let tool = if is_resumable { tool.resumable() } else { tool };
    match (is_trusted, read_only && !is_resumable) {
        (_, true) => tool.read_only(),
        (true, false) if !read_only => tool,
        (_, false) => tool.contained(),
    }
}

async fn run(script: Handle, call: Call, uses: Vec<String>) -> Result<ToolOutput> {
    let mut bridge = (!uses.is_empty()).then(|| Bridge::new(&call, &uses)).transpose()?;
    let time = match bridge {
        Some(_) => Some(call.memo("start", async { Ok(now(&script.ctx)) }).await?),
        None => None,
    };
    let invocation =
        script.begin(&format!("tool {}", call.name()), json!(CallInfo::from(&call)), time);
    let ended = call
        .cancellation()
        .until_cancelled(drive(&script, &call, invocation, bridge.as_mut()))
        .await;
    let output = match ended
        .unwrap_or_else(|| Err(Failure::new(ErrorCode::Aborted, "The script was cancelled.")))
    {
        Ok(json) if json.is_empty() => ToolOutput::new("Done."),
        Ok(json) => RawValue::from_string(json)?.into_output()?,
        Err(failure) => failure.into(),
    };
    Ok(match bridge {
        Some(bridge) => bridge.finish(output).await,
        None => output,
    })
}

/// What the function returns, once the calls that it has begun have ended.
async fn drive(
    script: &Handle,
    call: &Call,
    mut invocation: Invocation,
    mut bridge: Option<&mut Bridge>,
) -> Result<String, Failure> {
    let mut returned = None;
    loop {
        let has_calls = bridge.as_ref().is_some_and(|it| it.calls.has_calls());
        if let Some(json) = returned.take_if(|_| !has_calls) {
            return Ok(json);
        }
        let next = {
            let result = async {
                if let Some(bridge) = &mut bridge
                    && let Some(next) = bridge.next().await.transpose()
                {
                    return next;
                }
                pending().await
            };
            match select(pin!(invocation.next()), pin!(result)).await {
                Either::Left((message, _)) => Either::Left(message),
                Either::Right((result, _)) => Either::Right(result?),
            }
        };
        match next {
            Either::Right((reply, time)) => invocation.deliver(reply, Some(time)),
            Either::Left(Message::Call { id, name, argument }) if name.is_empty() => {
                let work = script.use_service(&argument);
                let result = match &mut bridge {
                    Some(bridge) => {
                        bridge
                            .calls
                            .beside(
                                call.memo(format!("{argument:.200}"), async { Ok(work.await?) }),
                            )
                            .await
                    }
                    None => work.await,
                };
                invocation.deliver(Message::Reply { id, result }, None);
            }
            Either::Left(Message::Call { id, name, argument }) => match &mut bridge {
                Some(bridge) => bridge.start(id, name, argument)?,
                None => {
                    let why =
                        format!("This tool must name `{name:.100}` in its `uses` to call it.");
                    invocation.deliver(
                        Message::Reply {
                            id,
                            result: Err(Failure::new(ErrorCode::UnknownTool, why)),
                        },
                        None,
                    );
                }
            },
            Either::Left(Message::Reply { result, .. }) => returned = Some(result?),
            Either::Left(Message::Stopped(failure)) => return Err(failure),
            Either::Left(_) => {}
        }
    }
}
