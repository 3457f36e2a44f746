//! The folder that has the user's sessions, keys and config.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use crate::exit::Exit;

pub(crate) const SERVERS: &str = ".mcp.json";

pub(crate) struct Home(PathBuf);

impl Home {
    pub(crate) fn find() -> Result<Self, Exit> {
        let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let usual =
            if cfg!(target_os = "macos") { "Library/Application Support" } else { ".local/share" };
        let data = || {
            variable("XDG_DATA_HOME")
                .filter(|it| it.is_absolute())
                .or_else(|| Some(std::env::home_dir()?.join(usual)))
        };
        let folder = variable("DSH_HOME").or_else(|| Some(data()?.join("dsh")));
        Ok(Self(std::path::absolute(
            folder.ok_or_else(|| Exit::usage("there is no home folder; set DSH_HOME"))?,
        )?))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// Only its owner can enter it.
    pub(crate) fn create(folder: &Path) -> Result<(), Exit> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
        made.map_err(|error| {
            Exit::usage(format_args!("{} can't be made: {error}; set DSH_HOME", folder.display()))
        })
    }

    /// Each link in `trusted`, with the folder or the file that it names.
    fn links(&self) -> impl Iterator<Item = (PathBuf, PathBuf)> {
        let entries = fs::read_dir(self.0.join("trusted")).into_iter().flatten().flatten();
        entries.filter_map(|entry| Some((entry.path(), entry.path().read_link().ok()?)))
    }

    pub(crate) fn trusted(&self) -> Vec<PathBuf> {
        self.links().map(|(_, folder)| folder).filter(|it| !it.ends_with(SERVERS)).collect()
    }

    pub(crate) fn trusts(&self, folder: &Path) -> bool {
        self.links().any(|(_, it)| it == folder)
    }

    /// Whether its `.mcp.json` was there when it was last trusted. An agent could have made a later one.
    pub(crate) fn trusts_servers(&self, folder: &Path) -> bool {
        self.links().any(|(_, it)| it == folder.join(SERVERS))
    }

    /// For the current folder, which it returns.
    pub(crate) fn set_trust(&self, trusted: bool) -> Result<PathBuf, Exit> {
        let (folder, links) = (std::env::current_dir()?, self.0.join("trusted"));
        let (servers, is_own) =
            (folder.join(SERVERS), |it: &PathBuf| *it == folder || *it == folder.join(SERVERS));
        self.links()
            .filter(|(_, it)| is_own(it))
            .try_for_each(|(link, _)| fs::remove_file(link))?;
        if trusted {
            Self::create(&links)?;
            // A sandbox can guard it only if it exists. In a read-only folder there is no need.
            fs::create_dir(folder.join(".dsh")).ok();
            for target in [&folder].into_iter().chain(servers.is_file().then_some(&servers)) {
                let mut tries =
                    (1_u64..).map(|number| symlink(target, links.join(number.to_string())));
                tries
                    .find(|it| {
                        !it.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::AlreadyExists)
                    })
                    .transpose()?;
            }
        }
        Ok(folder)
    }
}
