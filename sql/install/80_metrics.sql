CREATE FUNCTION prune_metrics() RETURNS text LANGUAGE c AS 'MODULE_PATHNAME', 'prune_metrics_wrapper';
COMMENT ON FUNCTION prune_metrics IS 'The state of the tasks, the worker and the streams, in Prometheus''s text format';
REVOKE ALL ON FUNCTION prune_metrics FROM PUBLIC;
GRANT EXECUTE ON FUNCTION prune_metrics TO pg_database_owner WITH GRANT OPTION;
GRANT EXECUTE ON FUNCTION prune_metrics TO pg_monitor;

CREATE FUNCTION synapse_prune.metric_samples() RETURNS TABLE (name text, type text, help text, labels jsonb, value float8)
LANGUAGE c AS 'MODULE_PATHNAME', 'metric_samples_wrapper';
COMMENT ON FUNCTION synapse_prune.metric_samples IS 'The rows of prune_metric_samples';
REVOKE ALL ON FUNCTION synapse_prune.metric_samples FROM PUBLIC;
GRANT EXECUTE ON FUNCTION synapse_prune.metric_samples TO pg_database_owner WITH GRANT OPTION;
GRANT EXECUTE ON FUNCTION synapse_prune.metric_samples TO pg_monitor;

CREATE VIEW prune_metric_samples AS SELECT * FROM synapse_prune.metric_samples();
COMMENT ON VIEW prune_metric_samples IS 'What prune_metrics() prints, as rows';
GRANT SELECT ON prune_metric_samples TO pg_database_owner WITH GRANT OPTION;
GRANT SELECT ON prune_metric_samples TO pg_monitor;

