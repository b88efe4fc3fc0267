-- A sandbox's log, a row for each entry. A level is an index into the names in logs.c.
WITH states AS (
    SELECT sequence, occurred_at, state, lag(state) OVER (ORDER BY sequence) AS earlier
    FROM events WHERE node_id = :id AND command_id IS NULL
), entries (sequence, occurred_at, level, logger, message, pid) AS (
    SELECT sequence, occurred_at, iif(state = 'failed', 3, 1), 'sandbox',
        'sandbox ' || CASE
            WHEN state IN ('ended', 'failed') THEN state || ': ' || (SELECT end_reason FROM nodes WHERE id = :id)
            WHEN state = 'paused' THEN 'paused'
            WHEN earlier IS NULL THEN 'started'
            ELSE 'resumed'
        END, NULL
    FROM states WHERE state IS NOT earlier
    UNION ALL
    SELECT sequence, occurred_at, iif(kind = 'command_ended' AND exit_code <> 0, 2, 1), 'process',
        CASE
            WHEN kind = 'command_started' THEN 'process started: ' || substr(argv, 1, 4096)
            WHEN signal THEN 'process ended: signal ' || signal
            ELSE 'process ended: ' || coalesce('exit status ' || exit_code, 'cut off')
        END, pid
    FROM events JOIN commands ON commands.id = command_id WHERE node_id = :id
    UNION ALL
    SELECT sequence, written_at, iif(truncated, 2, 1), iif(truncated, 'sandbox', stream),
        iif(truncated, 'later output is not stored', text), (SELECT pid FROM commands WHERE id = command_id)
    FROM output WHERE sandbox_id = :id
)
SELECT round(occurred_at * 1000) AS time_ms, level, logger, message, pid
FROM entries
WHERE (:cursor < 0 OR :direction * (time_ms - :cursor) >= 0) AND level >= :level AND instr(message, :search)
ORDER BY :direction * sequence
LIMIT :limit
