//! Gives every reader of logs the same bytes. Seed `corpus/readers` with session files of any kind.

#![no_main]

use std::sync::Arc;

use cordis::testing::Simulator;
use dsh_session::import::{Chat, deepseek_harness};
use dsh_session::store::{JsonlStore, SessionStore, StoreError};
use dsh_session::{Log, Message, SessionId};

/// What a reader accepts must be a valid history, and come back the same from an export.
fn check(log: &Log, folder: &std::path::Path) {
    let answered = log.history().iter().take(log.settled_len());
    Chat::new(answered.map(|message| Message::clone(message))).unwrap();
    assert!(log.turn_records().count() as u64 <= log.len());
    let export = folder.join("export");
    match log.write_jsonl(&export) {
        Ok(()) => assert!(Log::read_jsonl(export).unwrap().records().eq(log.records())),
        Err(error) => assert!(matches!(error, StoreError::Refused(_)), "{error}"),
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (folder, simulator) = (tempfile::tempdir().unwrap(), Simulator::new(0));
    let id: SessionId = "s".parse().unwrap();
    let store = JsonlStore::new(folder.path(), Arc::new(simulator.runtime()));
    std::fs::write(store.path(&id), bytes).unwrap();
    let logs = [Log::read_jsonl(store.path(&id)).ok(), deepseek_harness(bytes, id.clone()).ok()];
    logs.iter().flatten().for_each(|log| check(log, folder.path()));

    let read = async {
        let (info, rest) = (store.info(id.clone()).await, store.read_from(id.clone(), 2, 99).await);
        if let Ok(log) = store.read(id.clone()).await {
            assert!(rest.unwrap().iter().eq(log.records_from(2).take(99)));
            assert_eq!(info.unwrap().len, log.len());
        }
    };
    simulator.block_on(read).unwrap();
    if let Ok(text) = str::from_utf8(bytes) {
        drop((Chat::from_openai(text), Chat::from_anthropic(text)));
    }
});
