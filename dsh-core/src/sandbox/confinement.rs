//! What a command or a file tool may reach.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// What may be done with a file, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Nothing.
    Hidden,
    /// Reading.
    Read,
    /// Reading and changing.
    Write,
}

/// The limits of a command. By default it can read every file, change none, and reach no network. It can't
/// signal or inspect another process, or open a socket in the file system.
///
/// All its paths must be [resolved](crate::world::Fs::resolve).
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Confinement {
    /// The access to each path and all below it. The longest that fits counts.
    pub rules: BTreeMap<PathBuf, Access>,
    /// A project's folder, in which what git or the harness would run can't be changed, whatever the rules say.
    ///
    /// That is its [`RESERVED`](Self::RESERVED) names, which can't be made either, and whatever lies below with
    /// one of the [`GIT_NAMES`](Self::GIT_NAMES). For a command, the latter holds of what exists when it starts,
    /// down to [`GIT_DEPTH`](Self::GIT_DEPTH).
    pub project: Option<PathBuf>,
    /// More names in `project` that can't be changed or made.
    pub also_reserved: BTreeSet<String>,
    /// Whether it may use the network. Without, it has only a loopback of its own.
    pub network: bool,
}

impl Confinement {
    /// A project's config, and its repository.
    pub const RESERVED: [&str; 2] = [".dsh", ".git"];
    /// Where git finds programs to run.
    pub const GIT_NAMES: [&str; 3] = [".git", ".githooks", ".husky"];
    /// How many levels of folders are searched for those.
    pub const GIT_DEPTH: usize = 4;

    /// The names in [`project`](Self::project) that can't be changed or made.
    pub fn reserved(&self) -> impl Iterator<Item = &str> {
        Self::RESERVED.into_iter().chain(self.also_reserved.iter().map(String::as_str))
    }

    /// Sets the access to `path`. Of two for one path, the lesser stays.
    pub fn set(&mut self, path: impl Into<PathBuf>, access: Access) {
        self.rules.entry(path.into()).and_modify(|old| *old = access.min(*old)).or_insert(access);
    }

    /// The access to `path`.
    pub fn access(&self, path: &Path) -> Access {
        // Some file systems ignore case, so whatever restricts does too.
        let fitting = self.rules.iter().filter(|(rule, access)| match access {
            Access::Write => path.starts_with(rule),
            _ => starts_with_in_any_case(path, rule),
        });
        let nearest =
            fitting.max_by_key(|(rule, access)| (rule.iter().count(), std::cmp::Reverse(**access)));
        let access = nearest.map_or(Access::Read, |(_, access)| *access);
        let inner = self.project.as_ref().and_then(|project| path.strip_prefix(project).ok());
        let guarded = inner.into_iter().flatten().enumerate().any(|(depth, part)| {
            let is_one_of =
                |names: &[&str]| names.iter().any(|name| part.eq_ignore_ascii_case(name));
            is_one_of(&Self::GIT_NAMES)
                || depth == 0 && self.reserved().any(|name| part.eq_ignore_ascii_case(name))
        });
        if guarded { access.min(Access::Read) } else { access }
    }
}

fn starts_with_in_any_case(path: &Path, start: &Path) -> bool {
    let mut parts = path.iter();
    start.iter().all(|part| parts.next().is_some_and(|it| it.eq_ignore_ascii_case(part)))
}
