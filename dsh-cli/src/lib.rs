//! The `dsh` program as a library, so that a team can build its own with its own plugins. It needs Unix.
//!
//! ```no_run
//! use dsh_core::config::Catalogue;
//! use dsh_core::prelude::*;
//!
//! async fn audit(ctx: Context) -> Result<()> { Ok(()) }
//!
//! fn main() -> std::process::ExitCode {
//!     let ours = Catalogue::new().plugin("audit", audit).bundle("team", "- insert: [{ name: audit }]");
//!     dsh_cli::Program::new().catalogue(ours).bundle("team").run()
//! }
//! ```

mod agent;
mod args;
mod chat;
mod doctor;
mod exit;
mod home;
mod inspect;
mod profile;
mod run;
mod serve;
mod sessions;
mod slash;
mod terminal;
mod turns;

use std::process::ExitCode;

use args::{Arguments, Command};
use clap::{CommandFactory, Parser};
use dsh_core::config::Catalogue;
use exit::Exit;
use home::Home;
use profile::Profile;
use terminal::{note, print};

/// The `dsh` program, with what is added to it. See [the crate](crate).
#[derive(Debug, Default)]
#[must_use = "it does nothing until it is run"]
pub struct Program {
    catalogue: Catalogue,
    bundles: Vec<String>,
}

impl Program {
    /// With the plugins and bundles that ship.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds plugins and bundles for config to name. They replace any of the same names.
    pub fn catalogue(self, more: Catalogue) -> Self {
        Self { catalogue: self.catalogue.and(more), ..self }
    }

    /// Applies this bundle in every profile, after `base`.
    pub fn bundle(mut self, name: impl Into<String>) -> Self {
        self.bundles.push(name.into());
        self
    }

    /// Does what the process's arguments say, on an executor of its own.
    pub fn run(self) -> ExitCode {
        let arguments = Arguments::parse();
        if arguments.misplaced() {
            return Exit::usage("put options such as `--model` after the command").report();
        }
        let mut builder = match arguments.command {
            Some(Command::Serve(_)) => tokio::runtime::Builder::new_multi_thread(),
            _ => tokio::runtime::Builder::new_current_thread(),
        };
        let done = builder.enable_all().build().map_err(Exit::from).and_then(|executor| {
            let done = executor.block_on(self.dispatch(arguments));
            // A thread may still wait for a line of input.
            executor.shutdown_background();
            done
        });
        done.map_or_else(Exit::report, |()| ExitCode::SUCCESS)
    }

    async fn dispatch(self, Arguments { command, layers, agent }: Arguments) -> Result<(), Exit> {
        let home = Home::find()?;
        let profile = |front| Profile::new(self, &home, &layers, front);
        match command {
            None => chat::chat(&home, profile("interactive")?.for_agent(&agent), &agent).await,
            Some(Command::Run(it)) => run::run(profile("headless")?.for_agent(&it.agent), it).await,
            Some(Command::Serve(it)) => {
                serve::serve(profile("web")?.for_agent(&it.agent), it).await
            }
            Some(Command::Acp(it)) => serve::acp(profile("interactive")?.for_agent(&it), it).await,
            Some(Command::Sessions(it)) => sessions::sessions(profile("headless")?, it).await,
            Some(Command::Config(it)) => inspect::config(&profile("headless")?, it),
            Some(Command::Plugins { view }) => inspect::plugins(profile("headless")?, view).await,
            Some(Command::Doctor) => doctor::doctor(&home, profile("headless")?).await,
            Some(Command::Trust { revoke }) => {
                let folder = home.set_trust(!revoke)?;
                note(&format!(
                    "{} is {}trusted.",
                    folder.display(),
                    if revoke { "not " } else { "" }
                ));
                Ok(())
            }
            Some(Command::Completions { shell }) => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Arguments::command(), "dsh", &mut script);
                print(String::from_utf8_lossy(&script).trim_end())
            }
        }
    }
}
