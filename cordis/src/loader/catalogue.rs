//! The names that config can use.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::Problem;
use super::node::{Node, Place};
use super::schema::Shape;
use crate::{BoxPlugin, Config, Configurable, Context, IntoPlugin, Result, Service, ServiceKey};

/// Computes the `!!js` expressions of a config. `dsh-script` has one.
pub trait Evaluator: Send + Sync + 'static {
    /// The value of `source`. `services` has, by name, the [values](Catalogue::service_value) of those that its row
    /// depends on. It runs on the executor, so it must end soon.
    ///
    /// # Errors
    /// If the expression is not valid, or fails.
    fn evaluate(&self, source: &str, services: &serde_json::Map<String, Value>) -> Result<Value>;
}

/// The plugins, services and bundles that config can name. A later entry replaces an earlier one of its name.
///
/// ```
/// use cordis::loader::Catalogue;
/// use cordis::{Config, Context, Result};
///
/// #[derive(serde::Deserialize, schemars::JsonSchema)]
/// struct Server { port: u16 }
///
/// async fn server(_: Context, config: Config<Server>) -> Result<()> { Ok(()) }
///
/// let catalogue = Catalogue::new()
///     .plugin_with::<Server, _>("server", server)
///     .bundle("web", "- insert: [{ id: web, name: server, config: { port: 80 } }]");
/// assert!(catalogue.schema().to_string().contains("port"));
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Catalogue {
    pub(super) plugins: BTreeMap<String, Arc<Entry>>,
    pub(super) services: BTreeMap<&'static str, Known>,
    /// By the extension of the files.
    pub(super) readers: BTreeMap<String, Arc<Reader>>,
    bundles: BTreeMap<String, Arc<str>>,
    pub(super) evaluator: Option<Arc<dyn Evaluator>>,
}

/// A row whose `name` is the path of a file. See [`Catalogue::files`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FileRow {
    /// The row's id.
    pub id: String,
    /// The file.
    pub path: PathBuf,
    /// Its text.
    pub text: Arc<str>,
    /// The row's config, with its expressions computed.
    pub config: Value,
    /// The services that the row itself names in `inject`.
    pub injected: Vec<String>,
}

pub(super) type Reader = dyn Fn(FileRow) -> Result<BoxPlugin> + Send + Sync;
type Make = Box<dyn Fn(Value) -> Result<BoxPlugin> + Send + Sync>;

pub(super) struct Entry {
    pub(super) make: Make,
    /// The plugin, if it is the same whatever its config.
    pub(super) fixed: Option<BoxPlugin>,
    pub(super) shape: Shape,
}

/// A change to the context that a row is mounted on.
pub(super) type Wire = Box<dyn Fn(&Context) -> Context + Send + Sync>;
type ValueOf = Arc<dyn Fn(&Context) -> Option<Value> + Send + Sync>;
type Intercept = Arc<dyn Fn(&Node) -> Result<Wire, Problem> + Send + Sync>;

/// What can be done with a service whose type is known only by name.
#[derive(Clone)]
pub(super) struct Known {
    pub(super) key: ServiceKey,
    pub(super) isolate: fn(&Context, Option<&str>) -> Context,
    pub(super) value: Option<ValueOf>,
    pub(super) intercept: Option<Intercept>,
}

impl Entry {
    pub(super) fn of_file(reader: Arc<Reader>, row: FileRow) -> Self {
        let make = move |config| reader(FileRow { config, ..row.clone() });
        Self { make: Box::new(make), fixed: None, shape: Shape::of::<Value>() }
    }
}

#[derive(serde::Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NoConfig {}

impl Catalogue {
    /// One with no entries.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a plugin that takes no config.
    #[track_caller]
    pub fn plugin<M>(self, name: impl Into<String>, plugin: impl IntoPlugin<M>) -> Self {
        self.plugin_with::<NoConfig, M>(name, plugin)
    }

    /// Adds a plugin that has a [`Config<T>`] parameter. A change of its config is a [`Fiber::update`](crate::Fiber::update).
    #[track_caller]
    pub fn plugin_with<T, M>(self, name: impl Into<String>, plugin: impl IntoPlugin<M>) -> Self
    where
        T: DeserializeOwned + JsonSchema,
    {
        let plugin = plugin.located_here();
        let fixed = Some(plugin.clone());
        let make =
            move |config| Ok(Config::<T>::read(&config).map(|_| plugin.clone().config(config))?);
        self.entry(name.into(), Entry { make: Box::new(make), fixed, shape: Shape::of::<T>() })
    }

    /// Adds a plugin that is made from its config. `make` may be called only to check that, so it must do no more.
    pub fn factory<T, P, M>(
        self,
        name: impl Into<String>,
        make: impl Fn(T) -> P + Send + Sync + 'static,
    ) -> Self
    where
        T: DeserializeOwned + JsonSchema,
        P: IntoPlugin<M>,
    {
        let make = move |config| Ok(make(Config::<T>::read(&config)?).into_plugin());
        self.entry(
            name.into(),
            Entry { make: Box::new(make), fixed: None, shape: Shape::of::<T>() },
        )
    }

    /// Lets a row's `name` be the path of a file with this extension, from the folder of the file that has the row.
    /// The file is then part of the config: it is watched, and a change of it is an update of that row.
    ///
    /// `make` checks the text and makes its plugin, and must do no more. If it fails, nothing has been stopped.
    pub fn files(
        mut self,
        extension: &str,
        make: impl Fn(FileRow) -> Result<BoxPlugin> + Send + Sync + 'static,
    ) -> Self {
        self.readers.insert(extension.to_lowercase(), Arc::new(make));
        self
    }

    pub(super) fn reader_of(&self, name: &str) -> Option<&Arc<Reader>> {
        let extension = Path::new(name).extension().filter(|_| !self.plugins.contains_key(name))?;
        self.readers.get(&extension.to_str()?.to_lowercase())
    }

    fn entry(mut self, name: String, entry: Entry) -> Self {
        self.plugins.insert(name, Arc::new(entry));
        self
    }

    /// Lets rows name `S` in `inject` and `isolate`.
    pub fn service<S: Service + ?Sized>(mut self) -> Self {
        self.known::<S>();
        self
    }

    /// Like [`service`](Self::service), and lets the expressions of a row that depends on `S` read `value`.
    pub fn service_value<S: Service + ?Sized>(
        mut self,
        value: impl Fn(&S) -> Value + Send + Sync + 'static,
    ) -> Self {
        self.known::<S>().value = Some(Arc::new(move |ctx| Some(value(&*ctx.get::<S>()?))));
        self
    }

    /// Like [`service`](Self::service), and lets rows `intercept` it. Each field that one gives replaces that field
    /// of the settings.
    pub fn configurable<S>(mut self) -> Self
    where
        S: Configurable<Config: Default + Serialize + DeserializeOwned + JsonSchema> + ?Sized,
    {
        let shape = Shape::of::<S::Config>();
        self.known::<S>().intercept = Some(Arc::new(move |node| {
            shape.check_fields(node)?;
            let fields = node.to_json();
            overlay(&mut S::Config::default(), &fields)
                .map_err(|error| node.problem(error.to_string()))?;
            Ok(Box::new(move |ctx| {
                let fields = fields.clone();
                // They fitted the defaults, so only a rule that spans fields can refuse them now.
                ctx.intercept::<S>(move |settings| {
                    if let Err(error) = overlay(settings, &fields) {
                        tracing::error!("an `intercept` of `{}` was left out: {error}", S::NAME);
                    }
                })
            }))
        }));
        self
    }

    fn known<S: Service + ?Sized>(&mut self) -> &mut Known {
        let key = ServiceKey::of::<S>();
        self.services.retain(|name, known| *name != S::NAME || known.key == key);
        self.services.entry(S::NAME).or_insert(Known {
            key,
            isolate: |ctx, label| {
                label.map_or_else(|| ctx.isolate::<S>(), |label| ctx.isolate_as::<S>(label))
            },
            value: None,
            intercept: None,
        })
    }

    /// Adds a list of patches, in YAML, that a [`Source`](super::Source::bundle) can name.
    pub fn bundle(mut self, name: impl Into<String>, patches: impl Into<Arc<str>>) -> Self {
        self.bundles.insert(name.into(), patches.into());
        self
    }

    /// Sets what computes `!!js` expressions. Without one they are errors.
    pub fn evaluator(self, evaluator: impl Evaluator) -> Self {
        Self { evaluator: Some(Arc::new(evaluator)), ..self }
    }

    /// Adds all that `other` has, such as another crate's catalogue.
    pub fn and(mut self, other: Self) -> Self {
        self.plugins.extend(other.plugins);
        self.services.extend(other.services);
        self.readers.extend(other.readers);
        self.bundles.extend(other.bundles);
        Self { evaluator: other.evaluator.or(self.evaluator), ..self }
    }

    pub(super) fn bundle_text(&self, name: &str) -> Result<Arc<str>, Problem> {
        let unknown = || {
            let place = Place { file: "the list of bundles".into(), line: 0 };
            Problem::unknown(place, "bundle", name, self.bundles.keys().map(String::as_str))
        };
        self.bundles.get(name).cloned().ok_or_else(unknown)
    }
}

fn overlay<T: Serialize + DeserializeOwned>(settings: &mut T, fields: &Value) -> Result<()> {
    let mut value = serde_json::to_value(&*settings)?;
    match (value.as_object_mut(), fields.as_object()) {
        (Some(old), Some(new)) => old.extend(new.clone()),
        _ => value = fields.clone(),
    }
    *settings = serde_path_to_error::deserialize(value)?;
    Ok(())
}

impl fmt::Debug for Catalogue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Catalogue")
            .field("plugins", &self.plugins.keys())
            .field("services", &self.services.keys())
            .field("bundles", &self.bundles.keys())
            .finish_non_exhaustive()
    }
}
