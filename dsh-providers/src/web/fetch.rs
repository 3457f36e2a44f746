use std::sync::{Arc, OnceLock};

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use dsh_core::cordis::{self, Context, Plugin, Result};
use dsh_core::credentials::Secret;
use dsh_core::session::{ErrorCode, Failure};
use dsh_core::web::{Page, WebFetch};
use encoding_rs::Encoding;
use reqwest::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, LOCATION};
use reqwest::{Client, Proxy, Response, Url, redirect};

use super::address::{PublicOnly, public_addresses};
use super::markdown;
use crate::http::{client, service};

const MAX_REDIRECTS: usize = 5;
const MAX_BYTES: usize = 5_000_000;

/// Plugin: provides [`WebFetch`] over HTTP. Needs the `web` feature.
///
/// It refuses loopback, private and link-local addresses, after resolving each name and at each redirect. It
/// follows five redirects, reads 5 MB, sends no cookies, and ignores the environment's proxies.
///
/// ```
/// use dsh_core::prelude::*;
///
/// let builder = Harness::builder().plugin(dsh_providers::http_fetch().allow("https://wiki.internal"));
/// ```
pub fn http_fetch() -> HttpFetch {
    HttpFetch { allowed: Vec::new(), proxy: None }
}

/// The plugin that [`http_fetch`] makes.
#[derive(Debug, Clone)]
#[must_use = "it does nothing until it is mounted"]
pub struct HttpFetch {
    allowed: Vec<String>,
    proxy: Option<Secret>,
}

impl HttpFetch {
    /// Lets it fetch from this scheme, host and port, whatever address that has.
    pub fn allow(mut self, origin: impl Into<String>) -> Self {
        self.allowed.push(origin.into());
        self
    }

    /// Fetches all else through this proxy. Names are still checked here first, but the proxy resolves them
    /// again, so it should refuse private addresses too.
    pub fn proxy(self, url: impl AsRef<str>) -> Self {
        Self { proxy: Some(url.into()), ..self }
    }
}

impl Plugin for HttpFetch {
    type Params = ();

    async fn setup(&self, ctx: Context, (): ()) -> Result<()> {
        let allowed = self.allowed.iter().map(|origin| parse(origin)).collect::<Result<_, _>>()?;
        let proxy = self.proxy.as_ref().map(|url| Proxy::all(url.expose())).transpose();
        let proxy = proxy.map_err(|_| "the proxy's address is not valid")?;
        ctx.provide::<dyn WebFetch>(Arc::new(Fetcher {
            allowed,
            proxy,
            clients: Default::default(),
        }))?;
        Ok(())
    }
}

struct Fetcher {
    allowed: Vec<Url>,
    proxy: Option<Proxy>,
    /// For the internet, and for what is allowed. Each is made at first use.
    clients: [OnceLock<Result<Client, String>>; 2],
}

fn is_web(url: &Url) -> bool {
    ["http", "https"].contains(&url.scheme())
}

fn parse(url: &str) -> Result<Url, Failure> {
    let bad = || {
        Failure::new(
            ErrorCode::InvalidArgs,
            "Give a whole address that begins with http:// or https://.",
        )
    };
    Url::parse(url).ok().filter(is_web).ok_or_else(bad)
}

impl Fetcher {
    async fn get(&self, url: &Url) -> Result<Response> {
        let (allowed, host) = (
            self.allowed.iter().any(|it| it.origin() == url.origin()),
            url.host_str().unwrap_or_default(),
        );
        // An address, or a name that goes to a proxy, never meets the client's own resolver.
        if !allowed {
            public_addresses(host).await.map_err(|error| match error.kind() {
                std::io::ErrorKind::PermissionDenied => Failure::new(ErrorCode::Denied, error),
                _ => Failure::new(ErrorCode::ToolFailed, format!("{host} can't be found: {error}")),
            })?;
        }
        let client = self.clients[usize::from(allowed)].get_or_init(|| {
            let builder = client::builder().redirect(redirect::Policy::none()).no_proxy();
            match &self.proxy {
                _ if allowed => builder.build(),
                Some(proxy) => builder.proxy(proxy.clone()).build(),
                None => builder.dns_resolver(PublicOnly).build(),
            }
            .map_err(service::cause)
        });
        let request = client
            .clone()?
            .get(url.clone())
            .header(ACCEPT, "text/markdown, text/html;q=0.9, */*;q=0.5")
            .header(ACCEPT_ENCODING, "identity");
        Ok(request
            .send()
            .await
            .map_err(|error| format!("{host} can't be reached: {}", service::cause(error)))?)
    }
}

#[cordis::service]
impl WebFetch for Fetcher {
    async fn fetch(&self, url: &str) -> Result<Page> {
        let mut url = parse(url)?;
        for _ in 0..=MAX_REDIRECTS {
            let response = self.get(&url).await?;
            let location =
                response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            let Some(location) = location else { return read(url, response).await };
            let next = url.join(&String::from_utf8_lossy(location.as_bytes())).ok().filter(is_web);
            url =
                next.ok_or_else(|| format!("{url} redirects to something other than a web page"))?;
        }
        Err(format!("there were more than {MAX_REDIRECTS} redirects; the last was to {url}").into())
    }
}

fn charset(text: &str) -> Option<&'static Encoding> {
    let label = text.split_once("charset=")?.1.trim_start_matches(['"', '\'', ' ']);
    Encoding::for_label(label.split([';', '"', '\'', '>', '/', ' ']).next()?.as_bytes())
}

async fn read(url: Url, response: Response) -> Result<Page> {
    let kind = response
        .headers()
        .get(CONTENT_TYPE)
        .and_then(|it| it.to_str().ok())
        .unwrap_or("text/plain");
    let (status, kind) = (response.status().as_u16(), kind.to_ascii_lowercase());
    let not_text = || format!("{url} is not text ({kind:.100})");
    if !["text/", "json", "xml", "javascript", "yaml", "toml", "octet-stream", "/x-"]
        .iter()
        .any(|it| kind.contains(it))
        || kind.contains("openxml")
    {
        return Err(not_text().into());
    }
    if response.headers().get(CONTENT_ENCODING).is_some_and(|it| it != "identity") {
        return Err(format!("{url} is sent only compressed, which can't be read").into());
    }
    let (body, cut_off) =
        service::body_up_to(response, MAX_BYTES).await.map_err(|why| format!("{url} {why}"))?;
    let is_html = kind.contains("html");
    let head = String::from_utf8_lossy(&body[..body.len().min(1024)]).to_ascii_lowercase();
    let in_page = charset(&head).filter(|_| is_html).map(Encoding::output_encoding);
    let named = charset(&kind).or(in_page);
    let convert = move || {
        let encoding = named.unwrap_or_else(|| {
            let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
            detector.feed(&body, !cut_off);
            detector.guess(None, Utf8Detection::Allow)
        });
        let text = encoding.decode(&body).0;
        if is_html { markdown::from_html(&text) } else { Ok((text.into_owned(), false)) }
    };
    match tokio::task::spawn_blocking(convert).await?? {
        (text, _) if text.contains('\0') => Err(not_text().into()),
        (text, too_hard) => {
            Ok(Page { url: url.into(), status, text, cut_off: cut_off || too_hard })
        }
    }
}
