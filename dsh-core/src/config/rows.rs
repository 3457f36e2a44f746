//! This crate's plugins, as config names them.

use std::time::Duration;

use cordis::loader::{Catalogue, LocalPath, Scoped};
use cordis::{BoxPlugin, Context, Inject, IntoPlugin, Result};
use dsh_session::ModelName;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use crate::budget::Budget;
use crate::compaction::Compaction;
use crate::model::{ConcurrencyLimit, Fallback, IdleTimeout, Retries};
use crate::sandbox::SandboxPolicy;
use crate::system_prompt::{Section, SystemPrompt};
use crate::tool::Tools;
use crate::{Preset, harness, plugins, world};

/// What a row can set of a [`Preset`].
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct PresetConfig {
    /// As `provider/model`.
    #[schemars(with = "Option<String>")]
    pub model: Option<ModelName>,
    /// The system prompt.
    pub system: Option<String>,
    /// Only these tools.
    pub allow_tools: Option<Vec<String>>,
    /// None of these tools.
    pub deny_tools: Vec<String>,
    /// The model's temperature.
    pub temperature: Option<f64>,
    /// The most tokens of one reply.
    pub max_tokens: Option<u32>,
    /// Such as `low` or `high`.
    pub reasoning_effort: Option<String>,
}

impl PresetConfig {
    /// The plugin of a row for `preset`, which has `system` unless this sets another. Outside a `cordis:scope` it
    /// fails, since the rows that were meant for it would reach every agent.
    pub fn plugin(self, preset: Preset, system: Option<Section>) -> BoxPlugin {
        let Self {
            model, allow_tools, deny_tools, temperature, max_tokens, reasoning_effort, ..
        } = self;
        let preset = model.iter().map(ModelName::as_str).fold(preset, Preset::model);
        let preset = match self.system {
            Some(text) => preset.system(text),
            None => system.into_iter().fold(preset, Preset::section),
        };
        // A list holds for what a scope inherits, so only in each agent's does it cover the preset's own tools.
        let is_limited = allow_tools.is_some() || !deny_tools.is_empty();
        let limit = |ctx: Context, tools: Inject<Tools>| async move {
            if let Some(names) = allow_tools {
                tools.allow(&ctx, names);
            }
            tools.deny(&ctx, deny_tools);
            Ok(())
        };
        let preset = if is_limited { preset.each_agent(limit) } else { preset };
        let preset = preset.settings(move |it| {
            (it.temperature, it.max_tokens) =
                (temperature.or(it.temperature), max_tokens.or(it.max_tokens));
            it.reasoning_effort = reasoning_effort.clone().or(it.reasoning_effort.take());
        });
        let mount = |ctx: Context| async move {
            ctx.metadata::<Scoped>().ok_or(
                "put a preset in the `config` of a `cordis:scope` row, beside its own plugins",
            )?;
            ctx.plugin(preset);
            Ok(())
        };
        mount.into_plugin()
    }
}

#[derive(Deserialize, JsonSchema)]
struct NamedPreset {
    /// Sessions store it, so it must not change.
    name: String,
    #[serde(flatten)]
    rest: PresetConfig,
}

#[derive(Deserialize, JsonSchema)]
struct Store {
    /// From the current folder.
    folder: LocalPath,
}

#[derive(Deserialize, JsonSchema)]
struct Retry {
    /// How often a request may be repeated.
    up_to: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
struct Idle {
    /// How long a reply may be silent.
    seconds: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
struct Alternatives {
    /// Each as `provider/model`, in order.
    to: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
struct Concurrency {
    provider: String,
    requests: usize,
}

#[derive(Deserialize, JsonSchema)]
struct Window {
    /// In tokens, for a model that doesn't say.
    context_window: Option<u64>,
}

#[derive(Clone, Deserialize, JsonSchema)]
struct Text {
    name: String,
    text: String,
    /// Lower ones come first.
    #[serde(default)]
    order: i32,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Per {
    Turn,
    Session,
    Owner,
}

#[derive(Deserialize, JsonSchema)]
struct Caps {
    per: Per,
    steps: Option<u64>,
    tokens: Option<u64>,
    seconds: Option<u32>,
    usd: Option<f64>,
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

fn budget(caps: Caps) -> Budget {
    let budget = match caps.per {
        Per::Turn => Budget::per_turn(),
        Per::Session => Budget::per_session(),
        Per::Owner => Budget::per_owner(),
    };
    let budget = caps.steps.into_iter().fold(budget, Budget::steps);
    let budget = caps.tokens.into_iter().fold(budget, Budget::tokens);
    let budget = caps.seconds.map(seconds).into_iter().fold(budget, Budget::time);
    caps.usd.into_iter().fold(budget, Budget::usd)
}

async fn section(
    ctx: Context,
    prompt: Inject<SystemPrompt>,
    text: cordis::Config<Text>,
) -> Result<()> {
    prompt.section(&ctx, Section::text(&text.name, &text.text).order(text.order))?;
    Ok(())
}

/// The plugins and services of this crate, and the bundle `core`. That has a row for each base plugin that is not a
/// registry, with its [usual name](crate::HarnessBuilder) as its id.
pub fn catalogue() -> Catalogue {
    let (mut catalogue, mut rows) = (Catalogue::new(), Vec::new());
    for plugin in harness::replaceable() {
        let name = if plugin.name() == "store" { "memory_store" } else { plugin.name() }.to_owned();
        rows.push(format!("  - {{ id: {}, name: {name} }}\n", plugin.name()));
        catalogue = catalogue.plugin(name, plugin);
    }
    catalogue
        .bundle("core", format!("- insert:\n{}", rows.concat()))
        .factory("jsonl_store", |it: Store| plugins::jsonl_store(it.folder.0))
        .factory("retry", |it: Retry| it.up_to.map_or_else(Retries::default, Retries::up_to))
        .factory("idle_timeout", |it: Idle| it.seconds.map(seconds).map_or_else(IdleTimeout::default, IdleTimeout))
        .factory("fallback", |it: Alternatives| Fallback::to(it.to))
        .factory("concurrency_limit", |it: Concurrency| ConcurrencyLimit::new(&it.provider, it.requests))
        .factory("compaction", |it: Window| it.context_window.into_iter().fold(Compaction::new(), Compaction::context_window))
        .factory("budget", budget)
        .factory("sandbox_policy", |policy: SandboxPolicy| policy)
        .factory("preset", |it: NamedPreset| it.rest.plugin(Preset::new(it.name), None))
        .plugin_with::<Text, _>("section", section)
        .plugin("commands", plugins::commands)
        .plugin("trace_content", plugins::trace_content)
        .service_value::<dyn world::Fs>(|fs| {
            let world::Places { workspace, home, .. } = fs.places();
            json!({ "workspace": workspace.to_string_lossy(), "home": home.as_deref().map(|it| it.to_string_lossy()) })
        })
        .service::<dyn world::Processes>()
        .service::<dyn world::Shell>()
        .service::<dyn crate::code::CodeRuntime>()
        .service::<dyn crate::credentials::Credentials>()
        .service::<dyn crate::lsp::Lsp>()
        .service::<dyn crate::memory::Retriever>()
        .service::<dyn crate::web::WebFetch>()
        .service::<dyn crate::web::WebSearch>()
        .service::<dyn crate::budget::Ledger>()
        .service::<dyn crate::storage::Storage>()
}
