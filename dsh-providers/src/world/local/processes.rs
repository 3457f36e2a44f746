//! The processes of this machine.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use dsh_core::cordis;
use dsh_core::sandbox::Confinement;
use dsh_core::world::{Command, Process, Processes, Signal, Streams};
use rustix::process::{self as os, Pid, WaitId, WaitIdOptions, WaitOptions};
use tokio::sync::{OnceCell, oneshot};

use super::child::{self, Launch};
use super::placeholders::Placeholders;
use super::streams::{self, End, Ends};
use super::survey::Surveyor;
use crate::world::failed_at;
use crate::world::jail::{self, bubblewrap, seatbelt};
use crate::world::machine::supervisor::Started;
use crate::world::machine::{Machine, environment};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Jailer {
    Namespaces,
    Bubblewrap,
    Seatbelt,
}

pub(super) struct LocalProcesses {
    machine: Arc<Machine>,
    surveyor: Arc<Surveyor>,
    candidates: &'static [Jailer],
    /// The first of those that works here.
    jailer: OnceCell<Jailer>,
}

impl LocalProcesses {
    pub(super) fn new(machine: Arc<Machine>, only_bubblewrap: bool) -> Self {
        let candidates: &[_] = match std::env::consts::OS {
            _ if only_bubblewrap => &[Jailer::Bubblewrap],
            "linux" => &[Jailer::Namespaces, Jailer::Bubblewrap],
            "macos" => &[Jailer::Seatbelt],
            _ => &[],
        };
        Self { machine, surveyor: Arc::default(), candidates, jailer: OnceCell::new() }
    }

    async fn jailer(&self) -> Result<Jailer, String> {
        let choose = async {
            let mut why = String::from("this machine has no sandbox that works");
            for jailer in self.candidates {
                match jail::try_out(|probe| self.start(probe, Some(*jailer))).await {
                    Ok(()) => return Ok(*jailer),
                    Err(error) => why += &format!("; {jailer:?}: {error}"),
                }
            }
            Err(why)
        };
        self.jailer.get_or_try_init(|| choose).await.copied()
    }

    async fn start(&self, command: Command, jailer: Option<Jailer>) -> io::Result<Process> {
        environment::check(&command)?;
        let (mark, machine) = (self.machine.new_mark(), self.machine.clone());
        let folder = command.cwd.clone().unwrap_or_else(|| machine.places.workspace.clone());
        let on_terminal = matches!(command.streams, Streams::Terminal { .. });
        let ((report_start, started), (report_exit, exit)) =
            (oneshot::channel(), oneshot::channel());
        let (executor, surveyor) = (tokio::runtime::Handle::current(), self.surveyor.clone());

        // Tokio waits only for processes that it starts itself.
        let wait = move || {
            let mounts = command.confinement.as_ref().filter(|_| jailer != Some(Jailer::Seatbelt));
            let placeholders = match mounts.map(Placeholders::new).transpose() {
                Ok(placeholders) => placeholders,
                Err(error) => return drop(report_start.send(Err(error))),
            };
            let launched = prepare(&machine, &surveyor, &command, folder, jailer).and_then(
                |(mut words, launch)| {
                    let _reactor = executor.enter();
                    let ends = streams::connect(&mut words, command.streams)?;
                    let pid = child::spawn(words, Launch { mark, on_terminal, ..launch });
                    Ok((
                        pid.map_err(|error| {
                            failed_at(command.program.as_ref(), error.kind(), error)
                        })?,
                        ends,
                    ))
                },
            );
            let (pid, ends) = match launched {
                Ok(launched) => launched,
                Err(error) => return drop((placeholders, report_start.send(Err(error)))),
            };
            let (held, released) = mpsc::channel::<()>();
            report_start
                .send(Ok((Group { pid, terminal: ends.terminal.clone(), _held: held }, ends)))
                .ok();
            let code = exit_code(pid);
            drop(placeholders);
            report_exit.send(code).ok();
            // Until it is collected, its number can't go to another process.
            released.recv().ok();
            os::waitpid(Some(pid), WaitOptions::empty()).ok();
        };
        std::thread::Builder::new().name("dsh-process".into()).spawn(wait)?;

        let (group, Ends { stdin, stdout, stderr, .. }) =
            started.await.map_err(io::Error::other)??;
        let tree = self.machine.supervise(Started {
            mark,
            on_terminal,
            exit: Box::pin(async { exit.await.map_err(io::Error::other)? }),
            may_leave_some: jailer.is_none_or(|jailer| jailer == Jailer::Seatbelt),
            group: Some(Box::new(move |signal| group.signal(signal))),
        });
        Ok(Process { stdin, stdout, stderr, tree })
    }
}

fn prepare(
    machine: &Machine,
    surveyor: &Surveyor,
    command: &Command,
    folder: PathBuf,
    jailer: Option<Jailer>,
) -> io::Result<(std::process::Command, Launch)> {
    if !folder.is_dir() {
        return Err(failed_at(&folder, ErrorKind::NotFound, "there is no such folder"));
    }
    let mut launch = Launch::default();
    let plan = |confinement: &Confinement| jail::plan(confinement, surveyor.survey(confinement));
    let mut words = match jailer.zip(command.confinement.as_ref()) {
        None => Vec::new(),
        Some((Jailer::Seatbelt, confinement)) => seatbelt::prefix(confinement),
        Some((Jailer::Bubblewrap, it)) => {
            bubblewrap::prefix(command, &folder, &plan(it)?, &machine.processor)?
        }
        Some((Jailer::Namespaces, it)) => {
            launch.confine(&plan(it)?, &folder, it.network)?;
            ["/bin/sh", "-c", jail::INIT, "sh"].map(OsString::from).into()
        }
    };
    words.extend([&command.program].into_iter().chain(&command.args).map(OsString::from));
    let mut process = std::process::Command::new(&words[0]);
    process.args(&words[1..]).current_dir(folder).env_clear();
    process.envs(machine.passed.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    process.envs(command.env.iter().map(|(name, value)| (name, value.expose())));
    Ok((process, launch))
}

fn exit_code(pid: Pid) -> io::Result<i32> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    let status = rustix::io::retry_on_intr(|| os::waitid(WaitId::Pid(pid), options))?;
    let code = status
        .and_then(|it| it.exit_status().or(it.terminating_signal().map(|signal| 128 + signal)));
    code.ok_or_else(|| io::Error::other("the process has no exit status"))
}

/// A process's group, which is killed when this is dropped.
struct Group {
    pid: Pid,
    terminal: Option<End>,
    _held: mpsc::Sender<()>,
}

impl Group {
    fn signal(&self, signal: Signal) {
        let signal = match signal {
            Signal::Interrupt => os::Signal::INT,
            Signal::Terminate => os::Signal::TERM,
            Signal::Kill => os::Signal::KILL,
            Signal::Suspend => os::Signal::TSTP,
            Signal::HangUp => os::Signal::HUP,
        };
        let foreground =
            self.terminal.as_ref().and_then(|End(end)| rustix::termios::tcgetpgrp(end).ok());
        os::kill_process_group(foreground.unwrap_or(self.pid), signal).ok();
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        os::kill_process_group(self.pid, os::Signal::KILL).ok();
    }
}

#[cordis::service]
impl Processes for LocalProcesses {
    async fn spawn(&self, command: Command) -> io::Result<Process> {
        let jailer = match command.confinement {
            Some(_) => Some(self.jailer().await.map_err(jail::refusal)?),
            None => None,
        };
        self.start(command, jailer).await
    }

    async fn can_confine(&self) -> Result<(), String> {
        self.jailer().await.map(drop)
    }
}
