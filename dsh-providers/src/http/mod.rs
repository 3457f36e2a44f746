//! Posting a request, and reading its reply as server-sent events.

mod body;
pub(crate) mod client;
mod events;
mod failure;
#[cfg(any(feature = "e2b", feature = "mcp", feature = "web"))]
#[cfg_attr(not(all(feature = "e2b", feature = "web")), allow(dead_code))]
pub(crate) mod service;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use body::{Body, Pieces};
use client::Clients;
use dsh_core::credentials::Secret;
use dsh_core::model::{Chunk, ChunkStream};
use dsh_core::session::{ErrorCode, Failure};
use events::Events;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Response, Url};
use serde_json::Value;

use crate::Protocol;

/// The most that is read of a body which only explains a failure, and how long that is waited for.
const MAX_ERROR_BYTES: usize = 16 * 1024;
const ERROR_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) type Chunks = VecDeque<Chunk>;

/// Turns one protocol's events into chunks.
pub(crate) trait Reader: Send + 'static {
    /// Reads one event's data. Returns whether it is the last.
    fn read(&mut self, data: &str, chunks: &mut Chunks) -> Result<bool, ReadError>;

    /// Whether the reply may end here.
    fn is_complete(&self) -> bool;

    /// Adds the last chunks of a complete reply.
    fn finish(&mut self, chunks: &mut Chunks);
}

/// More of a call's arguments.
pub(crate) fn arguments(index: u32, arguments: String) -> Chunk {
    Chunk::ToolCall { index, id: String::new(), name: String::new(), arguments }
}

pub(crate) enum ReadError {
    Unreadable(serde_json::Error),
    /// The server's own error object.
    Reported(Value),
    /// A finish reason that means failure.
    Stopped(ErrorCode, String),
}

impl ReadError {
    pub(crate) fn stopped(code: ErrorCode, reason: &str) -> Self {
        let word = reason.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '_').take(60);
        Self::Stopped(code, format!("the reason `{}`", String::from_iter(word)))
    }
}

impl From<serde_json::Error> for ReadError {
    fn from(error: serde_json::Error) -> Self {
        Self::Unreadable(error)
    }
}

/// How one provider is reached, whatever its address and key are at the moment.
pub(crate) struct Route {
    pub(crate) provider: String,
    pub(crate) clients: Arc<Clients>,
    /// The user's own.
    pub(crate) headers: HeaderMap,
    /// In the place of the protocol's.
    pub(crate) key_header: Option<&'static str>,
    /// What to tell the user to check when the key is refused.
    pub(crate) key_source: String,
}

/// Where one request goes.
pub(crate) struct Endpoint {
    pub(crate) route: Arc<Route>,
    pub(crate) protocol: Protocol,
    pub(crate) url: Url,
    pub(crate) key: Option<Secret>,
}

impl Endpoint {
    /// Posts `body`, and streams what `reader` makes of the reply.
    pub(crate) async fn stream(
        self,
        body: Body,
        reader: Box<dyn Reader>,
    ) -> Result<ChunkStream, Failure> {
        let response = self.post(body).await?;
        Ok(Box::pin(Events::new(self, response, reader)))
    }

    fn headers(&self) -> Result<HeaderMap, Failure> {
        let mut headers = HeaderMap::with_capacity(8);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(ACCEPT, HeaderValue::from_static("text/event-stream"));
        for (name, value) in self.protocol.headers() {
            headers.insert(*name, HeaderValue::from_static(value));
        }
        if let Some(key) = &self.key {
            let (name, scheme) =
                self.route.key_header.map_or(self.protocol.key_header(), |it| (it, ""));
            let mut value =
                HeaderValue::try_from([scheme, key.expose()].concat()).map_err(|_| {
                    let why =
                        format!("was not asked: {} has a control character", self.route.key_source);
                    self.failure(ErrorCode::InvalidCredential, why)
                })?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        headers.extend(self.route.headers.clone());
        Ok(headers)
    }

    async fn post(&self, body: Body) -> Result<Response, Failure> {
        if tokio::runtime::Handle::try_current().is_err() {
            return Err(
                self.failure(ErrorCode::Plugin, "can be reached only from a Tokio executor")
            );
        }
        let client =
            self.route.clients.for_url(&self.url).map_err(|error| self.unreachable(error))?;
        let request =
            client.post(self.url.clone()).headers(self.headers()?).body(reqwest::Body::wrap(body));
        let mut response = request.send().await.map_err(|error| self.unreachable(&error))?;
        if response.status().is_success() {
            return Ok(response);
        }
        let mut body = Vec::new();
        let read = async {
            while let Ok(Some(bytes)) = response.chunk().await
                && body.len() < MAX_ERROR_BYTES
            {
                body.extend_from_slice(&bytes);
            }
        };
        tokio::time::timeout(ERROR_TIMEOUT, read).await.ok();
        Err(self.refused(&response, &body))
    }
}
