//! One connection to a server.

use std::sync::Arc;
use std::time::Duration;

use dsh_core::cordis::{CancelToken, Context, Result, Scope};
use dsh_core::credentials::Secret;
use dsh_core::world::{Capture, Command, Fs, Process, Processes};
use parking_lot::Mutex;
use rmcp::model::{ClientConfig, Implementation, ProtocolVersion, SubscriptionFilter};
use rmcp::service::{ClientLifecycleMode, ClientServiceExt, NotificationContext, RunningService};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::common::client_side_sse::SseRetryPolicy;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::{ClientHandler, Peer, RoleClient};
use tokio::sync::Notify;
use tokio_util::compat::{FuturesAsyncReadCompatExt, FuturesAsyncWriteCompatExt};

use super::secrets::{Secrets, names_a_key};
use super::{Address, Given, McpServer};
use crate::credentials::look_up;
use crate::http::{client, service};

/// From the end of a program's input until it is told to terminate.
const TIME_TO_EXIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Connection {
    pub(super) peer: Peer<RoleClient>,
    pub(super) signals: Arc<Signals>,
}

#[derive(Default)]
pub(super) struct Signals {
    /// Its tools may have changed, or it may be gone.
    pub(super) look_again: Notify,
    pub(super) lost: CancelToken,
    /// The end of what a program has written as errors.
    errors: Mutex<Option<Capture>>,
    pub(super) secrets: Mutex<Secrets>,
}

impl Signals {
    /// `error` with what the server has said, and without any value that it was given.
    pub(super) fn explain(&self, error: impl std::fmt::Display) -> String {
        let said = self.errors.lock().clone().map(Capture::finish).unwrap_or_default();
        self.secrets.lock().redact_error(format!("{error} {}", said.trim()).trim().into())
    }
}

struct Handler(Arc<Signals>);

impl ClientHandler for Handler {
    fn get_info(&self) -> ClientConfig {
        let client = Implementation::new("dsh", env!("CARGO_PKG_VERSION"));
        ClientConfig::new(Default::default(), client)
            .with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE)
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.0.look_again.notify_one();
    }
}

/// A stream that can't be resumed is the first sign that a server over HTTP has gone.
struct Resumption(Arc<Signals>, Arc<dyn SseRetryPolicy>);

impl SseRetryPolicy for Resumption {
    fn retry(&self, failures: usize) -> Option<Duration> {
        if failures > 0 {
            self.0.look_again.notify_one();
        }
        self.1.retry(failures)
    }
}

impl std::fmt::Debug for Resumption {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.1.fmt(f)
    }
}

type Running = RunningService<RoleClient, Handler>;

/// Connects, for as long as the scope lasts. Some older servers end at a request that they don't know, so the
/// older handshake comes first.
pub(super) async fn connect(ctx: &Context, server: &McpServer) -> Result<(Scope, Connection)> {
    let newer = ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::LATEST] };
    let mut first_error = None;
    for handshake in [ClientLifecycleMode::Initialize, newer] {
        let (scope, signals) = (ctx.scope("connection")?, Arc::<Signals>::default());
        let attempt =
            ctx.runtime().timeout(server.timeout, open(&scope, server, &signals, handshake)).await;
        if let Some(Ok(peer)) = attempt {
            return Ok((scope, Connection { peer, signals }));
        }
        scope.dispose().await.ok();
        let Some(Err(error)) = attempt else {
            first_error.get_or_insert_with(|| {
                signals.explain(format_args!("it did not answer within {:?}.", server.timeout))
            });
            break;
        };
        first_error.get_or_insert_with(|| signals.explain(error));
    }
    Err(format!(
        "the MCP server `{}` can't be reached: {}",
        server.name,
        first_error.unwrap_or_default()
    )
    .into())
}

async fn open(
    ctx: &Context,
    server: &McpServer,
    signals: &Arc<Signals>,
    handshake: ClientLifecycleMode,
) -> Result<Peer<RoleClient>> {
    let mut values = Vec::new();
    for (name, given) in &server.values {
        let (before, value) = match given {
            Given::Text(text) => ("", text.clone()),
            Given::Credential(before, key) => {
                (*before, look_up(ctx, key).await?.ok_or_else(|| format!("{key} is not set"))?)
            }
        };
        let is_key = matches!(given, Given::Credential(..)) || names_a_key(name);
        signals.secrets.lock().add(value.expose(), is_key);
        values.push((name.as_str(), Secret::from([before, value.expose()].concat())));
    }
    let (is_newer, handler) =
        (!matches!(handshake, ClientLifecycleMode::Initialize), Handler(signals.clone()));
    let running = match &server.address {
        Address::Stdio(command) => {
            over_stdio(ctx, server, command.clone(), values, handler, handshake).await?
        }
        Address::Http(url) => over_http(url, values, handler, handshake).await?,
    };
    let (peer, own) = (running.peer().clone(), signals.clone());
    peer.set_response_cache_config(rmcp::service::ClientCacheConfig::disabled()).await;
    let lost = signals.lost.clone();
    ctx.defer(move || lost.cancel());
    ctx.spawn(async move {
        running.waiting().await.ok();
        own.lost.cancel();
    });
    if is_newer {
        ctx.spawn(follow_changes(ctx.clone(), peer.clone(), signals.clone()));
    }
    Ok(peer)
}

/// Subscribes again whenever the stream ends, and looks at the tools in between.
async fn follow_changes(ctx: Context, peer: Peer<RoleClient>, signals: Arc<Signals>) {
    let mut pause = Duration::from_secs(1);
    loop {
        let wanted = SubscriptionFilter::builder().tools_list_changed().build();
        let changes = peer.listen(wanted).await;
        signals.look_again.notify_one();
        if let Ok(mut changes) = changes {
            while let Ok(Some(_)) = changes.next().await {
                signals.look_again.notify_one();
            }
        }
        ctx.runtime().sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(60));
    }
}

async fn over_stdio(
    ctx: &Context,
    server: &McpServer,
    command: Command,
    variables: Vec<(&str, Secret)>,
    handler: Handler,
    handshake: ClientLifecycleMode,
) -> Result<Running> {
    let (fs, processes) =
        ctx.get::<dyn Fs>().zip(ctx.get::<dyn Processes>()).ok_or("its world is gone")?;
    let folder = server
        .folder
        .as_ref()
        .map_or(fs.places().temp.clone(), |it| fs.places().workspace.join(it));
    let command = variables
        .into_iter()
        .fold(command.cwd(folder), |it, (name, value)| it.env(name, value.expose()));
    let Process { stdin, stdout, stderr, tree } = processes.spawn(command).await?;
    let (signals, (drained, all_said)) = (handler.0.clone(), tokio::sync::oneshot::channel::<()>());
    ctx.spawn(async move {
        Process::drain(stderr, |bytes| {
            signals.errors.lock().get_or_insert_with(|| Capture::new(1000)).push(bytes)
        })
        .await;
        drop(drained);
    });
    let runtime = ctx.runtime().clone();
    ctx.defer(move || async move {
        if tree.wait_or_stop(runtime.sleep(TIME_TO_EXIT)).await.is_ok() {
            all_said.await.ok();
        }
    });
    Ok(handler.serve_with_lifecycle((stdout.compat(), stdin.compat_write()), handshake).await?)
}

async fn over_http(
    url: &Secret,
    headers: Vec<(&str, Secret)>,
    handler: Handler,
    handshake: ClientLifecycleMode,
) -> Result<Running> {
    handler.0.secrets.lock().add_url(url.expose());
    let header = |(name, value): (&str, Secret)| {
        Ok((
            name.try_into().map_err(|_| format!("{name:?} is not the name of a header"))?,
            service::secret_header(&value)?,
        ))
    };
    let headers = headers.into_iter().map(header).collect::<Result<_>>()?;
    let mut config =
        StreamableHttpClientTransportConfig::with_uri(url.expose()).custom_headers(headers);
    config.retry_config = Arc::new(Resumption(handler.0.clone(), config.retry_config));
    let transport =
        StreamableHttpClientTransport::with_client(client::for_service(url.expose())?, config);
    Ok(handler.serve_with_lifecycle(transport, handshake).await?)
}
