//! `dsh run`: one turn, with no one to ask.

use std::io::{IsTerminal, Read};
use std::path::Path;

use dsh_core::prelude::*;
use dsh_core::session::{ErrorCode, Failure};
use tokio::signal::unix::{SignalKind, signal};

use crate::agent::{open_agent, stored};
use crate::args;
use crate::exit::Exit;
use crate::profile::Profile;
use crate::terminal::{Display, print};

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
    args::Run { prompt, json, agent: options }: args::Run,
) -> Result<(), Exit> {
    let parts = prompt.into_iter().chain([piped()?]).filter(|part| !part.trim().is_empty());
    let prompt = Vec::from_iter(parts).join("\n\n");
    let no_prompt = || Exit::usage("give a prompt, or the `--session` of an unfinished turn");
    let work = async |harness: &Harness| {
        if prompt.is_empty() {
            stored(harness, &options).await?.ok_or_else(no_prompt)?;
        }
        let agent = open_agent(harness, &profile.setting, &options).await?;
        let run = if prompt.is_empty() { agent.proceed() } else { agent.run(prompt) };
        finish(&profile.home, &agent, run, json).await
    };
    profile.with_harness(work).await
}

/// Shows `run` on stderr or as JSON, and then prints its answer. Ctrl-C cancels the turn; SIGTERM leaves it to be continued.
pub(crate) async fn finish(
    home: &Path,
    agent: &Agent,
    mut run: Run,
    json: bool,
) -> Result<(), Exit> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (mut display, mut cancelled) = (Display::progress(), false);
    if json {
        print(&json!({ "type": "session", "id": agent.id() }).to_string())?;
    } else {
        display.aside(&format!("session {}", agent.id()));
    }
    loop {
        tokio::select! {
            event = run.next() => match event {
                Some(event) if json => print(&serde_json::to_string(&event)?)?,
                Some(event) => display.show(&event),
                None => break,
            },
            _ = interrupt.recv() => match std::mem::replace(&mut cancelled, true) {
                false => run.cancel(),
                true => return Err(Exit::failed("the turn was cancelled")),
            },
            _ = terminate.recv() => {
                let agent = agent.clone();
                tokio::spawn(async move { agent.pause().await });
            }
        }
    }
    let outcome = run.await.map_err(|failure| explain(home, failure))?;
    if !json && outcome.reason != EndReason::Waiting && !outcome.text().is_empty() {
        print(outcome.text().trim_end_matches('\n'))?;
    }
    verdict(agent, &outcome)
}

pub(crate) fn verdict(agent: &Agent, outcome: &Outcome) -> Result<(), Exit> {
    let id = agent.id();
    Err(match &outcome.reason {
        EndReason::Completed => return Ok(()),
        EndReason::Waiting if outcome.asks.is_empty() => {
            Exit::failed(format_args!("the turn is paused; go on with `dsh run --session {id}`"))
        }
        EndReason::Waiting => {
            let asks = outcome
                .asks
                .iter()
                .map(|ask| format!("  {} {}\n  {}\n", ask.call.name, ask.call.arguments, ask.text));
            let asks = String::from_iter(asks);
            Exit::waiting(format_args!(
                "it waits for approval of\n{asks}Run `dsh sessions approve {id}`, with `--reject REASON` to refuse."
            ))
        }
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
