-- Path to the root: the node :id, and every node above it
SELECT 0 AS distance, id, kind, name, state, metadata
FROM nodes
WHERE id = :id
UNION ALL
SELECT distance, id, kind, name, state, metadata
FROM ancestry JOIN nodes ON id = ancestor_id
WHERE descendant_id = :id
ORDER BY distance;
