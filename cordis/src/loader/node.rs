//! Data that knows where it was written.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::error::Problem;

/// The key of an object that stands for an expression.
pub(super) const EXPRESSION: &str = "__jsExpr";

/// A line of a config file, or of a bundle or a text with this name.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Place {
    /// The file's path, or the name.
    pub file: Arc<str>,
    /// From 1, or 0 for the file as a whole.
    pub line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => f.write_str(&self.file),
            line => write!(f, "{}:{line}", self.file),
        }
    }
}

/// Two are equal if their data is, wherever it stands.
#[derive(Debug, Clone)]
pub(super) struct Node {
    /// For a field's value, that of its key.
    pub(super) place: Place,
    pub(super) data: Data,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Data {
    Scalar(Value),
    Expression(String),
    List(Vec<Node>),
    /// Sorted by key.
    Map(Vec<(String, Node)>),
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        self.data == other.data
    }
}

impl Node {
    pub(super) fn text(place: Place, text: impl Into<String>) -> Self {
        Self { place, data: Data::Scalar(Value::String(text.into())) }
    }

    /// What an expression at `place` has given.
    pub(super) fn of_value(place: &Place, value: &Value) -> Self {
        let data = match value {
            Value::Array(items) => {
                Data::List(items.iter().map(|it| Self::of_value(place, it)).collect())
            }
            Value::Object(fields) => {
                let sorted = BTreeMap::from_iter(fields).into_iter();
                Data::Map(
                    sorted.map(|(name, it)| (name.clone(), Self::of_value(place, it))).collect(),
                )
            }
            scalar => Data::Scalar(scalar.clone()),
        };
        Self { place: place.clone(), data }
    }

    pub(super) fn problem(&self, why: impl Into<String>) -> Problem {
        Problem::in_text(self.place.clone(), why)
    }

    pub(super) fn is(&self, scalar: impl Into<Value>) -> bool {
        self.data == Data::Scalar(scalar.into())
    }

    pub(super) fn as_str(&self) -> Option<&str> {
        match &self.data {
            Data::Scalar(value) => value.as_str(),
            _ => None,
        }
    }

    /// None, unless it is a map.
    pub(super) fn fields(&self) -> &[(String, Node)] {
        match &self.data {
            Data::Map(fields) => fields,
            _ => &[],
        }
    }

    /// None, unless it is a list.
    pub(super) fn items(&self) -> &[Node] {
        match &self.data {
            Data::List(items) => items,
            _ => &[],
        }
    }

    /// Null counts as absent.
    pub(super) fn get(&self, key: &str) -> Option<&Node> {
        let found = self.fields().iter().find(|(name, _)| name == key);
        found.map(|(_, node)| node).filter(|node| !node.is(()))
    }

    pub(super) fn get_mut(&mut self, key: &str) -> Option<&mut Node> {
        let Data::Map(fields) = &mut self.data else { return None };
        fields.iter_mut().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    /// Null counts as absent.
    pub(super) fn take(&mut self, key: &str) -> Option<Node> {
        let Data::Map(fields) = &mut self.data else { return None };
        let at = fields.iter().position(|(name, _)| name == key)?;
        Some(fields.remove(at).1).filter(|node| !node.is(()))
    }

    pub(super) fn set(&mut self, key: &str, value: Node) {
        let Data::Map(fields) = &mut self.data else { return };
        match fields.binary_search_by(|(name, _)| name.as_str().cmp(key)) {
            Ok(at) => fields[at].1 = value,
            Err(at) => fields.insert(at, (key.into(), value)),
        }
    }

    pub(super) fn into_list(self, of_what: &str) -> Result<Vec<Node>, Problem> {
        match self.data {
            Data::List(items) => Ok(items),
            _ => Err(self.problem(format!(
                "this must be a list of {of_what}, each beginning with `- `; for none, write `[]`"
            ))),
        }
    }

    /// Checks that it is a map with no other keys.
    pub(super) fn allow(&self, what: &str, known: &[&str]) -> Result<(), Problem> {
        if !matches!(self.data, Data::Map(_)) {
            return Err(self.problem(format!("a {what} must be a map, such as `{}: …`", known[0])));
        }
        match self.fields().iter().find(|(name, _)| !known.contains(&name.as_str())) {
            Some((name, node)) => Err(node.unknown("field", name, known.iter().copied())),
            None => Ok(()),
        }
    }

    pub(super) fn unknown<'a>(
        &self,
        what: &str,
        name: &str,
        known: impl IntoIterator<Item = &'a str>,
    ) -> Problem {
        Problem::unknown(self.place.clone(), what, name, known)
    }

    /// The first in it.
    pub(super) fn expression(&self) -> Option<&Node> {
        match &self.data {
            Data::Scalar(_) => None,
            Data::Expression(_) => Some(self),
            Data::List(items) => items.iter().find_map(Self::expression),
            Data::Map(fields) => fields.iter().find_map(|(_, node)| node.expression()),
        }
    }

    pub(super) fn to_value<E>(
        &self,
        evaluate: &impl Fn(&Node, &str) -> Result<Value, E>,
    ) -> Result<Value, E> {
        Ok(match &self.data {
            Data::Scalar(value) => value.clone(),
            Data::Expression(source) => evaluate(self, source)?,
            Data::List(items) => {
                items.iter().map(|it| it.to_value(evaluate)).collect::<Result<_, _>>()?
            }
            Data::Map(fields) => {
                let field =
                    |(name, node): &(String, Node)| Ok((name.clone(), node.to_value(evaluate)?));
                fields.iter().map(field).collect::<Result<Map<_, _>, _>>()?.into()
            }
        })
    }

    /// With expressions in their JSON form.
    pub(super) fn to_json(&self) -> Value {
        let Ok(value) = self.to_value(&|_, source| {
            Ok::<_, std::convert::Infallible>(serde_json::json!({ EXPRESSION: source }))
        });
        value
    }

    /// As far as a path such as `servers[0].port` leads.
    pub(super) fn follow(&self, path: &str) -> &Node {
        let mut node = self;
        for step in path.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
            match node.get(step).or_else(|| node.items().get(step.parse::<usize>().ok()?)) {
                Some(inner) => node = inner,
                None => break,
            }
        }
        node
    }
}
