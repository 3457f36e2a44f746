//! Language servers, over their input and output.

mod connection;
mod server;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use dsh_core::agent::PerAgent;
use dsh_core::cordis::{self, Context, Plugin, Result};
use dsh_core::lsp::{Diagnostic, Lsp, Place, Relation};
use dsh_core::sandbox::Workspace;
use dsh_core::world::Command;
use serde_json::Value;
use server::Server;
use tokio::sync::{Mutex, OwnedMappedMutexGuard, OwnedMutexGuard};

/// How to start one language server, and which files it is for. Needs the `lsp` feature.
#[derive(Debug, Clone)]
#[must_use]
pub struct LanguageServer {
    command: Command,
    /// By extension.
    languages: BTreeMap<String, String>,
    options: Value,
}

impl LanguageServer {
    /// A server that speaks on its input and output. The program must be on the agent's world.
    pub fn new(program: impl Into<String>, args: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            command: Command::new(program).args(args),
            languages: BTreeMap::new(),
            options: Value::Null,
        }
    }

    /// Gives it the files with these extensions, as the language with this id of the protocol.
    pub fn language(mut self, id: &str, extensions: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let key = |extension: &str| extension.trim_start_matches('.').to_ascii_lowercase();
        self.languages
            .extend(extensions.into_iter().map(|extension| (key(extension.as_ref()), id.into())));
        self
    }

    /// Sets a variable for it.
    pub fn env(self, name: impl Into<String>, value: impl AsRef<str>) -> Self {
        Self { command: self.command.env(name, value), ..self }
    }

    /// Sets its `initializationOptions`.
    pub fn options(self, options: Value) -> Self {
        Self { options, ..self }
    }
}

/// Plugin: provides [`Lsp`] from these servers. Needs the `lsp` feature.
///
/// Each agent gets its own, at its first question, and in its sandbox, since a server may run a project's build
/// scripts. One that has ended is started again.
///
/// ```
/// use dsh_providers::{LanguageServer, language_servers};
///
/// let servers = language_servers([
///     LanguageServer::new("pyright-langserver", ["--stdio"]).language("python", ["py", "pyi"]),
///     LanguageServer::new("gopls", ["serve"]).language("go", ["go"]),
/// ]);
/// ```
pub fn language_servers(servers: impl IntoIterator<Item = LanguageServer>) -> LanguageServers {
    LanguageServers(servers.into_iter().collect())
}

/// The plugin that [`language_servers`] makes.
#[derive(Debug, Clone)]
#[must_use = "it does nothing until it is mounted"]
pub struct LanguageServers(Arc<[LanguageServer]>);

impl Plugin for LanguageServers {
    type Params = ();

    async fn setup(&self, ctx: Context, (): ()) -> Result<()> {
        if let Some(idle) = self.0.iter().find(|server| server.languages.is_empty()) {
            return Err(
                format!("`{}` is for no files; add `.language(…)`", idle.command.program).into()
            );
        }
        let running = PerAgent::new(&ctx, "language servers");
        ctx.provide::<dyn Lsp>(Arc::new(Pool { known: self.0.clone(), running }))?;
        Ok(())
    }
}

type Servers = HashMap<usize, Server>;

struct Pool {
    known: Arc<[LanguageServer]>,
    running: PerAgent<(Context, Arc<Mutex<Servers>>)>,
}

impl Pool {
    /// The server for `file`, which has that open and knows of every change.
    async fn server(
        &self,
        workspace: &Workspace,
        file: &Path,
    ) -> Result<OwnedMappedMutexGuard<Servers, Server>> {
        let extension = file.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let found = self
            .known
            .iter()
            .enumerate()
            .find_map(|(at, it)| Some((at, it.languages.get(&extension)?)));
        let (at, language) = found.ok_or_else(|| {
            let known =
                Vec::from_iter(self.known.iter().flat_map(|server| server.languages.keys()));
            format!(
                "No language server is set up for this file, only for the extensions {known:?}."
            )
        })?;
        let own = self
            .running
            .get_or_insert_with(workspace.agent(), |ctx| (ctx.clone(), Arc::default()))?;
        let mut servers = own.1.clone().lock_owned().await;
        servers.retain(|_, server| server.serves(workspace));
        let server = match servers.remove(&at) {
            Some(server) => server,
            None => Server::start(&own.0, workspace, &self.known[at]).await?,
        };
        let mut server =
            OwnedMutexGuard::map(servers, |servers| servers.entry(at).or_insert(server));
        server.catch_up(workspace, file, language).await?;
        Ok(server)
    }
}

#[cordis::service]
impl Lsp for Pool {
    async fn find(
        &self,
        workspace: &Workspace,
        relation: Relation,
        place: Place,
    ) -> Result<Vec<Place>> {
        self.server(workspace, &place.file).await?.find(relation, &place).await
    }

    async fn hover(&self, workspace: &Workspace, place: Place) -> Result<String> {
        self.server(workspace, &place.file).await?.hover(&place).await
    }

    async fn diagnostics(&self, workspace: &Workspace, file: &Path) -> Result<Vec<Diagnostic>> {
        self.server(workspace, file).await?.diagnostics(file).await
    }
}
