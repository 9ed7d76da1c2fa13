CREATE TABLE synapse_prune.room_purges (
    -- The id in Synapse's scheduled_tasks.
    task_id text PRIMARY KEY,
    room_id text NOT NULL,
    name text,
    status text NOT NULL CHECK (status IN ('requested', 'withdrawn', 'failed', 'purged')),
    requested_at timestamptz NOT NULL,
    events bigint NOT NULL,
    bytes bigint NOT NULL,
    error text
);
CREATE INDEX room_purges_status ON synapse_prune.room_purges (status);

CREATE VIEW prune_purged_rooms AS
SELECT room_id, name, status, requested_at, events, bytes, error FROM synapse_prune.room_purges ORDER BY requested_at DESC;
COMMENT ON VIEW prune_purged_rooms IS 'The rooms that the task abandoned_rooms has asked Synapse to purge';
GRANT SELECT ON prune_purged_rooms TO pg_database_owner WITH GRANT OPTION;
GRANT SELECT ON prune_purged_rooms TO pg_monitor;
