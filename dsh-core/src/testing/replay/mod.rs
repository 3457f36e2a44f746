//! One recorded session as both the model and the expected result.

mod compare;
mod inputs;
mod script;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordis::{Effect, Result};
use dsh_session::Log;

use crate::{Agent, LocalAgent};
use script::{Outputs, Replies};

/// The variable that sets [`Rerecord`] from outside: `expected` or `live`.
const VARIABLE: &str = "DSH_RERECORD";

/// A recording, and how to replay it. A path converts into one.
#[derive(Debug, Clone)]
#[must_use = "pass it to `assert_replays`"]
pub struct Replay {
    path: PathBuf,
    subagents: Vec<PathBuf>,
    logged_tools: bool,
    rerecord: Option<Rerecord>,
}

/// What a replay writes back to its file, in the place of comparing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rerecord {
    /// What the agent now makes of the recorded prompts and replies. It must use all the replies, and
    /// need no more.
    Expected,
    /// All but the prompts, from the agent's real model and tools. No turn may fail.
    Live,
}

impl Replay {
    /// The session file at `path`: one from the JSONL store, or from [`Log::write_jsonl`].
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), subagents: Vec::new(), logged_tools: false, rerecord: None }
    }

    /// Adds the session file of a [subagent](crate::subagent), whose requests then get its replies. It is matched by
    /// its name, and so by the call that started it. With [`logged_tools`](Self::logged_tools) none is needed.
    pub fn subagent(mut self, path: impl Into<PathBuf>) -> Self {
        self.subagents.push(path.into());
        self
    }

    /// Takes each call's result from the recording, and the plugins' events that it logged, so that no tool's body runs. Policies still
    /// decide on each call. `tools/post-execute` is skipped, since the recorded result has been
    /// through it.
    pub fn logged_tools(self) -> Self {
        Self { logged_tools: true, ..self }
    }

    /// Writes the file anew. `DSH_RERECORD=expected` or `live` does the same for [`assert_replays`].
    pub fn rerecord(self, what: Rerecord) -> Self {
        Self { rerecord: Some(what), ..self }
    }

    /// Like [`assert_replays`], but returns the failure and ignores `DSH_RERECORD`. Use it to compare
    /// another agent with a recording that is not its own.
    ///
    /// # Errors
    /// Where that would panic.
    pub async fn check(&self, agent: &Agent) -> Result<()> {
        let rerecord = self.rerecord;
        let agent = agent.local().ok_or("the agent must be in this process")?;
        if agent.session().read(|log| !inputs::turns(log).is_empty()) {
            return Err("the agent has had a turn already; replay on a new one".into());
        }
        let recorded = Log::read_jsonl(&self.path)?;
        inputs::check_replayable(&recorded)?;

        let subagents = self
            .subagents
            .iter()
            .filter(|_| !self.logged_tools)
            .map(Log::read_jsonl)
            .collect::<Result<Vec<_>, _>>()?;
        let replies = Arc::new(Replies::of(subagents.iter().chain([&recorded])));
        let outputs = Arc::new(Outputs::of(&recorded));
        let mut stand_ins = Vec::new();
        if rerecord != Some(Rerecord::Live) {
            stand_ins.push(replies.clone().serve(agent.context()));
            stand_ins.push(script::serve_answers(&recorded, agent.context()));
            if self.logged_tools {
                stand_ins.extend(outputs.clone().serve(agent.context()));
            }
        }
        let replayed = play(&recorded, &agent, &replies, &stand_ins).await?;

        match rerecord {
            // Failed attempts are not compared, so a change in retries shows only in the count.
            None => {
                return compare::same(&recorded, &replayed).and_then(|()| replies.check_spent());
            }
            Some(Rerecord::Expected) => {
                replies.check_spent()?;
                outputs.check_sufficed()?;
            }
            Some(Rerecord::Live) => inputs::check_no_failure(&replayed)?,
        }
        if replayed.in_turn() {
            return Err("a turn now waits for an answer, so the file is left as it was".into());
        }
        inputs::check_none_lost(&recorded, &replayed)?;
        // A store finds a session by its file's name, so the id must stay.
        let mut log = Log::new(recorded.header().clone());
        replayed.records().try_for_each(|record| log.push(record.clone()))?;
        Ok(log.write_jsonl(&self.path)?)
    }
}

impl<P: AsRef<Path>> From<P> for Replay {
    fn from(path: P) -> Self {
        Self::new(path.as_ref())
    }
}

async fn play(
    recorded: &Log,
    agent: &LocalAgent,
    replies: &Replies,
    stand_ins: &[Effect],
) -> Result<Log> {
    let sent = match replies.endless.until_cancelled(inputs::send(recorded, agent)).await {
        Some(sent) => sent,
        None => agent.dispose().await.map_err(Into::into),
    };
    for stand_in in stand_ins {
        stand_in.dispose().await?;
    }
    sent?;
    Ok(agent.session().export().await?)
}

fn rerecord_from_environment() -> Result<Option<Rerecord>> {
    match std::env::var(VARIABLE).unwrap_or_default().trim().to_ascii_lowercase().as_str() {
        "" => Ok(None),
        "expected" => Ok(Some(Rerecord::Expected)),
        "live" => Ok(Some(Rerecord::Live)),
        other => Err(format!("{VARIABLE} is `{other}`; set it to `expected` or `live`").into()),
    }
}

/// Gives a new `agent` the prompts of a recorded session, answers its requests with the recorded
/// replies, and asserts that it does what was recorded. Needs the `testing` feature.
///
/// The loop, the plugins and the tools are real, and no request reaches a provider. Asks get their
/// recorded answers. Ids, times, the values of memos and how replies were chunked are not compared.
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_core::testing::{ScriptedModel, assert_replays, say};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// # let folder = tempfile::tempdir()?;
/// # let file = folder.path().join("greeting.jsonl");
/// let harness = Harness::builder().plugin(ScriptedModel::new([say("Hello.")])).start().await?;
/// let recorded = harness.agent("scripted/model").system("Be brief.").create().await?;
/// recorded.run("Hi").await?;
/// recorded.log().await?.write_jsonl(&file)?;
///
/// let agent = harness.agent("scripted/model").system("Be brief.").create().await?;
/// assert_replays(&file, &agent).await;
/// # Ok(()) }
/// ```
///
/// # Panics
/// At the first difference, with a diff of it. Also if the file can't be read, or has a turn that
/// was cancelled or cut short.
pub async fn assert_replays(recording: impl Into<Replay>, agent: &Agent) {
    let mut replay = recording.into();
    let checked = async {
        replay.rerecord = replay.rerecord.or(rerecord_from_environment()?);
        replay.check(agent).await
    };
    if let Err(error) = checked.await {
        panic!("{} doesn't replay: {error}", replay.path.display());
    }
}
