//! Command hooks, in the formats of Claude Code and Codex.

mod calls;
mod matcher;
mod points;
mod runner;
mod scripts;
mod settings;
mod verdict;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsh_core::agent::PerAgent;
use dsh_core::cordis::Plugin;
use dsh_core::prelude::*;
use dsh_core::sandbox::{Access, protect};
use dsh_core::world::{Fs, Processes, Shell};
pub use runner::HookRan;
use runner::Runner;
use serde::Deserialize;
use settings::{Product, Settings};

use crate::project;

const OF_USER: [(Product, &str); 3] = [
    (Product::ClaudeCode, "~/.claude/settings.json"),
    (Product::Codex, "~/.codex/config.toml"),
    (Product::Codex, "~/.codex/hooks.json"),
];
const OF_PROJECT: [(Product, &str); 4] = [
    (Product::ClaudeCode, ".claude/settings.json"),
    (Product::ClaudeCode, ".claude/settings.local.json"),
    (Product::Codex, ".codex/config.toml"),
    (Product::Codex, ".codex/hooks.json"),
];

/// Plugin: runs the command hooks that Claude Code's and Codex's settings name. Needs the `hooks` feature.
///
/// **Hooks run outside the sandbox**, in the world that this is mounted in, so give it only files that you trust. Agents
/// can't change those files, or the folders of the scripts that they name; for more, see [`sandboxed`](Self::sandboxed). It fails if one is not valid, and
/// [reports](Context::report) each hook that it can't run.
///
/// ```
/// let preset = dsh_tools::standard().plugin(dsh_tools::Hooks::new().of_user().claude_code("ci/hooks.json"));
/// ```
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[must_use = "it does nothing until it is mounted"]
pub struct Hooks {
    /// Whether to read the settings in `~/.claude` and `~/.codex`.
    user: bool,
    /// Whether to read those in the workspace's `.claude` and `.codex`.
    project: bool,
    /// More files in Claude Code's format.
    claude_code: Vec<PathBuf>,
    /// More files in Codex's format.
    codex: Vec<PathBuf>,
    /// Whether hooks run in their agent's sandbox.
    sandboxed: bool,
}

impl Hooks {
    /// With no file yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads the settings in `~/.claude` and `~/.codex`, if there are any.
    pub fn of_user(self) -> Self {
        Self { user: true, ..self }
    }

    /// Reads those in the workspace's `.claude` and `.codex`. They can run any program.
    pub fn of_project(self) -> Self {
        Self { project: true, ..self }
    }

    /// Reads a file in Claude Code's format, from the workspace.
    pub fn claude_code(mut self, path: impl Into<PathBuf>) -> Self {
        self.claude_code.push(path.into());
        self
    }

    /// Reads one of Codex's, which is JSON or TOML.
    pub fn codex(mut self, path: impl Into<PathBuf>) -> Self {
        self.codex.push(path.into());
        self
    }

    /// Runs each hook in its agent's world and sandbox, so that code which the agent has written gains nothing by it. A
    /// hook that then fails blocks what it was asked about, and those of `SessionEnd` don't run.
    pub fn sandboxed(self) -> Self {
        Self { sandboxed: true, ..self }
    }

    async fn read(&self, ctx: &Context, fs: &dyn Fs) -> Result<Settings> {
        let usual =
            OF_USER.iter().filter(|_| self.user).chain(OF_PROJECT.iter().filter(|_| self.project));
        let mut files =
            Vec::from_iter(usual.map(|(product, path)| (*product, Path::new(path), true)));
        files.extend(self.claude_code.iter().map(|path| (Product::ClaudeCode, &**path, false)));
        files.extend(self.codex.iter().map(|path| (Product::Codex, &**path, false)));
        let mut settings = Settings::default();
        for (product, named, is_usual) in files {
            let path = project::locate(fs, named).await?;
            guard(ctx, fs, named.into()).await?;
            let read = match project::text(fs, &path).await {
                Ok(Some(text)) => settings.read(product, named, &text),
                Ok(None) if is_usual => continue,
                Ok(None) => Err("there is no such file".into()),
                Err(error) => Err(error),
            };
            let left_out = read.map_err(|error| {
                format!("the hooks of {} can't be read: {error}", path.display())
            })?;
            if !left_out.is_empty() {
                ctx.report(format!(
                    "{} has what is not supported, and has no effect: {}",
                    path.display(),
                    left_out.join(", ")
                ));
            }
        }
        let folders = [".claude", ".codex"].into_iter();
        for folder in folders
            .clone()
            .filter(|_| self.project)
            .map(PathBuf::from)
            .chain(folders.filter(|_| self.user).map(|it| Path::new("~").join(it)))
        {
            guard(ctx, fs, folder).await?;
        }
        Ok(settings.finish(self.sandboxed))
    }
}

/// By its target, and by its name, so that one in the workspace's top can't be made or replaced.
async fn guard(ctx: &Context, fs: &dyn Fs, path: PathBuf) -> Result<()> {
    protect(ctx, project::locate(fs, &path).await?, Access::Read);
    protect(ctx, path, Access::Read);
    Ok(())
}

impl Plugin for Hooks {
    type Params = (Inject<dyn Fs>, Inject<dyn Processes>, Inject<dyn Shell>);

    async fn setup(
        &self,
        ctx: Context,
        (Inject(fs), Inject(processes), Inject(shell)): Self::Params,
    ) -> Result<()> {
        let settings = self.read(&ctx, &*fs).await?;
        let handlers = settings.hooks.iter().map(|hook| &hook.handler);
        for path in BTreeSet::from_iter(
            handlers.flat_map(|it| scripts::to_protect(it, &fs.places().workspace)),
        ) {
            guard(&ctx, &*fs, path).await?;
        }
        let tasks = PerAgent::new(&ctx, "hooks in the background");
        points::listen(
            &ctx,
            Arc::new(Runner { ctx: ctx.clone(), settings, fs, processes, shell, tasks }),
        );
        Ok(())
    }

    fn name(&self) -> &str {
        "hooks"
    }
}
