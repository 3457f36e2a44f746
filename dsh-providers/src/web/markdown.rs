//! HTML as Markdown, in bounded time and memory.

use std::borrow::Cow;
use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use htmd::HtmlToMarkdown;
use htmd::element_handler::{Element, HandlerResult, Handlers};
use htmd::options::{NestingDepthLimit, Options};
use html5ever::interface::{ElementFlags, NodeOrText, QuirksMode, TreeSink};
use html5ever::tendril::{StrTendril, TendrilSink};
use html5ever::{Attribute, QualName, ns};

const MAX_DEPTH: usize = 128;
const MAX_ELEMENTS: usize = 500_000;
/// The parser can repeat an element with its attributes, so this many bytes of those count as one more.
const BYTES_PER_ELEMENT: usize = 32;
const MAX_INDENTS: usize = 6;
const MAX_CELLS: usize = 1_000_000;
const MAX_TEXT_BYTES: usize = 5_000_000;
const MAX_PARSE_TIME: Duration = Duration::from_secs(2);

/// Also returns whether some of `html` was left out.
pub(super) fn from_html(html: &str) -> io::Result<(String, bool)> {
    let start = &html[..affordable(html)];
    let (mut text, too_deep) = match converter(NestingDepthLimit::Error(MAX_DEPTH)).convert(start) {
        Ok(text) => (text, false),
        Err(_) => (converter(NestingDepthLimit::Omit(MAX_DEPTH)).convert(start)?, true),
    };
    let cut_off = too_deep || start.len() < html.len() || text.len() > MAX_TEXT_BYTES;
    text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
    Ok((text, cut_off))
}

fn converter(nesting_depth_limit: NestingDepthLimit) -> HtmlToMarkdown {
    let options = Options { nesting_depth_limit, pad_table_cells: false, ..Options::default() };
    // An image's address may be all its bytes.
    let described = |_: &dyn Handlers, image: &Element| {
        image
            .node
            .attr("alt")
            .filter(|alt| !alt.is_empty())
            .map(|alt| format!("[image: {}]", &*alt).into())
    };
    HtmlToMarkdown::builder()
        .options(options)
        .scripting_enabled(false)
        .skip_tags(vec!["script", "style", "svg", "template", "iframe"])
        .add_handler(vec!["img"], described)
        .add_handler(vec!["blockquote", "ul", "ol", "li", "table"], laid_out_or_flat)
        .build()
}

/// Indents and empty cells are repeated for each line, so with too many of them the text goes without.
fn laid_out_or_flat(handlers: &dyn Handlers, element: &Element) -> Option<HandlerResult> {
    let node = element.node;
    let too_costly = if element.tag == "table" {
        let (mut rows, mut columns) = (0, 0);
        for part in node.children().iter() {
            for row in part.children().iter() {
                (rows, columns) = (rows + 1, row.children().len().max(columns));
            }
        }
        usize::saturating_mul(rows, columns) > MAX_CELLS
    } else {
        let above = std::iter::successors(node.parent(), |it| it.parent());
        above.filter(|it| matches!(it.tag_name(), Some("blockquote" | "li"))).count() >= MAX_INDENTS
            || node.attr("start").is_some_and(|number| number.len() > 5)
    };
    if !too_costly {
        return handlers.fallback(element);
    }
    Some(format!("\n{}\n", handlers.walk_children_content(node, element.context).trim()).into())
}

/// How much of `html` can be parsed within the limits. The cost can grow with the square of its length, and the
/// converter can't be interrupted, so this is a trial that builds nothing.
fn affordable(html: &str) -> usize {
    let (start, elements, mut len) = (Instant::now(), Cell::new(0), 0);
    let mut options = html5ever::ParseOpts::default();
    options.tree_builder.scripting_enabled = false;
    let mut parser = html5ever::parse_document(Counter(&elements), options);
    while len < html.len() && start.elapsed() < MAX_PARSE_TIME {
        let end = html.ceil_char_boundary(len + 1024);
        parser.process(html[len..end].into());
        if elements.get() > MAX_ELEMENTS {
            break;
        }
        len = end;
    }
    len
}

struct Counter<'a>(&'a Cell<usize>);

type Node = Rc<QualName>;

impl TreeSink for Counter<'_> {
    type Handle = Node;
    type Output = ();
    type ElemName<'a>
        = &'a QualName
    where
        Self: 'a;

    fn create_element(&self, name: QualName, attributes: Vec<Attribute>, _: ElementFlags) -> Node {
        let bytes: usize = attributes.iter().map(|it| it.value.len() + 1).sum();
        self.0.set(self.0.get() + 1 + bytes / BYTES_PER_ELEMENT);
        Rc::new(name)
    }
    fn elem_name<'a>(&'a self, node: &'a Node) -> &'a QualName {
        node
    }
    fn same_node(&self, one: &Node, other: &Node) -> bool {
        Rc::ptr_eq(one, other)
    }
    fn get_document(&self) -> Node {
        Rc::new(QualName::new(None, ns!(), "".into()))
    }
    fn create_comment(&self, _: StrTendril) -> Node {
        self.get_document()
    }
    fn create_pi(&self, _: StrTendril, _: StrTendril) -> Node {
        self.get_document()
    }
    fn get_template_contents(&self, _: &Node) -> Node {
        self.get_document()
    }
    fn finish(self) {}
    fn parse_error(&self, _: Cow<'static, str>) {}
    fn set_quirks_mode(&self, _: QuirksMode) {}
    fn append(&self, _: &Node, _: NodeOrText<Node>) {}
    fn append_based_on_parent_node(&self, _: &Node, _: &Node, _: NodeOrText<Node>) {}
    fn append_before_sibling(&self, _: &Node, _: NodeOrText<Node>) {}
    fn append_doctype_to_document(&self, _: StrTendril, _: StrTendril, _: StrTendril) {}
    fn add_attrs_if_missing(&self, _: &Node, _: Vec<Attribute>) {}
    fn remove_from_parent(&self, _: &Node) {}
    fn reparent_children(&self, _: &Node, _: &Node) {}
}
