//! The turns that no one here has asked for: a goal's rounds, and those that a reminder or a subagent starts.

use std::time::Duration;

use dsh_core::agent::Status;
use dsh_core::prelude::*;
use dsh_core::session::event::TurnStart;
use dsh_core::session::{Log, LogEvent};
use dsh_tools::subagents::is_awaited;

const LOOK_AGAIN: Duration = Duration::from_millis(100);

/// The number of the last turn that was shown.
pub(crate) struct Shown(u32);

fn starts(log: &Log) -> impl Iterator<Item = &TurnStart> {
    log.records().rev().filter_map(|record| match &record.event {
        LogEvent::TurnStart(start) => Some(start),
        _ => None,
    })
}

impl Shown {
    pub(crate) fn so_far(agent: &LocalAgent) -> Self {
        Self(agent.session().read(|log| log.position().turn))
    }

    pub(crate) fn note(&mut self, agent: &LocalAgent, run: &Run) {
        let own = agent
            .session()
            .read(|log| Some(starts(log).find(|it| it.prompt.as_ref() == Some(run.id()))?.turn));
        self.0 = self.0.max(own.unwrap_or(0));
    }

    /// The next, if it has begun.
    pub(crate) fn next(&mut self, agent: &LocalAgent) -> Option<Run> {
        let is_new = |log: &Log| log.position().turn > self.0;
        let start = agent.session().read(|log| {
            is_new(log).then(|| starts(log).find(|it| it.turn == self.0 + 1).cloned())?
        })?;
        self.0 = start.turn;
        Some(agent.attach(start.prompt?))
    }

    pub(crate) async fn wait(&mut self, agent: &LocalAgent) -> Run {
        loop {
            match self.next(agent) {
                Some(run) => return run,
                None => tokio::time::sleep(LOOK_AGAIN).await,
            }
        }
    }

    /// Like `wait`, but `None` once the agent is idle and no subagent owes it an answer.
    pub(crate) async fn wait_while_busy(&mut self, agent: &LocalAgent) -> Option<Run> {
        loop {
            let is_owed = is_awaited(agent);
            let is_running = agent.status().await.is_ok_and(|it| it == Status::Running);
            match self.next(agent) {
                None if is_running => drop(tokio::time::timeout(LOOK_AGAIN, agent.idle()).await),
                None if is_owed => tokio::time::sleep(LOOK_AGAIN).await,
                next => return next,
            }
        }
    }
}
