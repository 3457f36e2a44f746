//! Plugins that are written in TypeScript.

mod actor;
pub(crate) mod contracts;
mod events;
pub(crate) mod services;
mod tool;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use actor::Console;
pub use actor::Printed;
use actor::{Actor, Handle};
use contracts::{AgentInfo, CommandSpec, Manifest, SectionSpec, Timer};
use dsh_core::code::{Script, ScriptLimits};
use dsh_core::commands::Commands;
use dsh_core::cordis::Plugin;
use dsh_core::prelude::*;
use dsh_core::system_prompt::{Section, SystemPrompt};
use dsh_core::tool::Tools;
use events::{EVENTS, Listener};
use serde_json::Value;
use services::{AnyService, Granted};

use crate::bridge::text_of;
use crate::engine::{Provided, runtime_of};

const PRELUDE: &str = concat!(include_str!("../bridge.ts"), include_str!("plugin.ts"));
const MAX_REGISTRATIONS: usize = 1000;
const SHORTEST_PERIOD: Duration = Duration::from_millis(10);

/// A plugin in TypeScript: a module whose default export gets a `ctx`, as [`declarations`](crate::declarations) describes.
///
/// What it registers are effects of its fiber. It has only the services that it is [granted](Self::grant). A script that
/// reaches a limit is stopped, its calls under way fail, and the next one sets it up afresh.
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_core::testing::{ScriptedModel, call, say};
/// use dsh_script::ScriptPlugin;
///
/// const GREETER: &str = r#"
///     import type { Context } from "dsh";
///
///     export default function (ctx: Context<{ word: string }>) {
///       ctx.tool({ name: "greet", description: "Greets the user." }, () => `${ctx.config.word}!`);
///     }"#;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// let model = ScriptedModel::new([call("greet", json!({})), say("Done.")]);
/// let greeter = ScriptPlugin::new("greeter", GREETER).with_config(json!({ "word": "Hei" }));
/// let harness = Harness::builder().plugin(model.clone()).plugin(greeter).start().await?;
/// harness.agent("scripted/model").create().await?.run("Greet me.").await?;
/// assert_eq!(model.requests()[1].history().last().unwrap().tool_result().unwrap().text(), "Hei!");
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
#[must_use = "a plugin does nothing until it is mounted"]
pub struct ScriptPlugin {
    name: Arc<str>,
    script: Script,
    config: Value,
    granted: Granted,
    pub(crate) console: Console,
    pub(crate) confinement: Option<Confinement>,
}

/// What holds for a plugin that an agent has mounted itself.
#[derive(Debug, Clone)]
pub(crate) struct Confinement {
    /// The names that it would hide.
    pub(crate) tools: Vec<String>,
    pub(crate) commands: Vec<String>,
    /// The tools that it can't deny, since they are how it is removed.
    pub(crate) exempt: &'static [&'static str],
}

impl ScriptPlugin {
    /// With 64 MiB of memory, and five seconds of computing for each call. Its storage is kept under `name`.
    pub fn new(name: impl Into<Arc<str>>, source: impl Into<Arc<str>>) -> Self {
        let mut script = Script::module(source);
        (script.prelude, script.limits.compute, script.limits.memory) =
            (PRELUDE, Duration::from_secs(5), 64 << 20);
        Self {
            name: name.into(),
            script,
            config: Value::Null,
            granted: Granted::default(),
            console: Console::default(),
            confinement: None,
        }
    }

    /// Sets its `ctx.config`.
    pub fn with_config(self, config: Value) -> Self {
        Self { config, ..self }
    }

    /// Lets it use a service, such as [`storage`](crate::services::storage). While that has no provider, its methods throw.
    pub fn grant(mut self, service: impl Into<AnyService>) -> Self {
        self.granted.0.push(service.into());
        self
    }

    /// Changes what it may use: `.limits(|it| it.memory = 256 << 20)`.
    pub fn limits(mut self, edit: impl FnOnce(&mut ScriptLimits)) -> Self {
        edit(&mut self.script.limits);
        self
    }

    /// Refuses all of it before any is registered.
    fn check(&self, manifest: &Manifest) -> Result<(), String> {
        let Manifest { tools, sections, commands, timers, listeners, .. } = manifest;
        if tools.len() + sections.len() + commands.len() + timers.len() + listeners.len()
            > MAX_REGISTRATIONS
        {
            return Err("a plugin may register 1,000 things".into());
        }
        let allowed = Vec::from_iter(
            EVENTS
                .iter()
                .filter(|it| self.confinement.is_none() || !it.needs_trust)
                .map(|it| it.name),
        );
        if let Some(other) = listeners.iter().find(|it| !allowed.contains(&&*it.event)) {
            return Err(format!(
                "it can't listen to `{:.100}`, only to {}",
                other.event,
                allowed.join(", ")
            ));
        }
        let is_word = |name: &str| {
            !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || "-_:".contains(it))
        };
        if let Some(odd) = commands.iter().find(|it| !is_word(&it.name)) {
            return Err(format!(
                "name the command {:?} with one word, and no slash",
                format!("{:.100}", odd.name)
            ));
        }
        let Some(taken) = &self.confinement else { return Ok(()) };
        let tool = tools.iter().map(|it| &it.name).find(|it| taken.tools.contains(it));
        let command = commands
            .iter()
            .map(|it| &it.name)
            .find(|it| taken.commands.contains(&it.to_lowercase()));
        tool.or(command).map_or(Ok(()), |name| {
            Err(format!("`{name}` exists already, and can't be replaced; choose another name"))
        })
    }
}

impl Plugin for ScriptPlugin {
    type Params = (Inject<Tools>, Inject<SystemPrompt>, Option<Inject<Commands>>, Provided);

    async fn setup(
        &self,
        ctx: Context,
        (tools, prompt, commands, provided): Self::Params,
    ) -> Result<()> {
        let Self { name, script, config, granted, console, confinement } = self.clone();
        let runtime = runtime_of(&ctx, provided);
        let script = Actor {
            ctx: ctx.clone(),
            name: name.clone(),
            runtime,
            script,
            config,
            granted,
            console,
        }
        .spawn();
        let manifest: Value = serde_json::from_str(&script.call("setup", Value::Null).await?)?;
        let manifest: Manifest = serde_path_to_error::deserialize(manifest)
            .map_err(|error| format!("what it registers is wrong, at {error}"))?;
        if manifest.disposes {
            let script = script.clone();
            ctx.defer(move || async move {
                Ok::<_, Error>(script.call("disposal", Value::Null).await.map(drop)?)
            });
        }
        self.check(&manifest)?;
        for (at, event) in manifest.listeners.iter().map(|it| &it.event).enumerate() {
            let (key, exempt) = (
                format!("listener {} of {event}", at + 1).into(),
                confinement.as_ref().map_or(&[][..], |it| it.exempt),
            );
            let listener = Listener { plugin: name.clone(), script: script.clone(), key, exempt };
            EVENTS.iter().find(|it| it.name == event).inspect(|it| (it.listen)(&ctx, listener));
        }
        for spec in manifest.tools {
            tools.register(&ctx, tool::make(spec, script.clone(), confinement.is_none()))?;
        }
        for SectionSpec { name: own, text, order } in manifest.sections {
            prompt.section(
                &ctx,
                Section::text(format!("script/{name}/{own}"), text).order(order.unwrap_or(50)),
            )?;
        }
        for CommandSpec { name, description } in manifest.commands {
            let (script, key) = (script.clone(), format!("command {name}"));
            let run = move |agent: LocalAgent, rest| async move {
                Ok(text_of(script.call(&key, json!([rest, AgentInfo::from(&agent)])).await?))
            };
            commands.as_ref().map(|it| it.register(&ctx, &name, &description, run)).transpose()?;
        }
        for (at, timer) in manifest.timers.into_iter().enumerate() {
            ctx.spawn(keep_time(
                script.clone(),
                format!("timer {}", at + 1),
                timer,
                self.console.clone(),
            ))
            .label("timer");
        }
        Ok(())
    }

    fn name(&self) -> &str {
        &self.name
    }
}

/// A timer whose script had to be stopped ends, since it would take a core for ever.
async fn keep_time(
    script: Handle,
    key: String,
    Timer { milliseconds, repeats }: Timer,
    console: Console,
) -> Result<()> {
    loop {
        script.ctx.runtime().sleep(Duration::from_millis(milliseconds).max(SHORTEST_PERIOD)).await;
        match script.call(&key, Value::Null).await {
            Err(failure) if failure.limit.is_some() => {
                return Err(format!("its {key} has ended. {failure}").into());
            }
            Err(failure) => {
                console.push(&failure.message);
                script.ctx.report(failure);
            }
            Ok(_) => {}
        }
        if !repeats {
            return Ok(());
        }
    }
}
