//! One script in an engine of its own. All of it blocks.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use dsh_core::code::{Message, Script, ScriptLimits};
use dsh_core::cordis::CancelToken;
use dsh_core::session::{ErrorCode, Failure};
use parking_lot::Mutex;
use rquickjs::context::EvalOptions;
use rquickjs::{Coerced, Context, Ctx, Function, Module, Object, Runtime, Value};

use super::typescript::{Form, Lines, compile};

/// Half of what a thread has by default.
const MAX_STACK: usize = 1 << 20;
const MAX_ARGUMENT_BYTES: usize = 256 << 20;
const MAX_UNHANDLED: usize = 20;
const SHOWN_FRAMES: usize = 5;
const MODULE: &str = "script";
/// How many calls and jumps the engine makes between two looks at its interrupt handler.
const POLLS_PER_INTERRUPT: u32 = 10_000;

pub(super) struct Isolate {
    context: Context,
    shared: Arc<Shared>,
}

/// What the functions that JavaScript calls have.
struct Shared {
    limits: ScriptLimits,
    lines: Lines,
    halt: CancelToken,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    sent: Vec<Message>,
    now: u64,
    random: u64,
    used: Used,
    deadline: Option<Instant>,
    /// The script's calls that have no reply yet.
    open: HashSet<u32>,
    /// Each rejected promise that has no handler, by its hash.
    unhandled: Vec<(u64, String)>,
    stopped: Option<Failure>,
    swallowed: u32,
}

#[derive(Default)]
struct Used {
    compute: Duration,
    output: usize,
    calls: u32,
    argument_bytes: usize,
}

pub(super) fn reached(limit: &str, how: impl std::fmt::Display) -> Failure {
    let mut failure = Failure::limit(limit.into());
    failure.message = format!("The script was stopped: it {how}.");
    failure
}

pub(super) fn out_of_time(limits: &ScriptLimits) -> Failure {
    reached("compute", format_args!("computed for more than {:?}", limits.compute))
}

impl Shared {
    fn stop(&self, why: Failure) {
        self.state.lock().stopped.get_or_insert(why);
        self.halt.cancel();
    }

    fn must_stop(&self) -> bool {
        let is_late = self.state.lock().deadline.is_some_and(|it| Instant::now() > it);
        if is_late {
            self.stop(out_of_time(&self.limits));
        }
        self.halt.is_cancelled()
    }

    fn send(&self, message: Message) {
        let ScriptLimits { output, calls, .. } = self.limits;
        let state = &mut *self.state.lock();
        let used = &mut state.used;
        match &message {
            Message::Print(text) | Message::Reply { result: Ok(text), .. } => {
                used.output += text.len() + 1
            }
            Message::Call { id, name, argument } => {
                (used.calls, used.argument_bytes) = (
                    used.calls.saturating_add(1),
                    used.argument_bytes + name.len() + argument.len(),
                );
                state.open.insert(*id);
            }
            Message::Timer { .. } => used.calls = used.calls.saturating_add(1),
            _ => {}
        }
        let excess = match used {
            _ if self.halt.is_cancelled() => return,
            it if it.output > output => {
                reached("output", format_args!("printed and returned more than {output} bytes"))
            }
            it if it.calls > calls => {
                reached("calls", format_args!("made more than {calls} calls"))
            }
            it if it.argument_bytes > MAX_ARGUMENT_BYTES => {
                reached("calls", "passed more than 256 MiB to its calls")
            }
            _ => return state.sent.push(message),
        };
        state.stopped.get_or_insert(excess);
        self.halt.cancel();
    }

    /// What was thrown, with its lines. The script is stopped if it has run out of memory.
    fn describe(&self, thrown: &Value<'_>) -> Failure {
        let text = |value: rquickjs::Result<Option<Coerced<String>>>| {
            // A getter may have thrown.
            value.inspect_err(|_| drop(thrown.ctx().catch())).ok().flatten().map(|it| it.0)
        };
        let field = |name: &str| text(thrown.as_object().filter(|_| thrown.is_error())?.get(name));
        let (name, message) = (field("name"), field("message"));
        let too_much = || format!("needed more than {} MiB of memory", self.limits.memory >> 20);
        // The engine throws null when it can't even make an error.
        let is_full = || {
            rquickjs::ArrayBuffer::new_copy(thrown.ctx().clone(), [0_u8; 1 << 16])
                .inspect_err(|_| drop(thrown.ctx().catch()))
                .is_err()
        };
        if thrown.is_null() && is_full()
            || name.as_deref() == Some("InternalError")
                && message.as_deref() == Some("out of memory")
        {
            self.stop(reached("memory", too_much()));
        }
        let mut said = match name {
            Some(_) if field("code").is_some() => format!("{:.20000}", message.unwrap_or_default()),
            Some(name) => format!("{name:.100}: {:.20000}", message.unwrap_or_default()),
            None if thrown.is_null() => {
                format!("It threw null, as the engine does if a script has {}.", too_much())
            }
            None => format!("It threw {:.20000}", text(thrown.get()).unwrap_or_default()),
        };
        let stack = field("stack").unwrap_or_default();
        let mut frames = Vec::from_iter(stack.lines().take(20).filter_map(|frame| {
            let (line, column) =
                frame.trim_end_matches(')').rsplit_once("script:")?.1.split_once(':')?;
            self.lines.locate(line.parse().ok()?, column.parse().ok()?)
        }));
        frames.dedup();
        said.extend(frames.iter().take(SHOWN_FRAMES).map(|frame| format!("\n  {frame}")));
        Failure::new(ErrorCode::ToolFailed, said)
    }

    fn track<'js>(
        &self,
        js: &Ctx<'js>,
        promise: &Value<'js>,
        reason: &Value<'js>,
        is_handled: bool,
    ) {
        if self.halt.is_cancelled() {
            return self.hurry_interrupt(js);
        }
        let key = BuildHasherDefault::<DefaultHasher>::default().hash_one(promise);
        if is_handled {
            return self.state.lock().unhandled.retain(|(it, _)| *it != key);
        }
        let (failure, unhandled) = (self.describe(reason), &mut self.state.lock().unhandled);
        unhandled.extend((unhandled.len() < MAX_UNHANDLED).then_some((key, failure.message)));
    }

    /// `new Promise(…)` turns an interrupt into a rejection, and a loop around it would go on for ever. So this uses up
    /// nearly all polls until the next interrupt, a different number each time, until one lands in that loop.
    fn hurry_interrupt(&self, js: &Ctx<'_>) {
        let spare = {
            let mut state = self.state.lock();
            state.swallowed = state.swallowed.wrapping_add(1);
            state.swallowed % 32
        };
        let polled = Function::new(js.clone(), || ()).and_then(|nothing| {
            (spare..POLLS_PER_INTERRUPT).try_for_each(|_| nothing.call::<_, ()>(()))
        });
        polled.inspect_err(|_| drop(js.catch())).ok();
    }

    /// SplitMix64, whose numbers for a seed never change.
    fn random(&self) -> f64 {
        let mut state = self.state.lock();
        state.random = state.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (state.random ^ (state.random >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) >> 11) as f64 / (1_u64 << 53) as f64
    }

    fn natives<'js>(self: &Arc<Self>, js: &Ctx<'js>) -> rquickjs::Result<Object<'js>> {
        let native = Object::new(js.clone())?;
        macro_rules! define {
            ($own:ident: $($name:literal => $function:expr,)*) => {$(
                let $own = self.clone();
                native.set($name, Function::new(js.clone(), $function)?)?;
            )*};
        }
        let delay = |milliseconds: f64| {
            Duration::from_millis(milliseconds.clamp(0.0, i32::MAX.into()) as u64)
        };
        define! { own:
            "call" => move |id, name, argument| own.send(Message::Call { id, name, argument }),
            "timer" => move |id, milliseconds| own.send(Message::Timer { id, delay: delay(milliseconds) }),
            "cleared" => move |id| own.send(Message::Cleared { id }),
            "reply" => move |id, json| own.send(Message::Reply { id, result: Ok(json) }),
            "fail" => move |id, error: Value<'js>| own.send(Message::Reply { id, result: Err(own.describe(&error)) }),
            "print" => move |text| own.send(Message::Print(text)),
            "now" => move || own.state.lock().now as f64,
            "random" => move || own.random(),
        }
        Ok(native)
    }

    fn failure_of(&self, js: &Ctx<'_>, error: rquickjs::Error) -> Failure {
        if error.is_exception() {
            self.describe(&js.catch())
        } else {
            Failure::new(ErrorCode::ToolFailed, error)
        }
    }
}

/// The host's TypeScript as a function of `parameter`. Each is compiled once.
fn host_function(source: &'static str, parameter: &str) -> Result<Arc<str>, Failure> {
    static KNOWN: LazyLock<Mutex<HashMap<&str, Arc<str>>>> = LazyLock::new(Mutex::default);
    if let Some(known) = KNOWN.lock().get(source) {
        return Ok(known.clone());
    }
    let function = Arc::<str>::from(format!(
        "({parameter}) => {{{}}}",
        compile(&source.into(), Form::Plain)?.code
    ));
    KNOWN.lock().insert(source, function.clone());
    Ok(function)
}

impl Isolate {
    pub(super) fn new(script: &Script, halt: CancelToken) -> Result<Self, Failure> {
        let compiled =
            compile(&script.source, if script.is_module { Form::Module } else { Form::Body })?;
        let (globals, prelude) = (
            host_function(include_str!("globals.ts"), "native")?,
            host_function(script.prelude, "host")?,
        );
        let state = Mutex::new(State { random: script.seed, ..State::default() });
        let shared = Arc::new(Shared { limits: script.limits, lines: compiled.lines, halt, state });
        let unable = |error| {
            Failure::new(
                ErrorCode::ToolFailed,
                format_args!("The script engine can't start: {error}"),
            )
        };
        let runtime = Runtime::new().map_err(unable)?;
        let context = Context::full(&runtime).map_err(unable)?;
        let (for_interrupts, for_rejections) = (shared.clone(), shared.clone());
        runtime.set_max_stack_size(MAX_STACK);
        // The engine takes 0 for no limit, and needs this much for itself.
        runtime.set_memory_limit(script.limits.memory.max(1 << 20));
        runtime.set_interrupt_handler(Some(Box::new(move || for_interrupts.must_stop())));
        runtime.set_host_promise_rejection_tracker(Some(Box::new(
            move |js, promise, reason, is_handled| {
                for_rejections.track(&js, &promise, &reason, is_handled);
            },
        )));
        context.with(|js| {
            let function = |source: &str| {
                let mut options = EvalOptions::default();
                options.filename = Some("host".into());
                js.eval_with_options::<Function, _>(source, options)
            };
            let prepare = || {
                Module::declare(js.clone(), MODULE, compiled.code)?;
                let native = shared.natives(&js)?;
                function(&globals)?.call::<_, ()>((native.clone(),))?;
                function(&prelude)?.call::<_, ()>((native.get::<_, Object>("host")?,))?;
                js.store_userdata(native.get::<_, Function>("receive")?)
                    .map(drop)
                    .map_err(|_| rquickjs::Error::Unknown)
            };
            prepare().map_err(|error| shared.failure_of(&js, error))
        })?;
        Ok(Self { context, shared })
    }

    /// Runs until the script has nothing left to do.
    pub(super) fn receive(&self, message: &Message, now: u64) -> Vec<Message> {
        let (shared, start) = (&*self.shared, Instant::now());
        {
            let mut state = shared.state.lock();
            match message {
                Message::Call { .. } => state.used = Used::default(),
                Message::Reply { id, .. } => drop(state.open.remove(id)),
                _ => {}
            }
            (state.now, state.deadline) =
                (now, start.checked_add(shared.limits.compute.saturating_sub(state.used.compute)));
        }
        if let Err(failure) = self.deliver(message) {
            shared.stop(failure);
        }
        // A rejection may yet be handled, by code that waits for a call.
        let unhandled = {
            let mut state = shared.state.lock();
            if state.open.is_empty() { std::mem::take(&mut state.unhandled) } else { Vec::new() }
        };
        unhandled.into_iter().for_each(|(_, it)| {
            shared.send(Message::Print(format!("Not awaited or caught: {it}")))
        });
        let mut state = shared.state.lock();
        state.used.compute += start.elapsed();
        let stopped = state.stopped.clone().map(Message::Stopped);
        state.sent.extend(stopped);
        std::mem::take(&mut state.sent)
    }

    fn deliver(&self, message: &Message) -> Result<(), Failure> {
        let code;
        let parts = match message {
            Message::Call { id, name, argument } => ("call", *id, &**name, &**argument),
            Message::Reply { id, result: Ok(json) } => ("value", *id, &**json, ""),
            Message::Reply { id, result: Err(failure) } => {
                code = serde_json::json!(failure.code).to_string();
                ("error", *id, &*code, &*failure.message)
            }
            _ => return Ok(()),
        };
        self.context.with(|js| {
            let receive =
                js.userdata::<Function>().filter(|_| !self.shared.must_stop()).map(|it| it.clone());
            let received = receive.map_or(Ok(()), |it| it.call(parts));
            let drained = received.and_then(|()| {
                js.drain_jobs().or_else(|error| Err(js.throw(error.into_value(&js)?)))
            });
            drained.map_err(|error| self.shared.failure_of(&js, error))
        })
    }
}
