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
    events bigint, prunable_rows bigint, prunable_bytes bigint, compressible_bytes bigint, abandoned_since timestamptz)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_rooms_wrapper';
COMMENT ON FUNCTION prune_rooms IS 'Where the bytes are by room, largest first, and what could be freed';

REVOKE ALL ON ROUTINE prune_plan, prune_report, prune_rooms FROM PUBLIC;
GRANT EXECUTE ON ROUTINE prune_plan, prune_report, prune_rooms TO pg_database_owner WITH GRANT OPTION;

