//! What the registry announces. Each event is emitted in its agent's scope.

use dsh_session::{Failure, SessionId};
use serde::{Deserialize, Serialize};

use super::LocalAgent;

/// Whether an agent is at work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// No turn runs, and none is due. One may be parked.
    Idle,
    /// A turn runs, or is about to.
    Running,
}

/// `agent/created`: an agent was created or opened.
#[derive(Debug, cordis::Event)]
#[event(name = "agent/created")]
#[non_exhaustive]
pub struct AgentCreated {
    /// The agent.
    pub agent: LocalAgent,
}

/// `agent/disposed`: an agent has stopped and closed its session. Its scope unwinds next.
#[derive(Debug, cordis::Event)]
#[event(name = "agent/disposed")]
#[non_exhaustive]
pub struct AgentDisposed {
    /// Its id.
    pub id: SessionId,
}

/// `agent/status`: an agent's status changed.
#[derive(Debug, cordis::Event)]
#[event(name = "agent/status")]
#[non_exhaustive]
pub struct StatusChanged {
    /// The agent.
    pub agent: LocalAgent,
    /// Its new status.
    pub status: Status,
}

/// `agent/proceed`: [`Agent::proceed`](super::Agent::proceed) was called. A plugin may now take up work of its own that
/// an earlier process left.
#[derive(Debug, cordis::Event)]
#[event(name = "agent/proceed")]
#[non_exhaustive]
pub struct Proceeding {
    /// The agent.
    pub agent: LocalAgent,
}

/// `agent/error`: a turn failed, or could not be stored. The agent stays usable.
#[derive(Debug, cordis::Event)]
#[event(name = "agent/error")]
#[non_exhaustive]
pub struct AgentFailed {
    /// The agent.
    pub agent: LocalAgent,
    /// The failure.
    pub failure: Failure,
}
