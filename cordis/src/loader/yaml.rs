//! Reading YAML, and so JSON, within limits.

use std::collections::HashMap;
use std::sync::Arc;

use granit_parser::{Event, Parser, ScalarKind, StrInput, Tag};
use serde_json::{Number, Value};

use super::error::Problem;
use super::node::{Data, EXPRESSION, Node, Place};

pub(super) const MAX_DEPTH: usize = 64;

/// What is left for all the files of one config, with their aliases written out. It is in bytes, roughly.
pub(super) struct Budget(usize);

impl Budget {
    const PER_NODE: usize = 64;

    pub(super) fn new() -> Self {
        Self(128 << 20)
    }

    fn spend(&mut self, bytes: usize, place: &Place) -> Result<(), Problem> {
        let why = "with its aliases and includes written out, the config has more than 128 MiB";
        self.0 = self.0.checked_sub(bytes).ok_or_else(|| Problem::in_text(place.clone(), why))?;
        Ok(())
    }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    file: Arc<str>,
    budget: &'a mut Budget,
    /// Each with its cost and its depth.
    anchors: HashMap<usize, (Node, usize, usize)>,
}

/// `None` if there is nothing but comments.
pub(super) fn read(file: &str, text: &str, budget: &mut Budget) -> Result<Option<Node>, Problem> {
    let parser = Parser::new_from_str(text.trim_start_matches('\u{feff}'));
    let mut reader = Reader { parser, file: file.into(), budget, anchors: HashMap::new() };
    let mut found = None;
    while let Some(node) = reader.node(0)? {
        if !node.is(())
            && let Some(first) = found.replace(node)
        {
            return Err(
                first.problem("a second document follows this one; remove the `---` between them")
            );
        }
    }
    Ok(found)
}

impl Reader<'_> {
    /// `None` at the end of a list, a map or the text.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, Problem> {
        loop {
            let Some(next) = self.parser.next() else { return Ok(None) };
            let at = |line| Place { file: self.file.clone(), line };
            let (event, span) = next.map_err(|error| {
                Problem::in_text(
                    at(error.marker().line()),
                    format!("this is not YAML: {}", error.info()),
                )
            })?;
            let (place, before) = (at(span.start.line()), self.budget.0);
            let too_deep =
                || Problem::in_text(place.clone(), format!("this is nested over {MAX_DEPTH} deep"));
            let (anchor, tag) = (event.anchor_id(), event.tag().map(name_of));
            let data = match (event, tag.as_deref()) {
                (Event::SequenceEnd { .. } | Event::MappingEnd { .. }, _) => return Ok(None),
                (event, _) if !event.is_node() => continue,
                _ if depth > MAX_DEPTH => return Err(too_deep()),
                (Event::Alias { anchor_id, .. }, _) => {
                    let circular =
                        || Problem::in_text(place.clone(), "this alias is inside what it names");
                    let (node, cost, height) = self.anchors.get(&anchor_id).ok_or_else(circular)?;
                    self.budget.spend(*cost, &place)?;
                    Some(node)
                        .filter(|_| depth + height <= MAX_DEPTH)
                        .ok_or_else(too_deep)?
                        .data
                        .clone()
                }
                (Event::Scalar { value, style, .. }, None | Some("!!js" | "!!str")) => {
                    self.budget.spend(value.len(), &place)?;
                    match tag.as_deref() {
                        Some("!!js") => Data::Expression(value.into()),
                        None if style.kind() == ScalarKind::Plain => {
                            Data::Scalar(plain(&value).unwrap_or_else(|| value.into()))
                        }
                        _ => Data::Scalar(value.into()),
                    }
                }
                (Event::SequenceStart { .. }, None) => {
                    let items = std::iter::from_fn(|| self.node(depth + 1).transpose());
                    Data::List(items.collect::<Result<_, _>>()?)
                }
                (Event::MappingStart { .. }, None) => self.map(depth + 1)?,
                (_, tag) => {
                    let why = "can't be used here; the tags are `!!js` and `!!str`, before a text, so quote one that begins with `[`, `{` or `!`";
                    return Err(Problem::in_text(
                        place,
                        format!("the tag `{}` {why}", tag.unwrap_or_default()),
                    ));
                }
            };
            self.budget.spend(Budget::PER_NODE, &place)?;
            let node = Node { place, data };
            if let Some(anchor) = anchor {
                let cost = before - self.budget.0;
                self.budget.spend(cost, &node.place)?;
                self.anchors.insert(anchor, (node.clone(), cost, height(&node)));
            }
            return Ok(Some(node));
        }
    }

    fn map(&mut self, depth: usize) -> Result<Data, Problem> {
        let (mut fields, mut merged) = (Vec::new(), Vec::new());
        while let Some(key) = self.node(depth)? {
            let data = self.node(depth)?.map_or(Data::Scalar(Value::Null), |node| node.data);
            let name = match key.data {
                Data::Scalar(Value::String(name)) => name,
                Data::Scalar(other) => other.to_string(),
                _ => return Err(key.problem("a key must be a plain text")),
            };
            match (name.as_str(), data) {
                ("<<", Data::Map(more)) => merged.extend(more),
                ("<<", Data::List(maps)) => {
                    merged.extend(maps.iter().flat_map(Node::fields).cloned())
                }
                (_, data) => fields.push((name, Node { place: key.place, data })),
            }
        }
        fields.sort_by(|a, b| a.0.cmp(&b.0));
        if let Some([_, (name, node)]) = fields.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(node.problem(format!("`{name}` is given twice; is a `- ` missing?")));
        }
        if !merged.is_empty() {
            fields.extend(merged);
            fields.sort_by(|a, b| a.0.cmp(&b.0));
            fields.dedup_by(|later, earlier| later.0 == earlier.0);
        }
        Ok(match &fields[..] {
            [(name, node)]
                if name == EXPRESSION
                    && let Some(source) = node.as_str() =>
            {
                Data::Expression(source.into())
            }
            _ => Data::Map(fields),
        })
    }
}

fn name_of(tag: &Tag) -> String {
    match tag.handle() {
        "tag:yaml.org,2002:" => format!("!!{}", tag.suffix()),
        _ => tag.original(),
    }
}

fn height(node: &Node) -> usize {
    let inner = node.items().iter().chain(node.fields().iter().map(|(_, node)| node));
    inner.map(|node| height(node) + 1).max().unwrap_or(0)
}

/// What an unquoted scalar means in YAML 1.2, if it is not a text.
pub(super) fn plain(text: &str) -> Option<Value> {
    let whole = |digits, radix| u64::from_str_radix(digits, radix).ok().map(Value::from);
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Some(Value::Null),
        "true" | "True" | "TRUE" => Some(true.into()),
        "false" | "False" | "FALSE" => Some(false.into()),
        _ if let Some(digits) = text.strip_prefix("0x") => whole(digits, 16),
        _ if let Some(digits) = text.strip_prefix("0o") => whole(digits, 8),
        _ => whole(text, 10)
            .or_else(|| text.parse::<i64>().ok().map(Value::from))
            .or_else(|| Number::from_f64(text.parse().ok()?).map(Value::from)),
    }
}
