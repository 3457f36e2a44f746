//! An agent's tools, served over MCP.

mod caller;
mod handler;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use dsh_core::agent::AgentBuilder;
use dsh_core::credentials::Secret;
use dsh_core::{Agent, LocalAgent, Result};
use handler::Handler;
use rmcp::ServiceExt;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};

/// Serves the tools of one agent to MCP clients. Clones share it.
///
/// The client stands where the model would: each of its calls is a turn of that agent, passes its policies and its
/// sandbox, and is logged. Calls run one at a time, whichever client makes them. One that needs approval is refused,
/// unless a listener of [`Asking`](dsh_core::tool::Asking) approves it.
///
/// ```no_run
/// use dsh_core::prelude::*;
/// use dsh_server::McpService;
///
/// /// Adds two numbers.
/// #[tool]
/// async fn add(a: i64, b: i64) -> i64 {
///     a + b
/// }
///
/// #[tokio::main]
/// async fn main() -> Result<()> {
///     let harness = Harness::builder().plugin(Preset::new("maths").tool(add)).start().await?;
///     McpService::new(harness.preset("maths")).await?.serve_stdio().await?;
///     Ok(harness.shutdown().await?)
/// }
/// ```
#[derive(Debug, Clone)]
pub struct McpService {
    agent: LocalAgent,
    hosts: Vec<String>,
}

impl McpService {
    /// Creates the agent, with a model and a loop that pass on a client's calls.
    ///
    /// # Errors
    /// If the agent can't be created, or was given a loop of its own.
    pub async fn new(agent: AgentBuilder) -> Result<Self> {
        let agent = caller::equip(agent)
            .create()
            .await?
            .local()
            .ok_or("the agent is in another process")?;
        Ok(Self { agent, hosts: Vec::new() })
    }

    /// The agent, whose log has every call.
    pub fn agent(&self) -> &Agent {
        &self.agent
    }

    /// Lets requests over HTTP name this host, besides loopback.
    #[must_use]
    pub fn allow_host(mut self, host: impl Into<String>) -> Self {
        self.hosts.push(host.into());
        self
    }

    /// Serves one client on this process's input and output, until it hangs up.
    ///
    /// # Errors
    /// If it doesn't speak MCP.
    pub async fn serve_stdio(&self) -> Result<()> {
        Handler(self.agent.clone())
            .serve((tokio::io::stdin(), tokio::io::stdout()))
            .await?
            .waiting()
            .await?;
        Ok(())
    }

    /// Streamable HTTP, for clients that send `Authorization: Bearer TOKEN`. Nest it with `nest_service`.
    pub fn router(&self, token: impl Into<Secret>) -> Router {
        let token = token.into();
        let check = move |request: Request, next: Next| {
            let known = crate::token::bearer(request.headers())
                .is_some_and(|it| crate::token::is(&token, it));
            async move {
                match known {
                    true => next.run(request).await,
                    false => (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")])
                        .into_response(),
                }
            }
        };
        self.router_without_auth().layer(middleware::from_fn(check))
    }

    /// Like [`router`](Self::router), to put behind authentication of your own. It still refuses other hosts, and
    /// requests from another site's pages.
    pub fn router_without_auth(&self) -> Router {
        let mut config = StreamableHttpServerConfig::default();
        config.allowed_hosts.extend(self.hosts.clone());
        // Open streams would otherwise hold up the host's shutdown.
        let (agent, streams) = (self.agent.clone(), config.cancellation_token.clone());
        self.agent.context().defer(move || streams.cancel());
        let sessions = Arc::new(LocalSessionManager::default());
        let service =
            StreamableHttpService::new(move || Ok(Handler(agent.clone())), sessions, config);
        Router::new().fallback_service(service).layer(middleware::from_fn(same_origin))
    }
}

async fn same_origin(request: Request, next: Next) -> Response {
    let headers = request.headers();
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let site = text(header::ORIGIN).map(|origin| origin.split_once("://").unwrap_or_default().1);
    let host = text(header::HOST).or(request.uri().authority().map(|it| it.as_str()));
    if site.is_none_or(|site| Some(site) == host) {
        next.run(request).await
    } else {
        StatusCode::FORBIDDEN.into_response()
    }
}
