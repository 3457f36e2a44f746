//! What a plugin is, and how one is mounted.

use std::any::type_name;
use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use crate::kernel::FiberId;
use crate::param::for_each_arity;
use crate::{
    BoxFuture, Configurable, Context, Fiber, KernelError, Manifest, Param, Result, Service,
    ServiceKey,
};

/// A plugin that is a value. An async function is a plugin without this; see [`IntoPlugin`].
///
/// ```
/// # use cordis::{Context, Inject, Plugin, Result};
/// # #[cordis::service(name = "clock")] struct Clock;
/// struct Alarm { hour: u8 }
///
/// impl Plugin for Alarm {
///     type Params = Inject<Clock>;
///
///     async fn setup(&self, ctx: Context, clock: Inject<Clock>) -> Result<()> {
///         println!("ringing at {}", self.hour);
///         Ok(())
///     }
/// }
/// ```
pub trait Plugin: Send + Sync + 'static {
    /// What it needs: `()`, one [`Param`], or a tuple of them.
    type Params: Param;

    /// Runs once for each load. What it registers through `ctx` is undone when the load ends.
    ///
    /// # Errors
    /// An error or a panic undoes the effects so far, and leaves the fiber failed.
    fn setup(&self, ctx: Context, params: Self::Params) -> impl Future<Output = Result<()>> + Send;

    /// Its name in diagnostics. The default is the type's.
    fn name(&self) -> &str {
        type_name::<Self>()
    }
}

/// Anything that can be mounted: a [`Plugin`], or an async function or closure that takes a
/// [`Context`] and up to twelve [`Param`]s. `M` only tells those forms apart.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a plugin",
    label = "can't be mounted",
    note = "a plugin is an `async fn` whose first parameter is `Context`, or implements `Plugin`",
    note = "each further parameter is `Inject<S>`, `Option<Inject<S>>` or `Config<T>`",
    note = "that `S` must be marked `#[cordis::service]`, and that `T` derive `serde::Deserialize`",
    note = "it returns `cordis::Result<()>`: end with `Ok(())`, and let `?` convert other errors",
    note = "a closure must name its parameters' types, and capture only `Clone + Send + Sync` values"
)]
pub trait IntoPlugin<M>: Sized {
    /// Erases the plugin's type.
    fn into_plugin(self) -> BoxPlugin;

    /// Sets its name in diagnostics.
    fn named(self, name: impl Into<Arc<str>>) -> BoxPlugin {
        BoxPlugin { name: Some(name.into()), ..self.into_plugin() }
    }

    /// Makes diagnostics point to the caller's line rather than to where it is mounted, for builders
    /// that collect plugins and mount them later.
    #[track_caller]
    fn located_here(self) -> BoxPlugin {
        BoxPlugin { location: Some(Location::caller()), ..self.into_plugin() }
    }

    /// Sets what its [`Config`](crate::Config) parameter is read from.
    fn config(self, config: impl Serialize) -> BoxPlugin {
        BoxPlugin { config: Some(Arc::new(raw_config(config))), ..self.into_plugin() }
    }

    /// Makes it depend on `S` although it has no parameter for it.
    fn needs<S: Service + ?Sized>(self) -> BoxPlugin {
        let mut plugin = self.into_plugin();
        plugin.manifest.needs.push((ServiceKey::of::<S>(), false));
        plugin
    }

    /// Adjusts the settings of `S` for it and its children, as [`Context::intercept`] does. The layer
    /// comes after those of the context that it is mounted on.
    ///
    /// This adds no dependency: a parameter or [`needs`](Self::needs) does.
    fn intercept<S: Configurable + ?Sized>(
        self,
        layer: impl Fn(&mut S::Config) + Send + Sync + 'static,
    ) -> BoxPlugin {
        let (mut plugin, layer) = (self.into_plugin(), Arc::new(layer));
        plugin.intercepts.push(Arc::new(move |ctx| {
            let layer = layer.clone();
            ctx.intercept::<S>(move |config| layer(config))
        }));
        plugin
    }

    /// Declares that it provides `S`, so that a diagnosis can point to it before it has run.
    fn provides<S: Service + ?Sized>(self) -> BoxPlugin {
        let mut plugin = self.into_plugin();
        plugin.manifest.provides.push(ServiceKey::of::<S>());
        plugin
    }
}

/// Config as it is kept. A value that JSON can't hold fails the load that reads it.
pub(crate) type RawConfig = Result<Value, KernelError>;

pub(crate) fn raw_config(config: impl Serialize) -> RawConfig {
    serde_json::to_value(config)
        .map_err(|error| KernelError::InvalidConfig(vec![(".".into(), error.to_string())]))
}

pub(crate) trait Setup: Send + Sync {
    fn name(&self) -> &str;

    fn run(self: Arc<Self>, ctx: Context, config: &Value)
    -> Result<BoxFuture<'static, Result<()>>>;
}

impl<P: Plugin> Setup for P {
    fn name(&self) -> &str {
        Plugin::name(self)
    }

    fn run(
        self: Arc<Self>,
        ctx: Context,
        config: &Value,
    ) -> Result<BoxFuture<'static, Result<()>>> {
        let params = P::Params::resolve(&ctx, config)?;
        Ok(Box::pin(async move { self.setup(ctx, params).await }))
    }
}

type Intercept = Arc<dyn Fn(&Context) -> Context + Send + Sync>;

/// Any plugin, with its name and config. A clone mounts the same plugin again.
#[derive(Clone)]
#[must_use = "a plugin does nothing until it is mounted"]
pub struct BoxPlugin {
    /// `None` for a fiber that only holds effects.
    pub(crate) setup: Option<Arc<dyn Setup>>,
    pub(crate) manifest: Manifest,
    pub(crate) config: Option<Arc<RawConfig>>,
    intercepts: Vec<Intercept>,
    name: Option<Arc<str>>,
    location: Option<&'static Location<'static>>,
}

impl BoxPlugin {
    pub(crate) fn holder(name: Arc<str>) -> Self {
        Self {
            setup: None,
            manifest: Manifest::default(),
            config: None,
            intercepts: Vec::new(),
            name: Some(name),
            location: None,
        }
    }

    /// Its name in diagnostics.
    pub fn name(&self) -> &str {
        self.name.as_deref().or_else(|| Some(self.setup.as_ref()?.name())).unwrap_or_default()
    }

    pub(crate) fn shared_name(&self) -> Arc<str> {
        self.name.clone().unwrap_or_else(|| self.name().into())
    }
}

impl fmt::Debug for BoxPlugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BoxPlugin").field(&self.name()).finish()
    }
}

impl IntoPlugin<BoxPlugin> for BoxPlugin {
    fn into_plugin(self) -> BoxPlugin {
        self
    }
}

#[diagnostic::do_not_recommend]
impl<P: Plugin> IntoPlugin<()> for P {
    fn into_plugin(self) -> BoxPlugin {
        let mut manifest = Manifest::default();
        P::Params::declare(&mut manifest);
        BoxPlugin {
            setup: Some(Arc::new(self)),
            manifest,
            config: None,
            intercepts: Vec::new(),
            name: None,
            location: None,
        }
    }
}

struct Function<F, Params>(F, PhantomData<fn(Params)>);

macro_rules! function_plugin {
    ($($param:ident)*) => {
        impl<F, Fut, $($param: Param),*> Plugin for Function<F, ($($param,)*)>
        where
            F: FnOnce(Context, $($param),*) -> Fut + Clone + Send + Sync + 'static,
            Fut: Future<Output = Result<()>> + Send,
        {
            type Params = ($($param,)*);

            #[allow(non_snake_case)]
            fn setup(
                &self,
                ctx: Context,
                ($($param,)*): Self::Params,
            ) -> impl Future<Output = Result<()>> + Send {
                self.0.clone()(ctx, $($param),*)
            }

            fn name(&self) -> &str {
                type_name::<F>()
            }
        }

        #[diagnostic::do_not_recommend]
        impl<F, Fut, $($param),*> IntoPlugin<fn($($param),*)> for F
        where
            F: FnOnce(Context, $($param),*) -> Fut + Clone + Send + Sync + 'static,
            Fut: Future<Output = Result<()>> + Send,
            $($param: Param,)*
        {
            fn into_plugin(self) -> BoxPlugin {
                Function::<F, ($($param,)*)>(self, PhantomData).into_plugin()
            }
        }
    };
}
for_each_arity!(function_plugin);

impl Context {
    /// Mounts `plugin` as an effect of this context. It loads as soon as its dependencies are
    /// visible, which may be before this returns.
    ///
    /// On a context that no longer registers anything, the fiber is disposed from the start, and
    /// awaiting it gives [`KernelError::Inactive`].
    #[track_caller]
    pub fn plugin<M>(&self, plugin: impl IntoPlugin<M>) -> Fiber {
        let plugin = plugin.into_plugin();
        let location = plugin.location.unwrap_or(Location::caller());
        let layered = |ctx: Cow<'_, Self>, add: &Intercept| Cow::Owned(add(&ctx));
        let parent = plugin.intercepts.iter().fold(Cow::Borrowed(self), layered);
        let id = self.kernel().mount(&parent, plugin, location, |_, id| id);
        Fiber::new(self.kernel().clone(), id.unwrap_or(FiberId::REFUSED))
    }
}
