CREATE TABLE dsh_sessions (
    key BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id TEXT COLLATE "C" NOT NULL UNIQUE,
    owner TEXT COLLATE "C",
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    len BIGINT NOT NULL,
    state TEXT NOT NULL,
    header TEXT NOT NULL,
    -- The advisory lock that the writer's process holds while it lives.
    writer BIGINT,
    -- What that writer must show to append.
    fence BIGINT
);
CREATE INDEX dsh_sessions_by_age ON dsh_sessions (created_at, id);
CREATE INDEX dsh_sessions_by_owner ON dsh_sessions (owner, created_at, id);
CREATE INDEX dsh_sessions_by_state ON dsh_sessions (state, created_at, id);
CREATE INDEX dsh_sessions_by_both ON dsh_sessions (owner, state, created_at, id);

CREATE TABLE dsh_parts (
    session BIGINT NOT NULL,
    log BIGINT NOT NULL,
    start BIGINT NOT NULL,
    upto BIGINT NOT NULL,
    PRIMARY KEY (session, log)
);
CREATE INDEX dsh_parts_by_log ON dsh_parts (log, upto);

-- Text, since JSONB would reorder keys, rewrite numbers and refuse \u0000.
CREATE TABLE dsh_events (
    log BIGINT NOT NULL,
    seq BIGINT NOT NULL,
    record TEXT NOT NULL,
    whole TEXT,
    PRIMARY KEY (log, seq)
);

CREATE TABLE dsh_values (
    owner TEXT COLLATE "C" NOT NULL,
    domain TEXT COLLATE "C" NOT NULL,
    key TEXT COLLATE "C" NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (owner, domain, key)
);
