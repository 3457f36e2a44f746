//! The tables of the index.

use std::collections::HashSet;

use dsh_core::memory::{Passage, Query, Realm};
use dsh_core::session::{Log, LogEvent, Removed, Source};
use rusqlite::TransactionBehavior::Immediate;
use rusqlite::{Connection, OptionalExtension, Result, params};

const PASSAGE_BYTES: usize = 1500;
const MAX_WORDS: usize = 32;
/// A prompt as a query has many, and each would match nearly all.
const COMMON: &str = "a an and are as at be but by can could did do does for from had has have how i if in is it its me my \
                      no not of on or our please should so that the then there these they this to us was we were what \
                      when where which who why will with would you your";

fn owner(realm: &Realm) -> &str {
    realm.owner.as_ref().map_or("", |it| it.as_str())
}

/// Cut at white space where there is any.
fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        text = text.trim_start();
        let most = text.floor_char_boundary(PASSAGE_BYTES);
        let end =
            text[..most].rfind(char::is_whitespace).filter(|_| most < text.len()).unwrap_or(most);
        let piece;
        (piece, text) = text.split_at(end);
        (!piece.is_empty()).then_some(piece)
    })
}

/// Adds what people and models have said since the last time. What a fork shares is its source's.
pub(super) fn add(db: &mut Connection, realm: &Realm, log: &Log) -> Result<()> {
    let (change, header) = (db.transaction_with_behavior(Immediate)?, log.header());
    let realm: i64 = change.query_row(
        "INSERT INTO dsh_recall_realms (owner, workspace) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET owner = owner RETURNING key",
        (owner(realm), &realm.workspace),
        |row| row.get(0),
    )?;
    // One that goes on in another workspace is recalled there from that point.
    let (key, from, mut count): (i64, i64, i64) = change.query_row(
        "INSERT INTO dsh_recall_sessions (id, created_at, realm, len, passages) VALUES (?1, ?2, ?3, ?4, 0) \
         ON CONFLICT DO UPDATE SET len = len \
         RETURNING key, (SELECT max(?4, coalesce(max(len), 0)) FROM dsh_recall_sessions WHERE id = ?1 AND created_at = ?2), passages",
        params![header.id.as_str(), header.created_at as i64, realm, header.shared_len() as i64],
        |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)),
    )?;
    for record in log.records_from(from as u64) {
        let (who, text) = match &record.event {
            LogEvent::UserMessage(message) if message.source == Source::User => {
                ("the user", message.text())
            }
            LogEvent::AssistantMessage(reply) => ("the model", reply.text()),
            _ => continue,
        };
        for piece in pieces(&text) {
            let place = format!("session {}, event {}, by {who}", header.id, record.seq);
            let mut insert = change.prepare_cached(
                "INSERT INTO dsh_recall_text (rowid, realm, text, place) VALUES (?1, ?2, ?3, ?4)",
            )?;
            insert.execute(params![(key << 32) + count, format!("r{realm}"), piece, place])?;
            count += 1;
        }
    }
    change.execute(
        "UPDATE dsh_recall_sessions SET len = max(len, ?2), passages = ?3 WHERE key = ?1",
        (key, log.len() as i64, count),
    )?;
    change.commit()
}

pub(super) struct Hit {
    pub(super) key: i64,
    pub(super) session: String,
    pub(super) created_at: u64,
    pub(super) passage: Passage,
}

pub(super) fn search(db: &Connection, query: &Query) -> Result<Vec<Hit>> {
    let realm = "SELECT key FROM dsh_recall_realms WHERE owner = ?1 AND workspace = ?2";
    let realm = db
        .query_row(realm, (owner(&query.realm), &query.realm.workspace), |row| row.get::<_, i64>(0))
        .optional()?;
    let mut seen = HashSet::<_>::from_iter(COMMON.split(' ').map(String::from));
    let words = query
        .text
        .split(|it: char| !it.is_alphanumeric())
        .filter(|it| (1..100).contains(&it.len()));
    let words = words.filter(|word| seen.insert(word.to_lowercase())).take(MAX_WORDS);
    let words = Vec::from_iter(words.map(|word| format!("\"{word}\""))).join(" OR ");
    let Some(realm) = realm.filter(|_| !words.is_empty()) else { return Ok(Vec::new()) };
    let mut find = db.prepare_cached(
        "SELECT s.key, s.id, s.created_at, t.place, t.text FROM dsh_recall_text t \
         CROSS JOIN dsh_recall_sessions s ON s.key = t.rowid >> 32 \
         WHERE dsh_recall_text MATCH ?1 AND s.realm = ?2 AND s.id != ?3 \
         ORDER BY bm25(dsh_recall_text, 0, 1), t.rowid DESC LIMIT ?4",
    )?;
    let limit = i64::try_from(query.limit).unwrap_or(i64::MAX);
    let found = find.query_map(
        params![format!("realm:r{realm} AND text:({words})"), realm, query.session.as_str(), limit],
        |row| {
            let passage = Passage::new(row.get::<_, String>(3)?, row.get::<_, String>(4)?);
            Ok(Hit {
                key: row.get(0)?,
                session: row.get(1)?,
                created_at: row.get::<_, i64>(2)? as u64,
                passage,
            })
        },
    )?;
    found.collect()
}

pub(super) fn forget(db: &mut Connection, removed: &Removed) -> Result<()> {
    let (keys, name) = match removed {
        Removed::Session(id) => ("SELECT key FROM dsh_recall_sessions WHERE id = ?1", id.as_str()),
        Removed::Owner(owner) => (
            "SELECT s.key FROM dsh_recall_sessions s JOIN dsh_recall_realms r ON r.key = s.realm WHERE owner = ?1",
            owner.as_str(),
        ),
        _ => return Ok(()),
    };
    let keys =
        db.prepare(keys)?.query_map([name], |row| row.get(0))?.collect::<Result<Vec<_>>>()?;
    remove(db, &keys)
}

/// Leaves nothing of them in the files.
pub(super) fn remove(db: &mut Connection, sessions: &[i64]) -> Result<()> {
    if sessions.is_empty() {
        return Ok(());
    }
    let change = db.transaction_with_behavior(Immediate)?;
    for key in sessions {
        change.execute(
            "DELETE FROM dsh_recall_text WHERE rowid >= ?1 AND rowid < ?2",
            (key << 32, (key + 1) << 32),
        )?;
        change.execute("DELETE FROM dsh_recall_sessions WHERE key = ?1", [key])?;
    }
    change.execute(
        "DELETE FROM dsh_recall_realms WHERE key NOT IN (SELECT realm FROM dsh_recall_sessions)",
        [],
    )?;
    change.commit()?;
    db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))
}
