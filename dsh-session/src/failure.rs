//! Failures as the log keeps them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Why a request, a tool call or a turn failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "camelCase")]
#[error("{message}")]
#[non_exhaustive]
pub struct Failure {
    /// The kind of failure, for programs.
    pub code: ErrorCode,
    /// The cause and the way out, for people and models.
    pub message: String,
    /// The HTTP status, if there was one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// How long the provider asked callers to wait, in milliseconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_after_ms: Option<u64>,
    /// For [`ErrorCode::Limit`], which one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<Box<str>>,
}

impl Failure {
    /// A failure with no HTTP details.
    pub fn new(code: ErrorCode, message: impl fmt::Display) -> Self {
        Self { code, message: message.to_string(), status: None, retry_after_ms: None, limit: None }
    }

    /// A limit has been reached. A turn that fails with this ends as
    /// [`Limit`](crate::event::EndReason::Limit).
    pub fn limit(name: String) -> Self {
        let failure =
            Self::new(ErrorCode::Limit, format_args!("the limit on {name} has been reached"));
        Self { limit: Some(name.into()), ..failure }
    }

    /// The failure inside `error` if there is one, and otherwise `error` under `code`.
    pub fn from_error(error: &cordis::Error, code: ErrorCode) -> Self {
        error.downcast_ref::<Self>().cloned().unwrap_or_else(|| Self::new(code, error))
    }
}

/// The stable code of a [`Failure`]. In JSON it is written like `RATE_LIMIT`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[non_exhaustive]
pub enum ErrorCode {
    /// No adapter is registered for the provider.
    NoAdapter,
    /// The key is missing, wrong, or not allowed to do this.
    InvalidCredential,
    /// The provider has no such model.
    UnknownModel,
    /// The provider refused the request as it stands.
    InvalidRequest,
    /// The request doesn't fit the model's context window.
    ContextWindowExceeded,
    /// The account has no credit left.
    Quota,
    /// Too many requests.
    RateLimit,
    /// The provider failed.
    Server,
    /// The provider went quiet.
    Timeout,
    /// The connection could not be made, or was lost.
    Transport,
    /// The reply could not be read.
    InvalidResponse,
    /// The reply had no text, reasoning or call.
    EmptyResponse,
    /// The provider's content filter stopped the reply.
    ContentFilter,
    /// A request differed from the log, and so was not sent.
    UnloggedRequest,
    /// A budget is spent, or another limit is reached.
    Limit,
    /// A budget caps the cost, and the model's price is not known.
    UnknownPrice,
    /// The answer is not a valid value of the type that was asked for.
    InvalidOutput,
    /// There is no answer yet, because the turn is parked.
    Waiting,

    /// The tool doesn't exist, or was not offered.
    UnknownTool,
    /// The arguments don't fit the tool's schema.
    InvalidArgs,
    /// The tool's value could not be turned into JSON, or logged.
    InvalidToolOutput,
    /// A policy, a guard or a person refused the call, or its result.
    Denied,
    /// The tool returned an error, or panicked.
    ToolFailed,
    /// The tool outlasted its timeout.
    ToolTimeout,
    /// The tool was cancelled while it ran.
    Aborted,
    /// The turn was cancelled before the tool ran.
    AbortedBeforeDispatch,
    /// The turn ended before the tool ran.
    ToolNotStarted,
    /// The tool was started, and its outcome is not in the log.
    ToolOutcomeUnknown,

    /// The operation was refused because the turn is cancelled or the agent is disposed.
    Cancelled,
    /// The process stopped while the reply was streaming.
    Interrupted,
    /// The store could not keep the log.
    Store,
    /// A loop, a listener or another plugin failed.
    Plugin,
    /// A code that this version doesn't know.
    #[serde(untagged)]
    Other(String),
}

impl ErrorCode {
    /// Whether the same request may succeed if it is sent again.
    pub fn is_transient(&self) -> bool {
        use ErrorCode::{EmptyResponse, RateLimit, Server, Timeout, Transport};
        matches!(self, EmptyResponse | RateLimit | Server | Timeout | Transport)
    }
}
