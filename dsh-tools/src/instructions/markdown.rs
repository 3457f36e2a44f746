//! What an instruction file says, and which files it takes in.

use pulldown_cmark::{Event, Parser, Tag, TagEnd, TextMergeWithOffset};

const MAX_IMPORTS: usize = 100;

/// Its text without the comments that are meant for people, and the path of each `@path` outside code.
pub(super) fn read(text: &str) -> (String, Vec<String>) {
    // As git checks out a link where it can make none.
    if ["AGENTS.md", "CLAUDE.md"].contains(&text.trim()) {
        return (String::new(), vec![text.trim().into()]);
    }
    let (mut kept, mut from, mut imports, mut in_code) = (String::new(), 0, Vec::new(), false);
    for (event, range) in TextMergeWithOffset::new(Parser::new(text).into_offset_iter()) {
        match event {
            Event::Start(Tag::CodeBlock(_)) => in_code = true,
            Event::End(TagEnd::CodeBlock) => in_code = false,
            Event::Start(Tag::HtmlBlock)
                if text[range.clone()].trim_start().starts_with("<!--") =>
            {
                if let Some(end) = text[range.clone()].find("-->") {
                    kept += &text[from..range.start];
                    from = range.start + end + "-->".len();
                }
            }
            Event::Text(words) if !in_code && words.contains('@') => {
                let words = words.replace("\\ ", "\0");
                let paths = words
                    .split_whitespace()
                    .filter_map(|word| word.strip_prefix('@')?.split('#').next());
                let paths = paths.map(|path| {
                    path.trim_end_matches(['.', ',', ';', ':', ')']).replace('\0', " ")
                });
                imports.extend(paths.filter(|path| !path.is_empty()));
            }
            _ => {}
        }
    }
    imports.truncate(MAX_IMPORTS);
    (kept + &text[from..], imports)
}
