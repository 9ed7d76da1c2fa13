\echo Use "ALTER EXTENSION synapse_prune UPDATE" to load this file. \quit

ALTER TABLE synapse_prune.last_runs
    ADD reason text, ADD total_bytes_given_back bigint NOT NULL DEFAULT 0, ADD bytes_remaining bigint;
ALTER TABLE synapse_prune.runs ADD reason text, ADD bytes_given_back bigint;
CREATE OR REPLACE VIEW prune_status AS
SELECT s.*, (SELECT reason FROM synapse_prune.last_runs r WHERE (r.task, r.status, r.detail) = (s.task, s.status, s.detail))
FROM synapse_prune.task_status() s;
CREATE OR REPLACE VIEW prune_history AS
SELECT task, status, detail, started_at, elapsed, rows_removed, driver, reason, bytes_given_back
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

ALTER TABLE synapse_prune.ledger RENAME witness TO event_position;
ALTER TABLE synapse_prune.surveys RENAME stubborn TO residual;
DO $$
BEGIN
    -- There, NOT NULL is a constraint that is named after its column.
    IF pg_catalog.current_setting('server_version_num')::int >= 180000 THEN
        ALTER TABLE synapse_prune.surveys ALTER residual DROP NOT NULL;
        ALTER TABLE synapse_prune.surveys ALTER residual SET NOT NULL;
    END IF;
END $$;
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

-- A procedure cannot gain an argument, so the new one takes over the old one's grants.
ALTER PROCEDURE prune_all RENAME TO prune_all_0_1;
CREATE PROCEDURE prune_all(
    tasks text[] DEFAULT NULL, offline boolean DEFAULT false, room text DEFAULT NULL, budget interval DEFAULT NULL)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_all_wrapper';
COMMENT ON PROCEDURE prune_all IS 'Prunes the whole backlog, with a commit per batch and progress notices';
REVOKE ALL ON PROCEDURE prune_all FROM PUBLIC;
DO $$
DECLARE
    granted record;
BEGIN
    FOR granted IN SELECT (aclexplode(proacl)).* FROM pg_proc WHERE oid = 'prune_all_0_1'::regproc LOOP
        EXECUTE format('GRANT EXECUTE ON PROCEDURE prune_all TO %s %s',
                       coalesce(nullif(granted.grantee, 0)::regrole::text, 'PUBLIC'),
                       CASE WHEN granted.is_grantable THEN 'WITH GRANT OPTION' END);
    END LOOP;
END $$;
DROP PROCEDURE prune_all_0_1;

CREATE FUNCTION prune_plan(budget interval DEFAULT '15 seconds')
RETURNS TABLE (step text, bytes bigint, size text, takes interval, note text)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_plan_wrapper';
COMMENT ON FUNCTION prune_plan IS 'What each step would give back, how long it would take, and what is off; writes nothing';
REVOKE ALL ON FUNCTION prune_plan FROM PUBLIC;
GRANT EXECUTE ON FUNCTION prune_plan TO pg_database_owner WITH GRANT OPTION;

CREATE FUNCTION prune_worker_start() RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME', 'prune_worker_start_wrapper';
COMMENT ON FUNCTION prune_worker_start IS 'Runs the background worker until the server restarts; false if it runs already';
-- It serves every database of the cluster, so it is not for the owner of one.
REVOKE ALL ON FUNCTION prune_worker_start FROM PUBLIC;

SELECT synapse_prune.wake_worker();
