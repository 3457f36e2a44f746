//! The results of operations that may overlap: memos and side requests. They match by key and place.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use cordis::{Result, Runtime};
use dsh_session::event::{Memo, MemoKind, Place};
use dsh_session::{CallId, ErrorCode, Failure, LogEvent, Record, Session};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::plugin_failure;

/// How often a logged result lets others go first while none of them does.
const PATIENCE: u32 = 8;

/// One operation of a loop or a tool.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Operation {
    pub(crate) kind: MemoKind,
    pub(crate) key: String,
    pub(crate) place: Place,
}

impl Operation {
    pub(crate) fn of(memo: &Memo) -> Self {
        Self { kind: memo.kind, key: memo.key.clone(), place: memo.place }
    }

    pub(crate) fn memo(self, call: Option<CallId>, result: Result<Value, Failure>) -> Memo {
        let (Self { kind, key, place }, failure) = (self, result.as_ref().err().cloned());
        Memo { kind, call, key, place, value: result.unwrap_or_default(), failure }
    }
}

/// What the log has of an operation.
pub(crate) enum Recalled {
    Nothing,
    /// It began, and has no result.
    Unfinished,
    /// A `turn/memo` or a `side/reply`.
    Finished(Arc<Record>),
}

#[derive(Debug, Default)]
pub(crate) struct Memos(Mutex<Tables>);

#[derive(Debug, Default)]
struct Tables {
    /// The place of the latest operation of each kind and key.
    begun: HashMap<(MemoKind, String), Place>,
    logged: HashMap<Operation, Option<Arc<Record>>>,
    /// The sequence numbers of the logged results that are being awaited.
    awaited: BTreeSet<u64>,
}

impl Memos {
    pub(crate) fn insert(&self, operation: Operation, result: Option<Arc<Record>>) {
        self.0.lock().logged.insert(operation, result);
    }

    /// Counts an operation that begins in `step`.
    pub(crate) fn begin(&self, kind: MemoKind, key: String, step: u32) -> Operation {
        let (mut tables, first) = (self.0.lock(), Place { step, nth: 0 });
        let place = (tables.begun.entry((kind, key.clone())))
            .and_modify(|last| {
                *last = if last.step == step { Place { step, nth: last.nth + 1 } } else { first };
            })
            .or_insert(first);
        Operation { kind, key, place: *place }
    }

    /// Of operations that are awaited together, those that finished first return first, so a race or a
    /// `FuturesUnordered` comes out as it did.
    pub(crate) async fn recall(&self, operation: &Operation, runtime: &dyn Runtime) -> Recalled {
        let Some(result) = self.0.lock().logged.remove(operation) else { return Recalled::Nothing };
        let awaited = Awaited::new(self, result.as_ref().map_or(u64::MAX, |record| record.seq));
        let (mut ahead, mut stalls) = (None, 0);
        // The wait is bounded, since one that is ahead may never be polled again.
        while stalls < PATIENCE {
            runtime.yield_now().await;
            let first = self.0.lock().awaited.first().copied();
            if first.is_none_or(|first| first == awaited.seq) {
                break;
            }
            stalls = if std::mem::replace(&mut ahead, first) == first { stalls + 1 } else { 0 };
        }
        result.map_or(Recalled::Unfinished, Recalled::Finished)
    }
}

struct Awaited<'a> {
    memos: &'a Memos,
    seq: u64,
}

impl<'a> Awaited<'a> {
    fn new(memos: &'a Memos, seq: u64) -> Self {
        memos.0.lock().awaited.insert(seq);
        Self { memos, seq }
    }
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.memos.0.lock().awaited.remove(&self.seq);
    }
}

/// What a logged memo returns. `None` if its value doesn't fit `T`.
pub(crate) fn decode<T: DeserializeOwned>(record: &Record) -> Option<Result<T, Failure>> {
    let LogEvent::Memo(memo) = &record.event else { return None };
    memo.failure.clone().map(Err).or_else(|| T::deserialize(&memo.value).ok().map(Ok))
}

/// Runs `work` once all before it is durable, and makes its result durable.
pub(crate) async fn run_and_log<T: Serialize + DeserializeOwned>(
    session: &Session,
    operation: Operation,
    call: Option<CallId>,
    work: impl Future<Output = Result<T>>,
) -> Result<T, Failure> {
    let unfit = |why: &dyn std::fmt::Display| {
        let message = format!("the memo `{}` can't be logged: {why}", operation.key);
        Failure::new(ErrorCode::Plugin, message)
    };
    let log = |result| {
        session.append(LogEvent::Memo(operation.clone().memo(call.clone(), result).into()))
    };
    session.flush().await?;
    // The caller gets the value as a replay will, after its round trip.
    let result = work.await.map_err(plugin_failure).and_then(|value| {
        let json = serde_json::to_value(value).map_err(|error| unfit(&error))?;
        let value = T::deserialize(&json).map_err(|error| unfit(&error))?;
        log(Ok(json)).map(|_| value).map_err(|error| unfit(&error))
    });
    if let Err(failure) = &result {
        log(Err(failure.clone()))?;
    }
    session.flush().await?;
    result
}
