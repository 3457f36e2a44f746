//! Work that goes on beside an agent's turns, such as a server. It ends with its agent, with the plugin that
//! started it, or with its process.
//!
//! ```
//! use dsh_core::jobs::Jobs;
//! use dsh_core::prelude::*;
//!
//! /// Starts a backup, and returns the job's id.
//! #[tool]
//! async fn back_up(agent: LocalAgent, jobs: Inject<Jobs>) -> Result<String> {
//!     jobs.start(agent.context(), &agent, "backup", |job| async move {
//!         job.write(b"copying\n");
//!         Ok("3 files copied".into())
//!     })
//! }
//! ```

use std::sync::Arc;
use std::time::Duration;

use cordis::{CancelToken, Context, Effect, Result, Runtime};
use dsh_session::{ErrorCode, Failure, Log, Message, Source};
use parking_lot::Mutex;

use crate::LocalAgent;
use crate::agent::PerAgent;
use crate::world::Capture;

const SOURCE: &str = "jobs";
const MAX_RUNNING: usize = 10;
const MAX_KEPT: usize = 100;
const MAX_WAKES: usize = 3;

/// The jobs of each agent, which no other agent sees. An agent runs up to 10 at once.
///
/// When one ends, and no one is waiting for it, the agent is told. That wakes it if it is idle, but only three
/// times in a row with no word from a person.
#[cordis::service(name = "jobs")]
#[derive(Debug)]
pub struct Jobs(PerAgent<Board>);

/// Plugin: provides [`Jobs`]. It is the base plugin `jobs`.
///
/// # Errors
/// If the service is provided already.
pub async fn jobs(ctx: Context) -> Result<()> {
    ctx.provide(Arc::new(Jobs(PerAgent::new(&ctx, "jobs"))))?;
    Ok(())
}

/// An agent's jobs, and the context of their tasks.
type Board = (Context, Arc<Mutex<Vec<Job>>>);

/// One job. Clones share it.
#[derive(Clone)]
pub struct Job(Arc<Shared>);

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Job").field(&self.id()).finish()
    }
}

struct Shared {
    runtime: Arc<dyn Runtime>,
    grace: Duration,
    number: u64,
    label: String,
    stop: CancelToken,
    ended: CancelToken,
    /// Each who waits for its end holds a clone.
    waiters: Arc<()>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    output: Capture,
    ending: Option<String>,
    task: Option<Effect>,
}

impl Job {
    /// Its id, which no other job of the session has had.
    pub fn id(&self) -> String {
        format!("job-{}", self.0.number)
    }

    /// What it is.
    pub fn label(&self) -> &str {
        &self.0.label
    }

    /// How it ended, or `None` while it runs.
    pub fn ending(&self) -> Option<String> {
        self.0.state.lock().ending.clone()
    }

    /// Cancelled when it is to stop. It then has the agent's [grace](crate::agent::Limits::grace) to return.
    pub fn cancellation(&self) -> &CancelToken {
        &self.0.stop
    }

    /// Adds to its output. Of more than 1 MiB that no one has read, the two ends are kept.
    pub fn write(&self, bytes: &[u8]) {
        self.0.state.lock().output.push(bytes);
    }

    /// Its output since the last time.
    pub fn read(&self) -> String {
        self.0.state.lock().output.take()
    }

    /// Ends when it has.
    pub async fn wait(&self) {
        let _waiting = self.0.waiters.clone();
        self.0.ended.cancelled().await;
    }

    /// Stops it, and returns once it has ended.
    pub async fn stop(&self) {
        self.0.stop.cancel();
        if self.0.runtime.timeout(self.0.grace, self.wait()).await.is_none() {
            let task = self.0.state.lock().task.take();
            task.map(|task| task.dispose());
            self.wait().await;
        }
    }

    fn end(&self, ending: String) {
        self.0.state.lock().ending.get_or_insert(ending);
        self.0.ended.cancel();
    }
}

/// Ends a job whose task panics or is dropped.
struct EndOnDrop(Job);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.0.end("stopped".into());
    }
}

impl Jobs {
    /// Starts `work`, which returns a few words on how it ended, as an effect of `ctx`. Returns the job's id.
    ///
    /// # Errors
    /// If the agent runs as many as it may, or is disposed.
    pub fn start<Fut>(
        &self,
        ctx: &Context,
        agent: &LocalAgent,
        label: &str,
        work: impl FnOnce(Job) -> Fut + Send + 'static,
    ) -> Result<String>
    where
        Fut: Future<Output = Result<String>> + Send + 'static,
    {
        let board = self.0.get_or_insert_with(agent, Self::new_board)?;
        // The log's length has grown since any job of an earlier process began.
        let unused = agent.session().read(Log::len);
        let mut jobs = board.1.lock();
        if jobs.iter().filter(|job| job.ending().is_none()).count() >= MAX_RUNNING {
            return Err(format!("{MAX_RUNNING} jobs are running already; stop one first.").into());
        }
        if jobs.len() >= MAX_KEPT {
            jobs.extract_if(.., |job| job.ending().is_some()).next();
        }
        let job = Job(Arc::new(Shared {
            runtime: ctx.runtime().clone(),
            grace: agent.limits().grace,
            number: jobs.last().map_or(0, |last| last.0.number + 1).max(unused),
            label: label.lines().next().unwrap_or_default().chars().take(200).collect(),
            stop: CancelToken::new(),
            ended: CancelToken::new(),
            waiters: Arc::default(),
            state: Mutex::default(),
        }));
        jobs.push(job.clone());
        drop(jobs);

        let (own, agent) = (EndOnDrop(job.clone()), agent.clone());
        let stopping = job.clone();
        let tie = ctx.defer(move || async move { stopping.stop().await });
        let task = board.0.spawn(async move {
            let EndOnDrop(job) = &own;
            let ending = work(job.clone()).await.unwrap_or_else(|error| format!("failed: {error}"));
            let unnoticed = !job.0.stop.is_cancelled() && Arc::strong_count(&job.0.waiters) == 1;
            let notice = format!("The job {} ({}) has ended: {ending}", job.id(), job.label());
            job.end(ending);
            if unnoticed {
                tell(&agent, Message::context(SOURCE, notice)).await;
            }
            tie.dispose();
        });
        job.0.state.lock().task = Some(task.label("job"));
        Ok(job.id())
    }

    /// The jobs of `agent`, oldest first: those that run, and the last that have ended, up to 100.
    pub fn list(&self, agent: &LocalAgent) -> Vec<Job> {
        self.0.get(agent).map(|board| board.1.lock().clone()).unwrap_or_default()
    }

    /// One of those.
    ///
    /// # Errors
    /// If it has none with this id.
    pub fn get(&self, agent: &LocalAgent, id: &str) -> Result<Job, Failure> {
        self.list(agent).into_iter().find(|job| job.id() == id).ok_or_else(|| {
            let why =
                "There is no such job. Jobs end when their agent is closed, or its process is.";
            Failure::new(ErrorCode::InvalidArgs, why)
        })
    }

    fn new_board(ctx: &Context) -> Board {
        // The tasks are dropped only after they have had their grace.
        let tasks = ctx.scope("tasks").map_or_else(|_| ctx.clone(), |scope| Context::clone(&scope));
        let jobs = Arc::<Mutex<Vec<Job>>>::default();
        let all = jobs.clone();
        ctx.defer(move || {
            let all = all.lock().clone();
            async move { drop(futures_util::future::join_all(all.iter().map(Job::stop)).await) }
        });
        (tasks, jobs)
    }
}

async fn tell(agent: &LocalAgent, notice: Message) {
    #[derive(Clone, Default)]
    struct Wakes {
        count: usize,
        idle: bool,
    }

    let wakes = agent.session().history().fold("", |wakes: &mut Wakes, message| {
        match message.source {
            Source::User => wakes.count = 0,
            _ => wakes.count += usize::from(wakes.idle && message.is_context_from(SOURCE)),
        }
        wakes.idle =
            message.role == dsh_session::Role::Assistant && message.tool_calls().next().is_none();
    });
    // Only an agent that is closing refuses, and it has no use for the news.
    if wakes.count < MAX_WAKES { agent.steer(notice).await } else { agent.inject(notice).await }
        .ok();
}
