//! One terminal, with a shell on it.

use std::sync::Arc;
use std::time::Duration;

use dsh_core::cordis::{Runtime, Scope};
use dsh_core::prelude::*;
use dsh_core::sandbox::{Mode, Workspace};
use dsh_core::world::{Command, Input, Process, Streams, Tree};
use futures_util::AsyncWriteExt;
use futures_util::future::join;
use parking_lot::Mutex;

use super::screen::{COLUMNS, Moment, ROWS, Screen};
use crate::shell::UNATTENDED;

/// Makes the shell mark each prompt with the last exit code, keep no history file, and clear what this leaves.
const SET_UP: &str = concat!(
    r#" _m=$(printf '\033]133;D;$?\007'); [ -z "$BASH" ] || _m="\[$_m\]"; PS1="$_m\$ "; "#,
    r#"[ -z "$BASH" ] || bind 'set disable-completion on'; "#,
    r#"unset HISTFILE PROMPT_COMMAND _m; printf '\033[H\033[2J'"#,
    "\n"
);

const POLL: Duration = Duration::from_millis(20);
const QUIET_AFTER_QUESTION: Duration = Duration::from_millis(500);
const QUIET: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Terminal {
    pub(super) name: String,
    pub(super) mode: Mode,
    pub(super) tree: Arc<Tree>,
    pub(super) shown: Arc<Mutex<Shown>>,
    pub(super) scope: Scope,
    input: async_lock::Mutex<Input>,
}

pub(super) struct Shown {
    pub(super) screen: Screen,
    /// Up to where the model has been told.
    told: Moment,
    /// How its shell ended.
    pub(super) ending: Option<String>,
}

/// How long to wait for what a terminal prints.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Until {
    Prompt,
    /// Or until it seems to wait for input, is silent, or has taken long.
    Pause,
}

impl Terminal {
    pub(super) async fn open(
        ctx: &Context,
        workspace: &Workspace,
        shell: Command,
        name: String,
    ) -> Result<Self> {
        let variables = UNATTENDED.into_iter().chain([("TERM", "xterm")]);
        let shell = variables.fold(shell, |shell, (name, value)| shell.env(name, value));
        let streams = Streams::Terminal { rows: ROWS.get(), columns: COLUMNS.get() };
        let Process { stdin, stdout, tree, .. } = workspace.spawn(shell.streams(streams)).await?;
        let shown = Arc::new(Mutex::new(Shown {
            screen: Screen::new(),
            told: Moment::default(),
            ending: None,
        }));
        let (scope, tree) = (ctx.scope("terminal")?, Arc::new(tree));

        let (own, ended) = (shown.clone(), tree.wait());
        scope.spawn(async move {
            let (code, ()) =
                join(ended, Process::drain(stdout, |bytes| own.lock().screen.feed(bytes))).await;
            own.lock().ending = Some(code.map_or_else(
                |error| error.to_string(),
                |code| format!("the shell exited with code {code}"),
            ));
        });
        let own = tree.clone();
        scope.defer(move || async move { drop(own.wait_or_stop(async {}).await) });

        let terminal =
            Self { name, mode: workspace.mode(), tree, shown, scope, input: stdin.into() };
        let start = terminal.type_in(SET_UP).await?;
        match terminal.runtime().timeout(PATIENCE, terminal.wait(&start, Until::Prompt)).await {
            Some(_) if terminal.shown.lock().ending.is_none() => Ok(terminal),
            said => {
                Err(format!("The terminal's shell did not start. {}", said.unwrap_or_default())
                    .into())
            }
        }
    }

    fn runtime(&self) -> &Arc<dyn Runtime> {
        self.scope.runtime()
    }

    pub(super) fn now(&self) -> Moment {
        self.shown.lock().screen.now()
    }

    /// Returns the moment before.
    pub(super) async fn type_in(&self, text: &str) -> Result<Moment> {
        if let Some(ending) = &self.shown.lock().ending {
            return Err(format!("Nothing was typed, since {ending}. Open another terminal.").into());
        }
        let (before, mut input) = (self.now(), self.input.lock().await);
        let typed = async { input.write_all(text.as_bytes()).await.and(input.flush().await) };
        self.runtime()
            .timeout(PATIENCE, typed)
            .await
            .ok_or("The terminal takes no more input; only a part was typed.")??;
        Ok(before)
    }

    /// Returns what the model has not been told yet, and why the wait ended.
    pub(super) async fn wait(&self, since: &Moment, until: Until) -> String {
        let (runtime, start) = (self.runtime(), self.runtime().elapsed());
        let (mut fed, mut changed) = (u64::MAX, start);
        loop {
            runtime.sleep(POLL).await;
            let (now, mut shown) = (runtime.elapsed(), self.shown.lock());
            if std::mem::replace(&mut fed, shown.screen.fed) != fed {
                changed = now;
            }
            let (screen, quiet) = (&shown.screen, now - changed);
            let why = match (&shown.ending, screen.prompted_since(since)) {
                (Some(ending), _) => ending.clone(),
                (_, Some(code)) if quiet >= 2 * POLL => format!("at the prompt; exit code: {code}"),
                _ if until == Until::Prompt => continue,
                _ if quiet >= QUIET_AFTER_QUESTION
                    && (screen.seems_to_ask() || screen.is_full_screen()) =>
                {
                    "it seems to wait for input".into()
                }
                _ if quiet >= QUIET => "silent for 3 s; it may still be running".into(),
                _ if now - start >= PATIENCE => "still running after 30 s".into(),
                _ => continue,
            };
            let news = screen.since(&shown.told);
            shown.told = shown.screen.now();
            return format!("{news}{}[{why}]", if news.is_empty() { "" } else { "\n" });
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.scope.dispose();
    }
}
