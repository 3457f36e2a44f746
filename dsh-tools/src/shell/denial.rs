//! Telling a refusal of the sandbox from a command's own failure. The OS reports none, so this goes by the output.

use dsh_core::sandbox::{Access, Mode, Workspace};

/// A pipe to `tail` hides the exit code, so what can hardly be other than an error counts without it.
const OF_WRITING_FOR_SURE: [&str; 3] =
    [": read-only file system", "] read-only file system", "file system (os error"];
const OF_NETWORK_FOR_SURE: [&str; 3] =
    [": network is unreachable", "could not resolve host", "temporary failure in name resolution"];
const OF_WRITING: [&str; 3] = ["read-only file system", "erofs", "device or resource busy"];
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
const OF_READING: [&str; 3] = ["permission denied", "no such file", "unsupported file type"];

pub(crate) fn explain(
    workspace: &Workspace,
    script: &str,
    output: &str,
    code: i32,
) -> Option<String> {
    let (confinement, said) = (workspace.confinement()?, output.to_ascii_lowercase());
    let says = |signs: &[&str]| signs.iter().any(|sign| said.contains(sign));
    let (of_writing, of_network): (&[_], &[_]) = match code {
        0 => (&OF_WRITING_FOR_SURE, &OF_NETWORK_FOR_SURE),
        _ => (&OF_WRITING, &OF_NETWORK),
    };
    if says(of_writing) {
        let is_home = workspace.fs().places().home.as_deref() == Some(workspace.root());
        return Some(match workspace.mode() {
            Mode::ReadOnly => "The sandbox is read-only: only $TMPDIR can be changed.".into(),
            _ if is_home => "The workspace is the user's home, so the sandbox lets commands change only $TMPDIR.".into(),
            _ => "The sandbox lets only the workspace and $TMPDIR be changed, and not `.git` or `.dsh`.".into(),
        });
    }
    if !confinement.network && says(of_network) {
        return Some(
            "The sandbox has no network, and each command in it has its own localhost.".into(),
        );
    }
    if code == 0 {
        return None;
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
