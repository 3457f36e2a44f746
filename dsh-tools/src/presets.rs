//! The presets that ship, and this crate's catalogue.

use dsh_core::Preset;
use dsh_core::compaction::Compaction;
use dsh_core::cordis::{BoxPlugin, IntoPlugin};
use dsh_core::system_prompt::Section;

use crate::{Instructions, Skills, Titles};

/// The system prompt of [`standard`], for presets that build on it.
pub const STANDARD_PERSONA: &str = "You are a software engineer who works in the user's project. Read before you change, make the \
    smallest change that does the job, and check it by running it. Say plainly what you did, and what you could not do.";
const MINIMAL: &str =
    "You are a software engineer with a shell and an editor. Use them to do what the user asks.";

/// The preset `standard`, for work on code: [`coding_tools`](crate::coding_tools), compaction, [`Instructions`],
/// [`Skills`], [plan mode](crate::plan), [goals](crate::goals), [to-dos](crate::todos), [questions](crate::question_tool),
/// [reminders](crate::schedule), [`Titles`], [subagents](crate::subagents) and the
/// [`repeat_reminder`](crate::repeat_reminder). It needs a [world](dsh_core::world), and a model from `.model(…)` here or
/// on each agent.
///
/// ```
/// use dsh_core::prelude::*;
///
/// let builder = Harness::builder().plugin(dsh_tools::standard().model("deepseek/deepseek-flash"));
/// ```
pub fn standard() -> Preset {
    standard_plugins().section(persona(STANDARD_PERSONA))
}

/// The preset `minimal`: a persistent `bash` and `str_replace_editor`, and a system prompt that nothing adds to. It
/// needs what [`standard`] does.
pub fn minimal() -> Preset {
    minimal_plugins().section(persona(MINIMAL).complete())
}

fn persona(text: &str) -> Section {
    Section::text("persona", text)
}

/// The plugins of `standard`, each under its name in the catalogue.
fn parts() -> [BoxPlugin; 12] {
    [
        crate::coding_tools.named("coding_tools"),
        Compaction::new().named("compaction"),
        Instructions::new().named("instructions"),
        Skills::new().named("skills"),
        crate::plan_mode.named("plan_mode"),
        crate::goal_tools.named("goal_tools"),
        crate::todo_tool.named("todo_tool"),
        crate::question_tool.named("question_tool"),
        crate::schedule_tools.named("schedule_tools"),
        Titles::new().named("titles"),
        crate::subagent_tools.named("subagent_tools"),
        crate::repeat_reminder.named("repeat_reminder"),
    ]
}

fn standard_plugins() -> Preset {
    parts().into_iter().fold(Preset::new("standard"), Preset::plugin)
}

fn minimal_plugins() -> Preset {
    Preset::new("minimal").plugin(crate::persistent_shell_tool).plugin(crate::editor_tool)
}

/// This crate's plugins, each under its own name, and the bundles `standard` and `minimal`. Each of those is a scope
/// with that id, which has the preset as the row `NAME-preset`. The parts of `standard` are rows of their own, whose ids
/// are their names. Needs the `loader` feature.
#[cfg(feature = "loader")]
pub fn catalogue() -> dsh_core::config::Catalogue {
    use dsh_core::config::{Catalogue, PresetConfig};
    use dsh_core::serde_json::{Value, json};

    let scope = |name: &str, plugin: &str, parts: &[BoxPlugin]| {
        let rows = parts.iter().map(|it| json!({ "id": it.name(), "name": it.name() }));
        let rows = Value::from_iter(
            [json!({ "id": format!("{name}-preset"), "name": plugin })].into_iter().chain(rows),
        );
        format!(
            "{:#}",
            json!([{ "insert": [{ "id": name, "name": "cordis:scope", "config": rows }] }])
        )
    };
    let plain = parts().into_iter().filter(|it| it.name() != "compaction");
    let all =
        plain.fold(Catalogue::new(), |all, plugin| all.plugin(plugin.name().to_owned(), plugin));
    #[cfg(feature = "hooks")]
    let all = all.factory("hooks", |it: crate::Hooks| it);
    all.bundle("standard", scope("standard", "bare_standard", &parts()))
        .bundle("minimal", scope("minimal", "minimal", &[]))
        .factory("standard", |it: PresetConfig| {
            it.plugin(standard_plugins(), Some(persona(STANDARD_PERSONA)))
        })
        .factory("bare_standard", |it: PresetConfig| {
            it.plugin(Preset::new("standard"), Some(persona(STANDARD_PERSONA)))
        })
        .factory("minimal", |it: PresetConfig| {
            it.plugin(minimal_plugins(), Some(persona(MINIMAL).complete()))
        })
        .factory("instructions", |it: Instructions| it)
        .factory("skills", |it: Skills| it)
        .factory("titles", |it: Titles| it)
        .factory("recall", |it: crate::Recall| it)
        .factory("time_context", |it: crate::TimeContext| it)
        .plugin("tmux_context", crate::TmuxContext::from_env())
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
