//! Waiting beside an agent's turns for its subagents' answers.

use std::collections::HashSet;

use dsh_core::agent::PerAgent;
use dsh_core::prelude::*;
use dsh_core::session::{CallId, ErrorCode, Failure};
use parking_lot::Mutex;

use super::foreground::read_text;
use super::tasks::{SOURCE, Settled, Task, in_background};
use crate::context::tagged;

const MAX_NOTICE: usize = 50_000;

/// For each agent, the tasks that this process has taken up.
#[derive(Clone)]
pub(super) struct Watchers(PerAgent<(Context, Mutex<HashSet<CallId>>)>);

impl Watchers {
    pub(super) fn new(ctx: &Context) -> Self {
        Self(PerAgent::new(ctx, "subagents"))
    }

    /// Takes up each task that is owed an answer, be it new or left by an earlier process.
    pub(super) fn catch_up(&self, agent: &LocalAgent) {
        for task in in_background(agent) {
            if let Ok(own) = self.0.get_or_insert_with(agent, |ctx| (ctx.clone(), Mutex::default()))
                && own.1.lock().insert(task.call.clone())
            {
                let (agent, ctx) = (agent.clone(), own.0.clone());
                let watching = async move {
                    let watched = watch(&agent, &task).await;
                    own.1.lock().remove(&task.call);
                    watched
                };
                ctx.spawn(watching).label("wait for a subagent");
            }
        }
    }
}

async fn watch(parent: &LocalAgent, task: &Task) -> Result<()> {
    let (name, child) = (&task.subagent, task.open(parent).await);
    let ended = match &child {
        Ok(child) => read_text(child.run(task.prompt())).await,
        Err(error) => Err(Failure::from_error(error, ErrorCode::ToolFailed)),
    };
    let text = match &ended {
        Ok(answer) => match answer.char_indices().nth(MAX_NOTICE) {
            None => format!("A subagent has finished.\n{}", tagged("answer", name, answer)),
            Some(_) => {
                format!("{name} has finished. Its answer is long; get it with `wait_agent`.")
            }
        },
        Err(failure) if failure.code == ErrorCode::Waiting => {
            // With nothing asked, the harness is shutting down.
            if child?.asks().await?.is_empty() {
                return Ok(());
            }
            format!(
                "{name} needs the user's answer to go on. Call `wait_agent` now, which asks them."
            )
        }
        Err(failure) => format!("{name} did not finish. {failure}"),
    };
    if in_background(parent).iter().all(|it| it.call != task.call) {
        return Ok(());
    }
    let notice = Prompt::new(Message::context(SOURCE, text)).key(format!("{SOURCE}/{}", task.call));
    match ended {
        Err(failure) if failure.code == ErrorCode::Cancelled => parent.inject(notice).await?,
        _ => parent.steer(notice.with_values(task.values.clone())).await?,
    };
    parent.record(&Settled { call: task.call.clone() }).await
}
