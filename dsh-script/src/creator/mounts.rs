//! Keeping the fibers in an agent's scope in step with its log.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use dsh_core::agent::{AgentCreated, AgentDisposed};
use dsh_core::commands::Commands;
use dsh_core::cordis::{Fiber, KernelError};
use dsh_core::prelude::*;
use dsh_core::session::SessionId;
use dsh_core::tool::Tools;
use dsh_core::turn::Preparing;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::state::{self, Defined, Mounted};
use crate::ScriptPlugin;
use crate::code_mode::READER;
use crate::plugin::{Confinement, Console};

const EXEMPT: &[&str] = &["cordis_stop", "cordis_undefine", "cordis_inspect_self", "run_code"];

#[derive(Clone)]
pub(super) struct Live {
    pub(super) package: String,
    pub(super) fiber: Fiber,
    pub(super) console: Console,
}

#[derive(Default)]
struct Own {
    /// Held for the whole of a change.
    changing: async_lock::Mutex<()>,
    live: Mutex<BTreeMap<String, Live>>,
}

type ByAgent = HashMap<SessionId, Arc<Own>>;

/// `None` once the plugin has unloaded.
#[derive(Clone)]
pub(super) struct Mounts(Arc<Mutex<Option<ByAgent>>>);

impl Mounts {
    pub(super) fn new(ctx: &Context) -> Self {
        let mounts = Self(Arc::new(Mutex::new(Some(HashMap::new()))));
        let all = mounts.clone();
        ctx.defer(move || {
            let agents = all.0.lock().take().into_iter().flat_map(HashMap::into_values);
            let live = agents.flat_map(|own| std::mem::take(&mut *own.live.lock()).into_values());
            let disposals = join_all(live.map(|it| it.fiber.dispose().into_future()));
            async { drop(disposals.await) }
        });
        let (all, own) = (mounts.clone(), ctx.clone());
        // Its commands and timers are due before any turn.
        ctx.on(move |AgentCreated { agent, .. }: &AgentCreated| {
            if !state::wanted(agent).is_empty() {
                let (all, agent) = (all.clone(), agent.clone());
                own.spawn(async move { all.catch_up(&agent).await })
                    .label("mount an agent's plugins");
            }
        });
        let all = mounts.clone();
        ctx.on(move |event: Preparing| async move {
            all.catch_up(&event.agent).await;
            Ok(())
        });
        let all = mounts.clone();
        ctx.on(move |gone: &AgentDisposed| {
            drop(all.0.lock().as_mut().map(|it| it.remove(&gone.id)))
        });
        mounts
    }

    fn get(&self, agent: &LocalAgent) -> Option<Arc<Own>> {
        self.0.lock().as_ref()?.get(agent.id()).cloned()
    }

    fn get_or_insert(&self, agent: &LocalAgent) -> Option<Arc<Own>> {
        let mut all = self.0.lock();
        Some(
            all.as_mut()
                .filter(|_| !agent.context().is_stale())?
                .entry(agent.id().clone())
                .or_default()
                .clone(),
        )
    }

    pub(super) fn live(&self, agent: &LocalAgent, plugin: &str) -> Option<Live> {
        self.get(agent)?.live.lock().get(plugin).cloned()
    }

    /// A plugin that fails stays in the tree as that, and is not tried again.
    pub(super) async fn catch_up(&self, agent: &LocalAgent) {
        let Some(own) = self
            .get(agent)
            .or_else(|| self.get_or_insert(state::wanted(agent).first().map(|_| agent)?))
        else {
            return;
        };
        let _sole = own.changing.lock().await;
        self.follow_log(agent, &own).await;
    }

    async fn follow_log(&self, agent: &LocalAgent, own: &Own) {
        let wanted = state::wanted(agent);
        let live = own.live.lock().clone();
        for (plugin, _) in
            live.iter().filter(|(_, live)| wanted.iter().all(|it| it.package != live.package))
        {
            own.unmount(plugin).await;
        }
        for version in wanted {
            let live = own.live.lock().get(&version.plugin).map(|it| it.fiber.clone());
            live.unwrap_or_else(|| self.mount(agent, own, &version)).settled().await.ok();
        }
    }

    fn mount(&self, agent: &LocalAgent, own: &Own, version: &Defined) -> Fiber {
        let ctx = agent.context();
        let tools =
            ctx.get::<Tools>().into_iter().flat_map(|it| it.schemas(ctx)).map(|it| it.name.clone());
        let commands =
            ctx.get::<Commands>().into_iter().flat_map(|it| it.list(agent)).map(|(name, _)| name);
        let mut plugin = ScriptPlugin::new(&*version.plugin, version.code.clone());
        plugin.confinement = Some(Confinement {
            tools: tools.chain([READER.into()]).collect(),
            commands: commands.collect(),
            exempt: EXEMPT,
        });
        let (console, fiber) = (plugin.console.clone(), ctx.plugin(plugin));
        own.live.lock().insert(
            version.plugin.clone(),
            Live { package: version.package.clone(), fiber: fiber.clone(), console },
        );
        if self.0.lock().is_none() {
            fiber.dispose();
        }
        fiber
    }

    /// Runs `version` in the place of any other of its plugin, and logs that. If it fails, that other one runs again.
    pub(super) async fn run(&self, agent: &LocalAgent, version: &Defined) -> Result<Fiber> {
        let own = self.get_or_insert(agent).ok_or(KernelError::Inactive)?;
        let _sole = own.changing.lock().await;
        own.unmount(&version.plugin).await;
        let fiber = self.mount(agent, &own, version);
        let mounted = match fiber.settled().await {
            Ok(_) => {
                agent
                    .record(&Mounted {
                        plugin: version.plugin.clone(),
                        package: Some(version.package.clone()),
                    })
                    .await
            }
            Err(KernelError::Failed { error, .. }) => Err(error),
            Err(other) => Err(other.into()),
        };
        self.follow_log(agent, &own).await;
        mounted.map(|()| fiber)
    }
}

impl Own {
    async fn unmount(&self, plugin: &str) {
        // It stays listed until it is gone, in case this is dropped.
        let live = self
            .live
            .lock()
            .get_mut(plugin)
            .map(|it| (std::mem::take(&mut it.package), it.fiber.dispose()));
        if let Some((_, disposal)) = live {
            disposal.await.ok();
        }
        self.live.lock().remove(plugin);
    }
}
