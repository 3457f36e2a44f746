use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{CallId, Failure};

/// Where a loop or a tool was when it began an operation that may overlap others.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    /// The turn's latest step then, or 0.
    pub step: u32,
    /// How many operations of the same kind and key had begun in that step.
    pub nth: u32,
}

/// The operation that a [`Memo`] is the result of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MemoKind {
    /// Work of the loop's or the tool's own.
    Value,
    /// A side request that failed.
    Side,
    /// A step that didn't open. The value is why no further one may, if that is so.
    Step,
    /// A step's request that failed.
    Request,
    /// A step's calls, which could not all be run.
    Tools,
    /// A choice of settings that carries over to the turn's later steps.
    Settings,
}

/// The data of `turn/memo`: a result that no other event shows.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Memo {
    /// The operation.
    pub kind: MemoKind,
    /// The call whose tool made it. `None` for the loop.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<CallId>,
    /// Its maker's name for it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub key: String,
    /// Where it began.
    pub place: Place,
    /// What it returned.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub value: Value,
    /// Set if it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
}
