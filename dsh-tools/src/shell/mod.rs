//! Running commands.

pub(crate) mod denial;
mod persistent;

use std::time::Duration;

use dsh_core::jobs::Jobs;
use dsh_core::prelude::*;
use dsh_core::sandbox::{Mode, Sandbox, Workspace};
use dsh_core::session::ErrorCode;
use dsh_core::settings::{PluginSettings, Setting};
use dsh_core::tool::Tools;
use dsh_core::world::{Command, Fs, Process, Processes, Shell, Streams};
use futures_util::future::join;
pub use persistent::persistent_shell_tool;
use serde::{Deserialize, Serialize};

use crate::approval::{HOW_TO_WIDEN, Uses};
use crate::register;

const DESCRIPTION: &str = "Runs a command in a new shell, in the sandbox, and returns its output and errors. It gets \
                           no input, and whatever it starts ends with it; for a server, set `run_in_background`.";

/// No one is there to page, or to answer a prompt.
pub(crate) const UNATTENDED: [(&str, &str); 3] =
    [("PAGER", "cat"), ("GIT_PAGER", "cat"), ("NO_COLOR", "1")];

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct ShellSettings {
    /// How long a command may take, unless the model says otherwise.
    timeout_ms: u64,
    /// The most that the model may ask for.
    max_timeout_ms: u64,
}

#[derive(Deserialize, JsonSchema)]
#[allow(dead_code, reason = "some are for the policy, or for the user to read")]
struct Arguments {
    command: String,
    /// What it does, in a few words.
    description: Option<String>,
    /// After how long it is stopped, if the usual two minutes won't do. A background job has no limit.
    #[serde(rename = "timeoutMs")]
    timeout_ms: Option<u64>,
    /// Its folder. The default is the workspace.
    workdir: Option<String>,
    /// Return at once, with the id of a job.
    run_in_background: Option<bool>,
    /// A wider mode for this one call, if the sandbox has refused it. The user is asked.
    sandbox_permissions: Option<Mode>,
    /// Why it needs that.
    justification: Option<String>,
}

/// Plugin: the tool `bash`, which runs each command in a new shell.
///
/// Its [settings](dsh_core::settings) `shell` are `timeoutMs`, two minutes, and `maxTimeoutMs`, ten.
pub async fn shell_tool(
    ctx: Context,
    tools: Inject<Tools>,
    settings: Inject<PluginSettings>,
) -> Result<()> {
    let settings = settings.register(
        &ctx,
        "shell",
        ShellSettings { timeout_ms: 120_000, max_timeout_ms: 600_000 },
    )?;
    let own = ctx.clone();
    let body = move |arguments, call: Call, world: World, jobs: Inject<Jobs>| {
        run(own, arguments, call, world, jobs, settings)
    };
    register(
        &ctx,
        &tools,
        [Uses::Commands.guard(
            Tool::new("bash", DESCRIPTION, body).max_output(64_000).contained_if(is_confined),
        )],
    )
}

/// Whether the OS will keep the command from changing anything. An approval would lift that.
fn is_confined(call: &Call) -> bool {
    let (agent, wanted) = (call.agent(), &call.arguments()["sandbox_permissions"]);
    let is_closed =
        |it: std::sync::Arc<Sandbox>| it.mode(agent) == Mode::ReadOnly && !it.has_network(agent);
    agent.context().get().is_some_and(is_closed)
        && (wanted.is_null() || wanted == "read-only")
        && !call.is_approved()
}

/// The calling agent's shell. An unload of its world waits for the call.
pub(crate) struct World(pub(crate) Inject<dyn Shell>);

impl dsh_core::tool::FromCall for World {
    fn from_call(call: &Call) -> Result<Self> {
        if call.agent().context().get::<dyn Shell>().is_none() {
            return Err("This agent has no machine to run commands on; it needs a world, such as `local_world`.".into());
        }
        let _leased =
            (Inject::<dyn Fs>::from_call(call)?, Inject::<dyn Processes>::from_call(call)?);
        Inject::from_call(call).map(Self)
    }
}

pub(crate) fn unattended(command: Command) -> Command {
    let variables = UNATTENDED.into_iter().chain([("TERM", "dumb"), ("GIT_TERMINAL_PROMPT", "0")]);
    variables
        .fold(command.streams(Streams::Merged), |command, (name, value)| command.env(name, value))
}

async fn run(
    ctx: Context,
    arguments: Arguments,
    call: Call,
    World(shell): World,
    jobs: Inject<Jobs>,
    settings: Setting<ShellSettings>,
) -> Result<ToolOutput> {
    let (workspace, script) = (Uses::Commands.workspace(&call).await?, arguments.command);
    let mut command = unattended(shell.script(&script));
    command.cwd = arguments.workdir.filter(|folder| !folder.is_empty()).map(Into::into);
    if arguments.run_in_background == Some(true) {
        let label = arguments.description.filter(|it| !it.is_empty()).unwrap_or(script.clone());
        let id = jobs.start(&ctx, call.agent(), &label, move |job| {
            in_background(workspace, command, script, job)
        })?;
        return Ok(ToolOutput::new(format!("Started {id}. Read its output with job_output."))
            .meta(json!({ "job": id })));
    }
    let settings = settings.get().await?;
    let limit = arguments
        .timeout_ms
        .filter(|ms| *ms > 0)
        .map_or(settings.timeout_ms, |ms| ms.min(settings.max_timeout_ms));
    let limit = Duration::from_millis(limit);
    let stop = call.agent().context().runtime().timeout(limit, call.cancellation().cancelled());
    let finished = workspace.spawn(command).await?.finish_or_stop(b"", stop).await?;
    if finished.stopped {
        return Ok(stopped(&call, finished.stdout, limit));
    }
    let denial = denial::explain(&workspace, &script, &finished.stdout, finished.code);
    Ok(exited(finished.stdout, finished.code, denial.map(|why| format!("{why} {HOW_TO_WIDEN}"))))
}

async fn in_background(
    workspace: Workspace,
    command: Command,
    script: String,
    job: dsh_core::jobs::Job,
) -> Result<String> {
    let Process { stdout, tree, .. } = workspace.spawn(command).await?;
    let mut ends = dsh_core::world::Capture::new(8000);
    let keep = |bytes: &[u8]| {
        job.write(bytes);
        ends.push(bytes);
    };
    let (code, stopped) =
        join(tree.wait_or_stop(job.cancellation().cancelled()), Process::drain(stdout, keep))
            .await
            .0?;
    Ok(match denial::explain(&workspace, &script, &ends.finish(), code) {
        _ if stopped => "stopped".into(),
        Some(why) => format!("exit code {code}. {why}"),
        None => format!("exit code {code}"),
    })
}

fn with_notes(mut output: String, notes: impl IntoIterator<Item = String>) -> String {
    for note in notes {
        output += if output.is_empty() || output.ends_with('\n') { "" } else { "\n" };
        output += &format!("[{note}]");
    }
    output
}

/// A command that fails has done what the tool is for, so that is no error of the call.
fn exited(output: String, code: i32, denial: Option<String>) -> ToolOutput {
    let ending = if code != 0 {
        Some(format!("exit code: {code}"))
    } else {
        output.is_empty().then(|| "no output".into())
    };
    ToolOutput::new(with_notes(output, ending.into_iter().chain(denial)))
        .meta(json!({ "exitCode": code }))
}

fn stopped(call: &Call, output: String, limit: Duration) -> ToolOutput {
    let (code, why) = match call.cancellation().is_cancelled() {
        true => (ErrorCode::Aborted, "was cancelled".into()),
        false => (ErrorCode::ToolTimeout, format!("timed out after {limit:?}")),
    };
    ToolOutput::error(
        code,
        with_notes(
            output,
            [format!("The command {why}, and was stopped with all that it started.")],
        ),
    )
}
