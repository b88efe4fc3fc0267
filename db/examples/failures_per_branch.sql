-- Failures per branch: for each branch point at or below :id, how its children fared
WITH outcome AS (
    SELECT parent_id, state,
        (SELECT count(*) FROM commands WHERE sandbox_id = nodes.id AND exit_code <> 0) AS failed_commands
    FROM ancestry JOIN nodes ON id = descendant_id
    WHERE ancestor_id = :id AND kind = 'sandbox'
)
SELECT parent_id AS branch_id,
    count(*) AS children,
    sum(state = 'failed' OR failed_commands > 0) AS failed_children,
    sum(failed_commands) AS failed_commands
FROM outcome
GROUP BY parent_id
ORDER BY failed_children DESC, branch_id;
