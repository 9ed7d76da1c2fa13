-- An ordinal is an id counted in its stream's direction: the same as the id, but negated in the stream backfill.

CREATE TABLE synapse_prune.stream_samples (
    stream text,
    observed_at timestamptz,
    ordinal bigint NOT NULL,
    PRIMARY KEY (stream, observed_at)
);

CREATE TABLE synapse_prune.stream_writers (
    stream text,
    writer text,
    position bigint NOT NULL,
    observed_at timestamptz NOT NULL,
    PRIMARY KEY (stream, writer)
);

CREATE TABLE synapse_prune.stream_bookmarks (
    stream text,
    relation text,
    passed bigint NOT NULL,
    carried bigint[] NOT NULL,
    undated_to bigint NOT NULL,
    began_at timestamptz NOT NULL,
    began_head bigint NOT NULL,
    PRIMARY KEY (stream, relation)
);

-- The highest ordinal removed. The writer '' stands for any: Synapse removed those rows itself.
CREATE TABLE synapse_prune.stream_losses (
    stream text,
    writer text,
    relation text,
    ordinal bigint NOT NULL CHECK (ordinal >= 0),
    PRIMARY KEY (stream, writer, relation)
);

CREATE TABLE synapse_prune.stream_holds (
    name text CHECK (octet_length(name) <= 200),
    stream text,
    stream_id bigint NOT NULL,
    expires_at timestamptz NOT NULL CHECK (isfinite(expires_at)),
    PRIMARY KEY (name, stream)
);

-- For a restore.
GRANT SELECT, INSERT ON synapse_prune.stream_holds, synapse_prune.stream_losses TO pg_database_owner;

CREATE FUNCTION prune_wait_for(stream text, writer text, stream_id bigint, timeout interval DEFAULT '30 seconds')
RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME', 'prune_wait_for_wrapper';
COMMENT ON FUNCTION prune_wait_for IS 'Waits until a writer has committed up to a position; false if the time runs out';

CREATE FUNCTION prune_has_gap(stream text, writer text, stream_id bigint)
RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME', 'prune_has_gap_wrapper';
COMMENT ON FUNCTION prune_has_gap IS 'Whether a reader at this position has lost rows of this writer to pruning';

CREATE FUNCTION prune_hold(name text, stream text, stream_id bigint, expires_in interval DEFAULT '1 day')
RETURNS timestamptz LANGUAGE c AS 'MODULE_PATHNAME', 'prune_hold_wrapper';
COMMENT ON FUNCTION prune_hold IS 'Keeps the rows of a stream after a position; returns when the hold expires';

CREATE FUNCTION prune_release(name text) RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME', 'prune_release_wrapper';
COMMENT ON FUNCTION prune_release IS 'Ends the holds of this name; false if there were none';

CREATE FUNCTION synapse_prune.stream_summary()
RETURNS TABLE (
    stream text, last_id bigint, ids_per_day bigint, pruned_up_to bigint, samples bigint, sampled_since timestamptz)
LANGUAGE c AS 'MODULE_PATHNAME', 'stream_summary_wrapper';
COMMENT ON FUNCTION synapse_prune.stream_summary IS 'The rows of prune_streams';

CREATE FUNCTION synapse_prune.stream_consumers()
RETURNS TABLE (consumer text, stream text, "position" bigint, behind bigint, reads text, limits_task text)
LANGUAGE c AS 'MODULE_PATHNAME', 'stream_consumers_wrapper';
COMMENT ON FUNCTION synapse_prune.stream_consumers IS 'The rows of prune_consumers';

CREATE FUNCTION synapse_prune.stream_tables()
RETURNS TABLE (
    table_name text, stream text, bytes bigint, estimated_rows bigint, policy text, task text, task_is_on boolean,
    reason text)
LANGUAGE c AS 'MODULE_PATHNAME', 'stream_tables_wrapper';
COMMENT ON FUNCTION synapse_prune.stream_tables IS 'The rows of prune_stream_tables';

CREATE VIEW prune_positions AS
SELECT stream, writer, position, observed_at,
       (SELECT CASE WHEN w.position < 0 THEN -max(ordinal) ELSE max(ordinal) END
        FROM synapse_prune.stream_losses l WHERE l.stream = w.stream AND l.writer IN (w.writer, '')) AS pruned_up_to
FROM synapse_prune.stream_writers w ORDER BY stream, writer;
COMMENT ON VIEW prune_positions IS 'Each writer''s position in each stream, and when it was first seen there';

CREATE VIEW prune_streams AS SELECT * FROM synapse_prune.stream_summary();
COMMENT ON VIEW prune_streams IS 'Each stream''s last id drawn, its rate of growth, and how far it has been pruned';

CREATE VIEW prune_consumers AS SELECT * FROM synapse_prune.stream_consumers();
COMMENT ON VIEW prune_consumers IS 'The readers that Synapse records in the database, and how many ids each is behind';

CREATE VIEW prune_stream_tables AS SELECT * FROM synapse_prune.stream_tables();
COMMENT ON VIEW prune_stream_tables IS 'Every stream table with its size, whether it is pruned, and why';

CREATE VIEW prune_holds AS
SELECT name, stream, stream_id, expires_at FROM synapse_prune.stream_holds WHERE expires_at > clock_timestamp();
COMMENT ON VIEW prune_holds IS 'The holds that have not expired';

REVOKE ALL ON FUNCTION prune_wait_for, prune_has_gap, prune_hold, prune_release, synapse_prune.stream_summary,
    synapse_prune.stream_consumers, synapse_prune.stream_tables FROM PUBLIC;
GRANT EXECUTE ON FUNCTION prune_wait_for, prune_has_gap, prune_hold, prune_release, synapse_prune.stream_summary,
    synapse_prune.stream_consumers, synapse_prune.stream_tables TO pg_database_owner WITH GRANT OPTION;
GRANT EXECUTE ON FUNCTION synapse_prune.stream_summary, synapse_prune.stream_consumers, synapse_prune.stream_tables
    TO pg_monitor;
GRANT SELECT ON prune_positions, prune_streams, prune_consumers, prune_stream_tables, prune_holds
    TO pg_database_owner WITH GRANT OPTION;
GRANT SELECT ON prune_positions, prune_streams, prune_consumers, prune_stream_tables, prune_holds TO pg_monitor;

