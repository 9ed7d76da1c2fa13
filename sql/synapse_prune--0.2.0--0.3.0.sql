\echo Use "ALTER EXTENSION synapse_prune UPDATE" to load this file. \quit

-- A routine cannot change its arguments or columns, so new ones take over the grants.
ALTER FUNCTION prune_now RENAME TO prune_now_old;
ALTER PROCEDURE prune_all RENAME TO prune_all_old;
ALTER FUNCTION prune_rooms RENAME TO prune_rooms_old;
CREATE FUNCTION prune_rooms(max_rooms integer DEFAULT 1000, budget interval DEFAULT '5 seconds')
RETURNS TABLE (
    room_id text, name text, no_local_users boolean, total_bytes bigint, state_bytes bigint, state_rows bigint,
    events bigint, prunable_rows bigint, prunable_bytes bigint, compressible_bytes bigint, abandoned_since timestamptz,
    oldest_event timestamptz, members bigint, servers bigint, remote_history_bytes bigint)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_rooms_wrapper';
COMMENT ON FUNCTION prune_rooms IS 'Where the bytes are by room, largest first, and what could be freed';
CREATE FUNCTION prune_now(
    tasks anycompatible DEFAULT NULL::text[], dry_run boolean DEFAULT false, offline boolean DEFAULT false,
    budget interval DEFAULT NULL, room text DEFAULT NULL)
RETURNS TABLE (task text, status text, rows_removed bigint, remaining bigint, elapsed interval, detail text)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_now_wrapper';
COMMENT ON FUNCTION prune_now IS 'Prunes for a few seconds, in the caller''s transaction; returns a row per task';
CREATE PROCEDURE prune_all(
    tasks anycompatible DEFAULT NULL::text[], offline boolean DEFAULT false, room text DEFAULT NULL,
    budget interval DEFAULT NULL, wait boolean DEFAULT false)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_all_wrapper';
COMMENT ON PROCEDURE prune_all IS 'Prunes the whole backlog, with a commit per batch and progress notices';
REVOKE ALL ON ROUTINE prune_now, prune_all, prune_rooms FROM PUBLIC;
DO $$
DECLARE
    item record;
BEGIN
    FOR item IN SELECT pg_catalog.left(proname::text, -4) AS name, grantee, is_grantable
                FROM pg_catalog.pg_proc, pg_catalog.aclexplode(proacl)
                WHERE oid IN ('prune_now_old'::regproc, 'prune_all_old'::regproc, 'prune_rooms_old'::regproc) LOOP
        EXECUTE pg_catalog.format('GRANT EXECUTE ON ROUTINE %I TO %s %s', item.name,
                                  CASE item.grantee WHEN 0 THEN 'PUBLIC' ELSE item.grantee::regrole::text END,
                                  CASE WHEN item.is_grantable THEN 'WITH GRANT OPTION' END);
    END LOOP;
END $$;
DROP ROUTINE prune_now_old, prune_all_old, prune_rooms_old;

-- Pins take the place of leases, and the quarantine notes what its groups depend on.
ALTER TABLE synapse_prune.ledger DROP lease_ms, ADD handshakes bigint, ADD pins_have_dates boolean;
ALTER TABLE synapse_prune.quarantine ADD rooms text[], ADD parents bytea;
-- A place that 0.1.0 saved has other names for two fields, and no release before this one has the last.
UPDATE synapse_prune.cycles
SET state = (replace(replace(state::text, '"frontier":', '"searched_through":'),
                     '"above_ceiling":', '"newer_than_used":')::jsonb || '{"awaited": {}}')::json;
CREATE FUNCTION synapse_prune.pin_marked_groups() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'pin_marked_groups_wrapper';
SELECT synapse_prune.pin_marked_groups();
DROP FUNCTION synapse_prune.pin_marked_groups;

-- Disk space. What an interrupted REINDEX CONCURRENTLY of 0.2.0 has left is marked as a copy of ours is now.

INSERT INTO pg_catalog.pg_depend (classid, objid, objsubid, refclassid, refobjid, refobjsubid, deptype)
SELECT DISTINCT c.tableoid, c.oid, 0, e.tableoid, e.oid, 0, 'x'::"char"
FROM synapse_prune.rebuilds r
JOIN pg_catalog.pg_index i ON i.indrelid = r.table_id
JOIN pg_catalog.pg_class c ON c.oid = i.indexrelid
JOIN pg_catalog.pg_extension e ON e.extname = 'synapse_prune'
LEFT JOIN pg_catalog.pg_class o ON o.oid = r.index_id
WHERE c.oid = r.index_id AND c.relname ~ '_ccold[0-9]*$'
   OR c.oid <> ALL (r.earlier_indexes) AND c.relname ~ '_ccnew[0-9]*$'
      AND coalesce(starts_with(o.relname, regexp_replace(c.relname, '_ccnew[0-9]*$', '')), NOT i.indisvalid);
DROP TABLE synapse_prune.rebuilds;

CREATE TABLE synapse_prune.vain_tries (
    relation oid PRIMARY KEY,
    size bigint NOT NULL,
    tries integer NOT NULL,
    tried_at timestamptz NOT NULL
);

CREATE TABLE synapse_prune.rewrites (
    last_filenode oid PRIMARY KEY
);

-- Dumps.

UPDATE pg_catalog.pg_extension SET extconfig = NULL, extcondition = NULL WHERE extname = 'synapse_prune';
REVOKE USAGE ON SCHEMA synapse_prune FROM pg_database_owner;
GRANT USAGE ON SCHEMA synapse_prune TO PUBLIC;
REVOKE SELECT ON synapse_prune.publication_oids FROM pg_database_owner;

CREATE TABLE synapse_prune.dump (
    line_start text,
    table_name text,
    content jsonb,
    PRIMARY KEY (table_name, content),
    CONSTRAINT restore_needs_triggers CHECK (false)
);

CREATE FUNCTION synapse_prune.rows_to_dump() RETURNS SETOF synapse_prune.dump
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
    WITH caller(name) AS (SELECT coalesce(nullif(current_setting('role'), 'none'), session_user)),
    -- Any role may call this, and learns only about tables that it can read.
    readable AS (SELECT c.oid FROM pg_class c, caller
                 WHERE has_table_privilege(name, c.oid, 'SELECT') OR pg_has_role(name, 'pg_database_owner', 'USAGE')),
    may_read_streams AS (SELECT bool_and(oid IN (TABLE readable)) FROM pg_class
                         WHERE relname = 'stream_positions' AND relpersistence = 'p'),
    dumped(table_name, content) AS (
        SELECT 'stream_holds', to_jsonb(h) FROM synapse_prune.stream_holds h
        WHERE (TABLE may_read_streams)
      UNION ALL
        SELECT 'stream_losses', to_jsonb(l) FROM synapse_prune.stream_losses l
        WHERE (TABLE may_read_streams)
      UNION ALL
        -- A dump goes by names, so it leaves out a name that no longer stands for the publication that was handed over.
        SELECT 'publications', to_jsonb(m) FROM synapse_prune.publications m
        WHERE NOT EXISTS (SELECT FROM synapse_prune.publication_oids o, pg_control_system()
                          WHERE o.publication = m.id AND o.cluster = system_identifier
                            AND NOT EXISTS (SELECT FROM pg_publication p WHERE p.oid = o.oid AND p.pubname = m.name))
      UNION ALL
        -- The OID of a dropped table would be restored as a number, and could then be another table's.
        SELECT 'shapes', to_jsonb(s) FROM synapse_prune.shapes s, caller
        WHERE relation IN (TABLE readable)
           OR relation IS NULL AND pg_has_role(name, 'pg_database_owner', 'USAGE'))
    SELECT '--', table_name, content FROM dumped
$$;
COMMENT ON FUNCTION synapse_prune.rows_to_dump IS 'The rows that pg_dump writes for the extension';

CREATE FUNCTION synapse_prune.restore_row() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    -- A shape whose table was left out of the dump comes back as lost.
    IF NEW.table_name = 'shapes' AND to_regclass(NEW.content ->> 'relation') IS NULL THEN
        NEW.content := NEW.content - 'relation';
    END IF;
    EXECUTE format('INSERT INTO synapse_prune.%1$I SELECT * FROM jsonb_populate_record(NULL::synapse_prune.%1$I, $1)',
                   NEW.table_name) USING NEW.content;
    RETURN NULL;
END
$$;
COMMENT ON FUNCTION synapse_prune.restore_row IS 'Puts a row of a dump into its table, with the restoring role''s rights';
CREATE TRIGGER restore BEFORE INSERT ON synapse_prune.dump FOR EACH ROW EXECUTE FUNCTION synapse_prune.restore_row();
ALTER TABLE synapse_prune.dump ENABLE ALWAYS TRIGGER restore;

CREATE FUNCTION synapse_prune.choose_whether_to_dump() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    sees_latest boolean := current_setting('transaction_isolation') = 'read committed';
BEGIN
    IF EXISTS (SELECT FROM synapse_prune.stream_holds) OR EXISTS (SELECT FROM synapse_prune.publications) THEN
        UPDATE pg_extension SET extconfig = ARRAY['synapse_prune.dump'::regclass::oid],
                                extcondition = ARRAY['UNION ALL SELECT * FROM synapse_prune.rows_to_dump()']
        WHERE extname = 'synapse_prune' AND (extconfig IS NULL OR NOT sees_latest);
    ELSIF sees_latest AND EXISTS (SELECT FROM pg_extension WHERE extname = 'synapse_prune' AND extconfig IS NOT NULL) THEN
        BEGIN
            -- Somebody who is adding a row right now relies on the table being dumped.
            LOCK synapse_prune.stream_holds, synapse_prune.publications IN SHARE MODE NOWAIT;
            UPDATE pg_extension SET extconfig = NULL, extcondition = NULL
            WHERE extname = 'synapse_prune' AND NOT EXISTS (SELECT FROM synapse_prune.stream_holds)
              AND NOT EXISTS (SELECT FROM synapse_prune.publications);
        EXCEPTION WHEN lock_not_available THEN
        END;
    END IF;
    RETURN NULL;
END
$$;
COMMENT ON FUNCTION synapse_prune.choose_whether_to_dump IS
    'Has pg_dump write rows of the extension only while there are holds or managed publications';
-- The cluster's first role stays a superuser, even if the extension's creator does not.
DO $$ BEGIN
    EXECUTE pg_catalog.format('ALTER FUNCTION synapse_prune.choose_whether_to_dump OWNER TO %s', 10::regrole);
END $$;
CREATE TRIGGER dump AFTER INSERT OR DELETE ON synapse_prune.stream_holds
EXECUTE FUNCTION synapse_prune.choose_whether_to_dump();
CREATE TRIGGER dump AFTER INSERT OR DELETE ON synapse_prune.publications
EXECUTE FUNCTION synapse_prune.choose_whether_to_dump();
ALTER TABLE synapse_prune.stream_holds ENABLE ALWAYS TRIGGER dump;
ALTER TABLE synapse_prune.publications ENABLE ALWAYS TRIGGER dump;

REVOKE ALL ON FUNCTION synapse_prune.restore_row, synapse_prune.choose_whether_to_dump FROM PUBLIC;
GRANT SELECT ON synapse_prune.dump TO PUBLIC;
GRANT INSERT ON synapse_prune.dump TO pg_database_owner;

ALTER TABLE synapse_prune.compress_rooms ADD had_long_chain boolean NOT NULL DEFAULT false;

ALTER TABLE synapse_prune.room_purges DROP CONSTRAINT room_purges_status_check,
    ADD CHECK (status IN ('requested', 'withdrawn', 'failed', 'purged', 'harmed')),
    ADD task text NOT NULL DEFAULT 'abandoned_rooms', ADD below_depth bigint, ADD gaps text[] NOT NULL DEFAULT '{}',
    ADD spared_event bigint;
DROP INDEX synapse_prune.room_purges_status;
CREATE INDEX room_purges_status ON synapse_prune.room_purges (status, requested_at);
CREATE OR REPLACE VIEW prune_purged_rooms AS
SELECT room_id, name, status, requested_at, events, bytes, error, task, below_depth
FROM synapse_prune.room_purges ORDER BY requested_at DESC;
COMMENT ON VIEW prune_purged_rooms IS 'Each purge of a room or of its history that Synapse has been asked for';

-- Proof, growth and metrics.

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

-- Fires the trigger that chooses whether to dump.
DELETE FROM synapse_prune.stream_holds WHERE expires_at < now();

SELECT synapse_prune.wake_worker();
