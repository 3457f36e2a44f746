//! The conformance suite for [stores](SessionStore). Needs the `testing` feature.
//!
//! ```
//! use std::sync::Arc;
//! use dsh_session::store::JsonlStore;
//! use dsh_session::testing::{bytes_in, check_store};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> cordis::Result<()> {
//! let folder = tempfile::tempdir()?;
//! let runtime = Arc::new(cordis::TokioRuntime::current().unwrap());
//! let [one, other] = [(); 2].map(|()| JsonlStore::new(folder.path(), runtime.clone()));
//! check_store(runtime, one, other, async || Ok(bytes_in(folder.path())?)).await;
//! # Ok(()) }
//! ```

mod forks;
mod listing;
mod storage;
mod writing;

use std::fmt::Debug;
use std::io;
use std::path::Path;
use std::sync::Arc;

use cordis::{Context, Result, Root, Runtime};

pub use storage::check_storage;

use crate::store::{SessionStore, StoreError};
use crate::{Log, Message, Record, Session, SessionHeader, SessionId, Sessions};

/// Checks that a store keeps the promises of [`SessionStore`]: appends, cursors, following, one
/// writer, forks, attachments, listing, [storage](check_storage), deletion and erasure.
///
/// `one` and `other` reach the same empty storage, as two processes would. `dump` gives every byte
/// that the storage holds, in which nothing that was deleted or erased may be found.
///
/// # Panics
/// At the first promise that is broken, which it names.
pub async fn check_store(
    runtime: Arc<dyn Runtime>,
    one: impl SessionStore,
    other: impl SessionStore,
    dump: impl AsyncFn() -> Result<Vec<u8>>,
) {
    let worlds = async {
        Ok::<_, cordis::Error>((World::on(&runtime, one).await?, World::on(&runtime, other).await?))
    };
    let (a, b) = &worlds.await.unwrap_or_else(|error| panic!("the stores can't be used: {error}"));
    let holds = async |text: &str| {
        Ok(dump().await?.windows(text.len()).any(|bytes| bytes == text.as_bytes()))
    };
    macro_rules! checks {
        ($($module:ident::$check:ident $(($holds:ident))?,)*) => {$(
            if let Err(error) = $module::$check(a, b $(, &$holds)?).await {
                let promise = stringify!($check).replace('_', " ");
                panic!("the store breaks the promise that {promise}: {error}");
            }
        )*};
    }
    checks! {
        listing::pages_cover_every_session_once,
        listing::sessions_are_listed_by_state,
        writing::a_missing_session_is_not_found,
        writing::of_two_creations_with_one_id_one_succeeds,
        writing::readers_see_what_was_flushed,
        writing::a_session_has_one_writer,
        writing::records_that_are_sent_again_are_skipped,
        writing::a_dropped_flush_loses_and_repeats_nothing,
        writing::a_cursor_reads_from_any_record,
        writing::a_follower_gets_each_record_once,
        writing::a_parked_session_passes_between_processes,
        writing::attachments_stay_in_the_store,
        forks::a_fork_at_any_event_has_the_events_up_to_it,
        forks::forks_of_forks_go_their_own_ways,
        forks::a_fork_needs_its_very_source,
        forks::deletion_keeps_only_what_forks_share(holds),
        forks::erasure_leaves_nothing_of_an_owner(holds),
        forks::an_import_under_a_reused_id_is_another_session(holds),
        forks::an_erasure_that_succeeds_has_missed_no_fork,
        storage::values_are_kept,
        storage::erasure_takes_an_owners_values(holds),
    }
    for world in [a, b] {
        world.root.shutdown().await.ok();
    }
}

/// The content of every file in and below `folder`, as a `dump` for [`check_store`].
///
/// # Errors
/// If one can't be read.
pub fn bytes_in(folder: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        bytes.extend(if path.is_dir() { bytes_in(&path) } else { std::fs::read(&path) }?);
    }
    Ok(bytes)
}

/// One process's view of the storage.
struct World {
    root: Root,
    sessions: Arc<Sessions>,
}

impl World {
    async fn on(runtime: &Arc<dyn Runtime>, store: impl SessionStore) -> Result<Self> {
        let root = Root::builder(runtime.clone()).build();
        root.plugin(crate::sessions).ready().await?;
        let sessions = root.get::<Sessions>().ok_or("no `sessions` service")?;
        sessions.register_store(&root, store)?;
        Ok(Self { root, sessions })
    }

    fn ctx(&self) -> &Context {
        &self.root
    }

    async fn create(&self, name: &str) -> Result<Session> {
        Ok(self.sessions.create(self.ctx(), header(name, None)?).await?)
    }

    async fn open(&self, name: &str) -> Result<Session> {
        Ok(self.sessions.open(self.ctx(), &name.parse()?).await?)
    }

    async fn read(&self, name: &str) -> Result<Log> {
        Ok(self.sessions.read(self.ctx(), &name.parse()?).await?)
    }

    async fn delete(&self, name: &str) -> Result<()> {
        Ok(self.sessions.delete(self.ctx(), &name.parse()?).await?)
    }

    async fn texts(&self, name: &str) -> Result<Vec<String>> {
        Ok(self.read(name).await?.history().iter().map(|message| message.text()).collect())
    }
}

fn header(name: &str, owner: Option<&str>) -> Result<SessionHeader> {
    let id: SessionId = name.parse()?;
    Ok(SessionHeader { owner: owner.map(Into::into), ..SessionHeader::new(id) })
}

/// Appends a user message for each text, and flushes.
async fn say(session: &Session, texts: impl IntoIterator<Item: Into<String>>) -> Result<()> {
    for text in texts {
        session.append(Message::user(text.into()))?;
    }
    Ok(session.flush().await?)
}

fn records(log: &Log) -> Vec<Arc<Record>> {
    log.records().cloned().collect()
}

#[track_caller]
fn same<T: PartialEq<U> + Debug, U: Debug>(found: T, expected: U) -> Result<()> {
    let at = std::panic::Location::caller();
    let differs =
        || format!("found {found:.1000?}, where {expected:.1000?} is right ({at})").into();
    (found == expected).then_some(()).ok_or_else(differs)
}

/// Checks that `result` is a [`StoreError`] of the variant with this name.
#[track_caller]
fn fails<T, E: Into<cordis::Error>>(result: Result<T, E>, variant: &str) -> Result<()> {
    let error = result.err().map(Into::into);
    let found = error.as_ref().map_or("a success".into(), |error: &cordis::Error| {
        error.downcast_ref::<StoreError>().map_or(error.to_string(), |it| format!("{it:?}"))
    });
    if found.starts_with(variant) { Ok(()) } else { same(found, variant) }
}
