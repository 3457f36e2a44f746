//! Showing a run to a person.

use std::io::{self, Write};

use dsh_core::RunEvent;
use dsh_core::session::event::{Ask, InnerResult, ToolOutcome};
use dsh_core::session::{Block, ErrorCode, ToolCall, Usage};
use serde_json::Value;

use super::markdown::Markdown;
use super::{Palette, Style, inert, options};

const RESULT_LINES: usize = 6;
const DIFF_LINES: usize = 60;
/// A program may make thousands of calls. Past this many, only their diffs are shown.
const INNER_CALLS: usize = 30;

pub(crate) struct Display {
    /// Otherwise it shows only tool calls and retries, on stderr.
    is_chat: bool,
    palette: Palette,
    markdown: Markdown,
    at_line_start: bool,
    is_reasoning: bool,
    follows_call: bool,
    inner_calls: usize,
}

impl Display {
    pub(crate) fn chat() -> Self {
        Self { is_chat: true, palette: Palette::of(&io::stdout()), ..Self::progress() }
    }

    pub(crate) fn progress() -> Self {
        let (palette, markdown) = (Palette::of(&io::stderr()), Markdown::default());
        Self {
            is_chat: false,
            palette,
            markdown,
            at_line_start: true,
            is_reasoning: false,
            follows_call: false,
            inner_calls: 0,
        }
    }

    pub(crate) fn show(&mut self, event: &RunEvent) {
        match event {
            RunEvent::Text { text } | RunEvent::Reasoning { text }
                if self.is_chat && !text.is_empty() =>
            {
                if std::mem::take(&mut self.follows_call) {
                    self.write("\n");
                }
                let is_reasoning = matches!(event, RunEvent::Reasoning { .. });
                if std::mem::replace(&mut self.is_reasoning, is_reasoning) != is_reasoning {
                    self.end_line();
                }
                let painted = match is_reasoning {
                    true => self.palette.paint(Style::Dim, text),
                    false => self.markdown.push(text, self.palette),
                };
                self.write(&painted);
                self.at_line_start = text.ends_with('\n');
            }
            RunEvent::Step(_) | RunEvent::Finished(_) => self.end_line(),
            RunEvent::Retracted { failure } if failure.code != ErrorCode::Cancelled => {
                self.line(Style::Yellow, &format!("! The request failed: {failure}"))
            }
            RunEvent::ToolCall(call) => {
                (self.follows_call, self.inner_calls) = (true, 0);
                self.line(Style::Bold, &format!("● {}", summary(call)));
            }
            RunEvent::InnerCall(inner) => {
                self.inner_calls += 1;
                match self.inner_calls {
                    ..=INNER_CALLS => {
                        self.line(Style::Dim, &format!("  ↳ {}", summary(&inner.dispatch.call)))
                    }
                    count if count == INNER_CALLS + 1 => self.line(Style::Dim, "  ↳ … and more"),
                    _ => {}
                }
            }
            RunEvent::ToolResult { meta, .. }
            | RunEvent::InnerResult(InnerResult { outcome: ToolOutcome { meta, .. }, .. })
                if let Some(diff) = meta["diff"].as_str() =>
            {
                self.excerpt(diff.lines().skip(2), DIFF_LINES, |line| match line.chars().next() {
                    Some('+') => Style::Green,
                    Some('-') => Style::Red,
                    _ => Style::Dim,
                });
            }
            RunEvent::InnerResult(it)
                if it.outcome.error.is_some() && self.inner_calls <= INNER_CALLS =>
            {
                self.line(
                    Style::Red,
                    &format!("    {}", cut(&Block::join_text(&it.outcome.content))),
                );
            }
            RunEvent::ToolResult { meta, .. } if let Some(text) = meta["display"].as_str() => {
                self.excerpt(text.lines(), DIFF_LINES, |_| Style::Plain);
            }
            RunEvent::ToolProgress(progress) => {
                self.line(Style::Dim, &format!("  {}", cut(&progress.text)))
            }
            RunEvent::ToolResult { result, .. } => {
                let style = if result.is_error { Style::Red } else { Style::Dim };
                self.excerpt(result.text().lines(), RESULT_LINES, |_| style);
            }
            _ => {}
        }
    }

    /// Nothing of it is left out, since all of it is what gets approved.
    pub(crate) fn ask(&mut self, ask: &Ask) {
        let Some(call) = ask.to_approve() else {
            self.line(Style::Yellow, &format!("? {}", ask.text));
            return self.write(&inert(&options(ask)));
        };
        self.line(Style::Yellow, &format!("? {}: {}", call.name, ask.text));
        let arguments = serde_json::from_str::<Value>(&call.arguments).unwrap_or_default();
        for (name, value) in arguments.as_object().into_iter().flatten() {
            let value = value.as_str().map_or_else(|| value.to_string(), String::from);
            let style = match name.as_str() {
                "old_string" | "old_str" => Style::Red,
                "new_string" | "new_str" => Style::Green,
                _ => Style::Plain,
            };
            self.line(style, &format!("  {name}: {value}").replace('\n', "\n  │ "));
        }
    }

    pub(crate) fn say(&mut self, text: &str) {
        self.line(Style::Plain, text);
    }

    pub(crate) fn aside(&mut self, text: &str) {
        self.line(Style::Dim, text);
    }

    pub(crate) fn error(&mut self, text: &str) {
        self.line(Style::Red, text);
    }

    fn excerpt<'a>(
        &mut self,
        mut lines: impl Iterator<Item = &'a str>,
        most: usize,
        style: impl Fn(&str) -> Style,
    ) {
        for line in lines.by_ref().take(most) {
            self.line(style(line), &format!("  {}", cut(line)));
        }
        if let more @ 1.. = lines.count() {
            self.line(Style::Dim, &format!("  … and {more} more"));
        }
    }

    fn line(&mut self, style: Style, text: &str) {
        self.end_line();
        self.write(&(self.palette.paint(style, text) + "\n"));
    }

    fn end_line(&mut self) {
        self.markdown = Markdown::default();
        if !std::mem::replace(&mut self.at_line_start, true) {
            self.write("\n");
        }
    }

    fn write(&self, text: &str) {
        let mut stream: Box<dyn Write> =
            if self.is_chat { Box::new(io::stdout()) } else { Box::new(io::stderr()) };
        stream.write_all(text.as_bytes()).and_then(|()| stream.flush()).ok();
    }
}

fn cut(text: &str) -> String {
    let start = format!("{:.160}", text.lines().next().unwrap_or_default());
    if start.len() < text.trim_end().len() { start + "…" } else { start }
}

fn summary(call: &ToolCall) -> String {
    let arguments = serde_json::from_str::<Value>(&call.arguments).unwrap_or_default();
    let telling = [
        "command",
        "pattern",
        "file_path",
        "path",
        "url",
        "query",
        "name",
        "description",
        "objective",
        "prompt",
        "subagent_id",
        "action",
        "pluginId",
        "code",
    ]
    .into_iter()
    .find_map(|name| arguments[name].as_str())
    .or(arguments["meta"]["name"].as_str());
    // These are shown in full next.
    let is_shown = ["todos", "questions", "plan"].iter().any(|name| !arguments[name].is_null());
    format!(
        "{:.100} {}",
        call.name,
        cut(telling.unwrap_or(if is_shown { "" } else { &call.arguments }))
    )
}

/// Such as "1200 tokens in (800 cached), 30 out, $0.0004".
pub(crate) fn figures(usage: &Usage) -> String {
    let Some(all) = usage.input_tokens else { return "no count of tokens".into() };
    let cached = usage.cache_read_tokens.unwrap_or(0);
    let cached = if cached > 0 { format!(" ({cached} cached)") } else { String::new() };
    let cost = usage.cost.map(|cost| format!(", ${:.4}", f64::from(cost))).unwrap_or_default();
    format!("{all} tokens in{cached}, {} out{cost}", usage.output_tokens.unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cached_tokens_are_a_part_of_the_input() {
        let mut usage = Usage::new(1200, 30);
        (usage.cache_read_tokens, usage.cache_write_tokens) = (Some(800), Some(100));
        assert_eq!(figures(&usage), "1200 tokens in (800 cached), 30 out");
    }
}
