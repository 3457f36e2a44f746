//! Markdown as a tree for the page to build. No HTML passes: what a model writes of it stays text.

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag};
use serde_json::{Value, json};

/// What lies deeper is shown without its markup.
const MAX_DEPTH: usize = 32;

fn link(url: &str) -> Value {
    let is_safe = ["https://", "http://", "mailto:"]
        .iter()
        .any(|scheme| url.get(..scheme.len()).is_some_and(|it| it.eq_ignore_ascii_case(scheme)));
    if is_safe { json!({ "tag": "a", "href": url }) } else { json!({ "tag": "span" }) }
}

fn element(tag: &Tag<'_>) -> Value {
    let name = match tag {
        // An image would be fetched unasked, and its address can carry what the model has read.
        Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => return link(dest_url),
        Tag::CodeBlock(CodeBlockKind::Fenced(info)) => {
            return json!({ "tag": "pre", "language": info.split([' ', ',']).next() });
        }
        Tag::List(Some(start)) => return json!({ "tag": "ol", "start": start }),
        Tag::Heading { level, .. } => return json!({ "tag": level.to_string() }),
        Tag::Paragraph => "p",
        Tag::BlockQuote(_) => "blockquote",
        Tag::CodeBlock(_) | Tag::HtmlBlock => "pre",
        Tag::List(None) => "ul",
        Tag::Item => "li",
        Tag::Table(_) => "table",
        Tag::TableHead | Tag::TableRow => "tr",
        Tag::TableCell => "td",
        Tag::Emphasis => "em",
        Tag::Strong => "strong",
        Tag::Strikethrough => "del",
        _ => "span",
    };
    json!({ "tag": name })
}

/// A list of nodes: each a text, or an object with a `tag` and its `children`.
pub(super) fn tree(text: &str) -> Vec<Value> {
    let (mut open, mut nodes, mut skipped) = (Vec::<(Value, Vec<Value>)>::new(), Vec::new(), 0);
    for event in Parser::new_ext(
        text,
        Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS,
    ) {
        match event {
            Event::Start(_) if open.len() == MAX_DEPTH => skipped += 1,
            Event::End(_) if skipped > 0 => skipped -= 1,
            Event::Start(tag) => {
                open.push((element(&tag), std::mem::take(&mut nodes)));
                nodes.extend(matches!(tag, Tag::Image { .. }).then(|| "Image: ".into()));
            }
            Event::End(_) => {
                let (mut element, siblings) = open.pop().unwrap_or_default();
                element["children"] = std::mem::replace(&mut nodes, siblings).into();
                nodes.push(element);
            }
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
                nodes.push(json!(&*text))
            }
            Event::Code(code) => nodes.push(json!({ "tag": "code", "children": [&*code] })),
            Event::SoftBreak | Event::HardBreak => nodes.push(json!({ "tag": "br" })),
            Event::Rule => nodes.push(json!({ "tag": "hr" })),
            Event::TaskListMarker(done) => nodes.push(if done { "☑ " } else { "☐ " }.into()),
            _ => {}
        }
    }
    nodes
}
