-- A backup job breaks only on the day that it is needed, so say it now. PostgreSQL hides a script's notices.
DO $$
BEGIN
    RAISE WARNING 'restoring a dump of this database now needs a superuser for one step'
        USING DETAIL = 'synapse_prune is installed. A restore must create it again, which only a superuser can.',
              HINT = 'Restore as a superuser. For pg_restore as the database''s owner, see docs/upgrading.md.';
END
$$;
