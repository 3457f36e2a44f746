use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::extract::{Path, Query};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{Html, IntoResponse, Redirect};
use axum::routing::get;
use axum::{Json, Router};
use dsh_core::credentials::{Credentials, Secret};
use dsh_core::testing::{check_web_fetch, check_web_search};
use dsh_core::web::{WebFetch, WebSearch};
use dsh_providers::{brave_search, http_fetch, searxng};
use parking_lot::Mutex;

use crate::support::*;

type Parameters = Query<HashMap<String, String>>;

async fn fetching_from(site: Router) -> Result<(User, String)> {
    let url = serve(site).await?;
    Ok((
        User::of(builder().plugin(http_fetch().allow(&url)).plugin(dsh_tools::web_fetch_tool))
            .await?,
        url,
    ))
}

#[tokio::test]
async fn fetching_conforms() -> Result<()> {
    let page =
        Arc::new(Mutex::new((StatusCode::OK, [("content-type", String::new())], Vec::new())));
    let served = page.clone();
    let (user, url) =
        fetching_from(Router::new().fallback(async move || served.lock().clone())).await?;
    let put = async |status: u16, kind: &str, body: &[u8]| {
        *page.lock() = (status.try_into().unwrap(), [("content-type", kind.into())], body.into());
        url.clone()
    };
    check_web_fetch(&*user.harness.context().get::<dyn WebFetch>().unwrap(), put).await;
    Ok(())
}

#[tokio::test]
async fn a_private_address_is_refused_however_it_is_spelt_or_reached() -> Result<()> {
    let visits = Arc::new(AtomicUsize::new(0));
    let count = visits.clone();
    let private =
        serve(Router::new().fallback(async move || count.fetch_add(1, SeqCst).to_string())).await?;
    let to = async |Query(it): Parameters| Redirect::temporary(&it["url"]);
    let (user, site) = fetching_from(Router::new().route("/to", get(to))).await?;
    for host in
        ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]", "user@127.0.0.1"]
    {
        let url = private.replace("127.0.0.1", host);
        for url in [format!("{site}/to?url={url}"), url] {
            user.fails("web_fetch", json!({ "url": url }), "is a private or local address").await;
        }
    }
    user.fails(
        "web_fetch",
        json!({ "url": format!("{site}/to?url=file:///") }),
        "other than a web page",
    )
    .await;
    assert_eq!(visits.load(SeqCst), 0);
    Ok(())
}

#[tokio::test]
async fn redirects_sizes_and_nesting_have_limits() -> Result<()> {
    let hop = async |Path(left): Path<u8>| match left {
        0 => Html("<title>Tea</title><img alt='a pot' src='data:x'><ul><li>hot").into_response(),
        _ => Redirect::to(&(left - 1).to_string()).into_response(),
    };
    let endless = async || {
        axum::body::Body::from_stream(futures_util::stream::repeat(Ok::<_, String>(
            "more ".repeat(9999),
        )))
    };
    let site = Router::new()
        .route("/hop/{left}", get(hop))
        .route("/endless", get(endless))
        .route("/deep", get(async || Html(format!("top{}", "<div><b>".repeat(500_000)))));
    let (user, site) = fetching_from(site).await?;
    let at = |path| json!({ "url": format!("{site}/{path}") });
    assert_eq!(
        user.ok("web_fetch", at("hop/5")).await,
        format!("{site}/hop/0 (HTTP 200)\n\nTea\n\n[image: a pot]\n\n*   hot")
    );
    user.fails("web_fetch", at("hop/6"), "more than 5 redirects").await;
    user.fails("web_fetch", at("gone"), "(HTTP 404)").await;
    for path in ["endless", "deep"] {
        let page = user.ok("web_fetch", at(path)).await;
        assert!(page.len() <= 100_000 && page.contains("[The page goes on"), "{path}");
    }
    Ok(())
}

#[tokio::test]
async fn a_small_page_makes_a_small_text() -> Result<()> {
    let page = async |Path(name): Path<String>| {
        Html(match &*name {
            "wide" => format!("<table><tr><th>{}{}", "x".repeat(30_000), "<tr><td>y".repeat(5000)),
            "sparse" => format!("<table><tr>{}{}", "<th>x".repeat(5000), "<tr><td>y".repeat(5000)),
            "quoted" => format!("{}<pre>{}", "<blockquote>".repeat(120), "y\n".repeat(5000)),
            _ => format!("<p><a href={}>{}", "x".repeat(500_000), "<p>y".repeat(5000)),
        })
    };
    let latin = async || ([("content-type", "text/html")], *b"<meta charset='ISO-8859-15'>5 \xa4");
    let packed = async || ([("content-encoding", "x-unknown")], "??");
    let site = Router::new().route("/latin", get(latin)).route("/packed", get(packed));
    let (user, site) = fetching_from(site.route("/{name}", get(page))).await?;
    let web = user.harness.context().get::<dyn WebFetch>().unwrap();
    for name in ["wide", "sparse", "quoted"] {
        let page = web.fetch(&format!("{site}/{name}")).await?;
        assert!(page.text.len() < 100_000, "{name}: {}", page.text.len());
        assert_eq!((page.text.matches('y').count(), page.cut_off), (5000, false), "{name}");
    }
    let repeated = web.fetch(&format!("{site}/repeated")).await?;
    assert!(repeated.cut_off && repeated.text.len() <= 5_000_000);
    assert_eq!(web.fetch(&format!("{site}/latin")).await?.text, "5 €");
    user.fails("web_fetch", json!({ "url": format!("{site}/packed") }), "only compressed").await;
    Ok(())
}

/// Three hits for each query, of which the first is always the same.
fn hits(query: &str, snippet: &str, text: &str) -> Value {
    let url = |rank| {
        if rank == 0 {
            "https://example.org/".into()
        } else {
            format!("https://example.org/{}/{rank}", query.len())
        }
    };
    (0..3)
        .map(|rank| json!({ "title": format!("{query} {rank}"), "url": url(rank), snippet: text }))
        .collect()
}

struct Keys(Mutex<&'static str>, String);

#[cordis::service]
impl Credentials for Keys {
    async fn get(&self, name: &str) -> Result<Option<Secret>> {
        Ok(Some(if name == "BRAVE_API_KEY" {
            (*self.0.lock()).into()
        } else {
            self.1.as_str().into()
        }))
    }
}

#[tokio::test]
async fn brave_conforms_and_the_tool_merges_its_queries() -> Result<()> {
    let search = async |headers: HeaderMap, Query(it): Parameters| {
        match headers["x-subscription-token"].to_str().unwrap() {
        "right" if it["q"] == "fail" => StatusCode::TOO_MANY_REQUESTS.into_response(),
        "right" => Json(json!({ "type": "search", "web": { "results": hits(&it["q"], "description", "a &amp; b") } })).into_response(),
        other => (StatusCode::UNPROCESSABLE_ENTITY, format!("the token {other} is invalid")).into_response(),
    }
    };
    let keys = Arc::new(Keys(
        "right".into(),
        serve(Router::new().route("/web/search", get(search))).await?,
    ));
    let user = User::of(
        builder()
            .provide::<dyn Credentials>(keys.clone())
            .plugin(brave_search())
            .plugin(dsh_tools::web_search_tool),
    )
    .await?;
    check_web_search(&*user.harness.context().get::<dyn WebSearch>().unwrap(), "tea").await;

    let found = user.ok("web_search", json!({ "queries": ["tea", "a&q=#b", "fail"] })).await;
    let titles = Vec::from_iter(found.split("\n\n").map(|hit| hit.lines().next().unwrap()));
    assert_eq!(titles[..5], ["tea 0", "tea 1", "a&q=#b 1", "tea 2", "a&q=#b 2"]);
    assert_has(titles[5], "\"fail\" failed: Brave Search answered 429");
    user.fails("web_search", json!({ "queries": [] }), "one to four").await;
    *keys.0.lock() = "wrong";
    user.fails("web_search", json!({ "queries": ["tea"] }), "the token [redacted] is invalid")
        .await;
    Ok(())
}

#[tokio::test]
#[ignore = "needs Debian's searx, which has the API of SearXNG"]
async fn a_real_searx_conforms() -> Result<()> {
    let engine = async |Query(it): Parameters| match &*it["q"] {
        "fail" => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        query => Json(json!({ "hits": hits(query, "text", "a & b") })).into_response(),
    };
    let engine = serve(Router::new().route("/", get(engine))).await?;
    let (folder, port) =
        (tempfile::tempdir()?, std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port());
    // YAML reads JSON.
    let settings = json!({
        "general": { "instance_name": "test", "debug": false },
        "brand": {},
        "search": { "ban_time_on_fail": 0, "max_ban_time_on_fail": 0, "safe_search": 0, "autocomplete": "", "default_lang": "" },
        "server": { "port": port, "bind_address": "127.0.0.1", "secret_key": "test", "base_url": false, "image_proxy": false },
        "ui": {
            "static_path": "/usr/share/python3-searx/static", "templates_path": "/usr/share/python3-searx/templates",
            "default_theme": "oscar", "default_locale": "",
        },
        "outgoing": { "request_timeout": 10.0, "useragent_suffix": "" },
        "engines": [{
            "name": "own", "shortcut": "o", "engine": "json_engine", "search_url": format!("{engine}/?q={{query}}"), "enable_http": true,
            "results_query": "hits", "url_query": "url", "title_query": "title", "content_query": "text",
        }],
        "locales": { "en": "English" },
        "doi_resolvers": { "none": "http://127.0.0.1/" },
        "default_doi_resolver": "none",
    });
    let path = folder.path().join("settings.yml");
    std::fs::write(&path, settings.to_string())?;
    let mut searx = tokio::process::Command::new("/usr/bin/python3");
    searx.args(["-m", "searx.webapp"]).env_clear().env("SEARX_SETTINGS_PATH", path);
    let _searx = searx
        .stdout(std::process::Stdio::null())
        .stderr(std::process::Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    eventually(|| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()).await;

    let user = User::of(
        builder()
            .plugin(searxng(format!("http://127.0.0.1:{port}/")))
            .plugin(dsh_tools::web_search_tool),
    )
    .await?;
    check_web_search(&*user.harness.context().get::<dyn WebSearch>().unwrap(), "tea").await;
    assert_has(
        &user.ok("web_search", json!({ "queries": ["css !!g"] })).await,
        "css g 0\nhttps://example.org/\na & b",
    );
    user.fails("web_search", json!({ "queries": ["fail"] }), "these engines failed").await;
    Ok(())
}
