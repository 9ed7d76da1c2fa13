CREATE FUNCTION prune_check(thorough boolean DEFAULT false)
RETURNS TABLE (name text, severity text, detail text, hint text)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_check_wrapper';
COMMENT ON FUNCTION prune_check IS 'Looks for damage, and for whatever keeps pruning from working; changes nothing';

CREATE FUNCTION prune_state_digest(room_id text, before timestamptz DEFAULT NULL) RETURNS text
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_state_digest_wrapper';
COMMENT ON FUNCTION prune_state_digest IS 'A checksum of the state at each of a room''s events, to compare before and after';

REVOKE ALL ON FUNCTION prune_check, prune_state_digest FROM PUBLIC;
GRANT EXECUTE ON FUNCTION prune_check, prune_state_digest TO pg_database_owner WITH GRANT OPTION;

-- One row, once there is a baseline. Neither table is dumped.
CREATE TABLE synapse_prune.baseline (
    is_only boolean PRIMARY KEY DEFAULT true CHECK (is_only),
    began_at timestamptz NOT NULL,
    is_complete boolean NOT NULL DEFAULT false
);

CREATE TABLE synapse_prune.baseline_groups (
    room_id text,
    first_group bigint,
    groups bigint[] NOT NULL,
    checksums integer[] NOT NULL,
    PRIMARY KEY (room_id, first_group)
);

CREATE PROCEDURE prune_baseline() LANGUAGE c AS 'MODULE_PATHNAME', 'prune_baseline_wrapper';
COMMENT ON PROCEDURE prune_baseline IS 'Records the state of every room, for prune_verify()';

CREATE FUNCTION prune_verify() RETURNS TABLE (room_id text, status text, detail text)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_verify_wrapper';
COMMENT ON FUNCTION prune_verify IS 'Compares the state of every room with the baseline, those that differ first';

REVOKE ALL ON ROUTINE prune_baseline, prune_verify FROM PUBLIC;
GRANT EXECUTE ON ROUTINE prune_baseline, prune_verify TO pg_database_owner WITH GRANT OPTION;

