//! Changing a list of rows, as it is written, by patches.

use std::collections::HashMap;

use super::error::Problem;
use super::node::{Data, Node};
use super::row::{FIELDS, GROUP, MAX_ID_BYTES, SCOPE};
use super::yaml::MAX_DEPTH;

const MAX_SEARCHES: usize = 5000;

pub(super) fn is_group(row: &Node) -> bool {
    row.get("group").is_some_and(|it| it.is(true))
        || [Some(GROUP), Some(SCOPE)].contains(&name_of(row))
}

fn name_of(row: &Node) -> Option<&str> {
    row.get("name")?.as_str()
}

fn id_of(row: &Node) -> Option<&str> {
    row.get("id")?.as_str()
}

fn children(row: &mut Node) -> Option<&mut Vec<Node>> {
    match is_group(row).then(|| row.get_mut("config"))?? {
        Node { data: Data::List(rows), .. } => Some(rows),
        _ => None,
    }
}

/// How many rows have been named after each plugin, in each group.
#[derive(Default)]
struct Ranks(HashMap<Option<String>, HashMap<String, usize>>);

impl Ranks {
    /// Gives an id to each new row that has none, so that any can be patched.
    fn identify(&mut self, rows: &mut [Node], parent: Option<&str>) {
        let (key, prefix) =
            (parent.map(String::from), parent.map(|id| format!("{id}/")).unwrap_or_default());
        let mut ranks = self.0.remove(&key).unwrap_or_default();
        for row in rows {
            // Those that were named before, as in a dump, keep their ranks.
            if row.get("id").is_none() || id_of(row).is_some_and(|id| id.contains('#')) {
                let name = name_of(row).unwrap_or("group");
                let rank = ranks.entry(name.into()).and_modify(|rank| *rank += 1).or_insert(1);
                if row.get("id").is_none() {
                    let id = Node::text(row.place.clone(), format!("{prefix}{name}#{rank}"));
                    row.set("id", id);
                }
            }
            self.identify_children(row);
        }
        self.0.insert(key, ranks);
    }

    fn identify_children(&mut self, row: &mut Node) {
        // A longer id is refused later, and is not to be copied into each row meanwhile.
        if is_group(row)
            && let Some(id) = id_of(row).filter(|id| id.len() <= MAX_ID_BYTES).map(String::from)
        {
            self.0.remove(&Some(id.clone()));
            children(row).into_iter().for_each(|rows| self.identify(rows, Some(&id)));
        }
    }
}

/// The row with this id, and how many groups it is in.
fn find<'a>(rows: &'a mut [Node], id: &str) -> Option<(&'a mut Node, usize)> {
    rows.iter_mut().find_map(|row| match id_of(row) == Some(id) {
        true => Some((row, 0)),
        false => find(children(row)?, id).map(|(row, depth)| (row, depth + 1)),
    })
}

fn ids<'a>(rows: &'a [Node], all: &mut Vec<&'a str>) {
    for row in rows {
        all.extend(id_of(row));
        ids(row.get("config").filter(|_| is_group(row)).map_or(&[], Node::items), all);
    }
}

/// The rows of one file, while they are patched.
#[derive(Default)]
pub(super) struct Draft {
    pub(super) rows: Vec<Node>,
    ranks: Ranks,
    /// Each patch with an id searches the rows.
    searches: usize,
}

impl Draft {
    pub(super) fn new(mut rows: Vec<Node>) -> Self {
        let mut ranks = Ranks::default();
        ranks.identify(&mut rows, None);
        Self { rows, ranks, searches: 0 }
    }

    pub(super) fn apply(&mut self, patches: Node) -> Result<(), Problem> {
        let known = [&["insert"][..], &FIELDS].concat();
        for mut patch in patches.into_list("patches")? {
            patch.allow("patch", &known)?;
            let insert = patch.take("insert").map(|rows| rows.into_list("rows")).transpose()?;
            if let Some(id) = patch.take("id") {
                self.change(&id, patch, insert)?;
                continue;
            }
            let why = "a patch needs the `id` of the row to change; put new rows under `- insert:`";
            let mut new = insert.ok_or_else(|| patch.problem(why))?;
            self.ranks.identify(&mut new, None);
            self.rows.extend(new);
        }
        Ok(())
    }

    pub(super) fn insert(&mut self, group: Option<Node>, mut row: Node) -> Result<(), Problem> {
        match group {
            Some(id) => self.change(&id, id.clone(), Some(vec![row])),
            None => {
                self.ranks.identify(std::slice::from_mut(&mut row), None);
                self.rows.push(row);
                Ok(())
            }
        }
    }

    pub(super) fn take(&mut self, id: &Node) -> Result<Node, Problem> {
        fn take(rows: &mut Vec<Node>, id: Option<&str>) -> Option<Node> {
            match rows.iter().position(|row| id_of(row) == id) {
                Some(at) => Some(rows.remove(at)),
                None => rows.iter_mut().find_map(|row| take(children(row)?, id)),
            }
        }
        take(&mut self.rows, id.as_str()).ok_or_else(|| self.unknown(id))
    }

    fn unknown(&self, id: &Node) -> Problem {
        let mut known = Vec::new();
        ids(&self.rows, &mut known);
        id.unknown("row", id.as_str().unwrap_or_default(), known)
    }

    pub(super) fn change(
        &mut self,
        id: &Node,
        patch: Node,
        insert: Option<Vec<Node>>,
    ) -> Result<(), Problem> {
        let wanted = id.as_str().ok_or_else(|| id.problem("an `id` must be a text; quote it"))?;
        self.searches += 1;
        if self.searches > MAX_SEARCHES {
            return Err(id.problem("a list of rows may get 5,000 patches that have an `id`"));
        }
        let Some((row, depth)) = find(&mut self.rows, wanted) else {
            return Err(self.unknown(id));
        };
        if depth > MAX_DEPTH || wanted.len() > MAX_ID_BYTES {
            return Err(id.problem(format!(
                "this row is in over {MAX_DEPTH} groups, or its id has over 256 bytes"
            )));
        }
        match insert {
            Some(mut new) if is_group(row) => {
                if children(row).is_none() {
                    row.set(
                        "config",
                        Node { place: row.place.clone(), data: Data::List(Vec::new()) },
                    );
                }
                self.ranks.identify(&mut new, Some(wanted));
                children(row).into_iter().for_each(|rows| rows.append(&mut new));
            }
            Some(_) => {
                return Err(id.problem(format!("`{wanted}` is not a group, so it takes no rows")));
            }
            None => {
                replace(row, patch)?;
                self.ranks.identify_children(row);
            }
        }
        Ok(())
    }
}

fn replace(row: &mut Node, mut patch: Node) -> Result<(), Problem> {
    let actual = name_of(row).unwrap_or(GROUP);
    if let Some(name) = patch.take("name").filter(|name| name.as_str() != Some(actual)) {
        let why = "a patch can't rename, so disable that row and insert another";
        return Err(name.problem(format!("that row's plugin is `{actual}`; {why}")));
    }
    patch.fields().iter().for_each(|(key, value)| row.set(key, value.clone()));
    Ok(())
}
