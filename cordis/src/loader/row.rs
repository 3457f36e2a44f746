//! One entry of a config.

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value;

use super::error::{Problem, Step};
use super::node::{Data, Node, Place};
use super::patch::is_group;

pub(super) const GROUP: &str = "cordis:group";
/// A group whose rows are in a scope of their own.
pub(super) const SCOPE: &str = "cordis:scope";
pub(super) const INCLUDE: &str = "cordis:include";
pub(super) const MAX_ID_BYTES: usize = 256;
pub(super) const FIELDS: [&str; 8] =
    ["name", "id", "config", "disabled", "group", "inject", "isolate", "intercept"];

/// A plugin with its config, or a group or an include with its rows. Two are equal if they say the same, wherever
/// they were written.
#[derive(Debug)]
pub struct Row {
    pub(super) id: String,
    pub(super) name: Node,
    pub(super) config: Option<Node>,
    pub(super) disabled: Option<Node>,
    pub(super) inject: Option<Node>,
    pub(super) isolate: Option<Node>,
    pub(super) intercept: Option<Node>,
    pub(super) rows: Vec<Arc<Row>>,
    /// The file that its name stands for, and its text.
    pub(super) file: Option<(PathBuf, Arc<str>)>,
    place: Place,
}

impl Row {
    /// Its id. In an included file, that begins with the include's id and `:`.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Its plugin's name in the catalogue.
    pub fn name(&self) -> &str {
        self.name.as_str().unwrap_or_default()
    }

    /// Its config, with each expression as `{ "__jsExpr": "…" }`.
    pub fn config(&self) -> Value {
        self.config.as_ref().map(Node::to_json).unwrap_or_default()
    }

    /// The rows of a group or an include.
    pub fn rows(&self) -> &[Arc<Row>] {
        &self.rows
    }

    /// Where it was first written. Patches may have changed it since.
    pub fn place(&self) -> &Place {
        &self.place
    }

    /// Whether it has neither `disabled` nor `inject`.
    pub fn is_unconditional(&self) -> bool {
        self.disabled.is_none() && self.inject.is_none()
    }

    /// A group's rows are left in its `config`.
    pub(super) fn read(mut node: Node, prefix: &str) -> Result<Self, Problem> {
        node.allow("row", &FIELDS)?;
        let (is_group, place) = (is_group(&node), node.place.clone());
        if let Some(group) = node.take("group").filter(|it| !it.is(true) && !it.is(false)) {
            return Err(group.problem("`group` must be `true` or `false`"));
        }
        let name = node.take("name").or_else(|| is_group.then(|| Node::text(place.clone(), GROUP)));
        let name = name.ok_or_else(|| node.problem("this row needs the `name` of a plugin"))?;
        let id = node.take("id").unwrap_or_else(|| name.clone());
        let is_word =
            |it: &&Node| it.as_str().is_some_and(|it| !it.is_empty() && it.len() <= MAX_ID_BYTES);
        if let Some(odd) = [&name, &id].into_iter().find(|it| !is_word(it)) {
            return Err(odd.problem("this must be a text of 1 to 256 bytes; quote a number"));
        }
        if is_group && ![Some(GROUP), Some(SCOPE)].contains(&name.as_str()) {
            return Err(name.problem("a group has no plugin of its own; leave out `name`"));
        }
        let row = Self {
            id: [prefix, id.as_str().unwrap_or_default()].concat(),
            name,
            config: node.take("config"),
            disabled: node.take("disabled").filter(|it| !it.is(false)),
            inject: node.take("inject"),
            isolate: node.take("isolate"),
            intercept: node.take("intercept"),
            rows: Vec::new(),
            file: None,
            place,
        };
        row.check_shape().map(|()| row)
    }

    fn check_shape(&self) -> Result<(), Problem> {
        let must = |node: &Option<Node>, fits: fn(&Node) -> bool, why| match node {
            Some(node) if !fits(node) => Err(node.problem(why)),
            _ => Ok(()),
        };
        let is_map = |node: &Node| matches!(node.data, Data::Map(_));
        must(
            &self.disabled,
            |it| it.is(true) || matches!(it.data, Data::Expression(_)),
            "`disabled` must be `true`, `false` or a `!!js` expression",
        )?;
        must(
            &self.inject,
            |it| {
                matches!(it.data, Data::Map(_) | Data::List(_))
                    && it.items().iter().all(|it| it.as_str().is_some())
            },
            "`inject` must be a list of services, or a map from services to their settings",
        )?;
        must(&self.isolate, is_map, "`isolate` must be a map from services to `true` or a label")?;
        must(&self.intercept, is_map, "`intercept` must be a map from services to their settings")?;
        let mut fixed = [&self.inject, &self.isolate, &self.intercept].into_iter().flatten();
        match fixed.find_map(Node::expression) {
            Some(node) => Err(node.problem("`!!js` works only in `config` and `disabled`")),
            None => Ok(()),
        }
    }

    pub(super) fn is_group(&self) -> bool {
        [GROUP, SCOPE].contains(&self.name())
    }

    pub(super) fn carries_rows(&self) -> bool {
        self.is_group() || self.name() == INCLUDE
    }

    /// The services that it names in `inject`.
    pub(super) fn injected(&self) -> impl Iterator<Item = (&str, &Node)> {
        self.inject.iter().flat_map(|node| {
            let listed = node.items().iter().filter_map(|it| Some((it.as_str()?, it)));
            listed.chain(node.fields().iter().map(|(name, it)| (name.as_str(), it)))
        })
    }

    /// Whether both give the same plugin the same context.
    pub(super) fn is_wired_like(&self, other: &Self) -> bool {
        (&self.name, &self.file, &self.inject, &self.isolate, &self.intercept)
            == (&other.name, &other.file, &other.inject, &other.isolate, &other.intercept)
    }

    pub(super) fn blame(&self, step: Step, problem: Problem) -> Problem {
        Problem { row: Some((self.id.clone(), self.name().into())), step, ..problem }
    }
}

impl PartialEq for Row {
    fn eq(&self, other: &Self) -> bool {
        self.is_wired_like(other)
            && (&self.id, &self.config, &self.disabled, &self.rows)
                == (&other.id, &other.config, &other.disabled, &other.rows)
    }
}
