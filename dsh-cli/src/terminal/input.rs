//! Reading what a person types.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::termios::{OptionalActions, QueueSelector, Termios};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::exit::Exit;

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
        rustix::termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.modes).ok();
        if self.inner.is_none() {
            // The end of bracketed paste.
            io::Write::write_all(&mut io::stdout(), b"\x1b[?2004l\n").ok();
        }
    }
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

    pub(crate) async fn prompt(&mut self) -> Result<Line, Exit> {
        let line = self.read("> ").await?;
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
            let ready = rustix::event::poll(
                &mut [PollFd::new(&input, PollFlags::IN)],
                Some(&Timespec::default()),
            );
            if ready == Ok(1)
                && let Ok(len) = rustix::io::read(&input, &mut buffer)
                && let line = String::from_utf8_lossy(&buffer[..len]).trim()
                && !line.is_empty()
            {
                return line.into();
            }
        }
    }
}
