use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use dsh_core::lsp::{Diagnostic, Lsp, Place, Relation};
use dsh_core::prelude::*;
use dsh_core::sandbox::Workspace;
use dsh_core::tool::Tools;
use serde::Deserialize;

use crate::approval::Uses;
use crate::{counted, invalid, register};

const SHOWN: usize = 100;
const MAX_QUOTED_FILE_BYTES: u64 = 1 << 20;

/// Plugin: the tool `lsp`, for the [language servers](dsh_core::lsp) that the calling agent sees.
pub async fn lsp_tool(ctx: Context, tools: Inject<Tools>) -> Result<()> {
    register(&ctx, &tools, [Uses::Commands.guard(lsp())])
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
enum Operation {
    GoToDefinition,
    FindReferences,
    GoToImplementation,
    Hover,
    Diagnostics,
}

/// Asks a language server about the name at a place in a file, or for the file's errors and warnings.
#[tool(read_only, timeout = Duration::from_secs(60))]
async fn lsp(
    operation: Operation,
    /// Absolute, or from the workspace.
    file_path: String,
    /// From 1. Diagnostics need none.
    line: Option<u32>,
    /// From 1, in UTF-16 units.
    character: Option<u32>,
    call: Call,
    servers: Inject<dyn Lsp>,
) -> Result<String> {
    let workspace = Uses::Commands.workspace(&call).await?;
    let file = workspace.to_read(file_path).await?;
    let place = || match (line, character) {
        (Some(line @ 1..), Some(column @ 1..)) => Ok(Place { file: file.clone(), line, column }),
        _ => Err(invalid("That operation needs `line` and `character`, each from 1.")),
    };
    let relation = match operation {
        Operation::GoToDefinition => Relation::Definition,
        Operation::FindReferences => Relation::Reference,
        Operation::GoToImplementation => Relation::Implementation,
        Operation::Hover => {
            let text = servers.hover(&workspace, place()?).await?;
            return Ok(if text.is_empty() {
                "The server knows nothing of that place.".into()
            } else {
                text
            });
        }
        Operation::Diagnostics => {
            return Ok(problems(&workspace, servers.diagnostics(&workspace, &file).await?));
        }
    };
    Ok(places(&workspace, servers.find(&workspace, relation, place()?).await?).await)
}

fn located(workspace: &Workspace, Place { file, line, column }: &Place) -> String {
    format!("{}:{line}:{column}", workspace.display(file))
}

fn heading(count: usize, noun: &str) -> String {
    let some =
        if count > SHOWN { format!(", of which the first {SHOWN} follow") } else { String::new() };
    format!("Found {}{some}.", counted(count, noun))
}

fn problems(workspace: &Workspace, mut all: Vec<Diagnostic>) -> String {
    all.sort();
    let line = |it: &Diagnostic| {
        format!("\n{}: {:?}: {}", located(workspace, &it.place), it.severity, it.message)
    };
    heading(all.len(), "problem") + &String::from_iter(all.iter().take(SHOWN).map(line))
}

/// Each with its line of code, if that may be read.
async fn places(workspace: &Workspace, mut all: Vec<Place>) -> String {
    all.sort();
    all.dedup();
    let (mut text, mut files) = (heading(all.len(), "place"), HashMap::<&PathBuf, String>::new());
    for place in all.iter().take(SHOWN) {
        if !files.contains_key(&place.file) {
            let read = async {
                workspace
                    .fs()
                    .read(&workspace.to_read(&place.file).await.ok()?, 0..MAX_QUOTED_FILE_BYTES)
                    .await
                    .ok()
            };
            files.insert(
                &place.file,
                String::from_utf8_lossy(&read.await.unwrap_or_default()).into(),
            );
        }
        let code = files[&place.file]
            .trim_start_matches('\u{feff}')
            .lines()
            .nth(place.line.saturating_sub(1) as usize);
        text +=
            &format!("\n{}: {:.200}", located(workspace, place), code.unwrap_or_default().trim());
    }
    text
}
