-- What a running sandbox used when it was last measured.
ALTER TABLE node ADD COLUMN private_bytes INTEGER;
ALTER TABLE node ADD COLUMN shared_bytes INTEGER;
ALTER TABLE node ADD COLUMN cpu_ms INTEGER;
ALTER TABLE node ADD COLUMN measured_at_ms INTEGER;

DROP VIEW nodes;
CREATE VIEW nodes AS
SELECT id, kind, parent_id, root_id, depth, name, state,
    created_at_ms / 1000.0 AS created_at, ended_at_ms / 1000.0 AS ended_at, end_reason, metadata,
    fork_us / 1000.0 AS fork_ms, pause_us / 1000.0 AS pause_ms, memory_bytes, stored_bytes,
    ended_at_ms - created_at_ms AS lifetime_ms, private_bytes, shared_bytes, cpu_ms,
    measured_at_ms / 1000.0 AS measured_at
FROM node;

DROP VIEW commands;
CREATE VIEW commands AS
SELECT command.id, sandbox_id, pid, argv, user, inherited, started_at_ms / 1000.0 AS started_at,
    coalesce(command.ended_at_ms, node.ended_at_ms) / 1000.0 AS ended_at, exit_code, signal,
    coalesce(command.ended_at_ms, node.ended_at_ms) - started_at_ms AS duration_ms
FROM command
JOIN node ON node.id = command.sandbox_id;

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
