//! The sandbox of macOS. It has never run there.

use std::ffi::OsString;
use std::path::Path;

use dsh_core::sandbox::{Access, Confinement};

const BASE: &str = r#"(version 1)
(deny default)
(allow process-exec process-fork sysctl-read pseudo-tty ipc-posix-sem file-read*)
(allow signal process-info* (target same-sandbox))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow file-write-data file-ioctl
  (literal "/dev/null" "/dev/zero" "/dev/tty" "/dev/ptmx") (subpath "/dev/fd"))
(allow file-ioctl (regex #"^/dev/ttys[0-9]+$"))
"#;

const NETWORK: &str = r#"(allow system-socket)
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow network-inbound network-bind (local ip))
(allow mach-lookup (global-name "com.apple.trustd.agent" "com.apple.SystemConfiguration.configd"))
"#;

/// The words to put before a command's. Paths go as parameters, so none is read as a part of the profile.
pub(in crate::world) fn prefix(confinement: &Confinement) -> Vec<OsString> {
    let mut words = vec![OsString::from("/usr/bin/sandbox-exec")];
    let mut parameter = |path: &Path| {
        let name = format!("P{}", words.len());
        words.push(OsString::from_iter([format!("-D{name}=").as_ref(), path.as_os_str()]));
        format!("(param \"{name}\")")
    };
    let mut profile = [BASE, if confinement.network { NETWORK } else { "" }].concat();
    let mut pins = String::new();
    // A later rule wins, and these come outer ones first.
    for (path, access) in &confinement.rules {
        let below = format!("(subpath {})", parameter(path));
        let verdict = |least| if *access >= least { "allow" } else { "deny" };
        profile += &format!("({} file-read* {below})\n", verdict(Access::Read));
        profile += &format!("({} file-write* {below})\n", verdict(Access::Write));
        for folder in path.ancestors().skip(1) {
            match confinement.access(folder) {
                Access::Write => {
                    pins += &format!("(deny file-write-unlink (literal {}))\n", parameter(folder))
                }
                Access::Hidden => {
                    pins += &format!("(allow file-read-metadata (literal {}))\n", parameter(folder))
                }
                Access::Read => {}
            }
        }
    }
    profile += &pins;
    for path in super::reserved(confinement) {
        profile += &format!("(deny file-write* (subpath {}))\n", parameter(&path));
    }
    if let Some(project) = &confinement.project {
        let (project, names) =
            (parameter(project), Confinement::GIT_NAMES.join("|").replace('.', "\\."));
        profile += &format!(
            "(deny file-write* (require-all (subpath {project}) (regex #\"/({names})(/|$)\")))\n"
        );
    }
    words.extend(["-p".into(), profile.into(), "--".into()]);
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inner_rules_follow_outer_ones_and_no_path_is_in_the_profile() {
        let mut confinement = Confinement::default();
        confinement.set("/odd\")/keys", Access::Hidden);
        confinement.set("/odd\")", Access::Write);
        let words = prefix(&confinement);
        assert_eq!(words[1..4], ["-DP1=/odd\")", "-DP2=/odd\")/keys", "-DP3=/odd\")"]);
        let rules = "(allow file-read* (subpath (param \"P1\")))\n(allow file-write* (subpath (param \"P1\")))\n\
                     (deny file-read* (subpath (param \"P2\")))\n(deny file-write* (subpath (param \"P2\")))\n\
                     (deny file-write-unlink (literal (param \"P3\")))\n";
        assert_eq!(words[5], *[BASE, rules].concat());
    }
}
