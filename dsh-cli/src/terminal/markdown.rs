//! Styling Markdown as it streams. Every character is kept, so nothing has to wait for what follows it.

use super::{Palette, Style};

#[derive(Default)]
pub(super) struct Markdown {
    /// The start of the present line.
    start: String,
    last: char,
    in_fence: bool,
    in_code: bool,
    in_bold: bool,
}

impl Markdown {
    pub(super) fn push(&mut self, text: &str, palette: Palette) -> String {
        let mut runs = Vec::<(Style, String)>::new();
        for it in text.chars().filter(|it| *it != '\r') {
            let style = self.style_of(it);
            match runs.last_mut() {
                Some((last, run)) if *last == style => run.push(it),
                _ => runs.push((style, it.into())),
            }
        }
        runs.iter().map(|(style, run)| palette.paint(*style, run)).collect()
    }

    fn style_of(&mut self, it: char) -> Style {
        let last = std::mem::replace(&mut self.last, it);
        if it == '\n' {
            *self =
                Self { in_fence: self.in_fence ^ self.start.starts_with("```"), ..Self::default() };
            return Style::Plain;
        }
        if self.start.len() < 8 && !(self.start.is_empty() && it == ' ') {
            self.start.push(it);
        }
        match it {
            _ if self.start.starts_with("```") => Style::Dim,
            '`' => {
                self.in_code ^= !self.in_fence;
                Style::Dim
            }
            _ if self.in_fence || self.in_code => Style::Cyan,
            '*' => {
                self.in_bold ^= last == '*';
                Style::Dim
            }
            _ if self.in_bold || self.start.starts_with('#') => Style::Bold,
            _ => Style::Plain,
        }
    }
}
