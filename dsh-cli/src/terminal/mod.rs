//! Writing to a terminal or a pipe. Whatever a model, a tool or a file has said stays text.

mod choices;
mod display;
mod input;
mod markdown;

use std::io::{self, IsTerminal, Write};

pub(crate) use choices::{chosen, options};
pub(crate) use display::{Display, figures};
pub(crate) use input::{Editor, Line, TypeAhead};

use crate::exit::Exit;

/// Each character that a terminal would obey, or that reorders a line, becomes one that it shows.
pub(crate) fn inert(text: &str) -> String {
    let shown = |it: char| match it {
        '\n' | '\t' => it,
        '\0'..='\x1f' => char::from_u32(0x2400 + u32::from(it)).unwrap_or('\u{fffd}'),
        '\x7f'..='\u{9f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => '\u{fffd}',
        _ => it,
    };
    text.replace("\r\n", "\n").chars().map(shown).collect()
}

/// A line of the program's output. A pipe gets it unchanged.
pub(crate) fn print(line: &str) -> Result<(), Exit> {
    let mut output = io::stdout().lock();
    let written = if output.is_terminal() {
        writeln!(output, "{}", inert(line))
    } else {
        writeln!(output, "{line}")
    };
    written.and_then(|()| output.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Exit::failed(""),
        _ => Exit::failed(format_args!("the output can't be written: {error}")),
    })
}

/// A line beside the output. If no one reads those, the work goes on.
pub(crate) fn note(line: &str) {
    writeln!(io::stderr(), "{}", inert(line)).ok();
}

#[derive(Clone, Copy, PartialEq)]
enum Style {
    Plain = 0,
    Bold = 1,
    Dim = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

/// Whether styles are shown.
#[derive(Clone, Copy)]
struct Palette(bool);

impl Palette {
    fn of(stream: &impl IsTerminal) -> Self {
        let refused = std::env::var_os("NO_COLOR").is_some_and(|it| !it.is_empty());
        Self(
            stream.is_terminal()
                && !refused
                && std::env::var_os("TERM").is_none_or(|it| it != "dumb"),
        )
    }

    fn paint(self, style: Style, text: &str) -> String {
        match self.0 && style != Style::Plain && !text.is_empty() {
            true => format!("\x1b[{}m{}\x1b[0m", style as u8, inert(text)),
            false => inert(text),
        }
    }
}
