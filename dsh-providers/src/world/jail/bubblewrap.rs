//! The sandbox by way of `bwrap`: on another machine, or where only that may make namespaces.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use dsh_core::sandbox::Access;
use dsh_core::world::{Command, Streams};

use super::{INIT, Mount, seccomp};

/// Hands `bwrap` its filter by a pipe, and leaves the command its input.
const WITH_FILTER: &str =
    r#"_filter=$1; shift; { printf "$_filter" | bwrap --seccomp 9 "$@" 9<&0 <&8 8<&-; } 8<&0"#;

const ISOLATE: &str = "--unshare-user --unshare-pid --unshare-ipc --as-pid-1 --cap-drop ALL \
                       --ro-bind / / --dev /dev --proc /proc --remount-ro /proc";

/// The words to put before those of `command`.
pub(in crate::world) fn prefix(
    command: &Command,
    folder: &Path,
    mounts: &[Mount],
    processor: &str,
) -> io::Result<Vec<OsString>> {
    let filter =
        seccomp::filter(processor)?.into_iter().flatten().map(|byte| format!("\\{byte:03o}"));
    let filter = String::from_iter(filter);
    let mut words = Vec::from_iter(["sh", "-c", WITH_FILTER, "sh", &filter]);
    words.extend(ISOLATE.split_whitespace());
    words.extend(command.confinement.iter().filter(|it| !it.network).map(|_| "--unshare-net"));
    words.extend((!matches!(command.streams, Streams::Terminal { .. })).then_some("--new-session"));

    let mut words = Vec::from_iter(words.into_iter().map(OsString::from));
    let mut add = |option: &str, paths: &[&Path]| {
        words.extend(
            [OsStr::new(option)]
                .into_iter()
                .chain(paths.iter().map(|it| it.as_os_str()))
                .map(OsString::from),
        );
    };
    for Mount { path, access, is_folder } in mounts {
        match access {
            Access::Write => add("--bind", &[path, path]),
            Access::Read => add("--ro-bind", &[path, path]),
            Access::Hidden if *is_folder => add("--tmpfs", &[path]),
            Access::Hidden => add("--ro-bind", &["/dev/null".as_ref(), path]),
        }
    }
    for hidden in mounts.iter().filter(|it| it.access == Access::Hidden && it.is_folder) {
        add("--remount-ro", &[&hidden.path]);
    }
    add("--chdir", &[folder]);
    words.extend(["--", "sh", "-c", INIT, "sh"].map(OsString::from));
    Ok(words)
}
