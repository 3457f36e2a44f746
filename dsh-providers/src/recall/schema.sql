PRAGMA synchronous = NORMAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS dsh_recall_realms (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    -- Empty for no owner.
    owner TEXT NOT NULL,
    workspace TEXT NOT NULL,
    UNIQUE (owner, workspace)
);
CREATE TABLE IF NOT EXISTS dsh_recall_sessions (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    realm INTEGER NOT NULL,
    -- How many of its records, and how many passages, the index has.
    len INTEGER NOT NULL,
    passages INTEGER NOT NULL,
    UNIQUE (id, created_at, realm)
);
CREATE INDEX IF NOT EXISTS dsh_recall_sessions_by_realm ON dsh_recall_sessions (realm);
-- The high half of a row's id is its session's key.
CREATE VIRTUAL TABLE IF NOT EXISTS dsh_recall_text USING fts5 (
    realm, text, place UNINDEXED, tokenize = 'porter unicode61 remove_diacritics 2'
);
INSERT INTO dsh_recall_text (dsh_recall_text, rank)
SELECT 'secure-delete', 1 WHERE NOT EXISTS (SELECT 1 FROM dsh_recall_text_config WHERE k = 'secure-delete');
COMMIT;
