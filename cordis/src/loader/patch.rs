//! Changing a list of rows, as it is written, by patches.

use std::collections::HashMap;

use super::error::Problem;
use super::node::{Data, Node};
use super::row::{FIELDS, GROUP, SCOPE};
use super::yaml::MAX_DEPTH;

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

/// Gives an id to each row that has none, so that any can be patched.
pub(super) fn identify(rows: &mut [Node], parent: Option<&str>) {
    let mut ranks = HashMap::<String, usize>::new();
    let prefix = parent.map(|id| format!("{id}/")).unwrap_or_default();
    for row in rows {
        // Those that were named before keep their ranks.
        if row.get("id").is_none() || id_of(row).is_some_and(|id| id.contains('#')) {
            let name = name_of(row).unwrap_or("group");
            let rank = ranks.entry(name.into()).and_modify(|rank| *rank += 1).or_insert(1);
            if row.get("id").is_none() {
                let id = Node::text(row.place.clone(), format!("{prefix}{name}#{rank}"));
                row.set("id", id);
            }
        }
        identify_children(row);
    }
}

fn identify_children(row: &mut Node) {
    if is_group(row) {
        let id = id_of(row).map(String::from);
        children(row).into_iter().for_each(|rows| identify(rows, id.as_deref()));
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

pub(super) fn apply(rows: &mut Vec<Node>, patches: Node) -> Result<(), Problem> {
    let known = [&["insert"][..], &FIELDS].concat();
    for mut patch in patches.into_list("patches")? {
        patch.allow("patch", &known)?;
        let insert = patch.take("insert").map(|rows| rows.into_list("rows")).transpose()?;
        let Some(id) = patch.take("id") else {
            let why = "a patch needs the `id` of the row to change; put new rows under `- insert:`";
            rows.extend(insert.ok_or_else(|| patch.problem(why))?);
            identify(rows, None);
            continue;
        };
        let wanted = id.as_str().ok_or_else(|| id.problem("an `id` must be a text; quote it"))?;
        let Some((row, depth)) = find(rows, wanted) else {
            let mut known = Vec::new();
            ids(rows, &mut known);
            return Err(id.unknown("row", wanted, known));
        };
        if depth > MAX_DEPTH {
            return Err(id.problem(format!("this row is in over {MAX_DEPTH} groups")));
        }
        match insert {
            Some(new) if is_group(row) => {
                if children(row).is_none() {
                    row.set(
                        "config",
                        Node { place: row.place.clone(), data: Data::List(Vec::new()) },
                    );
                }
                children(row).into_iter().for_each(|rows| rows.extend_from_slice(&new));
            }
            Some(_) => {
                return Err(id.problem(format!("`{wanted}` is not a group, so it takes no rows")));
            }
            None => replace(row, patch)?,
        }
        identify_children(row);
    }
    Ok(())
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
