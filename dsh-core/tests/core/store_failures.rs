//! An agent on a store that fails and recovers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use dsh_core::prelude::*;
use dsh_core::session::store::{Filter, LogWriter, MemoryStore, SessionStore, StoreError};
use dsh_core::session::{ErrorCode, Log, Record, SessionHeader, SessionId, Sessions};
use dsh_core::testing::assert_logged;
use dsh_core::turn::TurnStopping;

use crate::support::*;

/// A store, or its writer, whose appends fail while it is down.
struct Flaky<T> {
    inner: T,
    down: Arc<AtomicBool>,
}

#[cordis::service]
impl SessionStore for Flaky<MemoryStore> {
    async fn create(&self, header: Arc<SessionHeader>) -> Result<Box<dyn LogWriter>, StoreError> {
        Ok(Box::new(Flaky { inner: self.inner.create(header).await?, down: self.down.clone() }))
    }

    async fn open(&self, id: SessionId) -> Result<(Log, Box<dyn LogWriter>), StoreError> {
        self.inner.open(id).await
    }

    async fn read(&self, id: SessionId) -> Result<Log, StoreError> {
        self.inner.read(id).await
    }

    async fn header(&self, id: SessionId) -> Result<Arc<SessionHeader>, StoreError> {
        self.inner.header(id).await
    }

    async fn list(&self, filter: Filter) -> Result<Vec<Arc<SessionHeader>>, StoreError> {
        self.inner.list(filter).await
    }

    async fn delete(&self, id: SessionId) -> Result<(), StoreError> {
        self.inner.delete(id).await
    }
}

#[cordis::service]
impl LogWriter for Flaky<Box<dyn LogWriter>> {
    async fn append(&mut self, records: Vec<Arc<Record>>) -> Result<(), StoreError> {
        if self.down.load(SeqCst) {
            return Err(StoreError::other("the disk is full"));
        }
        self.inner.append(records).await
    }
}

async fn flaky() -> Result<(Rig, Arc<AtomicBool>)> {
    let (model, switch) = (echo(), Arc::new(AtomicBool::new(false)));
    let down = switch.clone();
    let store = |ctx: Context, sessions: Inject<Sessions>| async move {
        sessions.register_store(&ctx, Flaky { inner: MemoryStore::default(), down })?;
        Ok(())
    };
    let harness = Harness::builder().plugin(model.clone()).store(store).start().await?;
    let agent = harness.agent(MODEL).open("a").await?;
    Ok((Rig { harness, agent, model }, switch))
}

#[tokio::test]
async fn nothing_is_sent_while_the_store_is_down_and_nothing_is_lost() -> Result<()> {
    let (Rig { harness, agent, model }, down) = flaky().await?;
    down.store(true, SeqCst);
    assert_eq!(agent.run("a").await.unwrap_err().code, ErrorCode::Store);
    assert_eq!(model.requests().len(), 0);
    down.store(false, SeqCst);
    agent.run("b").await?;
    assert_eq!(kinds(&harness.read_session("a").await?), kinds(&agent.log().await?));
    assert_eq!(transcript(&agent).await?, ["a", "b", "re: b"]);
    assert_logged(&harness, &model).await;
    Ok(())
}

#[tokio::test]
async fn a_turn_whose_end_is_not_durable_is_no_success() -> Result<()> {
    let (rig, down) = flaky().await?;
    rig.ctx().on(|_: TurnStopping| async move {
        down.store(true, SeqCst);
        Ok(None)
    });
    assert_fails(rig.agent.run("a").await, "the disk is full");
    assert_fails(rig.harness.shutdown().await, "the disk is full");
    Ok(())
}

#[tokio::test]
async fn a_disposal_that_cannot_store_says_so_and_releases_the_session() -> Result<()> {
    let (Rig { harness, agent, .. }, down) = flaky().await?;
    down.store(true, SeqCst);
    assert_fails(agent.inject("note").await, "the disk is full");
    assert_eq!(agent.dispose().await.unwrap_err().code, ErrorCode::Store);
    assert!(harness.agent(MODEL).open("a").await?.run("a").await?.is_completed());
    Ok(())
}
