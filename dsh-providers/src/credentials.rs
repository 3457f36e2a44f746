//! Secrets from the environment, or from a private file.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsh_core::cordis::{self, BoxPlugin, Context, IntoPlugin, Result, Runtime};
use dsh_core::credentials::{Credentials, Secret};
use dsh_core::sandbox::{Access, protect};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A secret of the [`Credentials`] that `ctx` sees, or of the environment if it sees none.
pub(crate) async fn look_up(ctx: &Context, name: &str) -> Result<Option<Secret>> {
    let found = match ctx.get::<dyn Credentials>() {
        Some(credentials) => {
            credentials.get(name).await.map_err(|error| format!("{name} can't be read: {error}"))?
        }
        None => from_environment(name),
    };
    Ok(found.filter(|secret| !secret.expose().is_empty()))
}

fn from_environment(name: &str) -> Option<Secret> {
    std::env::var(name).ok().map(Secret::from)
}

/// Plugin: provides [`Credentials`] from a UTF-8 file of `NAME=value` lines, and what that lacks from the
/// environment. The file is read each time, and is refused if others may read or write it. The sandbox
/// hides it from agents.
///
/// Names match in any letter case. A line may begin with `export`, a value may be in quotes, and `#` begins
/// a comment. Nothing is expanded.
///
/// ```no_run
/// # use dsh_core::prelude::*;
/// let builder = Harness::builder()
///     .plugin(dsh_providers::models())
///     .plugin(dsh_providers::credentials_file("keys.env"));
/// ```
pub fn credentials_file(path: impl Into<PathBuf>) -> BoxPlugin {
    let path: Arc<Path> = path.into().into();
    let provide = |ctx: Context| async move {
        let file = PrivateFile { path, runtime: ctx.runtime().clone() };
        // A file that can't be used is better reported now than at the first request.
        file.read().await?;
        // Both, in case an agent could point a link on the way elsewhere.
        for path in [std::path::absolute(&file.path)?, file.path.canonicalize()?] {
            protect(&ctx, path, Access::Hidden);
        }
        ctx.provide::<dyn Credentials>(Arc::new(file))?;
        Ok(())
    };
    provide.named("credentials_file").provides::<dyn Credentials>()
}

struct PrivateFile {
    path: Arc<Path>,
    runtime: Arc<dyn Runtime>,
}

impl PrivateFile {
    async fn read(&self) -> Result<Vec<(String, Secret)>> {
        let path = self.path.clone();
        let read = self.runtime.blocking(move || parse(&read_private(&path)?)).await?;
        read.map_err(|error| {
            format!("the credentials file {}: {error}", self.path.display()).into()
        })
    }
}

#[cordis::service]
impl Credentials for PrivateFile {
    async fn get(&self, name: &str) -> Result<Option<Secret>> {
        let found =
            self.read().await?.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        Ok(found.map(|(_, secret)| secret).or_else(|| from_environment(name)))
    }
}

fn read_private(path: &Path) -> Result<String> {
    // Opening a pipe would wait for ever.
    if !path.metadata()?.is_file() {
        return Err("it is not a file".into());
    }
    let mut file = File::open(path)?;
    let metadata = file.metadata()?;
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&metadata) & 0o077 != 0 {
        return Err("other users have access to it; run `chmod 600` on it".into());
    }
    if metadata.len() > MAX_FILE_BYTES {
        return Err("it is larger than 1 MiB".into());
    }
    let mut text = String::new();
    file.read_to_string(&mut text).map_err(|error| format!("{error}; save it as UTF-8"))?;
    Ok(text)
}

/// No error quotes a line, since it may be a key.
fn parse(text: &str) -> Result<Vec<(String, Secret)>> {
    let mut entries = std::collections::HashMap::new();
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    for (number, line) in (1..).zip(text.split(['\n', '\r']).map(str::trim)) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (name, value) =
            parse_line(line).ok_or_else(|| format!("line {number} is not `NAME=value`"))?;
        match entries.insert(name.to_ascii_uppercase(), (number, value)) {
            Some((first, other)) if other != value => {
                return Err(format!(
                    "lines {first} and {number} give one name two values; remove one"
                )
                .into());
            }
            _ => {}
        }
    }
    let set = entries.into_iter().filter(|(_, (_, value))| !value.is_empty());
    Ok(set.map(|(name, (_, value))| (name, value.into())).collect())
}

fn parse_line(line: &str) -> Option<(&str, &str)> {
    let (name, rest) = line.split_once('=')?;
    let name = match Vec::from_iter(name.split_whitespace())[..] {
        [name] => name,
        [export, name] if export.eq_ignore_ascii_case("export") => name,
        _ => return None,
    };
    let (value, after) = match rest.trim_start().split_at_checked(1) {
        Some((quote @ ("\"" | "'"), quoted)) => quoted.split_once(quote)?,
        Some(("#", _)) if rest.starts_with(char::is_whitespace) => ("", ""),
        _ => rest.trim_start().split_once(char::is_whitespace).unwrap_or((rest.trim_start(), "")),
    };
    let ends = after.trim_start().is_empty() || after.trim_start().starts_with('#');
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') && value.is_ascii();
    (ends && plain).then_some((name, value))
}
