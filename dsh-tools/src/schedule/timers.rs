//! Delivering reminders while their agents are open.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use dsh_core::agent::{Agents, PerAgent};
use dsh_core::cordis::Effect;
use dsh_core::prelude::*;
use dsh_core::session::SessionId;
use parking_lot::Mutex;

use super::state::{Schedule, ScheduleChanged};
use crate::context::tagged;

/// A sleep doesn't notice that the machine was suspended, or its clock set.
const LOOK_AGAIN: Duration = Duration::from_secs(30);
/// An agent that is opened only for a moment gets nothing.
const SOONEST: Duration = Duration::from_secs(1);

pub(super) fn now(ctx: &Context) -> u64 {
    ctx.runtime().now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

#[derive(Clone)]
pub(super) struct Timers {
    agents: Arc<Agents>,
    tasks: PerAgent<(Context, Mutex<Option<Effect>>)>,
}

impl Timers {
    pub(super) fn new(ctx: &Context, agents: Arc<Agents>) -> Self {
        Self { agents, tasks: PerAgent::new(ctx, "reminders") }
    }

    pub(super) fn set(&self, agent: &LocalAgent) {
        if agent.parent().is_none()
            && super::is_pending(agent)
            && let Ok(own) =
                self.tasks.get_or_insert_with(agent, |ctx| (ctx.clone(), Mutex::default()))
        {
            let task =
                own.0.spawn(keep_time(own.0.clone(), self.agents.clone(), agent.id().clone()));
            let earlier = own.1.lock().replace(task.label("wait for a reminder"));
            earlier.map(|task| task.dispose());
        }
    }
}

/// It has only the agent's id, since a handle would keep that open for good.
async fn keep_time(ctx: Context, agents: Arc<Agents>, id: SessionId) {
    let mut wait = SOONEST;
    loop {
        ctx.runtime().sleep(wait).await;
        let Some(agent) = agents.get(&id).and_then(|it| it.local()) else { return };
        wait = match deliver(&agent).await {
            Ok(Some(next)) => Duration::from_millis(next.saturating_sub(now(&ctx))).min(LOOK_AGAIN),
            Ok(None) => return,
            Err(error) => {
                ctx.report(format!("a reminder of `{id}` will be late: {error}"));
                LOOK_AGAIN
            }
        };
    }
}

/// Returns when the next is due.
async fn deliver(agent: &LocalAgent) -> Result<Option<u64>> {
    loop {
        let next = agent
            .session()
            .project(|it: &Schedule| it.open.iter().min_by_key(|(due, _)| *due).cloned());
        let Some((due, reminder)) = next else { return Ok(None) };
        if due > now(agent.context()) {
            return Ok(Some(due));
        }
        let source = format!("schedule:{}", reminder.id);
        // They must not pile up behind a turn that waits.
        if agent.inbox().await?.iter().all(|it| !it.message.is_context_from(&source)) {
            let text = format!(
                "A reminder that you set is due.\n{}",
                tagged("reminder", &reminder.id, &reminder.prompt)
            );
            let prompt =
                Prompt::new(Message::context(&source, text)).key(format!("{source}@{due}"));
            agent.follow_up(prompt.with_values(reminder.values)).await?;
        }
        agent.record(&ScheduleChanged::Delivered(reminder.id)).await?;
    }
}
