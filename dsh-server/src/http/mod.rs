//! The HTTP API and the web UI.

mod access;
mod api;
mod digest;
mod feed;
mod hub;
mod markdown;
mod problem;
mod ui;

use std::sync::Arc;
use std::time::Duration;

pub use access::{Caller, with_token};
use axum::{Router, middleware};
use dsh_core::agent::Agents;
use dsh_core::cordis::Plugin;
use dsh_core::prelude::*;
use dsh_core::session::Sessions;
use hub::Hub;
use serde::Deserialize;
use serde_json::Value;
pub use ui::{Slots, web_ui};

/// In a list of presets or models.
const ANY: &str = "*";

/// Plugin: what the [`router`] serves. It keeps agents open while they are used. It also provides [`Slots`].
///
/// It has the sessions whose preset it serves and whose parameters are its own, or none. To a caller, no other exists.
///
/// ```
/// use axum::{Extension, Router};
/// use dsh_core::prelude::*;
/// use dsh_server::{Caller, Server};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// let support = Preset::new("support").model("deepseek/deepseek-flash");
/// let harness = Harness::builder().plugin(support).plugin(Server::new(["support"])).plugin(dsh_server::web_ui).start().await?;
///
/// // A real app has a middleware here, which adds the caller that it has recognised.
/// let agent = dsh_server::router(&harness).layer(Extension(Caller::new("ada")));
/// let app: Router = Router::new().nest("/agent", agent);
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default)]
#[must_use = "a plugin does nothing until it is mounted"]
pub struct Server {
    /// Those that callers may use, with `*` for all. The first is the default.
    presets: Vec<String>,
    /// Those that callers may choose in the place of a preset's own, with `*` for any.
    models: Vec<String>,
    /// The model of a new session whose caller has chosen none. By default it is the preset's.
    model: Option<String>,
    /// The parameters of its sessions.
    params: Value,
    /// The names by which it may be reached, besides those of loopback.
    hosts: Vec<String>,
    /// The most bytes of a request's body.
    max_body: usize,
    /// The most event streams in all.
    max_streams: usize,
    /// The most event streams of one owner.
    max_streams_per_owner: usize,
    /// After this long without work or a request, an agent is unloaded.
    idle_seconds: f32,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            presets: Vec::new(),
            models: Vec::new(),
            model: None,
            params: Value::Null,
            hosts: Vec::new(),
            max_body: 16 << 20,
            max_streams: 10_000,
            max_streams_per_owner: 100,
            idle_seconds: 600.0,
        }
    }
}

fn texts(all: impl IntoIterator<Item: Into<String>>) -> Vec<String> {
    all.into_iter().map(Into::into).collect()
}

impl Server {
    /// Serves these presets, or with `*` all. The first is the default.
    pub fn new(presets: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { presets: texts(presets), ..Self::default() }
    }

    /// Lets callers choose one of these models, or with `*` any. By default they get the preset's.
    pub fn models(self, models: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { models: texts(models), ..self }
    }

    /// Sets the [parameters](dsh_core::agent::AgentBuilder::params) of its sessions.
    pub fn params(self, params: Value) -> Self {
        Self { params, ..self }
    }

    /// Lets requests name this host, such as `app.example.com`, on any port. By default they must name loopback.
    pub fn allow_host(mut self, host: impl Into<String>) -> Self {
        self.hosts.push(host.into());
        self
    }

    /// Sets the most bytes of a request's body. The default is 16 MiB.
    pub fn max_body(self, max_body: usize) -> Self {
        Self { max_body, ..self }
    }

    /// Sets how many event streams may be open. The defaults are 10,000 and 100.
    pub fn max_streams(self, in_all: usize, per_owner: usize) -> Self {
        Self { max_streams: in_all, max_streams_per_owner: per_owner, ..self }
    }

    /// Sets after how long without work or a request an agent is unloaded. The default is ten minutes.
    pub fn unload_after(self, idle: Duration) -> Self {
        Self { idle_seconds: idle.as_secs_f32(), ..self }
    }
}

impl Plugin for Server {
    type Params = (Inject<Agents>, Inject<Sessions>);

    async fn setup(&self, ctx: Context, (agents, sessions): Self::Params) -> Result<()> {
        if self.presets.is_empty() {
            return Err("name the `presets` that it serves, or `*` for all".into());
        }
        let idle = Duration::try_from_secs_f32(self.idle_seconds)
            .map_err(|error| format!("`idle_seconds`: {error}"))?;
        ctx.provide(Arc::new(Slots::new()))?;
        ctx.provide(Hub::start(&ctx, self.clone(), idle, agents.0, sessions.0))?;
        Ok(())
    }

    fn name(&self) -> &str {
        "server"
    }
}

/// The API under `/api`, and the [web UI](web_ui) if that is mounted. Nest it in your app.
///
/// The turns that the server had left unfinished go on from now, since all policies have started.
///
/// A request is refused unless your middleware, or [`with_token`], has given it a [`Caller`]. So is one with a foreign
/// `Host` or `Origin`, and each while no [`Server`] is mounted.
pub fn router<S: Clone + Send + Sync + 'static>(harness: &Harness) -> Router<S> {
    harness.context().get::<Hub>().into_iter().for_each(Hub::take_up_once);
    let routes =
        api::routes().merge(ui::routes()).fallback(async || problem::Problem::not_found("route"));
    routes.layer(middleware::from_fn_with_state(harness.clone(), access::admit)).with_state(())
}

/// This crate's plugins, and the bundle `web`, which has the rows `server` and `web_ui` and serves every preset. Needs the
/// `loader` feature.
#[cfg(feature = "loader")]
pub fn catalogue() -> dsh_core::config::Catalogue {
    dsh_core::config::Catalogue::new()
        .factory("server", |it: Server| it)
        .plugin("web_ui", web_ui)
        .service::<Slots>()
        .bundle("web", "- insert:\n  - { id: server, name: server, config: { presets: ['*'] } }\n  - { id: web_ui, name: web_ui }\n")
}
