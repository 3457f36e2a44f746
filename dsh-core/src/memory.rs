//! The seam for retrieval: passages from an index, for a step or a search tool. `dsh_tools::Recall` uses it.
//!
//! ```
//! use dsh_core::memory::{Passage, Query, Retriever};
//! use dsh_core::prelude::*;
//!
//! struct Handbook;
//!
//! #[cordis::service]
//! impl Retriever for Handbook {
//!     async fn retrieve(&self, query: &Query) -> Result<Vec<Passage>> {
//!         let refunds = Passage::new("handbook, page 4", "We refund within 30 days.");
//!         Ok(query.text.contains("refund").then_some(refunds).into_iter().collect())
//!     }
//! }
//!
//! let builder = Harness::builder().provide::<dyn Retriever>(std::sync::Arc::new(Handbook));
//! ```

use cordis::Result;
use dsh_session::{Owner, SessionId};
use serde::{Deserialize, Serialize};

use crate::LocalAgent;
use crate::world::Fs;

/// Finds passages. One whose content belongs to owners must keep to the query's [`Realm`], and should listen to
/// [`Removed`](dsh_session::Removed).
///
/// Test a provider with `testing::check_retriever`.
#[cordis::service(name = "retriever")]
pub trait Retriever {
    /// Up to `query.limit` passages, the best first. Any text is a valid query, and none of it is syntax.
    async fn retrieve(&self, query: &Query) -> Result<Vec<Passage>>;
}

/// What an agent looks for.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Query {
    /// A person's prompt, or the model's words.
    pub text: String,
    /// The most passages that are wanted.
    pub limit: usize,
    /// Whose it is, and where it works.
    pub realm: Realm,
    /// Its session or, for a subagent, that of its topmost parent.
    pub session: SessionId,
}

impl Query {
    /// A query of `agent`.
    pub fn new(agent: &LocalAgent, text: impl Into<String>, limit: usize) -> Self {
        Self {
            text: text.into(),
            limit,
            realm: Realm::of(agent),
            session: agent.root().id().clone(),
        }
    }
}

/// An owner in a workspace. What is remembered in one is not recalled in another.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct Realm {
    /// Sessions with no owner count as one's.
    pub owner: Option<Owner>,
    /// Names the [machine](Fs::machine) and the folder. It is empty for an agent that has neither.
    pub workspace: String,
}

impl Realm {
    /// That of `agent`.
    pub fn of(agent: &LocalAgent) -> Self {
        let (header, fs) = (agent.header(), agent.context().get::<dyn Fs>());
        let base = fs.as_ref().map(|fs| fs.places().workspace.clone()).unwrap_or_default();
        let folder = base
            .join(header.cwd.as_deref().unwrap_or_default())
            .components()
            .collect::<std::path::PathBuf>();
        let workspace = match fs.as_ref().map_or("", |fs| fs.machine()) {
            "" => folder.display().to_string(),
            machine => format!("{machine}:{}", folder.display()),
        };
        Self { owner: header.owner.clone(), workspace }
    }
}

/// A text that was found.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Passage {
    /// Where it is from, such as an address or a page. The model sees this too.
    pub source: String,
    /// The text.
    pub text: String,
}

impl Passage {
    /// `text`, from `source`.
    pub fn new(source: impl Into<String>, text: impl Into<String>) -> Self {
        Self { source: source.into(), text: text.into() }
    }
}
