//! The task that carries out a loader's updates, one at a time.

use std::sync::Arc;

use futures_channel::{mpsc, oneshot};
use futures_util::StreamExt;
use parking_lot::Mutex;

use super::compose::{self, Composer};
use super::error::{LoadError, Problem};
use super::plan::{Planner, Wanted};
use super::source::Files;
use super::tree::Tree;
use super::{Catalogue, Loaded, Row, Source, Updated, Updating};
use crate::Context;

pub(super) enum Request {
    Update(Box<dyn FnOnce(Source) -> Source + Send>),
    /// With the files as the watch has read them.
    Refresh(Files),
    Settle,
}

pub(super) type Job = (Request, oneshot::Sender<Result<(), LoadError>>);

/// What others may see, as it is between updates.
#[derive(Default)]
pub(super) struct State {
    pub(super) rows: Vec<Arc<Row>>,
    pub(super) tree: Arc<Tree>,
    /// What the watch compares with: the files as they were last accepted, or last refused by it.
    pub(super) files: Files,
    pub(super) refuse_pending: bool,
}

struct Prepared {
    source: Source,
    files: Files,
    planned: Result<(Vec<Arc<Row>>, Vec<Wanted>), LoadError>,
}

pub(super) struct Updater {
    pub(super) ctx: Context,
    pub(super) catalogue: Arc<Catalogue>,
    pub(super) state: Arc<Mutex<State>>,
    /// The latest that was accepted or, until there is one, given.
    pub(super) source: Source,
    pub(super) is_loaded: bool,
}

impl Updater {
    pub(super) async fn serve(mut self, mut jobs: mpsc::UnboundedReceiver<Job>) {
        while let Some((request, answer)) = jobs.next().await {
            let outcome = match request {
                Request::Update(edit) => self.update(edit, None).await,
                Request::Refresh(files) => self.update(|same| same, Some(files)).await,
                Request::Settle => self.settle().await,
            };
            if let Err(Err(error)) = answer.send(outcome) {
                self.ctx.report(error);
            }
        }
    }

    async fn settle(&self) -> Result<(), LoadError> {
        let tree = self.state.lock().tree.clone();
        let problems =
            Vec::from_iter(tree.settle(&self.ctx).await.iter().filter_map(|it| tree.failure(it)));
        if problems.is_empty() { Ok(()) } else { Err(problems.into()) }
    }

    /// Reads and checks, off the executor.
    async fn prepare(
        &self,
        edit: impl FnOnce(Source) -> Source + Send + 'static,
        known: Files,
    ) -> Result<Prepared, Problem> {
        let (catalogue, old, source) =
            (self.catalogue.clone(), self.state.lock().tree.clone(), self.source.clone());
        let number = self.ctx.fiber().id.serial;
        let prepare = move || {
            let (source, mut composer) = (edit(source), Composer::new(&catalogue, known));
            let running = old.by_id();
            let running = |id: &str| running.get(id).map(|(wanted, _)| wanted);
            let planned = composer.compose(&source).map_err(LoadError::from).and_then(|rows| {
                let plan =
                    Planner { catalogue: &catalogue, number, running: &running }.plan(&rows)?;
                composer.to_create.iter().try_for_each(compose::create)?;
                Ok((rows, plan))
            });
            if planned.is_err() {
                composer
                    .used
                    .extend(composer.to_create.into_iter().map(|(path, _)| (path, Ok(None))));
            }
            Prepared { source, files: composer.used, planned }
        };
        let prepared = self.ctx.runtime().blocking(prepare).await;
        prepared.map_err(|error| Problem::in_file("the loader", error.to_string()))
    }

    async fn update(
        &mut self,
        edit: impl FnOnce(Source) -> Source + Send + 'static,
        watched: Option<Files>,
    ) -> Result<(), LoadError> {
        let is_watched = watched.is_some();
        let Prepared { source, mut files, planned } =
            self.prepare(edit, watched.unwrap_or_default()).await?;
        let mut tree = Tree::clone(&self.state.lock().tree);
        let announced = planned.is_ok();
        let outcome = match planned {
            Ok((rows, plan)) => self.apply(&mut tree, plan).await.map(|()| rows),
            Err(error) => Err(error),
        };
        if outcome.is_ok() || !self.is_loaded {
            self.source = source;
        }
        let (outcome, replaced) = {
            let mut state = self.state.lock();
            if outcome.is_err() {
                // The files of the config that goes on are still to be watched.
                for (path, content) in &state.files {
                    files.entry(path.clone()).or_insert_with(|| content.clone());
                }
            }
            // Otherwise the watch would miss a good change that was refused along with a bad edit.
            if outcome.is_ok() || is_watched || !self.is_loaded {
                state.files = files;
            }
            let old_rows = outcome.map(|rows| std::mem::replace(&mut state.rows, rows));
            (old_rows, std::mem::replace(&mut state.tree, Arc::new(tree)))
        };
        drop(replaced);
        if outcome.is_ok() && !std::mem::replace(&mut self.is_loaded, true) {
            self.ctx.provide(Arc::new(Loaded(()))).ok();
            // The failure of a row that has waited for that is reported by the kernel.
            self.settle().await.ok();
        }
        if announced {
            self.ctx.emit(&Updated { accepted: outcome.is_ok() });
        }
        outcome.map(drop)
    }

    async fn apply(&self, tree: &mut Tree, plan: Vec<Wanted>) -> Result<(), LoadError> {
        if self.ctx.has_listeners::<Updating>() {
            let heard =
                self.ctx.parallel(Updating { stopping: tree.stopped_by(&self.ctx, &plan) }).await;
            heard.map_err(|error| {
                Problem::in_file("the config was not applied", error.to_string())
            })?;
        }
        let refuse_pending = self.state.lock().refuse_pending;
        tree.update(&self.ctx, plan, refuse_pending).await
    }
}
