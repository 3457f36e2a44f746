use std::sync::Arc;

use dsh_core::cordis::{self, BoxPlugin, Context, IntoPlugin, Result};
use dsh_core::web::{Hit, WebSearch};
use reqwest::header::ACCEPT;
use reqwest::{Client, Url};
use serde::Deserialize;

use crate::credentials::look_up;
use crate::http::{client, service};

#[derive(Deserialize, Default)]
#[serde(default)]
struct Results {
    results: Vec<Found>,
    /// Each with its name and what went wrong.
    unresponsive_engines: Vec<Vec<String>>,
    web: Option<Box<Results>>,
}

#[derive(Deserialize)]
struct Found {
    url: Option<String>,
    title: Option<String>,
    #[serde(alias = "description")]
    content: Option<String>,
}

impl Results {
    fn hits(self, limit: usize) -> impl Iterator<Item = Hit> {
        let hit = |found: Found| {
            let (title, snippet) =
                (found.title.unwrap_or_default(), found.content.unwrap_or_default());
            Some(Hit { url: found.url?, title, snippet })
        };
        self.results.into_iter().filter_map(hit).take(limit)
    }
}

fn below(base: &str, path: &str) -> Result<Url> {
    let mut url = Url::parse(base)?;
    url.set_path(&format!(
        "{}/{path}",
        url.path().trim_end_matches('/').trim_end_matches(path).trim_end_matches('/')
    ));
    Ok(url)
}

/// Plugin: provides [`WebSearch`] from a [SearXNG](https://docs.searxng.org) server, which you can host. Its
/// `search.formats` must include `json`. Needs the `web` feature.
///
/// ```
/// let search = dsh_providers::searxng("http://localhost:8888");
/// ```
pub fn searxng(url: impl Into<String>) -> BoxPlugin {
    let url = url.into();
    let provide = |ctx: Context| async move {
        let server = Searxng { client: client::for_service(&url)?, url: below(&url, "search")? };
        ctx.provide::<dyn WebSearch>(Arc::new(server))?;
        Ok(())
    };
    provide.named("searxng").provides::<dyn WebSearch>()
}

struct Searxng {
    client: Client,
    url: Url,
}

#[cordis::service]
impl WebSearch for Searxng {
    async fn search(&self, query: &str, limit: usize) -> Result<Vec<Hit>> {
        let mut url = self.url.clone();
        // SearXNG reads a word that begins with one of these as an order, such as to redirect.
        let words =
            query.split_whitespace().map(|word| word.trim_start_matches(['!', ':', '<', '?']));
        url.query_pairs_mut()
            .append_pair("q", &Vec::from_iter(words).join(" "))
            .append_pair("format", "json");
        let advice = "see that it runs there, with `json` in `search.formats`";
        let answer = service::answer(self.client.get(url), None)
            .await
            .map_err(|why| format!("SearXNG {why}; {advice}"))?;
        let found: Results = serde_json::from_slice(&answer)
            .map_err(|_| format!("SearXNG sent no JSON; {advice}"))?;
        if found.results.is_empty() && !found.unresponsive_engines.is_empty() {
            return Err(format!(
                "SearXNG found nothing, and these engines failed: {:?}",
                found.unresponsive_engines
            )
            .into());
        }
        Ok(found.hits(limit).collect())
    }
}

/// Plugin: provides [`WebSearch`] from the Brave Search API, with the [credential](dsh_core::credentials)
/// `BRAVE_API_KEY`. `BRAVE_BASE_URL` changes its address. Needs the `web` feature.
///
/// ```
/// let builder = dsh_core::Harness::builder().plugin(dsh_providers::brave_search());
/// ```
pub fn brave_search() -> BoxPlugin {
    let provide = |ctx: Context| async move {
        ctx.provide::<dyn WebSearch>(Arc::new(Brave {
            ctx: ctx.clone(),
            clients: Default::default(),
        }))?;
        Ok(())
    };
    provide.named("brave_search").provides::<dyn WebSearch>()
}

struct Brave {
    ctx: Context,
    clients: client::Clients,
}

#[cordis::service]
impl WebSearch for Brave {
    async fn search(&self, query: &str, limit: usize) -> Result<Vec<Hit>> {
        let key = look_up(&self.ctx, "BRAVE_API_KEY")
            .await?
            .ok_or("Brave Search needs a key; set BRAVE_API_KEY")?;
        let base = look_up(&self.ctx, "BRAVE_BASE_URL").await?;
        let mut url = below(
            base.as_ref().map_or("https://api.search.brave.com/res/v1", |it| it.expose()),
            "web/search",
        )?;
        let count = limit.clamp(1, 20).to_string();
        url.query_pairs_mut().extend_pairs([
            ("q", query),
            ("count", &count),
            ("text_decorations", "false"),
        ]);
        let request = self.clients.for_url(&url).map_err(ToString::to_string)?.get(url);
        let token = service::secret_header(&key)?;
        let request =
            request.header(ACCEPT, "application/json").header("x-subscription-token", token);
        let answer = service::answer(request, Some(&key))
            .await
            .map_err(|why| format!("Brave Search {why}"))?;
        let found: Results =
            serde_json::from_slice(&answer).map_err(|_| "Brave Search sent no JSON")?;
        let plain = |hit: Hit| Hit {
            title: unescaped(&hit.title),
            snippet: unescaped(&hit.snippet),
            ..hit
        };
        Ok(found.web.unwrap_or_default().hits(limit).map(plain).collect())
    }
}

/// Brave escapes its text for HTML, even with no tags in it.
fn unescaped(text: &str) -> String {
    let escapes = [("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&#x27;", "'"), ("&amp;", "&")];
    escapes.iter().fold(text.into(), |text: String, (escape, plain)| text.replace(escape, plain))
}
