//! A call of ours, as the other products' hooks know it.

use std::path::{Path, PathBuf};

use dsh_core::prelude::*;
use dsh_core::sandbox::{Mode, Workspace};
use dsh_core::serde_json::Value;

use super::settings::Product;

/// Our tool, Claude Code's name for it and its other names, and the arguments that it calls otherwise.
type Row = (&'static str, &'static [&'static str], &'static [(&'static str, &'static str)]);

const TOOLS: [Row; 16] = [
    ("bash", &["Bash"], &[("timeoutMs", "timeout")]),
    ("terminal_send", &["Bash"], &[("text", "command")]),
    ("read", &["Read"], &[]),
    ("read_image", &["Read"], &[]),
    ("write", &["Write"], &[]),
    ("edit", &["Edit"], &[]),
    ("glob", &["Glob"], &[]),
    ("grep", &["Grep"], &[("include", "glob")]),
    ("web_fetch", &["WebFetch"], &[]),
    ("web_search", &["WebSearch"], &[]),
    ("subagent", &["Agent", "Task"], &[("provider", "subagent_type")]),
    ("subagent_fork", &["Agent", "Task"], &[]),
    ("todo_write", &["TodoWrite", "update_plan"], &[]),
    ("skill", &["Skill"], &[("name", "skill")]),
    ("ask_user_question", &["AskUserQuestion"], &[]),
    ("exit_plan_mode", &["ExitPlanMode"], &[]),
];

const EDITOR: &[(&str, &str)] = &[
    ("path", "file_path"),
    ("file_text", "content"),
    ("old_str", "old_string"),
    ("new_str", "new_string"),
    ("command", ""),
];

pub(super) struct Translated {
    /// All that a matcher may call it. The first is its `tool_name`.
    pub(super) names: Vec<String>,
    pub(super) input: Value,
}

/// The absolute path of the file that `call` names, and then its target if that differs. It has at least a `None`.
pub(super) async fn paths(call: &Call) -> Vec<Option<String>> {
    let found = async {
        let name = if call.name() == "str_replace_editor" { "path" } else { "file_path" };
        let given = Path::new(call.arguments()[name].as_str()?);
        let workspace = Workspace::in_mode(call.agent(), Mode::FullAccess).await.ok()?;
        let target = workspace.to_read(given).await.ok()?;
        let is_plain = !given.starts_with("~") && given.iter().all(|part| part != "..");
        let named = match is_plain {
            true => PathBuf::from_iter(workspace.root().join(given).components()),
            false => workspace
                .to_read(given.parent()?)
                .await
                .ok()?
                .join(given.file_name().unwrap_or_default()),
        };
        let both = if named == target { vec![target] } else { vec![named, target] };
        Some(both.iter().map(|it| Some(it.to_string_lossy().into())).collect())
    };
    found.await.unwrap_or(vec![None])
}

/// The call for each product, with `path` as its file's.
pub(super) fn translate(call: &Call, path: Option<String>) -> [Translated; 2] {
    let arguments = call.arguments();
    let (names, renamed): (&[&str], _) = match (call.name(), arguments["command"].as_str()) {
        ("str_replace_editor", Some("view")) => (&["Read"], EDITOR),
        ("str_replace_editor", Some("create")) => (&["Write"], EDITOR),
        ("str_replace_editor", _) => (&["Edit"], EDITOR),
        (own, _) => TOOLS.iter().find(|row| row.0 == own).map_or((&[], &[]), |row| (row.1, row.2)),
    };
    // Scripts tell a missing argument from a null.
    let given = arguments.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let rename = |name: &str| {
        renamed.iter().find(|(ours, _)| *ours == name).map_or(name, |(_, theirs)| theirs).to_owned()
    };
    let mut input = Value::from_iter(
        given
            .map(|(name, value)| (rename(name), value.clone()))
            .filter(|(name, _)| !name.is_empty()),
    );
    if let Some(path) = path.filter(|_| !names.is_empty()) {
        input["file_path"] = path.into();
    }
    if let Some(queries) = input["queries"].as_array().filter(|_| names == ["WebSearch"]) {
        input["query"] = Vec::from_iter(queries.iter().filter_map(Value::as_str)).join("\n").into();
    }
    let all = |names: &[&str]| {
        Vec::from_iter(names.iter().chain(&[call.name()]).map(|it| it.to_string()))
    };
    let for_codex = match names {
        ["Write" | "Edit"] => Translated {
            names: all(&["apply_patch", "Edit", "Write"]),
            input: json!({ "command": patch(&input) }),
        },
        ["Agent", ..] => Translated { names: all(&["spawn_agent", "Agent"]), input: input.clone() },
        _ => Translated { names: all(names), input: input.clone() },
    };
    [Translated { names: all(names), input }, for_codex]
}

impl Product {
    pub(super) fn pick<T>(self, [of_claude_code, of_codex]: &[T; 2]) -> &T {
        if self == Self::Codex { of_codex } else { of_claude_code }
    }
}

/// A write or an edit as the text that Codex's `apply_patch` takes.
fn patch(input: &Value) -> String {
    let lines = |mark, name| {
        String::from_iter(
            input[name].as_str().unwrap_or_default().lines().map(|it| format!("{mark}{it}\n")),
        )
    };
    let path = input["file_path"].as_str().unwrap_or_default();
    let change = match input["content"].is_string() {
        true => format!("*** Add File: {path}\n{}", lines('+', "content")),
        false => format!(
            "*** Update File: {path}\n@@\n{}{}",
            lines('-', "old_string"),
            lines('+', "new_string")
        ),
    };
    format!("*** Begin Patch\n{change}*** End Patch\n")
}

/// A call's `tool_response`.
pub(super) fn response(product: Product, call: &Translated, text: String) -> Value {
    match (product, &*call.names[0]) {
        (Product::ClaudeCode, "Bash") => {
            json!({ "stdout": text, "stderr": "", "interrupted": false, "isImage": false })
        }
        (Product::ClaudeCode, "Write" | "Edit") => {
            json!({ "filePath": call.input["file_path"], "success": true })
        }
        _ => text.into(),
    }
}
