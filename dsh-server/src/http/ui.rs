//! The page, and the slots that plugins fill.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use axum::extract::{OriginalUri, Path};
use axum::http::header::CONTENT_TYPE;
use axum::response::{Html, IntoResponse};
use axum::routing::get;
use axum::{Extension, Router};
use dsh_core::cordis::{Effect, Registry};
use dsh_core::prelude::*;

use super::hub::Hub;
use super::problem::Problem;

const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../ui/", $name)))),*] };
}

/// The registry of the web UI's modules. Each adds panels or tool renderers, and leaves open pages within two seconds of
/// its effect being undone. [`Server`](super::Server) provides it.
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_server::Slots;
///
/// const MODULE: &str = r#"export default (ui) => {
///     ui.renderer("weather", ({ text }) => ui.h("p", {}, "☀ ", text));
///     ui.panel({ id: "about", title: "About", render: (root) => root.append("Made by us.") });
/// }"#;
///
/// async fn weather_ui(ctx: Context, slots: Inject<Slots>) -> Result<()> {
///     slots.register(&ctx, "weather", MODULE)?;
///     Ok(())
/// }
/// ```
#[cordis::service(name = "slots")]
#[derive(Debug)]
pub struct Slots(Registry<Module>);

#[derive(Debug)]
struct Module {
    source: Arc<str>,
    /// A browser loads each address once, so it changes with the source.
    file: String,
}

impl Slots {
    pub(super) fn new() -> Self {
        Self(Registry::new("module of the web UI"))
    }

    /// Adds a JavaScript module, whose default export gets the page's `ui`. It runs with the rights of whoever has the page
    /// open. `ctx` must be in the server's scope, and not in a preset's.
    ///
    /// # Errors
    /// If there is one of this name.
    #[track_caller]
    pub fn register(
        &self,
        ctx: &Context,
        name: &str,
        source: impl Into<Arc<str>>,
    ) -> Result<Effect, cordis::KernelError> {
        let source = source.into();
        let file = format!(
            "{:016x}.js",
            BuildHasherDefault::<DefaultHasher>::default().hash_one((name, &source))
        );
        self.0.insert(ctx, name, Module { source, file })
    }
}

/// Each module's address, from that of the page, and its source.
pub(super) fn modules(hub: &Hub) -> Vec<(String, Arc<str>)> {
    let all = hub.ctx.get::<Slots>().map(|it| it.0.list(&hub.ctx)).unwrap_or_default();
    all.iter().map(|it| (format!("slots/{}", it.file), it.source.clone())).collect()
}

/// Plugin: the web UI's own panels, which are the chat, the flight recorder and the runtime, and its tool cards. With no
/// module in the [`Slots`] there is no page.
///
/// # Errors
/// If it is mounted twice.
pub async fn web_ui(ctx: Context, slots: Inject<Slots>) -> Result<()> {
    for (name, source) in files!("cards.js", "chat.js", "recorder.js", "runtime.js") {
        slots.register(&ctx, name, source)?;
    }
    Ok(())
}

async fn page(
    Extension(hub): Extension<Arc<Hub>>,
    OriginalUri(uri): OriginalUri,
) -> Result<Html<String>, Problem> {
    modules(&hub).first().ok_or_else(|| Problem::not_found("page; mount the plugin `web_ui`"))?;
    // Addresses are relative, so that it works wherever it is nested.
    let last = uri.path().rsplit('/').next().unwrap_or_default();
    let folder = String::from_iter(last.chars().map(|it| format!("&#{};", u32::from(it))));
    Ok(Html(
        include_str!("../../ui/index.html")
            .replace("BASE", &if last.is_empty() { ".".into() } else { format!("./{folder}") }),
    ))
}

async fn asset(Path(file): Path<String>) -> Result<impl IntoResponse, Problem> {
    let all = files!(
        "app.js",
        "api.js",
        "asks.js",
        "composer.js",
        "transcript.js",
        "dom.js",
        "markdown.js",
        "session.js",
        "sidebar.js",
        "style.css"
    );
    let (name, text) = all
        .into_iter()
        .find(|(name, _)| *name == file)
        .ok_or_else(|| Problem::not_found("file"))?;
    Ok((
        [(CONTENT_TYPE, if name.ends_with(".css") { "text/css; charset=utf-8" } else { SCRIPT })],
        text,
    ))
}

async fn module(
    Extension(hub): Extension<Arc<Hub>>,
    Path(file): Path<String>,
) -> Result<impl IntoResponse, Problem> {
    let found = modules(&hub)
        .into_iter()
        .find(|(address, _)| address.strip_prefix("slots/") == Some(&file));
    Ok(([(CONTENT_TYPE, SCRIPT)], found.ok_or_else(|| Problem::not_found("module"))?.1.to_string()))
}

pub(super) fn routes() -> Router {
    Router::new()
        .route("/", get(page))
        .route("/ui/{file}", get(asset))
        .route("/slots/{file}", get(module))
}
