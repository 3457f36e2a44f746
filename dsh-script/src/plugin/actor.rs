//! The task that owns a plugin's script, and lets many callers share it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use dsh_core::code::{CodeRuntime, Instance, Message, Script};
use dsh_core::cordis::{BoxFuture, CancelToken};
use dsh_core::prelude::{Context, Event, cordis, json};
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
    Deliver(u32, Message, Option<u64>),
    End(u32),
}

struct Caller {
    /// Gets the invocation's calls of tools, and its reply.
    inbox: UnboundedSender<Message>,
    origin: Origin,
    /// Its calls of tools that have no reply yet.
    open: HashSet<u32>,
}

/// For whom the script runs, as far as can be told: the caller whose message or whose timer it was sent.
#[derive(Clone, Default)]
struct Origin {
    id: u32,
    left: CancelToken,
    /// Set if it may be entered again. Its clock is then the log's.
    time: Option<u64>,
}

/// `script/printed`: a script plugin has printed a line, or has been stopped.
#[derive(Debug, Clone, Event)]
#[event(name = "script/printed")]
#[non_exhaustive]
pub struct Printed {
    /// The plugin's name.
    pub plugin: Arc<str>,
    /// The line.
    pub line: String,
}

/// The way to a plugin's script.
#[derive(Clone)]
pub(super) struct Handle {
    pub(super) ctx: Context,
    jobs: UnboundedSender<Job>,
    last_id: Arc<AtomicU32>,
    name: Arc<str>,
    granted: Arc<Granted>,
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
    pub(super) fn use_service(
        &self,
        argument: &str,
    ) -> impl Future<Output = Result<String, Failure>> + use<> {
        self.granted.call(&self.ctx, &self.name, argument)
    }

    /// `time` is set for a tool that may be entered again.
    pub(super) fn begin(&self, key: &str, input: Value, time: Option<u64>) -> Invocation {
        let (id, (sender, inbox), left) = (
            self.last_id.fetch_add(1, Relaxed).wrapping_add(1),
            mpsc::unbounded(),
            CancelToken::new(),
        );
        let caller = Caller {
            inbox: sender,
            origin: Origin { id, left: left.clone(), time },
            open: HashSet::new(),
        };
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
            (self.begin(key, input, None), self.ctx.runtime().clone(), key.to_owned());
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

    pub(super) fn deliver(&self, reply: Message, time: Option<u64>) {
        self.jobs.unbounded_send(Job::Deliver(self.id, reply, time)).ok();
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
    /// Its timers and its calls of services, each with the caller for whom it was begun.
    work: FuturesUnordered<BoxFuture<'static, (Message, Origin)>>,
    /// The caller for whom it ran last.
    latest: u32,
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
        let (name, granted) = (self.name.clone(), Arc::new(self.granted.clone()));
        ctx.spawn(self.serve(queue)).label("run the script");
        Handle { ctx, jobs, last_id: Arc::default(), name, granted }
    }

    async fn serve(self, mut jobs: UnboundedReceiver<Job>) {
        while let Some(job) = jobs.next().await {
            let Job::Begin(id, argument, caller) = job else { continue };
            let mut script = self.script.clone();
            script.seed = self.ctx.runtime().random();
            let (failure, callers, culprit) = match self.runtime.start(script).await {
                Ok(instance) => {
                    let mut life = Life {
                        instance,
                        callers: HashMap::from([(id, caller)]),
                        work: FuturesUnordered::new(),
                        latest: id,
                    };
                    let Err(failure) = self.live(&mut life, (id, argument), &mut jobs).await else {
                        return;
                    };
                    self.print(&failure.message);
                    (failure, life.callers, life.latest)
                }
                Err(failure) => (failure, HashMap::from([(id, caller)]), id),
            };
            let for_others = Failure::new(
                ErrorCode::Aborted,
                format_args!("{failure} That was in another of the plugin's calls."),
            );
            for (id, caller) in callers {
                let failure = if [0, id].contains(&culprit) { &failure } else { &for_others };
                caller.inbox.unbounded_send(Message::Stopped(failure.clone())).ok();
            }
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
            Origin::default(),
        )
        .await?;
        // After a stop it is set up again, for no caller.
        if !first.1.starts_with("[\"setup\"") {
            self.step(life, invoke((0, json!(["setup", 0, null]).to_string())), Origin::default())
                .await?;
        }
        let origin = life.callers.get(&first.0).map(|it| it.origin.clone()).unwrap_or_default();
        self.step(life, invoke(first), origin).await?;
        loop {
            let next = match life.work.is_empty() {
                true => Either::Right(jobs.next().await),
                false => match select(life.work.select_next_some(), jobs.next()).await {
                    Either::Left((done, _)) => Either::Left(done),
                    Either::Right((job, _)) => Either::Right(job),
                },
            };
            let (message, origin) = match next {
                Either::Left(done) => done,
                Either::Right(None) => return Ok(()),
                Either::Right(Some(Job::Begin(_, _, caller)))
                    if caller.origin.left.is_cancelled() =>
                {
                    continue;
                }
                Either::Right(Some(Job::Begin(id, argument, caller))) => (
                    invoke((id, argument)),
                    life.callers.entry(id).insert_entry(caller).get().origin.clone(),
                ),
                Either::Right(Some(Job::Deliver(to, reply, time))) => {
                    let (Some(caller), Message::Reply { id, .. }) =
                        (life.callers.get_mut(&to), &reply)
                    else {
                        continue;
                    };
                    caller.open.remove(id);
                    caller.origin.time = caller.origin.time.max(time);
                    (reply, caller.origin.clone())
                }
                Either::Right(Some(Job::End(id))) => {
                    // So that its `finally` blocks run.
                    if let Some(Caller { open, origin, .. }) = life.callers.remove(&id) {
                        let origin = Origin { time: None, ..origin };
                        open.into_iter()
                            .for_each(|id| life.later(&origin, async move { ended(id) }));
                    }
                    continue;
                }
            };
            self.step(life, message, origin).await?;
        }
    }

    /// Sends `message` for `origin`, and passes on what comes of it.
    async fn step(&self, life: &mut Life, message: Message, origin: Origin) -> Result<(), Failure> {
        life.latest = origin.id;
        let given_up = async {
            origin.left.cancelled().await;
            self.ctx.runtime().sleep(GRACE).await;
        };
        let sent = match select(
            life.instance.send(message, origin.time.unwrap_or_else(|| now(&self.ctx))),
            pin!(given_up),
        )
        .await
        {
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
                        None => life.later(&origin, async move { ended(id) }),
                    },
                    None if origin.time.is_some() && life.callers.contains_key(&origin.id) => {
                        let why = "A tool that has `uses` may run again, and would do this twice. Use `call.services`.";
                        life.later(&origin, async move {
                            Message::Reply { id, result: Err(Failure::new(ErrorCode::Plugin, why)) }
                        });
                    }
                    None => {
                        let call = self.granted.call(&self.ctx, &self.name, &argument);
                        life.later(&origin, call.map(move |result| Message::Reply { id, result }));
                    }
                },
                Message::Timer { id, delay } => {
                    life.later(
                        &Origin {
                            time: origin.time.map(|it| it + delay.as_millis() as u64),
                            ..origin.clone()
                        },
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
        self.ctx.emit(&Printed { plugin: self.name.clone(), line: line.into() });
        self.console.push(line);
    }
}

impl Life {
    fn later(&self, origin: &Origin, reply: impl Future<Output = Message> + Send + 'static) {
        let origin = origin.clone();
        self.work.push(Box::pin(reply.map(|reply| (reply, origin))));
    }
}
