//! Posting a request, and reading its reply as server-sent events.

mod body;
mod events;
mod failure;

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(crate) use body::{Body, Pieces};
use dsh_core::model::{Chunk, ChunkStream};
use dsh_core::session::{ErrorCode, Failure};
use futures_util::{TryStreamExt, stream};
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use reqwest::{Client, Response, Url, redirect};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use events::Events;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The most that is read of a body which only explains a failure.
const MAX_ERROR_BYTES: usize = 16 * 1024;

/// Turns one protocol's events into chunks.
pub(crate) trait Reader: Send + 'static {
    /// Reads one event's data. Returns whether it is the last.
    fn read(&mut self, data: &str, chunks: &mut impl Extend<Chunk>) -> Result<bool, ReadError>;

    /// Whether the reply may end here.
    fn is_complete(&self) -> bool;

    /// Adds the last chunks of a complete reply.
    fn finish(&mut self, chunks: &mut impl Extend<Chunk>);
}

pub(crate) enum ReadError {
    Unreadable(serde_json::Error),
    /// The server's own error object.
    Reported(Value),
    /// A finish reason that means failure.
    Stopped(ErrorCode, String),
}

/// Made at first use, since loading the system's trust roots takes longer than a whole local turn.
#[derive(Default)]
pub(crate) struct Clients {
    /// For plain HTTP on this machine: no roots and no proxy.
    local: OnceLock<reqwest::Result<Client>>,
    remote: OnceLock<reqwest::Result<Client>>,
}

impl Clients {
    fn for_url(&self, url: &Url) -> Result<&Client, &reqwest::Error> {
        let builder = || {
            Client::builder()
                .user_agent(concat!("dsh/", env!("CARGO_PKG_VERSION")))
                .redirect(redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT)
        };
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        if loopback && url.scheme() == "http" {
            self.local.get_or_init(|| builder().no_proxy().tls_certs_only([]).build()).as_ref()
        } else {
            self.remote.get_or_init(|| builder().build()).as_ref()
        }
    }
}

pub(crate) fn parse_url(provider: &str, base_url: &str) -> Result<Url, Failure> {
    let url = Url::parse(base_url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| {
        let message = format!(
            "the base URL of `{provider}` is not an http(s) address; \
             write it like `http://localhost:8080/v1`"
        );
        Failure::new(ErrorCode::InvalidRequest, message)
    })
}

/// Where one request goes.
pub(crate) struct Endpoint {
    provider: String,
    url: Url,
    key: Option<SecretString>,
    /// What to tell the user to check when the key is refused.
    key_source: String,
    idle_timeout: Duration,
}

impl Endpoint {
    pub(crate) fn new(
        provider: &str,
        base_url: &str,
        path: &str,
        key: Option<SecretString>,
        key_source: String,
        idle_timeout: Duration,
    ) -> Result<Self, Failure> {
        let mut url = parse_url(provider, base_url)?;
        // People also paste the whole address.
        let base = url.path().trim_end_matches('/');
        url.set_path(&format!("{}{path}", base.strip_suffix(path).unwrap_or(base)));
        Ok(Self { provider: provider.to_owned(), url, key, key_source, idle_timeout })
    }

    /// Posts `body`, and streams what `reader` makes of the reply.
    pub(crate) fn stream(
        self,
        clients: Arc<Clients>,
        body: Body,
        reader: impl Reader,
    ) -> ChunkStream {
        let events = async move {
            let response = self.post(&clients, body).await?;
            Ok::<_, Failure>(Events::new(self, response, reader).into_stream())
        };
        Box::pin(stream::once(Box::pin(events)).try_flatten())
    }

    async fn post(&self, clients: &Clients, body: Body) -> Result<Response, Failure> {
        if tokio::runtime::Handle::try_current().is_err() {
            return Err(
                self.failure(ErrorCode::Plugin, "can be reached only from a Tokio executor")
            );
        }
        let client = clients.for_url(&self.url).map_err(|error| self.unreachable(error))?;
        let mut request = client
            .post(self.url.clone())
            .header(CONTENT_TYPE, HeaderValue::from_static("application/json"))
            .header(ACCEPT, HeaderValue::from_static("text/event-stream"))
            .body(reqwest::Body::wrap(body));
        if let Some(key) = &self.key {
            let bearer = HeaderValue::try_from(format!("Bearer {}", key.expose_secret()));
            let mut bearer = bearer.map_err(|_| {
                let why = format!("was not asked: {} has a control character", self.key_source);
                self.failure(ErrorCode::InvalidCredential, why)
            })?;
            bearer.set_sensitive(true);
            request = request.header(AUTHORIZATION, bearer);
        }
        let sent = tokio::time::timeout(self.idle_timeout, request.send()).await;
        let mut response =
            sent.map_err(|_| self.quiet())?.map_err(|error| self.unreachable(&error))?;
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
        // The status is the answer; a body that is slow to explain it is not waited for.
        tokio::time::timeout(self.idle_timeout.min(CONNECT_TIMEOUT), read).await.ok();
        Err(self.refused(&response, &body))
    }
}
