//! This crate's plugins, as [config](dsh_core::config) names them. Needs the `loader` feature.

use std::collections::BTreeMap;

use dsh_core::config::{Catalogue, LocalPath};
use dsh_core::model::{ModelInfo, Price};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{Protocol, Provider};

/// The plugins of the features that are on, each under its own name. [`Provider`] is `provider`.
pub fn catalogue() -> Catalogue {
    let all = Catalogue::new()
        .plugin("models", crate::models())
        .factory("provider", provider)
        .factory("credentials_file", |it: File| crate::credentials_file(it.path.0));
    #[cfg(feature = "sqlite")]
    let all = all
        .factory("sqlite_store", |it: File| crate::sqlite_store(it.path.0))
        .factory("sqlite_recall", |it: File| crate::sqlite_recall(it.path.0));
    #[cfg(feature = "postgres")]
    let all = all.factory("postgres_store", |it: Server| crate::postgres_store(it.url));
    #[cfg(feature = "local")]
    let all = all.factory("local_world", |it: World<LocalPath>| {
        crate::local_world(it.workspace.0).pass_env(it.pass_env)
    });
    #[cfg(feature = "remote")]
    let all = all.factory("ssh_world", ssh).factory("command_world", command);
    #[cfg(feature = "e2b")]
    let all = all.factory("e2b_world", e2b);
    #[cfg(feature = "lsp")]
    let all = all.factory("language_servers", language_servers);
    #[cfg(feature = "mcp")]
    let all = all.factory("mcp", mcp).factory("mcp_file", |it: McpFile| crate::mcp_file(it.path));
    #[cfg(feature = "acp")]
    let all = all.factory("acp_agent", acp);
    #[cfg(feature = "web")]
    let all = all
        .factory("http_fetch", fetch)
        .factory("searxng", |it: Server| crate::searxng(it.url))
        .plugin("brave_search", crate::brave_search());
    all
}

#[derive(Deserialize, JsonSchema)]
struct File {
    /// From the current folder.
    path: LocalPath,
}

#[cfg(any(feature = "postgres", feature = "web"))]
#[derive(Deserialize, JsonSchema)]
struct Server {
    url: String,
}

#[derive(Deserialize, JsonSchema)]
struct ProviderConfig {
    /// The part of `provider/model` before the slash. Its key is the credential `NAME_API_KEY`.
    name: String,
    /// Leave it out to adjust a provider that is known.
    protocol: Option<Protocol>,
    base_url: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    extra_body: Option<Map<String, Value>>,
    proxy: Option<String>,
    #[serde(default)]
    models: BTreeMap<String, Model>,
}

#[derive(Deserialize, JsonSchema)]
struct Model {
    context_window: Option<u64>,
    /// Dollars for a million tokens of input, and of output.
    price: Option<[f64; 2]>,
}

fn provider(it: ProviderConfig) -> Provider {
    let mut provider = it
        .protocol
        .map_or_else(|| Provider::named(&it.name), |protocol| Provider::new(&it.name, protocol));
    provider = it.base_url.into_iter().fold(provider, Provider::base_url);
    provider =
        it.headers.iter().fold(provider, |provider, (name, value)| provider.header(name, value));
    provider = it.extra_body.map(Value::Object).into_iter().fold(provider, Provider::extra_body);
    provider = it.proxy.as_deref().into_iter().fold(provider, Provider::proxy);
    it.models.into_iter().fold(provider, |provider, (name, model)| {
        let info =
            model.context_window.into_iter().fold(ModelInfo::new(), ModelInfo::context_window);
        let price = model.price.map(|[input, output]| Price::new(input, output));
        provider.model(&name, price.into_iter().fold(info, ModelInfo::price))
    })
}

#[cfg(feature = "local")]
#[derive(Deserialize, JsonSchema)]
struct World<P = std::path::PathBuf> {
    /// The folder that agents work in.
    workspace: P,
    /// More variables for commands.
    #[serde(default)]
    pass_env: Vec<String>,
}

#[cfg(feature = "remote")]
#[derive(Deserialize, JsonSchema)]
struct Ssh {
    destination: String,
    /// Those of `ssh_config`.
    #[serde(default)]
    options: BTreeMap<String, Value>,
    #[serde(flatten)]
    world: World,
}

#[cfg(feature = "remote")]
fn ssh(it: Ssh) -> crate::SshWorld {
    let world = crate::ssh_world(it.destination, it.world.workspace).pass_env(it.world.pass_env);
    it.options.iter().fold(world, |world, (name, value)| match value {
        Value::String(text) => world.option(name, text),
        other => world.option(name, other),
    })
}

#[cfg(feature = "remote")]
#[derive(Deserialize, JsonSchema)]
struct Behind {
    /// Such as `[docker, exec, -i, builder]`.
    prefix: Vec<String>,
    #[serde(flatten)]
    world: World,
}

#[cfg(feature = "remote")]
fn command(it: Behind) -> crate::CommandWorld {
    crate::command_world(it.prefix, it.world.workspace).pass_env(it.world.pass_env)
}

#[cfg(feature = "e2b")]
#[derive(Deserialize, JsonSchema)]
struct E2b {
    template: String,
    workspace: Option<std::path::PathBuf>,
    #[serde(default)]
    network: bool,
}

#[cfg(feature = "e2b")]
fn e2b(it: E2b) -> crate::E2bWorld {
    let world =
        it.workspace.into_iter().fold(crate::e2b_world(it.template), crate::E2bWorld::workspace);
    if it.network { world.network() } else { world }
}

#[cfg(feature = "lsp")]
#[derive(Deserialize, JsonSchema)]
struct Languages {
    servers: Vec<LanguageServer>,
}

#[cfg(feature = "lsp")]
#[derive(Deserialize, JsonSchema)]
struct LanguageServer {
    command: String,
    #[serde(default)]
    args: Vec<String>,
    /// The extensions of each language, such as `python: [py, pyi]`.
    languages: BTreeMap<String, Vec<String>>,
    #[serde(default)]
    options: Value,
}

#[cfg(feature = "lsp")]
fn language_servers(it: Languages) -> crate::LanguageServers {
    crate::language_servers(it.servers.into_iter().map(|it| {
        let server = crate::LanguageServer::new(it.command, it.args).options(it.options);
        it.languages
            .into_iter()
            .fold(server, |server, (id, extensions)| server.language(&id, extensions))
    }))
}

#[cfg(feature = "mcp")]
#[derive(Deserialize, JsonSchema)]
struct Mcp {
    name: String,
    /// A program, or the `http://` or `https://` address of a server.
    server: String,
    #[serde(default)]
    args: Vec<String>,
    cwd: Option<std::path::PathBuf>,
    /// Variables or headers.
    #[serde(default)]
    set: BTreeMap<String, String>,
    /// The same, each to the credential with this name.
    #[serde(default)]
    set_secret: BTreeMap<String, String>,
    /// The name of a credential.
    bearer: Option<String>,
    /// The tools that need no approval.
    #[serde(default)]
    allow: Vec<String>,
    #[serde(default)]
    allow_all: bool,
    #[serde(default)]
    except: Vec<String>,
    timeout_seconds: Option<u32>,
    #[serde(default)]
    optional: bool,
}

#[cfg(feature = "mcp")]
#[derive(Deserialize, JsonSchema)]
struct McpFile {
    /// From the workspace, such as `.mcp.json`.
    path: std::path::PathBuf,
}

#[cfg(feature = "acp")]
#[derive(Deserialize, JsonSchema)]
struct Acp {
    /// What the model gives `subagent` as its `provider`.
    name: String,
    /// What the model is told of it.
    description: String,
    command: String,
    #[serde(default)]
    args: Vec<String>,
    /// Variables.
    #[serde(default)]
    set: BTreeMap<String, String>,
    /// The same, each to the credential with this name.
    #[serde(default)]
    set_secret: BTreeMap<String, String>,
}

#[cfg(feature = "acp")]
fn acp(it: Acp) -> dsh_core::cordis::BoxPlugin {
    let agent = it
        .set
        .into_iter()
        .fold(crate::AcpAgent::new(it.command, it.args), |agent, (name, value)| {
            agent.env(name, value)
        });
    it.set_secret
        .into_iter()
        .fold(agent, |agent, (name, key)| agent.secret(name, key))
        .plugin(it.name, it.description)
}

#[cfg(feature = "mcp")]
fn mcp(it: Mcp) -> dsh_core::cordis::BoxPlugin {
    use crate::McpServer;

    let mut server = match ["http://", "https://"]
        .iter()
        .any(|start| it.server.to_ascii_lowercase().starts_with(start))
    {
        true => McpServer::http(it.name, it.server),
        false => McpServer::stdio(it.name, it.server, it.args),
    };
    server = it.cwd.into_iter().fold(server.allow(it.allow).except(it.except), McpServer::cwd);
    server = it.set.into_iter().fold(server, |server, (name, value)| server.set(name, value));
    server =
        it.set_secret.into_iter().fold(server, |server, (name, key)| server.set_secret(name, key));
    server = it.bearer.into_iter().fold(server, McpServer::bearer);
    let timeout = it.timeout_seconds.map(|seconds| std::time::Duration::from_secs(seconds.into()));
    server = timeout.into_iter().fold(server, McpServer::timeout);
    server = if it.allow_all { server.allow_all() } else { server };
    if it.optional { server.optional() } else { server }.plugin()
}

#[cfg(feature = "web")]
#[derive(Deserialize, JsonSchema)]
struct Fetch {
    /// Origins that may be fetched though they are private.
    #[serde(default)]
    allow: Vec<String>,
    proxy: Option<String>,
}

#[cfg(feature = "web")]
fn fetch(it: Fetch) -> crate::HttpFetch {
    let fetch = it.allow.into_iter().fold(crate::http_fetch(), crate::HttpFetch::allow);
    it.proxy.into_iter().fold(fetch, crate::HttpFetch::proxy)
}
