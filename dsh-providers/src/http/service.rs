//! Plain requests to services other than models. Each error reads on from the service's name.

use dsh_core::credentials::Secret;
use reqwest::header::HeaderValue;
use reqwest::{RequestBuilder, Response};

const MAX_ANSWER_BYTES: usize = 8 << 20;

pub(crate) fn secret_header(value: &Secret) -> Result<HeaderValue, &'static str> {
    let mut value =
        HeaderValue::try_from(value.expose()).map_err(|_| "a key has a control character")?;
    value.set_sensitive(true);
    Ok(value)
}

/// An error with its causes, and without the address, which may hold a key.
pub(crate) fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}

/// The first `limit` bytes of a body, and whether it has more.
pub(crate) async fn body_up_to(
    mut response: Response,
    limit: usize,
) -> Result<(Vec<u8>, bool), String> {
    let mut body = Vec::new();
    while let Some(bytes) =
        response.chunk().await.map_err(|error| format!("broke off: {}", cause(error)))?
    {
        body.extend_from_slice(&bytes);
        if body.len() > limit {
            body.truncate(limit);
            return Ok((body, true));
        }
    }
    Ok((body, false))
}

/// The response, if its status is a success. `key` is kept out of the error.
pub(crate) async fn accepted(
    request: RequestBuilder,
    key: Option<&Secret>,
) -> Result<Response, String> {
    let response =
        request.send().await.map_err(|error| format!("can't be reached: {}", cause(error)))?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let (body, _) = body_up_to(response, super::MAX_ERROR_BYTES).await.unwrap_or_default();
    let mut said = String::from_utf8_lossy(&body).into_owned();
    if let Some(key) = key.map(Secret::expose).filter(|key| !key.is_empty()) {
        said = said.replace(key, "[redacted]");
    }
    Err(format!("answered {status}: {:.300}", said.trim()))
}

/// The whole body of an [`accepted`] response.
pub(crate) async fn answer(
    request: RequestBuilder,
    key: Option<&Secret>,
) -> Result<Vec<u8>, String> {
    match body_up_to(accepted(request, key).await?, MAX_ANSWER_BYTES).await? {
        (body, false) => Ok(body),
        (_, true) => Err("sent more than 8 MiB".into()),
    }
}
