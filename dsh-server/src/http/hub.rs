//! The server's sessions, and the agents that it keeps open for them.

use std::collections::HashMap;
use std::sync::{Arc, Once};
use std::time::Duration;

use dsh_core::agent::{Agents, Status, StatusChanged};
use dsh_core::jobs::Jobs;
use dsh_core::prelude::*;
use dsh_core::session::store::{Filter, SessionInfo, StoreError};
use dsh_core::session::{
    CustomEvent, Log, LogEvent, SessionHeader, SessionId, SessionState, Sessions, Source,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::digest::Digests;
use super::feed::Streams;
use super::problem::Problem;
use super::{ANY, Caller, Server};

/// What the key of each prompt that comes over HTTP begins with.
pub(super) const KEY_PREFIX: &str = "http:";

/// `server/input`: the input before this came from a slash command over HTTP, so its turn goes on after a restart.
#[derive(Serialize, Deserialize)]
pub(super) struct ServedInput {}

impl CustomEvent for ServedInput {
    const TYPE: &'static str = "server/input";
}

#[cordis::service(name = "server")]
pub(super) struct Hub {
    pub(super) ctx: Context,
    pub(super) config: Server,
    pub(super) agents: Arc<Agents>,
    pub(super) sessions: Arc<Sessions>,
    pub(super) digests: Digests,
    pub(super) streams: Streams,
    taken_up: Once,
    /// Each with when it was last used.
    kept: Mutex<HashMap<SessionId, (Agent, Duration)>>,
}

pub(super) fn allows(list: &[String], name: &str) -> bool {
    list.iter().any(|it| it == ANY || it == name)
}

/// Its jobs and reminders would end with it.
async fn has_work(agent: &Agent) -> bool {
    let is_awaited = |it: LocalAgent| {
        let jobs = it.context().get::<Jobs>().map(|jobs| jobs.list(&it)).unwrap_or_default();
        jobs.iter().any(|job| job.ending().is_none()) || dsh_tools::schedule::is_pending(&it)
    };
    agent.status().await.is_ok_and(|it| it == Status::Running)
        || agent.local().is_some_and(is_awaited)
}

/// Whether the server was at work on it. A fork that no one has gone on with only has its source's open turn.
fn was_served(log: &Log) -> bool {
    let own = Prompt::id_for(KEY_PREFIX);
    let latest = log.records().rev().find_map(|record| match &record.event {
        LogEvent::InboxAdded(it) if it.message.source == Source::User => {
            Some(it.message.id.as_str().starts_with(own.as_str()))
        }
        event => event.decode::<ServedInput>().map(|_| true),
    });
    latest == Some(true)
        && log
            .records_from(log.header().shared_len())
            .any(|it| !matches!(it.event, LogEvent::ToolResult(_)))
}

impl Hub {
    pub(super) fn start(
        ctx: &Context,
        config: Server,
        idle: Duration,
        agents: Arc<Agents>,
        sessions: Arc<Sessions>,
    ) -> Arc<Self> {
        let (digests, streams) = (Digests::new(ctx, sessions.clone()), Streams::new(ctx));
        let hub = Arc::new(Self {
            ctx: ctx.clone(),
            config,
            agents,
            sessions,
            digests,
            streams,
            taken_up: Once::new(),
            kept: Mutex::default(),
        });
        let own = hub.clone();
        ctx.defer(move || drop(std::mem::take(&mut *own.kept.lock())));
        let own = hub.clone();
        ctx.on(move |it: &StatusChanged| {
            own.kept
                .lock()
                .get_mut(it.agent.id())
                .into_iter()
                .for_each(|(_, used)| *used = own.ctx.runtime().elapsed());
        });
        let own = hub.clone();
        ctx.interval((idle / 4).max(Duration::from_millis(10)), move || async move {
            own.unload(idle).await
        });
        hub
    }

    /// The presets that callers may use, the default first.
    pub(super) fn presets(&self) -> Vec<String> {
        let (listed, mut mounted) = (&self.config.presets, self.agents.preset_names());
        mounted.retain(|it| allows(listed, it));
        mounted.sort_by_key(|name| listed.iter().position(|it| it == name).unwrap_or(usize::MAX));
        mounted
    }

    fn has(&self, header: &SessionHeader) -> bool {
        let is_served = header
            .preset
            .as_ref()
            .map_or(header.subagent.is_some(), |it| allows(&self.config.presets, it));
        is_served && (header.params == self.config.params || header.params.is_null())
    }

    pub(super) fn shows(&self, header: &SessionHeader, caller: &Caller) -> bool {
        header.owner == caller.owner && self.has(header)
    }

    /// Another's session looks like one that doesn't exist.
    pub(super) async fn find(&self, id: &str, caller: &Caller) -> Result<SessionInfo, Problem> {
        let missing = || Problem::not_found("session");
        let info = self.sessions.info(&self.ctx, &id.parse().map_err(|_| missing())?).await?;
        self.shows(&info.header, caller).then_some(info).ok_or_else(missing)
    }

    pub(super) async fn agent(&self, header: &SessionHeader) -> Result<Agent, Problem> {
        if header.subagent.is_some() {
            return Err(Problem::conflict(
                "a subagent works only inside its parent; send this to that",
            ));
        }
        let agent = match self.agents.get(&header.id) {
            Some(open) => open,
            None => self.agents.resume(&header.id).await?,
        };
        // The id may have gone to another's session since the caller was checked.
        (agent.header() == header)
            .then(|| self.keep(agent))
            .ok_or_else(|| Problem::not_found("session"))
    }

    pub(super) fn keep(&self, agent: Agent) -> Agent {
        let entry = (agent.clone(), self.ctx.runtime().elapsed());
        let replaced =
            (!self.ctx.is_stale()).then(|| self.kept.lock().insert(agent.id().clone(), entry));
        drop(replaced);
        agent
    }

    pub(super) fn forget(&self, is_gone: impl Fn(&SessionHeader) -> bool) {
        let gone =
            Vec::from_iter(self.kept.lock().extract_if(|_, (agent, _)| is_gone(agent.header())));
        drop(gone);
    }

    /// An agent closes by itself once nothing holds it, so this can't cut work short.
    async fn unload(&self, idle: Duration) {
        let is_old = |used: &Duration| self.ctx.runtime().elapsed().saturating_sub(*used) >= idle;
        let old = Vec::from_iter(
            self.kept
                .lock()
                .values()
                .filter(|(_, used)| is_old(used))
                .map(|(agent, _)| agent.clone()),
        );
        for agent in old {
            if !has_work(&agent).await {
                let mut kept = self.kept.lock();
                let gone = kept
                    .get(agent.id())
                    .is_some_and(|(_, used)| is_old(used))
                    .then(|| kept.remove(agent.id()));
                drop((kept, gone));
            }
        }
    }

    pub(super) fn take_up_once(self: Arc<Self>) {
        self.taken_up.call_once(|| {
            drop(self.ctx.spawn(self.clone().take_up()).label("go on with unfinished turns"))
        });
    }

    async fn take_up(self: Arc<Self>) -> Result<(), StoreError> {
        let mut after = None;
        loop {
            let page = self
                .sessions
                .list(&self.ctx, Filter::all().state(SessionState::Unfinished).after(after))
                .await?;
            for SessionInfo { header, .. } in page
                .sessions
                .iter()
                .filter(|it| self.has(&it.header) && it.header.subagent.is_none())
            {
                let go_on = async {
                    if was_served(&self.sessions.read(&self.ctx, &header.id).await?) {
                        drop(self.agent(header).await?.proceed().start().await?);
                    }
                    Ok::<_, Problem>(())
                };
                // A conflict means that another process has it.
                if let Err(Problem { cause: Some(cause), .. }) = go_on.await {
                    self.ctx.report(format!("the turn of `{}` can't go on: {cause}", header.id));
                }
            }
            after = page.next;
            if after.is_none() {
                return Ok(());
            }
        }
    }
}
