use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use cordis::{Context, KernelError, Scope};
use dsh_session::SessionId;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::LocalAgent;

/// `None` once the plugin has unloaded.
type Entries<T> = Mutex<Option<HashMap<SessionId, (Scope, Arc<T>)>>>;

/// What a plugin keeps for each agent and can't log, such as a process. Each value has a context whose
/// effects are undone when the agent is disposed or the plugin unloads, whichever is first. Clones share it.
///
/// ```
/// use dsh_core::agent::PerAgent;
/// use dsh_core::prelude::*;
/// use dsh_core::tool::Tools;
///
/// async fn browser(ctx: Context, tools: Inject<Tools>) -> Result<()> {
///     let tabs = PerAgent::new(&ctx, "browser tab");
///     let title = move |_: NoArgs, agent: LocalAgent| async move {
///         let tab = tabs.get_or_insert_with(&agent, |ctx| {
///             ctx.defer(|| println!("the tab closes"));
///             String::from("New tab")
///         })?;
///         Ok(tab)
///     };
///     tools.register(&ctx, Tool::new("title", "The title of your tab.", title))?;
///     Ok(())
/// }
/// ```
pub struct PerAgent<T> {
    name: &'static str,
    entries: Arc<Entries<T>>,
}

impl<T> Clone for PerAgent<T> {
    fn clone(&self) -> Self {
        Self { name: self.name, entries: self.entries.clone() }
    }
}

impl<T> fmt::Debug for PerAgent<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PerAgent").field(&self.name).finish()
    }
}

impl<T: Send + Sync + 'static> PerAgent<T> {
    /// An effect of the plugin's `ctx`. `name` labels each value's context in diagnostics.
    #[track_caller]
    pub fn new(ctx: &Context, name: &'static str) -> Self {
        let entries: Arc<Entries<T>> = Arc::new(Mutex::new(Some(HashMap::new())));
        let all = entries.clone();
        ctx.defer(move || {
            let all = all.lock().take().into_iter().flat_map(HashMap::into_values);
            let disposals = join_all(all.map(|(scope, _)| scope.dispose().into_future()));
            async { drop(disposals.await) }
        });
        Self { name, entries }
    }

    /// The value of `agent`, if it has one.
    pub fn get(&self, agent: &LocalAgent) -> Option<Arc<T>> {
        Some(self.entries.lock().as_ref()?.get(agent.id())?.1.clone())
    }

    /// The value of `agent`, which `make` makes the first time.
    ///
    /// # Errors
    /// If the agent is disposed, or the plugin has unloaded.
    #[track_caller]
    pub fn get_or_insert_with(
        &self,
        agent: &LocalAgent,
        make: impl FnOnce(&Context) -> T,
    ) -> Result<Arc<T>, KernelError> {
        if let Some(value) = self.get(agent) {
            return Ok(value);
        }
        let scope = agent.context().scope(self.name)?;
        let value = Arc::new(make(&scope));
        let kept = self.entries.lock().as_mut().map(|entries| {
            entries
                .entry(agent.id().clone())
                .or_insert_with(|| (scope.clone(), value.clone()))
                .1
                .clone()
        });
        if kept.as_ref().is_some_and(|kept| Arc::ptr_eq(kept, &value)) {
            let (entries, id) = (self.entries.clone(), agent.id().clone());
            scope.defer(move || {
                let gone = entries.lock().as_mut().and_then(|entries| entries.remove(&id));
                drop(gone);
            });
        } else {
            scope.dispose();
        }
        kept.ok_or(KernelError::Inactive)
    }
}
