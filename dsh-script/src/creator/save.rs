//! Saving an agent's plugins as a preset.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsh_core::agent::Agents;
use dsh_core::config::Source;
use dsh_core::prelude::*;
use serde::Deserialize;

use super::check_id;
use super::state::{self, Defined, invalid};

const PATCH: &str = "patch.yml";

/// The patch of each preset that is saved in `folder`, for [`Source::patch_file`]. Each needs the bundle `standard`, and
/// this crate's [catalogue](crate::catalogue).
pub fn saved_presets(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let whole = entries.filter(|it| !it.file_name().to_string_lossy().starts_with('.'));
    let mut patches =
        Vec::from_iter(whole.map(|it| it.path().join(PATCH)).filter(|it| it.is_file()));
    patches.sort();
    patches
}

#[derive(Deserialize, JsonSchema)]
struct Save {
    /// Lower-case letters, digits, `-` and `_`.
    name: String,
    /// Its system prompt. The default is that of `standard`.
    system: Option<String>,
}

/// It lies inside `standard`, and so has that scope's rows.
fn patch(Save { name, system }: &Save, model: &str, plugins: &[Arc<Defined>]) -> String {
    let system = system.as_deref().unwrap_or(dsh_tools::STANDARD_PERSONA);
    let row = |row: serde_json::Value| format!("    - {row}\n");
    let preset = row(
        json!({ "id": format!("saved/{name}/preset"), "name": "preset", "config": { "name": name, "model": model, "system": system } }),
    );
    let scripts = plugins.iter().map(|it| row(json!({ "id": format!("saved/{name}/{}.ts", it.plugin), "name": format!("./{}.ts", it.plugin) })));
    format!(
        "- id: standard\n  insert:\n  - id: saved/{name}\n    name: cordis:scope\n    config:\n{preset}{}",
        String::from_iter(scripts)
    )
}

/// All of it appears at once, and only if it can be read back: a broken one would keep the program from starting.
fn write(folder: &Path, name: &str, patch: &str, plugins: &[Arc<Defined>]) -> Result<()> {
    fs::create_dir_all(folder)?;
    let draft = tempfile::tempdir_in(folder)?;
    fs::write(draft.path().join(PATCH), patch)?;
    plugins
        .iter()
        .try_for_each(|it| fs::write(draft.path().join(format!("{}.ts", it.plugin)), &*it.code))?;
    let catalogue =
        dsh_core::config::catalogue().and(dsh_tools::catalogue()).and(crate::catalogue(&[]));
    catalogue.compose(&Source::empty().bundle("standard").patch_file(draft.path().join(PATCH)))?;
    Ok(fs::rename(draft.path(), folder.join(name))?)
}

pub(super) fn tool(folder: PathBuf) -> Tool {
    let save = move |save: Save, agent: LocalAgent, agents: Inject<Agents>| async move {
        let name = check_id(&save.name)?.to_owned();
        let (plugins, is_mounted) = (state::wanted(&agent), agents.preset_names().contains(&name));
        let patch = patch(&save, agent.settings().model.as_str(), &plugins);
        let work = move || {
            if is_mounted || folder.join(&name).exists() {
                return Err(invalid(format_args!(
                    "There is a preset `{name}` already. Choose another name."
                )));
            }
            write(&folder, &name, &patch, &plugins)?;
            Ok(format!(
                "The preset `{name}` is saved in {}. It can be chosen from the program's next start.",
                folder.join(&name).display()
            ))
        };
        agent.context().runtime().blocking(work).await?
    };
    let ask = |call: Call| async move {
        let plugins = Vec::from_iter(
            state::wanted(call.agent()).iter().map(|it| format!("{} {}", it.plugin, it.package)),
        );
        let plugins = if plugins.is_empty() { "no plugins".into() } else { plugins.join(", ") };
        Ok(Verdict::ask(format!(
            "this adds a preset to your config, with {plugins}. They start with the program, as plugins of your own do"
        )))
    };
    Tool::new(
        "save_preset",
        "Saves the standard agent with your mounted plugins as a preset, for other sessions.",
        save,
    )
    .policy(ask)
}
