-- A source may print again while its snapshot is still being stored, and so before that has a node.
ALTER TABLE node ADD COLUMN branch_sequence INTEGER;
UPDATE node SET branch_sequence = (SELECT min(sequence) FROM event WHERE node_id = node.id)
WHERE kind = 'snapshot';

DROP VIEW nodes;
CREATE VIEW nodes AS
SELECT id, kind, parent_id, root_id, depth, name, state,
    created_at_ms / 1000.0 AS created_at, ended_at_ms / 1000.0 AS ended_at, end_reason, metadata,
    fork_us / 1000.0 AS fork_ms, pause_us / 1000.0 AS pause_ms, memory_bytes, stored_bytes,
    ended_at_ms - created_at_ms AS lifetime_ms, private_bytes, shared_bytes, cpu_ms,
    measured_at_ms / 1000.0 AS measured_at, branch_sequence
FROM node;
