//! An agent's world, as its sandbox lets it be used.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordis::{Context, Result, Service};
use dsh_session::{ErrorCode, Failure, Sessions};

use super::protected::{self, CREDENTIALS, MOUNTED_SECRETS, START_UP};
use super::{Access, Confinement, Mode, Sandbox, SandboxPolicy};
use crate::LocalAgent;
use crate::world::{Command, Found, Fs, Places, Process, Processes, Search};

/// Through these, the harness's own process could be read.
const KERNEL_FILES: [&str; 2] = ["/proc", "/sys"];

/// The name of an agent's folder in its world's temp folder.
#[derive(Debug)]
pub(super) struct Temp(String);

impl Temp {
    fn new(ctx: &Context) -> Self {
        let name = format!("{:012x}", ctx.runtime().random() >> 16);
        let (own, folder) = (ctx.clone(), name.clone());
        ctx.defer(|| async move {
            // A world that has gone took the folder with it.
            let Some(fs) = own.get::<dyn Fs>() else { return Ok(()) };
            fs.remove(&fs.places().temp.join(folder)).await
        });
        Self(name)
    }
}

/// The files and processes of one agent's world, held to its sandbox as it is at one moment. Make one for
/// each call. See [the module](super) for an example.
#[derive(Clone)]
pub struct Workspace {
    agent: LocalAgent,
    fs: Arc<dyn Fs>,
    root: PathBuf,
    temp: PathBuf,
    mode: Mode,
    confinement: Option<Confinement>,
}

impl fmt::Debug for Workspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut workspace = f.debug_struct("Workspace");
        workspace.field("root", &self.root).field("mode", &self.mode).finish_non_exhaustive()
    }
}

fn service<S: Service + ?Sized>(agent: &LocalAgent) -> Result<Arc<S>> {
    let missing =
        || format!("no plugin provides `{}`; mount a world, such as `local_world`", S::NAME);
    agent.context().get().ok_or_else(|| missing().into())
}

fn absolute(places: &Places, base: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), &places.home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    }
}

/// By its name alone.
fn lies_in(path: &Path, folder: &Path) -> bool {
    path.starts_with(folder) && !path.iter().any(|part| part == "..")
}

async fn resolve_one(fs: &dyn Fs, path: PathBuf) -> Result<PathBuf> {
    if path.as_os_str().len() > 4096 || path.as_os_str().as_encoded_bytes().contains(&0) {
        let why = "A path must have at most 4,096 bytes, and no NUL.";
        return Err(Failure::new(ErrorCode::InvalidArgs, why).into());
    }
    Ok(fs.resolve(vec![path]).await?.pop().ok_or("the path was not resolved")?)
}

impl Workspace {
    /// The workspace of `agent`, in the mode that it has.
    ///
    /// # Errors
    /// If it has no world, or that can't be reached.
    pub async fn of(agent: &LocalAgent) -> Result<Self> {
        Self::in_mode(agent, service::<Sandbox>(agent)?.mode(agent)).await
    }

    /// Like [`of`](Self::of), in another mode. A wider one is for a call that a person
    /// [has approved](crate::Call::is_approved).
    ///
    /// # Errors
    /// Those of [`of`](Self::of).
    pub async fn in_mode(agent: &LocalAgent, mode: Mode) -> Result<Self> {
        let epoch = agent.services().gate.epoch();
        let (sandbox, fs) = (service::<Sandbox>(agent)?, service::<dyn Fs>(agent)?);
        let places = fs.places();
        let temp = places.temp.join(&sandbox.temps.get_or_insert_with(agent, Temp::new)?.0);
        let mut root = places.workspace.clone();
        if let Some(cwd) = &agent.header().cwd {
            let named = absolute(places, &root, cwd.as_ref());
            root = resolve_one(&*fs, named.clone()).await?;
            // Another agent could have put a link in the folder's place.
            if lies_in(&named, &places.workspace) && !root.starts_with(&places.workspace) {
                let why = format!("the agent's folder `{cwd}` leads out of the workspace");
                return Err(format!("{why}; to work there, name it by its own path").into());
            }
        }
        let mut workspace = Self { agent: agent.clone(), fs, root, temp, mode, confinement: None };
        if mode != Mode::FullAccess {
            workspace.confinement = Some(workspace.confine(sandbox.policy(agent)).await?);
        }
        // Its policy may have been missing for that moment.
        if !agent.services().gate.stayed_open(epoch) {
            return Err(
                "The config changed just now, so nothing was done. Make the call again.".into()
            );
        }
        Ok(workspace)
    }

    async fn confine(&self, policy: SandboxPolicy) -> Result<Confinement> {
        #[derive(Clone, Copy, PartialEq)]
        enum Rule {
            Grant(Access),
            Credential,
            AtMost(Access),
        }
        let (ctx, places) = (self.agent.context(), self.fs.places());
        let at_home = |names: &'static [&str]| {
            places.home.iter().flat_map(move |home| names.iter().map(move |name| home.join(name)))
        };
        let stores = ctx.get::<Sessions>().map(|it| it.files(ctx)).unwrap_or_default();
        let granted = if self.mode == Mode::ReadOnly { Access::Read } else { Access::Write };

        let mut rules =
            Vec::from_iter(policy.writable.into_iter().map(|it| (it, Rule::Grant(granted))));
        rules.extend(policy.readable.into_iter().map(|it| (it, Rule::Grant(Access::Read))));
        let credentials = at_home(CREDENTIALS).chain(MOUNTED_SECRETS.iter().map(PathBuf::from));
        rules.extend(credentials.map(|it| (it, Rule::Credential)));
        rules.extend(stores.into_iter().map(|it| (it, Rule::AtMost(Access::Hidden))));
        let unchanging = at_home(START_UP).chain(Confinement::RESERVED.map(PathBuf::from));
        rules.extend(unchanging.map(|it| (it, Rule::AtMost(Access::Read))));
        let protected = protected::gather(ctx);
        let is_name =
            |name: &&str| name.chars().all(|it| it.is_ascii_alphanumeric() || ".-_".contains(it));
        let names = protected.iter().filter(|(_, most)| *most == Access::Read);
        let also_reserved =
            names.filter_map(|(path, _)| path.to_str().filter(is_name)).map(String::from).collect();
        rules.extend(protected.into_iter().map(|(it, most)| (it, Rule::AtMost(most))));
        // Whether a path needs to be made read-only depends on all the rest.
        rules.sort_by_key(|(_, rule)| *rule == Rule::AtMost(Access::Read));
        rules.iter_mut().for_each(|(path, _)| *path = absolute(places, &self.root, path));
        let paths = rules.iter().map(|(path, _)| path.clone()).collect();

        let mut confinement =
            Confinement { network: policy.network, also_reserved, ..Confinement::default() };
        confinement.set(&self.root, granted);
        confinement.set(&places.temp, Access::Hidden);
        confinement.set(&self.temp, Access::Write);
        let mut grants = Vec::new();
        for (path, (named, rule)) in self.fs.resolve(paths).await?.into_iter().zip(rules) {
            match rule {
                // The agent could have made that link.
                Rule::Grant(_) if path != named && lies_in(&named, &self.root) => {}
                Rule::Grant(access) => {
                    confinement.set(&path, access);
                    grants.push(path);
                }
                Rule::Credential if grants.contains(&path) => {}
                Rule::Credential | Rule::AtMost(Access::Hidden) => {
                    confinement.set(path, Access::Hidden)
                }
                Rule::AtMost(most) if confinement.access(&path) > most => {
                    confinement.set(path, most)
                }
                Rule::AtMost(_) => {}
            }
        }
        if confinement.access(&self.root) == Access::Write {
            confinement.project = Some(self.root.clone());
        }
        Ok(confinement)
    }

    /// The agent.
    pub fn agent(&self) -> &LocalAgent {
        &self.agent
    }

    /// The world's files, with no check. Get each path from [`to_read`](Self::to_read) or
    /// [`to_write`](Self::to_write).
    pub fn fs(&self) -> &Arc<dyn Fs> {
        &self.fs
    }

    /// The folder that the agent works in.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The agent's private temp folder, which is `TMPDIR` for its commands and goes when it is disposed.
    pub fn temp(&self) -> &Path {
        &self.temp
    }

    /// The mode that it is in.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// What its commands are held to. There is none with full access.
    pub fn confinement(&self) -> Option<&Confinement> {
        self.confinement.as_ref()
    }

    /// `path` as the model should see it: from the root, if it lies there.
    pub fn display(&self, path: &Path) -> String {
        let inner = path.strip_prefix(&self.root).unwrap_or(path);
        if inner.as_os_str().is_empty() { ".".into() } else { inner.to_string_lossy().into() }
    }

    /// Resolves `path`, which may be from the root or begin with `~`.
    ///
    /// # Errors
    /// [`ErrorCode::Denied`] if it may not be read.
    pub async fn to_read(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        self.checked(path.as_ref(), Access::Read).await
    }

    /// Like [`to_read`](Self::to_read), for a path that is to be changed.
    ///
    /// # Errors
    /// [`ErrorCode::Denied`] if it may not be.
    pub async fn to_write(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        self.checked(path.as_ref(), Access::Write).await
    }

    fn access(&self, path: &Path) -> Access {
        match &self.confinement {
            None => Access::Write,
            Some(_) if KERNEL_FILES.iter().any(|it| path.starts_with(it)) => Access::Hidden,
            Some(confinement) => confinement.access(path),
        }
    }

    async fn checked(&self, given: &Path, needed: Access) -> Result<PathBuf> {
        let path = resolve_one(&*self.fs, absolute(self.fs.places(), &self.root, given)).await?;
        let why = match self.access(&path) {
            access if access >= needed => return Ok(path),
            Access::Hidden => "may hold credentials, or the harness's own data".into(),
            _ if self.mode == Mode::ReadOnly => {
                "can't be changed while the mode is read-only".into()
            }
            _ if path.starts_with(&self.root) => "decides what git or the harness runs".into(),
            _ => format!("is outside the workspace {}", self.root.display()),
        };
        let message = format!("The sandbox refused: {} {why}.", path.display());
        Err(Failure::new(ErrorCode::Denied, message).into())
    }

    /// Searches what may be read. The root of `search` is as for [`to_read`](Self::to_read).
    ///
    /// # Errors
    /// Those of [`to_read`](Self::to_read), or if the glob or the pattern is bad.
    pub async fn search(&self, mut search: Search) -> Result<Found> {
        search.root = self.to_read(&search.root).await?;
        if let Some(confinement) = &self.confinement {
            let hidden = confinement.rules.iter().filter(|(_, access)| **access == Access::Hidden);
            search.skip.extend(hidden.map(|(path, _)| path.clone()));
            search.skip.extend(KERNEL_FILES.map(PathBuf::from));
        }
        Ok(self.fs.search(search).await?)
    }

    /// Starts `command` in the sandbox, in the root unless it names a folder.
    ///
    /// # Errors
    /// If it can't be started, or this world [can't confine it](Processes::can_confine).
    pub async fn spawn(&self, mut command: Command) -> Result<Process> {
        let processes = service::<dyn Processes>(&self.agent)?;
        self.fs.create_folder(&self.temp).await?;
        command.cwd = Some(match &command.cwd {
            Some(folder) => self.to_read(folder).await?,
            None => self.root.clone(),
        });
        let command = command.env("TMPDIR", self.temp.to_string_lossy());
        Ok(processes.spawn(command.confined(self.for_commands().await?)).await?)
    }

    /// An OS can guard or open only what exists.
    async fn for_commands(&self) -> Result<Option<Confinement>> {
        let Some(mut confinement) = self.confinement.clone() else { return Ok(None) };
        if let Some(home) = &self.fs.places().home {
            for folder in START_UP.iter().filter_map(|name| Path::new(name).parent()) {
                let folder = home.join(folder).components().collect::<PathBuf>();
                if confinement.access(&folder) == Access::Write {
                    confinement.set(folder, Access::Read);
                }
            }
        }
        if confinement.access(&self.root) != Access::Write {
            confinement.project = None;
        }
        for (path, access) in &confinement.rules {
            let is_extra = *access == Access::Write && ![&self.root, &self.temp].contains(&path);
            if is_extra && self.fs.stat(path).await?.is_none() {
                self.fs.create_folder(path).await?;
            }
        }
        Ok(Some(confinement))
    }
}
