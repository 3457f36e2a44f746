//! State of a plugin's own that belongs to no one session. It is kept where sessions are.
//!
//! ```
//! use dsh_core::prelude::*;
//! use dsh_core::storage::{Storage, Table};
//!
//! /// Remembers a fact about the user, for all their sessions.
//! #[tool]
//! async fn remember(fact: String, agent: LocalAgent, storage: Inject<dyn Storage>) -> Result<usize> {
//!     let memory = Table::<Vec<String>>::new(storage.0, "memory").of(agent.header().owner.clone());
//!     Ok(memory.update("facts", |facts| facts.push(fact.clone())).await?.len())
//! }
//! ```

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cordis::{Context, Inject, Result};
pub use dsh_session::store::{Domain, Storage};
use dsh_session::{Owner, Sessions};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_NAME_BYTES: usize = 256;
const MAX_KEY_BYTES: usize = 1024;
const MAX_VALUE_BYTES: usize = 16 << 20;

/// Plugin: provides the [`Storage`] of the harness's session store. It is the base plugin `storage`.
///
/// # Errors
/// If the service is provided already.
pub async fn storage(ctx: Context, sessions: Inject<Sessions>) -> Result<()> {
    ctx.provide(sessions.storage(&ctx))?;
    Ok(())
}

/// Values of one type by key, stored as JSON. A change is durable when it returns.
///
/// Every method fails if the storage does, if a stored value doesn't fit `T`, or past these limits: 256
/// bytes in the table's name, 1 KiB in a key, no control character in either, and 16 MiB in a value.
pub struct Table<T> {
    storage: Arc<dyn Storage>,
    domain: Domain,
    values: PhantomData<fn() -> T>,
}

impl<T> Clone for Table<T> {
    fn clone(&self) -> Self {
        Self { storage: self.storage.clone(), domain: self.domain.clone(), values: PhantomData }
    }
}

impl<T> fmt::Debug for Table<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Table").field(&self.domain).finish()
    }
}

#[allow(clippy::missing_errors_doc, reason = "the type states them once")]
impl<T: Serialize + DeserializeOwned> Table<T> {
    /// The table with this name. Begin it with your plugin's.
    pub fn new(storage: Arc<dyn Storage>, name: impl Into<String>) -> Self {
        Self { storage, domain: Domain { name: name.into(), owner: None }, values: PhantomData }
    }

    /// The table of that name which `owner` has to themselves, and which
    /// [goes with them](crate::Harness::erase_owner).
    #[must_use]
    pub fn of(mut self, owner: Option<Owner>) -> Self {
        self.domain.owner = owner;
        self
    }

    /// The value of `key`.
    pub async fn get(&self, key: &str) -> Result<Option<T>> {
        self.decode(key, self.text(key).await?.as_deref())
    }

    /// Gives `key` this value, whatever it had.
    pub async fn set(&self, key: &str, value: &T) -> Result<()> {
        let text = encode(value)?;
        self.change(key, |_| Ok((Some(text.clone()), ()))).await
    }

    /// Removes the value of `key`, and returns whether it had one.
    pub async fn remove(&self, key: &str) -> Result<bool> {
        self.change(key, |old| Ok((None, old.is_some()))).await
    }

    /// Changes the value of `key`, or the default if it has none, and returns the result. No change is
    /// lost: if another comes between, `change` is called again.
    pub async fn update(&self, key: &str, mut change: impl FnMut(&mut T)) -> Result<T>
    where
        T: Default,
    {
        let infallible = |value: &mut T| {
            change(value);
            Ok(())
        };
        self.try_update(key, infallible).await
    }

    /// Like [`update`](Self::update), but an error of `change` leaves the value as it was.
    pub async fn try_update(
        &self,
        key: &str,
        mut change: impl FnMut(&mut T) -> Result<()>,
    ) -> Result<T>
    where
        T: Default,
    {
        let apply = |old: Option<&str>| {
            let mut value = self.decode(key, old)?.unwrap_or_default();
            change(&mut value)?;
            Ok((Some(encode(&value)?), value))
        };
        self.change(key, apply).await
    }

    /// The keys that have a value, in order.
    pub async fn keys(&self) -> Result<Vec<String>> {
        let mut keys = self.storage.keys(self.checked("")?).await?;
        keys.sort_unstable();
        Ok(keys)
    }

    async fn text(&self, key: &str) -> Result<Option<String>> {
        Ok(self.storage.get(self.checked(key)?, key.into()).await?)
    }

    async fn change<R>(
        &self,
        key: &str,
        mut change: impl FnMut(Option<&str>) -> Result<(Option<String>, R)>,
    ) -> Result<R> {
        loop {
            let old = self.text(key).await?;
            let (new, result) = change(old.as_deref())?;
            if new == old || self.storage.swap(self.domain.clone(), key.into(), old, new).await? {
                return Ok(result);
            }
        }
    }

    fn checked(&self, key: &str) -> Result<Domain> {
        let Domain { name, owner } = &self.domain;
        let names = [
            ("a table's name", name.as_str(), MAX_NAME_BYTES),
            ("an owner", owner.as_ref().map_or("", Owner::as_str), MAX_NAME_BYTES),
            ("a key", key, MAX_KEY_BYTES),
        ];
        for (what, text, limit) in names {
            if text.len() > limit || text.contains(char::is_control) {
                let rule = format!("must have at most {limit} bytes, and no control character");
                return Err(format!("{what} in storage {rule}").into());
            }
        }
        Ok(self.domain.clone())
    }

    fn decode(&self, key: &str, text: Option<&str>) -> Result<Option<T>> {
        text.map(serde_json::from_str).transpose().map_err(|error| {
            let (table, kind) = (&self.domain.name, std::any::type_name::<T>());
            format!("{key:?} in the table {table:?} doesn't fit `{kind}`: {error}").into()
        })
    }
}

fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<String> {
    let text = serde_json::to_string(value)?;
    if text.len() > MAX_VALUE_BYTES {
        return Err("a value in storage must have at most 16 MiB; spread it over keys".into());
    }
    // JSON has no NaN, and its reader stops at 128 levels.
    serde_json::from_str::<T>(&text).map_err(|error| {
        format!("the value was not stored, since it can't be read back: {error}")
    })?;
    Ok(text)
}
