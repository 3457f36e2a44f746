//! The sandbox of Linux 5.12 and later, which needs no privilege and no other program.
//!
//! [`Namespaces::enter`] runs between `fork` and `exec`, so it must not allocate or lock.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use dsh_core::sandbox::Access;
use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags,
};
use rustix::thread::CapabilitySet;

use super::child::linux::{filter_calls, restrict, start_loopback};
use crate::world::jail::{Mount, seccomp};

const PLAIN: u64 = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV;
const READ_ONLY: u64 = PLAIN | MOUNT_ATTR_RDONLY;

const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&CStr, &CStr); 5] = [
    (c"/dev/fd", c"/proc/self/fd"),
    (c"/dev/stdin", c"/proc/self/fd/0"),
    (c"/dev/stdout", c"/proc/self/fd/1"),
    (c"/dev/stderr", c"/proc/self/fd/2"),
    (c"/dev/ptmx", c"pts/ptmx"),
];

pub(super) struct Namespaces {
    /// The files that map the user and the group to themselves, with what to write there.
    identity: [(&'static CStr, String); 3],
    steps: Vec<Step>,
    folder: CString,
    network: bool,
    filter: Vec<[u8; 8]>,
}

struct Step {
    source: Source,
    target: CString,
    /// In a new file system, the folders to make first; and then the target, if it is a file.
    make: Option<(Vec<CString>, bool)>,
    /// `MOUNT_ATTR_…` flags, which a new file system gets once it is filled.
    flags: u64,
    mount: Option<OwnedFd>,
}

enum Source {
    Copy(CString),
    New(&'static CStr, &'static [(&'static CStr, &'static CStr)]),
}

const EMPTY: Source = Source::New(c"tmpfs", &[(c"mode", c"755")]);

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

impl Namespaces {
    pub(super) fn new(mounts: &[Mount], folder: &Path, network: bool) -> io::Result<Self> {
        let (user, group) =
            (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let mut namespaces = Self {
            identity: [
                (c"/proc/self/setgroups", "deny".into()),
                (c"/proc/self/uid_map", format!("{user} {user} 1")),
                (c"/proc/self/gid_map", format!("{group} {group} 1")),
            ],
            steps: Vec::new(),
            folder: c_path(folder)?,
            network,
            filter: seccomp::filter(std::env::consts::ARCH)?,
        };
        let mut add = |source, target: &Path, is_folder, flags| {
            namespaces.add(source, target, is_folder, flags)
        };
        add(Source::New(c"proc", &[]), "/proc".as_ref(), true, READ_ONLY)?;
        add(EMPTY, "/dev".as_ref(), true, READ_ONLY)?;
        for device in DEVICES.map(|name| Path::new("/dev").join(name)) {
            // A device can be written on a read-only mount, but its owner can't change its mode.
            add(Source::Copy(c_path(&device)?), &device, false, MOUNT_ATTR_RDONLY)?;
        }
        add(
            Source::New(c"devpts", &[(c"ptmxmode", c"666")]),
            "/dev/pts".as_ref(),
            true,
            MOUNT_ATTR_NOSUID,
        )?;
        add(Source::New(c"tmpfs", &[(c"size", c"512m")]), "/dev/shm".as_ref(), true, PLAIN)?;
        for Mount { path, access, is_folder } in mounts {
            let (source, flags) = match access {
                Access::Write => (Source::Copy(c_path(path)?), PLAIN),
                Access::Read => (Source::Copy(c_path(path)?), READ_ONLY),
                Access::Hidden if *is_folder => (EMPTY, READ_ONLY),
                // Where devices don't work, opening one is refused.
                Access::Hidden => (Source::Copy(c"/dev/null".into()), READ_ONLY),
            };
            add(source, path, *is_folder, flags)?;
        }
        Ok(namespaces)
    }

    fn add(
        &mut self,
        source: Source,
        target: &Path,
        is_folder: bool,
        flags: u64,
    ) -> io::Result<()> {
        let path_of =
            |step: &Step| Path::new(std::ffi::OsStr::from_bytes(step.target.as_bytes())).to_owned();
        let outer = self.steps.iter().rfind(|step| target.starts_with(path_of(step)));
        let make = outer.filter(|outer| matches!(outer.source, Source::New(..))).map(|outer| {
            let missing = target
                .ancestors()
                .skip(usize::from(!is_folder))
                .take_while(|it| *it != path_of(outer));
            Ok::<_, io::Error>((missing.map(c_path).collect::<io::Result<_>>()?, !is_folder))
        });
        self.steps.push(Step {
            source,
            target: c_path(target)?,
            make: make.transpose()?,
            flags,
            mount: None,
        });
        Ok(())
    }

    /// Those that `clone` must be given.
    pub(super) fn flags(&self) -> libc::c_int {
        let network = if self.network { 0 } else { libc::CLONE_NEWNET };
        libc::CLONE_NEWUSER | libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWIPC | network
    }

    /// Confines this process, which is the first in its namespaces.
    pub(super) fn enter(&mut self) -> io::Result<()> {
        for (file, text) in &self.identity {
            let file = rustix::fs::open(*file, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::io::write(file, text.as_bytes())?;
        }
        rustix::mount::mount_change(
            c"/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )?;
        // The copies are made while their sources can still be seen and written.
        for step in &mut self.steps {
            step.mount = Some(step.source.open(step.flags)?);
        }
        restrict(open(c"/")?.as_fd(), READ_ONLY, true)?;
        self.steps.iter().try_for_each(Step::attach)?;
        for (link, target) in DEVICE_LINKS {
            rustix::fs::symlink(target, link)?;
        }
        for step in &self.steps {
            step.mount.iter().try_for_each(|mount| restrict(mount.as_fd(), step.flags, false))?;
        }
        rustix::process::chdir(&*self.folder)?;
        if !self.network {
            start_loopback()?;
        }
        // With none in the bounding set, not even root has any after `exec`.
        for capability in (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
            match rustix::thread::remove_capability_from_bounding_set(capability) {
                Err(rustix::io::Errno::INVAL) => break,
                removed => removed?,
            }
        }
        rustix::thread::set_no_new_privs(true)?;
        filter_calls(&self.filter)
    }
}

/// A link at the end of `path` is opened itself, and any other is refused.
fn open(path: &CStr) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

impl Source {
    fn open(&self, flags: u64) -> io::Result<OwnedFd> {
        match self {
            Self::Copy(path) => {
                let how = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
                let how = how | OpenTreeFlags::AT_RECURSIVE | OpenTreeFlags::AT_EMPTY_PATH;
                let copy = rustix::mount::open_tree(open(path)?, c"", how)?;
                restrict(copy.as_fd(), flags, true).map(|()| copy)
            }
            Self::New(kind, options) => {
                let new = rustix::mount::fsopen(*kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
                for (name, value) in *options {
                    rustix::mount::fsconfig_set_string(&new, *name, *value)?;
                }
                rustix::mount::fsconfig_create(&new)?;
                Ok(rustix::mount::fsmount(
                    new,
                    FsMountFlags::FSMOUNT_CLOEXEC,
                    MountAttrFlags::MOUNT_ATTR_NOSUID,
                )?)
            }
        }
    }
}

impl Step {
    fn attach(&self) -> io::Result<()> {
        if let Some((folders, is_file)) = &self.make {
            for folder in folders.iter().rev() {
                // An earlier step may have made it.
                rustix::fs::mkdir(&**folder, Mode::RWXU).ok();
            }
            if *is_file {
                rustix::fs::open(&*self.target, OFlags::CREATE | OFlags::CLOEXEC, Mode::RUSR)?;
            }
        }
        let how = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        let mount = self.mount.as_ref().ok_or(io::ErrorKind::NotFound)?;
        Ok(rustix::mount::move_mount(mount, c"", open(&self.target)?, c"", how)?)
    }
}
