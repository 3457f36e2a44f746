//! Waiting beside an agent's turns for its subagents' answers.

use std::collections::HashSet;

use dsh_core::agent::PerAgent;
use dsh_core::prelude::*;
use dsh_core::session::event::Ask;
use dsh_core::session::{CallId, ErrorCode, Failure, SessionState, Sessions};
use dsh_core::subagent::Subagent;
use parking_lot::Mutex;

use super::foreground::read_text;
use super::tasks::{SOURCE, Settled, Task, Tasks, in_background, is_stopped};
use crate::context::tagged;

const MAX_NOTICE: usize = 50_000;

/// For each agent, the tasks that this process has taken up.
#[derive(Clone)]
pub(super) struct Watchers(PerAgent<(Context, Mutex<HashSet<CallId>>)>);

impl Watchers {
    pub(super) fn new(ctx: &Context) -> Self {
        Self(PerAgent::new(ctx, "subagents"))
    }

    pub(super) fn is_at_work(&self, agent: &LocalAgent) -> bool {
        self.0.get(agent).is_some_and(|own| !own.1.lock().is_empty())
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

#[derive(Event)]
#[event(name = "subagents/is-awaited", bail(()))]
pub(super) struct IsAwaited(pub(super) LocalAgent);

/// Whether this process is waiting for a subagent of `agent` in the background.
pub fn is_awaited(agent: &LocalAgent) -> bool {
    matches!(agent.context().bail(&IsAwaited(agent.clone())), Ok(Some(())))
}

/// What the subagents of `agent` wait for in the background, each with its task. The model has been told to put these to
/// the user; a host can do so itself, with [`answer`].
///
/// # Errors
/// If the store fails.
pub async fn asks(agent: &LocalAgent) -> Result<Vec<(Task, Ask)>> {
    let (ctx, mut all) = (agent.context(), Vec::new());
    let sessions = ctx.get::<Sessions>().ok_or("the harness has been shut down")?;
    for subagent in Subagent::all(agent) {
        let is_own = |it: &&Task| it.background && it.subagent == subagent.name();
        let tasks = agent
            .session()
            .project(|it: &Tasks| Vec::from_iter(it.all.iter().filter(is_own).cloned()));
        if tasks.is_empty()
            || !sessions
                .info(ctx, subagent.id())
                .await
                .is_ok_and(|it| it.state == SessionState::Waiting)
        {
            continue;
        }
        let log = sessions.read(ctx, subagent.id()).await?;
        let prompt =
            log.open_turn().and_then(|turn| Some(turn.prompt.as_ref()?.message.id.clone()));
        if let Some(task) = tasks.iter().find(|it| Some(Prompt::id_for(&it.call)) == prompt) {
            all.extend(log.asks().map(|ask| (task.clone(), ask.clone())));
        }
    }
    Ok(all)
}

/// Answers one of [`asks`]. The task goes on in the background once `agent` [proceeds](Agent::proceed), or has a turn.
///
/// # Errors
/// If it has been answered already, the answer is of the wrong kind, or the store fails.
pub async fn answer(agent: &LocalAgent, task: &Task, ask: &Ask, answer: Answer) -> Result<()> {
    let child = task.open(agent).await?;
    if !in_background(agent).contains(task) {
        agent.record(task).await?;
    }
    Ok(child.answer(&ask.id, answer).start().await.map(drop)?)
}

async fn watch(parent: &LocalAgent, task: &Task) -> Result<()> {
    let (name, child) = (&task.subagent, task.open(parent).await);
    let ended = match &child {
        Ok(child) if is_stopped(parent, task) => {
            let mut run = child.attach(Prompt::id_for(&task.call));
            run.cancel();
            read_text(run).await
        }
        Ok(child) => read_text(child.run(task.prompt())).await,
        Err(error) => Err(Failure::from_error(error, ErrorCode::ToolFailed)),
    };
    let mut key = format!("{SOURCE}/{}", task.call);
    let text = match &ended {
        Ok(answer) => match answer.char_indices().nth(MAX_NOTICE) {
            None => format!("A subagent has finished.\n{}", tagged("answer", name, answer)),
            Some(_) => {
                format!("{name} has finished. Its answer is long; get it with `wait_agent`.")
            }
        },
        Err(failure) if failure.code == ErrorCode::Waiting => {
            // With nothing asked, the harness is shutting down.
            let Some(ask) = child?.asks().await?.into_iter().next() else { return Ok(()) };
            key += &format!("/{}", ask.id);
            format!(
                "{name} needs the user's answer to go on. Call `wait_agent` now, which asks them."
            )
        }
        Err(failure) => format!("{name} did not finish. {failure}"),
    };
    if in_background(parent).iter().all(|it| it.call != task.call) {
        return Ok(());
    }
    let notice = Prompt::new(Message::context(SOURCE, text)).key(key);
    match ended {
        Err(failure) if failure.code == ErrorCode::Cancelled => parent.inject(notice).await?,
        _ if is_stopped(parent, task) => parent.inject(notice).await?,
        _ => parent.steer(notice.with_values(task.values.clone())).await?,
    };
    parent.record(&Settled { call: task.call.clone() }).await
}
