//! Where config comes from.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// A list of rows, and the layers of patches that apply to it in order. Each is YAML or JSON.
///
/// ```
/// use cordis::loader::Source;
///
/// let source = Source::empty().bundle("base").optional_patch_file("local.yml");
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Source {
    pub(super) rows: Option<Layer>,
    pub(super) patches: Vec<Patch>,
}

#[derive(Debug, Clone)]
pub(super) enum Patch {
    Written(Layer),
    FromCode { id: String, change: Change },
}

/// What code has done to one row.
#[derive(Debug, Clone)]
pub(super) enum Change {
    Create { group: Option<String>, row: Value },
    Update(Value),
    Move(Option<String>),
    Remove,
}

#[derive(Debug, Clone)]
pub(super) enum Layer {
    Text { name: String, text: Arc<str> },
    File { path: PathBuf, optional: bool },
    Bundle(String),
}

/// A later change of the current folder must not move it.
fn file(path: &Path, optional: bool) -> Layer {
    Layer::File { path: std::path::absolute(path).unwrap_or_else(|_| path.into()), optional }
}

impl Source {
    /// No rows but those that patches insert.
    pub fn empty() -> Self {
        Self::default()
    }

    /// The rows of a file.
    pub fn file(path: impl AsRef<Path>) -> Self {
        Self { rows: Some(file(path.as_ref(), false)), patches: Vec::new() }
    }

    /// The rows of a text, which errors call `name`. Its includes are found from the current folder.
    pub fn text(name: impl Into<String>, text: impl Into<Arc<str>>) -> Self {
        Self {
            rows: Some(Layer::Text { name: name.into(), text: text.into() }),
            patches: Vec::new(),
        }
    }

    /// Adds the patches of a [bundle](super::Catalogue::bundle).
    pub fn bundle(self, name: impl Into<String>) -> Self {
        self.and(Layer::Bundle(name.into()))
    }

    /// Adds the patches of a text, which errors call `name`.
    pub fn patch(self, name: impl Into<String>, text: impl Into<Arc<str>>) -> Self {
        self.and(Layer::Text { name: name.into(), text: text.into() })
    }

    /// Adds the patches of a file.
    pub fn patch_file(self, path: impl AsRef<Path>) -> Self {
        self.and(file(path.as_ref(), false))
    }

    /// Adds the patches of a file whenever that exists.
    pub fn optional_patch_file(self, path: impl AsRef<Path>) -> Self {
        self.and(file(path.as_ref(), true))
    }

    /// Adds the row `id` at the end of `group`, or of the top list. `row` has its other fields.
    ///
    /// ```
    /// # use cordis::loader::{LoadError, Loader};
    /// # use serde_json::json;
    /// # async fn example(loader: Loader) -> Result<(), LoadError> {
    /// loader.edit(|it| it.create_row("web", None, json!({ "name": "server" }))).await?;
    /// loader.edit(|it| it.update_row("web", json!({ "config": { "port": 8080 } }))).await?;
    /// loader.edit(|it| it.move_row("web", Some("public"))).await?;
    /// loader.edit(|it| it.remove_row("web")).await?;
    /// # Ok(()) }
    /// ```
    pub fn create_row(self, id: &str, group: Option<&str>, row: Value) -> Self {
        self.change(id, Change::Create { group: group.map(String::from), row })
    }

    /// Replaces these fields of the row `id`, as a patch does.
    pub fn update_row(mut self, id: &str, mut fields: Value) -> Self {
        // Merged, so that a row can be changed any number of times.
        let superseded = |it: &mut Patch| matches!(it, Patch::FromCode { id: own, change: Change::Update(Value::Object(_)) } if own == id);
        if let Some(fields) = fields.as_object_mut()
            && let Some(Patch::FromCode { change: Change::Update(Value::Object(old)), .. }) =
                self.patches.pop_if(superseded)
        {
            old.into_iter().for_each(|(name, value)| _ = fields.entry(name).or_insert(value));
        }
        self.change(id, Change::Update(fields))
    }

    /// Moves the row `id` to the end of `group`, or of the top list.
    pub fn move_row(self, id: &str, group: Option<&str>) -> Self {
        self.change(id, Change::Move(group.map(String::from)))
    }

    /// Removes the row `id`, with the rows in it.
    pub fn remove_row(mut self, id: &str) -> Self {
        // A plugin's row that code has made is forgotten, so that rows can come and go for ever.
        let is_made = |it: &Patch| {
            matches!(it, Patch::FromCode { id: own, change: Change::Create { row, .. } }
            if own == id && row["group"] != true && row["name"].as_str().is_some_and(|name| !name.starts_with("cordis:")))
        };
        let made = self.patches.iter().rposition(is_made);
        let Some(at) = made
            .filter(|at| self.patches[*at..].iter().all(|it| matches!(it, Patch::FromCode { .. })))
        else {
            return self.change(id, Change::Remove);
        };
        self.patches
            .extract_if(at.., |it| matches!(it, Patch::FromCode { id: own, .. } if own == id))
            .for_each(drop);
        self
    }

    fn change(mut self, id: &str, change: Change) -> Self {
        self.patches.push(Patch::FromCode { id: id.into(), change });
        self
    }

    fn and(mut self, layer: Layer) -> Self {
        self.patches.push(Patch::Written(layer));
        self
    }
}

/// A file's text, `None` if it is missing, or why it can't be read.
pub(super) type Content = Result<Option<Arc<str>>, String>;

/// Files as they were at one reading.
pub(super) type Files = BTreeMap<PathBuf, Content>;

pub(super) fn read(path: &Path) -> Content {
    let read = || {
        // A pipe could not be read again, and might never end.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut bytes = Vec::new();
        if std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64
            > MAX_FILE_BYTES
        {
            return Err(io::Error::other("it has more than 16 MiB"));
        }
        str::from_utf8(&bytes)
            .map(Arc::from)
            .map_err(|_| io::Error::other("it is not UTF-8; save it as that"))
    };
    match read() {
        Ok(text) => Ok(Some(text)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(format!("this can't be read: {error}")),
    }
}
