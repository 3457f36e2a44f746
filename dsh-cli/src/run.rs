//! `dsh run`: one turn, with no one to ask.

use std::io::{IsTerminal, Read};
use std::path::Path;

use dsh_core::prelude::*;
use dsh_core::session::event::Ask;
use dsh_core::session::{ErrorCode, Failure};
use dsh_tools::goals::{self, Phase};
use dsh_tools::subagents;
use tokio::signal::unix::{SignalKind, signal};

use crate::agent::{open_agent, stored};
use crate::args;
use crate::exit::Exit;
use crate::profile::{CUSTOM, Profile};
use crate::terminal::{Display, options, print};
use crate::turns::Shown;

const MAX_INPUT_BYTES: u64 = 16 << 20;

fn piped() -> Result<String, Exit> {
    let (input, mut bytes) = (std::io::stdin(), Vec::new());
    if !input.is_terminal()
        && input.take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_INPUT_BYTES
    {
        return Err(Exit::usage(
            "the input has more than 16 MiB; name a file in the prompt, for the agent to read",
        ));
    }
    let text = String::from_utf8(bytes).map_err(|_| Exit::usage("the input is not UTF-8 text"))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

pub(crate) async fn run(
    profile: Profile,
    args::Run { prompt, json, agent: chosen }: args::Run,
) -> Result<(), Exit> {
    let parts = prompt.into_iter().chain([piped()?]).filter(|part| !part.trim().is_empty());
    let prompt = Vec::from_iter(parts).join("\n\n");
    let no_prompt = || Exit::usage("give a prompt, or the `--session` of an unfinished turn");
    let work = async |harness: &Harness| {
        if prompt.is_empty() {
            stored(harness, &chosen).await?.ok_or_else(no_prompt)?;
        }
        let agent = open_agent(harness, &profile.setting, &chosen).await?;
        let run = if prompt.is_empty() { agent.proceed() } else { agent.run(prompt) };
        finish(&profile.home, &agent, run, json).await
    };
    profile.with_harness(work).await
}

/// Shows `run` and the turns that it leads to on stderr or as JSON, and then prints the last answer. Ctrl-C cancels them;
/// SIGTERM leaves them to be continued.
pub(crate) async fn finish(
    home: &Path,
    agent: &LocalAgent,
    first: Run,
    json: bool,
) -> Result<(), Exit> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (mut display, mut cancelled, mut shown) =
        (Display::progress(), false, Shown::so_far(agent));
    if json {
        print(&json!({ "type": "session", "id": agent.id() }).to_string())?;
    } else {
        display.aside(&format!("session {}", agent.id()));
    }
    let stopped = || Exit::failed("the turn was cancelled");
    let (mut run, mut answer, goal_before) = (first, None, goals::of(agent));
    let outcome = loop {
        tokio::select! {
            event = run.next() => match event {
                Some(event) if json => print(&serde_json::to_string(&event)?)?,
                Some(event) => display.show(&event),
                None => {
                    shown.note(agent, &run);
                    let outcome = run.await.map_err(|failure| explain(home, failure))?;
                    let next = tokio::select! {
                        next = shown.wait_while_busy(agent), if outcome.is_completed() => next,
                        () = std::future::ready(()), if !outcome.is_completed() => None,
                        _ = interrupt.recv() => return agent.cancel().await.map_err(Exit::from).and(Err(stopped())),
                        _ = terminate.recv() => return Err(paused(agent)),
                    };
                    // A reminder that came due meanwhile is no answer to the prompt.
                    let is_aside = outcome.is_completed() && outcome.prompt.as_str().starts_with(Prompt::id_for("schedule:").as_str());
                    let (latest, other) = match answer.take() {
                        Some(earlier) if is_aside => (earlier, Some(outcome)),
                        earlier => (outcome, earlier),
                    };
                    other.inspect(|it: &Outcome| display.aside(it.text().trim_end()));
                    let Some(next) = next else { break latest };
                    (run, answer) = (next, Some(latest));
                }
            },
            _ = interrupt.recv() => match std::mem::replace(&mut cancelled, true) {
                false => run.cancel(),
                true => return Err(stopped()),
            },
            _ = terminate.recv() => {
                let agent = agent.clone();
                tokio::spawn(async move { agent.pause().await });
            }
        }
    };
    if !json && outcome.reason != EndReason::Waiting && !outcome.text().is_empty() {
        print(outcome.text().trim_end_matches('\n'))?;
    }
    verdict(agent, &outcome)?;
    if let asks @ [_, ..] =
        &Vec::from_iter(subagents::asks(agent).await?.into_iter().map(|(_, ask)| ask))[..]
    {
        return Err(waiting(agent, asks));
    }
    // Only one that this run has worked on.
    match goals::of(agent).filter(|goal| Some(goal) != goal_before.as_ref()) {
        Some(goal) if matches!(goal.phase, Phase::Blocked | Phase::OutOfBudget) => {
            Err(Exit::failed(format_args!(
                "the goal was not met: {}",
                goal.blocked_reason.as_deref().unwrap_or("it is out of rounds")
            )))
        }
        _ => Ok(()),
    }
}

fn waiting(agent: &Agent, asks: &[Ask]) -> Exit {
    let is_custom = agent.local().is_some_and(|it| it.settings().model.provider() == CUSTOM);
    let request = |ask: &Ask| {
        let (what, reply) = match ask.to_approve() {
            Some(call) => {
                (format!("approval of\n  {} {}\n  {}\n", call.name, call.arguments, ask.text), "")
            }
            None => (format!("an answer to\n  {}\n{}", ask.text, options(ask)), " --reply TEXT"),
        };
        let which = if asks.len() > 1 { format!(" --ask {}", ask.id) } else { String::new() };
        let server = if is_custom { " --base-url URL" } else { "" };
        format!(
            "it waits for {what}Run `dsh sessions approve {}{which}{reply}{server}`, or with `--reject REASON` to refuse.",
            agent.id()
        )
    };
    Exit::waiting(Vec::from_iter(asks.iter().map(request)).join("\nAnd "))
}

fn paused(agent: &Agent) -> Exit {
    Exit::failed(format_args!("the turn is paused; go on with `dsh run --session {}`", agent.id()))
}

pub(crate) fn verdict(agent: &Agent, outcome: &Outcome) -> Result<(), Exit> {
    Err(match &outcome.reason {
        EndReason::Completed => return Ok(()),
        EndReason::Waiting if outcome.asks.is_empty() => paused(agent),
        EndReason::Waiting => waiting(agent, &outcome.asks),
        EndReason::Cancelled { .. } => Exit::failed("the turn was cancelled"),
        EndReason::MaxTokens => {
            Exit::failed("the reply was cut off at the model's limit of tokens")
        }
        EndReason::Limit { limit } => {
            Exit::failed(format_args!("the turn has reached its limit of {limit}"))
        }
        EndReason::Blocked { reason } => {
            Exit::failed(format_args!("the prompt was refused: {reason}"))
        }
        other => Exit::failed(format_args!("the turn did not complete: {}", json!(other))),
    })
}

pub(crate) fn explain(home: &Path, failure: Failure) -> Exit {
    match failure.code {
        ErrorCode::InvalidCredential if failure.status.is_none() => {
            // What follows is advice for programmers.
            let what = failure.message.split(';').next().unwrap_or_default();
            Exit::usage(format_args!("{what}.\n{}", how_to_get_a_model(home)))
        }
        ErrorCode::NoAdapter => Exit::usage(failure),
        _ => failure.into(),
    }
}

pub(crate) fn how_to_get_a_model(home: &Path) -> String {
    format!(
        "Do one of these:\n  \
         export DEEPSEEK_API_KEY=…    for the default model\n  \
         export OPENAI_API_KEY=…      and add --model openai/MODEL; so too for anthropic, gemini and others\n  \
         add --base-url http://localhost:8080/v1    for a server of your own, with no key\n\
         To keep a key, put that NAME=value line in {}, and `chmod 600` the file.",
        home.join("credentials").display()
    )
}
