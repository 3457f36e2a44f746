//! Where skills are.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use dsh_core::prelude::*;
use dsh_core::sandbox::Workspace;
use dsh_core::world::{Entry, Kind};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use super::format::{self, Skill};
use crate::project::{self, Problems};

const OF_PROJECT: [&str; 4] = [".dsh/skills", ".agents/skills", ".claude/skills", ".codex/skills"];
const OF_USER: [&str; 3] = ["~/.agents/skills", "~/.claude/skills", "~/.codex/skills"];
const MAX_DEPTH: usize = 6;
const MAX_FOLDERS: usize = 2000;
const AT_ONCE: usize = 16;

/// Each with the folder that its paths are from. Of two with one name, the first counts.
pub(super) async fn all(
    agent: &LocalAgent,
    own: &[PathBuf],
    problems: &Problems,
) -> Result<Vec<(Skill, PathBuf)>> {
    let Some(workspace) = project::readable(agent).await? else { return Ok(Vec::new()) };
    let chain = project::folders(&workspace).await;
    let of_project = chain.iter().rev().flat_map(|folder| OF_PROJECT.map(|it| folder.join(it)));
    let of_user =
        OF_USER.iter().filter(|_| workspace.fs().places().home.is_some()).map(PathBuf::from);
    let roots = of_project.chain(own.iter().cloned()).chain(of_user);
    let finder = Finder { workspace: &workspace, problems };
    let found = join_all(roots.map(|root| finder.below(root))).await;
    let mut names = BTreeSet::new();
    Ok(found
        .into_iter()
        .flatten()
        .filter(|(skill, _)| names.insert(skill.name.to_lowercase()))
        .collect())
}

struct Finder<'a> {
    workspace: &'a Workspace,
    problems: &'a Problems,
}

impl Finder<'_> {
    async fn below(&self, root: PathBuf) -> Vec<(Skill, PathBuf)> {
        let (mut level, mut seen, mut files) = (vec![root.clone()], BTreeSet::new(), Vec::new());
        for depth in 0..=MAX_DEPTH {
            let listed = stream::iter(std::mem::take(&mut level))
                .map(|folder| self.list(folder))
                .buffered(AT_ONCE);
            for (folder, entries) in listed.collect::<Vec<_>>().await.into_iter().flatten() {
                if !seen.insert(folder.clone()) {
                    continue;
                }
                if let Some(file) =
                    entries.iter().find(|it| it.name.eq_ignore_ascii_case("SKILL.md"))
                {
                    files.push((folder.join(&file.name), false));
                    continue;
                }
                for Entry { name, kind } in
                    entries.iter().filter(|it| it.name != ".git" && it.name != "node_modules")
                {
                    match Path::new(name)
                        .extension()
                        .is_some_and(|it| it.eq_ignore_ascii_case("md"))
                    {
                        true if depth == 0 => files.push((folder.join(name), true)),
                        false if matches!(kind, Kind::Folder | Kind::Link) => {
                            level.push(folder.join(name))
                        }
                        _ => {}
                    }
                }
            }
            if seen.len() + level.len() > MAX_FOLDERS {
                self.problems.check::<()>(
                    &root.join("…"),
                    Err("skills are sought in only 2,000 folders there".into()),
                );
                level.truncate(MAX_FOLDERS.saturating_sub(seen.len()));
            }
        }
        let read = stream::iter(files).map(|(path, is_flat)| async move {
            self.problems.check(&path, self.read(&path, is_flat).await).flatten()
        });
        read.buffered(AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten().collect()
    }

    async fn list(&self, named: PathBuf) -> Option<(PathBuf, Vec<Entry>)> {
        // The user's `~/.dsh` is hidden, and is no project's.
        let folder = self.workspace.to_read(&named).await.ok()?;
        let entries =
            self.problems.check(&named, project::entries(&**self.workspace.fs(), &folder).await)?;
        Some((folder, entries))
    }

    async fn read(&self, named: &Path, is_flat: bool) -> Result<Option<(Skill, PathBuf)>> {
        let text =
            project::text(&**self.workspace.fs(), &self.workspace.to_read(named).await?).await?;
        let (text, folder) =
            (text.ok_or("it is no file, or a link to none")?, named.parent().unwrap_or(named));
        // Such as a README.
        if is_flat && format::split(&text)?.0.is_none() {
            return Ok(None);
        }
        let place = if is_flat { named.file_stem() } else { folder.file_name() };
        Ok(Some((Skill::read(&place.unwrap_or_default().to_string_lossy(), &text)?, folder.into())))
    }
}
