//! Command hooks, in the formats of Claude Code and Codex.

mod calls;
mod matcher;
mod points;
mod runner;
mod settings;
mod verdict;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsh_core::agent::PerAgent;
use dsh_core::cordis::Plugin;
use dsh_core::prelude::*;
use dsh_core::sandbox::{Access, protect};
use dsh_core::world::{Fs, Kind, Processes, Shell};
pub use runner::HookRan;
use runner::{PROJECT, Runner};
use serde::Deserialize;
use settings::{Hook, Product, Settings};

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
const SCRIPTS: [&str; 10] = ["sh", "bash", "zsh", "py", "js", "mjs", "cjs", "ts", "rb", "pl"];

/// Plugin: runs the command hooks that Claude Code's and Codex's settings name. Needs the `hooks` feature.
///
/// **Hooks run outside the sandbox**, in the world that this is mounted in, so give it only files that you trust. Agents
/// can't change those files, or the scripts that they name. It fails if one is not valid, and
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
            protect(ctx, &path, Access::Read);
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
                    "{} has what is not supported, and never runs: {}",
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
            protect(ctx, project::locate(fs, &folder).await?, Access::Read);
            protect(ctx, folder, Access::Read);
        }
        Ok(settings.finish())
    }
}

/// The files that its command seems to run.
async fn scripts(fs: &dyn Fs, hook: &Hook) -> Vec<PathBuf> {
    let line = Vec::from_iter(
        [&hook.handler.command]
            .into_iter()
            .chain(hook.handler.args.iter().flatten())
            .map(String::as_str),
    )
    .join(" ");
    let tops = [
        format!("${{{PROJECT}}}"),
        format!("${PROJECT}"),
        "$(git rev-parse --show-toplevel)".into(),
    ];
    let line = tops
        .iter()
        .fold(line, |line, top| line.replace(top, "."))
        .replace("$HOME", "~")
        .replace(['"', '\''], "");
    let mut found = Vec::new();
    for word in line
        .split(|it: char| it.is_whitespace() || ";&|()".contains(it))
        .filter(|it| (1..256).contains(&it.len()))
    {
        let is_script = Path::new(word)
            .extension()
            .map_or(word.contains('/'), |it| SCRIPTS.iter().any(|kind| it == *kind));
        if is_script
            && let Ok(path) = project::locate(fs, word.as_ref()).await
            && fs.stat(&path).await.is_ok_and(|it| it.is_some_and(|it| it.kind == Kind::File))
        {
            found.push(path);
        }
    }
    found
}

impl Plugin for Hooks {
    type Params = (Inject<dyn Fs>, Inject<dyn Processes>, Inject<dyn Shell>);

    async fn setup(
        &self,
        ctx: Context,
        (Inject(fs), Inject(processes), Inject(shell)): Self::Params,
    ) -> Result<()> {
        let settings = self.read(&ctx, &*fs).await?;
        for hook in &settings.hooks {
            scripts(&*fs, hook)
                .await
                .into_iter()
                .for_each(|path| drop(protect(&ctx, path, Access::Read)));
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
