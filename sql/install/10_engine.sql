CREATE TABLE synapse_prune.last_runs (
    task text PRIMARY KEY,
    status text NOT NULL,
    detail text NOT NULL,
    last_run timestamptz NOT NULL,
    rows_removed bigint NOT NULL,
    remaining bigint,
    waits_until timestamptz,
    total_rows_removed bigint NOT NULL,
    last_progress timestamptz NOT NULL,
    reason text,
    total_bytes_given_back bigint NOT NULL DEFAULT 0,
    bytes_remaining bigint
);

CREATE TABLE synapse_prune.runs (
    task text,
    id bigint,
    driver text NOT NULL,
    started_at timestamptz NOT NULL,
    elapsed interval NOT NULL,
    status text NOT NULL,
    rows_removed bigint NOT NULL,
    detail text NOT NULL,
    reason text,
    bytes_given_back bigint, -- NULL if a release that did not count them wrote the row
    PRIMARY KEY (task, id)
);

-- tasks takes an array or a text. Two routines of one name would make every GRANT spell out the arguments.
CREATE FUNCTION prune_now(
    tasks anycompatible DEFAULT NULL::text[], dry_run boolean DEFAULT false, offline boolean DEFAULT false,
    budget interval DEFAULT NULL, room text DEFAULT NULL)
RETURNS TABLE (task text, status text, rows_removed bigint, remaining bigint, elapsed interval, detail text)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_now_wrapper';
COMMENT ON FUNCTION prune_now IS 'Prunes for a few seconds, in the caller''s transaction; returns a row per task';

CREATE PROCEDURE prune_all(
    tasks anycompatible DEFAULT NULL::text[], offline boolean DEFAULT false, room text DEFAULT NULL,
    budget interval DEFAULT NULL, wait boolean DEFAULT false)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_all_wrapper';
COMMENT ON PROCEDURE prune_all IS 'Prunes the whole backlog, with a commit per batch and progress notices';

CREATE FUNCTION synapse_prune.task_status()
RETURNS TABLE (
    task text, status text, detail text, last_run timestamptz, next_run timestamptz, rows_removed bigint,
    remaining bigint, waits_until timestamptz, total_rows_removed bigint, last_progress timestamptz)
LANGUAGE c AS 'MODULE_PATHNAME', 'task_status_wrapper';
COMMENT ON FUNCTION synapse_prune.task_status IS 'The rows of prune_status';

CREATE VIEW prune_status AS
SELECT s.*, (SELECT reason FROM synapse_prune.last_runs r WHERE (r.task, r.status, r.detail) = (s.task, s.status, s.detail))
FROM synapse_prune.task_status() s;
COMMENT ON VIEW prune_status IS 'A row per task: what happened last, what it waits for, and when it runs next';

CREATE VIEW prune_history AS
SELECT task, status, detail, started_at, elapsed, rows_removed, driver, reason, bytes_given_back
FROM synapse_prune.runs ORDER BY started_at DESC;
COMMENT ON VIEW prune_history IS 'The last 200 runs of each task, leaving out the worker''s idle rounds';

CREATE FUNCTION prune_worker_start() RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME', 'prune_worker_start_wrapper';
COMMENT ON FUNCTION prune_worker_start IS 'Runs the background worker until the server restarts; false if it runs already';
-- It serves every database of the cluster, so it is not for the owner of one.
REVOKE ALL ON FUNCTION prune_worker_start FROM PUBLIC;

CREATE FUNCTION synapse_prune.wake_worker() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'wake_worker_wrapper';
COMMENT ON FUNCTION synapse_prune.wake_worker IS 'Has the background worker start a round once this transaction commits';
SELECT synapse_prune.wake_worker();

REVOKE ALL ON ROUTINE prune_now, prune_all, synapse_prune.task_status, synapse_prune.wake_worker FROM PUBLIC;
GRANT EXECUTE ON ROUTINE prune_now, prune_all, synapse_prune.task_status TO pg_database_owner WITH GRANT OPTION;
GRANT EXECUTE ON FUNCTION synapse_prune.task_status TO pg_monitor;
GRANT SELECT ON prune_status, prune_history TO pg_database_owner WITH GRANT OPTION;
GRANT SELECT ON prune_status, prune_history TO pg_monitor;

