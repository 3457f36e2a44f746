//! A plugin kernel for any executor.
//!
//! A plugin is an async function whose parameters name the [services](Service) it needs. It runs
//! while they exist. Whatever it registers through its [`Context`] is an [`Effect`], and effects
//! are undone in reverse order when the plugin unloads.
//!
//! ```
//! use std::sync::Arc;
//! use cordis::{Context, Event, FiberState, Inject, Next, Result, Root};
//!
//! #[cordis::service(name = "greeter")]
//! trait Greeter {
//!     async fn greet(&self, who: &str) -> String;
//! }
//!
//! struct English;
//!
//! #[cordis::service]
//! impl Greeter for English {
//!     async fn greet(&self, who: &str) -> String {
//!         format!("Hello, {who}")
//!     }
//! }
//!
//! #[derive(Event)]
//! #[event(name = "door/open", waterfall(String))]
//! struct DoorOpen {
//!     who: String,
//! }
//!
//! async fn doorman(ctx: Context, greeter: Inject<dyn Greeter>) -> Result<()> {
//!     ctx.on(|event: DoorOpen, next: Next<DoorOpen>| async move {
//!         let greeting = greeter.greet(&event.who).await;
//!         Ok(format!("{greeting}. {}", next.run(event).await?))
//!     });
//!     Ok(())
//! }
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
//! let root = Root::tokio();
//! let fiber = root.plugin(doorman);
//! assert_eq!(fiber.state(), FiberState::Pending);
//!
//! let english = root.provide::<dyn Greeter>(Arc::new(English))?;
//! let open = || root.waterfall(DoorOpen { who: "Ada".into() }, |_| async { Ok("Come in.".into()) });
//! assert_eq!(open().await?, "Hello, Ada. Come in.");
//!
//! english.dispose().await?; // The doorman unloads, and his listener with him.
//! assert_eq!(open().await?, "Come in.");
//! # Ok(()) }
//! ```
//!
//! Async callbacks are `FnOnce + Clone` and are cloned for each call, so a closure captures values
//! without ceremony. It follows that state shared between calls must be in an [`Arc`].
//!
//! [`Arc`]: std::sync::Arc

mod cancel;
mod context;
pub mod diagnosis;
mod effect;
mod error;
pub mod event;
mod fiber;
mod inspect;
mod kernel;
mod lease;
#[cfg(feature = "loader")]
pub mod loader;
mod param;
mod plugin;
mod registry;
mod root;
mod runtime;
mod scope;
mod service;
mod sync;
#[cfg(feature = "testing")]
pub mod testing;
mod util;

pub use cancel::CancelToken;
pub use context::Context;
pub use effect::{
    Callback, Debounced, Disposal, Effect, EffectInfo, EffectKind, Staged, Steps, Throttle, Ticks,
};
pub use error::{Error, KernelError, Report, Result, Stage};
pub use event::{Event, Next};
pub use fiber::{ConfigUpdate, Fiber, FiberState, Lifecycle, Settled};
pub use lease::{Interrupted, Lease};
pub use param::{Config, Inject, Manifest, Param};
pub use plugin::{BoxPlugin, IntoPlugin, Plugin};
pub use registry::{Registered, Registry};
pub use root::{Root, RootBuilder};
#[cfg(feature = "tokio")]
pub use runtime::TokioRuntime;
pub use runtime::{BoxFuture, Runtime};
pub use scope::Scope;
pub use service::{Configurable, Label, Readiness, Service, ServiceKey};

/// Makes a type an [`Event`](trait@Event).
///
/// `#[event(name = "…", MODE)]` gives its name and one mode: `emit` (the default), `parallel`,
/// `parallel(Output)`, `serial(Answer)`, `bail(Answer)` or `waterfall(Output)`. The [`event`] module
/// describes them.
///
/// The generated code refers to `cordis`. If this crate is in scope under another path, add
/// `crate = that::path`.
pub use cordis_derive::Event;
/// Declares a [`Service`].
///
/// - On a trait, `#[service(name = "…")]` makes `dyn Trait` the service and boxes the futures of
///   its async methods. Put a bare `#[service]` on each `impl` of that trait.
/// - On a struct or an enum, it makes that type the service.
///
/// The generated code refers to `cordis`. If this crate is in scope under another path, add
/// `crate = that::path`.
pub use cordis_derive::service;

#[doc(hidden)]
pub mod __private {
    pub use async_trait::async_trait;
}
