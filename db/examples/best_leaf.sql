-- Best leaf by score: the ten best-scored sandboxes below :id from which no other descends
SELECT id, metadata ->> 'score' AS score, depth, state, metadata
FROM ancestry JOIN nodes AS leaf ON id = descendant_id
WHERE ancestor_id = :id
    AND kind = 'sandbox'
    AND metadata ->> 'score' IS NOT NULL
    AND NOT EXISTS (
        SELECT 1
        FROM nodes AS snapshot JOIN nodes AS child ON child.parent_id = snapshot.id
        WHERE snapshot.parent_id = leaf.id
    )
-- The SDKs can only set strings, and as text '9' would beat '10'.
ORDER BY CAST(score AS REAL) DESC, created_at, id
LIMIT 10;
