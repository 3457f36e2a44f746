//! `dsh` with no command: a conversation in a terminal.

use std::io::IsTerminal;
use std::ops::ControlFlow::{self, Break, Continue};
use std::path::Path;

use dsh_core::agent::AgentBuilder;
use dsh_core::commands::Commands;
use dsh_core::cordis::loader::Updated;
use dsh_core::prelude::*;
use dsh_core::session::SessionState;
use dsh_core::session::event::Ask;
use dsh_tools::subagents::{self, in_background};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::agent::{chosen_model, open_agent};
use crate::args::AgentOptions;
use crate::doctor::has_key;
use crate::exit::Exit;
use crate::home::Home;
use crate::profile::{DEFAULT_MODEL, Profile};
use crate::run::{explain, how_to_get_a_model, verdict};
use crate::terminal::{Display, Editor, Line, TypeAhead, chosen, figures, note};
use crate::turns::Shown;

const HELP: &str =
    "While a turn runs, type a line to steer it. Ctrl-C cancels it, and a second one quits.";

pub(crate) async fn chat(
    home: &Home,
    profile: Profile,
    options: &AgentOptions,
) -> Result<(), Exit> {
    if !std::io::stdin().is_terminal() || !std::io::stdout().is_terminal() {
        return Err(Exit::usage("a chat needs a terminal; for a pipe or a script, use `dsh run`"));
    }
    let work = async |harness: &Harness| {
        let agent = open_agent(harness, &profile.setting, options).await?;
        harness.loader().map(|loader| loader.watch(harness.context()));
        harness.context().on(|update: &Updated| {
            if update.accepted {
                note("The config has changed.");
            }
        });
        let (mut terminate, mut hang_up) =
            (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
        let mut chat = Chat {
            harness,
            options,
            home: home.path(),
            shown: Shown::so_far(&agent),
            agent,
            editor: Editor::new(home.path().join("history"))?,
            display: Display::chat(),
            interrupt: signal(SignalKind::interrupt())?,
            interrupted: false,
        };
        let ended = tokio::select! {
            ended = chat.converse() => ended,
            _ = terminate.recv() => Ok(()),
            _ = hang_up.recv() => Ok(()),
        };
        chat.leave().await.and(ended)
    };
    profile.with_harness(work).await
}

struct Chat<'a> {
    harness: &'a Harness,
    options: &'a AgentOptions,
    home: &'a Path,
    agent: LocalAgent,
    shown: Shown,
    editor: Editor,
    display: Display,
    interrupt: Signal,
    /// Whether Ctrl-C is the last thing that was typed.
    interrupted: bool,
}

impl Chat<'_> {
    async fn converse(&mut self) -> Result<(), Exit> {
        let model = self.agent.settings().model.clone();
        if model.as_str() == DEFAULT_MODEL
            && self.options.model.is_none()
            && !has_key(self.harness, "DEEPSEEK_API_KEY").await
        {
            return Err(Exit::usage(format_args!(
                "there is no key for {model}.\n{}",
                how_to_get_a_model(self.home)
            )));
        }
        self.display.aside(&format!("dsh with {model}. /help lists the commands."));
        let is_unfinished = self.agent.log().await?.state() != SessionState::Idle;
        if (is_unfinished || !in_background(&self.agent).is_empty())
            && self.turn(self.agent.proceed()).await?.is_break()
        {
            return Ok(());
        }
        loop {
            let begun = match self.shown.next(&self.agent) {
                None if self.answer_subagent().await? => continue,
                None => self.editor.idle(self.shown.wait(&self.agent)).await?,
                begun => begun,
            };
            if let Some(run) = begun {
                match self.turn(run).await? {
                    Break(()) => return Ok(()),
                    Continue(()) => continue,
                }
            }
            let line = match self.editor.prompt().await? {
                Line::Text(line) => line,
                Line::Interrupted if !self.interrupted && subagents::is_awaited(&self.agent) => {
                    self.interrupted = true;
                    self.agent.cancel().await?;
                    self.display.aside("The subagents were stopped. Press Ctrl-C again to quit.");
                    continue;
                }
                Line::Interrupted if !std::mem::replace(&mut self.interrupted, true) => {
                    self.display.aside("Press Ctrl-C again to quit.");
                    continue;
                }
                Line::Interrupted | Line::End => return Ok(()),
            };
            self.interrupted = false;
            let flow = match command_in(&line).as_deref() {
                None if line.trim().is_empty() => Continue(()),
                Some("quit" | "exit") => Break(()),
                _ if let Err(exit) = self.reopen().await => {
                    self.display.error(&format!("{}. Mend the config, and try again.", exit.why));
                    Continue(())
                }
                Some(name) => {
                    self.command(name, &line).await;
                    Continue(())
                }
                // One may have begun while this was typed.
                None if let Some(begun) = self.shown.next(&self.agent) => {
                    self.agent.follow_up(line).await?;
                    self.turn(begun).await?
                }
                None => self.turn(self.agent.run(line)).await?,
            };
            if flow.is_break() {
                return Ok(());
            }
        }
    }

    /// Puts to the user what a subagent in the background asks, if the model has not. Returns whether there was any.
    async fn answer_subagent(&mut self) -> Result<bool, Exit> {
        // While its preset reloads there is none.
        let asks = subagents::asks(&self.agent).await.unwrap_or_default();
        let Some((task, ask)) =
            asks.first().filter(|_| self.agent.session().read(|log| !log.in_turn()))
        else {
            return Ok(false);
        };
        self.display.aside(&format!("{} asks:", task.subagent));
        let answer = self
            .decide(ask)
            .await?
            .unwrap_or_else(|| Answer::reject(user(), "the user has cancelled it"));
        subagents::answer(&self.agent, task, ask, answer).await?;
        self.agent.proceed().start().await.ok();
        Ok(true)
    }

    /// A change to its preset's row closes an agent.
    async fn reopen(&mut self) -> Result<(), Exit> {
        if self.harness.agents().get(self.agent.id()).is_none() {
            let preset = self.agent.header().preset.clone().unwrap_or_default();
            let model = chosen_model(self.options, None)?;
            let builder = model.into_iter().fold(self.harness.preset(preset), AgentBuilder::model);
            self.agent = builder.open(self.agent.id()).await?.local().unwrap_or(self.agent.clone());
        }
        Ok(())
    }

    async fn command(&mut self, name: &str, line: &str) {
        let commands = self.agent.context().get::<Commands>();
        let Some(commands) = commands.as_ref().filter(|_| name != "help") else {
            let listed = commands
                .iter()
                .flat_map(|it| it.list(&self.agent))
                .chain([("quit".into(), "Ends the chat.".into())]);
            let lines =
                String::from_iter(listed.map(|(name, what)| format!("/{name:<10}{what}\n")));
            return self.display.say(&(lines + HELP));
        };
        // Skills tell their users to type `/NAME`.
        let has = |wanted: &str| commands.list(&self.agent).iter().any(|(name, _)| name == wanted);
        let as_skill = !has(name) && has("skill");
        let line = if as_skill {
            format!("/skill {}", line.trim().trim_start_matches('/'))
        } else {
            line.into()
        };
        tokio::select! {
            said = commands.run(&self.agent, &line) => match said {
                       Ok(text) if text.is_empty() => {}
        Ok(text) => self.display.say(&text),
                       Err(error) if as_skill => self.display.error(&format!("{error} Nor is there such a command; /help lists them")),
                Err(error) => self.display.error(&error.to_string()),
                   },
                   _ = self.interrupt.recv() => self.display.aside(""),
               }
    }

    /// Sees a turn through its approvals.
    async fn turn(&mut self, mut run: Run) -> Result<ControlFlow<()>, Exit> {
        loop {
            if self.follow(&mut run).await.is_break() {
                return Ok(Break(()));
            }
            self.shown.note(&self.agent, &run);
            let outcome = match run.await {
                Ok(outcome) => outcome,
                Err(failure) => {
                    self.display.error(&explain(self.home, failure).why);
                    return Ok(Continue(()));
                }
            };
            if let Some(ask) = outcome.asks.first() {
                let Some(answer) = self.decide(ask).await? else {
                    self.interrupted = true;
                    self.agent.cancel().await?;
                    self.display.aside("The turn was cancelled.");
                    return Ok(Continue(()));
                };
                run = self.agent.answer(&ask.id, answer);
                continue;
            }
            match verdict(&self.agent, &outcome) {
                Ok(()) => self.display.aside(&figures(&outcome.usage)),
                Err(exit) => self.display.error(&exit.why),
            }
            self.display.say("");
            return Ok(Continue(()));
        }
    }

    async fn follow(&mut self, run: &mut Run) -> ControlFlow<()> {
        let mut typed = TypeAhead::new();
        loop {
            tokio::select! {
                event = run.next() => match event {
                    Some(event) => self.display.show(&event),
                    None => return Continue(()),
                },
                line = typed.line() => match self.steer(line).await {
                    Ok(()) => self.display.aside("The model gets that at its next step."),
                    Err(failure) => self.display.error(&failure.to_string()),
                },
                _ = self.interrupt.recv() => match std::mem::replace(&mut self.interrupted, true) {
                    false => {
                        self.display.aside("");
                        // This also drops what was typed to steer it.
                        self.agent.cancel().await.ok();
                    }
                    true => return Break(()),
                },
            }
        }
    }

    async fn steer(&self, line: String) -> Result<()> {
        if command_in(&line).is_some() {
            return Err("A command works only between turns. Ctrl-C cancels this one.".into());
        }
        Ok(self.agent.steer(line).await.map(drop)?)
    }

    async fn decide(&mut self, ask: &Ask) -> Result<Option<Answer>, Exit> {
        self.display.ask(ask);
        let is_approval = ask.to_approve().is_some();
        let question = if is_approval { "Allow? y, n, or why not: " } else { "Your answer: " };
        let Line::Text(line) = self.editor.answer(question).await? else { return Ok(None) };
        Ok(Some(match &*line.trim().to_lowercase() {
            _ if !is_approval => Answer::reply(user(), chosen(ask, line)),
            "y" | "yes" => Answer::approve(user()),
            "" | "n" | "no" => Answer::reject(user(), "the user said no"),
            _ => Answer::reject(user(), line),
        }))
    }

    /// A session in which nothing was said is not kept.
    async fn leave(&mut self) -> Result<(), Exit> {
        let id = self.agent.id();
        if self.options.session.is_none() && self.agent.session().read(|log| log.is_empty()) {
            self.agent.dispose().await?;
            return Ok(self.harness.delete_session(id).await?);
        }
        self.display.aside(&format!("To go on: dsh --session {id}"));
        Ok(())
    }
}

/// The name of the slash command that `line` is. A path is none.
fn command_in(line: &str) -> Option<String> {
    line.split_whitespace()
        .next()?
        .strip_prefix('/')
        .filter(|name| !name.contains('/'))
        .map(str::to_lowercase)
}

pub(crate) fn user() -> String {
    std::env::var("USER").unwrap_or_else(|_| "the user".into())
}
