//! The pipes or the terminal of a local process.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::process::Command;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use dsh_core::world::{Input, Output, Streams};
use futures_util::{AsyncRead, AsyncWrite};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::pty::{self, OpenptFlags};
use tokio::io::unix::AsyncFd;

/// Our ends.
pub(super) struct Ends {
    pub(super) stdin: Input,
    pub(super) stdout: Output,
    pub(super) stderr: Output,
    pub(super) terminal: Option<End>,
}

/// Gives `command` the other ends.
pub(super) fn connect(command: &mut Command, streams: Streams) -> io::Result<Ends> {
    let nothing = Box::pin(futures_util::io::empty());
    if let Streams::Terminal { rows, columns } = streams {
        let (ours, theirs) = terminal(rows, columns)?;
        command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
        let (stdin, stdout) = (Box::pin(ours.clone()), Box::pin(ours.clone()));
        return Ok(Ends { stdin, stdout, stderr: nothing, terminal: Some(ours) });
    }
    let ((their_input, stdin), (stdout, their_output)) = (io::pipe()?, io::pipe()?);
    let (stderr, their_errors): (Output, _) = match streams {
        Streams::Merged => (nothing, their_output.try_clone()?),
        _ => io::pipe().and_then(|(ours, theirs)| Ok((Box::pin(End::new(ours)?) as _, theirs)))?,
    };
    command.stdin(their_input).stdout(their_output).stderr(their_errors);
    Ok(Ends {
        stdin: Box::pin(End::new(stdin)?),
        stdout: Box::pin(End::new(stdout)?),
        stderr,
        terminal: None,
    })
}

fn terminal(rows: u16, columns: u16) -> io::Result<(End, OwnedFd)> {
    #[cfg(target_os = "linux")]
    let ours = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    #[cfg(not(target_os = "linux"))]
    let ours = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    rustix::io::fcntl_setfd(&ours, rustix::io::FdFlags::CLOEXEC)?;
    pty::grantpt(&ours).and_then(|()| pty::unlockpt(&ours))?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let theirs = rustix::fs::open(pty::ptsname(&ours, Vec::new())?, flags, Mode::empty())?;
    let size =
        rustix::termios::Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    rustix::termios::tcsetwinsize(&theirs, size)?;
    Ok((End::new(ours)?, theirs))
}

#[derive(Clone)]
pub(super) struct End(pub(super) Arc<AsyncFd<OwnedFd>>);

impl End {
    #[allow(
        deprecated,
        reason = "`AsyncFd::new` is sound for an `OwnedFd`, and its successor is `unsafe`"
    )]
    fn new(end: impl Into<OwnedFd>) -> io::Result<Self> {
        let end = end.into();
        rustix::io::ioctl_fionbio(&end, true)?;
        Ok(Self(Arc::new(AsyncFd::new(end)?)))
    }
}

impl AsyncRead for End {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            let read = ready!(self.0.poll_read_ready(cx))?.try_io(|end| {
                match rustix::io::read(end, &mut *buffer) {
                    // That is how a terminal says that its other end is closed.
                    Err(Errno::IO) => Ok(0),
                    read => Ok(read?),
                }
            });
            if let Ok(read) = read {
                return Poll::Ready(read);
            }
        }
    }
}

impl AsyncWrite for End {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut ready = ready!(self.0.poll_write_ready(cx))?;
            if ready.ready().is_write_closed() {
                return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
            }
            if let Ok(written) = ready.try_io(|end| Ok(rustix::io::write(end, bytes)?)) {
                return Poll::Ready(written);
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
