
-- The publications that were handed over. The id is ours, since a publication's OID survives no dump or pg_upgrade.
CREATE TABLE synapse_prune.publications (
    id bigint PRIMARY KEY,
    name text COLLATE "C" NOT NULL,
    narrow_columns boolean NOT NULL,
    max_filters integer NOT NULL, -- 0 publishes no filters
    restored_by text COLLATE "C" -- see stamp_restored_row
);

CREATE TABLE synapse_prune.shapes (
    publication bigint,
    shape_id text COLLATE "C",
    relation regclass, -- a dump writes it as a name; NULL once the task has seen the table gone
    table_name text NOT NULL, -- when the shape was added
    columns text[] COLLATE "C", -- with those that the filter reads; NULL means all
    filter text, -- as given, and only ever shown
    terms text[] COLLATE "C", -- the alternatives that it ORs, in canonical form; NULL means every row
    hazard text, -- why the filter cannot be published
    expires_at timestamptz,
    restored_by text COLLATE "C",
    PRIMARY KEY (publication, shape_id)
);
CREATE INDEX shapes_by_table ON synapse_prune.shapes (publication, relation);
CREATE INDEX shapes_by_expiry ON synapse_prune.shapes (publication, expires_at) WHERE expires_at IS NOT NULL;

GRANT SELECT, INSERT ON synapse_prune.publications, synapse_prune.shapes TO pg_database_owner;

-- A restore needs INSERT, which gets past the checks of our functions. So such a row carries the name of the role that
-- wrote it, and counts only while that role has the rights of the publication's owner.
CREATE FUNCTION synapse_prune.stamp_restored_row() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$ BEGIN NEW.restored_by := current_user; RETURN NEW; END $$;
COMMENT ON FUNCTION synapse_prune.stamp_restored_row IS 'Records who wrote a row without going through the functions';
CREATE TRIGGER stamp BEFORE INSERT ON synapse_prune.publications FOR EACH ROW
WHEN (NOT pg_catalog.has_table_privilege('synapse_prune.publications'::regclass, 'TRIGGER'))
EXECUTE FUNCTION synapse_prune.stamp_restored_row();
CREATE TRIGGER stamp BEFORE INSERT ON synapse_prune.shapes FOR EACH ROW
WHEN (NOT pg_catalog.has_table_privilege('synapse_prune.shapes'::regclass, 'TRIGGER'))
EXECUTE FUNCTION synapse_prune.stamp_restored_row();

-- Tells a renamed publication from a new one of the old name. Without a row of this cluster, the name counts.
CREATE TABLE synapse_prune.publication_oids (
    publication bigint PRIMARY KEY,
    oid oid NOT NULL,
    cluster bigint NOT NULL -- the system identifier, which pg_upgrade changes
);

-- Tables of which more is published than their shapes use.
CREATE TABLE synapse_prune.lingering_tables (
    publication bigint,
    relation oid,
    since timestamptz NOT NULL,
    is_unused boolean NOT NULL,
    PRIMARY KEY (publication, relation)
);

-- Tables of which less was published than their shapes use.
CREATE TABLE synapse_prune.publication_gaps (
    publication bigint,
    relation oid,
    closed_at timestamptz NOT NULL,
    PRIMARY KEY (publication, relation)
);

CREATE FUNCTION prune_publication_manage(
    publication text, columns boolean DEFAULT false, filters boolean DEFAULT false, max_filters integer DEFAULT 32)
RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'prune_publication_manage_wrapper';
COMMENT ON FUNCTION prune_publication_manage IS
    'Hands a publication over, or sets its options; returns how many of its tables will go unless they get a shape';

CREATE FUNCTION prune_publication_unmanage(publication text)
RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'prune_publication_unmanage_wrapper';
COMMENT ON FUNCTION prune_publication_unmanage IS
    'Takes a publication back as it stands; returns how many shapes are forgotten';

CREATE FUNCTION prune_shape_add(
    publication text, shape_id text, relation regclass, columns text[] DEFAULT NULL, filter text DEFAULT NULL,
    expires_in interval DEFAULT NULL)
RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME', 'prune_shape_add_wrapper';
COMMENT ON FUNCTION prune_shape_add IS
    'Adds, replaces or renews a shape; true if that widened the publication. Commit at once: writers may be waiting';

CREATE FUNCTION prune_shape_remove(publication text, shape_id text)
RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME', 'prune_shape_remove_wrapper';
COMMENT ON FUNCTION prune_shape_remove IS 'Removes a shape; false if there was none';

CREATE FUNCTION prune_shapes_sync(publication text, shapes jsonb)
RETURNS TABLE (added bigint, removed bigint, tables_widened bigint)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_shapes_sync_wrapper';
COMMENT ON FUNCTION prune_shapes_sync IS
    'Replaces all the shapes of a publication with those of a JSON array. Commit at once: writers may be waiting';

CREATE FUNCTION synapse_prune.published_tables()
RETURNS TABLE (
    publication text, relation regclass, table_name text, shapes bigint, state text, columns text[], filter text,
    shrinks_at timestamptz, gap_closed_at timestamptz, detail text)
LANGUAGE c AS 'MODULE_PATHNAME', 'published_tables_wrapper';
COMMENT ON FUNCTION synapse_prune.published_tables IS 'The rows of prune_publications';

CREATE VIEW prune_publications AS SELECT * FROM synapse_prune.published_tables();
COMMENT ON VIEW prune_publications IS
    'Each table of a managed publication: its shapes, what is published and why, and what is about to go';

CREATE VIEW prune_shapes AS
SELECT coalesce(p.pubname::text, m.name) AS publication, s.shape_id, c.oid::regclass AS relation,
       CASE WHEN c.oid IS NULL THEN s.table_name
            ELSE pg_catalog.format('%s.%I', c.relnamespace::regnamespace, c.relname) END AS table_name,
       CASE WHEN c.oid IS NULL THEN 'lost' WHEN s.expires_at <= pg_catalog.statement_timestamp() THEN 'expired'
            ELSE 'live' END AS state,
       s.columns, s.filter, s.expires_at, 'The filter ' || s.hazard || '.' AS detail
FROM synapse_prune.shapes s
JOIN synapse_prune.publications m ON m.id = s.publication
LEFT JOIN pg_catalog.pg_class c ON c.oid = s.relation
LEFT JOIN synapse_prune.publication_oids o ON o.publication = m.id
    AND o.cluster = (SELECT system_identifier FROM pg_catalog.pg_control_system())
LEFT JOIN pg_catalog.pg_publication p ON p.oid = o.oid;
COMMENT ON VIEW prune_shapes IS 'Each shape, and whether it is live, expired, or lost with its table';

REVOKE ALL ON FUNCTION prune_publication_manage, prune_publication_unmanage, prune_shape_add, prune_shape_remove,
    prune_shapes_sync, synapse_prune.published_tables, synapse_prune.stamp_restored_row FROM PUBLIC;
GRANT EXECUTE ON FUNCTION prune_publication_manage, prune_publication_unmanage, prune_shape_add, prune_shape_remove,
    prune_shapes_sync, synapse_prune.published_tables TO pg_database_owner WITH GRANT OPTION;
GRANT EXECUTE ON FUNCTION synapse_prune.published_tables TO pg_monitor;
GRANT SELECT ON prune_publications, prune_shapes TO pg_database_owner WITH GRANT OPTION;
GRANT SELECT ON prune_publications, prune_shapes TO pg_monitor;
