//! The provider of the code runtime, which keeps each script off the executor.

mod isolate;
mod typescript;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dsh_core::code::{CodeRuntime, Instance, Message, Script, ScriptLimits};
use dsh_core::cordis::{BoxFuture, CancelToken, Runtime};
use dsh_core::prelude::*;
use dsh_core::session::{ErrorCode, Failure};
use futures_channel::oneshot;
use isolate::Isolate;
use parking_lot::Mutex;
pub(crate) use typescript::{Form, compile};

/// Waking a thread takes longer than most calls do. So for this long each side looks for the other's next message.
const LINGER: Duration = Duration::from_micros(60);
/// How many such exchanges may pass before other tasks get the executor.
const EXCHANGES_PER_YIELD: u32 = 32;
/// The engine can't be interrupted inside a built-in function. After this long past its limit, no one waits for it.
const OVERTIME: Duration = Duration::from_secs(1);

/// Runs TypeScript in QuickJS. Types are removed, and not checked.
///
/// A script takes a thread for blocking work only while it computes. Its source may have 512 KiB and nest brackets
/// 1,000 deep, and its stack has 1 MiB.
///
/// ```
/// use dsh_core::code::{CodeRuntime, Message, Script};
/// use dsh_core::prelude::*;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// let root = cordis::Root::tokio();
/// let mut script = dsh_script::QuickJs::new(&root).start(Script::module("export default (n: number) => n * 2")).await?;
/// let sent = script.send(Message::Call { id: 1, name: "main".into(), argument: "21".into() }, 0).await;
/// assert_eq!(sent, [Message::Reply { id: 1, result: Ok("42".into()) }]);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct QuickJs(Arc<dyn Runtime>);

impl QuickJs {
    /// On the runtime of `ctx`.
    pub fn new(ctx: &Context) -> Self {
        Self(ctx.runtime().clone())
    }
}

impl fmt::Debug for QuickJs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QuickJs").finish_non_exhaustive()
    }
}

/// Plugin: provides the code runtime, with [`QuickJs`]. This crate's plugins use that anyway, unless another is provided.
///
/// # Errors
/// If the service is provided already.
pub async fn quickjs(ctx: Context) -> Result<()> {
    ctx.provide::<dyn CodeRuntime>(Arc::new(QuickJs::new(&ctx)))?;
    Ok(())
}

pub(crate) type Provided = Option<Inject<dyn CodeRuntime>>;

pub(crate) fn runtime_of(ctx: &Context, provided: Provided) -> Arc<dyn CodeRuntime> {
    provided.map_or_else(|| Arc::new(QuickJs::new(ctx)) as _, |it| it.0)
}

#[cordis::service]
impl CodeRuntime for QuickJs {
    async fn start(&self, script: Script) -> Result<Box<dyn Instance>, Failure> {
        let (slot, halt, limits) = (Arc::<Slot>::default(), CancelToken::new(), script.limits);
        let started = Started {
            runtime: self.0.clone(),
            slot: slot.clone(),
            halt: halt.clone(),
            limits,
            exchanges: 0,
        };
        let (done, compiled) = oneshot::channel();
        self.0.spawn_blocking(Box::new(move || match Isolate::new(&script, halt) {
            Ok(isolate) => {
                done.send(Ok(())).ok();
                serve(isolate, &slot);
            }
            Err(failure) => drop(done.send(Err(failure))),
        }));
        let compiled = self.0.timeout(limits.compute.saturating_add(OVERTIME), compiled).await;
        compiled.ok_or_else(|| isolate::out_of_time(&limits))?.unwrap_or_else(|_| Err(gone()))?;
        Ok(Box::new(started))
    }
}

fn gone() -> Failure {
    Failure::new(ErrorCode::Aborted, "The script has been stopped.")
}

/// Where the host and the thread that has its script meet.
#[derive(Default)]
struct Slot {
    held: Mutex<Held>,
    /// Lets that thread look without the lock.
    has_job: AtomicBool,
}

#[derive(Default)]
struct Held {
    /// The script, while no thread has it.
    idle: Option<Isolate>,
    job: Option<(Message, u64, oneshot::Sender<Vec<Message>>)>,
}

/// Between two looks. Giving up the core at once would bring both threads onto one.
fn pause(since: Instant) {
    if since.elapsed() < LINGER / 4 {
        (0..4).for_each(|_| std::hint::spin_loop());
    } else {
        std::thread::yield_now();
    }
}

/// Runs jobs until none has come for a while.
fn serve(isolate: Isolate, slot: &Slot) {
    loop {
        let since = Instant::now();
        while !slot.has_job.load(Relaxed) && since.elapsed() < LINGER {
            pause(since);
        }
        slot.has_job.store(false, Relaxed);
        let mut held = slot.held.lock();
        let Some((message, now, done)) = held.job.take() else { return held.idle = Some(isolate) };
        drop(held);
        done.send(isolate.receive(&message, now)).ok();
    }
}

struct Started {
    runtime: Arc<dyn Runtime>,
    slot: Arc<Slot>,
    halt: CancelToken,
    limits: ScriptLimits,
    exchanges: u32,
}

struct HaltOnDrop<'a>(Option<&'a CancelToken>);

impl Drop for HaltOnDrop<'_> {
    fn drop(&mut self) {
        self.0.inspect(|halt| halt.cancel());
    }
}

impl Started {
    async fn exchange(&self, message: Message, now: u64) -> Result<Vec<Message>, Failure> {
        let (done, mut sent) = oneshot::channel();
        let idle = {
            let mut held = self.slot.held.lock();
            held.job = Some((message, now, done));
            held.idle.take()
        };
        self.slot.has_job.store(true, Relaxed);
        if let Some(isolate) = idle {
            let slot = self.slot.clone();
            self.runtime.spawn_blocking(Box::new(move || serve(isolate, &slot)));
        }
        let start = Instant::now();
        while start.elapsed() < LINGER {
            if let Ok(Some(sent)) = sent.try_recv() {
                return Ok(sent);
            }
            pause(start);
        }
        let sent = self.runtime.timeout(self.limits.compute.saturating_add(OVERTIME), sent).await;
        sent.ok_or_else(|| isolate::out_of_time(&self.limits))?.map_err(|_| gone())
    }
}

impl Instance for Started {
    fn send(&mut self, message: Message, now: u64) -> BoxFuture<'_, Vec<Message>> {
        Box::pin(async move {
            self.exchanges = self.exchanges.wrapping_add(1);
            if self.halt.is_cancelled() {
                return vec![Message::Stopped(gone())];
            }
            let mut unfinished = HaltOnDrop(Some(&self.halt));
            if self.exchanges.is_multiple_of(EXCHANGES_PER_YIELD) {
                self.runtime.yield_now().await;
            }
            let sent = self.exchange(message, now).await.inspect(|_| unfinished.0 = None);
            sent.unwrap_or_else(|failure| vec![Message::Stopped(failure)])
        })
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        self.halt.cancel();
        // Freeing a large heap takes a while. If a thread has the script, that one frees it.
        let slot = std::mem::take(&mut self.slot);
        if slot.held.lock().idle.is_some() {
            self.runtime.spawn_blocking(Box::new(move || drop(slot)));
        }
    }
}
