//! What local and remote worlds share: a shell that cleans up after the world, and the life of a process.

pub(super) mod environment;
pub(super) mod script;
pub(super) mod supervisor;
pub(super) mod workers;

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use dsh_core::cordis::{Context, Result, Scope};
use dsh_core::sandbox::{Access, protect};
use dsh_core::world::{Command, Places, Shell};
use futures_util::io::BufReader;
use futures_util::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, FutureExt};
use script::{Link, Script, Transport};
use workers::Workers;

const START_TIMEOUT: Duration = Duration::from_secs(60);
/// It allows for the keeper's three seconds of grace.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(9);

/// A mark is the world's number, and then ten digits for the process. It is a multiple of 1,024, since a shell
/// sets it in KiB.
const MARKS_PER_WORLD: u64 = 10_000_000_000;

/// What one process, and all that it starts, are known by.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Mark(pub(super) u64);

pub(super) struct Machine {
    pub(super) workers: Arc<Workers>,
    pub(super) places: Places,
    /// As `uname -m` names it.
    pub(super) processor: String,
    /// As `uname -s` names it.
    pub(super) system: String,
    /// The variables that commands get.
    pub(super) passed: Vec<String>,
    bash: Option<String>,
    number: u64,
    marks: AtomicU64,
    /// It outlasts the keeper, so that processes have their grace.
    tasks: Scope,
}

impl Machine {
    /// Starts the keeper, which is an effect of `ctx`. Workers know the functions of `library`.
    pub(super) async fn start(
        ctx: &Context,
        transport: Arc<dyn Transport>,
        library: Script,
        workspace: &Path,
        passed: &[String],
    ) -> Result<Arc<Self>> {
        passed.iter().try_for_each(|name| environment::check_name(name))?;
        let passed = environment::PASSED
            .iter()
            .map(|name| name.to_string())
            .chain(passed.to_vec())
            .collect();
        let number = 10_000_000 + ctx.runtime().random() % 90_000_000;
        let all = format!("{number}[0-9]\\{{10\\}}");
        let keep = Self::script().call("keep", [workspace.as_os_str(), all.as_ref()]);
        let start = async {
            let mut keeper = transport.connect(true).await?.start(&keep).await?;
            let facts = read_facts(&mut keeper).await?;
            Ok::<_, io::Error>((keeper, facts))
        };
        let started = ctx.runtime().timeout(START_TIMEOUT, start).await;
        let (keeper, [workspace, home, temp, bash, processor, system]) =
            started.ok_or("the machine did not answer within a minute")??;

        // The temp folders of all this user's worlds lie side by side.
        if let Some(all) = Path::new(&temp).parent() {
            protect(ctx, all, Access::Hidden);
        }
        let tasks = ctx.scope("processes")?;
        watch(ctx, keeper, transport.clone());
        let workers = Arc::new(Workers::new(transport, library));
        let closing = workers.clone();
        ctx.defer(move || closing.close());
        let text = |word: OsString| word.to_string_lossy().into_owned();
        let home = (!home.is_empty()).then(|| home.into());
        Ok(Arc::new(Self {
            workers,
            places: Places { workspace: workspace.into(), home, temp: temp.into() },
            processor: text(processor),
            system: text(system),
            passed,
            bash: Some(text(bash)).filter(|bash| !bash.is_empty()),
            number,
            marks: AtomicU64::new(0),
            tasks,
        }))
    }

    pub(super) fn script() -> Script {
        Script::default().library(include_str!("processes.sh"))
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task);
    }

    pub(super) fn new_mark(&self) -> Mark {
        let count = self.marks.fetch_add(1, Relaxed) % (MARKS_PER_WORLD / 1024);
        Mark(self.number * MARKS_PER_WORLD + count * 1024)
    }

    async fn run(&self, function: &'static str, words: &[&str]) -> io::Result<()> {
        self.workers.run(Script::default().call(function, words).line("true"), b"").await.map(drop)
    }
}

async fn read_facts(keeper: &mut Link) -> io::Result<[OsString; 6]> {
    let (mut output, mut facts) =
        (BufReader::new((&mut keeper.stdout).take(1 << 16)), <[_; 6]>::default());
    for fact in &mut facts {
        let mut bytes = Vec::new();
        output.read_until(0, &mut bytes).await?;
        bytes
            .pop_if(|end| *end == 0)
            .ok_or_else(|| io::Error::other("the machine's shell ended early"))?;
        *fact = OsString::from_vec(bytes);
    }
    Ok(facts)
}

/// Ends the keeper with the world, and loads the world again if the keeper ends first.
fn watch(ctx: &Context, keeper: Link, transport: Arc<dyn Transport>) {
    let Link { mut stdin, stdout, stderr, exit } = keeper;
    let exit = exit.map(drop).shared();
    let (ended, runtime) = (exit.clone(), ctx.runtime().clone());
    ctx.defer(move || async move {
        let close = async move {
            stdin.close().await.ok();
            drop((stdin, stdout, stderr));
            ended.await;
        };
        let late = "the machine did not confirm that it has cleaned up; it does so once the connection ends";
        runtime.timeout(CLOSE_TIMEOUT, close).await.ok_or(late)
    });
    if !transport.reconnects() {
        return;
    }
    let own = ctx.clone();
    let reconnect = async move {
        exit.await;
        own.report(
            "the connection to a world was lost, and its processes with it; connecting again",
        );
        let hello = Machine::script().line("begin");
        let mut pause = Duration::from_millis(500);
        while async { transport.connect(false).await?.start(&hello).await }.await.is_err() {
            own.runtime().sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(30));
        }
        own.fiber().restart();
    };
    ctx.spawn(reconnect).label("watch the connection");
}

impl Shell for Machine {
    fn script(&self, script: &str) -> Command {
        Command::new(self.bash.as_deref().unwrap_or("sh")).args(["-c", "--", script])
    }

    fn session(&self) -> Command {
        match &self.bash {
            Some(bash) => Command::new(bash).args(["--noprofile", "--norc", "+H"]),
            None => Command::new("sh"),
        }
    }
}
