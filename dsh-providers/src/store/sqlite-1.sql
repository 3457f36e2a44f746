CREATE TABLE dsh_sessions (
    -- Never used again, since events outlive their session's row.
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    owner TEXT,
    created_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    len INTEGER NOT NULL,
    state TEXT NOT NULL,
    header TEXT NOT NULL
) STRICT;
CREATE INDEX dsh_sessions_by_age ON dsh_sessions (created_at, id);
CREATE INDEX dsh_sessions_by_owner ON dsh_sessions (owner, created_at, id);
CREATE INDEX dsh_sessions_by_state ON dsh_sessions (state, created_at, id);
CREATE INDEX dsh_sessions_by_both ON dsh_sessions (owner, state, created_at, id);

CREATE TABLE dsh_parts (
    session INTEGER NOT NULL,
    log INTEGER NOT NULL,
    start INTEGER NOT NULL,
    upto INTEGER NOT NULL,
    PRIMARY KEY (session, log)
) STRICT, WITHOUT ROWID;
CREATE INDEX dsh_parts_by_log ON dsh_parts (log, upto);

CREATE TABLE dsh_events (
    log INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    record TEXT NOT NULL,
    whole TEXT,
    PRIMARY KEY (log, seq)
) STRICT;

CREATE TABLE dsh_values (
    owner TEXT NOT NULL,
    domain TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (owner, domain, key)
) STRICT;
