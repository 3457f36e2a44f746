//! The paths that a sandbox keeps from agents, whatever else it grants.

use std::path::PathBuf;

use cordis::{Context, Effect};
use parking_lot::Mutex;

use super::Access;

/// Where common tools keep keys and tokens, from the user's home.
pub(super) const CREDENTIALS: &[&str] = &[
    ".aws",
    ".azure",
    ".bash_history",
    ".cache/huggingface/token",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".claude.json",
    ".claude/.credentials.json",
    ".codex/auth.json",
    ".config/chromium",
    ".config/gcloud",
    ".config/gh",
    ".config/git/credentials",
    ".config/google-chrome",
    ".config/rclone",
    ".docker/config.json",
    ".dsh",
    ".gem/credentials",
    ".git-credentials",
    ".gnupg",
    ".kube",
    ".local/share/keyrings",
    ".mozilla",
    ".netrc",
    ".npmrc",
    ".oci",
    ".password-store",
    ".pgpass",
    ".pypirc",
    ".s3cfg",
    ".ssh",
    ".terraform.d/credentials.tfrc.json",
    ".vault-token",
    ".zsh_history",
    "Library/Keychains",
];

/// Where containers are handed their secrets.
pub(super) const MOUNTED_SECRETS: &[&str] = &["/run/secrets", "/var/run/secrets"];

/// What runs at the user's next login or git command. It matters when the workspace is their home.
pub(super) const START_UP: &[&str] = &[
    ".bash_profile",
    ".bashrc",
    ".config/fish",
    ".config/git",
    ".gitconfig",
    ".profile",
    ".zprofile",
    ".zshenv",
    ".zshrc",
];

/// These are listeners rather than entries of a registry, so that none can shadow another.
#[derive(Debug, Default, cordis::Event)]
#[event(name = "sandbox/gather")]
struct Gather(Mutex<Vec<(PathBuf, Access)>>);

/// Gives every agent of the harness at most `access` to `path`, until the effect is undone. Use it for a
/// plugin's own keys and config. Only [full access](super::Mode::FullAccess) lifts it.
///
/// A relative path is from each agent's folder. A plain name there that may only be read can't be made either.
#[track_caller]
pub fn protect(ctx: &Context, path: impl Into<PathBuf>, access: Access) -> Effect {
    let path = path.into();
    ctx.listen().global().on(move |Gather(all): &Gather| all.lock().push((path.clone(), access)))
}

pub(super) fn hide_in_scope(ctx: &Context, paths: Vec<PathBuf>) {
    ctx.on(move |Gather(all): &Gather| {
        all.lock().extend(paths.iter().map(|path| (path.clone(), Access::Hidden)));
    });
}

pub(super) fn gather(ctx: &Context) -> Vec<(PathBuf, Access)> {
    let gather = Gather::default();
    ctx.emit(&gather);
    gather.0.into_inner()
}
