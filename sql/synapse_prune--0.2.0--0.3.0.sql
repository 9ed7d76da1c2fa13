\echo Use "ALTER EXTENSION synapse_prune UPDATE" to load this file. \quit

-- The argument tasks takes a text too. An argument cannot change its type, so new routines take over the grants.
ALTER FUNCTION prune_now RENAME TO prune_now_0_2;
ALTER PROCEDURE prune_all RENAME TO prune_all_0_2;
CREATE FUNCTION prune_now(
    tasks anycompatible DEFAULT NULL::text[], dry_run boolean DEFAULT false, offline boolean DEFAULT false,
    budget interval DEFAULT NULL, room text DEFAULT NULL)
RETURNS TABLE (task text, status text, rows_removed bigint, remaining bigint, elapsed interval, detail text)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_now_wrapper';
COMMENT ON FUNCTION prune_now IS 'Prunes for a few seconds, in the caller''s transaction; returns a row per task';
CREATE PROCEDURE prune_all(
    tasks anycompatible DEFAULT NULL::text[], offline boolean DEFAULT false, room text DEFAULT NULL,
    budget interval DEFAULT NULL)
LANGUAGE c AS 'MODULE_PATHNAME', 'prune_all_0_2_wrapper';
COMMENT ON PROCEDURE prune_all IS 'Prunes the whole backlog, with a commit per batch and progress notices';
REVOKE ALL ON ROUTINE prune_now, prune_all FROM PUBLIC;
DO $$
DECLARE
    item record;
BEGIN
    FOR item IN SELECT pg_catalog.left(proname::text, -4) AS name, grantee, is_grantable
                FROM pg_catalog.pg_proc, pg_catalog.aclexplode(proacl)
                WHERE oid IN ('prune_now_0_2'::regproc, 'prune_all_0_2'::regproc) LOOP
        EXECUTE pg_catalog.format('GRANT EXECUTE ON ROUTINE %I TO %s %s', item.name,
                                  CASE item.grantee WHEN 0 THEN 'PUBLIC' ELSE item.grantee::regrole::text END,
                                  CASE WHEN item.is_grantable THEN 'WITH GRANT OPTION' END);
    END LOOP;
END $$;
DROP ROUTINE prune_now_0_2, prune_all_0_2;

-- Pins take the place of leases, and the quarantine notes what its groups depend on.
ALTER TABLE synapse_prune.ledger DROP lease_ms, ADD handshakes bigint, ADD pins_have_dates boolean;
ALTER TABLE synapse_prune.quarantine ADD rooms text[], ADD parents bytea;
CREATE FUNCTION synapse_prune.pin_marked_groups() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'pin_marked_groups_wrapper';
SELECT synapse_prune.pin_marked_groups();
DROP FUNCTION synapse_prune.pin_marked_groups;

SELECT synapse_prune.wake_worker();
