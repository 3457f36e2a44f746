//! Turning a confinement into what an operating system enforces.

pub(super) mod bubblewrap;
pub(super) mod seatbelt;
pub(super) mod seccomp;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use dsh_core::sandbox::{Access, Confinement};
use dsh_core::world::{Command, Process};

/// A folder that is made at a reserved name, so that there is something to mount on, has this mode. The sticky
/// bit tells it from a real one.
pub(super) const PLACEHOLDER_MODE: u32 = 0o1755;

/// Folders that are too large to search for nested repositories before each command.
pub(super) const NOT_SEARCHED: [&str; 3] = [".venv", "node_modules", "target"];

/// Runs a command as the first process of its namespace can't: with signals at their defaults, and someone to
/// collect its orphans. When this exits the kernel kills the rest, so it waits out their grace.
pub(super) const INIT: &str = r#"trap '_stopped=1' TERM; _stopped=; (exec "$@"); _code=$?
while [ -n "$_stopped" ] && kill -0 -1 2>/dev/null; do sleep 0.05; done; exit $_code"#;

/// One step in making a command's view of the files, which starts as all of them, read-only.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Mount {
    pub(super) path: PathBuf,
    pub(super) access: Access,
    pub(super) is_folder: bool,
}

/// What a machine found out for a confinement.
#[derive(Debug, Default)]
pub(super) struct Survey {
    /// Those of [its paths](paths_of) that exist or have a placeholder, and whether each is a folder.
    pub(super) named: BTreeMap<PathBuf, bool>,
    /// The same for what has one of git's names in its project.
    pub(super) of_git: BTreeMap<PathBuf, bool>,
}

pub(super) fn reserved(confinement: &Confinement) -> impl Iterator<Item = PathBuf> {
    confinement
        .project
        .iter()
        .flat_map(|project| confinement.reserved().map(|name| project.join(name)))
}

pub(super) fn paths_of(confinement: &Confinement) -> Vec<PathBuf> {
    confinement.rules.keys().cloned().chain(reserved(confinement)).collect()
}

/// The mounts for `confinement`, outer ones first.
pub(super) fn plan(confinement: &Confinement, survey: Survey) -> io::Result<Vec<Mount>> {
    if confinement.access(Path::new("/")) != Access::Read {
        return Err(io::Error::other(
            "a sandbox can't open or hide all of `/`; choose a folder, or full access",
        ));
    }
    let Survey { named, of_git } = survey;
    let mut mounts = BTreeMap::new();
    for (path, is_folder) in named.iter().chain(&of_git) {
        let (access, mut above) = (confinement.access(path), path.ancestors().skip(1));
        if above.clone().next().is_none_or(|parent| confinement.access(parent) == access) {
            continue;
        }
        mounts.insert(path.as_path(), (access, *is_folder));
        // Renaming a folder on the way would move it out from under its rule. A mount can't be renamed.
        while let Some(folder) = above.next().filter(|it| confinement.access(it) == Access::Write) {
            mounts.insert(folder, (Access::Write, true));
        }
    }
    Ok(mounts
        .into_iter()
        .map(|(path, (access, is_folder))| Mount { path: path.into(), access, is_folder })
        .collect())
}

/// Checks that `spawn` can run a confined command. The error is `Unsupported` if that started and failed.
pub(super) async fn try_out<Fut>(spawn: impl FnOnce(Command) -> Fut) -> io::Result<()>
where
    Fut: Future<Output = io::Result<Process>>,
{
    let probe = Command::new("true").cwd("/").confined(Some(Confinement::default()));
    match spawn(probe).await?.finish(b"").await? {
        finished if finished.code == 0 => Ok(()),
        finished => Err(io::Error::new(io::ErrorKind::Unsupported, finished.stderr.trim())),
    }
}

pub(super) fn refusal(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, format!("the command did not run, since {why}"))
}
