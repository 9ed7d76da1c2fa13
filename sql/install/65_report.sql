CREATE FUNCTION prune_plan(budget interval DEFAULT '15 seconds')
RETURNS TABLE (step text, bytes bigint, size text, takes interval, note text)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_plan_wrapper';
COMMENT ON FUNCTION prune_plan IS 'What each step would give back, how long it would take, and what is off; writes nothing';

CREATE FUNCTION prune_report(budget interval DEFAULT '5 seconds')
RETURNS TABLE (
    relation text, total_bytes bigint, table_bytes bigint, index_bytes bigint, live_rows bigint, dead_bytes bigint,
    task text, prunable_rows bigint, prunable_bytes bigint, compressible_bytes bigint, detail text)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_report_wrapper';
COMMENT ON FUNCTION prune_report IS 'Where the bytes are by table, largest first, and what could be freed';

CREATE FUNCTION prune_rooms(max_rooms integer DEFAULT 1000, budget interval DEFAULT '5 seconds')
RETURNS TABLE (
    room_id text, name text, no_local_users boolean, total_bytes bigint, state_bytes bigint, state_rows bigint,
    events bigint, prunable_rows bigint, prunable_bytes bigint, compressible_bytes bigint, abandoned_since timestamptz,
    oldest_event timestamptz, members bigint, servers bigint, remote_history_bytes bigint)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_rooms_wrapper';
COMMENT ON FUNCTION prune_rooms IS 'Where the bytes are by room, largest first, and what could be freed';

REVOKE ALL ON ROUTINE prune_plan, prune_report, prune_rooms FROM PUBLIC;
GRANT EXECUTE ON ROUTINE prune_plan, prune_report, prune_rooms TO pg_database_owner WITH GRANT OPTION;

CREATE FUNCTION prune_explain(budget interval DEFAULT '10 seconds')
RETURNS TABLE (kind text, subject text, bytes bigint, size text, bytes_per_day bigint, advice text)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_explain_wrapper';
COMMENT ON FUNCTION prune_explain IS 'Why the database is as large as it is, largest first, with advice; writes nothing';
REVOKE ALL ON FUNCTION prune_explain FROM PUBLIC;
GRANT EXECUTE ON FUNCTION prune_explain TO pg_database_owner WITH GRANT OPTION;

CREATE TABLE synapse_prune.sizes (
    -- In UTC.
    day date,
    kind text,
    subject text,
    bytes bigint NOT NULL,
    -- All that the tasks had given back to the file system by then.
    given_back bigint NOT NULL,
    PRIMARY KEY (day, kind, subject)
);

CREATE VIEW prune_growth AS
SELECT day, kind, subject, bytes FROM synapse_prune.sizes ORDER BY day DESC, kind, bytes DESC;
COMMENT ON VIEW prune_growth IS 'Daily sizes of the database, its free space, and its largest tables and rooms';
GRANT SELECT ON prune_growth TO pg_database_owner WITH GRANT OPTION;
GRANT SELECT ON prune_growth TO pg_monitor;

