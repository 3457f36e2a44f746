//! The tools by which an agent looks at what it runs in.

use std::collections::BTreeSet;

use dsh_core::cordis::diagnosis::Tree;
use dsh_core::cordis::{EffectKind, Fiber};
use dsh_core::prelude::*;
use dsh_core::tool::Tools;
use serde::Deserialize;

use super::mounts::Mounts;
use super::state::{self, invalid};
use crate::plugin::contracts;

const PROVIDERS: &str = "plugins: the tree of plugins that apply to you. `get` gives one's effects, and why it waits or failed.
services: each service, with its provider and dependents.
events: each event that has listeners, with its mode and those listeners.
tools: your tools. `get` gives one's schema.
api: the TypeScript declarations for the plugins that you write. Read them before `cordis_define`.";

/// Lists what `cordis_inspect_query` can describe.
#[tool(read_only)]
pub(super) async fn cordis_inspect_list() -> &'static str {
    PROVIDERS
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Provider {
    Plugins,
    Services,
    Events,
    Tools,
    Api,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum Method {
    List,
    Get,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Input {
    /// For `get`: what to describe.
    name: Option<String>,
}

fn names(tree: &Tree, ids: &[u64]) -> String {
    let named =
        tree.fibers.iter().filter(|it| ids.contains(&it.id)).map(|it| &*it.diagnosis.plugin);
    let names = Vec::from_iter(BTreeSet::from_iter(named)).join(", ");
    if names.is_empty() { "no one".into() } else { names }
}

/// Describes the live runtime as it applies to you: plugins, services, events, tools, or the script API.
#[tool(read_only)]
pub(super) async fn cordis_inspect_query(
    provider: Provider,
    /// The default is `list`.
    method: Option<Method>,
    input: Option<Input>,
    /// There is only `host`.
    platform: Option<String>,
    agent: LocalAgent,
    tools: Inject<Tools>,
) -> Result<String> {
    let (_only_one, wanted) = (platform, input.and_then(|it| it.name));
    if method == Some(Method::Get) && wanted.is_none() && !matches!(provider, Provider::Api) {
        return Err(invalid("`get` needs an `input` with a `name`."));
    }
    let (mut tree, is_wanted) =
        (agent.context().inspect(), |name: &str| wanted.as_deref().is_none_or(|it| it == name));
    let lines = match provider {
        Provider::Api => return Ok(contracts::render(&[], false)),
        Provider::Plugins if wanted.is_some() => {
            tree.fibers.retain(|it| is_wanted(&it.diagnosis.plugin));
            (tree.services, tree.events) = Default::default();
            Vec::from_iter(tree.to_string().lines().map(|it| it.trim().into()))
        }
        Provider::Plugins => Vec::from_iter(tree.fibers.iter().map(|it| {
            format!("{}{}: {}", "  ".repeat(it.depth), it.diagnosis.plugin, it.diagnosis.state)
        })),
        Provider::Services => {
            Vec::from_iter(tree.services.iter().filter(|it| is_wanted(it.name)).map(|it| {
                format!(
                    "{}: from {}, for {}",
                    it.name,
                    names(&tree, it.provider.as_slice()),
                    names(&tree, &it.dependents)
                )
            }))
        }
        Provider::Events => {
            Vec::from_iter(tree.events.iter().filter(|it| is_wanted(it.name)).map(|it| {
                format!(
                    "{} ({}): {}",
                    it.name,
                    format!("{:?}", it.mode).to_lowercase(),
                    names(&tree, &it.listeners)
                )
            }))
        }
        Provider::Tools => Vec::from_iter(
            tools.offered(&agent).iter().filter(|it| is_wanted(&it.name)).map(|it| match wanted {
                Some(_) => json!(it).to_string(),
                None => {
                    format!("{}: {}", it.name, it.description.lines().next().unwrap_or_default())
                }
            }),
        ),
    };
    if lines.is_empty() {
        Err(invalid("There is none of that name. `list` gives the names."))
    } else {
        Ok(lines.join("\n"))
    }
}

/// What a plugin has registered, or why it failed.
pub(super) fn condition(fiber: &Fiber) -> String {
    if let Some(error) = fiber.diagnose().and_then(|it| it.error) {
        return format!("It has failed: {error}");
    }
    let shown = fiber
        .effects()
        .into_iter()
        .filter(|it| it.label == "timer" || !matches!(it.kind, EffectKind::Task));
    let all = Vec::from_iter(shown.map(|it| it.label));
    format!(
        "It has registered: {}.",
        if all.is_empty() { "nothing".into() } else { all.join(", ") }
    )
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Which {
    /// For what one plugin has printed.
    pub(super) plugin_id: Option<String>,
    /// For the code of one version.
    pub(super) package_id: Option<String>,
}

pub(super) fn describe_own(
    mounts: &Mounts,
    agent: &LocalAgent,
    Which { plugin_id, package_id }: Which,
) -> Result<String> {
    let is_wanted =
        |wanted: &Option<String>, own: &String| wanted.as_ref().is_none_or(|it| it == own);
    let mut lines = Vec::new();
    for it in state::defined(agent)
        .iter()
        .filter(|it| is_wanted(&plugin_id, &it.plugin) && is_wanted(&package_id, &it.package))
    {
        let live = mounts.live(agent, &it.plugin).filter(|live| live.package == it.package);
        let status = live.as_ref().map_or("It is not mounted.".into(), |live| {
            format!("It is mounted. {}", condition(&live.fiber))
        });
        lines.push(format!(
            "{} {} ({}): {}\n  {status}",
            it.plugin, it.package, it.name, it.purpose
        ));
        lines.extend(
            live.filter(|_| plugin_id.is_some())
                .iter()
                .flat_map(|it| it.console.lines())
                .map(|it| format!("  > {it}")),
        );
        lines.extend(package_id.is_some().then(|| it.code.to_string()));
    }
    match (lines.is_empty(), plugin_id.or(package_id)) {
        (true, Some(_)) => Err(invalid("You have no such plugin or version.")),
        (true, None) => Ok("There are no plugins.".into()),
        (false, _) => Ok(lines.join("\n")),
    }
}
