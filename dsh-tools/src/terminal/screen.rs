//! What a terminal shows and has shown, as plain lines.

use std::collections::VecDeque;
use std::num::NonZeroU16;

use vt100::capture::{BasicFormattedCaptureState, RowContents, basic_formatted_to_plain};

pub(super) const ROWS: NonZeroU16 = NonZeroU16::new(40).unwrap();
pub(super) const COLUMNS: NonZeroU16 = NonZeroU16::new(160).unwrap();
const MAX_LINES: usize = 10_000;
const MAX_LINE_BYTES: usize = 2000;

pub(super) struct Screen {
    parser: vt100::Parser<History>,
    /// How many bytes it has been given.
    pub(super) fed: u64,
}

#[derive(Default)]
struct History {
    /// Those that have scrolled off the screen.
    lines: VecDeque<String>,
    dropped: usize,
    capture: BasicFormattedCaptureState,
    /// How often the shell has prompted, and the exit code that it had the last time.
    prompts: (u64, Option<i32>),
}

/// What had been shown at one moment.
#[derive(Clone, Default)]
pub(super) struct Moment {
    /// The number of the first line that could still change, and the lines from there.
    from: usize,
    lines: Vec<String>,
    prompts: u64,
}

impl vt100::Callbacks for History {
    fn unhandled_osc(&mut self, _: &mut vt100::Screen, parameters: &[&[u8]]) {
        if let [b"133", b"D", code] = parameters {
            self.prompts =
                (self.prompts.0 + 1, str::from_utf8(code).ok().and_then(|code| code.parse().ok()));
        }
    }

    fn on_scroll(&mut self, row: RowContents<'_>, alternate_screen: bool) {
        let mut formatted = String::new();
        if alternate_screen || row.write_formatted_basic(&mut formatted, &mut self.capture).is_err()
        {
            return;
        }
        // A row that doesn't go on from the last begins with a line end.
        if formatted.starts_with('\n') || self.lines.is_empty() {
            self.lines.push_back(String::new());
        }
        if let Some(line) = self.lines.back_mut().filter(|line| line.len() < MAX_LINE_BYTES) {
            line.extend(basic_formatted_to_plain(formatted.trim_start_matches('\n')));
            line.extend((line.len() >= MAX_LINE_BYTES).then_some("… [the line goes on]"));
        }
        if self.lines.len() > MAX_LINES {
            self.lines.pop_front();
            self.dropped += 1;
        }
    }
}

impl Screen {
    pub(super) fn new() -> Self {
        Self {
            parser: vt100::Parser::new_with_callbacks(ROWS, COLUMNS, 0, History::default()),
            fed: 0,
        }
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) {
        self.parser.process(bytes);
        self.fed += bytes.len() as u64;
    }

    /// The lines that are kept, from the one numbered `from`.
    pub(super) fn lines(&self, from: usize) -> Vec<String> {
        let History { lines, dropped, .. } = self.parser.callbacks();
        let (earlier, shown) =
            (lines.iter().skip(from.saturating_sub(*dropped)), self.parser.screen().contents());
        earlier
            .map(String::as_str)
            .chain(shown.lines())
            .map(|line| line.trim_end().into())
            .collect()
    }

    pub(super) fn now(&self) -> Moment {
        let History { lines, dropped, prompts, .. } = self.parser.callbacks();
        let from = dropped + lines.len().saturating_sub(1);
        Moment { from, lines: self.lines(from), prompts: prompts.0 }
    }

    /// The lines from the first that has changed. Of a full-screen program, it is the whole screen.
    pub(super) fn since(&self, then: &Moment) -> String {
        if self.is_full_screen() {
            return self.parser.screen().contents();
        }
        let (lines, lost) =
            (self.lines(then.from), self.parser.callbacks().dropped.saturating_sub(then.from));
        if lost > 0 {
            return format!("[{lost} lines are no longer kept]\n{}", lines.join("\n"));
        }
        lines[lines.iter().zip(&then.lines).take_while(|(now, then)| now == then).count()..]
            .join("\n")
    }

    pub(super) fn is_full_screen(&self) -> bool {
        self.parser.screen().alternate_screen()
    }

    fn before_cursor(&self) -> String {
        let (row, column) = self.parser.screen().cursor_position();
        self.parser.screen().contents_between(row, 0, row, column)
    }

    /// The last command's exit code, if the shell has prompted since `then` and has nothing more to read.
    pub(super) fn prompted_since(&self, then: &Moment) -> Option<i32> {
        let (count, code) = self.parser.callbacks().prompts;
        code.filter(|_| count > then.prompts && self.before_cursor().trim_end().ends_with('$'))
    }

    /// Whether the cursor stands after what looks like another program's prompt.
    pub(super) fn seems_to_ask(&self) -> bool {
        self.before_cursor().trim_end().ends_with(['>', ':', '?', '$', '#', ']', ')'])
    }
}
