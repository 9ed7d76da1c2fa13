\echo Use "ALTER EXTENSION synapse_prune UPDATE" to load this file. \quit

ALTER TABLE synapse_prune.last_runs ADD reason text;
ALTER TABLE synapse_prune.runs ADD reason text;
CREATE OR REPLACE VIEW prune_status AS
SELECT s.*, (SELECT reason FROM synapse_prune.last_runs r WHERE (r.task, r.status, r.detail) = (s.task, s.status, s.detail))
FROM synapse_prune.task_status() s;
CREATE OR REPLACE VIEW prune_history AS
SELECT task, status, detail, started_at, elapsed, rows_removed, driver, reason
FROM synapse_prune.runs ORDER BY started_at DESC;

ALTER TABLE synapse_prune.compress_survey ADD backfill boolean NOT NULL DEFAULT false;
CREATE TABLE synapse_prune.compress_candidates (
    room_id text,
    size bigint,
    state_group bigint,
    is_tried boolean NOT NULL DEFAULT false,
    PRIMARY KEY (room_id, size, state_group)
);
CREATE TABLE synapse_prune.compress_watched (
    until text,
    state_group bigint,
    room_id text NOT NULL,
    PRIMARY KEY (until, state_group)
);

ALTER TABLE synapse_prune.surveys RENAME stubborn TO residual;
ALTER TABLE synapse_prune.surveys ADD shrunk_at timestamptz, ADD shrunk_from bigint, ADD shrunk_to bigint;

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

-- A function cannot gain a column in place. The new one gets the grants of the old.
ALTER FUNCTION prune_rooms RENAME TO prune_rooms_before_update;
CREATE FUNCTION prune_rooms(max_rooms integer DEFAULT 1000, budget interval DEFAULT '5 seconds')
RETURNS TABLE (
    room_id text, name text, no_local_users boolean, total_bytes bigint, state_bytes bigint, state_rows bigint,
    events bigint, prunable_rows bigint, prunable_bytes bigint, compressible_bytes bigint, abandoned_since timestamptz)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_rooms_wrapper';
COMMENT ON FUNCTION prune_rooms IS 'Where the bytes are by room, largest first, and what could be freed';
REVOKE ALL ON ROUTINE prune_rooms FROM PUBLIC;
DO $$
DECLARE
    item record;
BEGIN
    FOR item IN SELECT grantee, is_grantable FROM pg_catalog.pg_proc, pg_catalog.aclexplode(proacl)
                WHERE oid = 'prune_rooms_before_update'::regproc AND grantee <> proowner LOOP
        EXECUTE pg_catalog.format('GRANT EXECUTE ON FUNCTION prune_rooms TO %s %s',
                                  CASE item.grantee WHEN 0 THEN 'PUBLIC' ELSE item.grantee::regrole::text END,
                                  CASE WHEN item.is_grantable THEN 'WITH GRANT OPTION' END);
    END LOOP;
END $$;
DROP FUNCTION prune_rooms_before_update;

SELECT synapse_prune.wake_worker();
