//! Errors as responses.

use std::fmt::Display;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use dsh_core::SetupError;
use dsh_core::prelude::*;
use dsh_core::session::store::StoreError;
use dsh_core::session::{ErrorCode, Failure};
use serde::Serialize;

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub(super) struct Problem {
    #[serde(skip)]
    status: StatusCode,
    /// What is wrong, and the way out.
    pub(super) error: String,
    /// What only the operator may read, such as a path.
    #[serde(skip)]
    pub(super) cause: Option<String>,
}

impl Problem {
    pub(super) fn new(status: StatusCode, error: impl Display) -> Self {
        Self { status, error: format!("{:.1000}", error.to_string()), cause: None }
    }

    pub(super) fn invalid(why: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, why)
    }

    pub(super) fn conflict(why: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, why)
    }

    pub(super) fn not_found(what: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, format_args!("there is no such {what}"))
    }

    pub(super) fn unavailable(cause: impl Display) -> Self {
        let error = "the server can't do that now, and has reported why; try again later";
        Self { cause: Some(cause.to_string()), ..Self::new(StatusCode::SERVICE_UNAVAILABLE, error) }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(&self)).into_response();
        if self.status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, header::HeaderValue::from_static("Bearer"));
        }
        response.extensions_mut().insert(self);
        response
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::NotFound(_) => Self::not_found("session"),
            StoreError::Locked(_) | StoreError::Fenced(_) => Self::conflict(error),
            StoreError::Refused(_) => Self::invalid(error),
            other => Self::unavailable(other),
        }
    }
}

impl From<SetupError> for Problem {
    fn from(error: SetupError) -> Self {
        match error {
            SetupError::Store(error) => error.into(),
            SetupError::InvalidName(_) | SetupError::Invalid(_) => Self::invalid(error),
            SetupError::Mismatch { .. } => Self::conflict(error),
            other => Self::unavailable(other),
        }
    }
}

impl From<Failure> for Problem {
    fn from(failure: Failure) -> Self {
        match failure.code {
            ErrorCode::InvalidRequest | ErrorCode::Cancelled => Self::conflict(failure),
            _ => Self::unavailable(failure),
        }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Failure::from_error(&error, ErrorCode::Plugin).into()
    }
}
