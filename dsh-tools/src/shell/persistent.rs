//! One shell for each agent, which keeps its folder and variables.

use std::sync::Arc;
use std::time::Duration;

use dsh_core::agent::PerAgent;
use dsh_core::prelude::*;
use dsh_core::sandbox::{Confinement, Workspace};
use dsh_core::tool::Tools;
use dsh_core::world::{Capture, Input, Output, Process, Tree};
use futures_util::future::join;
use futures_util::{AsyncReadExt, AsyncWriteExt};
use memchr::memmem;
use parking_lot::Mutex;
use serde::Deserialize;

use super::{World, denial, exited, stopped, unattended, with_notes};
use crate::approval::Uses;
use crate::{invalid, register};

const LIMIT: Duration = Duration::from_secs(300);
const DESCRIPTION: &str = "Runs a command in your shell, which keeps its folder, variables and background processes \
                           between calls. The command gets no input, and is stopped after five minutes.";

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    command: String,
}

struct Session {
    stdin: Input,
    stdout: Output,
    tree: Tree,
    confinement: Option<Confinement>,
    /// What came after the last command's end.
    unread: Vec<u8>,
}

/// Empty while a command runs, so that a call which is dropped takes the shell with it.
type Slot = Arc<Mutex<Option<Session>>>;

/// Plugin: the tool `bash`, with one shell for each agent. Mount it in the place of [`shell_tool`](crate::shell_tool).
pub async fn persistent_shell_tool(ctx: Context, tools: Inject<Tools>) -> Result<()> {
    let shells = PerAgent::new(&ctx, "shell");
    let body = move |arguments, call: Call, world: World| run(arguments, call, world, shells);
    register(
        &ctx,
        &tools,
        [Uses::Commands.guard(Tool::new("bash", DESCRIPTION, body).max_output(16_000))],
    )
}

fn new_slot(ctx: &Context) -> Slot {
    let slot = Slot::default();
    let own = slot.clone();
    ctx.defer(move || {
        let session = own.lock().take();
        async move {
            if let Some(session) = session {
                session.end().await.ok();
            }
        }
    });
    slot
}

async fn run(
    Arguments { command }: Arguments,
    call: Call,
    World(shell): World,
    shells: PerAgent<Slot>,
) -> Result<ToolOutput> {
    if command.contains('\0') {
        return Err(invalid("A command can't have a NUL."));
    }
    let (workspace, runtime) =
        (Uses::Commands.workspace(&call).await?, call.agent().context().runtime());
    let slot = shells.get_or_insert_with(call.agent(), new_slot)?;
    let kept = slot
        .lock()
        .take()
        .filter(|session| session.confinement.as_ref() == workspace.confinement());
    let is_new = kept.is_none();
    let mut session = match kept {
        Some(session) => session,
        None => Session::start(&workspace, shell.session()).await?,
    };

    let (mut output, token) = (Capture::default(), format!("{:016x}", runtime.random()));
    let ran = runtime
        .timeout(
            LIMIT,
            call.cancellation().until_cancelled(session.run(&command, &token, &mut output)),
        )
        .await;
    let (code, note) = match ran.flatten() {
        Some(Some(code)) => {
            *slot.lock() = Some(session);
            (
                code,
                is_new.then(|| {
                    format!("This shell is new. It started in {}.", workspace.root().display())
                }),
            )
        }
        ended => {
            output.push(&session.unread);
            let code = session.end().await?;
            if ended.is_none() {
                return Ok(stopped(&call, output.finish(), LIMIT));
            }
            (code, Some("The shell has exited. The next command gets a new one.".into()))
        }
    };
    let output = output.finish();
    let denial = denial::explain(&workspace, &command, &output, code);
    let mut result = exited(output, code, denial);
    result.content = vec![with_notes(result.text(), note).into()];
    Ok(result)
}

impl Session {
    async fn start(workspace: &Workspace, shell: dsh_core::world::Command) -> Result<Self> {
        let Process { mut stdin, stdout, tree, .. } = workspace.spawn(unattended(shell)).await?;
        // The end of each command is announced there, wherever the command sends its own output.
        stdin.write_all(b"exec 9>&1\n").await?;
        Ok(Self {
            stdin,
            stdout,
            tree,
            confinement: workspace.confinement().cloned(),
            unread: Vec::new(),
        })
    }

    /// The command's exit code, or `None` if the shell has gone.
    async fn run(&mut self, command: &str, token: &str, output: &mut Capture) -> Option<i32> {
        let Self { stdin, stdout, unread, .. } = self;
        // The token is written in two parts, so that `set -x` doesn't show it.
        let line = format!(
            "command eval '{}' </dev/null 9>&-; command printf '%s%s%03d' {token} : $? >&9\n",
            command.replace('\'', r"'\''")
        );
        let (mark, mut buffer) = (format!("{token}:"), vec![0; 64 << 10]);
        let send = async { stdin.write_all(line.as_bytes()).await.and(stdin.flush().await) };
        let receive = async {
            loop {
                let found = memmem::find(unread, mark.as_bytes());
                output.push(
                    unread
                        .drain(..found.unwrap_or(unread.len().saturating_sub(mark.len())))
                        .as_slice(),
                );
                if let Some(code) = found.and_then(|_| unread.get(mark.len()..mark.len() + 3)) {
                    let code = str::from_utf8(code).ok()?.parse().ok();
                    unread.drain(..mark.len() + 3);
                    return code;
                }
                let len = stdout.read(&mut buffer).await.ok().filter(|len| *len > 0)?;
                unread.extend_from_slice(&buffer[..len]);
            }
        };
        join(send, receive).await.1
    }

    async fn end(self) -> std::io::Result<i32> {
        Ok(join(self.tree.wait_or_stop(async {}), Process::drain(self.stdout, |_| {})).await.0?.0)
    }
}
