-- A backup job breaks only on the day that it is needed, so say it now. PostgreSQL hides a script's notices.
DO $$
BEGIN
    RAISE WARNING 'restoring a dump of this database now needs a superuser for one step'
        USING DETAIL = 'The database''s owner may not create the extension synapse_prune.',
              HINT = 'Restore as a superuser. Or let one run CREATE EXTENSION synapse_prune in the empty database, '
                     'and then use pg_restore --no-comments.';
END
$$;
