//! `session/event`.

use std::sync::Arc;

use dsh_session::Appended;
use parking_lot::Mutex;

use crate::support::*;

fn observe(session: &Open) -> Arc<Mutex<Vec<u64>>> {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let kept = seen.clone();
    session.world.root.on(move |event: &Appended| {
        // Only a committed record is announced, and with the lock released.
        if event.session.log().get(event.record.seq) == Some(&event.record) {
            kept.lock().push(event.record.seq);
        }
    });
    seen
}

#[tokio::test]
async fn accepted_records_are_announced_from_when_the_observer_joins() {
    let session = session([note(0)]).await;
    let seen = observe(&session);
    session.append(turn_end(1)).unwrap_err();
    session.transact(|log| {
        log.append(note(1)).unwrap();
        log.append(note(2)).unwrap();
        log.append(turn_end(1)).unwrap_err();
        assert_eq!(*seen.lock(), [0; 0]);
    });
    assert_eq!(*seen.lock(), [1, 2]);
}

#[tokio::test]
async fn an_observers_own_append_is_announced_after_the_record_that_caused_it() {
    let session = session([]).await;
    session.world.root.on(|event: &Appended| {
        if event.record.seq < 2 {
            event.session.append(note("echo")).unwrap();
        }
    });
    let seen = observe(&session);
    append(&session, [note(0)]);
    assert_eq!(*seen.lock(), [0, 1, 2]);
}

#[tokio::test]
async fn a_failing_observer_affects_neither_the_append_nor_the_others() {
    let session = session([]).await;
    session.world.root.on(|_: &Appended| -> () { panic!("observer") });
    session.world.root.on(|_: &Appended| -> cordis::Result<()> { Err("observer".into()) });
    let seen = observe(&session);
    append(&session, [note(0), note(1)]);
    assert_eq!(*seen.lock(), [0, 1]);
}

#[tokio::test]
async fn appends_from_many_threads_are_announced_in_the_order_of_the_log() {
    let session = session([]).await;
    let seen = observe(&session);
    std::thread::scope(|threads| {
        for _ in 0..4 {
            threads.spawn(|| append(&session, (0..250).map(note)));
        }
    });
    assert_eq!(*seen.lock(), Vec::from_iter(0..1000));
}
