//! Skills, in the open `SKILL.md` format.

mod find;
mod format;

use std::path::PathBuf;
use std::sync::Arc;

use dsh_core::commands::Commands;
use dsh_core::cordis::Plugin;
use dsh_core::prelude::*;
use dsh_core::session::{LogEvent, Projection, Record};
use dsh_core::tool::Tools;
use serde::Deserialize;

use crate::context::{Opening, Place, add_to_steps, in_view, restate, tagged};
use crate::invalid;
use crate::project::Problems;
use format::Skill;

const SOURCE: &str = "skills";
const TOOL: &str = "skill";
/// Past this, the catalogue has only names.
const MAX_CATALOGUE: usize = 32 << 10;

/// Plugin: lists the skills of the project and the user for the model, and gives it the tool `skill` to read one. It
/// looks for changes at the start of each turn. One that can't be read is [reported](Context::report) and left out.
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_core::testing::{ScriptedModel, call, say};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// let skill = "---\nname: tea\ndescription: How to make tea.\n---\nWarm the pot.";
/// let files = dsh_providers::MemoryFs::new().file(".agents/skills/tea/SKILL.md", skill);
/// let model = ScriptedModel::new([call("skill", json!({ "name": "tea" })), say("I warm the pot.")]);
/// let harness = Harness::builder().plugin(model).plugin(files).plugin(dsh_tools::Skills::new()).start().await?;
/// let agent = harness.agent("scripted/model").create().await?;
/// agent.run("Make tea.").await?;
/// assert!(agent.history().await?.iter().filter_map(|it| it.tool_result()).any(|it| it.text().contains("Warm")));
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[must_use = "it does nothing until it is mounted"]
pub struct Skills {
    /// More folders of the agent's world to find skills in.
    folders: Vec<PathBuf>,
}

impl Skills {
    /// From the usual places.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also finds them in this folder of the agent's world, after the project's and before the user's.
    pub fn folder(mut self, path: impl Into<PathBuf>) -> Self {
        self.folders.push(path.into());
        self
    }
}

#[derive(Clone)]
struct Library(Arc<[PathBuf]>, Problems);

/// Whether the model was ever given a catalogue.
#[derive(Default)]
struct WasListed(bool);

impl Projection for WasListed {
    fn apply(&mut self, record: &Record) {
        self.0 |= matches!(&record.event, LogEvent::UserMessage(it) if it.is_context_from(SOURCE));
    }
}

impl Library {
    async fn catalogue(
        self,
        tools: &Tools,
        Opening { agent, is_first, .. }: Opening,
    ) -> Result<Option<Message>> {
        let was_listed = agent.session().project(|WasListed(it)| *it);
        let is_due = is_first || was_listed && in_view(&agent, SOURCE).is_empty();
        if !is_due || tools.schemas(agent.context()).iter().all(|it| it.name != TOOL) {
            return Ok(None);
        }
        let mut list = String::new();
        for (Skill { name, description, .. }, _) in
            find::all(&agent, &self.0, &self.1).await?.iter().filter(|it| it.0.is_for_model)
        {
            list += &if list.len() < MAX_CATALOGUE {
                format!("- {name}: {description}\n")
            } else {
                format!("- {name}\n")
            };
        }
        let text = match &*list {
            "" if !was_listed => return Ok(None),
            "" => "There are no skills any more.".into(),
            _ => format!(
                "When a task fits one of these skills, first read it with the tool `{TOOL}`.\n{list}"
            ),
        };
        Ok(restate(&agent, SOURCE, "", tagged("skills", "catalogue", &text)))
    }

    async fn body(
        &self,
        agent: &LocalAgent,
        name: &str,
        is_usable: fn(&Skill) -> bool,
    ) -> Result<String> {
        let mut all = find::all(agent, &self.0, &self.1).await?;
        all.retain(|(skill, _)| is_usable(skill));
        let by_name =
            all.iter().find(|(skill, _)| skill.name.to_lowercase() == name.to_lowercase());
        let Some((skill, folder)) =
            by_name.or_else(|| all.iter().find(|(_, it)| it.file_name() == Some(name.as_ref())))
        else {
            let names = Vec::from_iter(all.iter().map(|(skill, _)| &skill.name));
            let fault = if name.is_empty() {
                "Name a skill.".into()
            } else {
                format!("There is no skill `{name:.100}`.")
            };
            return Err(invalid(format_args!("{fault} The skills are: {names:?}.")));
        };
        let folder = folder.to_string_lossy();
        let body = skill.body.replace("${CLAUDE_SKILL_DIR}", &folder);
        Ok(format!("Paths in this skill are from its folder.\n{}", tagged("skill", &folder, &body)))
    }

    async fn start(self, agent: LocalAgent, line: String) -> Result<String> {
        let (name, rest) = line.split_once(char::is_whitespace).unwrap_or((&line, ""));
        let body = self.body(&agent, name, |it| it.is_for_user).await?;
        let one = |body: String, (at, word)| body.replace(&format!("$ARGUMENTS[{at}]"), word);
        let body = rest.split_whitespace().take(100).enumerate().fold(body, one);
        let task = if body.contains("$ARGUMENTS") {
            body.replace("$ARGUMENTS", rest)
        } else {
            format!("{body}\n{rest}")
        };
        agent.follow_up(format!("Use the skill `{name}`. {task}")).await?;
        Ok(String::new())
    }
}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// As it is listed.
    name: String,
}

impl Plugin for Skills {
    type Params = (Inject<Tools>, Option<Inject<Commands>>);

    async fn setup(&self, ctx: Context, (tools, commands): Self::Params) -> Result<()> {
        let library = Library(Arc::from(&self.folders[..]), Problems::new(&ctx));
        let own = library.clone();
        let read = move |Arguments { name }, agent: LocalAgent| async move {
            own.body(&agent, &name, |it| it.is_for_model).await
        };
        tools.register(
            &ctx,
            Tool::new(TOOL, "Returns the instructions of a skill.", read).read_only(),
        )?;
        if let Some(commands) = commands {
            let own = library.clone();
            commands.register(
                &ctx,
                "skill",
                "Uses a skill: /skill NAME and any task.",
                |agent, line| own.start(agent, line),
            )?;
        }
        add_to_steps(&ctx, Place::Skills, move |opening| async move {
            library.catalogue(&tools, opening).await
        });
        Ok(())
    }

    fn name(&self) -> &str {
        "skills"
    }
}
