//! The one-tool editor that some models are trained on.

use std::path::Path;

use dsh_core::prelude::*;
use dsh_core::sandbox::Workspace;
use dsh_core::world::Kind;
use serde::Deserialize;

use super::change::File;
use super::{read, replace};
use crate::invalid;

const MAX_LISTED: usize = 1000;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Action {
    View,
    Create,
    StrReplace,
    Insert,
}

/// Views a file or a folder, creates a file, or changes one that you have viewed.
#[tool]
#[allow(clippy::too_many_arguments)]
pub(super) async fn str_replace_editor(
    command: Action,
    /// Absolute, or from the workspace.
    path: String,
    /// For `create`.
    file_text: Option<String>,
    /// For `str_replace`: text that is in the file exactly once.
    old_str: Option<String>,
    /// For `str_replace` and `insert`.
    new_str: Option<String>,
    /// For `insert`: the line to insert after, or 0.
    insert_line: Option<usize>,
    /// For `view`: the first and the last line, which is -1 for the end.
    view_range: Option<Vec<i64>>,
    agent: LocalAgent,
) -> Result<ToolOutput> {
    let workspace = Workspace::of(&agent).await?;
    let needs = |name| invalid(format_args!("That command needs `{name}`."));
    let open = async || File::open(&workspace, workspace.to_write(&path).await?).await;
    match command {
        Action::View => view(&workspace, &workspace.to_read(&path).await?, view_range).await,
        Action::Create => match open().await? {
            file if file.exists() => {
                Err("The file exists already. Change it with `str_replace`.".into())
            }
            file => file.write(file_text.ok_or_else(|| needs("file_text"))?).await,
        },
        Action::StrReplace => {
            let (old, new) =
                (old_str.ok_or_else(|| needs("old_str"))?, new_str.unwrap_or_default());
            open().await?.edit(move |text| replace::part(text, &old, &new, false)).await
        }
        Action::Insert => {
            let (after, lines) = (
                insert_line.ok_or_else(|| needs("insert_line"))?,
                new_str.ok_or_else(|| needs("new_str"))?,
            );
            open().await?.edit(move |text| replace::insert(text, after, &lines)).await
        }
    }
}

async fn view(workspace: &Workspace, path: &Path, range: Option<Vec<i64>>) -> Result<ToolOutput> {
    if workspace.fs().stat(path).await?.is_some_and(|it| it.kind == Kind::Folder) {
        return Ok(ToolOutput::new(list(workspace, path).await?));
    }
    let (first, count) = match range.as_deref().unwrap_or_default() {
        [] => (1, i64::MAX),
        [first, -1] if *first > 0 => (*first, i64::MAX),
        [first, last] if *first > 0 && last >= first => (*first, last - first + 1),
        _ => {
            return Err(invalid(
                "`view_range` must be a first line from 1, and a last line or -1.",
            ));
        }
    };
    read::page(workspace, path, first.unsigned_abs(), count.unsigned_abs()).await
}

/// Two levels, without hidden names.
async fn list(workspace: &Workspace, folder: &Path) -> Result<String> {
    let visible = async |folder: &Path| {
        let mut entries = workspace.fs().list(&workspace.to_read(folder).await?).await?;
        entries.retain(|entry| !entry.name.as_encoded_bytes().starts_with(b"."));
        entries.sort();
        Ok::<_, Error>(Vec::from_iter(
            entries.into_iter().map(|entry| (folder.join(entry.name), entry.kind)),
        ))
    };
    let mut all = Vec::new();
    for (path, kind) in visible(folder).await? {
        let enter =
            kind == Kind::Folder && all.len() < MAX_LISTED && !path.ends_with("node_modules");
        let inner = if enter { visible(&path).await.unwrap_or_default() } else { Vec::new() };
        all.extend([(path, kind)].into_iter().chain(inner));
    }
    let line = |(path, kind): &(_, Kind)| {
        workspace.display(std::path::PathBuf::as_path(path))
            + if *kind == Kind::Folder { "/\n" } else { "\n" }
    };
    let more = if all.len() > MAX_LISTED {
        "[There are more.]"
    } else if all.is_empty() {
        "[The folder is empty.]"
    } else {
        ""
    };
    Ok(String::from_iter(all.iter().take(MAX_LISTED).map(line)) + more)
}
