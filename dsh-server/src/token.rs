//! Tokens in requests.

use axum::http::{HeaderMap, header};
use dsh_core::credentials::Secret;
use subtle::ConstantTimeEq;

pub(crate) fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// An empty token admits no one.
pub(crate) fn is(token: &Secret, given: &str) -> bool {
    !token.expose().is_empty() && bool::from(given.as_bytes().ct_eq(token.expose().as_bytes()))
}
