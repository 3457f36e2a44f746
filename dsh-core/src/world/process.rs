//! The seams for processes and the shell.

use std::fmt;
use std::io;
use std::ops::Deref;
use std::path::PathBuf;
use std::pin::Pin;

use cordis::BoxFuture;
use futures_util::future::join4;
use futures_util::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use schemars::JsonSchema;
use serde::Deserialize;

use super::Capture;
use crate::credentials::Secret;
use crate::sandbox::Confinement;

/// Starts the processes of a world. Unloading the world ends them all.
///
/// Test a provider with `testing::check_world` and `testing::check_confinement`.
#[cordis::service(name = "subprocess")]
pub trait Processes {
    /// Starts `command`. It fails, and nothing runs, if its confinement can't be enforced whole. A missing
    /// folder, or without a confinement a missing program, is an error of the kind `NotFound`.
    async fn spawn(&self, command: Command) -> io::Result<Process>;

    /// `Ok` if it can enforce a [`Confinement`], and otherwise why not.
    async fn can_confine(&self) -> Result<(), String>;
}

/// The shell of a world, which speaks POSIX `sh` or more.
///
/// Test a provider with `testing::check_world`.
#[cordis::service(name = "shell")]
pub trait Shell {
    /// The command that runs `script` in a new shell.
    fn script(&self, script: &str) -> Command;

    /// The command for a shell that reads its input and no start-up file.
    fn session(&self) -> Command;
}

/// What to start. Of the harness's environment it gets only what the world passes on, such as `PATH`.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[must_use]
pub struct Command {
    /// A path, or a name to find in `PATH`.
    pub program: String,
    /// Its arguments, which no shell reads.
    pub args: Vec<String>,
    /// Its absolute folder, if that is not the world's workspace.
    pub cwd: Option<PathBuf>,
    /// More variables.
    pub env: Vec<(String, Secret)>,
    /// Where its output goes.
    pub streams: Streams,
    /// What it and all that it starts are held to.
    pub confinement: Option<Confinement>,
}

/// How a process is connected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Streams {
    /// By three pipes.
    Separate,
    /// Its errors go to its output, in the order in which they were written.
    Merged,
    /// By a terminal, which is its input and output.
    Terminal {
        /// Its height.
        rows: u16,
        /// Its width.
        columns: u16,
    },
}

impl Command {
    /// A command with no arguments and no confinement.
    pub fn new(program: impl Into<String>) -> Self {
        let (program, args, env) = (program.into(), Vec::new(), Vec::new());
        Self { program, args, cwd: None, env, streams: Streams::Separate, confinement: None }
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item: Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets its folder.
    pub fn cwd(self, folder: impl Into<PathBuf>) -> Self {
        Self { cwd: Some(folder.into()), ..self }
    }

    /// Sets a variable.
    pub fn env(mut self, name: impl Into<String>, value: impl AsRef<str>) -> Self {
        self.env.push((name.into(), Secret::exact(value.as_ref())));
        self
    }

    /// Sets how it is connected.
    pub fn streams(self, streams: Streams) -> Self {
        Self { streams, ..self }
    }

    /// Sets its confinement.
    pub fn confined(self, confinement: Option<Confinement>) -> Self {
        Self { confinement, ..self }
    }
}

/// The input of a process. Dropping a pipe closes it.
pub type Input = Pin<Box<dyn AsyncWrite + Send>>;

/// An output of a process, which waits while no one reads. It ends when the process's tree has.
pub type Output = Pin<Box<dyn AsyncRead + Send>>;

/// A running process.
pub struct Process {
    /// Its input.
    pub stdin: Input,
    /// Its output.
    pub stdout: Output,
    /// Its errors, if they are [separate](Streams::Separate).
    pub stderr: Output,
    /// It, and all that it starts.
    pub tree: Tree,
}

impl fmt::Debug for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Process").finish_non_exhaustive()
    }
}

/// What a process left. Of long output it has the two ends, as a [`Capture`] keeps them.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finished {
    /// Its [exit code](Control::wait).
    pub code: i32,
    /// Whether it was stopped.
    pub stopped: bool,
    /// Its output.
    pub stdout: String,
    /// Its errors.
    pub stderr: String,
}

impl Process {
    /// Gives it `input` and reads its output until its tree has ended.
    ///
    /// # Errors
    /// If its world is lost meanwhile.
    pub async fn finish(self, input: &[u8]) -> io::Result<Finished> {
        self.finish_or_stop(input, std::future::pending::<()>()).await
    }

    /// Like [`finish`](Self::finish), but [stops](Control::stop) it if `stop` comes first.
    ///
    /// # Errors
    /// If its world is lost meanwhile.
    pub async fn finish_or_stop(self, input: &[u8], stop: impl Future) -> io::Result<Finished> {
        let Self { mut stdin, stdout, stderr, tree } = self;
        let (mut out, mut err) = (Capture::default(), Capture::default());
        // A process need not read its input.
        let feed = async move { stdin.write_all(input).await.and(stdin.close().await).ok() };
        let (read_out, read_err) = (
            Self::drain(stdout, |bytes| out.push(bytes)),
            Self::drain(stderr, |bytes| err.push(bytes)),
        );
        let (ended, ..) = join4(tree.wait_or_stop(stop), feed, read_out, read_err).await;
        let (code, stopped) = ended?;
        Ok(Finished { code, stopped, stdout: out.finish(), stderr: err.finish() })
    }

    /// Passes all that `output` gives to `sink`.
    pub async fn drain(mut output: Output, mut sink: impl FnMut(&[u8])) {
        let mut buffer = vec![0; 64 * 1024];
        while let Ok(len @ 1..) = output.read(&mut buffer).await {
            sink(&buffer[..len]);
        }
    }
}

/// A provider's hold on a process and all that it starts. What is left of them when the process exits is
/// killed.
pub trait Control: Send + Sync + 'static {
    /// The process's exit code, or 128 plus the signal that ended it, once none of them is left. It fails if
    /// the world is lost first.
    fn wait(&self) -> BoxFuture<'static, io::Result<i32>>;

    /// Asks them all to end, and kills those that haven't after three seconds. It returns at once.
    fn stop(&self);

    /// Signals what runs in the foreground of the process's terminal, or all of them if it has none.
    fn signal(&self, signal: Signal) -> BoxFuture<'static, io::Result<()>>;
}

/// The [`Control`] of a process. Dropping it stops the process.
pub struct Tree(Box<dyn Control>);

impl Tree {
    /// For providers.
    pub fn new(control: impl Control) -> Self {
        Self(Box::new(control))
    }

    /// [Waits](Control::wait), and [stops](Control::stop) the tree if `stop` comes first. Returns the exit
    /// code, and whether it did.
    ///
    /// # Errors
    /// If its world is lost meanwhile.
    pub async fn wait_or_stop(&self, stop: impl Future) -> io::Result<(i32, bool)> {
        use futures_util::future::{Either, select};
        match select(self.wait(), std::pin::pin!(stop)).await {
            Either::Left((code, _)) => Ok((code?, false)),
            Either::Right((_, ended)) => {
                self.stop();
                Ok((ended.await?, true))
            }
        }
    }
}

impl Deref for Tree {
    type Target = dyn Control;

    fn deref(&self) -> &dyn Control {
        &*self.0
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl fmt::Debug for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tree").finish_non_exhaustive()
    }
}

/// A signal for a process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum Signal {
    /// As Ctrl-C does.
    #[serde(rename = "SIGINT")]
    Interrupt,
    /// Asks it to end.
    #[serde(rename = "SIGTERM")]
    Terminate,
    /// Ends it.
    #[serde(rename = "SIGKILL")]
    Kill,
    /// As Ctrl-Z does.
    #[serde(rename = "SIGTSTP")]
    Suspend,
    /// As closing its terminal does.
    #[serde(rename = "SIGHUP")]
    HangUp,
}
