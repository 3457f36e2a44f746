use std::fmt;
use std::sync::Arc;

use cordis::{BoxFuture, Context, Effect, Inject, KernelError, Registered, Registry, Result};
use dsh_session::event::TurnRestart;

use super::Turn;

/// A scope has one loop, so all are registered under one name.
const LOOP: &str = "loop";

/// An async function of `&mut Turn`. It names the future's type, which may borrow the turn.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a loop",
    note = "a loop is `async fn(turn: &mut Turn) -> Result<()>`, or `async move |turn: &mut Turn| {{ … }}`",
    note = "that `Result` is `dsh_core::Result`; `?` converts other errors, `anyhow`'s too"
)]
pub trait LoopFn<'a>: FnOnce(&'a mut Turn) -> <Self as LoopFn<'a>>::Future {
    /// The future that it returns.
    type Future: Future<Output = Result<()>> + Send + 'a;
}

impl<'a, F, Fut> LoopFn<'a> for F
where
    F: FnOnce(&'a mut Turn) -> Fut,
    Fut: Future<Output = Result<()>> + Send + 'a,
{
    type Future = Fut;
}

type Body = dyn for<'a> Fn(&'a mut Turn) -> BoxFuture<'a, Result<()>> + Send + Sync;

/// A loop, with the name and version that each turn it runs is logged under.
#[derive(Clone)]
pub struct Loop {
    name: Arc<str>,
    version: u32,
    pub(crate) body: Arc<Body>,
}

impl Loop {
    pub(crate) fn react() -> Self {
        Self::new("react", react)
    }

    /// Version 1 of a loop. A closure is cloned for each turn.
    pub fn new(
        name: impl Into<Arc<str>>,
        body: impl for<'a> LoopFn<'a> + Clone + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            version: 1,
            body: Arc::new(move |turn| Box::pin(body.clone()(turn))),
        }
    }

    /// Sets its version. A turn that another version began is not [replayed](super#replay): this one
    /// starts over on its history.
    #[must_use]
    pub fn version(self, version: u32) -> Self {
        Self { version, ..self }
    }

    pub(crate) fn identity(&self) -> TurnRestart {
        TurnRestart { loop_name: self.name.to_string(), loop_version: self.version }
    }
}

impl fmt::Debug for Loop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Loop").field(&self.name).field(&self.version).finish()
    }
}

/// A [`Loop`], or a function that becomes one under its own name.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a loop",
    note = "a loop is `async fn(turn: &mut Turn) -> Result<()>`, or `async move |turn: &mut Turn| {{ … }}`",
    note = "that `Result` is `dsh_core::Result`; `?` converts other errors, `anyhow`'s too"
)]
pub trait IntoLoop {
    /// Makes the loop.
    fn into_loop(self) -> Loop;
}

impl IntoLoop for Loop {
    fn into_loop(self) -> Loop {
        self
    }
}

#[diagnostic::do_not_recommend]
impl<F: for<'a> LoopFn<'a> + Clone + Send + Sync + 'static> IntoLoop for F {
    fn into_loop(self) -> Loop {
        Loop::new(std::any::type_name::<F>(), self)
    }
}

/// The registry of loops. Each turn runs the nearest one: the agent's, its preset's or the global.
#[cordis::service(name = "loops")]
#[derive(Debug)]
pub struct Loops {
    loops: Registry<Loop>,
}

impl Loops {
    /// Makes `body` the loop of the agents in the scope of `ctx`, from their next step.
    ///
    /// # Errors
    /// If that scope has a loop. To change the global one, leave out the `default_loop` plugin.
    #[track_caller]
    pub fn register(&self, ctx: &Context, body: impl IntoLoop) -> Result<Effect, KernelError> {
        self.loops.insert(ctx, LOOP, body.into_loop())
    }

    pub(crate) fn find(&self, ctx: &Context) -> Option<Registered<Loop>> {
        self.loops.get(ctx, LOOP)
    }
}

/// Plugin: provides [`Loops`], with no loop yet.
///
/// # Errors
/// If the service is provided already.
pub async fn loops(ctx: Context) -> Result<()> {
    ctx.provide(Arc::new(Loops { loops: Registry::new("agent") }))?;
    Ok(())
}

/// Plugin: registers the loop that asks the model and runs its calls until there are none.
///
/// # Errors
/// If its scope has a loop.
pub async fn default_loop(ctx: Context, loops: Inject<Loops>) -> Result<()> {
    loops.register(&ctx, Loop::react())?;
    Ok(())
}

async fn react(turn: &mut Turn) -> Result<()> {
    while let Some(mut step) = turn.step().await? {
        let reply = step.request().await?;
        step.call_tools(&reply).await?;
    }
    Ok(())
}
