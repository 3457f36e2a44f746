//! Registering listeners.

use std::cmp::Reverse;
use std::panic::Location;
use std::sync::Arc;

use super::channel::Subscriber;
use super::{Bail, Emit, Event, Mode, Next, Parallel, Serial, Waterfall};
use crate::effect::{Outcome, Reusable};
use crate::kernel::{Frame, Kind, Undo};
use crate::lease::Leases;
use crate::{BoxFuture, Context, Effect, Result};

pub(super) type EmitFn<E> = dyn Fn(&E) -> Result<()> + Send + Sync;
pub(super) type BailFn<E> = dyn Fn(&E) -> Result<Option<<E as Bail>::Output>> + Send + Sync;
pub(super) type AsyncFn<E, T> = dyn Fn(E) -> BoxFuture<'static, Result<T>> + Send + Sync;
pub(super) type WaterfallFn<E> =
    dyn Fn(E, Next<E>) -> BoxFuture<'static, Result<<E as Waterfall>::Output>> + Send + Sync;

/// A function that fits the mode of the event `E`; the [module](super) lists the forms. `M` only
/// tells them apart.
#[diagnostic::on_unimplemented(
    message = "this listener's signature does not fit the mode of its event",
    label = "not a listener",
    note = "the event `E` must derive `cordis::Event`; write the form for the mode in its `#[event(…)]`:",
    note = "emit (the default): `|event: &E| {{ … }}`, not async",
    note = "bail:               `|event: &E| Some(answer)`, not async",
    note = "parallel:           `|event: E| async move {{ Ok(output) }}`",
    note = "serial:             `|event: E| async move {{ Ok(Some(answer)) }}`",
    note = "waterfall:          `|event: E, next: Next<E>| async move {{ next.run(event).await }}`"
)]
pub trait Listener<E, M>: Sized {
    #[doc(hidden)]
    #[track_caller]
    fn subscribe(self, listen: Listen<'_>) -> Effect;
}

mod form {
    #[derive(Debug)]
    pub enum Emit {}
    #[derive(Debug)]
    pub enum Bail {}
    #[derive(Debug)]
    pub enum TryBail {}
    #[derive(Debug)]
    pub enum Parallel {}
    #[derive(Debug)]
    pub enum Serial {}
    #[derive(Debug)]
    pub enum Waterfall {}
}

#[diagnostic::do_not_recommend]
impl<F, E, R> Listener<E, (form::Emit, R)> for F
where
    F: Fn(&E) -> R + Send + Sync + 'static,
    E: Emit,
    R: Outcome,
{
    fn subscribe(self, listen: Listen<'_>) -> Effect {
        listen.add::<E, EmitFn<E>>(Mode::Emit, Box::new(move |event| self(event).into_result()))
    }
}

#[diagnostic::do_not_recommend]
impl<F, E, A: 'static> Listener<E, (form::Bail, A)> for F
where
    F: Fn(&E) -> Option<A> + Send + Sync + 'static,
    E: Bail<Output = A>,
{
    fn subscribe(self, listen: Listen<'_>) -> Effect {
        listen.add::<E, BailFn<E>>(Mode::Bail, Box::new(move |event| Ok(self(event))))
    }
}

#[diagnostic::do_not_recommend]
impl<F, E, A: 'static> Listener<E, (form::TryBail, A)> for F
where
    F: Fn(&E) -> Result<Option<A>> + Send + Sync + 'static,
    E: Bail<Output = A>,
{
    fn subscribe(self, listen: Listen<'_>) -> Effect {
        listen.add::<E, BailFn<E>>(Mode::Bail, Box::new(self))
    }
}

impl<F, E, Fut> Listener<E, (form::Parallel, Fut)> for F
where
    F: FnOnce(E) -> Fut,
    (F,): Reusable,
    E: Parallel,
    Fut: Future<Output = Result<E::Output>> + Send + 'static,
{
    fn subscribe(self, listen: Listen<'_>) -> Effect {
        let listener = (self,);
        listen.add::<E, AsyncFn<E, E::Output>>(
            Mode::Parallel,
            Box::new(move |event| Box::pin(listener.clone().0(event))),
        )
    }
}

impl<F, E, Fut> Listener<E, (form::Serial, Fut)> for F
where
    F: FnOnce(E) -> Fut,
    (F,): Reusable,
    E: Serial,
    Fut: Future<Output = Result<Option<E::Output>>> + Send + 'static,
{
    fn subscribe(self, listen: Listen<'_>) -> Effect {
        let listener = (self,);
        let call = move |event| Box::pin(listener.clone().0(event)) as _;
        listen.add::<E, AsyncFn<E, Option<E::Output>>>(Mode::Serial, Box::new(call))
    }
}

impl<F, E, Fut> Listener<E, (form::Waterfall, Fut)> for F
where
    F: FnOnce(E, Next<E>) -> Fut,
    (F,): Reusable,
    E: Waterfall,
    Fut: Future<Output = Result<E::Output>> + Send + 'static,
{
    fn subscribe(self, listen: Listen<'_>) -> Effect {
        let listener = (self,);
        let call = move |event, next| Box::pin(listener.clone().0(event, next)) as _;
        listen.add::<E, WaterfallFn<E>>(Mode::Waterfall, Box::new(call))
    }
}

/// Options for a listener. Made by [`Context::listen`].
#[derive(Debug, Clone, Copy)]
#[must_use = "nothing listens until `on` is called"]
pub struct Listen<'a> {
    ctx: &'a Context,
    priority: i32,
    prepend: bool,
    once: bool,
    global: bool,
}

impl Listen<'_> {
    /// Higher runs earlier; the default is 0. Unlike order of registration, it survives a reload.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Runs before the present listeners of its priority.
    pub fn prepend(self) -> Self {
        Self { prepend: true, ..self }
    }

    /// Is removed just before its first call, and so runs at most once.
    pub fn once(self) -> Self {
        Self { once: true, ..self }
    }

    /// Hears dispatches in every scope, and passes every filter.
    pub fn global(self) -> Self {
        Self { global: true, ..self }
    }

    /// Registers `listener` with these options.
    #[track_caller]
    pub fn on<E, M>(self, listener: impl Listener<E, M>) -> Effect {
        listener.subscribe(self)
    }

    #[track_caller]
    fn add<E: Event, C: ?Sized + Send + Sync + 'static>(self, mode: Mode, call: Box<C>) -> Effect {
        let Self { ctx, priority, prepend, once, global } = self;
        let site = Location::caller();
        let own = &*ctx.env.scope;
        let scope = if global { own.lineage().last().unwrap_or(own) } else { own };
        let order = ctx.kernel().next_id().cast_signed();
        let rank = (Reverse(priority), if prepend { -order } else { order });
        let mut made = None;
        let added = ctx.register(Kind::Listener(&E::NAME, mode, priority), E::NAME, |effect| {
            let subscriber = Arc::new(Subscriber {
                function: Some(call),
                ctx: ctx.clone(),
                effect,
                site,
                rank,
                once,
                global,
                leases: Leases::new(Frame::effect(&ctx.load, effect)),
                channel: scope.channel::<E, C>().ok_or(())?,
            });
            made = Some(subscriber.clone());
            Ok(Undo::Leased(subscriber))
        });
        // Heard only once its effect is complete, or a `once` call could not dispose that.
        made.inspect(|subscriber| subscriber.channel.insert(subscriber));
        added.unwrap_or_else(|()| Effect { load: ctx.load.clone(), id: 0 })
    }
}

impl Context {
    /// Listens to an event in this context's scope and those below, until the effect is undone.
    ///
    /// An unload waits for async calls in flight, and cancels them at its
    /// [deadline](crate::RootBuilder::unload_deadline). An async listener is cloned for each call,
    /// so state that calls share must be in an `Arc`.
    #[track_caller]
    pub fn on<E, M>(&self, listener: impl Listener<E, M>) -> Effect {
        self.listen().on(listener)
    }

    /// Starts a listener with options: `ctx.listen().priority(10).once().on(…)`.
    pub fn listen(&self) -> Listen<'_> {
        Listen { ctx: self, priority: 0, prepend: false, once: false, global: false }
    }
}
