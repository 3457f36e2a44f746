//! Running a shell script on a machine, wherever that is.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;

use dsh_core::cordis::BoxFuture;
use dsh_core::world::{Capture, Input, Output, Process};
use futures_util::future::join;
use futures_util::io::BufReader;
use futures_util::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio_util::compat::{TokioAsyncReadCompatExt, TokioAsyncWriteCompatExt};

/// What a transport runs with `sh -c`. The script comes by its input, so no list of processes shows it, and no
/// login shell reads it. `read` takes no byte past the line.
pub(in crate::world) const BOOTSTRAP: &str = r#"IFS= read -r _s && eval "$(printf %b "$_s")""#;

const BEGIN: &[u8] = b"<dsh>\n";

/// A way to start a shell on a machine.
pub(in crate::world) trait Transport: Send + Sync + 'static {
    /// Runs [`BOOTSTRAP`]. The keeper's shell is the first, and lasts as long as the world.
    fn connect(&self, keeper: bool) -> BoxFuture<'_, io::Result<Link>>;

    /// Whether a world that has lost its keeper should be loaded again.
    fn reconnects(&self) -> bool {
        true
    }
}

/// A shell on a machine. Dropping its streams closes them there.
pub(in crate::world) struct Link {
    pub(in crate::world) stdin: Input,
    pub(in crate::world) stdout: Output,
    pub(in crate::world) stderr: Output,
    pub(in crate::world) exit: BoxFuture<'static, io::Result<i32>>,
}

/// A command that runs the one after it, such as `docker exec -i NAME`. An empty one leads to this machine.
pub(in crate::world) struct Prefix(pub(in crate::world) Vec<OsString>);

impl Transport for Prefix {
    fn connect(&self, _: bool) -> BoxFuture<'_, io::Result<Link>> {
        let shell =
            [if self.0.is_empty() { "/bin/sh" } else { "sh" }, "-c", BOOTSTRAP].map(OsString::from);
        Box::pin(async move { Link::through(&[&self.0[..], &shell].concat()) })
    }
}

impl Link {
    pub(in crate::world) fn through(words: &[OsString]) -> io::Result<Self> {
        let mut command = tokio::process::Command::new(&words[0]);
        // In a group of its own, it is spared the user's Ctrl-C.
        command.args(&words[1..]).process_group(0);
        let spawned =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned
            .map_err(|error| io::Error::other(format!("{:?} can't be run: {error}", words[0])))?;
        let no_pipe = || io::Error::from(ErrorKind::BrokenPipe);
        Ok(Self {
            stdin: Box::pin(child.stdin.take().ok_or_else(no_pipe)?.compat_write()),
            stdout: Box::pin(child.stdout.take().ok_or_else(no_pipe)?.compat()),
            stderr: Box::pin(child.stderr.take().ok_or_else(no_pipe)?.compat()),
            exit: Box::pin(async move { Ok(child.wait().await?.code().unwrap_or(255)) }),
        })
    }

    /// Sends `script`, and returns once that has called `begin`.
    pub(in crate::world) async fn start(mut self, script: &Script) -> io::Result<Self> {
        // A shell that never came up says why on its way out.
        self.stdin.write_all(&script.as_line()).await.and(self.stdin.flush().await).ok();
        let (mut stdout, mut line) = (BufReader::new(self.stdout), Vec::new());
        while line != BEGIN {
            line.clear();
            if (&mut stdout).take(1 << 16).read_until(b'\n', &mut line).await? == 0 {
                drop(self.stdin);
                let (code, said) = join(self.exit, text_of(self.stderr)).await;
                return Err(failure(code?, &said));
            }
        }
        Ok(Self { stdout: Box::pin(stdout), ..self })
    }
}

async fn text_of(output: Output) -> String {
    let mut capture = Capture::new(2000);
    Process::drain(output, |bytes| capture.push(bytes)).await;
    capture.finish()
}

/// These codes are those that the scripts give to `fail`.
pub(super) fn failure(code: i32, said: &str) -> io::Error {
    let said = said.trim();
    let kind = match code {
        70 => ErrorKind::NotFound,
        71 => ErrorKind::PermissionDenied,
        72 => ErrorKind::InvalidInput,
        73 => ErrorKind::AlreadyExists,
        74 => ErrorKind::NotADirectory,
        _ if said.is_empty() => {
            return io::Error::other(format!("the machine did not answer (code {code})"));
        }
        _ => ErrorKind::Other,
    };
    io::Error::new(kind, said)
}

/// The text of a script. Whatever is not its own code enters it only as a quoted word.
#[derive(Clone, Default)]
pub(in crate::world) struct Script(Vec<u8>);

impl Script {
    /// The functions in `source`, without its comments, since a shell reads its script byte by byte.
    pub(in crate::world) fn library(mut self, source: &'static str) -> Self {
        for line in
            source.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'))
        {
            self.0.extend([line.as_bytes(), b"\n"].concat());
        }
        self
    }

    pub(in crate::world) fn line(self, code: &'static str) -> Self {
        self.call(code, [""; 0])
    }

    /// Adds a line that calls `function`.
    pub(in crate::world) fn call(
        mut self,
        function: &'static str,
        words: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> Self {
        self.0.extend(function.as_bytes());
        for word in words {
            self.0.extend(b" '");
            for byte in word.as_ref().as_bytes() {
                self.0.extend(if *byte == b'\'' { br"'\''" } else { std::slice::from_ref(byte) });
            }
            self.0.push(b'\'');
        }
        self.0.push(b'\n');
        self
    }

    #[cfg(feature = "remote")]
    pub(in crate::world) fn into_word(self) -> OsString {
        std::os::unix::ffi::OsStringExt::from_vec(self.0)
    }

    pub(super) fn as_line(&self) -> Vec<u8> {
        let mut line = Vec::with_capacity(self.0.len() * 5 / 4);
        for byte in &self.0 {
            match byte {
                b'\n' => line.extend(br"\n"),
                b'\\' => line.extend(br"\\"),
                b' '..=b'~' => line.push(*byte),
                _ => line.extend(format!("\\0{byte:03o}").bytes()),
            }
        }
        line.push(b'\n');
        line
    }
}
