\echo Use "ALTER EXTENSION synapse_prune UPDATE" to load this file. \quit

ALTER TABLE synapse_prune.last_runs ADD reason text;
ALTER TABLE synapse_prune.runs ADD reason text;
CREATE OR REPLACE VIEW prune_status AS
SELECT s.*, (SELECT reason FROM synapse_prune.last_runs r WHERE (r.task, r.status, r.detail) = (s.task, s.status, s.detail))
FROM synapse_prune.task_status() s;
CREATE OR REPLACE VIEW prune_history AS
SELECT task, status, detail, started_at, elapsed, rows_removed, driver, reason
FROM synapse_prune.runs ORDER BY started_at DESC;

SELECT synapse_prune.wake_worker();
