//! Settings that people change while a harness runs, and that outlast it. They are kept in its
//! [storage](crate::storage).
//!
//! ```
//! use dsh_core::prelude::*;
//! use dsh_core::settings::PluginSettings;
//!
//! #[derive(serde::Serialize, serde::Deserialize, JsonSchema)]
//! struct Weather { unit: String, days: u8 }
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
//! # let harness = Harness::builder().start().await?;
//! # let ctx = harness.context();
//! let settings = ctx.get::<PluginSettings>().unwrap();
//! let weather = settings.register(ctx, "weather", Weather { unit: "C".into(), days: 3 })?;
//!
//! settings.update(ctx, "weather", json!({ "days": 7 })).await?;
//! assert!(settings.update(ctx, "weather", json!({ "days": "many" })).await.is_err());
//! assert_eq!(weather.get().await?.days, 7);
//! # Ok(()) }
//! ```

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cordis::{Context, Inject, Registry, Result};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::storage::{Storage, Table};
use crate::tool::signature::generator;

/// The registry of settings. Only what differs from a plugin's defaults is stored, so new defaults reach
/// everyone else.
#[cordis::service(name = "settings")]
#[derive(Debug)]
pub struct PluginSettings {
    registry: Registry<Arc<Registration>>,
    changes: Table<Map<String, Value>>,
}

#[derive(Debug)]
struct Registration {
    name: String,
    schema: Value,
    defaults: Value,
    check: fn(Value) -> Result<()>,
    changes: Table<Map<String, Value>>,
}

/// Plugin: provides [`PluginSettings`]. It is the base plugin `settings`.
///
/// # Errors
/// If the service is provided already.
pub async fn settings(ctx: Context, storage: Inject<dyn Storage>) -> Result<()> {
    let changes = Table::new(storage.0, "settings");
    ctx.provide(Arc::new(PluginSettings { registry: Registry::new("settings"), changes }))?;
    Ok(())
}

/// One plugin's settings, for a form to show.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Described {
    /// Their name.
    pub name: String,
    /// Their JSON Schema.
    pub schema: Value,
    /// What they are until they are changed.
    pub defaults: Value,
    /// Their present value.
    pub value: Value,
}

/// `settings/changed`: this process has changed the settings with this name.
#[derive(Debug, cordis::Event)]
#[event(name = "settings/changed")]
#[non_exhaustive]
pub struct Changed {
    /// Their name.
    pub name: String,
}

/// A plugin's handle on its settings.
pub struct Setting<T>(Arc<Registration>, PhantomData<fn() -> T>);

impl<T> Clone for Setting<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T> fmt::Debug for Setting<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Setting").field(&self.0.name).finish()
    }
}

impl<T: DeserializeOwned> Setting<T> {
    /// Their present value, whichever process set it.
    ///
    /// # Errors
    /// If the storage fails, or what it has doesn't fit `T`.
    pub async fn get(&self) -> Result<T> {
        serde_path_to_error::deserialize(self.0.value().await?).map_err(|error| {
            format!("the stored settings `{}` don't fit: {error}", self.0.name).into()
        })
    }
}

impl Registration {
    fn with(&self, changes: &Map<String, Value>) -> Value {
        let mut value = self.defaults.clone();
        if let Value::Object(fields) = &mut value {
            fields.extend(changes.clone());
        }
        value
    }

    async fn value(&self) -> Result<Value> {
        Ok(self.with(&self.changes.get(&self.name).await?.unwrap_or_default()))
    }
}

impl PluginSettings {
    /// Declares a struct of settings, for as long as `ctx` is loaded. Registrations of one name in several
    /// scopes share what is stored.
    ///
    /// # Errors
    /// If its scope has settings of this name, or `defaults` is not a struct.
    #[track_caller]
    pub fn register<T>(&self, ctx: &Context, name: &str, defaults: T) -> Result<Setting<T>>
    where
        T: Serialize + DeserializeOwned + JsonSchema,
    {
        let registration = Arc::new(Registration {
            name: name.into(),
            schema: generator().into_root_schema_for::<T>().to_value(),
            defaults: serde_json::to_value(defaults)?,
            check: |value| Ok(serde_path_to_error::deserialize::<_, T>(value).map(drop)?),
            changes: self.changes.clone(),
        });
        if !registration.defaults.is_object() {
            return Err(format!("the settings `{name}` must be a struct with named fields").into());
        }
        self.registry.insert(ctx, name, registration.clone())?;
        Ok(Setting(registration, PhantomData))
    }

    /// The settings that the scope of `ctx` sees.
    ///
    /// # Errors
    /// If the storage fails.
    pub async fn list(&self, ctx: &Context) -> Result<Vec<Described>> {
        let mut all = Vec::new();
        for it in self.registry.list(ctx) {
            all.push(Described {
                name: it.name.clone(),
                schema: it.schema.clone(),
                defaults: it.defaults.clone(),
                value: it.value().await?,
            });
        }
        Ok(all)
    }

    /// Sets the fields that `changes` names, all or none. A field that is set to its default follows that again.
    ///
    /// # Errors
    /// If there are no such settings or no such field, a value doesn't fit, or the storage fails.
    pub async fn update(&self, ctx: &Context, name: &str, changes: Value) -> Result<()> {
        let refused =
            |why: &dyn fmt::Display| format!("the settings `{name}` were not changed: {why}");
        let it = self.registry.get(ctx, name).ok_or_else(|| refused(&"no plugin has them"))?;
        let changes = changes.as_object().ok_or_else(|| refused(&"give an object of fields"))?;
        let fields = it.schema["properties"].as_object().into_iter().flat_map(Map::keys);
        let fields = Vec::from_iter(fields);
        let apply = |stored: &mut Map<String, Value>| {
            for (field, value) in changes {
                match value {
                    _ if it.defaults.get(field) == Some(value) => stored.remove(field),
                    _ if fields.contains(&field) => stored.insert(field.clone(), value.clone()),
                    _ => {
                        return Err(refused(&format_args!(
                            "there is no `{field}`, only {fields:?}"
                        ))
                        .into());
                    }
                };
            }
            (it.check)(it.with(stored)).map_err(|error| refused(&error).into())
        };
        self.changes.try_update(name, apply).await?;
        ctx.emit(&Changed { name: name.into() });
        Ok(())
    }
}
