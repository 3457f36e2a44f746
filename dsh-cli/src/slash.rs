//! The slash commands that ship.

use dsh_core::commands::Commands;
use dsh_core::compaction::Compaction;
use dsh_core::prelude::*;
use dsh_core::sandbox::Sandbox;
use dsh_core::session::{Log, Sessions, Usage};
use dsh_core::subagent::sessions_of;
use dsh_core::tool::Tools;

use crate::terminal::figures;

/// Without what a fork shares with its source.
pub(crate) fn usage_of(log: &Log) -> Usage {
    let mut total = Usage::default();
    log.records_from(log.header().shared_len())
        .filter_map(|record| record.event.usage())
        .for_each(|usage| total += usage);
    total
}

async fn with_subagents(agent: &LocalAgent, sessions: &Sessions) -> Usage {
    let (ctx, mut total, mut logs) =
        (agent.context(), Usage::default(), vec![agent.session().log()]);
    while let Some(log) = logs.pop() {
        total += usage_of(&log);
        for id in sessions_of(&log) {
            logs.extend(sessions.read(ctx, &id).await);
        }
    }
    total
}

pub(crate) async fn slash_commands(
    ctx: Context,
    commands: Inject<Commands>,
    sessions: Inject<Sessions>,
    tools: Inject<Tools>,
    sandbox: Inject<Sandbox>,
) -> Result<()> {
    commands.register(
        &ctx,
        "cost",
        "Shows the tokens and cost of the session and its subagents.",
        |agent, _| async move { Ok(figures(&with_subagents(&agent, &sessions).await)) },
    )?;
    commands.register(
        &ctx,
        "compact",
        "Replaces the older history with a summary.",
        |agent, _| async move {
            Ok(if Compaction::new().compact(&agent).await? {
                "Done."
            } else {
                "There is too little to compact."
            }
            .into())
        },
    )?;
    commands.register(&ctx, "session", "Shows the session's id.", |agent, _| async move {
        Ok(agent.id().to_string())
    })?;
    commands.register(&ctx, "tools", "Lists the model's tools.", |agent, _| async move {
        Ok(Vec::from_iter(tools.offered(&agent).iter().map(|tool| tool.name.clone())).join(" "))
    })?;
    let mode = |agent: LocalAgent, name: String| async move {
        if !name.is_empty() {
            sandbox.set_mode(&agent, serde_json::from_value(name.to_lowercase().into())?).await?;
        }
        Ok(format!("The sandbox is {}.", sandbox.mode(&agent)))
    };
    commands.register(
        &ctx,
        "mode",
        "Shows the sandbox, or sets read-only, workspace-write or danger-full-access.",
        mode,
    )?;
    Ok(())
}
