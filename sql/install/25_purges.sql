CREATE TABLE synapse_prune.room_purges (
    -- The id in Synapse's scheduled_tasks.
    task_id text PRIMARY KEY,
    room_id text NOT NULL,
    name text,
    status text NOT NULL CHECK (status IN ('requested', 'withdrawn', 'failed', 'purged', 'harmed')),
    requested_at timestamptz NOT NULL,
    events bigint NOT NULL,
    bytes bigint NOT NULL,
    error text,
    task text NOT NULL DEFAULT 'abandoned_rooms',
    -- NULL if the whole room is purged.
    below_depth bigint,
    -- The room's backward extremities, until they have been restored.
    gaps text[] NOT NULL DEFAULT '{}',
    -- The position of a local user's message below the cut, which must outlast it.
    spared_event bigint
);
CREATE INDEX room_purges_status ON synapse_prune.room_purges (status, requested_at);

CREATE VIEW prune_purged_rooms AS
SELECT room_id, name, status, requested_at, events, bytes, error, task, below_depth
FROM synapse_prune.room_purges ORDER BY requested_at DESC;
COMMENT ON VIEW prune_purged_rooms IS 'Each purge of a room or of its history that Synapse has been asked for';
GRANT SELECT ON prune_purged_rooms TO pg_database_owner WITH GRANT OPTION;
GRANT SELECT ON prune_purged_rooms TO pg_monitor;
