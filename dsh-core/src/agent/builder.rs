use std::any::Any;
use std::sync::Arc;

use cordis::{IntoPlugin, Registered};
use dsh_session::event::{HistoryEdit, Replacement};
use dsh_session::import::Chat;
use dsh_session::store::{SessionInfo, StoreError};
use dsh_session::{Log, LogEvent, Owner, Session, SessionHeader, SessionId, Settings};
use serde::Serialize;
use serde_json::Value;

use super::live::{Live, check_ready};
use super::preset::Mounted;
use super::registry::Reservation;
use super::setup::{NewScope, Setup, setup_methods};
use super::{Agent, AgentCreated, Agents, Limits, LocalAgent, Preset};
use crate::SetupError;
use crate::budget::account::is_bound;
use crate::turn::Loop;

/// The setup of one agent. It ends in [`create`](Self::create) or [`open`](Self::open).
///
/// What is added here is the agent's own, and can't be stored: to open its session again, supply it
/// again. What belongs to every such agent goes in a [`Preset`](super::Preset).
#[derive(Debug)]
#[must_use = "no agent exists until `create` or `open` is awaited"]
pub struct AgentBuilder {
    agents: Agents,
    preset: Option<String>,
    setup: Setup,
    id: Option<String>,
    owner: Option<Owner>,
    cwd: Option<String>,
    params: Option<Result<Value, String>>,
    fewer_guards: bool,
    chat: Chat,
    /// The source, and its last event to share.
    fork: Option<(String, Option<u64>)>,
    parent: Option<Agent>,
    /// Its name, if it is to live inside `parent`.
    subagent: Option<String>,
    keep_alive: Option<Arc<dyn Any + Send + Sync>>,
}

impl AgentBuilder {
    pub(super) fn new(agents: Agents, preset: Option<String>) -> Self {
        let setup = Setup::default();
        Self {
            agents,
            preset,
            setup,
            id: None,
            owner: None,
            cwd: None,
            params: None,
            fewer_guards: false,
            chat: Chat::default(),
            fork: None,
            parent: None,
            subagent: None,
            keep_alive: None,
        }
    }

    pub(crate) fn inside(parent: &LocalAgent, name: &str) -> cordis::Result<Self> {
        let agents = parent.context().get::<Agents>().ok_or("the harness has been shut down")?;
        Ok(Self {
            subagent: Some(name.into()),
            ..Self::new(Agents::clone(&agents), None).child_of(parent)
        })
    }

    /// With the setup of a preset that is not mounted, and no more tools or another loop than that names.
    pub(crate) fn following(mut self, preset: &Preset) -> Self {
        let params = self.parent.as_ref().map(|parent| parent.header().params.clone());
        self.setup = preset.setup.clone();
        self.setup
            .plugins
            .extend(preset.each_agent.iter().map(|plugin| plugin.clone().config(&params)));
        let it = if self.setup.has_allow_list { self } else { self.allow_tools([""; 0]) };
        if it.setup.has_loop { it } else { it.run_loop(Loop::react()) }
    }

    /// The agent that it is to live inside.
    fn host(&self) -> Option<&Live> {
        self.subagent.as_ref().and(self.parent.as_ref()).map(|parent| &*parent.0.live)
    }

    pub(crate) fn keep_alive(self, harness: Arc<dyn Any + Send + Sync>) -> Self {
        Self { keep_alive: Some(harness), ..self }
    }

    setup_methods!();

    /// Sets the id for [`create`](Self::create), which is otherwise random. See [`SessionId`].
    pub fn id(self, id: impl AsRef<str>) -> Self {
        Self { id: Some(id.as_ref().to_owned()), ..self }
    }

    /// Sets the user or tenant that the session belongs to. Opening it takes the same owner.
    pub fn owner(self, owner: impl Into<Owner>) -> Self {
        Self { owner: Some(owner.into()), ..self }
    }

    /// Sets the folder that a new session's agent works in.
    pub fn cwd(self, folder: impl Into<String>) -> Self {
        Self { cwd: Some(folder.into()), ..self }
    }

    /// Sets the parameters that are stored with the session, and given to the preset's
    /// [`each_agent`](super::Preset::each_agent) plugins. Opening it needs none, or the same.
    pub fn params(self, params: impl Serialize) -> Self {
        let invalid = |error| format!("the agent's parameters can't be stored: {error}");
        Self { params: Some(serde_json::to_value(params).map_err(invalid)), ..self }
    }

    /// Starts the session from an existing conversation, if it has no events yet. Nothing in that is run.
    pub fn chat(self, chat: Chat) -> Self {
        Self { chat, ..self }
    }

    /// Makes a new session a fork of `source`, which may be open or only stored. It begins with all the
    /// events that `source` has by then, shared and not copied, and the two then go their own ways.
    ///
    /// It must have the same owner. Its folder, parameters and model are those of `source` unless they
    /// are set. Calls that have no result yet are not run in the fork; a turn that is open stays open, for
    /// [`proceed`](Agent::proceed) or a new prompt.
    ///
    /// ```
    /// # use dsh_core::{prelude::*, testing::{ScriptedModel, say}};
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
    /// # let model = ScriptedModel::new([say("Oslo."), say("Bergen.")]);
    /// # let harness = Harness::builder().plugin(model).start().await?;
    /// let agent = harness.agent("scripted/model").create().await?;
    /// agent.run("Name a city.").await?;
    ///
    /// let fork = harness.agent("scripted/model").fork(agent.id()).create().await?;
    /// fork.run("Another.").await?;
    /// assert_eq!((agent.history().await?.len(), fork.history().await?.len()), (2, 4));
    /// # Ok(()) }
    /// ```
    pub fn fork(self, source: impl AsRef<str>) -> Self {
        Self { fork: Some((source.as_ref().to_owned(), None)), ..self }
    }

    /// Like [`fork`](Self::fork), with the events up to and including the one numbered `seq`.
    pub fn fork_at(self, source: impl AsRef<str>, seq: u64) -> Self {
        Self { fork: Some((source.as_ref().to_owned(), Some(seq))), ..self }
    }

    /// Records a new session as started by `parent`, and gives it the same owner. If `parent` has a
    /// [budget](crate::budget), the child counts against it, and so runs only while `parent` is open. Nothing
    /// else of `parent` binds it, as it does a [subagent](crate::subagent).
    pub fn child_of(self, parent: &Agent) -> Self {
        Self { parent: Some(parent.clone()), owner: parent.header().owner.clone(), ..self }
    }

    /// Lets it open or fork a session whose agent had more plugins and tool lists of its own than this
    /// one, or fork one of another preset, which it otherwise refuses.
    pub fn allow_fewer_guards(self) -> Self {
        Self { fewer_guards: true, ..self }
    }

    /// Makes the agent, with a new session. Its plugins are active before anyone can see it.
    ///
    /// # Errors
    /// If the id is taken, a name is malformed, or a plugin fails or waits for a service. Nothing is
    /// left behind, and neither is it if the future is dropped before the session is stored.
    pub async fn create(self) -> Result<Agent, SetupError> {
        let random = || Ok(SessionId::random(&**self.agents.context().runtime()));
        let id = self.id.as_deref().map_or_else(random, str::parse)?;
        let _pass = self.agents.pass().await;
        let reservation =
            self.agents.reserve(&id).await.map_err(|_| StoreError::Exists(id.clone()))?;
        self.build(reservation, id, None).await
    }

    /// The agent of the session `id`: the one that is open, else the stored session resumed, else a
    /// new one.
    ///
    /// # Errors
    /// Those of [`create`](Self::create); if the session has another owner, preset or parameters; if
    /// another process has it open; or if it is open here and this builder has a setup of its own,
    /// which that agent would not get.
    pub async fn open(self, id: impl AsRef<str>) -> Result<Agent, SetupError> {
        let id: SessionId = id.as_ref().parse()?;
        let _pass = self.agents.pass().await;
        let reservation = match self.agents.reserve(&id).await {
            Ok(reservation) => reservation,
            Err(open) => return self.share(open),
        };
        let stored = match self.agents.services().sessions.info(self.agents.context(), &id).await {
            Ok(SessionInfo { header, .. }) => self.check_header(&header).map(|()| Some(header))?,
            Err(StoreError::NotFound(_)) => None,
            Err(error) => return Err(error.into()),
        };
        self.build(reservation, id, stored).await
    }

    fn share(mut self, open: Agent) -> Result<Agent, SetupError> {
        // The open agent has its guards.
        self.fewer_guards = true;
        self.check_header(open.header())?;
        if self.subagent.is_some() {
            return Ok(open);
        }
        let model = self.setup.model.as_deref().map(str::parse).transpose()?;
        if self.setup.is_custom() || model.is_some_and(|model| open.0.live.settings.model != model)
        {
            let why = "its agent is open, and would not get this setup; use that agent \
                       (`agents().get(id)`), or put the setup in a preset";
            return Err(SetupError::Mismatch { id: open.id().clone(), why: why.into() });
        }
        Ok(open)
    }

    fn check_header(&self, stored: &SessionHeader) -> Result<(), SetupError> {
        let why = if stored.owner != self.owner {
            "it has another owner".to_owned()
        } else if (stored.subagent.is_some() || self.subagent.is_some())
            && (&stored.subagent, stored.parent.as_ref())
                != (&self.subagent, self.parent.as_ref().map(Agent::id))
        {
            "a subagent works only inside its parent, so send that a prompt".to_owned()
        } else if stored.preset != self.preset {
            match &stored.preset {
                Some(preset) => format!("it belongs to the preset `{preset}`; open it with that"),
                None => "it was made without a preset; open it as it was made".to_owned(),
            }
        } else if self.params.as_ref().is_some_and(|params| params.as_ref() != Ok(&stored.params)) {
            "it has other parameters; leave them out to use the stored ones".to_owned()
        } else {
            return self.check_guards(stored);
        };
        Err(SetupError::Mismatch { id: stored.id.clone(), why })
    }

    fn check_guards(&self, stored: &SessionHeader) -> Result<(), SetupError> {
        let why = if stored.owner != self.owner {
            "it has another owner".to_owned()
        } else if self.fewer_guards
            || self.host().is_some_and(|host| *host.session.id() == stored.id)
        {
            return Ok(());
        } else if stored.subagent.is_some() && self.subagent.is_none() {
            "it is a subagent, which had its parent's guards; say `.allow_fewer_guards()`"
                .to_owned()
        } else if let Some(preset) = stored.preset.as_ref().filter(|_| stored.preset != self.preset)
        {
            format!("it has the preset `{preset}`; use that, or say `.allow_fewer_guards()`")
        } else if stored.guards > self.setup.guards() {
            let (had, has) = (stored.guards, self.setup.guards());
            format!(
                "its agent had {had} plugins and tool lists of its own, and this one has {has}; \
                     supply them again, or say `.allow_fewer_guards()`"
            )
        } else if stored.ad_hoc && !self.setup.is_custom() {
            "its agent had a setup of its own, which may hold guards; supply that again".to_owned()
        } else {
            return Ok(());
        };
        Err(SetupError::Mismatch { id: stored.id.clone(), why })
    }

    async fn new_header(&self, id: SessionId) -> Result<SessionHeader, SetupError> {
        let mut header = SessionHeader::new(id);
        (header.owner, header.cwd) = (self.owner.clone(), self.cwd.clone());
        header.params =
            self.params.clone().unwrap_or(Ok(Value::Null)).map_err(SetupError::Invalid)?;
        header.preset.clone_from(&self.preset);
        let chosen = self.setup.model.as_deref().filter(|_| self.preset.is_some());
        header.model = chosen.map(str::parse).transpose()?;
        header.guards = self.setup.guards();
        header.ad_hoc = self.preset.is_some() && self.setup.is_custom();
        if let Some(parent) = &self.parent {
            header.parent = Some(parent.id().clone());
            header.depth = parent.header().depth.saturating_add(1);
            let name =
                || format!("{}#{:016x}", header.id, self.agents.context().runtime().random());
            // A subagent counts against a budget that its parent gets later, too.
            header.charged_as =
                (self.subagent.is_some() || is_bound(&parent.to_local())).then(name);
        }
        if let Some((source, _)) = &self.fork {
            let (sessions, source) = (&self.agents.services().sessions, source.parse()?);
            let source = sessions.info(self.agents.context(), &source).await?.header;
            self.check_guards(&source)?;
            header.cwd = header.cwd.or_else(|| source.cwd.clone());
            header.depth = header.depth.max(source.depth);
            if source.preset == self.preset {
                header.model = header.model.or_else(|| source.model.clone());
                header.params =
                    self.params.as_ref().map_or(source.params.clone(), |_| header.params);
            }
        }
        if let Some(host) = self.host().map(|host| host.session.header()) {
            header.subagent.clone_from(&self.subagent);
            (header.cwd, header.params) = (host.cwd.clone(), host.params.clone());
        }
        Ok(header)
    }

    fn resolve(
        &self,
        preset: Option<&Mounted>,
        header: &SessionHeader,
    ) -> Result<(Settings, Limits), SetupError> {
        let setups = preset.map(|mounted| &mounted.preset.setup).into_iter().chain([&self.setup]);
        let model = self.setup.model.as_deref();
        let model = model.or_else(|| Some(header.model.as_ref()?.as_str()));
        let model = model.or_else(|| preset?.preset.setup.model.as_deref());
        let no_model = || "the agent has no model; add `.model(\"provider/model\")`".to_owned();
        let mut settings = match (model, self.host()) {
            (None, Some(host)) => host.settings.clone(),
            _ => Settings::new(model.ok_or_else(no_model).map_err(SetupError::Invalid)?.parse()?),
        };
        let mut limits = self.host().map_or_else(Limits::default, |host| host.limits);
        for setup in setups {
            setup.settings.iter().for_each(|edit| edit(&mut settings));
            setup.limits.iter().for_each(|edit| edit(&mut limits));
        }
        Ok((settings, limits))
    }

    async fn build(
        self,
        reservation: Reservation,
        id: SessionId,
        stored: Option<Arc<SessionHeader>>,
    ) -> Result<Agent, SetupError> {
        let preset =
            self.preset.as_deref().map(|name| self.agents.find_preset(name)).transpose()?;
        let header = match &stored {
            Some(stored) => SessionHeader::clone(stored),
            None => self.new_header(id.clone()).await?,
        };
        let (settings, limits) = self.resolve(preset.as_deref(), &header)?;
        let parent = preset.as_ref().map_or(self.agents.context(), |mounted| &mounted.scope);
        let parent = &self.host().map_or(parent, |host| &host.scope).clone();
        let mut new = self.setup.open_scope(parent, format!("agent {id}"))?;
        new.plugins.extend(self.host().into_iter().flat_map(|host| host.plugins.clone()));
        let session = match self.start(&mut new, preset.as_ref(), header, stored.is_some()).await {
            Ok(session) => session,
            Err(error) => {
                new.undo().await.ok();
                return Err(error);
            }
        };
        let (scope, plugins) = (new.scope.clone(), std::mem::take(&mut new.plugins));
        let SessionHeader { parent: paying, charged_as, .. } = session.header();
        let paying =
            self.parent.filter(|it| charged_as.is_some() && paying.as_ref() == Some(it.id()));
        let services = self.agents.services().clone();
        let live = Live::new(session, scope, services, plugins, settings, limits, paying.clone());
        let publish = reservation.publisher();
        let agent = live.start(parent, reservation, self.keep_alive)?;
        new.kept = true;
        if let Some(host) = self.subagent.and(paying) {
            let subagents = &mut host.0.live.control.lock().subagents;
            subagents.retain(|it| it.strong_count() > 0);
            subagents.push(Arc::downgrade(&agent.0));
        }
        publish(&agent);
        new.scope.emit(&AgentCreated { agent: agent.to_local() });
        Ok(agent)
    }

    /// Runs the setup first, so that one that fails leaves no session in the store.
    async fn start(
        &self,
        new: &mut NewScope,
        preset: Option<&Registered<Mounted>>,
        header: SessionHeader,
        stored: bool,
    ) -> Result<Session, SetupError> {
        self.setup.fill(new, self.agents.services())?;
        if let Some(mounted) = preset {
            let own = mounted.preset.each_agent.iter().cloned();
            new.plugins.extend(own.map(|plugin| new.scope.plugin(plugin.config(&header.params))));
            new.plugins.extend_from_slice(&mounted.plugins);
        }
        check_ready(&new.plugins).await?;
        if new.scope.is_stale() {
            let message = "the agent's preset or harness was unloaded while it was being made";
            return Err(SetupError::Invalid(message.into()));
        }
        let sessions = &self.agents.services().sessions;
        let session = match &self.fork {
            _ if stored => sessions.open(&new.scope, &header.id).await?,
            None => sessions.create(&new.scope, header).await?,
            Some((source, last)) => match self.agents.get(source) {
                Some(open) => open.0.live.session.fork(&new.scope, *last, header).await?,
                None => sessions.fork(&new.scope, &source.parse()?, *last, header).await?,
            },
        };
        // Another process may have deleted it and made a new one since its header was read.
        self.check_header(session.header())?;
        if !self.chat.messages().is_empty() && session.read(Log::is_empty) {
            let replacements =
                vec![Replacement { range: 0..0, messages: self.chat.messages().to_vec() }];
            let seed = LogEvent::HistoryEdit(HistoryEdit { by: "import".into(), replacements });
            session.append(seed).map_err(StoreError::from)?;
            session.flush().await?;
        }
        Ok(session)
    }
}
