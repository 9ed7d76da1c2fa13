CREATE FUNCTION prune_metrics() RETURNS text LANGUAGE c AS 'MODULE_PATHNAME', 'prune_metrics_wrapper';
COMMENT ON FUNCTION prune_metrics IS 'The state of the tasks, the worker and the streams, in Prometheus''s text format';
REVOKE ALL ON FUNCTION prune_metrics FROM PUBLIC;
GRANT EXECUTE ON FUNCTION prune_metrics TO pg_database_owner WITH GRANT OPTION;
GRANT EXECUTE ON FUNCTION prune_metrics TO pg_monitor;

