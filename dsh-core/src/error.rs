//! Errors of starting a harness and making agents.

use cordis::KernelError;
use dsh_session::store::StoreError;
use dsh_session::{InvalidName, SessionId};

/// Why a harness could not start, or an agent could not be made.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// There is no executor to run on.
    #[error(
        "the harness needs a runtime: start it inside Tokio, with the `tokio` feature, \
         or give it one with `.runtime(…)`"
    )]
    NoRuntime,
    /// A plugin failed or waits for a service, or a name is registered twice.
    #[error(transparent)]
    Kernel(#[from] KernelError),
    /// Its config was refused.
    #[cfg(feature = "loader")]
    #[error(transparent)]
    Config(#[from] cordis::loader::LoadError),
    /// The store refused, or failed.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// A session id or a model name is malformed.
    #[error(transparent)]
    InvalidName(#[from] InvalidName),
    /// A setting can't be used.
    #[error("{0}")]
    Invalid(String),
    /// No preset has this name.
    #[error("no preset `{name}` is mounted; mount it with `.plugin(preset)` (mounted: {known:?})")]
    UnknownPreset {
        /// The name asked for.
        name: String,
        /// The names that exist.
        known: Vec<String>,
    },
    /// The session was made with another owner, preset or setup.
    #[error("the session `{id}` can't be opened this way: {why}")]
    Mismatch {
        /// The session.
        id: SessionId,
        /// What differs, and the way out.
        why: String,
    },
}
