//! Where config comes from.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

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
    pub(super) patches: Vec<Layer>,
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

    fn and(mut self, layer: Layer) -> Self {
        self.patches.push(layer);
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
