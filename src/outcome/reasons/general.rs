//! Reasons that any task can give.

reasons! {
    Refused no_synapse()
        "This database has no Synapse tables",
        "Connect to the database that homeserver.yaml names, and create the extension there.";
    Refused wrong_schema(schema)
        "Schema {schema} has no Synapse tables",
        "Correct synapse_prune.schema, or leave it empty.";
    Refused several_schemas(schemas)
        "Several schemas have Synapse tables: {schemas}",
        "Set synapse_prune.schema to the one that Synapse uses.";
    Refused lacks_rights(role, owner, object)
        "Role {role} lacks the rights of {owner}, who owns {object}",
        "Connect as {owner} or as a superuser.";
    Refused needs_update(library, installed)
        "The library is version {library}, but this database has version {installed} of the extension",
        "Restart PostgreSQL if the library is the older, then as a superuser run ALTER EXTENSION synapse_prune UPDATE.";
    Refused rejected_setting(name, advice)
        "PostgreSQL has rejected the setting {name}, so nothing is removed",
        "{advice}";
    Refused standby()
        "This server is a standby",
        "Prune on the primary. Here, dry_run => true works.";
    Refused read_only()
        "This transaction is read-only",
        "Use one that may write, or dry_run => true.";
    Refused isolation_level()
        "This transaction's isolation level is not READ COMMITTED, so it would not see Synapse's newest changes",
        "Use BEGIN ISOLATION LEVEL READ COMMITTED, or CALL prune_all().";
    Refused other_clients(count, clients)
        "offline => true needs this database to itself, but it has {count}: {clients}",
        "Stop Synapse and all its workers and close other sessions, or leave offline out. \
         Idle connections may belong to a pooler: in PgBouncer, SHOW SERVERS lists them by remote_pid, and RECONNECT closes them.";

    Refused unknown_schema(version, older)
        "Synapse's schema (version {version}) is not one that this task has been checked against",
        "Upgrade {older}, or add the task with a minus sign to synapse_prune.tasks. The other tasks go on.";
    Refused missing_table(table)
        "Table {table} is missing, or is not a plain table",
        "Let any restore finish, and start Synapse once so that it completes its schema.";
    Refused missing_index(table, columns)
        "Table {table} has no valid index on ({columns})",
        "Let any restore and Synapse's background updates finish; failing that, \
         CREATE INDEX CONCURRENTLY ON {table} ({columns}).";
    Refused foreign_owner(table, owner, expected, remedy)
        "Table {table} belongs to {owner}, but Synapse's other tables belong to {expected}",
        "{remedy}";
    Refused row_security(table)
        "Row-level security on {table} could hide rows",
        "Synapse uses none. Unless another role relies on it, run ALTER TABLE {table} DISABLE ROW LEVEL SECURITY.";
    Refused inheritance(table)
        "Other tables inherit from {table}",
        "Detach them with NO INHERIT; Synapse's own tables have no children.";
    Refused subscriber(table)
        "Table {table} is filled by a logical subscription, so it may lag behind Synapse",
        "Prune on the publisher, or drop the subscription once the move is complete.";
    Refused published_without_key(publication, table)
        "Publication {publication} includes {table}, which has no replica identity, so DELETE on it fails",
        "Take the table out of the publication, or run ALTER TABLE {table} REPLICA IDENTITY FULL.";

    Waiting being_dropped()
        "The extension is being dropped",
        "";
    Waiting other_runner()
        "This task is already being run by a prune_all(), the background worker, \
         or a prune_now() whose transaction is still open",
        "Let it finish.";
    Waiting rows_locked()
        "Another transaction holds locks on rows that are to be pruned",
        "The next run goes on from here.";
    Waiting table_locked(holder, table, mode)
        "{holder} holds or awaits a lock on {table} ({mode})",
        "The next run goes on from here.";
    Waiting low_disk_space(shortage, holders, remedy)
        "{shortage}",
        "{holders}{remedy}";
    Waiting cleanup_deferred(transactions)
        "The setting vacuum_defer_cleanup_age keeps vacuum from removing deleted rows for {transactions}",
        "Unless a standby relies on it, as a superuser run ALTER SYSTEM SET vacuum_defer_cleanup_age = 0; \
         then run SELECT pg_reload_conf().";
    Waiting outside_work_hours(until)
        "It is outside synapse_prune.work_hours; the worker goes on at {until}",
        "";
    Waiting standby_lags(standby, limit)
        "Standby \"{standby}\" is more than {limit} behind (synapse_prune.max_replica_lag)",
        "";

    Failed server_error(message, sqlstate, hint)
        "The last step was undone: {message} (SQLSTATE {sqlstate})",
        "{hint}";
    Failed disk_full(message)
        "The last step was undone: {message}",
        "Free some space; the next run goes on from the last commit.";
    Failed damaged_index(table, evidence)
        "An index of {table} is damaged: {evidence}",
        "Nothing more is removed until you run REINDEX TABLE CONCURRENTLY {table}. \
         Check the other indexes with pg_amcheck.";

    Waiting worker_not_preloaded()
        "The background worker is not preloaded, and has not been started",
        "As a superuser, SELECT prune_worker_start(). To have it start with the server, \
         add synapse_prune to shared_preload_libraries. Or CALL prune_all() regularly.";
    Waiting worker_on_standby()
        "This server is a standby, so the background worker is idle",
        "It starts work if this server is promoted.";
    Waiting worker_paused()
        "The background worker is paused",
        "Turn synapse_prune.enabled on where it was turned off, and reload.";
    Waiting worker_not_started(slots)
        "The background worker is not running, because no slot was free for it",
        "As a superuser, run ALTER SYSTEM SET max_worker_processes = {slots}; then restart PostgreSQL.";
    Waiting worker_elsewhere()
        "The background worker does not serve this database",
        "Add the database to synapse_prune.databases, or leave that empty. Templates are never served.";
    Waiting no_worker_slot(slots)
        "No background worker slot is free",
        "As a superuser, run ALTER SYSTEM SET max_worker_processes = {slots}; then restart PostgreSQL.";
    Waiting worker_crashed()
        "The background worker's last round ended early",
        "See the server's log.";
    Waiting worker_needs_update()
        "The background worker waits, because the library and the extension differ in version",
        "As a superuser, run ALTER EXTENSION synapse_prune UPDATE.";
    Refused read_only_database()
        "The background worker cannot work, because default_transaction_read_only makes this database read-only",
        "Reset it where it was set: with ALTER DATABASE, ALTER ROLE or ALTER SYSTEM, or in postgresql.conf.";
}
