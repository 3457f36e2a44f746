//! Caps on steps, tokens, time and money.
//!
//! ```
//! use dsh_core::budget::Budget;
//! use dsh_core::prelude::*;
//! use dsh_core::testing::{ScriptedModel, call};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
//! let endless = ScriptedModel::from_fn(|_| call("search", json!({})).usage(400, 100));
//! let harness = Harness::builder().plugin(endless).start().await?;
//! let agent = harness.agent("scripted/model").plugin(Budget::per_turn().tokens(1_000)).create().await?;
//!
//! let outcome = agent.run("Find it.").await?;
//! assert_eq!(outcome.reason, EndReason::Limit { limit: "tokens per turn".into() });
//! assert_eq!(outcome.steps, 2);
//! # Ok(()) }
//! ```

pub(crate) mod account;
mod ledger;
mod meter;
pub(crate) mod purse;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cordis::{Context, Plugin, Result};
use dsh_session::Usd;
pub use ledger::{Ledger, ledger};
pub use meter::{Charge, Spend};
use parking_lot::Mutex;

use crate::LocalAgent;

/// Plugin: caps what the agents in its scope may spend. Budgets add up: every one must hold, whatever
/// loop runs, and an agent's [children](crate::agent::AgentBuilder::child_of) count against it.
///
/// It is checked before each step and each request, so the requests in flight may overrun it. Time also
/// cancels the work under way. The turn ends as [`Limit`](dsh_session::event::EndReason::Limit), named
/// like `cost per owner`.
#[derive(Debug, Clone)]
#[must_use = "it does nothing until it is mounted"]
pub struct Budget {
    per: Per,
    steps: Option<u64>,
    tokens: Option<u64>,
    time: Option<Duration>,
    cost: Option<Usd>,
}

type KeyOf = dyn Fn(&LocalAgent) -> Option<String> + Send + Sync;

#[derive(Clone)]
enum Per {
    Turn,
    Session,
    Key(Arc<str>, Arc<KeyOf>),
}

impl fmt::Debug for Per {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Turn => "turn",
            Self::Session => "session",
            Self::Key(name, _) => name,
        })
    }
}

impl Budget {
    fn new(per: Per) -> Self {
        Self { per, steps: None, tokens: None, time: None, cost: None }
    }

    /// For each turn. What it has spent is in the log, and so survives a restart.
    pub fn per_turn() -> Self {
        Self::new(Per::Turn)
    }

    /// For each session, by its log. A fork starts from nothing.
    pub fn per_session() -> Self {
        Self::new(Per::Session)
    }

    /// For all sessions of each [owner](crate::agent::AgentBuilder::owner) together. Those without one
    /// share a budget too.
    pub fn per_owner() -> Self {
        Self::per_key("owner", |agent| {
            Some(agent.header().owner.as_ref().map(ToString::to_string).unwrap_or_default())
        })
    }

    /// For all agents with the same `key` together, in the [`Ledger`] account `NAME:KEY`. Put the month
    /// in the key for a monthly budget. An agent whose key is `None` is not bound.
    pub fn per_key(
        name: &str,
        key: impl Fn(&LocalAgent) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self::new(Per::Key(name.into(), Arc::new(key)))
    }

    /// Caps steps.
    pub fn steps(self, steps: u64) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// Caps input and output tokens together, of side requests and failed attempts too. Where a provider
    /// reports none, they are estimated.
    pub fn tokens(self, tokens: u64) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// Caps the time that turns run. One that is parked takes none.
    pub fn time(self, time: Duration) -> Self {
        Self { time: Some(time), ..self }
    }

    /// Caps the cost, in US dollars. A request to a model whose [price](crate::model::ModelInfo::price)
    /// is not known then fails, and is not sent.
    pub fn usd(self, dollars: impl Into<Usd>) -> Self {
        Self { cost: Some(dollars.into()), ..self }
    }

    /// Whether a budget caps each turn of `agent`, which work that outlasts its turn would escape.
    pub fn caps_turns_of(agent: &LocalAgent) -> bool {
        let gather = Gather::default();
        agent.context().emit(&gather);
        gather.0.into_inner().iter().any(|budget| matches!(budget.per, Per::Turn))
    }

    /// The first cap that `spent` has reached. Steps matter only when another is to open.
    fn reached(&self, spent: &Spend, new_step: bool) -> Option<&'static str> {
        let caps = [
            ("steps", new_step && self.steps.is_some_and(|cap| spent.steps >= cap)),
            ("tokens", self.tokens.is_some_and(|cap| spent.tokens >= cap)),
            ("time", self.time.is_some_and(|cap| spent.time >= cap)),
            ("cost", self.cost.is_some_and(|cap| spent.cost >= cap)),
        ];
        caps.into_iter().find_map(|(what, reached)| reached.then_some(what))
    }
}

/// Budgets are listeners rather than entries of a registry, so that none can shadow another.
#[derive(Debug, Default, cordis::Event)]
#[event(name = "budget/gather")]
struct Gather(Mutex<Vec<Arc<Budget>>>);

impl Plugin for Budget {
    type Params = ();

    async fn setup(&self, ctx: Context, (): ()) -> Result<()> {
        if matches!(self, Self { steps: None, tokens: None, time: None, cost: None, .. }) {
            return Err(
                "the budget caps nothing; add `.steps`, `.tokens`, `.time` or `.usd`".into()
            );
        }
        let budget = Arc::new(self.clone());
        ctx.on(move |Gather(budgets): &Gather| budgets.lock().push(budget.clone()));
        Ok(())
    }
}
