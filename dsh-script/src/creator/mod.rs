//! An agent that writes plugins for itself. See [`CreatorTools`].

mod inspect;
mod mounts;
mod save;
mod state;

use std::path::PathBuf;

use dsh_core::commands::Commands;
use dsh_core::config::LocalPath;
use dsh_core::cordis::Plugin;
use dsh_core::prelude::*;
use dsh_core::system_prompt::{Section, SystemPrompt};
use dsh_core::tool::Tools;
use inspect::Which;
use mounts::Mounts;
pub use save::saved_presets;
use serde::Deserialize;
use state::invalid;
pub use state::{Defined, Mounted, Undefined};

use crate::engine::{Form, compile};

const MAX_MOUNTED: usize = 16;
const GUIDE: &str = "You can extend yourself with TypeScript plugins, which add tools, prompt sections, commands, timers and listeners. \
    Read the API with `cordis_inspect_query` (provider `api`), write a version with `cordis_define`, and mount it with `cordis_run`, \
    which the user must approve. A plugin's tools are yours from the next step. They reach files and commands only by calling \
    your other tools. Write a plugin only when the user asks, or when a task will come up again.";

/// Plugin: the tools by which an agent inspects its runtime, and mounts [script plugins](crate::ScriptPlugin) in its own
/// scope. It also has the command `/plugins`.
///
/// Mounting needs approval, is logged, and is done again when the session is resumed. Such a plugin has no services, can't
/// replace a tool or a command or change a result, and acts only through the agent's tools and their policies.
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_core::testing::{ScriptedModel, call, say};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// let code = "export default (ctx) => ctx.tool({ name: 'roll', description: 'Rolls a die.' }, () => 4)";
/// let model = ScriptedModel::new([
///     call("cordis_define", json!({ "plugin": "dice", "name": "Dice", "purpose": "Games.", "code": code })),
///     call("cordis_run", json!({ "pluginId": "dice", "packageId": "v1" })),
///     call("roll", json!({})),
///     say("A four."),
/// ]);
/// let harness = Harness::builder().plugin(model.clone()).start().await?;
/// let agent = harness.agent("scripted/model").plugin(dsh_script::CreatorTools::new()).create().await?;
/// let waiting = agent.run("Make yourself a die, and roll it.").await?;
/// agent.answer(&waiting.asks[0].id, Answer::approve("ada")).await?;
/// assert_eq!(model.requests()[3].history().last().unwrap().tool_result().unwrap().text(), "4");
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[must_use = "a plugin does nothing until it is mounted"]
pub struct CreatorTools {
    /// The folder in which `save_preset` saves. Without one there is no such tool.
    presets: Option<LocalPath>,
}

impl CreatorTools {
    /// Without `save_preset`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the tool `save_preset`, which writes to `folder` on this machine. See [`saved_presets`].
    pub fn presets(self, folder: impl Into<PathBuf>) -> Self {
        Self { presets: Some(LocalPath(folder.into())) }
    }
}

/// It will be the name of a file.
fn check_id(id: &str) -> Result<&str> {
    let is_plain =
        id.bytes().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit() || b"-_".contains(&it));
    let fits = is_plain && id.len() <= 64 && id.starts_with(|it: char| it.is_ascii_lowercase());
    if fits {
        Ok(id)
    } else {
        Err(invalid(
            "Name it with up to 64 lower-case letters, digits, `-` and `_`, beginning with a letter.",
        ))
    }
}

/// Stores a version of a plugin, once its syntax is checked. Nothing of it runs until `cordis_run`.
#[tool(idempotent)]
async fn cordis_define(
    /// The plugin's id: a new one, or that of the plugin which this is a further version of.
    plugin: String,
    /// A title.
    name: String,
    /// What it is for.
    purpose: String,
    /// A TypeScript module: `export default function (ctx: Context) { … }`.
    code: String,
    call: Call,
) -> Result<String> {
    let (agent, code) = (call.agent(), std::sync::Arc::<str>::from(code));
    let package = match state::defined(agent).iter().find(|it| it.call == *call.id()) {
        Some(logged) => logged.package.clone(),
        None => {
            let (plugin, source) = (check_id(&plugin)?.into(), code.clone());
            agent
                .context()
                .runtime()
                .blocking(move || compile(&source, Form::Module).map(drop))
                .await??;
            let (package, name, purpose) =
                (state::next_package(agent), format!("{name:.100}"), format!("{purpose:.500}"));
            agent
                .record(&Defined {
                    plugin,
                    package: package.clone(),
                    name,
                    purpose,
                    code,
                    call: call.id().clone(),
                })
                .await?;
            package
        }
    };
    Ok(format!(
        "It is stored, with pluginId `{plugin}` and packageId `{package}`. `cordis_run` mounts it."
    ))
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Version {
    plugin_id: String,
    /// The version. An earlier one rolls the plugin back.
    package_id: String,
    /// Either replaces the version that is mounted, if one is.
    #[allow(dead_code, reason = "both do the same")]
    mode: Option<RunMode>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum RunMode {
    Run,
    Update,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Target {
    plugin_id: String,
}

/// A version never changes, so the approval is of the code that it shows.
async fn review(call: Call) -> Result<Verdict> {
    let (agent, field) =
        (call.agent(), |name: &str| call.arguments()[name].as_str().unwrap_or_default());
    let others = state::wanted(agent).iter().filter(|it| it.plugin != field("pluginId")).count();
    Ok(match state::find(agent, field("pluginId"), Some(field("packageId"))) {
        Err(unknown) => Verdict::deny(unknown.to_string()),
        Ok(_) if others >= MAX_MOUNTED => {
            Verdict::deny("16 plugins may be mounted at once; stop one first")
        }
        Ok(it) => Verdict::ask(format!(
            "this mounts the plugin `{}`, with this code:\n{}",
            it.plugin, it.code
        )),
    })
}

async fn run(
    mounts: Mounts,
    Version { plugin_id, package_id, .. }: Version,
    call: Call,
) -> Result<String> {
    let (agent, version) =
        (call.agent(), state::find(call.agent(), &plugin_id, Some(&package_id))?);
    if !call.is_approved() {
        return Err("It was not approved.".into());
    }
    let fiber = mounts.run(agent, &version).await.map_err(|error| {
        let kept = mounts
            .live(agent, &plugin_id)
            .map(|it| format!(" {} is mounted as before.", it.package));
        format!("{package_id} did not start.{}\n{error}", kept.unwrap_or_default())
    })?;
    Ok(format!("{plugin_id} {package_id} is mounted. {}", inspect::condition(&fiber)))
}

async fn stop(mounts: &Mounts, agent: &LocalAgent, plugin: &str) -> Result<String> {
    state::find(agent, plugin, None)?;
    agent.record(&Mounted { plugin: plugin.into(), package: None }).await?;
    mounts.catch_up(agent).await;
    Ok(format!("{plugin} is unmounted."))
}

async fn undefine(
    mounts: Mounts,
    Target { plugin_id }: Target,
    agent: LocalAgent,
) -> Result<String> {
    if state::find(&agent, &plugin_id, None).is_ok() {
        agent.record(&Undefined { plugin: plugin_id.clone() }).await?;
    }
    mounts.catch_up(&agent).await;
    Ok(format!("You have no plugin `{plugin_id:.100}` now."))
}

async fn command(mounts: Mounts, agent: LocalAgent, rest: String) -> Result<String> {
    mounts.catch_up(&agent).await;
    match rest.to_lowercase().split_whitespace().collect::<Vec<_>>()[..] {
        [] => inspect::describe_own(&mounts, &agent, Which { plugin_id: None, package_id: None }),
        ["stop", plugin] => stop(&mounts, &agent, plugin).await,
        _ => Err("write /plugins, or /plugins stop ID".into()),
    }
}

impl Plugin for CreatorTools {
    type Params = (Inject<Tools>, Inject<SystemPrompt>, Option<Inject<Commands>>);

    async fn setup(&self, ctx: Context, (tools, prompt, commands): Self::Params) -> Result<()> {
        let mounts = Mounts::new(&ctx);
        let [for_run, for_stop, for_undefine, for_self] = [(); 4].map(|()| mounts.clone());
        let all = [
            inspect::cordis_inspect_list(),
            inspect::cordis_inspect_query(),
            Tool::new("cordis_inspect_self", "Lists your own plugins and their versions, or shows one.", move |which: Which, agent: LocalAgent| async move {
                inspect::describe_own(&for_self, &agent, which)
            })
            .read_only(),
            cordis_define().contained(),
            Tool::new("cordis_run", "Mounts a version of your plugin, if the user approves. If it fails to start, the old one stays.", move |version: Version, call: Call| run(for_run, version, call))
                .idempotent()
                .policy(review),
            Tool::new("cordis_stop", "Unmounts your plugin, which undoes all that it registered. Its versions stay.", move |it: Target, agent: LocalAgent| async move {
                stop(&for_stop, &agent, &it.plugin_id).await
            })
            .idempotent()
            .contained(),
            Tool::new("cordis_undefine", "Unmounts your plugin, and forgets its versions.", move |it: Target, agent: LocalAgent| undefine(for_undefine, it, agent))
                .idempotent()
                .contained(),
        ];
        for tool in all.into_iter().chain(self.presets.clone().map(|it| save::tool(it.0))) {
            tools.register(&ctx, tool)?;
        }
        prompt.section(&ctx, Section::text("creator", GUIDE).order(20))?;
        let about = "Lists the plugins that the agent has written; /plugins stop ID unmounts one.";
        commands
            .map(|it| {
                it.register(&ctx, "plugins", about, move |agent, rest| command(mounts, agent, rest))
            })
            .transpose()?;
        Ok(())
    }

    fn name(&self) -> &str {
        "creator_tools"
    }
}
