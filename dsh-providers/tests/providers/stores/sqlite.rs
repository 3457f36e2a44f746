use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use dsh_core::prelude::*;
use dsh_core::session::store::{SessionStore, StoreError};
use dsh_core::session::testing::{bytes_in, check_store};
use dsh_core::session::{Record, SessionHeader, SessionState};
use dsh_providers::SqliteStore;
use futures_util::future::try_join_all;

use super::runtime;

#[tokio::test]
async fn it_conforms_and_its_files_are_private() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("new/sessions.db");
    // All of them migrate the new database at once.
    let mut stores = try_join_all([(); 8].map(|()| SqliteStore::open(&path))).await?;
    let (one, other) = (stores.remove(0), stores.remove(0));
    check_store(runtime(), one, other, async || Ok(bytes_in(folder.path())?)).await;
    let mode = |name| folder.path().join(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(["new", "new/sessions.db", "new/sessions.db-wal"].map(mode), [0o700, 0o600, 0o600]);
    Ok(())
}

/// Each deletion moves other owners' rows between pages, which can leave copies of them behind.
#[tokio::test]
async fn erasure_leaves_no_copy_however_the_owners_rows_were_mixed() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let store = SqliteStore::open(folder.path().join("sessions.db")).await?;
    let mut writers = Vec::new();
    for number in 0..12 {
        let mut header = SessionHeader::new(format!("s{number}").parse()?);
        header.owner = Some(format!("<owner {number}>").into());
        writers.push(store.create(header.into()).await?);
    }
    for round in 0..25 {
        for (number, writer) in writers.iter_mut().enumerate() {
            let record = |seq: u64| {
                let text =
                    format!("<owner {number}>").repeat(1 + (seq as usize * 7 + number * 3) % 40);
                Arc::new(Record { seq, time: 0, event: Message::user(text).into() })
            };
            writer
                .append((round * 3..round * 3 + 3).map(record).collect(), SessionState::Idle)
                .await?;
        }
    }
    drop(writers);
    for number in [3, 9, 0, 6, 11, 1, 7, 4, 10, 2, 8, 5] {
        let owner = format!("<owner {number}>");
        assert_eq!(store.erase(owner.as_str().into()).await?, 1);
        assert!(!String::from_utf8_lossy(&bytes_in(folder.path())?).contains(&owner), "{owner}");
    }
    Ok(())
}

#[tokio::test]
async fn a_deletion_that_waits_for_a_reader_holds_up_no_one_else() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("sessions.db");
    let (store, reader) = (SqliteStore::open(&path).await?, rusqlite::Connection::open(&path)?);
    store.create(SessionHeader::new("a".parse()?).into()).await?;
    reader.execute_batch("BEGIN; SELECT count(*) FROM dsh_sessions")?;
    let meanwhile = async {
        while store.info("a".parse()?).await.is_ok() {}
        store.create(SessionHeader::new("b".parse()?).into()).await?;
        Ok::<_, Error>(reader.execute_batch("COMMIT")?)
    };
    let (deleted, created) = tokio::join!(store.delete("a".parse()?), meanwhile);
    created.and(Ok(deleted?))
}

#[tokio::test]
async fn damage_a_newer_schema_and_a_foreign_file_are_refused_and_left_alone() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, id) = (folder.path().join("sessions.db"), || "s".parse());
    let store = SqliteStore::open(&path).await?;
    let record = |seq| Arc::new(Record { seq, time: 0, event: Message::user("hi").into() });
    let mut writer = store.create(SessionHeader::new(id()?).into()).await?;
    writer.append((0..4).map(record).collect(), SessionState::Idle).await?;
    let raw = rusqlite::Connection::open(&path)?;
    let damages = [
        ("DELETE FROM dsh_events WHERE seq = 3", "event 3 of the session `s`: it is missing"),
        ("UPDATE dsh_events SET record = '{' WHERE seq = 2", "event 2 of the session `s`: EOF"),
        ("DELETE FROM dsh_events WHERE seq = 0", "event 0 of the session `s`: it is missing"),
    ];
    for (damage, said) in damages {
        raw.execute_batch(damage)?;
        let error = store.read(id()?).await.unwrap_err().to_string();
        assert!(error.starts_with(said), "{error}");
    }
    raw.execute_batch("INSERT INTO dsh_schema VALUES (99)")?;
    assert!(matches!(
        SqliteStore::open(&path).await,
        Err(StoreError::NewerFormat { version: 99, .. })
    ));

    let notes = folder.path().join("notes.txt");
    std::fs::write(&notes, "my notes")?;
    let error = SqliteStore::open(&notes).await.unwrap_err().to_string();
    assert!(error.contains("notes.txt: file is not a database"), "{error}");
    assert_eq!(std::fs::read_to_string(notes)?, "my notes");
    Ok(())
}
