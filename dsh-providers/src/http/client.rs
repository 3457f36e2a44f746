//! The HTTP clients of a provider.

use std::net::IpAddr;
use std::sync::OnceLock;
use std::time::Duration;

use reqwest::{Client, ClientBuilder, Url, redirect};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Clients {
    /// For plain HTTP on this machine: no roots and no proxy.
    local: OnceLock<reqwest::Result<Client>>,
    /// Made at first use, since loading the system's trust roots takes longer than a whole local turn.
    remote: OnceLock<reqwest::Result<Client>>,
    /// `remote` is the user's, and serves every address.
    custom: bool,
}

pub(crate) fn builder() -> ClientBuilder {
    Client::builder()
        .user_agent(concat!("dsh/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
}

/// A redirect would take the key's header along to another host.
fn build(builder: ClientBuilder) -> reqwest::Result<Client> {
    builder.redirect(redirect::Policy::none()).build()
}

fn is_local(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    loopback && url.scheme() == "http"
}

fn local() -> ClientBuilder {
    builder().no_proxy().tls_certs_only([])
}

/// The client for a service other than a model's.
#[cfg(any(feature = "e2b", feature = "mcp", feature = "web"))]
pub(crate) fn for_service(url: &str) -> dsh_core::Result<Client> {
    let url = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.ok_or("a service's address must begin with `http://` or `https://`")?;
    Ok(build(if is_local(&url) { local() } else { builder() })?)
}

impl Clients {
    pub(crate) fn custom(builder: ClientBuilder) -> reqwest::Result<Self> {
        Ok(Self { local: OnceLock::new(), remote: Ok(build(builder)?).into(), custom: true })
    }

    pub(crate) fn for_url(&self, url: &Url) -> Result<&Client, &reqwest::Error> {
        if is_local(url) && !self.custom {
            self.local.get_or_init(|| build(local())).as_ref()
        } else {
            self.remote.get_or_init(|| build(builder())).as_ref()
        }
    }
}
