//! Testing plugins. Needs the `testing` feature.
//!
//! [`check_plugin`] drives a plugin through random mounts, disposals, restarts, config updates,
//! dependency swaps and injected failures, under random schedules. If it leaks, uses something that
//! is closed, or hangs, the check fails with a shortest sequence that shows it, and a seed.
//!
//! ```
//! use std::{sync::Arc, time::Duration};
//! use cordis::testing::{Probe, check_plugin};
//! use cordis::{Context, Inject, Result};
//!
//! #[cordis::service(name = "sink")]
//! trait Sink {
//!     fn write(&self, line: &str) -> Result<()>;
//! }
//!
//! async fn heartbeat(ctx: Context, sink: Inject<dyn Sink>) -> Result<()> {
//!     ctx.interval(Duration::from_secs(1), move || sink.write("alive"));
//!     Ok(())
//! }
//!
//! // A fake touches its probe whenever it is used.
//! impl Sink for Probe {
//!     fn write(&self, _: &str) -> Result<()> {
//!         self.touch()
//!     }
//! }
//!
//! check_plugin(heartbeat).fake::<dyn Sink>(|probe| Arc::new(probe)).run();
//! ```
//!
//! [`Simulator`] is the deterministic executor that it runs on, and serves other tests too.

mod case;
mod check;
mod finding;
mod leaks;
mod member;
mod probe;
mod search;
mod shrink;
mod simulator;
mod watched;
mod world;

pub use case::{Case, Op, Shape};
pub use check::{Check, check_plugin, check_plugins};
pub use finding::{Counterexample, Finding, FindingKind};
pub use probe::Probe;
pub use proptest;
pub use simulator::{Simulator, Stalled};
