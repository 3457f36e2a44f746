mod composing;
mod edits;
mod files;
mod updating;

use std::sync::Arc;

use cordis::loader::{Catalogue, Evaluator, LoadError, Loader, Source};
use cordis::{Config, Configurable, Context, Inject, Registry, Result, Root};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::support::{Cache, Db, Log, NOTHING};

#[derive(Deserialize, JsonSchema, Default)]
#[serde(default)]
struct Numbered {
    number: u32,
    inner: Option<Vec<Limits>>,
}

#[derive(Serialize, Deserialize, JsonSchema, Default)]
#[serde(default)]
pub struct Limits {
    retries: u32,
    seconds: u32,
}

impl Configurable for Cache {
    type Config = Limits;
}

/// An expression is JSON, or the name of a service.
struct Lookup;

impl Evaluator for Lookup {
    fn evaluate(&self, source: &str, services: &Map<String, Value>) -> Result<Value> {
        Ok(services.get(source).cloned().map_or_else(|| serde_json::from_str(source), Ok)?)
    }
}

/// Each plugin logs `+` at its start and `-` at its end, with its row's id and what it has got.
fn catalogue(log: &Log) -> Catalogue {
    let log = log.clone();
    let run = move |ctx: Context, number: u32| async move {
        let name = ctx.fiber().name();
        ctx.runtime().yield_now().await;
        if number == 13 {
            return Err("unlucky".into());
        }
        log.push(format!("+{name} {number}"));
        let runtime = ctx.runtime().clone();
        ctx.defer(move || async move {
            runtime.yield_now().await;
            log.push(format!("-{name} {number}"));
        });
        Ok(())
    };
    let [for_db, for_user, for_made, for_cache, for_claim] = [(); 5].map(|()| run.clone());
    let db = |ctx: Context, config: Config<Numbered>| async move {
        ctx.provide(Arc::new(Db(config.number)))?;
        for_db(ctx, config.number).await
    };
    let user = |ctx: Context, db: Inject<Db>, config: Config<Numbered>| {
        for_user(ctx, db.0.0 + config.number)
    };
    let made = move |config: Numbered| {
        let run = for_made.clone();
        let number = config.number + config.inner.map_or(0, |it| it.len() as u32);
        move |ctx: Context| run(ctx, number)
    };
    let cached = |ctx: Context| {
        let limits = ctx.intercepted::<Cache>(Limits { retries: 1, seconds: 100 });
        for_cache(ctx, limits.retries + limits.seconds)
    };
    let claims = Arc::new(Registry::<()>::new("claim"));
    let claim = |ctx: Context, config: Config<Numbered>| async move {
        claims.insert(&ctx, &config.number.to_string(), ())?;
        for_claim(ctx, config.number).await
    };
    Catalogue::new()
        .plugin_with::<Numbered, _>("db", db)
        .plugin_with::<Numbered, _>("user", user)
        .plugin_with::<Numbered, _>("claim", claim)
        .factory("made", made)
        .plugin("cached", cached)
        .plugin("quitter", |ctx: Context| async move {
            ctx.fiber().dispose();
            Ok(())
        })
        .service_value::<Db>(|db| json!(db.0))
        .configurable::<Cache>()
        .bundle("base", "- insert: [{ id: db, name: db }]")
        .evaluator(Lookup)
}

struct App {
    root: Root,
    loader: Loader,
    log: Log,
}

impl App {
    fn new() -> Self {
        let runtime = cordis::TokioRuntime::new(tokio::runtime::Handle::current());
        Self::on(runtime)
    }

    fn on(runtime: impl cordis::Runtime) -> Self {
        let (root, log) = (Root::builder(runtime).on_report(drop).build(), Log::default());
        Self { loader: Loader::new(&root, catalogue(&log)).unwrap(), root, log }
    }

    async fn try_load(&self, text: &str) -> Result<(), LoadError> {
        self.loader.load(Source::text("app", text)).await
    }

    /// Returns what has happened.
    async fn load(&self, text: &str) -> Vec<String> {
        self.try_load(text).await.unwrap();
        self.log.take()
    }
}

fn sorted(mut lines: Vec<String>) -> Vec<String> {
    lines.sort();
    lines
}
