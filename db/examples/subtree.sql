-- Subtree: every node below :id, nearest first
SELECT distance, id, parent_id, kind, state, end_reason, metadata
FROM ancestry JOIN nodes ON id = descendant_id
WHERE ancestor_id = :id
ORDER BY distance, created_at, id;
