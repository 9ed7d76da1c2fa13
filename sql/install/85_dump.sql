
-- What a dump has of ours: holds with the record of what was pruned, and managed publications with their shapes.
-- All else is about this copy of the database.
--
-- pg_dump reads this table, which stays empty, together with rows_to_dump(), and a restore's rows go on to their own
-- tables. Where the extension is missing, psql reads those rows as SQL, so each begins as a comment does.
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

-- Does what pg_extension_config_dump() does in a script, but only while there is something to dump: even an empty
-- table would add errors to a restore without the extension.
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

