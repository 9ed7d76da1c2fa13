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

SELECT synapse_prune.wake_worker();
