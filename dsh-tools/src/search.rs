use std::path::PathBuf;
use std::time::Duration;

use dsh_core::prelude::*;
use dsh_core::sandbox::Workspace;
use dsh_core::tool::{IntoToolOutput, Tools};
use dsh_core::world::{Found, Search};

use crate::{counted, invalid, register};

const FILES_SHOWN: usize = 100;
const LINES_SHOWN: usize = 250;
const LINES_FOR_PROGRAM: usize = 100_000;

/// Plugin: the tools `glob` and `grep`.
pub async fn search_tools(ctx: Context, tools: Inject<Tools>) -> Result<()> {
    register(&ctx, &tools, [glob(), grep()])
}

/// Finds files by name, the newest first. Ignored files are left out.
#[tool(read_only, timeout = Duration::from_secs(30))]
async fn glob(
    /// Such as `*.rs`, which matches at any depth, or `src/**/*.{ts,tsx}`.
    pattern: String,
    /// The folder to search. The default is the workspace.
    path: Option<String>,
    call: Call,
) -> Result<ToolOutput> {
    let workspace = Workspace::of(call.agent()).await?;
    let found = workspace.search(within(path, Some(pattern))?).await?;
    if call.parent().is_some() {
        return for_program(
            &found,
            found.files.iter().map(|file| workspace.display(&file.path)).collect(),
        );
    }
    let lines = found.files.iter().map(|file| workspace.display(&file.path) + "\n");
    Ok(report(&found, "file", lines, FILES_SHOWN))
}

/// Finds the lines of text files that match a regular expression. Ignored files are left out.
#[tool(read_only, timeout = Duration::from_secs(30))]
async fn grep(
    /// In ripgrep's syntax. Begin it with `(?i)` to ignore case.
    pattern: String,
    /// The file or folder to search. The default is the workspace.
    path: Option<String>,
    /// Only files that match this glob, such as `*.py`.
    include: Option<String>,
    call: Call,
) -> Result<ToolOutput> {
    let workspace = Workspace::of(call.agent()).await?;
    let limit = if call.parent().is_some() { LINES_FOR_PROGRAM } else { 2000 };
    let found = workspace.search(within(path, include)?.pattern(pattern).limit(limit)).await?;
    if call.parent().is_some() {
        let lines = found.files.iter().flat_map(|file| {
            let path = workspace.display(&file.path);
            file.lines
                .iter()
                .map(move |line| json!({ "path": path, "line": line.number, "text": line.text }))
        });
        return for_program(&found, lines.collect());
    }
    let lines = found.files.iter().flat_map(|file| {
        let mut heading = Some(workspace.display(&file.path) + "\n");
        file.lines.iter().map(move |line| {
            format!("{}  {}: {}\n", heading.take().unwrap_or_default(), line.number, line.text)
        })
    });
    Ok(report(&found, "line", lines, LINES_SHOWN))
}

/// The folders that a glob begins with move the search there, even if they are ignored or lie outside.
fn within(folder: Option<String>, glob: Option<String>) -> Result<Search> {
    let root = PathBuf::from(folder.unwrap_or_default());
    let Some(glob) = glob.filter(|glob| !glob.is_empty()) else { return Ok(Search::new(root)) };
    if glob.starts_with('!') || !glob.contains('{') && glob.replace(' ', "").contains(",*") {
        return Err(invalid(
            "Give one glob, of the files that you want. For several kinds, write `*.{rs,py}`.",
        ));
    }
    let plain = &glob[..glob.find(['*', '?', '[', '{', '\\']).unwrap_or(glob.len())];
    let Some(end) = plain.rfind('/') else { return Ok(Search::new(root).glob(glob)) };
    let root = if glob.starts_with("~/") { glob[..=end].into() } else { root.join(&glob[..=end]) };
    Ok(Search::new(root).glob(format!(".{}", &glob[end..])))
}

/// A program reads no notice, so it gets all that was found or an error.
fn for_program<T: serde::Serialize>(found: &Found, items: Vec<T>) -> Result<ToolOutput> {
    if (items.len() as u64) < found.total {
        return Err(format!(
            "There are {} matches, and {} can be listed. Narrow the search.",
            found.total,
            items.len()
        )
        .into());
    }
    items.into_output()
}

fn report(
    found: &Found,
    noun: &str,
    items: impl Iterator<Item = String>,
    shown: usize,
) -> ToolOutput {
    let items = Vec::from_iter(items);
    let mut heading = format!("Found {}", counted(found.total, noun));
    if (items.len() as u64) < found.total {
        heading += &format!(", of which the first {} are kept", items.len());
    }
    if found.unread > 0 {
        heading += &format!("; {} could not be read", counted(found.unread, "path"));
    }
    heading += ".\n";
    let first = heading.len() + items.iter().take(shown).map(String::len).sum::<usize>();
    ToolOutput::new(heading + &items.concat()).show_first(first)
}
