//! Services as scripts see them.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::marker::PhantomData;
use std::sync::Arc;

use dsh_core::agent::Agents;
use dsh_core::cordis::loader::Catalogue;
use dsh_core::cordis::{BoxFuture, Service};
use dsh_core::prelude::*;
use dsh_core::session::{ErrorCode, Failure, Owner};
use dsh_core::storage::{Storage, Table};
use dsh_core::web::{WebFetch, WebSearch};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::declare::{comment, key, schema_of, type_of};

type Run = dyn Fn(&Context, Arc<str>, Value) -> BoxFuture<'static, Result<String>> + Send + Sync;

/// What scripts can do with the service `S`. A plugin that is granted it has its methods as `ctx.services[NAME]`.
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_script::{ScriptPlugin, ScriptService};
///
/// #[cordis::service(name = "stock")]
/// struct Stock(Vec<String>);
///
/// #[derive(serde::Deserialize, JsonSchema)]
/// struct Item { name: String }
///
/// let stock = ScriptService::<Stock>::new()
///     .method("has", "Whether an item is in stock.", |stock, item: Item, _plugin| async move { Ok(stock.0.contains(&item.name)) });
/// assert!(dsh_script::declarations(&[stock.clone().into()]).contains("has(args: {"));
/// let plugin = ScriptPlugin::new("shop", "export default () => {}").grant(stock);
/// ```
#[must_use]
pub struct ScriptService<S: ?Sized>(AnyService, PhantomData<fn(&S)>);

/// A [`ScriptService`] of any type, for lists.
#[derive(Clone)]
pub struct AnyService {
    pub(crate) name: &'static str,
    methods: BTreeMap<&'static str, Method>,
    pub(crate) enter: fn(Catalogue) -> Catalogue,
}

#[derive(Clone)]
struct Method {
    about: &'static str,
    schemas: fn() -> [Value; 2],
    run: Arc<Run>,
}

impl<S: Service + ?Sized> ScriptService<S> {
    /// With no method yet.
    pub fn new() -> Self {
        Self(
            AnyService { name: S::NAME, methods: BTreeMap::new(), enter: Catalogue::service::<S> },
            PhantomData,
        )
    }

    /// Adds a method that takes one object. `run` also gets the name of the plugin that calls.
    pub fn method<A, R, Fut>(
        mut self,
        name: &'static str,
        about: &'static str,
        run: impl FnOnce(Arc<S>, A, Arc<str>) -> Fut + Clone + Send + Sync + 'static,
    ) -> Self
    where
        A: DeserializeOwned + JsonSchema,
        R: Serialize + JsonSchema,
        Fut: Future<Output = Result<R>> + Send + 'static,
    {
        let run = move |ctx: &Context, plugin, input| -> BoxFuture<'static, Result<String>> {
            let (found, run) = (ctx.lease::<S>(), run.clone());
            Box::pin(async move {
                let (service, lease) =
                    found.ok_or_else(|| format!("no plugin provides `{}`", S::NAME))?;
                let work = async {
                    let input = serde_json::from_value(input)
                        .map_err(|error| Failure::new(ErrorCode::InvalidArgs, error))?;
                    let running = run(service, input, plugin);
                    Ok(serde_json::to_string(&running.await?)?)
                };
                lease.run(work).await.map_err(|interrupted| format!("the service {interrupted}"))?
            })
        };
        self.0.methods.insert(
            name,
            Method { about, schemas: || [schema_of::<A>(), schema_of::<R>()], run: Arc::new(run) },
        );
        self
    }
}

impl<S: Service + ?Sized> Default for ScriptService<S> {
    fn default() -> Self {
        Self::new()
    }
}

impl<S: ?Sized> Clone for ScriptService<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<S: ?Sized> fmt::Debug for ScriptService<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for AnyService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple(self.name).field(&self.methods.keys()).finish()
    }
}

impl<S: ?Sized> From<ScriptService<S>> for AnyService {
    fn from(service: ScriptService<S>) -> Self {
        service.0
    }
}

impl AnyService {
    /// As a member of an interface.
    pub(super) fn declare(&self) -> String {
        let mut text = format!("    {}: {{\n", key(self.name));
        for (name, Method { about, schemas, .. }) in &self.methods {
            let [input, output] = schemas();
            let optional = if input["required"].get(0).is_none() { "?" } else { "" };
            writeln!(
                text,
                "{}      {}(args{optional}: {}): Promise<{}>;",
                comment(about, 3),
                key(name),
                type_of(&input, 3),
                type_of(&output, 3)
            )
            .ok();
        }
        text + "    };\n"
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Granted(pub(super) Vec<AnyService>);

impl Granted {
    pub(super) fn methods(&self) -> Value {
        self.0.iter().map(|it| (it.name, Value::from_iter(it.methods.keys().copied()))).collect()
    }

    /// `argument` has the service, the method and its input.
    pub(super) fn call(
        &self,
        ctx: &Context,
        plugin: &Arc<str>,
        argument: &str,
    ) -> impl Future<Output = Result<String, Failure>> + use<> {
        let start = || {
            let (service, method, input): (String, String, Value) = serde_json::from_str(argument)?;
            let found = self
                .0
                .iter()
                .rfind(|it| it.name == service)
                .and_then(|it| it.methods.get(&*method));
            Ok::<_, Error>((found.ok_or("that is not granted to this plugin")?.run)(
                ctx,
                plugin.clone(),
                input,
            ))
        };
        let started = start();
        async {
            async { started?.await }
                .await
                .map_err(|error| Failure::from_error(&error, ErrorCode::ToolFailed))
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Whose {
    /// The `owner` of an agent, for what is that user's. It is erased with them.
    owner: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Key {
    key: String,
    owner: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Entry {
    key: String,
    value: Value,
    owner: Option<String>,
}

fn table(storage: Arc<dyn Storage>, plugin: &str, owner: Option<String>) -> Table<Value> {
    Table::new(storage, format!("script/{plugin}")).of(owner.map(Owner::from))
}

/// `storage` for scripts: JSON values by key. Each plugin has its own, under its name.
pub fn storage() -> ScriptService<dyn Storage> {
    ScriptService::new()
        .method(
            "get",
            "The value of a key, or null.",
            |storage, Key { key, owner }, plugin| async move {
                Ok(table(storage, &plugin, owner).get(&key).await?.unwrap_or_default())
            },
        )
        .method(
            "set",
            "Stores a value.",
            |storage, Entry { key, value, owner }, plugin| async move {
                table(storage, &plugin, owner).set(&key, &value).await
            },
        )
        .method(
            "remove",
            "Removes a key, and says whether it had a value.",
            |storage, Key { key, owner }, plugin| async move {
                table(storage, &plugin, owner).remove(&key).await
            },
        )
        .method("keys", "All keys, in order.", |storage, Whose { owner }, plugin| async move {
            table(storage, &plugin, owner).keys().await
        })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Note {
    /// The id of an open agent.
    agent: String,
    text: String,
}

/// `agents` for scripts: messages to any open agent.
pub fn agents() -> ScriptService<Agents> {
    let address = |agents: &Agents, note: Note, plugin: &str| {
        let agent = agents
            .get(&note.agent)
            .ok_or_else(|| format!("no agent `{:.100}` is open", note.agent))?;
        Ok::<_, Error>((agent, super::events::message(plugin, note.text)))
    };
    ScriptService::new()
        .method(
            "followUp",
            "Gives an agent a further turn.",
            move |agents: Arc<Agents>, note, plugin| async move {
                let (agent, message) = address(&agents, note, &plugin)?;
                Ok(agent.follow_up(message).await.map(drop)?)
            },
        )
        .method(
            "inject",
            "Adds context to an agent's next step, without waking it.",
            move |agents, note, plugin| async move {
                let (agent, message) = address(&agents, note, &plugin)?;
                Ok(agent.inject(message).await.map(drop)?)
            },
        )
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Address {
    url: String,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Page {
    url: String,
    status: u16,
    /// HTML as Markdown, and other text as it is.
    text: String,
    cut_off: bool,
}

/// `web-fetch` for scripts.
pub fn web_fetch() -> ScriptService<dyn WebFetch> {
    ScriptService::<dyn WebFetch>::new().method(
        "fetch",
        "Reads a page, whatever its status.",
        |web, Address { url }, _| async move {
            let dsh_core::web::Page { url, status, text, cut_off } = web.fetch(&url).await?;
            Ok(Page { url, status, text, cut_off })
        },
    )
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Query {
    query: String,
    /// The default is 10.
    limit: Option<u8>,
}

#[derive(Serialize, JsonSchema)]
struct Hit {
    title: String,
    url: String,
    snippet: String,
}

/// `web-search` for scripts.
pub fn web_search() -> ScriptService<dyn WebSearch> {
    ScriptService::<dyn WebSearch>::new().method(
        "search",
        "Finds pages, the best first.",
        |web, Query { query, limit }, _| async move {
            let hits = web.search(&query, limit.unwrap_or(10).into()).await?.into_iter();
            Ok(Vec::from_iter(hits.map(|it| Hit {
                title: it.title,
                url: it.url,
                snippet: it.snippet,
            })))
        },
    )
}

/// This crate's, and then `more`.
pub(crate) fn all(more: &[AnyService]) -> Vec<AnyService> {
    let own: [AnyService; 4] =
        [agents().into(), storage().into(), web_fetch().into(), web_search().into()];
    own.into_iter()
        .filter(|it| more.iter().all(|other| other.name != it.name))
        .chain(more.iter().cloned())
        .collect()
}
