-- The audit trail has a database of its own, so that no query of the lineage can reach it.
-- The view is the public surface and keeps its columns; the table beneath it may change.

CREATE TABLE request (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    at_ms INTEGER NOT NULL,
    address TEXT NOT NULL,
    credential TEXT NOT NULL,
    protocol TEXT NOT NULL,
    action TEXT NOT NULL,
    target TEXT,
    outcome TEXT NOT NULL,
    status INTEGER,
    made TEXT,
    stranger INTEGER -- counts the requests that had no valid credential, which are kept within a share of their own
);
CREATE INDEX request_by_stranger ON request (stranger) WHERE stranger IS NOT NULL;

CREATE VIEW audit AS
SELECT key AS id, at_ms / 1000.0 AS at, address, credential, protocol, action, target, outcome, status, made
FROM request;
