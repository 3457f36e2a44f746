//! The task that owns a plugin's script, and lets many callers share it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use dsh_core::code::{CodeRuntime, Instance, Message, Script};
use dsh_core::cordis::{BoxFuture, CancelToken};
use dsh_core::prelude::{Context, json};
use dsh_core::session::{ErrorCode, Failure};
use futures_channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures_util::future::{Either, select};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use serde_json::Value;

use super::services::Granted;
use crate::bridge::now;

/// How long a script may go on computing for a caller who has left. Stopping it costs all callers their state.
const GRACE: Duration = Duration::from_millis(100);
/// For all but a tool's call, which has a limit of its own.
const PATIENCE: Duration = Duration::from_secs(30);
const KEPT_LINES: usize = 50;

/// The last lines that a plugin has printed.
#[derive(Debug, Clone, Default)]
pub(crate) struct Console(Arc<Mutex<VecDeque<String>>>);

impl Console {
    pub(super) fn push(&self, line: &str) {
        let mut lines = self.0.lock();
        lines.push_back(format!("{line:.2000}"));
        if lines.len() > KEPT_LINES {
            lines.pop_front();
        }
    }

    pub(crate) fn lines(&self) -> Vec<String> {
        self.0.lock().iter().cloned().collect()
    }
}

enum Job {
    Begin(u32, String, Caller),
    /// The reply to a call of a tool that this invocation made.
    Deliver(u32, Message),
    End(u32),
}

struct Caller {
    /// Gets the invocation's calls of tools, and its reply.
    inbox: UnboundedSender<Message>,
    left: CancelToken,
    /// Its calls of tools that have no reply yet.
    open: HashSet<u32>,
}

/// The way to a plugin's script.
#[derive(Clone)]
pub(super) struct Handle {
    pub(super) ctx: Context,
    jobs: UnboundedSender<Job>,
    last_id: Arc<AtomicU32>,
}

/// One call of a handler. Dropping it cancels that.
pub(super) struct Invocation {
    id: u32,
    jobs: UnboundedSender<Job>,
    inbox: UnboundedReceiver<Message>,
    /// Until it has its reply.
    left: Option<CancelToken>,
}

impl Handle {
    pub(super) fn begin(&self, key: &str, input: Value) -> Invocation {
        let (id, (sender, inbox), left) = (
            self.last_id.fetch_add(1, Relaxed).wrapping_add(1),
            mpsc::unbounded(),
            CancelToken::new(),
        );
        let caller = Caller { inbox: sender, left: left.clone(), open: HashSet::new() };
        self.jobs.unbounded_send(Job::Begin(id, json!([key, id, input]).to_string(), caller)).ok();
        Invocation { id, jobs: self.jobs.clone(), inbox, left: Some(left) }
    }

    /// Calls a handler that has no tools. It is queued at once, so calls begin in their order.
    pub(super) fn call(
        &self,
        key: &str,
        input: Value,
    ) -> impl Future<Output = Result<String, Failure>> + use<> {
        let (mut invocation, runtime, key) =
            (self.begin(key, input), self.ctx.runtime().clone(), key.to_owned());
        async move {
            match runtime.timeout(PATIENCE, invocation.next()).await {
                Some(Message::Reply { result, .. }) => result,
                Some(Message::Stopped(failure)) => Err(failure),
                _ => Err(Failure::new(
                    ErrorCode::ToolTimeout,
                    format!("Its {key} did not end within {PATIENCE:?}."),
                )),
            }
        }
    }
}

impl Invocation {
    pub(super) async fn next(&mut self) -> Message {
        let unloaded =
            || Message::Stopped(Failure::new(ErrorCode::Aborted, "The plugin has been unloaded."));
        let message = self.inbox.next().await.unwrap_or_else(unloaded);
        self.left.take_if(|_| matches!(message, Message::Reply { .. }));
        message
    }

    pub(super) fn deliver(&self, reply: Message) {
        self.jobs.unbounded_send(Job::Deliver(self.id, reply)).ok();
    }
}

impl Drop for Invocation {
    fn drop(&mut self) {
        self.left.iter().for_each(CancelToken::cancel);
        self.jobs.unbounded_send(Job::End(self.id)).ok();
    }
}

pub(super) struct Actor {
    pub(super) ctx: Context,
    pub(super) name: Arc<str>,
    pub(super) runtime: Arc<dyn CodeRuntime>,
    pub(super) script: Script,
    pub(super) config: Value,
    pub(super) granted: Granted,
    pub(super) console: Console,
}

/// One life of the script, which ends when it reaches a limit.
struct Life {
    instance: Box<dyn Instance>,
    callers: HashMap<u32, Caller>,
    /// Its timers and its calls of services, each with the token of the caller for whom it was begun.
    work: FuturesUnordered<BoxFuture<'static, (Message, CancelToken)>>,
}

fn ended(id: u32) -> Message {
    Message::Reply {
        id,
        result: Err(Failure::new(ErrorCode::Aborted, "The call that had these tools has ended.")),
    }
}

impl Actor {
    /// As an effect of its context.
    pub(super) fn spawn(self) -> Handle {
        let ((jobs, queue), ctx) = (mpsc::unbounded(), self.ctx.clone());
        ctx.spawn(self.serve(queue)).label("run the script");
        Handle { ctx, jobs, last_id: Arc::default() }
    }

    async fn serve(self, mut jobs: UnboundedReceiver<Job>) {
        while let Some(job) = jobs.next().await {
            let Job::Begin(id, argument, caller) = job else { continue };
            let mut script = self.script.clone();
            script.seed = self.ctx.runtime().random();
            let (failure, callers) = match self.runtime.start(script).await {
                Ok(instance) => {
                    let mut life = Life {
                        instance,
                        callers: HashMap::from([(id, caller)]),
                        work: FuturesUnordered::new(),
                    };
                    let Err(failure) = self.live(&mut life, (id, argument), &mut jobs).await else {
                        return;
                    };
                    self.print(&failure.message);
                    (failure, life.callers)
                }
                Err(failure) => (failure, HashMap::from([(id, caller)])),
            };
            callers
                .values()
                .for_each(|it| drop(it.inbox.unbounded_send(Message::Stopped(failure.clone()))));
        }
    }

    async fn live(
        &self,
        life: &mut Life,
        first: (u32, String),
        jobs: &mut UnboundedReceiver<Job>,
    ) -> Result<(), Failure> {
        let invoke = |(id, argument)| Message::Call { id, name: "invoke".into(), argument };
        let argument =
            json!({ "config": self.config, "services": self.granted.methods() }).to_string();
        self.step(
            life,
            Message::Call { id: 0, name: "configure".into(), argument },
            CancelToken::new(),
        )
        .await?;
        let left = life.callers.get(&first.0).map(|it| it.left.clone()).unwrap_or_default();
        self.step(life, invoke(first), left).await?;
        loop {
            let next = match life.work.is_empty() {
                true => Either::Right(jobs.next().await),
                false => match select(life.work.select_next_some(), jobs.next()).await {
                    Either::Left((done, _)) => Either::Left(done),
                    Either::Right((job, _)) => Either::Right(job),
                },
            };
            let (message, left) = match next {
                Either::Left(done) => done,
                Either::Right(None) => return Ok(()),
                Either::Right(Some(Job::Begin(_, _, caller))) if caller.left.is_cancelled() => {
                    continue;
                }
                Either::Right(Some(Job::Begin(id, argument, caller))) => (
                    invoke((id, argument)),
                    life.callers.entry(id).insert_entry(caller).get().left.clone(),
                ),
                Either::Right(Some(Job::Deliver(to, reply))) => {
                    let (Some(caller), Message::Reply { id, .. }) =
                        (life.callers.get_mut(&to), &reply)
                    else {
                        continue;
                    };
                    caller.open.remove(id);
                    (reply, caller.left.clone())
                }
                Either::Right(Some(Job::End(id))) => {
                    // So that its `finally` blocks run.
                    if let Some(Caller { open, left, .. }) = life.callers.remove(&id) {
                        open.into_iter().for_each(|id| life.later(&left, async move { ended(id) }));
                    }
                    continue;
                }
            };
            self.step(life, message, left).await?;
        }
    }

    /// Sends `message` for the caller whose token is `left`, and passes on what comes of it.
    async fn step(
        &self,
        life: &mut Life,
        message: Message,
        left: CancelToken,
    ) -> Result<(), Failure> {
        let given_up = async {
            left.cancelled().await;
            self.ctx.runtime().sleep(GRACE).await;
        };
        let sent = match select(life.instance.send(message, now(&self.ctx)), pin!(given_up)).await {
            Either::Left((sent, _)) => sent,
            Either::Right(_) => {
                return Err(Failure::new(
                    ErrorCode::Aborted,
                    "The script was stopped: it went on computing for a call that was cancelled.",
                ));
            }
        };
        for message in sent {
            match message {
                Message::Call { id, name, argument } => match name
                    .strip_prefix("tool ")
                    .and_then(|it| it.split_once(' '))
                {
                    Some((from, tool)) => match from
                        .parse()
                        .ok()
                        .and_then(|it| life.callers.get_mut(&it))
                    {
                        Some(caller) => {
                            caller.open.insert(id);
                            caller
                                .inbox
                                .unbounded_send(Message::Call { id, name: tool.into(), argument })
                                .ok();
                        }
                        None => life.later(&left, async move { ended(id) }),
                    },
                    None => {
                        let call = self.granted.call(&self.ctx, &self.name, &argument);
                        life.later(&left, call.map(move |result| Message::Reply { id, result }));
                    }
                },
                Message::Timer { id, delay } => {
                    life.later(
                        &left,
                        self.ctx
                            .runtime()
                            .sleep(delay)
                            .map(move |()| Message::Reply { id, result: Ok(String::new()) }),
                    );
                }
                Message::Reply { id, .. } => {
                    drop(life.callers.get(&id).map(|it| it.inbox.unbounded_send(message)))
                }
                Message::Print(line) => self.print(&line),
                Message::Stopped(failure) => return Err(failure),
                _ => {}
            }
        }
        Ok(())
    }

    fn print(&self, line: &str) {
        tracing::info!(plugin = &*self.name, line);
        self.console.push(line);
    }
}

impl Life {
    fn later(&self, left: &CancelToken, reply: impl Future<Output = Message> + Send + 'static) {
        let left = left.clone();
        self.work.push(Box::pin(reply.map(|reply| (reply, left))));
    }
}
