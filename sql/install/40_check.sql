CREATE FUNCTION prune_check(thorough boolean DEFAULT false)
RETURNS TABLE (name text, severity text, detail text, hint text)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_check_wrapper';
COMMENT ON FUNCTION prune_check IS 'Looks for damage, and for whatever keeps pruning from working; changes nothing';

CREATE FUNCTION prune_state_digest(room_id text, before timestamptz DEFAULT NULL) RETURNS text
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_state_digest_wrapper';
COMMENT ON FUNCTION prune_state_digest IS 'A checksum of the state at each of a room''s events, to compare before and after';

REVOKE ALL ON FUNCTION prune_check, prune_state_digest FROM PUBLIC;
GRANT EXECUTE ON FUNCTION prune_check, prune_state_digest TO pg_database_owner WITH GRANT OPTION;

