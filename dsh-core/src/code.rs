//! The seam for running TypeScript. `dsh-script` has a provider, and the tools and plugins that use it.
//!
//! A script has no files, network, environment, imports or clock. All that it does outside itself is a [`Message`], and
//! it runs only when it is sent one. So the same seed, messages and times make it do the same again.
//!
//! Its [prelude](Script::prelude) hands it things, by way of this object, which the script itself doesn't see:
//!
//! ```ts
//! declare const host: {
//!   /** Sends a `Call`, and settles with the `Reply`. A failure's `code` is that of the error. */
//!   call(name: string, argument?: unknown): Promise<unknown>;
//!   /** Answers the host's calls of `name`. Unless it is replaced, `main` is `host.main`. */
//!   expose(name: string, answer: (argument: any) => unknown): void;
//!   /** Runs the script's function. */
//!   main(...parameters: unknown[]): Promise<unknown>;
//! };
//! ```

use std::sync::Arc;
use std::time::Duration;

use cordis::BoxFuture;
use dsh_session::Failure;

/// Starts scripts, each isolated from all others.
///
/// Test a provider with `testing::check_code_runtime`.
#[cordis::service(name = "code-runtime")]
pub trait CodeRuntime {
    /// Compiles `script`, and runs nothing of it. A syntax error is a failure that gives its line.
    async fn start(&self, script: Script) -> Result<Box<dyn Instance>, Failure>;
}

/// A script that has been started. Dropping it stops it at once.
pub trait Instance: Send {
    /// Lets it run, off the executor, until it has nothing left to do, and returns what it has sent. Meanwhile its clock
    /// stands at `now`, in milliseconds since 1970. If the future is dropped, the script is stopped for good.
    fn send(&mut self, message: Message, now: u64) -> BoxFuture<'_, Vec<Message>>;
}

/// What passes between a script and its host. Each side numbers its own calls, and values are JSON.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Message {
    /// Either side calls the other.
    Call {
        /// What the reply will have.
        id: u32,
        /// The function.
        name: String,
        /// Its argument.
        argument: String,
    },
    /// The end of a call or a timer. The failure of a script gives the lines of its source.
    Reply {
        /// That of the call.
        id: u32,
        /// The value, which is empty for `undefined`.
        result: Result<String, Failure>,
    },
    /// The script has called `setTimeout`, and wants a reply after `delay`.
    Timer {
        /// It is numbered with the script's calls.
        id: u32,
        /// How long to wait.
        delay: Duration,
    },
    /// The script no longer waits for that timer. A reply does no harm.
    Cleared {
        /// That of the timer.
        id: u32,
    },
    /// A line for the `console`, or a rejection that nothing has handled.
    Print(String),
    /// The script has reached a limit, and will never run again.
    Stopped(Failure),
}

/// TypeScript, and what it is given.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Script {
    /// The text.
    pub source: Arc<str>,
    /// Whether it is a module whose default export is its function. Otherwise it is the body of an async one.
    pub is_module: bool,
    /// TypeScript of the host's, which runs first. See [the module](self).
    pub prelude: &'static str,
    /// Decides what `Math.random` gives.
    pub seed: u64,
    /// What it may use.
    pub limits: ScriptLimits,
}

impl Script {
    /// The body of an async function.
    pub fn body(source: impl Into<Arc<str>>) -> Self {
        Self {
            source: source.into(),
            is_module: false,
            prelude: "",
            seed: 0,
            limits: ScriptLimits::default(),
        }
    }

    /// A module whose default export is a function.
    pub fn module(source: impl Into<Arc<str>>) -> Self {
        Self { is_module: true, ..Self::body(source) }
    }
}

/// What a script may use. All but `memory` count from the host's latest [`Call`](Message::Call).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScriptLimits {
    /// The time for which it runs, without that for which it waits. The default is a minute.
    pub compute: Duration,
    /// In bytes. The default is 512 MiB.
    pub memory: usize,
    /// The bytes that it prints and returns. The default is 16 MiB.
    pub output: usize,
    /// Its calls and timers. The default is 100,000.
    pub calls: u32,
}

impl Default for ScriptLimits {
    fn default() -> Self {
        Self {
            compute: Duration::from_secs(60),
            memory: 512 << 20,
            output: 16 << 20,
            calls: 100_000,
        }
    }
}
