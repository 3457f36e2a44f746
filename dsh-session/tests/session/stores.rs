//! What every store promises, run on both.

use std::sync::Arc;

use dsh_session::store::*;
use dsh_session::*;
use futures_util::FutureExt;

use crate::support::*;

macro_rules! on_both_stores {
    ($($test:ident,)*) => {$(
        mod $test {
            use super::*;

            async fn run(store: impl SessionStore + Clone) {
                let own = store.clone();
                let plugin = |ctx: cordis::Context, sessions: cordis::Inject<Sessions>| async move {
                    sessions.register_store(&ctx, own)?;
                    Ok(())
                };
                super::$test(World::on(plugin).await, &store).await;
            }

            #[tokio::test]
            async fn in_memory() {
                run(MemoryStore::default()).await;
            }

            #[tokio::test]
            async fn in_files() {
                let folder = tempfile::tempdir().unwrap();
                let runtime = Arc::new(cordis::TokioRuntime::current().unwrap());
                run(JsonlStore::new(folder.path().join("new"), runtime)).await;
            }
        }
    )*};
}

on_both_stores! {
    readers_see_what_was_flushed_while_the_writer_lives,
    reopening_restores_the_log_and_adds_nothing,
    a_missing_session_is_not_found,
    of_two_creations_with_one_id_one_succeeds,
    a_session_has_one_writer_until_it_is_closed_or_dropped,
    sessions_are_listed_by_owner,
    deleting_frees_the_id,
    records_that_are_sent_again_are_skipped,
    a_dropped_flush_loses_and_repeats_nothing,
}

async fn readers_see_what_was_flushed_while_the_writer_lives(world: World, _: &dyn SessionStore) {
    let session = world.create("s").await.unwrap();
    append(&session, [user("a"), note(1)]);
    assert_eq!((session.synced(), world.read("s").await.unwrap().len()), (0, 0));
    session.flush().await.unwrap();
    assert_eq!(session.synced(), 2);
    assert_eq!(records(&world.read("s").await.unwrap()), records(&session.log()));
    assert_eq!(*world.sessions.header(&world.root, &id("s")).await.unwrap(), *session.header());
}

async fn reopening_restores_the_log_and_adds_nothing(world: World, _: &dyn SessionStore) {
    let session = world.create("s").await.unwrap();
    append(&session, in_step().into_iter().chain([added("a"), reply(calling(&["c"]))]));
    session.close().await.unwrap();
    for _ in 0..3 {
        let again = world.open("s").await.unwrap();
        assert_eq!((records(&again.log()), again.synced()), (records(&session.log()), 4));
        assert!(again.read(|log| log.inbox().wakes() && log.open_calls().len() == 1));
        again.close().await.unwrap();
    }
}

async fn a_missing_session_is_not_found(world: World, store: &dyn SessionStore) {
    assert!(matches!(world.open("s").await, Err(StoreError::NotFound(_))));
    assert!(matches!(world.read("s").await, Err(StoreError::NotFound(_))));
    assert!(matches!(world.delete("s").await, Err(StoreError::NotFound(_))));
    assert!(matches!(store.header(id("s")).await, Err(StoreError::NotFound(_))));
    assert_eq!(store.list(Filter::all()).await.unwrap(), []);
}

async fn of_two_creations_with_one_id_one_succeeds(world: World, _: &dyn SessionStore) {
    let session = match tokio::join!(world.create("s"), world.create("s")) {
        (Ok(won), Err(StoreError::Exists(_))) | (Err(StoreError::Exists(_)), Ok(won)) => won,
        other => panic!("{other:?}"),
    };
    append(&session, [user("a")]);
    session.close().await.unwrap();
    assert!(matches!(world.create("s").await, Err(StoreError::Exists(_))));
    assert_eq!(texts(world.read("s").await.unwrap().history()), ["a"]);
}

async fn a_session_has_one_writer_until_it_is_closed_or_dropped(
    world: World,
    _: &dyn SessionStore,
) {
    let first = world.create("s").await.unwrap();
    assert!(matches!(world.open("s").await, Err(StoreError::Locked(_))));
    assert!(matches!(world.delete("s").await, Err(StoreError::Locked(_))));
    first.close().await.unwrap();
    let second = world.open("s").await.unwrap();
    assert!(matches!(world.open("s").await, Err(StoreError::Locked(_))));
    drop(second);
    assert_eq!(world.open("s").await.unwrap().id(), &id("s"));
}

async fn sessions_are_listed_by_owner(world: World, store: &dyn SessionStore) {
    let owners = [("d", Some("ada")), ("c", Some("bob")), ("b", None), ("a", Some("ada"))];
    for (time, (name, owner)) in (0..).zip(owners) {
        let mut header = SessionHeader::new(id(name));
        (header.created_at, header.owner) = (time, owner.map(Into::into));
        store.create(header.into()).await.unwrap();
    }
    let list = async |filter| {
        let headers = world.sessions.list(&world.root, filter).await.unwrap();
        headers.iter().map(|header| header.id.as_str()).collect::<String>()
    };
    assert_eq!(list(Filter::all()).await, "dcba");
    assert_eq!(list(Filter::owned_by("ada")).await, "da");
    assert_eq!(list(Filter::owned_by("Ada")).await, "");
}

async fn deleting_frees_the_id(world: World, store: &dyn SessionStore) {
    let session = world.create("s").await.unwrap();
    append(&session, [user("a")]);
    session.close().await.unwrap();
    world.delete("s").await.unwrap();
    assert_eq!(store.list(Filter::all()).await.unwrap(), []);
    world.create("s").await.unwrap();
    assert_eq!(records(&world.read("s").await.unwrap()), []);
}

async fn records_that_are_sent_again_are_skipped(world: World, store: &dyn SessionStore) {
    let all: Vec<_> = (0..4).map(|seq| Record { seq, time: 0, event: note(seq) }).collect();
    let mut writer = store.create(SessionHeader::new(id("s")).into()).await.unwrap();
    for range in [0..2, 0..2, 0..3, 3..3, 3..4] {
        writer.append(all[range].iter().cloned().map(Arc::new).collect()).await.unwrap();
    }
    assert_eq!(records(&world.read("s").await.unwrap()), all);
}

async fn a_dropped_flush_loses_and_repeats_nothing(world: World, _: &dyn SessionStore) {
    let session = world.create("s").await.unwrap();
    for number in 0..20 {
        append(&session, [note(number)]);
        session.flush().now_or_never();
    }
    session.close().await.unwrap();
    // Opening also shows that no abandoned write still holds the lock.
    assert_eq!(records(&world.open("s").await.unwrap().log()), records(&session.log()));
}

#[tokio::test]
async fn without_a_store_the_error_says_so() {
    let world = World::on(|_: cordis::Context| async { Ok(()) }).await;
    assert!(matches!(world.create("s").await, Err(StoreError::NoStore)));
}
