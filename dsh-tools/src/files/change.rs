//! Writing and editing.

use std::path::PathBuf;
use std::time::Duration;

use dsh_core::prelude::*;
use dsh_core::sandbox::{Mode, Workspace};
use dsh_core::session::{ErrorCode, Failure};
use dsh_core::world::Expect;
use similar::TextDiff;

use super::observed::{self, Intent};
use super::read::{missing, stat_file};
use super::text::Format;
use super::{MAX_BYTES, replace};
use crate::approval::{HOW_TO_WIDEN, Uses};
use crate::{compute, counted, invalid};

/// The most of a diff that the model gets, and that is logged for display.
const MAX_DIFF_SHOWN: usize = 4000;
const MAX_DIFF_KEPT: usize = 200_000;

/// Creates a file and its folders, or replaces one that you have read. For a part of a file, use `edit`.
#[tool]
pub(super) async fn write(
    /// Absolute, or from the workspace.
    file_path: String,
    content: String,
    /// A wider mode for this one call, if the sandbox has refused it. The user is asked.
    sandbox_permissions: Option<Mode>,
    /// Why it needs that.
    justification: Option<String>,
    call: Call,
) -> Result<ToolOutput> {
    let _for_the_policy = (sandbox_permissions, justification);
    let (workspace, path) = target(&call, &file_path).await?;
    File::open(&workspace, path).await?.write(content).await
}

/// Replaces text in a file that you have read. The text must be there exactly once, unless `replace_all` is set.
#[tool]
pub(super) async fn edit(
    /// Absolute, or from the workspace.
    file_path: String,
    /// The text as it is in the file, without line numbers.
    old_string: String,
    new_string: String,
    replace_all: Option<bool>,
    /// A wider mode for this one call, if the sandbox has refused it. The user is asked.
    sandbox_permissions: Option<Mode>,
    /// Why it needs that.
    justification: Option<String>,
    call: Call,
) -> Result<ToolOutput> {
    let _for_the_policy = (sandbox_permissions, justification);
    let (workspace, path) = target(&call, &file_path).await?;
    let change =
        move |text: &str| replace::part(text, &old_string, &new_string, replace_all == Some(true));
    File::open(&workspace, path).await?.edit(change).await
}

async fn target(call: &Call, path: &str) -> Result<(Workspace, PathBuf)> {
    if path.ends_with('/') {
        return Err(invalid("That names a folder. Name a file; its folders are made for it."));
    }
    let workspace = Uses::Files.workspace(call).await?;
    let path =
        workspace.to_write(path).await.map_err(|error| match error.downcast_ref::<Failure>() {
            Some(failure) if failure.code == ErrorCode::Denied => {
                Failure::new(failure.code.clone(), format!("{failure} {HOW_TO_WIDEN}")).into()
            }
            _ => error,
        })?;
    Ok((workspace, path))
}

/// A file that is about to be changed.
pub(super) struct File<'a> {
    workspace: &'a Workspace,
    path: PathBuf,
    expect: Expect,
    /// `None` if it doesn't exist.
    digest: Option<String>,
    format: Format,
    /// `None` if it is no text that can be written back as it is.
    text: Option<String>,
}

impl<'a> File<'a> {
    pub(super) async fn open(workspace: &'a Workspace, path: PathBuf) -> Result<Self> {
        let Some(found) = stat_file(workspace, &path).await? else {
            return Ok(Self {
                workspace,
                path,
                expect: Expect::Nothing,
                digest: None,
                format: Format::PLAIN,
                text: None,
            });
        };
        if found.len > MAX_BYTES {
            return Err(
                "The file has more than 16 MiB, which is too much for this tool. Use a command."
                    .into(),
            );
        }
        let bytes = workspace.fs().read(&path, 0..MAX_BYTES).await?;
        let decode = move || {
            let format = Format::of(&bytes, true);
            Ok((
                observed::digest(&bytes),
                format,
                format.and_then(|format| format.decode_exactly(&bytes)),
            ))
        };
        let (digest, format, text) = compute(workspace.agent(), decode).await?;
        let (expect, format) = (Expect::Version(found.version), format.unwrap_or(Format::PLAIN));
        Ok(Self { workspace, path, expect, digest: Some(digest), format, text })
    }

    pub(super) fn exists(&self) -> bool {
        self.digest.is_some()
    }

    fn intent(&self) -> Intent {
        Intent::new(self.workspace.agent(), &self.path, self.digest.as_deref())
    }

    pub(super) async fn write(self, content: String) -> Result<ToolOutput> {
        self.intent().clear_write().await?;
        let (verb, lines) = (
            if self.exists() { "Replaced" } else { "Created" },
            counted(content.lines().count(), "line"),
        );
        let said = format!("{verb} {} ({lines}).", self.workspace.display(&self.path));
        let own_mark = usize::from(self.format != Format::PLAIN && content.starts_with('\u{feff}'))
            * '\u{feff}'.len_utf8();
        let (_, meta) = self.save(move |old| Ok(replace::whole(old, &content[own_mark..]))).await?;
        Ok(ToolOutput::new(said).meta(meta))
    }

    pub(super) async fn edit(
        self,
        change: impl FnOnce(&str) -> Result<String> + Send + 'static,
    ) -> Result<ToolOutput> {
        if !self.exists() {
            return Err(missing(self.workspace, &self.path));
        }
        self.intent().clear_edit().await?;
        if self.text.is_none() {
            return Err(
                "The file is binary, or has bytes that an edit would change. Use a command.".into(),
            );
        }
        let (diff, meta) = self.save(change).await?;
        Ok(ToolOutput::new(cut(&diff, MAX_DIFF_SHOWN)).meta(meta))
    }

    /// Returns the diff, and the data for display.
    async fn save(
        self,
        change: impl FnOnce(&str) -> Result<String> + Send + 'static,
    ) -> Result<(String, dsh_core::serde_json::Value)> {
        let Self { workspace, path, expect, format, text, .. } = self;
        let name = workspace.display(&path);
        let make = move || {
            let old = text.unwrap_or_default();
            let new = change(&old)?;
            let bytes = format.encode(&new)?;
            if bytes.len() as u64 > MAX_BYTES {
                return Err(invalid("The file would have more than 16 MiB."));
            }
            Ok((observed::digest(&bytes), bytes, diff(&name, &old, &new)))
        };
        let (digest, bytes, diff) = compute(workspace.agent(), make).await?;
        workspace.fs().write(&path, bytes, expect).await?.ok_or_else(observed::outdated)?;
        observed::observe(workspace.agent(), &path, digest)?;
        let meta = json!({ "path": workspace.display(&path), "diff": cut(&diff, MAX_DIFF_KEPT) });
        Ok((diff, meta))
    }
}

fn diff(name: &str, old: &str, new: &str) -> String {
    let diff = TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(old, new);
    diff.unified_diff().header(name, name).to_string().replace("\r\n", "\n")
}

fn cut(diff: &str, limit: usize) -> String {
    match &diff[..diff.floor_char_boundary(limit)] {
        all if all.len() == diff.len() => all.into(),
        start => format!("{start}\n[The diff goes on. The whole change was made.]"),
    }
}
