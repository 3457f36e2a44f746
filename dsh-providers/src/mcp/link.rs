//! Keeping a server connected, and its tools registered while it is.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use dsh_core::cordis::{Context, Effect, Result, Scope};
use dsh_core::session::ToolSchema;
use dsh_core::tool::Tools;

use super::connect::{Connection, connect};
use super::{Address, McpServer, tools};

const MAX_TRIES: u32 = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// Also how often a server over HTTP is asked whether it is there, and how long one must last to count as back.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

struct Link {
    ctx: Context,
    /// It goes after the tools, so that their calls can finish.
    connections: Scope,
    tools: Arc<Tools>,
    server: McpServer,
    registered: HashMap<String, (Arc<ToolSchema>, Effect)>,
}

pub(super) async fn start(ctx: Context, tools: Arc<Tools>, server: McpServer) -> Result<()> {
    let mut link = Link {
        connections: ctx.scope("connections")?,
        ctx: ctx.clone(),
        tools,
        server,
        registered: HashMap::new(),
    };
    let first = match link.connect().await {
        Err(error) if !link.server.optional => return Err(error),
        first => first,
    };
    ctx.spawn(link.keep(first)).label("keep an MCP server connected");
    Ok(())
}

impl Link {
    async fn connect(&mut self) -> Result<(Scope, Connection)> {
        let (scope, connection) = connect(&self.connections, &self.server).await?;
        if let Err(error) = self.refresh(&connection).await {
            self.disconnect(scope).await;
            return Err(error);
        }
        Ok((scope, connection))
    }

    async fn disconnect(&mut self, scope: Scope) {
        self.registered.drain().for_each(|(_, (_, effect))| drop(effect.dispose()));
        scope.dispose().await.ok();
    }

    /// Registers its present tools. Those that haven't changed stay, and so do their calls.
    async fn refresh(&mut self, connection: &Connection) -> Result<()> {
        let failed = |why| {
            format!("the tools of the MCP server `{}` can't be used: {why}", self.server.name)
        };
        let listed = self
            .ctx
            .runtime()
            .timeout(self.server.timeout, tools::list(connection, &self.server))
            .await;
        let listed = listed.unwrap_or(Err("it did not list them in time".into()));
        let listed = listed.map_err(|error| failed(connection.signals.explain(error)))?;
        let schemas = HashMap::<_, _>::from_iter(
            listed.iter().map(|tool| (&tool.schema().name, tool.schema())),
        );
        if schemas.len() < listed.len() {
            return Err(failed("two have the same name".into()).into());
        }
        let outdated =
            self.registered.extract_if(|name, (schema, _)| schemas.get(name) != Some(&&*schema));
        outdated.for_each(|(_, (_, effect))| drop(effect.dispose()));
        for tool in listed {
            let schema = tool.schema().clone();
            if !self.registered.contains_key(&schema.name) {
                let effect = self.tools.register(&self.ctx, tool).map_err(|error| {
                    failed(format!("{error}; leave that one out with `except`"))
                })?;
                self.registered.insert(schema.name.clone(), (schema, effect));
            }
        }
        Ok(())
    }

    /// Returns why the connection is of no more use.
    async fn follow(&mut self, connection: &Connection) -> dsh_core::Error {
        let (signals, runtime) = (&connection.signals, self.ctx.runtime().clone());
        let lost = format!("the MCP server `{}` has gone.", self.server.name);
        let follow = async {
            loop {
                match self.server.address {
                    Address::Http(_) => {
                        runtime.timeout(LONGEST_PAUSE, signals.look_again.notified()).await;
                    }
                    Address::Stdio(_) => signals.look_again.notified().await,
                }
                // One refusal, such as of a rate limit, must not end the calls under way.
                let mut pauses = (0..3).map(|tries| FIRST_PAUSE * 2u32.pow(tries));
                while let Err(error) = self.refresh(connection).await {
                    let Some(pause) = pauses.next() else { return error };
                    runtime.sleep(pause).await;
                }
                // However often it announces a change.
                runtime.sleep(Duration::from_millis(100)).await;
            }
        };
        signals.lost.until_cancelled(follow).await.unwrap_or_else(|| signals.explain(lost).into())
    }

    async fn keep(mut self, mut latest: Result<(Scope, Connection)>) -> Result<()> {
        let (runtime, mut tries) = (self.ctx.runtime().clone(), 0);
        loop {
            let error = match latest {
                Ok((scope, connection)) => {
                    let since = runtime.elapsed();
                    let error = self.follow(&connection).await;
                    self.disconnect(scope).await;
                    if runtime.elapsed() >= since + LONGEST_PAUSE {
                        tries = 0;
                    }
                    error
                }
                Err(error) => error,
            };
            match tries {
                0 => self.ctx.report(error),
                MAX_TRIES => {
                    return Err(format!("{error}; giving up until its plugin is restarted").into());
                }
                _ => {}
            }
            runtime.sleep((FIRST_PAUSE * 2u32.pow(tries)).min(LONGEST_PAUSE)).await;
            tries += 1;
            latest = self.connect().await;
        }
    }
}
