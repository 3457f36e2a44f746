//! The parameters of a plugin, which declare what it needs.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;
use smallvec::SmallVec;

use crate::{Context, KernelError, Result, Service, ServiceKey};

const MOST_BAD_FIELDS: usize = 16;

pub(crate) type ConfigCheck = fn(&Value) -> Result<(), KernelError>;

/// What a plugin needs and provides, known before it runs.
#[derive(Debug, Clone, Default)]
pub struct Manifest {
    /// Each service, and whether it is optional.
    pub(crate) needs: SmallVec<[(ServiceKey, bool); 1]>,
    pub(crate) provides: Vec<ServiceKey>,
    pub(crate) check_config: Option<ConfigCheck>,
}

/// A parameter of a plugin: [`Inject<S>`], `Option<Inject<S>>`, [`Config<T>`], or a tuple of them.
///
/// To bundle several under a name of your own, implement this by delegating to a tuple.
#[diagnostic::on_unimplemented(
    message = "`{Self}` can't be a plugin's parameter",
    note = "after the `Context`, a plugin takes `Inject<S>`, `Option<Inject<S>>` or `Config<T>`"
)]
pub trait Param: Sized + Send + 'static {
    /// Adds what this parameter needs.
    fn declare(manifest: &mut Manifest);

    /// Makes the value for one load, from its context and its raw config.
    ///
    /// # Errors
    /// An error fails the load before its setup runs.
    fn resolve(ctx: &Context, config: &Value) -> Result<Self>;
}

/// A dependency on the service `S`.
///
/// The plugin loads when `S` is provided, and unloads before that provider does. With
/// `Option<Inject<S>>` it also loads without `S`, and reloads when `S` comes or goes.
pub struct Inject<S: ?Sized>(pub Arc<S>);

impl<S: ?Sized> Clone for Inject<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: ?Sized> Deref for Inject<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S: Service + ?Sized> fmt::Debug for Inject<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Inject").field(&S::NAME).finish()
    }
}

impl<S: Service + ?Sized> Param for Inject<S> {
    fn declare(manifest: &mut Manifest) {
        manifest.needs.push((ServiceKey::of::<S>(), false));
    }

    fn resolve(ctx: &Context, _: &Value) -> Result<Self> {
        ctx.bound().map(Self).ok_or_else(|| format!("`{}` was not declared", S::NAME).into())
    }
}

impl<S: Service + ?Sized> Param for Option<Inject<S>> {
    fn declare(manifest: &mut Manifest) {
        manifest.needs.push((ServiceKey::of::<S>(), true));
    }

    fn resolve(ctx: &Context, _: &Value) -> Result<Self> {
        Ok(ctx.bound().map(Inject))
    }
}

/// The plugin's config, read with Serde before each load.
///
/// It is given by [`IntoPlugin::config`](crate::IntoPlugin::config) and changed by
/// [`Fiber::update`](crate::Fiber::update). Absent config reads as `{}`, so `#[serde(default)]`
/// supplies defaults, and `#[serde(try_from)]` validates.
///
/// ```
/// # use cordis::{Config, Context, IntoPlugin, Result};
/// #[derive(serde::Deserialize)]
/// struct Server { port: u16 }
///
/// async fn server(_: Context, config: Config<Server>) -> Result<()> {
///     assert_eq!(config.port, 8080);
///     Ok(())
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
/// let root = cordis::Root::tokio();
/// root.plugin(server.config(serde_json::json!({ "port": 8080 }))).await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Config<T>(pub T);

impl<T> Deref for Config<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: DeserializeOwned> Config<T> {
    pub(crate) fn read(raw: &Value) -> Result<T, KernelError> {
        let empty = Value::Object(serde_json::Map::new());
        let raw = if raw.is_null() { &empty } else { raw };
        T::deserialize(raw).map_err(|_| KernelError::InvalidConfig(Self::bad_fields(raw.clone())))
    }

    /// Serde stops at the first bad field, so each is taken out in turn to show the next.
    fn bad_fields(mut raw: Value) -> Vec<(String, String)> {
        let (mut found, mut removed) = (Vec::new(), Vec::new());
        while found.len() < MOST_BAD_FIELDS
            && let Err(error) = serde_path_to_error::deserialize::<_, T>(&raw)
        {
            let keys = error.path().iter().map_while(|segment| match segment {
                Segment::Map { key } => Some(key.clone()),
                _ => None,
            });
            let mut keys: Vec<_> = keys.collect();
            // A value that has lost a field may well be refused for that, which is no news.
            if !removed.iter().any(|gone: &Vec<_>| gone.starts_with(&keys)) {
                found.push((error.path().to_string(), error.inner().to_string()));
            }
            removed.push(keys.clone());
            let last = keys.pop();
            let parent = keys.iter().try_fold(&mut raw, |value, key| value.get_mut(key));
            if last.and_then(|last| parent?.as_object_mut()?.remove(&last)).is_none() {
                break;
            }
        }
        found
    }
}

impl<T: DeserializeOwned + Send + 'static> Param for Config<T> {
    fn declare(manifest: &mut Manifest) {
        manifest.check_config = Some(|raw| Self::read(raw).map(drop));
    }

    fn resolve(_: &Context, config: &Value) -> Result<Self> {
        Ok(Self(Self::read(config)?))
    }
}

/// Calls a macro with each list of up to twelve type names.
macro_rules! for_each_arity {
    ($implement:ident) => {
        for_each_arity!($implement: P1 P2 P3 P4 P5 P6 P7 P8 P9 P10 P11 P12);
    };
    ($implement:ident:) => {
        $implement!();
    };
    ($implement:ident: $first:ident $($rest:ident)*) => {
        $implement!($first $($rest)*);
        for_each_arity!($implement: $($rest)*);
    };
}
pub(crate) use for_each_arity;

macro_rules! tuple_param {
    ($($param:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<$($param: Param),*> Param for ($($param,)*) {
            fn declare(_manifest: &mut Manifest) {
                $($param::declare(_manifest);)*
            }

            fn resolve(_ctx: &Context, _config: &Value) -> Result<Self> {
                Ok(($($param::resolve(_ctx, _config)?,)*))
            }
        }
    };
}
for_each_arity!(tuple_param);
