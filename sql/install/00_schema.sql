\echo Use "CREATE EXTENSION synapse_prune" to load this file. \quit

-- Private tables and helpers. Each table has a primary key, so that it works under a FOR ALL TABLES publication.
CREATE SCHEMA synapse_prune;
COMMENT ON SCHEMA synapse_prune IS 'Private tables of the extension synapse_prune';
REVOKE ALL ON SCHEMA synapse_prune FROM PUBLIC;
-- pg_dump by the database's owner reads the tables that are dumped.
GRANT USAGE ON SCHEMA synapse_prune TO pg_database_owner;

