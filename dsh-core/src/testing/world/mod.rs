//! The suites for worlds. Each works in a folder of the workspace, which it removes.

mod confinement;
mod files;
mod processes;
mod search;

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use cordis::{Context, Result};

use crate::world::{Command, Expect, Finished, Fs, Processes, Shell};

macro_rules! promises {
    ($subject:literal, $with:expr, $($module:ident::$check:ident,)*) => {$(
        let checked = async {
            $with.clear().await?;
            $module::$check(&$with).await?;
            Ok::<_, cordis::Error>($with.fs.remove(&$with.folder).await?)
        };
        if let Err(error) = Box::pin(checked).await {
            panic!("{} the promise that {}: {error}", $subject, stringify!($check).replace('_', " "));
        }
    )*};
}

/// Checks that an [`Fs`] keeps its promises: reading, guarded writes, errors, and searches with their ignore files.
///
/// # Panics
/// At the first promise that is broken, which it names.
pub async fn check_fs(fs: &dyn Fs) {
    let files = Files::new(fs);
    promises! { "the files break", files,
        files::what_is_written_is_read_back,
        files::a_write_replaces_only_what_it_expects,
        files::of_many_writes_at_once_one_succeeds,
        files::any_name_is_just_a_name,
        files::errors_have_their_kinds,
        search::globs_match_names_and_paths,
        search::patterns_find_lines_in_text_files,
        search::ignore_files_are_heeded,
        search::limits_keep_the_first_and_count_all,
    }
}

/// Checks the [`Fs`], [`Processes`] and [`Shell`] that `ctx` sees, which must be those of one Unix machine:
/// [`check_fs`], links and permissions, streams, terminals, and that no process outlives its tree.
///
/// # Panics
/// At the first promise that is broken, which it names.
pub async fn check_world(ctx: &Context) {
    let (fs, processes, shell) = services(ctx);
    check_fs(&*fs).await;
    let world = World { files: Files::new(&*fs), processes: &*processes, shell: &*shell };
    promises! { "the world breaks", world,
        files::links_are_followed_only_by_resolve,
        files::a_write_keeps_permissions,
        processes::words_reach_a_program_as_they_are,
        processes::streams_carry_any_bytes,
        processes::what_is_missing_is_not_found,
        processes::a_tree_ends_with_its_process,
        processes::stop_asks_and_then_kills,
        processes::a_terminal_is_real,
    }
}

/// Checks that the [`Processes`] that `ctx` sees enforce a [`Confinement`](crate::sandbox::Confinement) on files.
///
/// # Panics
/// At the first promise that is broken, which it names.
pub async fn check_confinement(ctx: &Context) {
    let (fs, processes, shell) = services(ctx);
    let world = World { files: Files::new(&*fs), processes: &*processes, shell: &*shell };
    promises! { "the sandbox breaks", world,
        confinement::only_what_is_granted_can_be_changed,
        confinement::what_is_hidden_stays_hidden,
        confinement::nothing_that_git_or_the_harness_runs_can_be_planted,
        confinement::a_confined_tree_ends_whole,
    }
}

type Shared<T> = std::sync::Arc<T>;

fn services(ctx: &Context) -> (Shared<dyn Fs>, Shared<dyn Processes>, Shared<dyn Shell>) {
    match (ctx.get(), ctx.get(), ctx.get()) {
        (Some(fs), Some(processes), Some(shell)) => (fs, processes, shell),
        _ => panic!("a world must provide `fs`, `subprocess` and `shell`"),
    }
}

struct Files<'a> {
    fs: &'a dyn Fs,
    folder: PathBuf,
}

impl<'a> Files<'a> {
    fn new(fs: &'a dyn Fs) -> Self {
        Self { fs, folder: fs.places().workspace.join("dsh check") }
    }

    async fn clear(&self) -> Result<()> {
        self.fs.remove(&self.folder).await?;
        Ok(self.fs.create_folder(&self.folder).await?)
    }

    fn at(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.join(name)
    }

    async fn put(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let written =
            self.fs.write(&self.at(name), content.as_ref().into(), Expect::Anything).await?;
        written.map(drop).ok_or("a write that expects anything was refused".into())
    }

    async fn text(&self, name: &str) -> Result<String> {
        Ok(String::from_utf8(self.fs.read(&self.at(name), 0..u64::MAX).await?)?)
    }

    async fn names(&self) -> Result<Vec<String>> {
        let entries = self.fs.list(&self.folder).await?.into_iter();
        let mut names =
            Vec::from_iter(entries.map(|entry| entry.name.to_string_lossy().into_owned()));
        names.sort_unstable();
        Ok(names)
    }
}

struct World<'a> {
    files: Files<'a>,
    processes: &'a dyn Processes,
    shell: &'a dyn Shell,
}

impl<'a> std::ops::Deref for World<'a> {
    type Target = Files<'a>;

    fn deref(&self) -> &Files<'a> {
        &self.files
    }
}

impl World<'_> {
    fn script(&self, script: &str) -> Command {
        self.shell.script(script).cwd(&self.folder)
    }

    async fn finish(&self, command: Command) -> Result<Finished> {
        Ok(self.processes.spawn(command).await?.finish(b"").await?)
    }

    /// The output of a script that must succeed.
    async fn run(&self, script: &str) -> Result<String> {
        let finished = self.finish(self.script(script)).await?;
        same((script, finished.code, &*finished.stderr), (script, 0, "")).map(|()| finished.stdout)
    }
}

#[track_caller]
pub(super) fn same<T: PartialEq<U> + Debug, U: Debug>(found: T, expected: U) -> Result<()> {
    let at = std::panic::Location::caller();
    let differs = || {
        format!("found {:.2000}, where {expected:?} is right ({at})", format!("{found:?}")).into()
    };
    (found == expected).then_some(()).ok_or_else(differs)
}

fn kind_of<T>(result: std::io::Result<T>) -> Option<std::io::ErrorKind> {
    result.err().map(|error| error.kind())
}
