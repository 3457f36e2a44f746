//! Typed events. An event's type fixes its payload, its result and its mode of dispatch.
//!
//! | Mode | Listener | A dispatch |
//! |---|---|---|
//! | [`Emit`] | `\|e: &E\| { … }` | calls all, synchronously; errors are reported |
//! | [`Bail`] | `\|e: &E\| -> Option<A>`, or a `Result` of it | returns the first answer, synchronously |
//! | [`Parallel`] | `\|e: E\| async { Ok(output) }` | starts all, and returns all outputs or all errors |
//! | [`Serial`] | `\|e: E\| async { Ok(None) }` | awaits one by one, and returns the first answer |
//! | [`Waterfall`] | `\|e: E, next: Next<E>\| async { next.run(e).await }` | nests them around a terminal |
//!
//! Listeners run by [priority](Listen::priority), then in order of registration. A dispatch uses
//! those that are present when it starts, less any removed before its turn. Outside `emit`, a
//! listener's panic is its error.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> cordis::Result<()> {
//! #[derive(Clone, cordis::Event)]
//! #[event(name = "price/quote", serial(u32))]
//! struct Quote { item: &'static str }
//!
//! let root = cordis::Root::tokio();
//! root.on(|_: Quote| async { Ok(Some(10)) });
//! root.listen().priority(1).on(|quote: Quote| async move { Ok((quote.item == "tea").then_some(3)) });
//!
//! assert_eq!(root.serial(Quote { item: "tea" }).await?, Some(3));
//! assert_eq!(root.serial(Quote { item: "cake" }).await?, Some(10));
//! # Ok(()) }
//! ```
//!
//! Dispatching an event in another mode does not compile:
//!
//! ```compile_fail,E0277
//! #[derive(Clone, cordis::Event)]
//! #[event(name = "price/quote", serial(u32))]
//! struct Quote;
//!
//! fn announce(ctx: &cordis::Context) {
//!     ctx.emit(&Quote);
//! }
//! ```

mod channel;
mod dispatch;
mod listen;

pub(crate) use channel::AnyChannel;
pub use dispatch::Next;
pub use listen::{Listen, Listener};

/// A message between plugins. Derive it with [`#[derive(Event)]`](macro@crate::Event).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an event",
    note = "add `#[derive(cordis::Event)]` and `#[event(name = \"…\")]` to it"
)]
pub trait Event: Send + Sized + 'static {
    /// The event's name in diagnostics and scripts.
    const NAME: &'static str;
}

/// An event for [`Context::emit`](crate::Context::emit).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an `emit` event",
    label = "can't be dispatched with `emit`",
    note = "an event has one mode: dispatch it with the method that its `#[event(…)]` names",
    note = "for `emit`, declare it with `#[derive(cordis::Event)] #[event(name = \"…\", emit)]`"
)]
pub trait Emit: Event {}

/// An event for [`Context::bail`](crate::Context::bail).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `bail` event",
    label = "can't be dispatched with `bail`",
    note = "an event has one mode: dispatch it with the method that its `#[event(…)]` names",
    note = "for `bail`, declare it with `#[derive(cordis::Event)] #[event(name = \"…\", bail(Answer))]`"
)]
pub trait Bail: Event {
    /// A listener's answer.
    type Output: 'static;
}

/// An event for [`Context::parallel`](crate::Context::parallel). Each listener gets a clone.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `parallel` event",
    label = "can't be dispatched with `parallel`",
    note = "an event has one mode: dispatch it with the method that its `#[event(…)]` names",
    note = "for `parallel`, declare it with `#[derive(cordis::Event)] #[event(name = \"…\", parallel)]`"
)]
pub trait Parallel: Event + Clone {
    /// What each listener returns.
    type Output: Send + 'static;
}

/// An event for [`Context::serial`](crate::Context::serial). Each listener gets a clone.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `serial` event",
    label = "can't be dispatched with `serial`",
    note = "an event has one mode: dispatch it with the method that its `#[event(…)]` names",
    note = "for `serial`, declare it with `#[derive(cordis::Event)] #[event(name = \"…\", serial(Answer))]`"
)]
pub trait Serial: Event + Clone {
    /// A listener's answer.
    type Output: Send + 'static;
}

/// An event for [`Context::waterfall`](crate::Context::waterfall).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `waterfall` event",
    label = "can't be dispatched with `waterfall`",
    note = "an event has one mode: dispatch it with the method that its `#[event(…)]` names",
    note = "for `waterfall`, declare it with `#[derive(cordis::Event)] #[event(name = \"…\", waterfall(Output))]`"
)]
pub trait Waterfall: Event {
    /// What the terminal and each listener return.
    type Output: Send + 'static;
}

/// The five modes of dispatch, as a value for diagnostics.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// See [`Emit`].
    Emit,
    /// See [`Bail`].
    Bail,
    /// See [`Parallel`].
    Parallel,
    /// See [`Serial`].
    Serial,
    /// See [`Waterfall`].
    Waterfall,
}
