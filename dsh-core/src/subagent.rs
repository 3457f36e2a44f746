//! Agents that work inside another. `dsh-tools` has the tools by which a model starts them.
//!
//! A subagent's scope lies in its parent's. So it has its parent's world and tools, every policy of the parent binds
//! it, and it goes when the parent is disposed. Its sandbox is never wider than the parent's is at that moment, it
//! spends from the parent's budgets, and a cancel of the parent reaches it. Its session can be opened in no other way.
//!
//! ```
//! use dsh_core::prelude::*;
//! use dsh_core::subagent::{Fresh, Subagent};
//!
//! /// Asks another agent, which knows nothing of this conversation.
//! #[tool(resumable)]
//! async fn second_opinion(question: String, call: Call) -> Result<String> {
//!     let child = Subagent::of_call(&call, "opinion").await?.open(&Fresh).await?;
//!     // With the key, a call that is entered again after a crash finds the turn that it began.
//!     Ok(child.run(Prompt::new(question).key(call.id())).await?.text())
//! }
//! ```

use std::fmt;
use std::sync::Arc;

use cordis::{Context, Effect, KernelError, Registry, Result};
use dsh_session::{
    CallId, CustomEvent, Log, LogEvent, Projection, Record, SessionHeader, SessionId,
};
use serde::{Deserialize, Serialize};

use crate::agent::AgentBuilder;
use crate::tool::name::stable_hash;
use crate::{Agent, Call, LocalAgent, Preset};

/// How many parents may lie above a subagent.
pub const MAX_DEPTH: usize = 3;

/// One kind of subagent. [`Fresh`], [`Forked`] and any [`Preset`] are providers.
///
/// Test one with `testing::check_subagents`.
pub trait SubagentProvider: Send + Sync + 'static {
    /// Adds what makes this kind to `builder`, which describes an agent like `parent`. It is called each time that
    /// the subagent is opened, and must then add the same.
    fn describe(&self, parent: &LocalAgent, builder: AgentBuilder) -> AgentBuilder;
}

/// An agent like its parent, with an empty history.
#[derive(Debug, Clone, Copy)]
pub struct Fresh;

impl SubagentProvider for Fresh {
    fn describe(&self, _: &LocalAgent, builder: AgentBuilder) -> AgentBuilder {
        builder
    }
}

/// An agent like its parent, whose history begins with the parent's finished turns.
#[derive(Debug, Clone, Copy)]
pub struct Forked;

impl SubagentProvider for Forked {
    fn describe(&self, parent: &LocalAgent, builder: AgentBuilder) -> AgentBuilder {
        let is_end = |record: &&Arc<Record>| matches!(record.event, LogEvent::TurnEnd(_));
        match parent.session().read(|log| Some(log.records().rfind(is_end)?.seq)) {
            Some(end) => builder.fork_at(parent.id(), end),
            None => builder,
        }
    }
}

/// It need not be mounted. The subagent has the preset's own tools, and of its parent's only those that the preset
/// [allows](Preset::allow_tools). Without a model of its own it has the parent's, and without a loop the default one.
impl SubagentProvider for Preset {
    fn describe(&self, _: &LocalAgent, builder: AgentBuilder) -> AgentBuilder {
        builder.following(self)
    }
}

/// `subagent/started`: a call has given a subagent its name. Its session is made next.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SubagentStarted {
    /// Such as `agent-2`, or for that one's first `agent-2.1`.
    pub name: String,
    /// The call.
    pub call: CallId,
    /// What the call knows it by.
    pub key: String,
}

impl CustomEvent for SubagentStarted {
    const TYPE: &'static str = "subagent/started";
}

/// Each with its sequence number.
#[derive(Default)]
struct Started(Vec<(u64, SubagentStarted)>);

impl Projection for Started {
    fn apply(&mut self, record: &Record) {
        self.0.extend(record.event.decode().and_then(Result::ok).map(|it| (record.seq, it)));
    }
}

/// The id of the session of the subagent that `parent` calls `name`, whether or not there is one.
///
/// # Errors
/// If no subagent can have that name.
pub fn session_of(parent: &SessionHeader, name: &str) -> Result<SessionId> {
    let family = stable_hash(&format!("{}/{}", parent.id, parent.created_at));
    Ok(format!("{family:016x}-{name}").parse()?)
}

/// The sessions of the subagents that `log` has started. One is missing if its parent died before it was made.
pub fn sessions_of(log: &Log) -> Vec<SessionId> {
    let own = log.records_from(log.header().shared_len());
    let started = own.filter_map(|record| record.event.decode::<SubagentStarted>()?.ok());
    started.filter_map(|it| session_of(log.header(), &it.name).ok()).collect()
}

/// A subagent of an agent in this process, open or not.
#[derive(Debug, Clone)]
pub struct Subagent {
    parent: LocalAgent,
    name: String,
    id: SessionId,
}

impl Subagent {
    /// The one that `call` knows by `key`. The first time, it gets its name, durably.
    ///
    /// # Errors
    /// If it would have more than [`MAX_DEPTH`] parents, or the store fails.
    pub async fn of_call(call: &Call, key: &str) -> Result<Self> {
        let (parent, session) = (call.agent(), call.agent().session());
        if parent.header().depth >= MAX_DEPTH {
            return Err(
                format!("Subagents may lie only {MAX_DEPTH} deep. Do this task yourself.").into()
            );
        }
        let (known, count) = session.project(|Started(all)| {
            let own = all.iter().rfind(|(_, it)| it.call == *call.id() && it.key == key);
            (own.map(|(_, it)| it.name.clone()), all.len())
        });
        let name = match known {
            Some(name) => name,
            None => {
                let start = parent
                    .header()
                    .subagent
                    .as_ref()
                    .map_or("agent-".into(), |it| format!("{it}."));
                let (name, call, key) =
                    (format!("{start}{}", count + 1), call.id().clone(), key.into());
                session.append(LogEvent::custom(&SubagentStarted {
                    name: name.clone(),
                    call,
                    key,
                })?)?;
                name
            }
        };
        session.flush().await?;
        Ok(Self { id: session_of(parent.header(), &name)?, parent: parent.clone(), name })
    }

    /// Those that `parent` has started, in that order. A fork has none of its source's.
    pub fn all(parent: &LocalAgent) -> Vec<Self> {
        let header = parent.header();
        parent.session().project(|Started(all)| {
            let own = all.iter().filter(|(seq, _)| *seq >= header.shared_len());
            own.filter_map(|(_, it)| {
                Some(Self {
                    id: session_of(header, &it.name).ok()?,
                    parent: parent.clone(),
                    name: it.name.clone(),
                })
            })
            .collect()
        })
    }

    /// What its parent's model calls it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its session's id.
    pub fn id(&self) -> &SessionId {
        &self.id
    }

    /// Its agent: the one that is open, else its stored session resumed, else a new one.
    ///
    /// # Errors
    /// Those of [`AgentBuilder::open`].
    pub async fn open(&self, provider: &(impl SubagentProvider + ?Sized)) -> Result<Agent> {
        let builder = AgentBuilder::inside(&self.parent, &self.name)?;
        let child = provider.describe(&self.parent, builder).open(&self.id).await?;
        // What waited in the inbox when it was forked is the parent's to do.
        let log = child.log().await?;
        if log.len() == log.header().shared_len() && !child.inbox().await?.is_empty() {
            child.cancel().await?;
        }
        Ok(child)
    }
}

/// The registry of the kinds of subagent that a model may choose from. An agent has those of its scope.
#[cordis::service(name = "subagents")]
#[derive(Debug)]
pub struct Subagents(Registry<Kind>);

struct Kind {
    description: String,
    provider: Arc<dyn SubagentProvider>,
}

impl fmt::Debug for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kind").field(&self.description).finish()
    }
}

/// Plugin: provides [`Subagents`], with no provider yet. It is the base plugin `subagents`.
///
/// # Errors
/// If the service is provided already.
pub async fn subagents(ctx: Context) -> Result<()> {
    ctx.provide(Arc::new(Subagents(Registry::new("kind of subagent"))))?;
    Ok(())
}

impl Subagents {
    /// Offers `provider` in the scope of `ctx`. Logs store `name`, and the model chooses by `description`.
    ///
    /// # Errors
    /// If that scope has one of this name.
    #[track_caller]
    pub fn register(
        &self,
        ctx: &Context,
        name: &str,
        description: &str,
        provider: impl SubagentProvider,
    ) -> Result<Effect, KernelError> {
        self.0.insert(
            ctx,
            name,
            Kind { description: description.into(), provider: Arc::new(provider) },
        )
    }

    /// The one that `agent` has by this name.
    pub fn get(&self, agent: &LocalAgent, name: &str) -> Option<Arc<dyn SubagentProvider>> {
        Some(self.0.get(agent.context(), name)?.provider.clone())
    }

    /// The name and the description of each that `agent` has.
    pub fn list(&self, agent: &LocalAgent) -> Vec<(String, String)> {
        self.0
            .list(agent.context())
            .iter()
            .map(|it| (it.name().into(), it.description.clone()))
            .collect()
    }
}
