//! The error of user code, the errors of the kernel, and what reaches the error sink.

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use crate::diagnosis::Diagnosis;

/// The result of a plugin, a listener or a disposer.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error. `?` converts every standard error and every string into it, and clones are cheap.
///
/// ```
/// fn port(text: &str) -> cordis::Result<u16> {
///     Ok(text.parse()?)
/// }
/// let error = port("http").unwrap_err();
/// assert!(error.downcast_ref::<std::num::ParseIntError>().is_some());
/// ```
#[derive(Clone)]
pub struct Error(Arc<dyn StdError + Send + Sync>);

impl Error {
    /// An error that is only a message.
    pub fn msg(message: impl fmt::Display) -> Self {
        message.to_string().into()
    }

    /// The underlying error, if it is an `E`.
    pub fn downcast_ref<E: StdError + 'static>(&self) -> Option<&E> {
        self.0.downcast_ref()
    }

    /// Converts to a standard error, for libraries such as `anyhow`.
    pub fn into_std(self) -> Arc<dyn StdError + Send + Sync> {
        self.0
    }

    /// Runs `work`, and turns its panic into [`KernelError::Panicked`].
    pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(work))
            .unwrap_or_else(|panic| Err(KernelError::Panicked(panic_message(&*panic)).into()))
    }
}

pub(crate) fn panic_message(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("(no message)").to_owned()
}

impl<E: Into<Box<dyn StdError + Send + Sync>>> From<E> for Error {
    fn from(error: E) -> Self {
        Self(error.into().into())
    }
}

/// The message, followed by those of its sources.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)?;
        std::iter::successors(self.0.source(), |&error| error.source())
            .try_for_each(|source| write!(f, ": {source}"))
    }
}

/// The same as `Display`, so that a `main` that returns it prints a sentence.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl serde::Serialize for Error {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Why the kernel refused or could not finish an operation.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum KernelError {
    /// The fiber is unloading, failed or disposed, or the context belongs to an earlier load.
    #[error("this plugin has unloaded; use the context of a plugin that is running")]
    Inactive,
    /// The name or the service's slot is taken.
    #[error(
        "{kind} `{name}` is already registered by `{holder}` at {location}; \
         remove that one, or register this one in a scope or isolated context of its own"
    )]
    Duplicate {
        /// What was being registered, such as `service`.
        kind: &'static str,
        /// Its name.
        name: String,
        /// The plugin that holds the name.
        holder: String,
        /// Where the holder registered it.
        location: &'static Location<'static>,
    },
    /// A plugin's setup failed.
    #[error("plugin `{plugin}` failed: {error}")]
    Failed {
        /// The plugin's name.
        plugin: String,
        /// What its setup returned.
        error: Error,
    },
    /// Plugins failed or still wait for a service.
    #[error("{}", lines(.0))]
    NotReady(Vec<Diagnosis>),
    /// Config does not fit the plugin's [`Config`](crate::Config) type.
    ///
    /// It holds each bad field's path (`.` for the whole) and what is wrong with it, up to sixteen.
    /// A field that is only missing is named once its siblings are right.
    #[error("invalid config {}", fields(.0))]
    InvalidConfig(Vec<(String, String)>),
    /// A hook refused a config update.
    #[error("the config update was refused: {0}")]
    Vetoed(Error),
    /// A disposer failed.
    #[error("a disposer failed: {0}")]
    Disposer(Error),
    /// The wait could never end, because what it waits for must first wait for the caller.
    #[error(
        "this wait would never end, because what it waits for is waiting for this code; \
         the request stands, so make it without `.await`"
    )]
    Deadlock,
    /// A sleep or a task was cut off by its disposal.
    #[error("cut off because its plugin unloaded")]
    Disposed,
    /// A disposer or a call in flight outlasted the unload deadline.
    #[error("`{label}` is still running after {deadline:?}, and holds up the unload")]
    Overdue {
        /// The effect's label.
        label: String,
        /// How long the kernel has waited.
        deadline: Duration,
    },
    /// A waterfall has more listeners than can safely nest on a stack.
    #[error("`{event}` has more than {limit} listeners here; register them in scopes of their own")]
    TooManyListeners {
        /// The event's name.
        event: &'static str,
        /// The most that one dispatch takes.
        limit: usize,
    },
    /// User code panicked.
    #[error("panicked: {0}")]
    Panicked(String),
    /// Listeners of a parallel event failed. The errors are in listener order.
    #[error("{}", lines(.0))]
    Listeners(Vec<Error>),
}

fn fields(bad: &[(String, String)]) -> String {
    bad.iter().map(|(path, why)| format!("at `{path}`: {why}")).collect::<Vec<_>>().join("; ")
}

fn lines(items: &[impl fmt::Display]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")
}

/// An error that had no caller to go to. See [`RootBuilder::on_report`](crate::RootBuilder).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Report {
    /// The name of the plugin whose code failed.
    pub plugin: String,
    /// What that code was doing.
    pub stage: Stage,
    /// Where that code was registered.
    pub location: &'static Location<'static>,
    /// The failure.
    pub error: Error,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { plugin, stage, location, error } = self;
        let stage = format!("{stage:?}").to_lowercase();
        write!(f, "{stage} of `{plugin}` at {location}: {error}")
    }
}

/// The kind of user code that a [`Report`] is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// A plugin's setup, or an effect's body.
    Setup,
    /// A disposer, or the destructor of a value that the kernel held.
    Disposer,
    /// A listener.
    Listener,
    /// A spawned task or a timer.
    Task,
    /// A provider's readiness test.
    Readiness,
    /// Code that [reported](crate::Context::report) an error itself, and went on.
    Work,
}
