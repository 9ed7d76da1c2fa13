\echo Use "CREATE EXTENSION synapse_prune" to load this file. \quit

-- Private tables and helpers. Each table has a primary key, so that it works under a FOR ALL TABLES publication.
CREATE SCHEMA synapse_prune;
COMMENT ON SCHEMA synapse_prune IS 'Private tables of the extension synapse_prune';
REVOKE ALL ON SCHEMA synapse_prune FROM PUBLIC;
-- Any role may be the one that runs pg_dump.
GRANT USAGE ON SCHEMA synapse_prune TO PUBLIC;

