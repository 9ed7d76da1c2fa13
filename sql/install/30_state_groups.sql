-- None of these is dumped: after a restore the grace period starts again.

-- Chunks of state groups that were found dead.
CREATE TABLE synapse_prune.ledger (
    id bigint PRIMARY KEY,
    size integer NOT NULL,
    marked_at timestamptz, -- set at commit
    event_position bigint, -- events_stream_seq at marking; NULL if recorded offline, without marks
    cluster bigint NOT NULL, -- the system identifier, which pg_upgrade changes
    while_off boolean NOT NULL, -- marked by a call that named the task while the setting left it out
    groups bytea NOT NULL, -- a Roaring bitmap
    marks bigint[] NOT NULL, -- each mark's sequence_number, highest group first
    handshakes bigint, -- the count of Synapse's inserts into state_groups_persisting at marking
    pins_have_dates boolean -- that table had inserted_ts when we pinned them; NULL if a release without pins marked them
) WITH (toast_tuple_target = 256);
ALTER TABLE synapse_prune.ledger ALTER groups SET STORAGE EXTERNAL, ALTER marks SET STORAGE EXTERNAL;
CREATE INDEX ledger_unstamped ON synapse_prune.ledger (id) WHERE marked_at IS NULL;

-- Where the task stands, for each combination of the arguments offline and room.
CREATE TABLE synapse_prune.cycles (
    scope text PRIMARY KEY,
    state json NOT NULL
);

-- Removed state groups, a row for each batch.
CREATE TABLE synapse_prune.quarantine (
    id bigint PRIMARY KEY,
    removed_at timestamptz NOT NULL,
    checked_at timestamptz NOT NULL, -- when we last looked for references to its groups
    checked_writes bigint, -- the count of writes to event_to_state_groups then
    size integer NOT NULL,
    format smallint NOT NULL,
    groups bytea NOT NULL, -- a Roaring bitmap
    payload bytea NOT NULL,
    rooms text[], -- NULL in a row from before 0.3.0, until its next check
    parents bytea -- a Roaring bitmap of the parents that are not in this row
) WITH (toast_tuple_target = 256);
ALTER TABLE synapse_prune.quarantine ALTER groups SET STORAGE EXTERNAL, ALTER payload SET STORAGE EXTERNAL;

CREATE FUNCTION prune_undo(since timestamptz) RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'prune_undo_wrapper';
COMMENT ON FUNCTION prune_undo IS 'Brings back the state groups removed since this time; returns how many';
REVOKE ALL ON FUNCTION prune_undo FROM PUBLIC;
GRANT EXECUTE ON FUNCTION prune_undo TO pg_database_owner WITH GRANT OPTION;

