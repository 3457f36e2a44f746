//! Giving an agent input, and answering it.

use axum::Json;
use dsh_core::commands::Commands;
use dsh_core::prelude::*;
use dsh_core::session::event::Ask;
use dsh_core::session::{Block, Log, LogEvent, MessageId, SessionState};
use dsh_tools::subagents::{self, Task};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Reply;
use super::routing::{Nothing, Own};
use crate::http::hub::{KEY_PREFIX, ServedInput};
use crate::http::problem::Problem;
use crate::picture;

const MAX_KEY_BYTES: usize = 200;
const MAX_IMAGES: usize = 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Input {
    #[serde(default)]
    text: String,
    /// PNG, JPEG, GIF or WebP, in base64.
    #[serde(default)]
    images: Vec<String>,
    /// Whether to answer only once the turn has ended or waits.
    #[serde(default)]
    wait: bool,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Accepted {
    /// That of the message in the log.
    id: String,
    /// With `wait`: the text of the last reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    /// With `wait`: how the turn ended, its usage, and what it asks.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Value>")]
    outcome: Option<Outcome>,
}

fn content_of(Input { text, images, .. }: &Input) -> Result<Vec<Block>, Problem> {
    if images.len() > MAX_IMAGES {
        return Err(Problem::invalid("a prompt may have 20 images"));
    }
    let text = Some(text).filter(|it| !it.trim().is_empty()).map(|it| Ok(it.as_str().into()));
    text.into_iter()
        .chain(images.iter().map(|it| picture::read(it).map(Block::from).map_err(Problem::invalid)))
        .collect()
}

async fn first_sent(agent: &Agent, id: &MessageId) -> Result<Option<Vec<Block>>, Problem> {
    let log = agent.log().await?;
    let sent = log.records().rev().find_map(|record| match &record.event {
        LogEvent::InboxAdded(it) if it.message.id == *id => Some(it.message.content.clone()),
        _ => None,
    });
    Ok(sent)
}

async fn send(own: Own, input: Input, steers: bool) -> Reply<Accepted> {
    let (content, random) =
        (content_of(&input)?, || format!("{:016x}", own.hub.ctx.runtime().random()));
    let key = own.header("idempotency-key")?.map_or_else(random, String::from);
    if !(1..=MAX_KEY_BYTES).contains(&key.len()) {
        return Err(Problem::invalid("an `Idempotency-Key` has 1 to 200 bytes"));
    }
    let [first, rest @ ..] = &content[..] else {
        return Err(Problem::invalid("give a `text` or `images`"));
    };
    let message = rest.iter().cloned().fold(Message::user(first.clone()), Message::and);
    let (prompt, agent) = (
        own.caller.sign(Prompt::new(message).key([KEY_PREFIX, &key].concat()))?,
        own.hub.agent(&own.info.header).await?,
    );
    let id = if steers { agent.steer(prompt).await? } else { agent.follow_up(prompt).await? };
    if first_sent(&agent, &id).await?.is_some_and(|it| it != content) {
        return Err(Problem::conflict(
            "that `Idempotency-Key` was used for other input; use a new one",
        ));
    }
    let (mut run, mut outcome) = (input.wait.then(|| agent.attach(id.clone())), None);
    while let Some(run) = &mut run
        && let Some(event) = run.next().await
    {
        if let RunEvent::Finished(ended) = event {
            outcome = Some(ended);
        }
    }
    Ok(Json(Accepted { id: id.to_string(), text: outcome.as_ref().map(Outcome::text), outcome }))
}

pub(super) async fn prompt(own: Own, input: Input) -> Reply<Accepted> {
    send(own, input, false).await
}

pub(super) async fn steer(own: Own, input: Input) -> Reply<Accepted> {
    send(own, input, true).await
}

pub(super) async fn cancel(own: Own, _: Nothing) -> Reply<Nothing> {
    own.hub.agent(&own.info.header).await?.cancel().await?;
    Ok(Json(Nothing {}))
}

pub(super) async fn proceed(own: Own, _: Nothing) -> Reply<Nothing> {
    drop(own.hub.agent(&own.info.header).await?.proceed().start().await?);
    Ok(Json(Nothing {}))
}

/// Each with its task, if it is that of a subagent in the background.
async fn open_asks(agent: &Agent) -> Result<Vec<(Option<Task>, Ask)>, Problem> {
    let mut all = Vec::from_iter(agent.asks().await?.into_iter().map(|ask| (None, ask)));
    // While the turn waits, it is for one of those itself, or takes no other event.
    if let Some(local) = agent.local().filter(|_| all.is_empty()) {
        all.extend(subagents::asks(&local).await?.into_iter().map(|(task, ask)| (Some(task), ask)));
    }
    Ok(all)
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Asked {
    id: String,
    /// Why it needs approval, or the question.
    text: String,
    /// For an approval: the `name` and the `arguments` of the call.
    #[schemars(with = "Option<Value>")]
    call: Option<dsh_core::session::ToolCall>,
    /// For a question: such as its `options`.
    details: Value,
    /// The subagent in the background that asks.
    subagent: Option<String>,
}

pub(super) async fn asks(own: Own, _: Nothing) -> Reply<Vec<Asked>> {
    let header = &own.info.header;
    // Looking at a session neither loads it nor keeps it loaded, unless it waits.
    let agent = match own.hub.agents.get(&header.id).filter(|it| it.header() == &**header) {
        _ if header.subagent.is_some() => return Ok(Json(Vec::new())),
        _ if own.info.state == SessionState::Waiting => own.hub.agent(header).await?,
        Some(open) => open,
        None => return Ok(Json(Vec::new())),
    };
    let all = open_asks(&agent).await?.into_iter().map(|(task, ask)| Asked {
        id: ask.id.to_string(),
        call: ask.to_approve().cloned(),
        text: ask.text,
        details: ask.details,
        subagent: task.map(|it| it.subagent),
    });
    Ok(Json(all.collect()))
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "lowercase", deny_unknown_fields)]
pub(super) enum Decision {
    Approve {},
    Reject {
        /// What the model is told.
        reason: Option<String>,
    },
    /// For a question.
    Reply {
        value: Value,
    },
}

pub(super) async fn answer(own: Own, decision: Decision) -> Reply<Nothing> {
    let (agent, by) = (own.hub.agent(&own.info.header).await?, own.caller.name());
    let found =
        open_asks(&agent).await?.into_iter().find(|(_, ask)| ask.id.as_str() == own.part("ask"));
    let (task, ask) = found.ok_or_else(|| {
        Problem::conflict("that is not waiting; it was answered already, or its turn ended")
    })?;
    let answer = match decision {
        Decision::Approve {} => Answer::approve(by),
        Decision::Reject { reason } => Answer::reject(
            by,
            reason.filter(|it| !it.trim().is_empty()).unwrap_or("no reason was given".into()),
        ),
        Decision::Reply { value } => Answer::reply(by, value),
    };
    let run = match task.zip(agent.local()) {
        Some((task, local)) => {
            subagents::answer(&local, &task, &ask, answer).await.map(|()| agent.proceed())?
        }
        None => agent.answer(&ask.id, answer),
    };
    drop(run.start().await?);
    Ok(Json(Nothing {}))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Command {
    /// Such as `/plan`. `/help` lists them.
    line: String,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Shown {
    text: String,
}

pub(super) async fn command(own: Own, Command { line }: Command) -> Reply<Shown> {
    own.caller.check_operator()?;
    let agent = own.hub.agent(&own.info.header).await?.local();
    let found = agent.and_then(|it| Some((it.context().get::<Commands>()?, it)));
    let (commands, agent) = found.ok_or_else(|| {
        Problem::conflict("this agent has no commands; mount the plugin `commands`")
    })?;
    // It goes on if its client leaves.
    let (done, shown) = tokio::sync::oneshot::channel();
    let run = async move { drop(done.send(run_command(&commands, &agent, &line).await)) };
    own.hub.ctx.spawn(run).label("run a slash command");
    Ok(Json(Shown { text: shown.await.map_err(Problem::unavailable)?? }))
}

async fn run_command(
    commands: &Commands,
    agent: &LocalAgent,
    line: &str,
) -> Result<String, Problem> {
    if line.trim() == "/help" {
        let all = commands.list(agent).into_iter();
        return Ok(Vec::from_iter(all.map(|(name, about)| format!("/{name}  {about}"))).join("\n"));
    }
    let before = agent.session().read(Log::len);
    let text = commands.run(agent, line).await.map_err(Problem::invalid)?;
    let has_input =
        |log: &Log| log.records_from(before).any(|it| matches!(it.event, LogEvent::InboxAdded(_)));
    if agent.session().read(has_input) {
        agent.record(&ServedInput {}).await?;
    }
    Ok(text)
}
