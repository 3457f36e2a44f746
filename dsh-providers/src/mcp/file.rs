//! `.mcp.json`, as Claude Code and Codex's plugins write it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use dsh_core::cordis::{BoxPlugin, Context, Inject, IntoPlugin, Result};
use dsh_core::sandbox::{Access, protect};
use dsh_core::world::{Fs, Kind};
use serde::Deserialize;

use super::McpServer;
use crate::provider::is_model_key;

const MAX_BYTES: u64 = 1 << 20;
const PROJECT: &str = "CLAUDE_PROJECT_DIR";

#[derive(Deserialize)]
struct File {
    #[serde(rename = "mcpServers", alias = "mcp_servers")]
    servers: BTreeMap<String, Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    #[serde(rename = "type")]
    kind: Option<String>,
    command: Option<String>,
    args: Vec<String>,
    cwd: Option<String>,
    env: BTreeMap<String, serde_json::Value>,
    url: Option<String>,
    #[serde(alias = "http_headers")]
    headers: BTreeMap<String, String>,
    bearer_token_env_var: Option<String>,
    /// In milliseconds.
    timeout: Option<u64>,
    disabled: bool,
    enabled: Option<bool>,
}

/// Plugin: connects to the servers of a file such as `.mcp.json` in its world, if there is one. Needs the `mcp` feature.
///
/// **The file can run any program**, so use only one that you trust. Agents can't change it. Each call needs approval.
/// A server that can't be used is [reported](Context::report), and the others go on.
///
/// ```
/// let builder = dsh_core::Harness::builder().plugin(dsh_providers::mcp_file(".mcp.json"));
/// ```
pub fn mcp_file(path: impl Into<PathBuf>) -> BoxPlugin {
    let named = path.into();
    let plugin = |ctx: Context, fs: Inject<dyn Fs>| async move {
        let project = &fs.places().workspace;
        let path = fs.resolve(vec![project.join(&named)]).await?.remove(0);
        protect(&ctx, named.strip_prefix(project).unwrap_or(&named), Access::Read);
        protect(&ctx, &path, Access::Read);
        if fs.stat(&path).await?.is_none_or(|it| it.kind != Kind::File) {
            return Ok(());
        }
        let bytes = fs.read(&path, 0..MAX_BYTES).await?;
        let file =
            read(&bytes).map_err(|why| format!("{} can't be read: {why}", path.display()))?;
        for (name, entry) in
            file.into_iter().filter(|(_, it)| !it.disabled && it.enabled != Some(false))
        {
            match entry.server(&name, &project.to_string_lossy()) {
                Ok(server) => drop(ctx.plugin(server.optional().plugin())),
                Err(why) => ctx
                    .report(format!("{}: the server `{name}` is left out: {why}", path.display())),
            }
        }
        Ok(())
    };
    plugin.named("mcp_file")
}

fn read(bytes: &[u8]) -> Result<BTreeMap<String, Entry>> {
    let text = str::from_utf8(bytes)
        .map_err(|_| "it is not UTF-8; save it as that")?
        .trim_start_matches('\u{feff}');
    if ["", "{}"].contains(&text.trim()) {
        return Ok(BTreeMap::new());
    }
    // The parser's message may quote a token.
    let place = |error: serde_json::Error| match error.is_data() {
        false => error.to_string(),
        true => format!(
            "line {} doesn't fit `{{ \"mcpServers\": {{ NAME: {{ \"command\" or \"url\": … }} }} }}`",
            error.line()
        ),
    };
    Ok(serde_json::from_str::<File>(text).map_err(place)?.servers)
}

/// Replaces `${NAME}` and `${NAME:-default}`.
fn expand(mut text: &str, value_of: impl Fn(&str) -> Result<Option<String>>) -> Result<String> {
    let mut done = String::new();
    while let Some((before, rest)) = text.split_once("${")
        && let Some((inner, after)) = rest.split_once('}')
    {
        let (name, default) =
            inner.split_once(":-").map_or((inner, None), |(name, it)| (name, Some(it.into())));
        done = done
            + before
            + &value_of(name)?
                .or(default)
                .ok_or_else(|| format!("the variable {name} is not set"))?;
        text = after;
    }
    Ok(done + text)
}

impl Entry {
    fn server(self, name: &str, project: &str) -> Result<McpServer> {
        let is_remote = self.url.is_some();
        let allowed = |name: &str| match is_remote && is_model_key(name) {
            true => Err(format!("{name} is sent only to its own provider")),
            false => Ok(()),
        };
        let expand = |text: &str| {
            expand(text, |name| {
                allowed(name)?;
                Ok(if name == PROJECT { Some(project.into()) } else { std::env::var(name).ok() })
            })
        };
        let words = name.split('_').filter(|it| !it.is_empty());
        let name =
            Vec::from_iter(words.map(|it| it.replace(|it: char| !it.is_ascii_alphanumeric(), "-")))
                .join("_");
        let mut server = match (
            self.kind.map(|it| it.trim().to_lowercase()).as_deref(),
            &self.command,
            &self.url,
        ) {
            (None | Some("stdio"), Some(command), None) => {
                let args = self.args.iter().map(|it| expand(it)).collect::<Result<Vec<_>>>()?;
                McpServer::stdio(name, expand(command)?, args)
                    .cwd(expand(self.cwd.as_deref().unwrap_or("."))?)
                    .set(PROJECT, project)
            }
            (None | Some("http" | "streamable-http"), None, Some(url)) => {
                McpServer::http(name, expand(url)?)
            }
            (Some(kind @ ("sse" | "ws")), ..) => {
                return Err(format!("the type `{kind}` is not supported").into());
            }
            _ => return Err("it needs a `command`, or the `url` of an HTTP server".into()),
        };
        let variables = self
            .env
            .into_iter()
            .map(|(name, it)| (name, it.as_str().map_or_else(|| it.to_string(), String::from)));
        for (name, value) in if is_remote { self.headers } else { variables.collect() } {
            server = server.set(name, expand(&value)?);
        }
        if let Some(variable) = self.bearer_token_env_var.filter(|_| is_remote) {
            allowed(&variable)?;
            server = server.bearer(variable);
        }
        server.check_name()?;
        Ok(self
            .timeout
            .filter(|it| *it >= 1000)
            .map(Duration::from_millis)
            .into_iter()
            .fold(server, McpServer::timeout))
    }
}
