//! Telling a refusal of the sandbox from a command's own failure. The OS reports none, so this goes by the output.

use dsh_core::sandbox::{Access, Mode, Workspace};

const OF_WRITING: [&str; 2] = ["read-only file system", "erofs"];
const OF_NETWORK: [&str; 10] = [
    "network is unreachable",
    "enetunreach",
    "could not resolve",
    "couldn't resolve",
    "name resolution",
    "eai_again",
    "connection refused",
    "econnrefused",
    "couldn't connect to server",
    "could not connect to server",
];
const OF_READING: [&str; 2] = ["permission denied", "no such file"];

pub(crate) fn explain(
    workspace: &Workspace,
    script: &str,
    output: &str,
    code: i32,
) -> Option<String> {
    let (confinement, said) = (workspace.confinement()?, output.to_ascii_lowercase());
    let says = |signs: &[&str]| signs.iter().any(|sign| said.contains(sign));
    // A pipe to `tail` hides the code, so the plainest sign counts without it.
    if says(&OF_WRITING[..if code == 0 { 1 } else { 2 }]) {
        return Some(match workspace.mode() {
            Mode::ReadOnly => "The sandbox is read-only: only $TMPDIR can be changed.".into(),
            _ => "The sandbox lets only the workspace and $TMPDIR be changed, and not `.git` or `.dsh`.".into(),
        });
    }
    if code == 0 {
        return None;
    }
    if !confinement.network && says(&OF_NETWORK) {
        return Some(
            "The sandbox has no network, and each command in it has its own localhost.".into(),
        );
    }
    if said.contains("operation not permitted") && said.contains("socket") {
        return Some("The sandbox allows no Unix sockets.".into());
    }
    let hidden = confinement
        .rules
        .iter()
        .filter(|(path, access)| **access == Access::Hidden && !workspace.temp().starts_with(path));
    let mut names = hidden.map(|(path, _)| workspace.display(path));
    let name = names.find(|name| {
        says(&OF_READING) && [script, output].iter().any(|text| text.contains(name.as_str()))
    })?;
    Some(format!("The sandbox hides {name}, which may hold credentials."))
}
