//! Keeping a long conversation inside the model's context window.
//!
//! The [`Compaction`] plugin shortens the history when the provider's reported usage nears the
//! window, or when the provider refuses a request as too long. It first [prunes](Prune) long tool
//! results, and then [summarises](Summarise) the oldest part. Nothing is erased: a `history/replace`
//! event says what was replaced by what.
//!
//! ```
//! use dsh_core::compaction::Compaction;
//! use dsh_core::prelude::*;
//!
//! let preset = Preset::new("chat").plugin(Compaction::new().context_window(128_000));
//! ```

mod pressure;
mod prune;
mod summarise;

use std::fmt;
use std::sync::Arc;

use cordis::{Context, Next, Plugin, Result};
use dsh_session::event::{HistoryEdit, Replacement};
use dsh_session::{
    CustomEvent, ErrorCode, Failure, History, LogEvent, Projection, Record, RequestId,
};
use serde::{Deserialize, Serialize};

pub use pressure::estimate_tokens;
pub use prune::Prune;
pub use summarise::Summarise;

use crate::LocalAgent;
use crate::model::{RequestError, Retry};
use crate::system_prompt::states_facts;
use crate::turn::{PreStep, plugin_failure};

/// How often one request may be refused as too long, and still be tried again.
const MAX_OVERFLOWS: u32 = 3;

/// How often the newest step was refused as too long. Its other failures don't count.
#[derive(Default)]
struct Overflows(u32);

impl Projection for Overflows {
    fn apply(&mut self, record: &Record) {
        match &record.event {
            LogEvent::StepStart(_) => self.0 = 0,
            LogEvent::RequestError(it) if is_overflow(it.request, &it.failure) => self.0 += 1,
            _ => {}
        }
    }
}

fn is_overflow(request: RequestId, failure: &Failure) -> bool {
    failure.code == ErrorCode::ContextWindowExceeded && matches!(request, RequestId::Step(_))
}

/// Why a compaction runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Trigger {
    /// The history nears the context window.
    Pressure,
    /// The provider refused a request as too long.
    Overflow,
    /// [`Compaction::compact`] was called.
    Manual,
}

/// What a [`Strategy`] is asked to shorten.
#[derive(Debug)]
#[non_exhaustive]
pub struct Job {
    /// The agent, for [side requests](LocalAgent::side).
    pub agent: LocalAgent,
    /// Its history. Every call in it has its result.
    pub history: History,
    /// About how many tokens of the newest messages to leave as they are.
    pub keep_tokens: u64,
    /// Why.
    pub trigger: Trigger,
}

/// One way to shorten a history. Put `#[cordis::service]` on an `impl`, to write `plan` as an
/// `async fn`.
#[cordis::service(name = "compaction-strategy")]
pub trait Strategy {
    /// What the log calls it.
    fn name(&self) -> &str;

    /// The replacements to make, in order; none if it can't help. They are refused if they part a
    /// call from its result, or don't make the history smaller. The newest message of
    /// [facts](crate::system_prompt::SystemPrompt::fact) is put back if they leave it out.
    async fn plan(&self, job: &Job) -> Result<Vec<Replacement>>;
}

/// `compaction/start`: a strategy's replacements, or its request for a summary, follow.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CompactionStarted {
    /// Why.
    pub trigger: Trigger,
}

impl CustomEvent for CompactionStarted {
    const TYPE: &'static str = "compaction/start";
}

/// `compaction/end`: it is over. A start that a cancel or a crash left without one blocks nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CompactionEnded {
    /// Why its last strategy failed, if it did. That one changed nothing.
    pub error: Option<Failure>,
}

impl CustomEvent for CompactionEnded {
    const TYPE: &'static str = "compaction/end";
}

/// Plugin: compacts the histories of the agents in its scope. See the [module](self).
#[derive(Clone)]
#[must_use = "it does nothing until it is mounted"]
pub struct Compaction {
    strategies: Vec<Arc<dyn Strategy>>,
    context_window: Option<u64>,
}

impl Default for Compaction {
    fn default() -> Self {
        Self::new()
    }
}

impl Compaction {
    /// [`Prune`], and then [`Summarise`].
    pub fn new() -> Self {
        Self::with([Arc::new(Prune) as Arc<dyn Strategy>, Arc::new(Summarise)])
    }

    /// These strategies, tried in order until the history is short enough.
    pub fn with(strategies: impl IntoIterator<Item = Arc<dyn Strategy>>) -> Self {
        Self { strategies: strategies.into_iter().collect(), context_window: None }
    }

    /// The context window in tokens, in the place of the one that the adapter states. It compacts at
    /// 80% of that, and keeps the newest 16%. With no window known, it waits for the provider to
    /// refuse a request.
    pub fn context_window(self, tokens: u64) -> Self {
        Self { context_window: Some(tokens), ..self }
    }

    /// Compacts an idle agent's history now, all but its newest exchange. Turns wait until it is
    /// done, and the plugin need not be mounted. Returns whether anything was replaced.
    ///
    /// # Errors
    /// If a turn is open, a strategy fails or the store does. A failed strategy changes nothing.
    pub async fn compact(&self, agent: &LocalAgent) -> Result<bool, Failure> {
        let _turns_wait = agent.maintain()?;
        let _hold = agent.session().hold().await?;
        let (changed, outcome) = self.run(agent, Trigger::Manual, 0, &|| false).await;
        agent.session().flush().await?;
        outcome.map(|()| changed)
    }

    async fn relieve_pressure(&self, agent: &LocalAgent) {
        let logged = || agent.session().read(|log| log.request_context()?.context_window);
        let Some(window) = self.context_window.or_else(logged) else { return };
        let is_enough = || pressure::tokens(agent.session()) < window / 5 * 4;
        // What just failed or fell short would do so again, at the price of a request each step.
        if pressure::growth(agent.session()).is_some_and(|growth| growth < window / 25) {
            return;
        }
        // A second pass helps where a summary could cover only a part. A failure is in the log, and
        // the turn goes on.
        for _pass in 0..2 {
            if is_enough() {
                return;
            }
            let pass = self.run(agent, Trigger::Pressure, window / 25 * 4, &is_enough).await;
            let (true, Ok(())) = pass else { return };
        }
    }

    /// Returns whether anything was replaced, and how the last strategy fared.
    async fn run(
        &self,
        agent: &LocalAgent,
        trigger: Trigger,
        keep_tokens: u64,
        is_enough: &(dyn Fn() -> bool + Sync),
    ) -> (bool, Result<(), Failure>) {
        let mut changed = false;
        let outcome = async {
            append(agent, &CompactionStarted { trigger })?;
            for strategy in &self.strategies {
                let history = agent.session().history();
                let job = Job { agent: agent.clone(), history, keep_tokens, trigger };
                changed |= apply(&**strategy, &job).await?;
                if is_enough() {
                    break;
                }
            }
            Ok(())
        };
        let outcome: Result<(), Failure> = outcome.await;
        let ended = append(agent, &CompactionEnded { error: outcome.clone().err() });
        (changed, outcome.and(ended))
    }
}

fn append(agent: &LocalAgent, event: &impl CustomEvent) -> Result<(), Failure> {
    agent
        .session()
        .append(LogEvent::custom(event).map_err(|error| plugin_failure(error.into()))?)?;
    Ok(())
}

/// Returns whether `strategy` replaced anything.
async fn apply(strategy: &dyn Strategy, job: &Job) -> Result<bool, Failure> {
    let mut replacements = strategy.plan(job).await.map_err(plugin_failure)?;
    if replacements.is_empty() {
        return Ok(false);
    }
    keep_facts(&job.history, &mut replacements);
    let refused = |why| {
        Failure::new(ErrorCode::Plugin, format!("`{}` changed nothing: {why}", strategy.name()))
    };
    let old =
        replacements.iter().flat_map(|it| it.range.clone().map_while(|at| job.history.get(at)));
    let new = replacements.iter().flat_map(|it| &it.messages);
    if new.map(|it| estimate_tokens(it)).sum::<u64>() >= old.map(|it| estimate_tokens(it)).sum() {
        return Err(refused("its result is no smaller"));
    }
    job.agent.session().transact(|log| {
        if !log.history().continues(&job.history) {
            return Err(refused("the history was replaced meanwhile"));
        }
        log.append(LogEvent::HistoryEdit(HistoryEdit {
            by: strategy.name().into(),
            replacements,
        }))?;
        Ok(true)
    })
}

/// The step under way has already found the model's facts up to date, so they must stay in view.
fn keep_facts(history: &History, replacements: &mut [Replacement]) {
    let facts = history.iter().enumerate().filter(|(_, message)| states_facts(message));
    if let Some((at, latest)) = facts.last()
        && let Some(replacement) = replacements.iter_mut().find(|it| it.range.contains(&at))
        && !replacement.messages.contains(latest)
    {
        replacement.messages.push(latest.clone());
    }
}

impl Plugin for Compaction {
    type Params = ();

    async fn setup(&self, ctx: Context, (): ()) -> Result<()> {
        let compaction = Arc::new(self.clone());
        let before_step = compaction.clone();
        ctx.on(|step: PreStep, next: Next<PreStep>| async move {
            before_step.relieve_pressure(&step.agent).await;
            next.run(step).await
        });
        ctx.on(|error: RequestError| async move {
            let overflowed = is_overflow(error.request, &error.failure)
                && error.agent.session().project(|Overflows(count)| *count <= MAX_OVERFLOWS);
            // The same request would be refused again, so it is retried only after a change.
            let changed =
                overflowed && compaction.run(&error.agent, Trigger::Overflow, 0, &|| false).await.0;
            Ok(changed.then_some(Retry::Same))
        });
        Ok(())
    }

    fn name(&self) -> &str {
        "compaction"
    }
}

impl fmt::Debug for Compaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.strategies.iter().map(|strategy| strategy.name())).finish()
    }
}
