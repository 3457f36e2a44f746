//! The program as a model.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use dsh_core::agent::Agents;
use dsh_core::cordis::CancelToken;
use dsh_core::credentials::Credentials;
use dsh_core::model::{Chunk, ChunkStream, ModelAdapter};
use dsh_core::prelude::*;
use dsh_core::sandbox::{Sandbox, Workspace};
use dsh_core::session::event::Finish;
use dsh_core::session::{
    Appended, CustomEvent, ErrorCode, Failure, LogEvent, Request, RequestId, Role, SessionId,
    Source,
};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::link::{Event, Link, Stop, Task};
use super::{AcpAgent, PERMISSION};

const KEEP_ALIVE: Duration = Duration::from_secs(5);
const LOST: &str = "its program was lost in this turn, and may have done a part of the task; check, and then send it a message";

/// The programs that wait for permission, which may come after their subagent was closed.
pub(super) type Waiting = Arc<Mutex<HashMap<SessionId, (Link, oneshot::Sender<bool>)>>>;

/// `acp/prompted`: a subagent's program is about to get a prompt, which it must not get twice.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AcpPrompted {
    /// The program's own id for the session.
    pub session: String,
    /// How many messages the history had.
    pub messages: usize,
}

impl CustomEvent for AcpPrompted {
    const TYPE: &'static str = "acp/prompted";
}

#[derive(Clone)]
pub(super) struct Adapter {
    pub(super) program: AcpAgent,
    pub(super) parent: LocalAgent,
}

impl ModelAdapter for Adapter {
    fn stream(&self, request: Request) -> ChunkStream {
        let this = self.clone();
        let started = async move {
            let link = this
                .take_up(&request)
                .await
                .map_err(|error| Failure::from_error(&error, ErrorCode::Plugin))?;
            let state = Some((this, request.session().clone(), link));
            Ok::<_, Failure>(
                stream::unfold(state, async |state| {
                    let (this, id, link) = state?;
                    let (chunks, link) = this.next(&id, link).await;
                    Some((stream::iter(chunks), link.map(|link| (this, id, link))))
                })
                .flatten(),
            )
        };
        Box::pin(stream::once(started).try_flatten())
    }
}

impl Adapter {
    /// Answers the request for permission that is open, or else sends what is new as a prompt.
    async fn take_up(&self, request: &Request) -> Result<Link> {
        let (ctx, history) = (self.parent.context(), request.history());
        let child = ctx.get::<Agents>().and_then(|it| it.get(request.session())?.local());
        let child = child
            .filter(|_| matches!(request.id(), RequestId::Step(_)))
            .ok_or("a program takes no side requests")?;
        let known =
            history.len() - history.iter().rev().take_while(|it| it.role == Role::User).count();
        let new = || history.iter().skip(known);
        let waiting = self.program.waiting.lock().remove(request.session());
        if let Some(result) = new()
            .find_map(|it| it.tool_result())
            .filter(|_| new().all(|it| it.source != Source::User))
        {
            let (link, answer) = waiting.ok_or(LOST)?;
            return answer.send(!result.is_error).map(|()| link).map_err(|_| LOST.into());
        }
        drop(waiting);
        let last = child
            .session()
            .read(|log| log.records().rev().find_map(|it| it.event.decode::<AcpPrompted>()?.ok()));
        if last.as_ref().is_some_and(|it| it.messages == history.len()) {
            return Err(LOST.into());
        }

        let (workspace, mut command) =
            (Workspace::of(&self.parent).await?, self.program.command.clone());
        for (name, credential) in &self.program.secrets {
            let value = match ctx.get::<dyn Credentials>() {
                Some(credentials) => {
                    credentials.get(credential).await?.map(|it| it.expose().to_owned())
                }
                None => std::env::var(credential).ok(),
            };
            command = command
                .env(name, value.ok_or_else(|| format!("the credential {credential} is not set"))?);
        }
        let said = |it: &Arc<Message>| Some(it.text()).filter(|text| !text.is_empty());
        let line = |it: &Arc<Message>| {
            Some(format!("{}: {}", if it.role == Role::User { "User" } else { "You" }, said(it)?))
        };
        let task = Task {
            folder: workspace.root().into(),
            session: last.as_ref().map(|it| it.session.clone()),
            earlier: history.iter().take(known).filter_map(line).collect(),
            new: new().filter_map(said).collect(),
        };
        let (process, stop) = (workspace.spawn(command).await?, self.stop_for(&child));
        let (link, session, go) = Link::start(ctx, process, task, stop).await?;
        child.record(&AcpPrompted { session, messages: history.len() }).await?;
        go.send(()).ok();
        Ok(link)
    }

    /// The program must end with the subagent's turn, when its parent is cancelled, and when that one's sandbox narrows.
    /// All of those can happen while the subagent is closed.
    fn stop_for(&self, child: &LocalAgent) -> Stop {
        let rights = |agent: &LocalAgent| {
            agent.context().get::<Sandbox>().map(|it| (it.mode(agent), it.has_network(agent)))
        };
        let (token, at_start, root) =
            (CancelToken::new(), rights(&self.parent), self.parent.root());
        let (own, parent, child, ctx) =
            (token.clone(), self.parent.id().clone(), child.id().clone(), root.context().clone());
        let top = root.id().clone();
        let listener = root.context().on(move |Appended { session, record, .. }: &Appended| {
            let is_narrower = || {
                let now = ctx.get::<Agents>().and_then(|it| rights(&it.get(&parent)?.local()?));
                now.zip(at_start).is_some_and(|(now, then)| now.0 < then.0 || then.1 && !now.1)
            };
            let is_above = [&top, &parent].contains(&session.id());
            let must_stop = match &record.event {
                LogEvent::TurnStop(end) => {
                    *session.id() == child
                        || is_above && matches!(end.reason, EndReason::Cancelled { .. })
                }
                LogEvent::Custom(_) => is_above && is_narrower(),
                _ => false,
            };
            if must_stop {
                own.cancel();
            }
        });
        Stop { token, listener }
    }

    /// Gives the link back if the reply goes on.
    async fn next(
        &self,
        id: &SessionId,
        mut link: Link,
    ) -> (Vec<Result<Chunk, Failure>>, Option<Link>) {
        match self.parent.context().runtime().timeout(KEEP_ALIVE, link.next()).await {
            None => (vec![Ok(Chunk::KeepAlive)], Some(link)),
            Some(Event::Said(chunk)) => (vec![Ok(chunk)], Some(link)),
            Some(Event::Ended(end)) => (
                vec![end.map(Chunk::Finish).map_err(|why| Failure::new(ErrorCode::Plugin, why))],
                None,
            ),
            Some(Event::Asks(what, answer)) => {
                let mut waiting = self.program.waiting.lock();
                waiting.retain(|_, (_, answer)| !answer.is_closed());
                waiting.insert(id.clone(), (link, answer));
                let call = Chunk::ToolCall {
                    index: 0,
                    id: String::new(),
                    name: PERMISSION.into(),
                    arguments: what.to_string(),
                };
                (vec![Ok(call), Ok(Chunk::Finish(Finish::Stop))], None)
            }
        }
    }
}
