//! Recall across sessions, on SQLite's full-text search.

mod index;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsh_core::agent::{AgentCreated, PerAgent};
use dsh_core::cordis::BoxPlugin;
use dsh_core::memory::{Passage, Query, Realm, Retriever};
use dsh_core::prelude::*;
use dsh_core::sandbox::{Access, protect};
use dsh_core::session::store::StoreError;
use dsh_core::session::{Removed, Session, Sessions};
use dsh_core::turn::TurnStopping;
use rusqlite::Connection;
use tokio::sync::Mutex;

use crate::store::sqlite_file::{beside, blocking, connect, create, use_wal};

/// Plugin: a [`Retriever`] of what people and models have said in other sessions, with its index in the SQLite
/// database at `path`. Needs the `sqlite` feature, and works with any store.
///
/// It indexes the agents of its scope as their turns end. An agent finds only what is of its own [`Realm`]. Deleting a
/// session, or erasing its owner, clears it from the index.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// let builder = dsh_core::Harness::builder().plugin(dsh_providers::sqlite_recall(folder.path().join("recall.db")));
/// ```
pub fn sqlite_recall(path: impl Into<PathBuf>) -> BoxPlugin {
    let path = path.into();
    let plugin = |ctx: Context, sessions: Inject<Sessions>| async move {
        let index = Index::open(&ctx, sessions.0, path).await?;
        for suffix in ["", "-wal", "-shm"] {
            protect(&ctx, beside(&index.path, suffix), Access::Hidden);
        }
        let own = index.clone();
        ctx.listen().global().on(move |removed: Removed| async move {
            own.with(move |db| index::forget(db, &removed)).await
        });
        let own = index.clone();
        ctx.on(move |TurnStopping { agent, .. }: TurnStopping| async move {
            own.add(Realm::of(&agent), agent.session()).await;
            Ok(None)
        });
        // For turns that end in another way.
        let (own, open) = (index.clone(), PerAgent::new(&ctx, "recall"));
        ctx.on(move |AgentCreated { agent, .. }: &AgentCreated| {
            let (own, realm, session) = (own.clone(), Realm::of(agent), agent.session().clone());
            open.get_or_insert_with(agent, |ctx| {
                drop(ctx.defer(move || async move { own.add_last(realm, &session).await }))
            })
            .ok();
        });
        ctx.provide::<dyn Retriever>(Arc::new(index))?;
        Ok(())
    };
    plugin.named("sqlite_recall").provides::<dyn Retriever>()
}

#[derive(Clone)]
struct Index {
    ctx: Context,
    sessions: Arc<Sessions>,
    path: Arc<Path>,
    db: Arc<Mutex<Connection>>,
}

impl Index {
    async fn open(ctx: &Context, sessions: Arc<Sessions>, given: PathBuf) -> Result<Self> {
        let path = given.clone();
        let open = move || {
            let path = create(&path)?;
            let db = connect(&path)?;
            use_wal(&db)?;
            db.execute_batch(include_str!("schema.sql"))?;
            Ok((path, db))
        };
        let (path, db) = blocking(&given, open).await?;
        Ok(Self { ctx: ctx.clone(), sessions, path: path.into(), db: Arc::new(Mutex::new(db)) })
    }

    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut db = self.db.clone().lock_owned().await;
        Ok(blocking(&self.path, move || Ok(work(&mut db)?)).await?)
    }

    /// While its turn was parked, another process may have removed it.
    async fn add_last(&self, realm: Realm, session: &Session) -> Result<()> {
        self.add(realm, session).await;
        if let Err(StoreError::NotFound(id)) = self.sessions.info(&self.ctx, session.id()).await {
            self.with(|db| index::forget(db, &Removed::Session(id))).await?;
        }
        Ok(())
    }

    /// What fails now is made up for the next time.
    async fn add(&self, realm: Realm, session: &Session) {
        let log = session.log();
        if log.header().subagent.is_none()
            && log.len() > log.header().shared_len()
            && let Err(error) = self.with(move |db| index::add(db, &realm, &log)).await
        {
            self.ctx.report(format!("`{}` can't be recalled yet: {error}", session.id()));
        }
    }
}

#[cordis::service]
impl Retriever for Index {
    async fn retrieve(&self, query: &Query) -> Result<Vec<Passage>> {
        loop {
            let own = query.clone();
            let hits = self.with(move |db| index::search(db, &own)).await?;
            // A process that doesn't have the index may have removed a session.
            let mut gone = Vec::new();
            for hit in &hits {
                match self.sessions.info(&self.ctx, &hit.session.parse()?).await {
                    Ok(it)
                        if (it.header.created_at, &it.header.owner)
                            == (hit.created_at, &query.realm.owner) => {}
                    Ok(_) | Err(StoreError::NotFound(_)) => gone.push(hit.key),
                    Err(error) => return Err(error.into()),
                }
            }
            if gone.is_empty() {
                return Ok(hits.into_iter().map(|hit| hit.passage).collect());
            }
            self.with(move |db| index::remove(db, &gone)).await?;
        }
    }
}
