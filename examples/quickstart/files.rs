//! Two tools that look at the current folder. They aren't `async`, so they run where they may block.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;

use dsh_core::prelude::*;

const MAX_BYTES: u64 = 32 * 1024;

/// Lists a folder. The names of folders end in a slash.
#[tool(read_only)]
pub fn list(
    /// The folder. The default is the current one.
    path: Option<String>,
) -> Result<String> {
    let mut names = Vec::new();
    for entry in fs::read_dir(resolve(path.as_deref().unwrap_or("."))?)? {
        let entry = entry?;
        let slash = if entry.file_type()?.is_dir() { "/" } else { "" };
        names.push(format!("{}{slash}", entry.file_name().display()));
    }
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    Ok(names.join("\n"))
}

/// Reads a text file.
#[tool(read_only)]
pub fn read(path: String) -> Result<String> {
    let file = resolve(&path)?;
    if !file.is_file() {
        return Err(format!("{path} is not a file").into());
    }
    let mut bytes = Vec::new();
    File::open(&file)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
    let cut = if file.metadata()?.len() > MAX_BYTES { "\n[the rest is left out]" } else { "" };
    Ok(format!("{}{cut}", String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}')))
}

/// What these tools read is sent to the model's provider, so they stay inside the current folder
/// and away from hidden files such as `.env`.
fn resolve(path: &str) -> Result<PathBuf> {
    let resolved = fs::canonicalize(path).map_err(|error| format!("{path}: {error}"))?;
    let inside = resolved.strip_prefix(fs::canonicalize(".")?).ok();
    if inside
        .is_none_or(|inside| inside.iter().any(|part| part.as_encoded_bytes().starts_with(b".")))
    {
        return Err(format!("{path} is hidden, or outside the current folder").into());
    }
    Ok(resolved)
}
