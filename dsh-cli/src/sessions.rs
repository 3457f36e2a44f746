//! `dsh sessions`.

use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use dsh_core::prelude::*;
use dsh_core::session::event::Ask;
use dsh_core::session::store::{Filter, SessionInfo};
use dsh_core::session::{
    Block, CustomEvent, Log, LogEvent, RequestId, SessionHeader, SessionId, import,
};
use dsh_core::testing::Replay;
use dsh_tools::schedule::ScheduleChanged;
use dsh_tools::subagents::{self, Task};

use crate::agent::{Setting, like, open_agent};
use crate::args::{AgentOptions, Sessions};
use crate::exit::Exit;
use crate::profile::{DEFAULT_PRESET, Profile};
use crate::slash::usage_of;
use crate::terminal::{figures, note, print};

pub(crate) async fn sessions(mut profile: Profile, command: Sessions) -> Result<(), Exit> {
    let mut options = AgentOptions::default();
    if let Sessions::Approve { id, base_url, .. } = &command {
        (options.session, options.base_url) = (Some(id.clone()), base_url.clone());
        profile = profile.for_agent(&options);
    } else if let Sessions::Replay { hooks: false, .. } = command {
        profile = profile.without_hooks()?;
    } else if !matches!(command, Sessions::Fork { .. } | Sessions::Replay { .. }) {
        profile = profile.only_store()?;
    }
    let work = async |harness: &Harness| match command {
        Sessions::List { limit } => list(harness, limit).await,
        Sessions::Show { id, step: None } => transcript(&harness.read_session(id).await?),
        Sessions::Show { id, step: Some(step) } => request(&harness.read_session(id).await?, step),
        Sessions::Messages { id } => print(&serde_json::to_string(&Vec::from_iter(
            harness.read_session(id).await?.history().iter(),
        ))?),
        Sessions::Search { text } => search(harness, &text.to_lowercase()).await,
        Sessions::Fork { id, at } => fork(harness, &profile.setting, &id, at).await,
        Sessions::Approve { id, ask, reject, reply, .. } => {
            // So that an id which doesn't exist makes no session.
            let (_, by) = (harness.read_session(&id).await?, crate::chat::user());
            let agent = open_agent(harness, &profile.setting, &options).await?;
            let (task, ask) = &choose(&agent, ask.as_deref()).await?;
            let answer = match (reject, reply, ask.to_approve()) {
                (Some(why), ..) => Answer::reject(by, why),
                (_, Some(text), None) => Answer::reply(by, crate::terminal::chosen(ask, text)),
                (_, None, Some(_)) => Answer::approve(by),
                (.., None) => {
                    return Err(Exit::usage("it has a question; answer with `--reply TEXT`"));
                }
                _ => return Err(Exit::usage("it waits for an approval; leave out `--reply`")),
            };
            let run = match task {
                Some(task) => {
                    subagents::answer(&agent, task, ask, answer).await.map(|()| agent.proceed())?
                }
                None => agent.answer(&ask.id, answer),
            };
            crate::run::finish(&profile.home, &agent, run, false).await
        }
        Sessions::Replay { id, hooks } => replay(harness, &profile.setting, &id, hooks).await,
        Sessions::Verify { ids } => verify(harness, ids).await,
        Sessions::Export { file, .. } if file.exists() => {
            Err(Exit::usage(format_args!("{} exists already", file.display())))
        }
        Sessions::Export { id, file } => Ok(harness.export_session(id).await?.write_jsonl(file)?),
        Sessions::Import { file, id, preset } => import(harness, &file, id, preset).await,
        Sessions::Delete { id } => Ok(harness.delete_session(id).await?),
    };
    profile.with_harness(work).await
}

/// With its task, if it is that of a subagent in the background.
async fn choose(agent: &LocalAgent, wanted: Option<&str>) -> Result<(Option<Task>, Ask), Exit> {
    let mut all = Vec::from_iter(agent.asks().await?.into_iter().map(|ask| (None, ask)));
    if all.is_empty() {
        all.extend(subagents::asks(agent).await?.into_iter().map(|(task, ask)| (Some(task), ask)));
    }
    let line = |(_, ask): &(_, Ask)| {
        let call = ask.to_approve().map(|call| format!("{} {}", call.name, call.arguments));
        format!("\n  {}  {}", ask.id, call.unwrap_or(ask.text.clone()))
    };
    match Vec::from_iter(all.iter().filter(|(_, it)| wanted.is_none_or(|id| it.id.as_str() == id)))
        [..]
    {
        [one] => Ok(one.clone()),
        _ if all.is_empty() => {
            Err(Exit::usage(format_args!("`{}` waits for no approval", agent.id())))
        }
        _ => Err(Exit::usage(format_args!(
            "choose one with `--ask`:{}",
            String::from_iter(all.iter().map(line))
        ))),
    }
}

async fn stored(
    harness: &Harness,
    limit: usize,
    is_wanted: fn(&SessionInfo) -> bool,
) -> Result<Vec<SessionInfo>, Exit> {
    let (mut all, mut after) = (Vec::new(), None);
    while all.len() < limit {
        let page =
            harness.list_sessions(Filter::all().after(after).limit(limit.clamp(50, 500))).await?;
        all.extend(page.sessions.into_iter().filter(is_wanted).take(limit - all.len()));
        after = page.next;
        if after.is_none() {
            break;
        }
    }
    Ok(all)
}

async fn list(harness: &Harness, limit: usize) -> Result<(), Exit> {
    for info in stored(harness, limit, |it| it.header.subagent.is_none()).await? {
        let title = harness
            .read_session(&info.header.id)
            .await
            .ok()
            .and_then(|log| dsh_tools::titles::of(&log));
        print(&format!("{}\t{}", describe(&info), title.unwrap_or_default()))?;
    }
    Ok(())
}

fn describe(info: &SessionInfo) -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let age = match now.saturating_sub(info.updated_at / 1000) / 60 {
        minutes @ ..120 => format!("{minutes} min"),
        minutes @ ..2880 => format!("{} h", minutes / 60),
        minutes => format!("{} days", minutes / 1440),
    };
    let (state, preset) =
        (format!("{:?}", info.state).to_lowercase(), info.header.preset.as_deref().unwrap_or("-"));
    format!("{}\t{state}\t{preset}\t{} events\t{age} ago", info.header.id, info.len)
}

/// Every message that was ever logged, also those that a compaction has replaced, with its event's number.
fn messages(log: &Log) -> impl Iterator<Item = (u64, &Message)> {
    log.records().flat_map(|record| {
        let messages = match &record.event {
            LogEvent::UserMessage(message) => vec![&**message],
            LogEvent::AssistantMessage(reply) => vec![&*reply.message],
            LogEvent::ToolResult(returned) => vec![&*returned.message],
            LogEvent::HistoryEdit(edit) => {
                edit.replacements.iter().flat_map(|it| &it.messages).map(|it| &**it).collect()
            }
            _ => Vec::new(),
        };
        messages.into_iter().map(|message| (record.seq, message))
    })
}

fn text_of(message: &Message) -> String {
    let parts = message.content.iter().filter_map(|block| match block {
        Block::ToolCall(call) => Some(format!("● {} {}", call.name, call.arguments)),
        Block::ToolResult(result) => Some(result.text()),
        Block::Image(_) => Some("[an image]".into()),
        other => other.as_text().map(String::from),
    });
    Vec::from_iter(parts).join("\n")
}

fn transcript(log: &Log) -> Result<(), Exit> {
    let steps = Vec::from_iter(steps(log));
    for (seq, message) in messages(log) {
        let who = json!(message.source)["kind"].as_str().unwrap_or_default().to_owned();
        let step = if who == "model" {
            format!(", step {}", steps.partition_point(|(at, _)| *at <= seq))
        } else {
            String::new()
        };
        print(&format!(
            "[{seq}] {who}{step}\n  {}",
            text_of(message).trim_end().replace('\n', "\n  ")
        ))?;
    }
    for ask in log.asks() {
        print(&format!(
            "It waits for an answer to {}, about `{}`: {}",
            ask.id,
            ask.to_approve().unwrap_or(&ask.call).name,
            ask.text
        ))?;
    }
    for id in dsh_core::subagent::sessions_of(log) {
        print(&format!("It has started the subagent {id}."))?;
    }
    print(&figures(&usage_of(log)))
}

/// The request of each step's reply, and of each attempt that failed, with the number of the event that ended it.
fn steps(log: &Log) -> impl Iterator<Item = (u64, RequestId)> {
    log.records().filter_map(|record| match &record.event {
        LogEvent::AssistantMessage(reply) => Some((record.seq, reply.request)),
        LogEvent::RequestError(failed) if matches!(failed.request, RequestId::Step(_)) => {
            Some((record.seq, failed.request))
        }
        _ => None,
    })
}

fn request(log: &Log, step: usize) -> Result<(), Exit> {
    let found =
        step.checked_sub(1).and_then(|at| steps(log).nth(at)).and_then(|(_, id)| log.request(id));
    let missing = || {
        Exit::usage(format_args!(
            "there is no step {step}; it has {}, counted from 1",
            steps(log).count()
        ))
    };
    print(&serde_json::to_string_pretty(&found.ok_or_else(missing)?)?)
}

async fn search(harness: &Harness, wanted: &str) -> Result<(), Exit> {
    let mut any = false;
    for info in stored(harness, usize::MAX, |_| true).await? {
        let read = harness.read_session(&info.header.id).await;
        let Ok(log) = read.inspect_err(|error| note(&format!("dsh: {error}"))) else { continue };
        for (seq, message) in messages(&log) {
            if let Some(line) =
                text_of(message).lines().find(|line| line.to_lowercase().contains(wanted))
            {
                any = true;
                print(&format!("{}\t{seq}\t{:.200}", info.header.id, line.trim()))?;
            }
        }
    }
    if any { Ok(()) } else { Err(Exit::failed("no message has that text")) }
}

async fn fork(harness: &Harness, setting: &Setting, id: &str, at: Option<u64>) -> Result<(), Exit> {
    let builder = like(harness, &harness.read_session(id).await?).params(setting.params());
    let builder = match at {
        Some(seq) => builder.fork_at(id, seq),
        None => builder.fork(id),
    };
    print(builder.create().await?.id().as_str())
}

async fn replay(
    harness: &Harness,
    setting: &Setting,
    id: &str,
    with_hooks: bool,
) -> Result<(), Exit> {
    let (log, folder) = (harness.export_session(id).await?, tempfile::tempdir()?);
    let is_timed = |event: &LogEvent| {
        matches!(event.decode(), Some(Ok(Task { background: true, .. })))
            || matches!(event.decode(), Some(Ok(ScheduleChanged::Delivered(_))))
    };
    if log.records().any(|it| is_timed(&it.event)) {
        return Err(Exit::usage(
            "it can't be replayed, since a reminder or a subagent in the background has made timing matter",
        ));
    }
    if let Some(folder) = setting.other_folder(&log) {
        return Err(Exit::usage(format_args!("`{id}` was begun in {folder}; run this there")));
    }
    if !with_hooks && log.records().any(|it| it.event.kind() == dsh_tools::HookRan::TYPE) {
        return Err(Exit::usage(
            "hooks ran in this session, and would again; if they may, add `--hooks`",
        ));
    }
    let file = folder.path().join("session.jsonl");
    log.write_jsonl(&file)?;
    let agent = like(harness, &log).create().await?;
    let checked = Replay::new(file).logged_tools().check(&agent).await;
    agent.dispose().await?;
    harness.delete_session(agent.id()).await?;
    checked.map_err(|error| {
        // How to record anew is advice for a test's author.
        let text = error.to_string();
        Exit::failed(
            Vec::from_iter(text.lines().filter(|line| !line.contains("DSH_RERECORD")).take(60))
                .join("\n"),
        )
    })?;
    print(&format!("{id} replays as it was recorded."))
}

/// Reading a log checks each event against all before it.
async fn verify(harness: &Harness, mut ids: Vec<String>) -> Result<(), Exit> {
    if ids.is_empty() {
        ids = stored(harness, usize::MAX, |_| true)
            .await?
            .iter()
            .map(|it| it.header.id.to_string())
            .collect();
    }
    let mut failed = 0;
    for id in &ids {
        let log = harness.export_session(id).await.inspect_err(|_| failed += 1);
        print(&match log {
            Ok(log) => format!(
                "{id}\tok\t{} events{}",
                log.len(),
                log.torn().map(|it| format!("; {it}")).unwrap_or_default()
            ),
            Err(error) => format!("{id}\tFAILED\t{error}"),
        })?;
    }
    if failed == 0 {
        Ok(())
    } else {
        Err(Exit::failed(format_args!("{failed} of {} did not verify", ids.len())))
    }
}

async fn import(
    harness: &Harness,
    file: &Path,
    id: Option<String>,
    preset: Option<String>,
) -> Result<(), Exit> {
    let random = SessionId::random(&**harness.context().runtime());
    let bytes = std::fs::read(file)
        .map_err(|error| Exit::failed(format_args!("{}: {error}", file.display())))?;
    let log = match (import::deepseek_harness(&bytes, random), Log::read_jsonl(file)) {
        (Ok(log), _) | (_, Ok(log)) => log,
        (Err(theirs), Err(ours)) => {
            let why = format!("as a DeepSeek Harness log: {theirs}\n  as an export of dsh: {ours}");
            return Err(Exit::failed(format_args!(
                "{} can't be imported\n  {why}",
                file.display()
            )));
        }
    };
    let mut header = SessionHeader::clone(log.header());
    header.id = id.map_or(Ok(header.id), |id| id.parse()).map_err(Exit::usage)?;
    header.preset = preset.or(header.preset).or(Some(DEFAULT_PRESET.into()));
    let log = log.with_header(header);
    harness.import_session(&log, None).await?;
    print(log.header().id.as_str())
}
