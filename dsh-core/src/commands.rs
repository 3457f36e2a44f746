//! Slash commands: what a person asks of the program, and not of the model. A front end, such as `dsh`, offers them.
//!
//! ```
//! use dsh_core::commands::Commands;
//! use dsh_core::prelude::*;
//!
//! async fn whoami(ctx: Context, commands: Inject<Commands>) -> Result<()> {
//!     commands.register(&ctx, "whoami", "Shows the session's id.", |agent, _| async move { Ok(agent.id().to_string()) })?;
//!     Ok(())
//! }
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
//! let harness = Harness::builder().plugin(dsh_core::plugins::commands).plugin(whoami).start().await?;
//! let agent = harness.agent("any/model").open("chat-1").await?.local().unwrap();
//! assert_eq!(agent.context().get::<Commands>().unwrap().run(&agent, "/whoami").await?, "chat-1");
//! # Ok(()) }
//! ```

use std::fmt;
use std::sync::Arc;

use cordis::{BoxFuture, Context, Effect, KernelError, Registry, Result};

use crate::LocalAgent;

/// The registry of slash commands. An agent has those of its scope.
#[cordis::service(name = "commands")]
pub struct Commands(Registry<Command>);

struct Command {
    description: String,
    run: Box<dyn Fn(LocalAgent, String) -> BoxFuture<'static, Result<String>> + Send + Sync>,
}

impl fmt::Debug for Commands {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Commands").finish_non_exhaustive()
    }
}

/// Plugin: provides [`Commands`].
///
/// # Errors
/// If the service is provided already.
pub async fn commands(ctx: Context) -> Result<()> {
    ctx.provide(Arc::new(Commands(Registry::new("command"))))?;
    Ok(())
}

impl Commands {
    /// Adds `/name`. `run` gets the agent and the rest of the line, and returns what to show.
    ///
    /// # Errors
    /// If the scope of `ctx` has a command of this name.
    #[track_caller]
    pub fn register<F, Fut>(
        &self,
        ctx: &Context,
        name: &str,
        description: &str,
        run: F,
    ) -> Result<Effect, KernelError>
    where
        F: FnOnce(LocalAgent, String) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<String>> + Send + 'static,
    {
        let run = Box::new(move |agent, rest| {
            Box::pin(run.clone()(agent, rest)) as BoxFuture<'static, _>
        });
        self.0.insert(ctx, &name.to_lowercase(), Command { description: description.into(), run })
    }

    /// The name and the description of each that `agent` has.
    pub fn list(&self, agent: &LocalAgent) -> Vec<(String, String)> {
        self.0
            .list(agent.context())
            .iter()
            .map(|it| (it.name().into(), it.description.clone()))
            .collect()
    }

    /// Runs a line such as `/mode read-only`.
    ///
    /// # Errors
    /// If there is no such command, or it fails.
    pub async fn run(&self, agent: &LocalAgent, line: &str) -> Result<String> {
        let line = line.trim().trim_start_matches('/');
        let (name, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let found = self
            .0
            .get(agent.context(), &name.to_lowercase())
            .and_then(|it| Some((it.lease()?, it)));
        let (lease, command) =
            found.ok_or_else(|| format!("there is no command /{name:.100}; /help lists them"))?;
        let ran = lease.run(async { (command.run)(agent.clone(), rest.trim().into()).await }).await;
        ran.map_err(|interrupted| format!("the command {interrupted}"))?
    }
}
