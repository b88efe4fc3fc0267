-- The views are the public surface and keep their columns; the tables beneath them may change.

CREATE TABLE node (
    key INTEGER PRIMARY KEY, -- parents have lower keys than their children
    id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    parent_id TEXT,
    root_id TEXT NOT NULL,
    depth INTEGER NOT NULL,
    name TEXT,
    state TEXT NOT NULL,
    kept INTEGER NOT NULL, -- a snapshot that was made durable
    created_at_ms INTEGER NOT NULL,
    ended_at_ms INTEGER,
    end_reason TEXT,
    metadata TEXT NOT NULL,
    fork_us INTEGER,
    pause_us INTEGER,
    memory_bytes INTEGER,
    stored_bytes INTEGER,
    resumption TEXT, -- JSON: what a paused sandbox or a template needs after a restart. It holds no secret
    private_bytes INTEGER, -- and the next three: what a running sandbox used when it was last measured
    shared_bytes INTEGER,
    cpu_ms INTEGER,
    measured_at_ms INTEGER,
    -- A source may print again while its snapshot is still being stored, and so before that has a node.
    branch_sequence INTEGER
);
CREATE INDEX node_by_parent ON node (parent_id);
CREATE INDEX node_unended ON node (key) WHERE ended_at_ms IS NULL;

-- The ancestors that all children of one parent share. A recursive view would be computed whole for every
-- query, and a row per descendant would make a deep fork of 1,000 write a thousand times as much.
CREATE TABLE path (
    parent_key INTEGER NOT NULL,
    ancestor_key INTEGER NOT NULL,
    distance INTEGER NOT NULL, -- from the children
    PRIMARY KEY (parent_key, ancestor_key)
) WITHOUT ROWID;
CREATE INDEX path_by_ancestor ON path (ancestor_key, distance);

CREATE TRIGGER first_child AFTER INSERT ON node
WHEN NOT EXISTS (SELECT 1 FROM path WHERE parent_key = (SELECT key FROM node WHERE id = new.parent_id))
BEGIN
    INSERT INTO path
    SELECT parent.key, path.ancestor_key, path.distance + 1
    FROM node AS parent
    JOIN node AS grandparent ON grandparent.id = parent.parent_id
    JOIN path ON path.parent_key = grandparent.key
    WHERE parent.id = new.parent_id;

    INSERT INTO path SELECT key, key, 1 FROM node WHERE id = new.parent_id;
END;

CREATE TABLE command (
    id INTEGER PRIMARY KEY,
    sandbox_id TEXT NOT NULL,
    pid INTEGER NOT NULL,
    argv TEXT NOT NULL,
    user TEXT NOT NULL,
    inherited INTEGER NOT NULL,
    started_at_ms INTEGER NOT NULL,
    ended_at_ms INTEGER,
    exit_code INTEGER,
    signal INTEGER
);
CREATE INDEX command_by_sandbox ON command (sandbox_id);

CREATE TABLE chunk (
    sequence INTEGER PRIMARY KEY,
    sandbox_id TEXT NOT NULL,
    command_id INTEGER,
    pid INTEGER NOT NULL,
    stream INTEGER NOT NULL,
    written_at_ms INTEGER NOT NULL,
    bytes BLOB -- NULL marks where storing stopped
);
CREATE INDEX chunk_by_sandbox ON chunk (sandbox_id);

CREATE TABLE event (
    sequence INTEGER PRIMARY KEY,
    time_ms INTEGER NOT NULL,
    kind TEXT NOT NULL,
    node_id TEXT NOT NULL,
    state TEXT,
    command_id INTEGER
);
CREATE INDEX event_by_node ON event (node_id);

-- The highest sequence number that was pruned, so that none is given out twice. It has one row.
CREATE TABLE pruned (sequence INTEGER NOT NULL);
INSERT INTO pruned VALUES (0);

CREATE TRIGGER forget_node AFTER DELETE ON node
BEGIN
    UPDATE pruned SET sequence = max(sequence,
        coalesce((SELECT max(sequence) FROM event WHERE node_id = old.id), 0),
        coalesce((SELECT max(sequence) FROM chunk WHERE sandbox_id = old.id), 0));
    DELETE FROM event WHERE node_id = old.id;
    DELETE FROM chunk WHERE sandbox_id = old.id;
    DELETE FROM command WHERE sandbox_id = old.id;
    DELETE FROM path WHERE parent_key = old.key;
END;

CREATE VIEW nodes AS
SELECT id, kind, parent_id, root_id, depth, name, state,
    created_at_ms / 1000.0 AS created_at, ended_at_ms / 1000.0 AS ended_at, end_reason, metadata,
    fork_us / 1000.0 AS fork_ms, pause_us / 1000.0 AS pause_ms, memory_bytes, stored_bytes,
    ended_at_ms - created_at_ms AS lifetime_ms, private_bytes, shared_bytes, cpu_ms,
    measured_at_ms / 1000.0 AS measured_at, branch_sequence
FROM node;

CREATE VIEW ancestry AS
SELECT ancestor.id AS ancestor_id, descendant.id AS descendant_id, path.distance
FROM node AS descendant
JOIN node AS parent ON parent.id = descendant.parent_id
JOIN path ON path.parent_key = parent.key
JOIN node AS ancestor ON ancestor.key = path.ancestor_key;

CREATE VIEW commands AS
SELECT command.id, sandbox_id, pid, argv, user, inherited, started_at_ms / 1000.0 AS started_at,
    coalesce(command.ended_at_ms, node.ended_at_ms) / 1000.0 AS ended_at, exit_code, signal,
    coalesce(command.ended_at_ms, node.ended_at_ms) - started_at_ms AS duration_ms
FROM command
JOIN node ON node.id = command.sandbox_id;

CREATE VIEW output AS
SELECT sequence, sandbox_id, command_id, CASE stream WHEN 1 THEN 'stdout' ELSE 'stderr' END AS stream,
    written_at_ms / 1000.0 AS written_at, coalesce(CAST(bytes AS TEXT), '') AS text,
    bytes IS NULL AS truncated
FROM chunk;

CREATE VIEW events AS
SELECT sequence, time_ms / 1000.0 AS occurred_at, kind, node_id, state, command_id
FROM event;
