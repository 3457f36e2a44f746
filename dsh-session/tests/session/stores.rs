//! The conformance suite on this crate's stores, and what `Sessions` adds to any store.

use std::sync::Arc;

use dsh_session::store::*;
use dsh_session::testing::{bytes_in, check_store};
use dsh_session::*;

use crate::support::*;

fn runtime() -> Arc<dyn cordis::Runtime> {
    Arc::new(cordis::TokioRuntime::current().unwrap())
}

#[tokio::test]
async fn the_memory_store_conforms() {
    let store = MemoryStore::default();
    let dump = async || {
        let mut bytes = Vec::new();
        for info in store.list(Filter::all()).await? {
            serde_json::to_writer(&mut bytes, &info)?;
            for seq in 0..info.len {
                serde_json::to_writer(
                    &mut bytes,
                    &store.record(info.header.id.clone(), seq).await?,
                )?;
            }
        }
        Ok(bytes)
    };
    check_store(runtime(), store.clone(), store.clone(), dump).await;
}

#[tokio::test]
async fn the_jsonl_store_conforms() {
    let folder = tempfile::tempdir().unwrap();
    let [one, other] = [(); 2].map(|()| JsonlStore::new(folder.path().join("new"), runtime()));
    check_store(runtime(), one, other, async || Ok(bytes_in(folder.path())?)).await;
}

#[tokio::test]
#[should_panic = "the store breaks the promise that pages cover every session once"]
async fn the_suite_fails_stores_that_share_nothing() {
    let dump = async || Ok(Vec::new());
    check_store(runtime(), MemoryStore::default(), MemoryStore::default(), dump).await;
}

#[tokio::test]
async fn without_a_store_the_error_says_so() {
    let world = World::on(|_: cordis::Context| async { Ok(()) }).await;
    assert!(matches!(world.create("s").await, Err(StoreError::NoStore)));
}

#[tokio::test]
async fn an_owner_that_some_store_could_not_keep_is_refused_by_all() {
    let World { root, sessions } = World::on(memory_store).await;
    for owner in ["a\0b".into(), Owner::from("x".repeat(257))] {
        let mut header = SessionHeader::new(id("s"));
        header.owner = Some(owner.clone());
        let error = sessions.create(&root, header).await.unwrap_err();
        assert!(error.to_string().contains("at most 256 bytes, and no control"), "{error}");
        assert!(sessions.list(&root, Filter::owned_by(owner.clone())).await.is_err());
        assert!(sessions.erase(&root, &owner).await.is_err());
    }
}

#[tokio::test]
async fn a_fork_whose_maker_died_at_once_still_runs_no_call_of_its_source() {
    let store = MemoryStore::default();
    let World { root, sessions } = World::on(|_: cordis::Context| async { Ok(()) }).await;
    sessions.register_store(&root, store.clone()).unwrap();
    let source = sessions.create(&root, SessionHeader::new(id("s"))).await.unwrap();
    append(&source, in_step().into_iter().chain([reply(calling(&["c"]))]));
    source.flush().await.unwrap();
    let mut header = SessionHeader::new(id("f"));
    header.forked_from = Some(ForkPoint { session: id("s"), len: 3 });
    let source = source.header().clone().into();
    drop(store.fork(source, header.into(), SessionState::Unfinished).await.unwrap());

    let fork = sessions.open(&root, &id("f")).await.unwrap();
    assert_eq!((fork.read(|log| log.open_calls().len()), fork.synced()), (0, 4));
}
