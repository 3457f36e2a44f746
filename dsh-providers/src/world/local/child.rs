//! What happens in a new process before it runs its program. This is the only `unsafe` code in dsh.
//!
//! Between `fork` and `exec` a process may not allocate or lock, since another thread may have held the lock.
//! All that runs there works on what was prepared before, and makes only system calls.

#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{self as os, Pid};

use crate::world::jail::Mount;
use crate::world::machine::Mark;

#[derive(Default)]
pub(super) struct Launch {
    pub(super) mark: Mark,
    pub(super) on_terminal: bool,
    #[cfg(target_os = "linux")]
    pub(super) namespaces: Option<super::namespaces::Namespaces>,
}

impl Launch {
    #[cfg(target_os = "linux")]
    pub(super) fn confine(
        &mut self,
        mounts: &[Mount],
        folder: &Path,
        network: bool,
    ) -> io::Result<()> {
        self.namespaces = Some(super::namespaces::Namespaces::new(mounts, folder, network)?);
        Ok(())
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn confine(&mut self, _: &[Mount], _: &Path, _: bool) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// Starts `command` as the leader of a session, and a child of this process.
pub(super) fn spawn(mut command: Command, launch: Launch) -> io::Result<Pid> {
    let Launch { mark, on_terminal, .. } = launch;
    #[cfg(target_os = "linux")]
    let moved = linux::move_first(&mut command, mark, launch.namespaces)?;
    let detach = move || {
        os::setsid()?;
        if on_terminal {
            os::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        Ok(())
    };
    // SAFETY: `detach` makes two system calls, and nothing else.
    let spawned = unsafe { command.pre_exec(detach) }.spawn();
    drop(command);
    #[cfg(target_os = "linux")]
    if let Some(moved) = moved {
        return linux::follow(spawned, moved);
    }
    Ok(Pid::from_child(&spawned?))
}

#[cfg(target_os = "linux")]
pub(super) mod linux {
    use std::io::{self, PipeReader, Read};
    use std::os::fd::{AsRawFd, BorrowedFd};
    use std::os::unix::process::CommandExt;
    use std::process::{Child, Command};

    use rustix::net::{AddressFamily, SocketFlags, SocketType};
    use rustix::process::{self as os, Pid, Resource, Rlimit, WaitOptions};

    use crate::world::local::namespaces::Namespaces;
    use crate::world::machine::Mark;

    fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
    }

    /// Makes `command` mark itself, and move into `namespaces`. No process can enter a new one for process ids,
    /// so it goes on as a copy that is also our child, whose number comes by the pipe.
    pub(super) fn move_first(
        command: &mut Command,
        Mark(mark): Mark,
        namespaces: Option<Namespaces>,
    ) -> io::Result<Option<PipeReader>> {
        let (reader, writer) = namespaces.as_ref().map(|_| io::pipe()).transpose()?.unzip();
        let mut move_into = namespaces.zip(writer);
        let first = move || {
            os::setrlimit(
                Resource::Rss,
                Rlimit { current: Some(mark), ..os::getrlimit(Resource::Rss) },
            )
            .ok();
            // SAFETY: it takes no pointer, and closes nothing before `exec`.
            let kept_from_it = unsafe {
                libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
            };
            let Some((namespaces, writer)) = &mut move_into else { return Ok(()) };
            checked(kept_from_it)?;
            let flags = namespaces.flags() | libc::CLONE_PARENT | libc::SIGCHLD;
            // SAFETY: with no stack and no shared memory this is a `fork`, in a process that has one thread.
            match checked(unsafe {
                libc::syscall(
                    libc::SYS_clone,
                    flags as libc::c_ulong,
                    0usize,
                    0usize,
                    0usize,
                    0usize,
                )
            })? {
                0 => namespaces.enter(),
                copy => {
                    rustix::io::write(&*writer, &(copy as i32).to_ne_bytes()).ok();
                    // SAFETY: it runs no destructor and no handler.
                    unsafe { libc::_exit(0) }
                }
            }
        };
        // SAFETY: `first`, and `Namespaces::enter`, only make system calls and fill slots that exist already.
        unsafe { command.pre_exec(first) };
        Ok(reader)
    }

    /// Collects the process that made the copy, and returns the copy.
    pub(super) fn follow(spawned: io::Result<Child>, mut pipe: PipeReader) -> io::Result<Pid> {
        let waited = spawned.and_then(|mut first| first.wait());
        let mut number = [0; 4];
        let copy = pipe
            .read_exact(&mut number)
            .ok()
            .and_then(|()| Pid::from_raw(i32::from_ne_bytes(number)));
        if waited.is_err() && copy.is_some() {
            os::waitpid(copy, WaitOptions::empty()).ok();
        }
        let failed = |error| io::Error::other(format!("its sandbox could not be set up: {error}"));
        waited
            .map_err(failed)
            .and_then(|_| copy.ok_or_else(|| failed(io::ErrorKind::UnexpectedEof.into())))
    }

    /// Sets `MOUNT_ATTR_…` flags on a mount, and with `recursive` on those below it.
    pub(in crate::world::local) fn restrict(
        mount: BorrowedFd<'_>,
        flags: u64,
        recursive: bool,
    ) -> io::Result<()> {
        let change =
            libc::mount_attr { attr_set: flags, attr_clr: 0, propagation: 0, userns_fd: 0 };
        let how = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
        // SAFETY: the pointers are to a C string and to a struct of the size given, which outlive the call.
        let result = unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                mount.as_raw_fd(),
                c"".as_ptr(),
                how,
                &raw const change,
                size_of_val(&change),
            )
        };
        checked(result).map(drop)
    }

    pub(in crate::world::local) fn start_loopback() -> io::Result<()> {
        let socket = rustix::net::socket_with(
            AddressFamily::INET,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let mut request = [0u8; size_of::<libc::ifreq>()];
        request[..2].copy_from_slice(b"lo");
        request[libc::IFNAMSIZ..][..2].copy_from_slice(&(libc::IFF_UP as u16).to_ne_bytes());
        // SAFETY: the kernel reads one `ifreq`, a name and then flags, which is the size of `request`.
        checked(unsafe {
            libc::syscall(libc::SYS_ioctl, socket.as_raw_fd(), libc::SIOCSIFFLAGS, request.as_ptr())
        })
        .map(drop)
    }

    pub(in crate::world::local) fn filter_calls(filter: &[[u8; 8]]) -> io::Result<()> {
        let program = libc::sock_fprog {
            len: filter.len() as u16,
            filter: filter.as_ptr().cast_mut().cast(),
        };
        // SAFETY: the kernel only reads `program`, and as many instructions of 8 bytes as `filter` has.
        checked(unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program)
        })
        .map(drop)
    }
}
