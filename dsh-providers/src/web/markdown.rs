//! HTML as Markdown, in bounded time.

use std::borrow::Cow;
use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use htmd::HtmlToMarkdown;
use htmd::element_handler::{Element, Handlers};
use htmd::options::{NestingDepthLimit, Options};
use html5ever::interface::{ElementFlags, NodeOrText, QuirksMode, TreeSink};
use html5ever::tendril::{StrTendril, TendrilSink};
use html5ever::{Attribute, QualName, ns};

const MAX_DEPTH: usize = 128;
const MAX_ELEMENTS: usize = 500_000;
const MAX_PARSE_TIME: Duration = Duration::from_secs(2);

/// Also returns whether the end of `html` was left out.
pub(super) fn from_html(html: &str) -> io::Result<(String, bool)> {
    let options =
        Options { nesting_depth_limit: NestingDepthLimit::Omit(MAX_DEPTH), ..Options::default() };
    // An image's address may be all its bytes.
    let described = |_: &dyn Handlers, image: &Element| {
        image
            .node
            .attr("alt")
            .filter(|alt| !alt.is_empty())
            .map(|alt| format!("[image: {}]", &*alt).into())
    };
    let converter = HtmlToMarkdown::builder()
        .options(options)
        .scripting_enabled(false)
        .skip_tags(vec!["script", "style", "svg", "template", "iframe"])
        .add_handler(vec!["img"], described);
    let len = affordable(html);
    Ok((converter.build().convert(&html[..len])?, len < html.len()))
}

/// How much of `html` can be parsed within the limits. The cost can grow with the square of its length, and the
/// converter can't be interrupted, so this is a trial that builds nothing.
fn affordable(html: &str) -> usize {
    let (start, elements, mut len) = (Instant::now(), Cell::new(0), 0);
    let mut options = html5ever::ParseOpts::default();
    options.tree_builder.scripting_enabled = false;
    let mut parser = html5ever::parse_document(Counter(&elements), options);
    while len < html.len() && elements.get() < MAX_ELEMENTS && start.elapsed() < MAX_PARSE_TIME {
        let end = html.ceil_char_boundary(len + 1024);
        parser.process(html[len..end].into());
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

    fn create_element(&self, name: QualName, _: Vec<Attribute>, _: ElementFlags) -> Node {
        self.0.set(self.0.get() + 1);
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
