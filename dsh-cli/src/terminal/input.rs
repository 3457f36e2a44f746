//! Reading what a person types.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::termios::{InputModes, LocalModes, OptionalActions, QueueSelector, Termios};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::exit::Exit;

const PROMPT: &str = "> ";
const CLEAR_LINE: &str = "\r\x1b[K";
/// Bracketed paste.
const PASTE_ON: &str = "\x1b[?2004h";
const PASTE_OFF: &str = "\x1b[?2004l";

pub(crate) enum Line {
    Text(String),
    Interrupted,
    End,
}

/// Line editing, with a history that lasts.
pub(crate) struct Editor {
    /// A thread has it while it reads.
    inner: Option<DefaultEditor>,
    history: PathBuf,
    /// The terminal's modes at the start. The program may end while that thread has changed them.
    modes: Termios,
}

impl Drop for Editor {
    fn drop(&mut self) {
        self.restore();
        if self.inner.is_none() {
            show("\n");
        }
    }
}

/// Whether the terminal edits the line itself.
fn is_dumb() -> bool {
    std::env::var("TERM").is_ok_and(|it| ["dumb", "cons25", "emacs"].contains(&&*it.to_lowercase()))
}

fn has_input(within: Timespec) -> bool {
    rustix::event::poll(&mut [PollFd::new(&io::stdin(), PollFlags::IN)], Some(&within)) == Ok(1)
}

fn show(text: &str) {
    let mut output = io::stdout();
    output.write_all(text.as_bytes()).and_then(|()| output.flush()).ok();
}

impl Editor {
    pub(crate) fn new(history: PathBuf) -> Result<Self, Exit> {
        let config =
            rustyline::Config::builder().max_history_size(1000).map_err(Exit::failed)?.build();
        let mut inner = DefaultEditor::with_config(config).map_err(Exit::failed)?;
        // At first there is none.
        inner.load_history(&history).ok();
        Ok(Self {
            inner: Some(inner),
            history,
            modes: rustix::termios::tcgetattr(io::stdin()).map_err(Exit::failed)?,
        })
    }

    /// Shows the prompt until a key is pressed, for `prompt` to read, or `other` is done. The editor itself can't be
    /// interrupted.
    pub(crate) async fn idle<T>(
        &mut self,
        other: impl Future<Output = T>,
    ) -> Result<Option<T>, Exit> {
        if is_dumb() {
            return Ok(None);
        }
        let mut raw = self.modes.clone();
        raw.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        raw.input_modes -= InputModes::ICRNL;
        rustix::termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)
            .map_err(Exit::failed)?;
        let wait = || has_input(Timespec { tv_sec: 1, tv_nsec: 0 });
        let key = async { while let Ok(false) = tokio::task::spawn_blocking(wait).await {} };
        show(&format!("{PASTE_ON}{PROMPT}"));
        let done = tokio::select! {
            () = key => None,
            done = other => Some(done),
        };
        show(CLEAR_LINE);
        if done.is_some() {
            self.restore();
        }
        Ok(done)
    }

    fn restore(&self) {
        rustix::termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.modes).ok();
        if !is_dumb() {
            show(PASTE_OFF);
        }
    }

    pub(crate) async fn prompt(&mut self) -> Result<Line, Exit> {
        let line = self.read(PROMPT).await?;
        self.restore();
        if let (Line::Text(text), Some(inner)) = (&line, &mut self.inner) {
            inner.add_history_entry(text).and_then(|_| inner.append_history(&self.history)).ok();
        }
        Ok(line)
    }

    /// What was typed before the question was shown is no answer to it.
    pub(crate) async fn answer(&mut self, question: &'static str) -> Result<Line, Exit> {
        rustix::termios::tcflush(io::stdin(), QueueSelector::IFlush).ok();
        self.read(question).await
    }

    async fn read(&mut self, prompt: &'static str) -> Result<Line, Exit> {
        let Some(mut inner) = self.inner.take() else { return Ok(Line::End) };
        let read = tokio::task::spawn_blocking(move || (inner.readline(prompt), inner));
        let (line, inner) = read.await.map_err(Exit::failed)?;
        self.inner = Some(inner);
        match line {
            Ok(text) => Ok(Line::Text(text)),
            Err(ReadlineError::Interrupted) => Ok(Line::Interrupted),
            Err(ReadlineError::Eof) => Ok(Line::End),
            Err(error) => Err(Exit::failed(error)),
        }
    }
}

/// The lines that are typed while a turn runs, and the terminal edits them itself. It never blocks in a read, which
/// would take a line that is meant for the editor.
pub(crate) struct TypeAhead(tokio::time::Interval);

impl TypeAhead {
    pub(crate) fn new() -> Self {
        Self(tokio::time::interval(Duration::from_millis(50)))
    }

    pub(crate) async fn line(&mut self) -> String {
        loop {
            self.0.tick().await;
            let (input, mut buffer) = (io::stdin(), [0; 4096]);
            if has_input(Timespec::default())
                && let Ok(len) = rustix::io::read(&input, &mut buffer)
                && let line = String::from_utf8_lossy(&buffer[..len]).trim()
                && !line.is_empty()
            {
                return line.into();
            }
        }
    }
}
