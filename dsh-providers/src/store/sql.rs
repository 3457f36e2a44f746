//! The statements and the row formats that SQLite and PostgreSQL have in common.
//!
//! `dsh_sessions` has a row for each session, and `dsh_events` one for each record, under the key of the
//! session that appended it. `dsh_parts` says whose events make up a session: its own, and for a fork
//! those of its ancestors before some number. Events stay for as long as a part covers them.

use std::sync::Arc;

use dsh_core::session::store::{Domain, Filter, SessionInfo, StoreError};
use dsh_core::session::{Owner, Record, SessionHeader, SessionId, SessionState};
use serde::Serialize;

pub(super) const CREATE_VERSION: &str =
    "CREATE TABLE IF NOT EXISTS dsh_schema (version BIGINT NOT NULL)";
pub(super) const VERSION: &str = "SELECT COALESCE(MAX(version), 0) FROM dsh_schema";
pub(super) const ADD_VERSION: &str = "INSERT INTO dsh_schema VALUES ($1)";

pub(super) const INFO: &str =
    "SELECT key, id, header, len, state, updated_at FROM dsh_sessions WHERE id = $1";
pub(super) const OWNED: &str = "SELECT key, id FROM dsh_sessions WHERE owner = $1";
pub(super) const KEY: &str = "SELECT key, id FROM dsh_sessions WHERE id = $1";

/// Returns no row if the id is taken.
pub(super) const INSERT: &str = "
    INSERT INTO dsh_sessions (id, owner, created_at, updated_at, len, state, header)
    VALUES ($1, $2, $3, $3, $4, $5, $6) ON CONFLICT (id) DO NOTHING RETURNING key";
pub(super) const ADD_OWN_PART: &str =
    "INSERT INTO dsh_parts VALUES ($1, $1, $2, 9223372036854775807)";
/// Gives the session `$1` the first `$3` events of the session `$2`.
pub(super) const SHARE_PARTS: &str = "
    INSERT INTO dsh_parts
    SELECT $1, log, start, CASE WHEN upto < $3 THEN upto ELSE $3 END
    FROM dsh_parts WHERE session = $2 AND start < $3";

/// The records from `$2` and before `$3`.
pub(super) const RECORDS: &str = "
    SELECT e.seq, e.record FROM dsh_parts p CROSS JOIN dsh_events e
    WHERE p.session = $1 AND e.log = p.log
      AND e.seq >= $2 AND e.seq < CASE WHEN p.upto < $3 THEN p.upto ELSE $3 END
    ORDER BY e.seq";
pub(super) const WHOLE_RECORD: &str = "
    SELECT e.seq, COALESCE(e.whole, e.record) FROM dsh_parts p CROSS JOIN dsh_events e
    WHERE p.session = $1 AND e.log = p.log AND e.seq = $2 AND e.seq < p.upto";

pub(super) const DELETE_SESSION: &str = "DELETE FROM dsh_sessions WHERE key = $1";
pub(super) const DELETE_PARTS: &str = "DELETE FROM dsh_parts WHERE session = $1 RETURNING log";
pub(super) const DELETE_UNCOVERED: &str = "
    DELETE FROM dsh_events
    WHERE log = $1 AND seq >= (SELECT COALESCE(MAX(upto), 0) FROM dsh_parts WHERE log = $1)";

pub(super) const ERASE_VALUES: &str = "DELETE FROM dsh_values WHERE owner = $1";

/// The column `owner` of `dsh_values`, which as a part of its key can't be null.
pub(super) fn holder(owner: Option<&Owner>) -> String {
    owner.map(|owner| format!("owner:{owner}")).unwrap_or_default()
}

/// A statement on `dsh_values` that returns one column of text.
pub(super) struct Values {
    pub(super) sql: String,
    pub(super) parameters: Vec<String>,
}

impl Values {
    const ONE: &str = "owner = $1 AND domain = $2 AND key = $3";

    fn new(sql: String, domain: Domain, more: impl IntoIterator<Item = String>) -> Self {
        let first = [holder(domain.owner.as_ref()), domain.name];
        Self { sql, parameters: first.into_iter().chain(more).collect() }
    }

    pub(super) fn get(domain: Domain, key: String) -> Self {
        Self::new(format!("SELECT value FROM dsh_values WHERE {}", Self::ONE), domain, [key])
    }

    pub(super) fn keys(domain: Domain) -> Self {
        Self::new("SELECT key FROM dsh_values WHERE owner = $1 AND domain = $2".into(), domain, [])
    }

    /// Returns a row if the value was `old`.
    pub(super) fn swap(
        domain: Domain,
        key: String,
        old: Option<String>,
        new: Option<String>,
    ) -> Self {
        let one = Self::ONE;
        let sql = match (&old, &new) {
            (None, None) => format!("SELECT 'none' WHERE NOT EXISTS (SELECT 1 FROM dsh_values WHERE {one})"),
            (None, Some(_)) => {
                "INSERT INTO dsh_values VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING RETURNING key".into()
            }
            (Some(_), None) => format!("DELETE FROM dsh_values WHERE {one} AND value = $4 RETURNING key"),
            (Some(_), Some(_)) => {
                format!("UPDATE dsh_values SET value = $5 WHERE {one} AND value = $4 RETURNING key")
            }
        };
        Self::new(sql, domain, [key].into_iter().chain(old).chain(new))
    }
}

/// The migrations that a database at `version` has yet to get, each with the version that it leads to.
pub(super) fn pending<'a>(
    migrations: &'a [&'a str],
    version: i64,
    place: &str,
) -> Result<impl Iterator<Item = (i64, &'a &'a str)> + use<'a>, StoreError> {
    if version > migrations.len() as i64 {
        return Err(StoreError::NewerFormat { place: place.into(), version: version as u64 });
    }
    Ok((1..).zip(migrations).filter(move |(to, _)| *to > version))
}

/// Databases have only signed integers. No real time or count comes near the limit.
pub(super) fn int(number: u64) -> i64 {
    number.min(i64::MAX as u64 - 1) as i64
}

pub(super) fn range(from: u64, limit: usize) -> (i64, i64) {
    (int(from), int(from.saturating_add(limit as u64)))
}

fn json(value: &impl Serialize) -> Result<String, StoreError> {
    serde_json::to_string(value).map_err(StoreError::other)
}

pub(super) fn state_name(state: SessionState) -> Result<String, StoreError> {
    Ok(json(&state)?.trim_matches('"').to_owned())
}

/// The parameters of [`INSERT`].
pub(super) type NewRow = (String, Option<String>, i64, i64, String, String);

pub(super) fn new_row(header: &SessionHeader, state: SessionState) -> Result<NewRow, StoreError> {
    let (id, owner) = (header.id.to_string(), header.owner.as_ref().map(ToString::to_string));
    Ok((
        id,
        owner,
        int(header.created_at),
        int(header.shared_len()),
        state_name(state)?,
        json(header)?,
    ))
}

/// The columns `record` and `whole`. The second is for an attachment, which reading a log passes over.
pub(super) fn encode(record: &Record) -> Result<(String, Option<String>), StoreError> {
    match record.without_content() {
        Some(light) => Ok((json(&light)?, Some(json(record)?))),
        None => Ok((json(record)?, None)),
    }
}

/// The record in the row `seq`, where the one numbered `due` must be.
pub(super) fn decode(
    id: &SessionId,
    due: u64,
    seq: i64,
    json: &str,
) -> Result<Arc<Record>, StoreError> {
    let damaged = |why: &dyn std::fmt::Display| StoreError::damaged_event(id, due, why);
    let record: Record = serde_json::from_str(json).map_err(|error| damaged(&error))?;
    let in_place = record.seq == due && seq == int(due);
    in_place.then(|| Arc::new(record)).ok_or_else(|| damaged(&"it is missing"))
}

/// The columns of [`INFO`] after the key.
pub(super) type InfoRow = (String, String, i64, String, i64);

pub(super) fn info(
    (id, header, len, state, updated_at): InfoRow,
) -> Result<SessionInfo, StoreError> {
    let damaged = |error: serde_json::Error| StoreError::Damaged {
        place: format!("the row of the session `{id}` in `dsh_sessions`"),
        why: error.to_string(),
    };
    let header = serde_json::from_str(&header).map_err(damaged)?;
    let mut info = SessionInfo::new(header, serde_json::from_value(state.into()).map_err(damaged)?);
    (info.len, info.updated_at) = (len.unsigned_abs(), updated_at.unsigned_abs());
    Ok(info)
}

/// A query with the columns of [`INFO`], and its parameters.
pub(super) struct Listing {
    pub(super) sql: String,
    pub(super) parameters: (Option<String>, Option<String>, i64, String, i64),
}

impl Listing {
    pub(super) fn new(filter: &Filter) -> Result<Self, StoreError> {
        // Each combination is a statement of its own, so that it gets the right index.
        let owner = if filter.owner.is_some() { "owner = $1" } else { "CAST($1 AS TEXT) IS NULL" };
        let state = if filter.state.is_some() { "state = $2" } else { "CAST($2 AS TEXT) IS NULL" };
        let sql = format!(
            "SELECT key, id, header, len, state, updated_at FROM dsh_sessions
             WHERE {owner} AND {state} AND (created_at, id) < ($3, $4)
             ORDER BY created_at DESC, id DESC LIMIT $5"
        );
        let after =
            filter.after.as_ref().map(|after| (int(after.created_at), after.id.to_string()));
        let (created_at, id) = after.unwrap_or((i64::MAX, String::new()));
        let owner = filter.owner.as_ref().map(ToString::to_string);
        let state = filter.state.map(state_name).transpose()?;
        Ok(Self { sql, parameters: (owner, state, created_at, id, int(filter.limit as u64)) })
    }
}

/// What an erasure returns, given the sessions that it removed and one that it could not.
pub(super) fn erased(count: usize, open: Option<String>) -> Result<u64, StoreError> {
    match open {
        Some(id) => Err(StoreError::Locked(id.parse().map_err(StoreError::other)?)),
        None => Ok(count as u64),
    }
}
