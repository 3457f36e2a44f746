//! `AGENTS.md` and `CLAUDE.md`.

mod files;
mod markdown;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsh_core::cordis::Plugin;
use dsh_core::prelude::*;
use dsh_core::session::{LogEvent, Projection, Record, Source};
use futures_util::future::join_all;
use serde::Deserialize;

use crate::context::{Opening, Place, add_to_steps, in_view, restate, tagged};
use crate::files::Observed;
use crate::project::{self, Problems};
use files::{File, Folder, Standing};

/// A folder's name follows it.
const SOURCE: &str = "instructions:";
const MAX_BYTES: usize = 64 << 10;
const OF_USER: [&str; 3] = ["~/.agents", "~/.codex", "~"];
const GONE: &str = "The instructions that came from here earlier no longer hold.";

/// Plugin: gives the model the `AGENTS.md` and `CLAUDE.md` files of the user and the project. Those of a folder below
/// enter once a file in it has been read or written. Before each step it tells of any that have changed.
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_core::testing::{ScriptedModel, say};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// let files = dsh_providers::MemoryFs::new().file("AGENTS.md", "Use tabs.");
/// let builder = Harness::builder().plugin(files).plugin(dsh_tools::Instructions::new());
/// let harness = builder.plugin(ScriptedModel::new([say("Hello.")])).start().await?;
/// let agent = harness.agent("scripted/model").create().await?;
/// agent.run("Hi").await?;
/// assert!(agent.history().await?.iter().any(|it| it.text().contains("Use tabs.")));
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[must_use = "it does nothing until it is mounted"]
pub struct Instructions {
    /// More folders of the agent's world to read them from, first.
    folders: Vec<PathBuf>,
}

impl Instructions {
    /// From the usual places.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also reads those of this folder of the agent's world, even if its sandbox hides that.
    pub fn folder(mut self, path: impl Into<PathBuf>) -> Self {
        self.folders.push(path.into());
        self
    }
}

#[derive(Default)]
struct Known {
    /// The names of the folders that have had instructions, in the order in which they were first met.
    entered: Vec<String>,
    /// The files that were used since the model last replied.
    touched: BTreeSet<PathBuf>,
}

impl Projection for Known {
    fn apply(&mut self, record: &Record) {
        match &record.event {
            LogEvent::AssistantMessage(_) => self.touched.clear(),
            LogEvent::UserMessage(message) => {
                if let Source::Plugin { plugin } = &message.source
                    && let Some(folder) = plugin.strip_prefix(SOURCE)
                    && !self.entered.iter().any(|it| it == folder)
                {
                    self.entered.push(folder.into());
                }
            }
            other => self
                .touched
                .extend(other.decode::<Observed>().and_then(Result::ok).map(|it| it.path.into())),
        }
    }
}

/// The folders below `root` that have had instructions, or have just been used.
fn nested(agent: &LocalAgent, root: &Path) -> Vec<PathBuf> {
    agent.session().project(|Known { entered, touched }| {
        let is_below = |folder: &&Path| folder.starts_with(root) && *folder != root;
        let mut all = Vec::from_iter(
            entered.iter().map(|name| root.join(name)).filter(|it| is_below(&it.as_path())),
        );
        let used = BTreeSet::from_iter(
            touched.iter().flat_map(|path| path.ancestors().skip(1).take_while(is_below)),
        );
        let new = Vec::from_iter(
            used.into_iter().map(PathBuf::from).filter(|folder| !all.contains(folder)),
        );
        all.extend(new);
        all
    })
}

async fn changes(
    agent: LocalAgent,
    own: Arc<[PathBuf]>,
    problems: Problems,
) -> Result<Vec<Message>> {
    let Some(workspace) = project::readable(&agent).await? else { return Ok(Vec::new()) };
    let (chain, has_home) =
        (project::folders(&workspace).await, workspace.fs().places().home.is_some());
    let mut folders = Vec::from_iter(own.iter().map(|it| (it.clone(), Standing::Configured)));
    folders.extend(OF_USER.iter().filter(|_| has_home).map(|it| (it.into(), Standing::User)));
    folders.extend(chain.iter().map(|it| (it.clone(), Standing::Project)));
    let fixed = folders.len();
    folders.extend(nested(&agent, workspace.root()).into_iter().map(|it| (it, Standing::Nested)));
    let reader = files::Reader { workspace: &workspace, project: &chain[0], problems: &problems };
    let mut folders =
        join_all(folders.into_iter().map(|(path, standing)| reader.folder(path, standing))).await;

    let mut seen = BTreeSet::new();
    folders
        .iter_mut()
        .for_each(|folder| folder.files.retain(|file| seen.insert(file.path.clone())));
    // What is nearer to the agent's folder is the last to be cut.
    let (mut left, (fixed, nested)) = (MAX_BYTES, folders.split_at_mut(fixed));
    for File { text, .. } in
        fixed.iter_mut().rev().chain(nested).flat_map(|folder| &mut folder.files)
    {
        let fits = text.floor_char_boundary(left);
        if fits < text.len() {
            text.replace_range(
                fits..,
                "\n[There is no room for the rest. Read the file before you rely on it.]",
            );
        }
        left -= fits;
    }
    folders.retain(|folder| !folder.files.is_empty());

    let known = in_view(&agent, SOURCE);
    let gone = known.keys().filter(|name| folders.iter().all(|folder| folder.name != **name));
    let gone = gone.map(|name| (name, tagged("instructions", name, GONE)));
    let render = |Folder { name, files }: &Folder| {
        let all = Vec::from_iter(
            files.iter().map(|it| tagged("instructions", &workspace.display(&it.path), &it.text)),
        );
        format!(
            "Follow these instructions. They replace any earlier ones from the folder {name:?}.\n{}",
            all.join("\n")
        )
    };
    let now = folders.iter().map(|folder| (&folder.name, render(folder)));
    Ok(gone.chain(now).filter_map(|(name, text)| restate(&agent, SOURCE, name, text)).collect())
}

impl Plugin for Instructions {
    type Params = ();

    async fn setup(&self, ctx: Context, (): ()) -> Result<()> {
        let (own, problems) = (Arc::from(&self.folders[..]), Problems::new(&ctx));
        add_to_steps(&ctx, Place::Instructions, move |Opening { agent, .. }| {
            changes(agent, own, problems)
        });
        Ok(())
    }

    fn name(&self) -> &str {
        "instructions"
    }
}
