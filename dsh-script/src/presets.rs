//! The presets that ship, and this crate's catalogue.

use dsh_core::config::{Catalogue, PresetConfig};
use dsh_core::cordis::loader::FileRow;
use dsh_core::prelude::*;
use dsh_core::system_prompt::Section;

use crate::engine::{Form, compile};
use crate::plugin::services::{self, AnyService};
use crate::{CodeMode, CreatorTools, Expressions, ScriptPlugin, code_mode, quickjs, workflow_tool};

const BUNDLE: &str = "- id: standard
  insert:
  - { id: workflow_tool, name: workflow_tool }
  - id: ptc
    name: cordis:scope
    config:
    - { id: ptc-preset, name: bare_ptc }
    - { id: code_mode, name: code_mode }
  - id: creator
    name: cordis:scope
    config:
    - { id: creator-preset, name: bare_creator }
    - { id: creator_tools, name: creator_tools }
";

/// The preset `ptc`: [`standard`](dsh_tools::standard) with [workflows](workflow_tool), in [code mode](CodeMode).
///
/// ```
/// use dsh_core::prelude::*;
///
/// let builder = Harness::builder().plugin(dsh_script::ptc().model("deepseek/deepseek-flash"));
/// ```
pub fn ptc() -> Preset {
    dsh_tools::standard().renamed("ptc").plugin(workflow_tool).plugin(CodeMode::new())
}

/// The preset `creator`: [`standard`](dsh_tools::standard) with [workflows](workflow_tool) and these [tools](CreatorTools).
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_script::CreatorTools;
///
/// let builder = Harness::builder().plugin(dsh_script::creator(CreatorTools::new()).model("deepseek/deepseek-flash"));
/// ```
pub fn creator(tools: CreatorTools) -> Preset {
    dsh_tools::standard().renamed("creator").plugin(workflow_tool).plugin(tools)
}

/// This crate's plugins, `!!js`, and rows whose `name` is a `.ts` file. Such a row is granted the services that it names in
/// `inject`: those of [`services`](crate::services), and `more`.
///
/// The bundle `script` goes after `standard`, and adds workflows to that. Its scopes `ptc` and `creator` lie inside
/// `standard`, so their presets have all of its rows.
///
/// ```
/// use dsh_core::config::Source;
///
/// let catalogue = dsh_core::config::catalogue().and(dsh_tools::catalogue()).and(dsh_script::catalogue(&[]));
/// assert!(catalogue.compose(&Source::empty().bundle("core").bundle("standard").bundle("script")).is_ok());
/// ```
pub fn catalogue(more: &[AnyService]) -> Catalogue {
    let services = services::all(more);
    let bare = |name: &'static str| {
        move |it: PresetConfig| {
            it.plugin(
                Preset::new(name),
                Some(Section::text("persona", dsh_tools::STANDARD_PERSONA)),
            )
        }
    };
    let catalogue = services.iter().fold(Catalogue::new(), |all, it| (it.enter)(all));
    let script = move |row: FileRow| {
        compile(&row.text, Form::Module)
            .map_err(|error| format!("{}: {error}", row.path.display()))?;
        let granted = services.iter().filter(|it| row.injected.iter().any(|name| name == it.name));
        Ok(granted
            .cloned()
            .fold(ScriptPlugin::new(row.id, row.text).with_config(row.config), ScriptPlugin::grant)
            .into_plugin())
    };
    catalogue
        .evaluator(Expressions)
        .files("ts", script)
        .bundle("script", BUNDLE)
        .plugin("quickjs", quickjs)
        .plugin("workflow_tool", workflow_tool)
        .factory("code_mode", |it: code_mode::Row| CodeMode::from(it))
        .factory("creator_tools", |it: CreatorTools| it)
        .factory("bare_ptc", bare("ptc"))
        .factory("bare_creator", bare("creator"))
}
