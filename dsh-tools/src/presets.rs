//! The presets that ship, and this crate's catalogue.

use dsh_core::Preset;
use dsh_core::compaction::Compaction;
use dsh_core::system_prompt::Section;

const STANDARD: &str = "You are a software engineer who works in the user's project. Read before you change, make the \
    smallest change that does the job, and check it by running it. Say plainly what you did, and what you could not do.";
const MINIMAL: &str =
    "You are a software engineer with a shell and an editor. Use them to do what the user asks.";

/// The preset `standard`: [`coding_tools`](crate::coding_tools), compaction, and a system prompt for work on code. It
/// needs a [world](dsh_core::world), and a model from `.model(…)` here or on each agent.
///
/// ```
/// use dsh_core::prelude::*;
///
/// let builder = Harness::builder().plugin(dsh_tools::standard().model("deepseek/deepseek-flash"));
/// ```
pub fn standard() -> Preset {
    standard_plugins().section(persona(STANDARD))
}

/// The preset `minimal`: a persistent `bash` and `str_replace_editor`, and a system prompt that nothing adds to. It
/// needs what [`standard`] does.
pub fn minimal() -> Preset {
    minimal_plugins().section(persona(MINIMAL).complete())
}

fn persona(text: &str) -> Section {
    Section::text("persona", text)
}

fn standard_plugins() -> Preset {
    Preset::new("standard").plugin(crate::coding_tools).plugin(Compaction::new())
}

fn minimal_plugins() -> Preset {
    Preset::new("minimal").plugin(crate::persistent_shell_tool).plugin(crate::editor_tool)
}

/// This crate's plugins and presets, each under its own name. Needs the `loader` feature.
#[cfg(feature = "loader")]
pub fn catalogue() -> dsh_core::config::Catalogue {
    use dsh_core::config::{Catalogue, PresetConfig};

    Catalogue::new()
        .factory("standard", |it: PresetConfig| {
            it.plugin(standard_plugins(), Some(persona(STANDARD)))
        })
        .factory("minimal", |it: PresetConfig| {
            it.plugin(minimal_plugins(), Some(persona(MINIMAL).complete()))
        })
        .plugin("coding_tools", crate::coding_tools)
        .plugin("file_tools", crate::file_tools)
        .plugin("editor_tool", crate::editor_tool)
        .plugin("search_tools", crate::search_tools)
        .plugin("shell_tool", crate::shell_tool)
        .plugin("persistent_shell_tool", crate::persistent_shell_tool)
        .plugin("job_tools", crate::job_tools)
        .plugin("terminal_tools", crate::terminal_tools)
        .plugin("sandbox_context", crate::sandbox_context)
        .plugin("lsp_tool", crate::lsp_tool)
        .plugin("web_fetch_tool", crate::web_fetch_tool)
        .plugin("web_search_tool", crate::web_search_tool)
}
