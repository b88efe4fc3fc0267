-- Where two nodes diverged: the last node that :id and :other share, and how far below it each is
WITH first (id, distance) AS (
    SELECT :id, 0 UNION ALL SELECT ancestor_id, distance FROM ancestry WHERE descendant_id = :id
), second (id, distance) AS (
    SELECT :other, 0 UNION ALL SELECT ancestor_id, distance FROM ancestry WHERE descendant_id = :other
)
SELECT id, kind, name, first.distance AS distance_to_id, second.distance AS distance_to_other
FROM first JOIN second USING (id) JOIN nodes USING (id)
ORDER BY first.distance
LIMIT 1;
