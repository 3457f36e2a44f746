//! The processes of another machine.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use dsh_core::cordis;
use dsh_core::sandbox::Confinement;
use dsh_core::world::{Command, Process, Processes, Streams};
use tokio::sync::OnceCell;

use crate::world::jail::{self, NOT_SEARCHED, PLACEHOLDER_MODE, Survey, bubblewrap};
use crate::world::machine::script::{Link, Script};
use crate::world::machine::supervisor::{Started, second_signal};
use crate::world::machine::{Machine, environment};

pub(super) struct RemoteProcesses {
    machine: Arc<Machine>,
    confines: OnceCell<()>,
}

/// The part of a `find` expression that matches any of `names`.
fn any_of(names: &[&'static str]) -> Vec<&'static str> {
    let tests = names.iter().flat_map(|name| ["-o", "-name", name]).skip(1);
    ["("].into_iter().chain(tests).chain([")"]).collect()
}

impl RemoteProcesses {
    pub(super) fn new(machine: Arc<Machine>) -> Self {
        Self { machine, confines: OnceCell::new() }
    }

    async fn survey(&self, confinement: &Confinement) -> io::Result<Survey> {
        let paths = jail::paths_of(confinement);
        let mut look = Script::default().call("survey", &paths);
        if let Some(project) = &confinement.project {
            let depth = Confinement::GIT_DEPTH.to_string();
            let expression = [
                vec!["-mindepth", "1", "-maxdepth", &depth],
                any_of(&NOT_SEARCHED),
                vec!["-prune", "-o"],
                any_of(&Confinement::GIT_NAMES),
                vec!["-prune", "!", "-type", "l", "-print0"],
            ];
            let words = expression.concat().into_iter().map(OsStr::new);
            look = look.call("find_quietly", [project.as_os_str()].into_iter().chain(words));
        }
        let output = self.machine.workers.run(look, b"").await?;
        let (kinds, of_git) =
            output.split_at_checked(paths.len()).ok_or(io::ErrorKind::UnexpectedEof)?;
        let exists = |(path, kind): &(PathBuf, &u8)| match kind {
            b'+' => jail::reserved(confinement).any(|reserved| reserved == *path),
            kind => **kind != b'-',
        };
        let of_git = of_git.split(|byte| *byte == 0).filter(|path| !path.is_empty());
        Ok(Survey {
            named: paths
                .into_iter()
                .zip(kinds)
                .filter(exists)
                .map(|(path, kind)| (path, *kind != b'f'))
                .collect(),
            // Only what is hidden needs its kind known.
            of_git: of_git.map(|path| (OsStr::from_bytes(path).into(), true)).collect(),
        })
    }

    async fn start(&self, command: Command) -> io::Result<Process> {
        environment::check(&command)?;
        let folder = command.cwd.clone().unwrap_or_else(|| self.machine.places.workspace.clone());
        let (mut words, mut needed) = match &command.confinement {
            Some(confinement) => {
                let mounts = jail::plan(confinement, self.survey(confinement).await?)?;
                (
                    bubblewrap::prefix(&command, &folder, &mounts, &self.machine.processor)?,
                    vec!["bwrap", "flock"],
                )
            }
            None => (Vec::new(), vec![command.program.as_str()]),
        };
        words.extend([&command.program].into_iter().chain(&command.args).map(OsString::from));
        let on_terminal = matches!(command.streams, Streams::Terminal { .. });
        needed.extend(on_terminal.then_some("script"));

        let mut launch = Machine::script()
            .library(include_str!("commands.sh"))
            .line("launch() {")
            .call("keep_only", [self.machine.passed.join(" ")]);
        for (name, value) in &command.env {
            launch = launch.call("export", [format!("{name}={}", value.expose())]);
        }
        launch = match command.streams {
            Streams::Separate => launch.call("exec", words),
            Streams::Merged => launch.call("exec 2>&1; exec", words),
            Streams::Terminal { rows, columns } => {
                let size = ["rows".into(), rows.to_string(), "cols".into(), columns.to_string()];
                let inner = Script::default().call("stty", size).call("exec", words).into_word();
                launch.call("SHELL=/bin/sh exec script -qfec", [inner, "/dev/null".into()])
            }
        };
        let needed = [folder.as_os_str()].into_iter().chain(needed.into_iter().map(OsStr::new));
        launch = launch.line("}").call("prepare", needed);
        if let Some(project) = command.confinement.as_ref().and_then(|it| it.project.as_ref()) {
            let words = [format!("{PLACEHOLDER_MODE:o}").into(), project.clone()];
            launch = launch.call(
                "reserve",
                words.into_iter().chain(
                    command.confinement.iter().flat_map(Confinement::reserved).map(PathBuf::from),
                ),
            );
        }
        let mark = self.machine.new_mark();
        let run =
            [mark.0.to_string(), (mark.0 / 1024).to_string(), second_signal(on_terminal).into()];
        launch = launch.call("run", run);

        // If this is dropped while the command starts, that must still be stopped.
        let (machine, (report, started)) = (self.machine.clone(), tokio::sync::oneshot::channel());
        self.machine.spawn(async move {
            let link = machine.workers.connect(&launch);
            let process = link.await.map(|Link { stdin, stdout, stderr, exit }| {
                let started =
                    Started { mark, on_terminal, exit, may_leave_some: false, group: None };
                Process { stdin, stdout, stderr, tree: machine.supervise(started) }
            });
            report.send(process).ok();
        });
        started.await.map_err(|_| io::Error::other("the world was unloaded"))?
    }
}

#[cordis::service]
impl Processes for RemoteProcesses {
    async fn spawn(&self, command: Command) -> io::Result<Process> {
        if command.confinement.is_some() {
            self.can_confine().await.map_err(jail::refusal)?;
        }
        self.start(command).await
    }

    async fn can_confine(&self) -> Result<(), String> {
        let tried = self.confines.get_or_try_init(|| jail::try_out(|probe| self.start(probe)));
        match tried.await {
            Err(why)
                if [io::ErrorKind::Unsupported, io::ErrorKind::NotFound].contains(&why.kind()) =>
            {
                Err(format!("that machine has no bubblewrap that works: {why}"))
            }
            // A connection that fails is no reason to do without the sandbox.
            _ => Ok(()),
        }
    }
}
