//! From a source to its rows.

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::error::Problem;
use super::node::{Data, Node, Place};
use super::patch::Draft;
use super::row::{FIELDS, INCLUDE, Row};
use super::source::{self, Change, Files, Layer, Patch};
use super::yaml::{self, Budget, MAX_DEPTH};
use super::{Catalogue, LocalPath, Source, dump, plan};

const MAX_ROWS: usize = 100_000;
/// What errors and dumps call changes that were made from code.
const CODE: &str = "code";

pub(super) struct Composer<'a> {
    catalogue: &'a Catalogue,
    /// What the caller has read already.
    known: Files,
    /// All that was needed, whether or not that went well.
    pub(super) used: Files,
    /// The included files that are missing, with what they begin as.
    pub(super) to_create: Vec<(PathBuf, String)>,
    budget: Budget,
    ids: HashMap<String, Place>,
    including: Vec<PathBuf>,
}

/// What rows are inside of.
#[derive(Clone, Copy, Default)]
struct Within<'a> {
    prefix: &'a str,
    depth: usize,
    disabled: bool,
}

impl<'a> Composer<'a> {
    pub(super) fn new(catalogue: &'a Catalogue, known: Files) -> Self {
        Self {
            catalogue,
            known,
            used: Files::new(),
            to_create: Vec::new(),
            budget: Budget::new(),
            ids: HashMap::new(),
            including: Vec::new(),
        }
    }

    pub(super) fn compose(&mut self, source: &Source) -> Result<Vec<Arc<Row>>, Problem> {
        let mut rows = Draft::default();
        if let Some(layer) = &source.rows {
            let (name, node) = self.parse(layer)?;
            rows = list_of_rows(&name, node)?;
            if let Layer::File { path, .. } = layer {
                self.including.push(identity(path));
            }
        }
        for patch in &source.patches {
            match patch {
                Patch::Written(layer) => {
                    self.parse(layer)?.1.map_or(Ok(()), |patches| rows.apply(patches))?
                }
                Patch::FromCode { id, change } => self.change(&mut rows, id, change)?,
            }
        }
        self.rows(rows.rows, Within::default())
    }

    fn change(&mut self, rows: &mut Draft, id: &str, change: &Change) -> Result<(), Problem> {
        let text = |text: &str| Node::text(Place { file: CODE.into(), line: 0 }, text);
        // Through the reader, for its limits and its expressions.
        let mut read = |fields: &Value| {
            let mut node = yaml::read(CODE, &fields.to_string(), &mut self.budget)?
                .unwrap_or_else(|| text(""));
            node.allow("row", &FIELDS)?;
            node.set("id", text(id));
            Ok::<_, Problem>(node)
        };
        let (row, group) = match change {
            Change::Update(fields) => return rows.change(&text(id), read(fields)?, None),
            Change::Remove => return rows.take(&text(id)).map(drop),
            Change::Create { group, row } => (read(row)?, group),
            Change::Move(group) => (rows.take(&text(id))?, group),
        };
        rows.insert(group.as_deref().map(text), row)
    }

    fn read(&mut self, path: &Path) -> Result<Option<Arc<str>>, Problem> {
        let fresh = || self.known.remove(path).unwrap_or_else(|| source::read(path));
        let content = self.used.entry(path.into()).or_insert_with(fresh).clone();
        content.map_err(|why| Problem::in_file(&path.to_string_lossy(), why))
    }

    fn parse(&mut self, layer: &Layer) -> Result<(String, Option<Node>), Problem> {
        let (name, text) = match layer {
            Layer::Text { name, text } => (name.clone(), text.clone()),
            Layer::Bundle(name) => (format!("bundle {name}"), self.catalogue.bundle_text(name)?),
            Layer::File { path, optional } => {
                let (name, text) = (path.to_string_lossy(), self.read(path)?);
                let text = text.or_else(|| optional.then(Arc::default));
                (
                    name.to_string(),
                    text.ok_or_else(|| Problem::in_file(&name, "there is no such file"))?,
                )
            }
        };
        let node = yaml::read(&name, &text, &mut self.budget)?;
        Ok((name, node))
    }

    fn rows(&mut self, nodes: Vec<Node>, within: Within<'_>) -> Result<Vec<Arc<Row>>, Problem> {
        nodes.into_iter().map(|node| self.row(node, within).map(Arc::new)).collect()
    }

    fn row(&mut self, node: Node, within: Within<'_>) -> Result<Row, Problem> {
        if within.depth > MAX_DEPTH || self.ids.len() >= MAX_ROWS {
            return Err(
                node.problem("a config may have 100,000 rows, in groups and includes 64 deep")
            );
        }
        let mut row = Row::read(node, within.prefix)?;
        if let Some(first) = self.ids.insert(row.id.clone(), row.place().clone()) {
            let why = format!("the id `{}` is taken by the row at {first}", row.id);
            return Err(Problem::in_text(row.place().clone(), why));
        }
        // An expression that fails is refused when the rows are checked.
        let disabled = within.disabled
            || row.carries_rows() && plan::is_disabled(self.catalogue, &row).unwrap_or(true);
        let within = Within { depth: within.depth + 1, disabled, ..within };
        if row.is_group()
            && let Some(rows) = row.config.take()
        {
            row.rows = self.rows(rows.into_list("rows")?, within)?;
        } else if row.name() == INCLUDE {
            let prefix = format!("{}:", row.id);
            let config = row.config.as_mut().ok_or_else(|| row.name.problem(NO_PATH))?;
            row.rows = self.include(config, Within { prefix: &prefix, ..within })?;
        } else if self.catalogue.reader_of(row.name()).is_some()
            && !within.disabled
            && !plan::is_disabled(self.catalogue, &row).unwrap_or(true)
        {
            let path = self.path_in(&row.name)?;
            let missing = || row.name.problem(format!("there is no file {}", path.display()));
            let text = self.read(&path)?.ok_or_else(missing)?;
            row.file = Some((path, text));
        }
        Ok(row)
    }

    fn path_in(&self, given: &Node) -> Result<PathBuf, Problem> {
        let path = PathBuf::from(given.as_str().ok_or_else(|| given.problem(NO_PATH))?);
        Ok(self
            .beside(&given.place, &LocalPath::try_from(path).map_err(|why| given.problem(why))?.0))
    }

    fn include(&mut self, config: &mut Node, within: Within<'_>) -> Result<Vec<Arc<Row>>, Problem> {
        config.allow("include's config", &["path", "patches", "initial"])?;
        let given = config.get("path").ok_or_else(|| config.problem(NO_PATH))?.clone();
        let path = self.path_in(&given)?;
        let name = path.to_string_lossy().into_owned();
        config.set("path", Node::text(given.place.clone(), &name));
        if within.disabled {
            return Ok(Vec::new());
        }
        let own = identity(&path);
        if let Some(start) = self.including.iter().position(|it| *it == own) {
            let files = self.including[start..].iter().chain([&own]).map(|it| it.to_string_lossy());
            let cycle = Vec::from_iter(files).join(" → ");
            return Err(given.problem(format!("these files include each other: {cycle}")));
        }
        let text = match (self.read(&path)?, config.get("initial")) {
            (Some(text), _) => text,
            (None, Some(initial @ Node { data: Data::List(_), .. })) => {
                let text = dump::document(initial);
                self.used.insert(path.clone(), Ok(Some(text.as_str().into())));
                self.to_create.push((path, text.clone()));
                text.into()
            }
            (None, _) => {
                let why = "create it, or give a list of `initial` rows";
                return Err(given.problem(format!("there is no file {name}; {why}")));
            }
        };
        let mut rows = list_of_rows(&name, yaml::read(&name, &text, &mut self.budget)?)?;
        config.get("patches").map_or(Ok(()), |patches| rows.apply(patches.clone()))?;
        self.including.push(own);
        let rows = self.rows(rows.rows, within);
        self.including.pop();
        rows
    }

    /// `path` from the folder of the file that names it, or for a text from the current one.
    fn beside(&self, place: &Place, path: &Path) -> PathBuf {
        let file = Some(Path::new(&*place.file)).filter(|file| self.used.contains_key(*file));
        let path = file.and_then(Path::parent).unwrap_or(Path::new("")).join(path);
        std::path::absolute(&path).unwrap_or(path)
    }
}

const NO_PATH: &str = "an include needs a `config` with a `path`, which must be a plain text";

fn identity(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

fn list_of_rows(file: &str, node: Option<Node>) -> Result<Draft, Problem> {
    let node =
        node.ok_or_else(|| Problem::in_file(file, "this is empty; for no rows, write `[]`"))?;
    Ok(Draft::new(node.into_list("rows")?))
}

/// One that has appeared meanwhile is left as it is.
pub(super) fn create((path, text): &(PathBuf, String)) -> Result<(), Problem> {
    let write = || {
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        std::fs::File::create_new(path)?.write_all(text.as_bytes())
    };
    write().or_else(|error| {
        match path.is_file() && error.kind() == std::io::ErrorKind::AlreadyExists {
            true => Ok(()),
            false => Err(Problem::in_file(
                &path.to_string_lossy(),
                format!("this can't be made: {error}"),
            )),
        }
    })
}
