use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cordis::{CancelToken, Context, Fiber, FiberState, Inject, Registered, Registry, Result};
use dsh_session::{Failure, SessionHeader, SessionId, Sessions};
use event_listener::Event;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::gate::Pass;
use super::handle::Handle;
use super::live::{Live, Services};
use super::preset::Mounted;
use super::{Agent, AgentBuilder};
use crate::SetupError;
use crate::model::Models;
use crate::system_prompt::SystemPrompt;
use crate::tool::Tools;
use crate::turn::Loops;

/// The registry of open agents. An agent's id is its session's.
#[cordis::service(name = "agents")]
#[derive(Clone)]
pub struct Agents(Arc<Shared>);

struct Shared {
    ctx: Context,
    services: Arc<Services>,
    presets: Registry<Mounted>,
    /// `None` while the agent is being made.
    table: Mutex<HashMap<SessionId, Option<Entry>>>,
    changed: Event,
}

#[derive(Clone)]
struct Entry {
    /// Dead once the last handle is dropped, while the agent is still closing.
    handle: Weak<Handle>,
    live: Weak<Live>,
}

/// Plugin: provides [`Agents`]. Unloading it disposes every agent.
///
/// # Errors
/// If the service is provided already.
pub async fn agents(
    ctx: Context,
    Inject(sessions): Inject<Sessions>,
    Inject(models): Inject<Models>,
    Inject(tools): Inject<Tools>,
    Inject(system_prompt): Inject<SystemPrompt>,
    Inject(loops): Inject<Loops>,
) -> Result<()> {
    ctx.provide(Arc::new(Agents(Arc::new(Shared {
        ctx: ctx.clone(),
        services: Arc::new(Services {
            sessions,
            models,
            tools,
            system_prompt,
            loops,
            policies: Mutex::default(),
            draining: CancelToken::new(),
            gate: Arc::default(),
        }),
        presets: Registry::new("preset"),
        table: Mutex::default(),
        changed: Event::new(),
    }))))?;
    Ok(())
}

/// The sole right to an id in this registry, from the start of a creation to the end of a disposal.
pub(super) struct Reservation {
    agents: Agents,
    id: SessionId,
}

impl Reservation {
    pub(super) fn publisher(&self) -> impl FnOnce(&Agent) + use<> {
        let (Agents(shared), id) = (self.agents.clone(), self.id.clone());
        move |Agent(handle)| {
            let entry =
                Entry { handle: Arc::downgrade(handle), live: Arc::downgrade(&handle.live) };
            if let Some(place) = shared.table.lock().get_mut(&id) {
                place.get_or_insert(entry);
            }
            shared.changed.notify(usize::MAX);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.agents.0.table.lock().remove(&self.id);
        self.agents.0.changed.notify(usize::MAX);
    }
}

impl Agents {
    /// Starts an agent on `model`, which is written `provider/model`.
    pub fn agent(&self, model: impl AsRef<str>) -> AgentBuilder {
        AgentBuilder::new(self.clone(), None).model(model)
    }

    /// Starts an agent from the [`Preset`](super::Preset) with this name.
    pub fn preset(&self, name: impl Into<String>) -> AgentBuilder {
        AgentBuilder::new(self.clone(), Some(name.into()))
    }

    /// Opens a stored session with the preset and the parameters that it names, whoever owns it.
    ///
    /// # Errors
    /// If there is no such session, its preset is not mounted, or it was not made by a preset alone.
    pub async fn resume(&self, id: impl AsRef<str>) -> Result<Agent, SetupError> {
        self.builder_of(id.as_ref()).await?.open(id).await
    }

    pub(crate) async fn builder_of(&self, id: &str) -> Result<AgentBuilder, SetupError> {
        let _pass = self.pass().await;
        let header = self.services().sessions.info(self.context(), &id.parse()?).await?.header;
        let preset = header.preset.clone().ok_or_else(|| SetupError::Mismatch {
            id: header.id.clone(),
            why: "it has no preset; make its agent as before, ending in `.open(id)`".into(),
        })?;
        Ok(header.owner.clone().into_iter().fold(self.preset(preset), AgentBuilder::owner))
    }

    /// Denies every tool call while the plugin of `fiber` is pending or failed, until it is disposed.
    ///
    /// [`Harness`](crate::Harness) does this for each plugin that it starts with which listens to
    /// the tool pipeline or narrows the tools.
    pub fn require(&self, fiber: Fiber) {
        let mut policies = self.0.services.policies.lock();
        let live = policies
            .iter()
            .filter(|policy| **policy != fiber && policy.state() != FiberState::Disposed);
        *policies = live.cloned().chain([fiber.clone()]).collect();
    }

    /// The open agent with this id, whoever owns it.
    pub fn get(&self, id: impl AsRef<str>) -> Option<Agent> {
        let entry = self.0.table.lock().get(&id.as_ref().parse().ok()?)?.clone()?;
        entry.agent()
    }

    /// All open agents, by id.
    pub fn list(&self) -> Vec<Agent> {
        let mut agents: Vec<_> = self.entries().iter().filter_map(Entry::agent).collect();
        agents.sort_by(|a, b| a.id().cmp(b.id()));
        agents
    }

    /// The names of the presets that are mounted.
    pub fn preset_names(&self) -> Vec<String> {
        self.presets().list(self.context()).iter().map(|it| it.name().into()).collect()
    }

    fn entries(&self) -> Vec<Entry> {
        self.0.table.lock().values().flatten().cloned().collect()
    }

    /// Starts to dispose the agents whose headers pass `chosen`. The future gives the first failure to
    /// store a session.
    pub(crate) fn dispose_all<F: Fn(&SessionHeader) -> bool>(
        &self,
        chosen: F,
    ) -> impl Future<Output = Result<(), Failure>> + use<F> {
        dispose(self.lives().filter(|live| chosen(live.session.header())).collect())
    }

    /// Lets every agent finish its step, leaves their turns open, and disposes them.
    pub(crate) async fn drain(&self) -> Result<(), Failure> {
        self.0.services.draining.cancel();
        let lives: Vec<_> = self.lives().collect();
        join_all(lives.iter().map(|live| live.drain())).await;
        dispose(lives.into_iter().chain(self.lives()).collect()).await
    }

    fn lives(&self) -> impl Iterator<Item = Arc<Live>> {
        self.entries().into_iter().filter_map(|entry| entry.live.upgrade())
    }

    /// Reserves `id`, or returns the agent that has it. It waits out a creation or a disposal.
    pub(super) async fn reserve(&self, id: &SessionId) -> Result<Reservation, Agent> {
        loop {
            let (entry, changed) = {
                let mut table = self.0.table.lock();
                let Some(entry) = table.get(id) else {
                    table.insert(id.clone(), None);
                    return Ok(Reservation { agents: self.clone(), id: id.clone() });
                };
                (entry.clone(), self.0.changed.listen())
            };
            match entry.and_then(|entry| entry.agent()) {
                Some(agent) => return Err(agent),
                None => changed.await,
            }
        }
    }

    pub(super) fn find_preset(&self, name: &str) -> Result<Registered<Mounted>, SetupError> {
        self.0.presets.get(self.context(), name).ok_or_else(|| {
            let known = self.0.presets.list(self.context());
            let known = known.iter().map(|preset| preset.name().to_owned()).collect();
            SetupError::UnknownPreset { name: name.to_owned(), known }
        })
    }

    /// Waits out an update of the config, but not for ever: that may be waiting for this very caller.
    pub(super) async fn pass(&self) -> Option<Pass> {
        self.context().runtime().timeout(Duration::from_secs(30), self.services().gate.pass()).await
    }

    /// How many are open, or being opened.
    #[cfg(feature = "loader")]
    pub(crate) fn count(&self) -> usize {
        self.0.table.lock().len()
    }

    pub(super) fn context(&self) -> &Context {
        &self.0.ctx
    }

    pub(crate) fn services(&self) -> &Arc<Services> {
        &self.0.services
    }

    pub(super) fn presets(&self) -> &Registry<Mounted> {
        &self.0.presets
    }
}

fn dispose(lives: Vec<Arc<Live>>) -> impl Future<Output = Result<(), Failure>> {
    let disposals: Vec<_> = lives.iter().map(|live| live.dispose()).collect();
    async {
        let mut outcome = Ok(());
        for disposal in disposals {
            outcome = outcome.and(disposal.await);
        }
        outcome
    }
}

impl Entry {
    fn agent(&self) -> Option<Agent> {
        self.handle.upgrade().filter(|handle| !handle.live.closing.is_cancelled()).map(Agent)
    }
}

impl fmt::Debug for Agents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agents").field("open", &self.0.table.lock().len()).finish()
    }
}
