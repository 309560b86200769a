CREATE TABLE IF NOT EXISTS rabbitkit_outbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    enqueued_at INTEGER NOT NULL,
    flags INTEGER NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    retry_at INTEGER,
    exchange TEXT NOT NULL,
    routing_key TEXT NOT NULL,
    delayed_exchange TEXT,
    ordering_key TEXT,
    cause TEXT,
    properties BLOB NOT NULL,
    body BLOB NOT NULL
) STRICT;

CREATE INDEX IF NOT EXISTS rabbitkit_outbox_blocking ON rabbitkit_outbox (ordering_key, id) WHERE retry_at IS NOT NULL;

CREATE INDEX IF NOT EXISTS rabbitkit_outbox_parked ON rabbitkit_outbox (id) WHERE cause IS NOT NULL;

CREATE TABLE IF NOT EXISTS rabbitkit_schedule (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    due_at INTEGER NOT NULL,
    flags INTEGER NOT NULL,
    name TEXT,
    cron TEXT,
    time_zone TEXT,
    exchange TEXT NOT NULL,
    routing_key TEXT NOT NULL,
    delayed_exchange TEXT,
    ordering_key TEXT,
    properties BLOB NOT NULL,
    body BLOB NOT NULL
) STRICT;

CREATE INDEX IF NOT EXISTS rabbitkit_schedule_once ON rabbitkit_schedule (due_at, id) WHERE name IS NULL;

CREATE INDEX IF NOT EXISTS rabbitkit_schedule_recurring ON rabbitkit_schedule (due_at) WHERE name IS NOT NULL;

CREATE UNIQUE INDEX IF NOT EXISTS rabbitkit_schedule_name ON rabbitkit_schedule (name) WHERE name IS NOT NULL;

CREATE TABLE IF NOT EXISTS rabbitkit_inbox (
    expires_at INTEGER NOT NULL,
    stream_offset INTEGER NOT NULL,
    consumer TEXT NOT NULL,
    message_id BLOB NOT NULL,
    PRIMARY KEY (consumer, message_id)
) STRICT;

CREATE INDEX IF NOT EXISTS rabbitkit_inbox_expiry ON rabbitkit_inbox (expires_at);

CREATE TABLE IF NOT EXISTS rabbitkit_offsets (
    consumer TEXT PRIMARY KEY,
    next_offset INTEGER NOT NULL,
    fingerprint TEXT NOT NULL
) STRICT;

CREATE TABLE IF NOT EXISTS rabbitkit_relay (
    id INTEGER PRIMARY KEY,
    holder TEXT NOT NULL,
    term INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
) STRICT;
