//! What is fixed about a session.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{ModelName, Owner, SessionId};

/// The part of a session that never changes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct SessionHeader {
    /// The session's id.
    pub id: SessionId,
    /// When it was created, in Unix milliseconds. [`Sessions::create`](crate::Sessions) sets it.
    pub created_at: u64,
    /// Whom it belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Owner>,
    /// The session whose first events are also this one's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forked_from: Option<ForkPoint>,
    /// The session whose agent started this one's. Both have the same owner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<SessionId>,
    /// Set if its agent lives inside that one, and can be opened only there: its name as a subagent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subagent: Option<String>,
    /// Set if what it spends counts against that agent's budgets: its name there, which no other session
    /// with its id has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub charged_as: Option<String>,
    /// How many parents lie above it.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub depth: usize,
    /// The folder that its agent works in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// The preset that makes its agent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preset: Option<String>,
    /// The model that was chosen in the place of that preset's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<ModelName>,
    /// That preset's parameters.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub params: Value,
    /// Whether its agent was given more than the preset, which opening it must supply again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ad_hoc: bool,
    /// How many plugins and tool lists its agent had of its own.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub guards: usize,
}

/// Where a fork leaves the session that it was made from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForkPoint {
    /// That session, which may have been deleted since.
    pub session: SessionId,
    /// How many events the two share.
    pub len: u64,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl SessionHeader {
    /// A header with only an id.
    pub fn new(id: SessionId) -> Self {
        Self {
            id,
            created_at: 0,
            owner: None,
            forked_from: None,
            parent: None,
            subagent: None,
            charged_as: None,
            depth: 0,
            cwd: None,
            preset: None,
            model: None,
            params: Value::Null,
            ad_hoc: false,
            guards: 0,
        }
    }

    /// How many events it shares with the session that it was forked from.
    pub fn shared_len(&self) -> u64 {
        self.forked_from.as_ref().map_or(0, |point| point.len)
    }
}
