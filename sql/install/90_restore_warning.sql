-- A restore is tried only on the day that it is needed, so say it now. PostgreSQL hides a script's notices.
DO $$
BEGIN
    RAISE WARNING 'a dump of this database now names synapse_prune, which only a superuser can create'
        USING DETAIL = 'A restore by another role reports that as an error, and brings back all of Synapse''s data.',
              HINT = 'If you run pg_restore with --exit-on-error or --single-transaction, see docs/upgrading.md.';
END
$$;
