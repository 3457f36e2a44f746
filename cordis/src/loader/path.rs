//! Paths as people write them in config.

use std::path::{Path, PathBuf};

/// A path on this machine, as a field of config. It may begin with `~` for the user's home.
#[derive(Debug, Clone, PartialEq, Eq, serde::Deserialize, schemars::JsonSchema)]
#[serde(try_from = "PathBuf")]
#[schemars(inline, description = "")]
pub struct LocalPath(pub PathBuf);

impl TryFrom<PathBuf> for LocalPath {
    type Error = &'static str;

    fn try_from(path: PathBuf) -> Result<Self, Self::Error> {
        let Ok(rest) = path.strip_prefix("~") else { return Ok(Self(path)) };
        Ok(Self(
            std::env::home_dir()
                .ok_or("`~` stands for no folder here; write the whole path")?
                .join(rest),
        ))
    }
}

impl AsRef<Path> for LocalPath {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}
