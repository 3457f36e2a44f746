//! The tools and resources of MCP servers.

mod connect;
mod content;
mod file;
mod link;
mod secrets;
mod tools;

use std::path::PathBuf;
use std::time::Duration;

use dsh_core::cordis::{BoxPlugin, Context, Inject, IntoPlugin, Result};
use dsh_core::credentials::{Credentials, Secret};
use dsh_core::tool::Tools;
use dsh_core::world::{Command, Fs, Processes};
pub use file::mcp_file;

/// An MCP server, whose tools the agents in its scope get as `mcp__NAME__TOOL`. Mount its
/// [`plugin`](Self::plugin). Needs the `mcp` feature.
///
/// Each call needs approval, whatever the server says of its tools, unless you [allow](Self::allow) it. When the
/// server is lost, its calls fail and its tools go, until one of ten tries to reconnect succeeds.
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_providers::McpServer;
///
/// let notes = McpServer::stdio("notes", "notes-mcp", ["--stdio"]).allow(["search"]);
/// let tracker = McpServer::http("tracker", "https://mcp.example.com/mcp").bearer("TRACKER_TOKEN");
/// let builder = Harness::builder().plugin(notes.plugin()).plugin(tracker.plugin());
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct McpServer {
    name: String,
    address: Address,
    /// Variables or headers.
    values: Vec<(String, Given)>,
    folder: Option<PathBuf>,
    /// `None` for all.
    allowed: Option<Vec<String>>,
    left_out: Vec<String>,
    timeout: Duration,
    optional: bool,
}

#[derive(Debug, Clone)]
enum Address {
    Stdio(Command),
    /// It may hold a key.
    Http(Secret),
}

#[derive(Debug, Clone)]
enum Given {
    Text(Secret),
    /// What comes before a credential, and its name.
    Credential(&'static str, String),
}

impl McpServer {
    fn new(name: String, address: Address) -> Self {
        let (allowed, timeout) = (Some(Vec::new()), Duration::from_secs(60));
        Self {
            name,
            address,
            values: Vec::new(),
            folder: None,
            allowed,
            left_out: Vec::new(),
            timeout,
            optional: false,
        }
    }

    /// A program of the [world](dsh_core::world) that it is mounted in, which speaks on its input and output. It
    /// runs outside the sandbox.
    pub fn stdio(
        name: impl Into<String>,
        program: impl Into<String>,
        args: impl IntoIterator<Item: Into<String>>,
    ) -> Self {
        Self::new(name.into(), Address::Stdio(Command::new(program).args(args)))
    }

    /// A server that speaks streamable HTTP.
    pub fn http(name: impl Into<String>, url: impl AsRef<str>) -> Self {
        Self::new(name.into(), Address::Http(url.into()))
    }

    /// Sets a variable for a program, or a header for a server over HTTP.
    pub fn set(mut self, name: impl Into<String>, value: impl AsRef<str>) -> Self {
        self.values.push((name.into(), Given::Text(value.into())));
        self
    }

    /// Like [`set`](Self::set), to the [credential](dsh_core::credentials) with this name, as it is at each connection.
    pub fn set_secret(mut self, name: impl Into<String>, credential: impl Into<String>) -> Self {
        self.values.push((name.into(), Given::Credential("", credential.into())));
        self
    }

    /// Sends that credential as `Authorization: Bearer …`.
    pub fn bearer(mut self, credential: impl Into<String>) -> Self {
        self.values.push(("authorization".into(), Given::Credential("Bearer ", credential.into())));
        self
    }

    /// Runs a program in this folder, from the world's workspace. The default is a private one, since `npx` and
    /// `python -m` run what they find where they start, and an agent can write to the workspace.
    pub fn cwd(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// Lets these tools, by the server's own names, run without approval. Its resources are read by
    /// `resources/list` and `resources/read`.
    pub fn allow(mut self, tools: impl IntoIterator<Item: Into<String>>) -> Self {
        if let Some(allowed) = &mut self.allowed {
            allowed.extend(tools.into_iter().map(Into::into));
        }
        self
    }

    /// Lets all its tools run without approval, those that it adds later too.
    pub fn allow_all(self) -> Self {
        Self { allowed: None, ..self }
    }

    /// Leaves out these tools, by the server's own names.
    pub fn except(mut self, tools: impl IntoIterator<Item: Into<String>>) -> Self {
        self.left_out.extend(tools.into_iter().map(Into::into));
        self
    }

    /// Sets how long a call, or connecting, may take. The default is a minute.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Lets the plugin load though the first connection fails. That is then reported, and tried again.
    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// The plugin that connects to it.
    pub fn plugin(self) -> BoxPlugin {
        let (name, is_program) =
            (format!("mcp {}", self.name), matches!(self.address, Address::Stdio(_)));
        let connect = |ctx: Context, tools: Inject<Tools>, _: Option<Inject<dyn Credentials>>| async move {
            self.check_name()?;
            link::start(ctx, tools.0, self).await
        };
        let plugin = connect.named(name);
        if is_program { plugin.needs::<dyn Processes>().needs::<dyn Fs>() } else { plugin }
    }

    /// Otherwise two servers' tools could get one name.
    fn check_name(&self) -> Result<()> {
        let is_word = |word: &str| {
            !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        };
        let rule =
            "name an MCP server with ASCII letters, digits and `-`, and single `_` between them";
        self.name
            .split('_')
            .all(is_word)
            .then_some(())
            .ok_or_else(|| format!("{rule}, not {:?}", self.name).into())
    }
}
