//! The instruction files of one folder, with all that they import.

use std::path::{Path, PathBuf};

use dsh_core::prelude::*;
use dsh_core::sandbox::Workspace;
use dsh_core::world::Entry;

use super::markdown;
use crate::project::{self, Problems};

const MAX_HOPS: usize = 4;
const MAX_FILES: usize = 100;

/// Whose a folder is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    Configured,
    User,
    Project,
    Nested,
}

pub(super) struct Folder {
    pub(super) name: String,
    pub(super) files: Vec<File>,
}

pub(super) struct File {
    /// Resolved.
    pub(super) path: PathBuf,
    pub(super) text: String,
}

pub(super) struct Reader<'a> {
    pub(super) workspace: &'a Workspace,
    pub(super) project: &'a Path,
    pub(super) problems: &'a Problems,
}

impl Reader<'_> {
    pub(super) async fn folder(&self, path: PathBuf, standing: Standing) -> Folder {
        let fs = &**self.workspace.fs();
        let listed = async {
            let folder = project::locate(fs, &path).await?;
            let names = names(&project::entries(fs, &folder).await?, standing);
            Ok((
                self.workspace.display(&folder),
                Vec::from_iter(names.iter().rev().map(|it| (folder.join(it), 0))),
            ))
        };
        let (name, mut next) = self.problems.check(&path, listed.await).unwrap_or_default();
        let (mut files, mut seen) = (Vec::<File>::new(), Vec::new());
        while let Some((named, hops)) = next.pop().filter(|_| seen.len() < MAX_FILES) {
            let Some(Some(File { path, text })) =
                self.problems.check(&named, self.file(&named, standing, hops).await)
            else {
                continue;
            };
            if seen.contains(&path) {
                continue;
            }
            seen.push(path.clone());
            let (text, imports) = markdown::read(&text);
            let beside = |it: &String| {
                if it.starts_with("~/") { it.into() } else { path.with_file_name("").join(it) }
            };
            next.extend(
                imports.iter().rev().filter(|_| hops < MAX_HOPS).map(|it| (beside(it), hops + 1)),
            );
            if !text.trim().is_empty() && files.iter().all(|it| it.text.trim() != text.trim()) {
                files.push(File { path, text });
            }
        }
        Folder { name, files }
    }

    async fn file(&self, named: &Path, standing: Standing, hops: usize) -> Result<Option<File>> {
        let fs = &**self.workspace.fs();
        let path = match standing {
            Standing::Configured => project::locate(fs, named).await?,
            _ => self.workspace.to_read(named).await?,
        };
        let Some(text) = project::text(fs, &path).await? else { return Ok(None) };
        if hops > 0
            && matches!(standing, Standing::Project | Standing::Nested)
            && !path.starts_with(self.project)
        {
            return Err("a project's instructions may import only files of that project".into());
        }
        Ok(Some(File { path, text }))
    }
}

/// Below the project's top, `agents.md` is more likely a page about agents, so there letter case counts.
fn names(entries: &[Entry], standing: Standing) -> Vec<PathBuf> {
    let find = |name: &str| {
        let loosely = || {
            entries
                .iter()
                .find(|it| standing != Standing::Nested && it.name.eq_ignore_ascii_case(name))
        };
        entries.iter().find(|it| it.name == name).or_else(loosely).map(|it| PathBuf::from(&it.name))
    };
    let all = [
        find("AGENTS.override.md").or_else(|| find("AGENTS.md")),
        find("CLAUDE.md"),
        find(".claude").map(|folder| folder.join("CLAUDE.md")),
        find("AGENTS.local.md"),
        find("CLAUDE.local.md"),
    ];
    all.into_iter().flatten().collect()
}
