use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use dsh_core::cordis::{BoxFuture, Context, Plugin, Result};

use crate::world::machine::script::{BOOTSTRAP, Link, Transport};

/// `ssh` keeps the first value that it gets for an option, so no config file changes these.
const FIXED: &[&str] = &[
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "NoHostAuthenticationForLocalhost=no",
    "ForwardAgent=no",
    "ForwardX11=no",
    "ClearAllForwardings=yes",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
    "ControlPersist=no",
];

/// These come after the user's options.
const DEFAULTS: &[&str] = &["ConnectTimeout=20", "ServerAliveInterval=15", "ServerAliveCountMax=3"];

/// Plugin: a machine that `ssh destination` reaches as the [world](dsh_core::world), with `workspace` as the
/// folder there that agents work in. Needs the `remote` feature, and OpenSSH 7.6 or later.
///
/// It uses the user's SSH config, keys and known hosts. It never asks for a password, refuses a host whose key
/// is unknown or has changed, and forwards no agent.
///
/// ```
/// let world = dsh_providers::ssh_world("ada@build.example.com", "project").option("Port", "2222");
/// ```
pub fn ssh_world(destination: impl Into<String>, workspace: impl Into<PathBuf>) -> SshWorld {
    SshWorld {
        destination: destination.into(),
        workspace: workspace.into(),
        options: Vec::new(),
        passed: Vec::new(),
    }
}

/// The plugin that [`ssh_world`] makes.
#[derive(Debug, Clone)]
#[must_use = "it does nothing until it is mounted"]
pub struct SshWorld {
    destination: String,
    workspace: PathBuf,
    options: Vec<String>,
    passed: Vec<String>,
}

impl SshWorld {
    /// Sets an option of `ssh_config`, such as `IdentityFile` or `UserKnownHostsFile`.
    pub fn option(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.options.push(format!("{name}={value}"));
        self
    }

    /// Gives commands these variables of that machine too.
    pub fn pass_env(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.passed.extend(names.into_iter().map(Into::into));
        self
    }
}

impl Plugin for SshWorld {
    type Params = ();

    async fn setup(&self, ctx: Context, (): ()) -> Result<()> {
        let name = |option: &str| option.split('=').next().unwrap_or_default().to_ascii_lowercase();
        if let Some(fixed) =
            FIXED.iter().find(|fixed| self.options.iter().any(|it| name(it) == name(fixed)))
        {
            return Err(format!("an SSH world always has `{fixed}`; leave that option out").into());
        }
        let sockets = tempfile::Builder::new().prefix("dsh-ssh-").tempdir()?;
        let socket = sockets.path().join("s");
        ctx.defer(move || sockets.close());
        super::provide(
            &ctx,
            format!("ssh {}", self.destination),
            Ssh { world: self.clone(), socket },
            &self.workspace,
            &self.passed,
        )
        .await
    }
}

struct Ssh {
    world: SshWorld,
    socket: PathBuf,
}

impl Transport for Ssh {
    /// The keeper's connection carries the others, as far as the server lets it.
    fn connect(&self, keeper: bool) -> BoxFuture<'_, io::Result<Link>> {
        // What `ssh` says would otherwise mix with a command's own errors.
        let role = if keeper {
            ["ControlMaster=yes", "LogLevel=ERROR"]
        } else {
            ["ControlMaster=no", "LogLevel=QUIET"]
        };
        let own = self.world.options.iter().map(String::as_str);
        let options = FIXED.iter().copied().chain(role).chain(own).chain(DEFAULTS.iter().copied());
        let mut words = Vec::from_iter(["ssh", "-T", "-S"].map(OsString::from));
        words.push(self.socket.clone().into());
        words.extend(options.flat_map(|option| ["-o", option]).map(OsString::from));
        words.extend(
            ["--", &self.world.destination, &format!("exec sh -c '{BOOTSTRAP}'")]
                .map(OsString::from),
        );
        Box::pin(async move { Link::through(&words) })
    }
}
