//! A name for each session, by which a person knows it.

use std::time::Duration;

use dsh_core::commands::Commands;
use dsh_core::cordis::Plugin;
use dsh_core::prelude::*;
use dsh_core::session::{CustomEvent, Log, LogEvent, ModelName, Projection, Record, Source};
use dsh_core::turn::TurnStopping;
use serde::{Deserialize, Serialize};

use crate::context::{Opening, Place, add_to_steps};
use crate::note;

const MAX_CHARACTERS: usize = 60;
const ORDER: &str = "Write a title of at most six words for a conversation that begins with the user's message, in \
                     that message's language. Answer with the title alone.";

/// `session/title`: the session's title from here on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TitleSet {
    /// One line of up to 60 characters.
    pub title: String,
    /// Whether a model is still to write a better one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub provisional: bool,
}

impl CustomEvent for TitleSet {
    const TYPE: &'static str = "session/title";
}

impl TitleSet {
    fn new(text: &str, provisional: bool) -> Option<Self> {
        let line = text.lines().find(|line| !line.trim().is_empty())?;
        let words = line
            .split(|it: char| it.is_whitespace() || it.is_control())
            .filter(|it| !it.is_empty());
        let line = Vec::from_iter(words.take(MAX_CHARACTERS)).join(" ");
        let title = match line.chars().nth(MAX_CHARACTERS) {
            Some(_) => format!("{line:.*}…", MAX_CHARACTERS - 1),
            None => line,
        };
        Some(Self { title, provisional })
    }
}

#[derive(Default)]
struct Latest {
    set: Option<TitleSet>,
    first_prompt: Option<String>,
}

impl Projection for Latest {
    fn apply(&mut self, record: &Record) {
        match &record.event {
            LogEvent::UserMessage(it)
                if it.source == Source::User && self.first_prompt.is_none() =>
            {
                self.first_prompt = Some(format!("{:.2000}", it.text()));
            }
            other => self.set = other.decode().and_then(Result::ok).or(self.set.take()),
        }
    }
}

/// The title of a session, if it has one.
pub fn of(log: &Log) -> Option<String> {
    log.records().rev().find_map(|record| Some(record.event.decode::<TitleSet>()?.ok()?.title))
}

/// Gives a session its title, durably.
///
/// # Errors
/// If `title` is blank, or the store fails.
pub async fn set(agent: &LocalAgent, title: &str) -> Result<()> {
    agent.record(&TitleSet::new(title, false).ok_or("a title can't be blank")?).await
}

/// Plugin: [titles](self) each session with the first words of its first prompt, and adds the command `/title`.
///
/// ```
/// let builder = dsh_core::Harness::builder().plugin(dsh_tools::Titles::new().by_model("deepseek/deepseek-flash"));
/// ```
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[must_use = "it does nothing until it is mounted"]
pub struct Titles {
    /// The `provider/model` that writes a better one at the end of the first turn.
    model: Option<String>,
}

impl Titles {
    /// With no request.
    pub fn new() -> Self {
        Self::default()
    }

    /// Has `model` write a better one at the end of the first turn, which waits up to ten seconds for it.
    pub fn by_model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()) }
    }
}

async fn improve(agent: &LocalAgent, model: &str) -> Result<()> {
    let due = || {
        agent.session().project(|it: &Latest| {
            it.set.clone().filter(|it| it.provisional).zip(it.first_prompt.clone())
        })
    };
    let Some((old, prompt)) = due().filter(|_| agent.parent().is_none()) else { return Ok(()) };
    let request = agent.side("title").model(model).system(ORDER).history(0..0).message(prompt);
    // A failure is in the log, and the first words will do.
    let reply =
        agent.context().runtime().timeout(Duration::from_secs(10), request.into_future()).await;
    let written = reply
        .and_then(Result::ok)
        .and_then(|it| TitleSet::new(it.text().trim().trim_matches(['"', '#', '*']), false));
    // A person may have given it one meanwhile.
    due()
        .map_or(Ok(()), |_| note(agent, &written.unwrap_or(TitleSet { provisional: false, ..old })))
}

async fn show_or_set(agent: LocalAgent, title: String) -> Result<String> {
    if !title.is_empty() {
        set(&agent, &title).await?;
    }
    Ok(agent
        .session()
        .project(|it: &Latest| it.set.clone())
        .map_or("It has no title yet.".into(), |it| it.title))
}

impl Plugin for Titles {
    type Params = Option<Inject<Commands>>;

    async fn setup(&self, ctx: Context, commands: Self::Params) -> Result<()> {
        let provisional = self.model.is_some();
        add_to_steps(&ctx, Place::Title, move |Opening { agent, said, .. }| async move {
            let first = said.filter(|_| agent.session().project(|it: &Latest| it.set.is_none()));
            first
                .and_then(|said| TitleSet::new(&said, provisional))
                .map(|title| note(&agent, &title))
                .transpose()?;
            Ok(None)
        });
        if let Some(model) = self.model.as_deref().map(str::parse::<ModelName>).transpose()? {
            ctx.on(move |turn: TurnStopping| async move {
                improve(&turn.agent, model.as_str()).await.map(|()| None)
            });
        }
        commands
            .map(|it| it.register(&ctx, "title", "Shows or sets the session's title.", show_or_set))
            .transpose()?;
        Ok(())
    }

    fn name(&self) -> &str {
        "titles"
    }
}
