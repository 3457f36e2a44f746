//! Terminals that stay open between calls, for programs that are interactive.

mod screen;
mod session;

use std::collections::BTreeMap;
use std::sync::Arc;

use dsh_core::agent::PerAgent;
use dsh_core::jobs::Jobs;
use dsh_core::prelude::*;
use dsh_core::session::Log;
use dsh_core::tool::Tools;
use dsh_core::world::Signal;
use parking_lot::Mutex;
use serde::Deserialize;
use session::{Terminal, Until};

use crate::approval::{Uses, own_mode, unapproved};
use crate::shell::World;
use crate::{counted, invalid, register};

const MAX_OPEN: usize = 8;

type ById = BTreeMap<String, Arc<Terminal>>;

#[derive(Clone)]
struct Terminals(PerAgent<(Context, Mutex<ById>)>);

#[derive(Deserialize, JsonSchema)]
#[allow(dead_code, reason = "there is one type")]
struct Open {
    /// `shell`.
    r#type: Option<String>,
    /// What it is for.
    name: Option<String>,
    /// Its folder. The default is the workspace.
    cwd: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct Send {
    #[serde(rename = "sessionId")]
    id: String,
    /// What to type. It may be empty, to wait for more output.
    text: String,
    /// Press Enter after it. That is the default, unless it is empty.
    submit: Option<bool>,
    /// Return at once, with the id of a job that ends at the shell's next prompt.
    run_in_background: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct Read {
    #[serde(rename = "sessionId")]
    id: String,
    /// How many of the newest lines to pass over.
    offset: Option<usize>,
    /// How many lines to return. The default is 200.
    count: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
struct Interrupt {
    #[serde(rename = "sessionId")]
    id: String,
    signal: Signal,
}

#[derive(Deserialize, JsonSchema)]
struct Close {
    #[serde(rename = "sessionId")]
    id: String,
}

/// Plugin: the tools `terminal_open`, `_send`, `_read`, `_signal`, `_close` and `_list`. An agent has up to eight
/// terminals, which no other sees. They end with it.
pub async fn terminal_tools(ctx: Context, tools: Inject<Tools>) -> Result<()> {
    let terminals = Terminals(PerAgent::new(&ctx, "terminals"));
    macro_rules! tool {
        ($name:literal, $method:ident($($parameter:ident: $kind:ty),*), $description:literal) => {{
            let own = terminals.clone();
            Tool::new($name, $description, move |$($parameter: $kind),*| own.$method($($parameter),*))
        }};
    }
    let open = tool!("terminal_open", open(it: Open, call: Call, world: World),
        "Opens a terminal with a shell, in the sandbox. Use it for interactive programs; otherwise use `bash`.");
    let send = tool!("terminal_send", send(it: Send, call: Call, jobs: Inject<Jobs>),
        "Types in a terminal, and returns what it shows until it prompts, waits for input, or is silent.");
    let read = tool!("terminal_read", read(it: Read, agent: LocalAgent), "Reads a terminal's last 10,000 lines.");
    let signal = tool!("terminal_signal", signal(it: Interrupt, agent: LocalAgent),
        "Signals the program in the foreground of a terminal.");
    let close = tool!("terminal_close", close(it: Close, agent: LocalAgent), "Closes a terminal, and ends all that runs in it.");
    let list = tool!("terminal_list", list(it: NoArgs, agent: LocalAgent), "Lists your terminals.");
    let send = send.policy(move |call: Call| async move {
        let terminal =
            terminals.get(call.agent(), call.arguments()["sessionId"].as_str().unwrap_or_default());
        Ok(match terminal {
            Ok(it) if it.mode > own_mode(call.agent())? => {
                Verdict::ask(format!("that terminal runs as `{}`", it.mode))
            }
            _ => Verdict::Allow,
        })
    });
    register(
        &ctx,
        &tools,
        [Uses::Commands.guard(open), send, read.read_only(), signal, close, list.read_only()],
    )
}

impl Terminals {
    fn get(&self, agent: &LocalAgent, id: &str) -> Result<Arc<Terminal>> {
        let found = self.0.get(agent).and_then(|own| own.1.lock().get(id).cloned());
        found.ok_or_else(|| invalid("There is no such terminal. Terminals end when their agent is closed, or its process is."))
    }

    async fn open(self, arguments: Open, call: Call, World(shell): World) -> Result<String> {
        let workspace = Uses::Commands.workspace(&call).await?;
        let own = self.0.get_or_insert_with(call.agent(), |ctx| (ctx.clone(), Mutex::default()))?;
        if own.1.lock().len() >= MAX_OPEN {
            return Err(format!("{MAX_OPEN} terminals are open already; close one first.").into());
        }
        let mut shell = shell.session();
        shell.cwd = arguments.cwd.filter(|folder| !folder.is_empty()).map(Into::into);
        let open = Terminal::open(&own.0, &workspace, shell, arguments.name.unwrap_or_default());
        let terminal = call
            .cancellation()
            .until_cancelled(open)
            .await
            .ok_or("The terminal was not opened.")??;
        // No earlier terminal of the session has this number, in any process.
        let id = format!("terminal-{}", call.agent().session().read(Log::len));
        own.1.lock().insert(id.clone(), Arc::new(terminal));
        Ok(format!("Opened {id}."))
    }

    async fn send(self, arguments: Send, call: Call, jobs: Inject<Jobs>) -> Result<String> {
        let (terminal, Send { text, submit, .. }) =
            (self.get(call.agent(), &arguments.id)?, &arguments);
        if terminal.mode > own_mode(call.agent())? && !call.is_approved() {
            return Err(unapproved());
        }
        let typed =
            [text.as_str(), if submit.unwrap_or(!text.is_empty()) { "\r" } else { "" }].concat();
        if arguments.run_in_background == Some(true) {
            let scope = terminal.scope.clone();
            let id = jobs.start(&scope, call.agent(), text, move |job| async move {
                job.write(
                    exchange(&terminal, &typed, Until::Prompt, job.cancellation())
                        .await?
                        .as_bytes(),
                );
                Ok("done".into())
            })?;
            return Ok(format!(
                "Started {id}. job_output has its output once it ends, and terminal_read has it meanwhile."
            ));
        }
        exchange(&terminal, &typed, Until::Pause, call.cancellation()).await
    }

    async fn read(self, arguments: Read, agent: LocalAgent) -> Result<String> {
        let lines = self.get(&agent, &arguments.id)?.shown.lock().screen.lines(0);
        let end = lines.len().saturating_sub(arguments.offset.unwrap_or(0));
        let start = end.saturating_sub(arguments.count.unwrap_or(200));
        let earlier = if start > 0 {
            format!("[{} before these]\n", counted(start, "line"))
        } else {
            String::new()
        };
        Ok(earlier + &lines[start..end].join("\n"))
    }

    async fn signal(self, arguments: Interrupt, agent: LocalAgent) -> Result<String> {
        let terminal = self.get(&agent, &arguments.id)?;
        let before = terminal.now();
        terminal.tree.signal(arguments.signal).await?;
        Ok(terminal.wait(&before, Until::Pause).await)
    }

    async fn close(self, arguments: Close, agent: LocalAgent) -> Result<String> {
        let terminal = self.get(&agent, &arguments.id)?;
        self.0.get(&agent).map(|own| own.1.lock().remove(&arguments.id));
        terminal.shown.lock().ending.get_or_insert("the terminal was closed".into());
        terminal.scope.dispose().await?;
        Ok(format!("Closed {}.", arguments.id))
    }

    async fn list(self, _: NoArgs, agent: LocalAgent) -> Result<String> {
        let all = self.0.get(&agent).map(|own| own.1.lock().clone()).unwrap_or_default();
        let line = |(id, terminal): (&String, &Arc<Terminal>)| {
            format!(
                "{id} {:?}: {}\n",
                terminal.name,
                terminal.shown.lock().ending.as_deref().unwrap_or("open")
            )
        };
        Ok(if all.is_empty() {
            "There are no terminals.".into()
        } else {
            all.iter().map(line).collect()
        })
    }
}

/// A cancel interrupts what runs in the foreground, as Ctrl-C would.
async fn exchange(
    terminal: &Terminal,
    typed: &str,
    until: Until,
    cancel: &cordis::CancelToken,
) -> Result<String> {
    let exchange = async { Ok(terminal.wait(&terminal.type_in(typed).await?, until).await) };
    match cancel.until_cancelled(exchange).await {
        Some(shown) => shown,
        None => {
            terminal.tree.signal(Signal::Interrupt).await?;
            Ok("[The call was cancelled, and the terminal's program interrupted.]".into())
        }
    }
}
