//! Changes to text that keep its line ends. A model sees none, so `\n` stands for either kind.

use dsh_core::Result;

use super::MAX_BYTES;
use crate::invalid;

fn with_ends(text: &str, crlf: bool) -> String {
    let plain = text.replace("\r\n", "\n");
    if crlf { plain.replace('\n', "\r\n") } else { plain }
}

fn is_mostly_crlf(text: &str) -> bool {
    2 * text.matches("\r\n").count() > text.matches('\n').count()
}

/// `content` with the line ends of the `old` text that it replaces.
pub(super) fn whole(old: &str, content: &str) -> String {
    if is_mostly_crlf(old) { with_ends(content, true) } else { content.into() }
}

/// `text` with `lines` after the line numbered `after`.
pub(super) fn insert(text: &str, after: usize, lines: &str) -> Result<String> {
    let count = text.lines().count();
    if after > count {
        return Err(invalid(format_args!("`insert_line` must be from 0 to {count}.")));
    }
    let (before, rest) = text.split_at(text.split_inclusive('\n').take(after).map(str::len).sum());
    let lines = lines.strip_suffix('\n').unwrap_or(lines).trim_end_matches('\r');
    let new = if before.is_empty() || before.ends_with('\n') {
        format!("{lines}\n")
    } else {
        format!("\n{lines}")
    };
    Ok([before, &with_ends(&new, is_mostly_crlf(text)), rest].concat())
}

/// `text` with `new` in the place of `old`. All that is outside the matches stays byte for byte.
pub(super) fn part(text: &str, old: &str, new: &str, all: bool) -> Result<String> {
    let (plain, old) = (with_ends(text, false), with_ends(old, false));
    let news = [with_ends(new, false), with_ends(new, true)];
    if old == news[0] || old.is_empty() && !text.is_empty() {
        return Err(invalid(
            "The text to replace must not be empty, and the new text must differ from it.",
        ));
    }
    let starts = Vec::from_iter(plain.match_indices(&old).map(|(start, _)| start));
    let (Some(&first), Some(last)) = (starts.first(), plain.rfind(&old)) else {
        return Err(
            "The text to replace is not in the file. It must match exactly, white space included."
                .into(),
        );
    };
    if !all && first != last {
        let line = |at: usize| plain[..at].matches('\n').count() + 1;
        let found = format!(
            "The text to replace is in the file more than once, from line {} to line {}",
            line(first),
            line(last)
        );
        return Err(
            format!("{found}, so nothing was changed. Include more of what surrounds it.").into()
        );
    }
    if starts.len().saturating_mul(new.len()) as u64 > MAX_BYTES {
        return Err(invalid("The file would have more than 16 MiB."));
    }

    // Where each line of `plain` ends, and how many carriage returns `text` has up to there.
    let mut returns = 0;
    let ends = Vec::from_iter(text.match_indices('\n').map(|(at, _)| {
        returns += usize::from(text[..at].ends_with('\r'));
        (at - returns, returns)
    }));
    let line_of = |at: usize| ends.partition_point(|(end, _)| *end < at);
    let returns_before = |line: usize| line.checked_sub(1).map_or(0, |previous| ends[previous].1);
    let (mut changed, mut copied) = (String::with_capacity(text.len()), 0);
    for start in starts {
        let (line, end) = (line_of(start), start + old.len());
        // A last line with no end of its own goes by the one before.
        let model = line.min(ends.len().saturating_sub(1));
        let crlf = ends.get(model).is_some_and(|(_, returns)| *returns > returns_before(model));
        changed.extend([&text[copied..start + returns_before(line)], &news[usize::from(crlf)]]);
        copied = end + returns_before(line_of(end));
    }
    Ok(changed + &text[copied..])
}
