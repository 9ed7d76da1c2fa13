"""Synapse's two stores in two databases.

The state database sees the main one's tables through postgres_fdw, in a schema that the extension does not look at. So
a test's own statements work on either layout.
"""

from pathlib import Path

from pg_test.support.database import OWNER, SUPERUSER, Database
from pg_test.support.state import STATE_TABLES

READER = "prune_reader"
IN_STATE = (*STATE_TABLES, "state_groups_persisting")
IN_BOTH = "schema_version schema_compat_version applied_schema_deltas applied_module_schemas background_updates"
READ_BY_LINK = """events, events_stream_seq, event_to_state_groups, event_forward_extremities, rooms,
                  partial_state_rooms, worker_read_write_locks, schema_version, room_stats_state,
                  local_current_membership"""
SEEN_BY_TESTS = (
    "events, event_to_state_groups, event_forward_extremities, rooms, worker_read_write_locks, local_current_membership"
)


def drop_tables(db: Database, condition: str) -> None:
    query = f"SELECT tablename FROM pg_tables WHERE schemaname = 'public' AND {condition}"
    names = db.column(query, {"state": list(IN_STATE), "both": IN_BOTH.split()})
    db.execute(f"DROP TABLE {', '.join(names)} CASCADE")


def keep_main(db: Database) -> None:
    drop_tables(db, "tablename = ANY (%(state)s)")


def keep_state(db: Database) -> None:
    drop_tables(db, "tablename <> ALL (%(state)s || %(both)s::text[])")


def link(state: Database, main: Database, through: Path | None = None) -> None:
    """Follows docs/two-databases.md. `through` is the directory of a relay's socket."""
    if not main.value("SELECT count(*) FROM pg_roles WHERE rolname = %s", [READER]):
        main.execute(f"CREATE ROLE {READER} LOGIN")
    main.execute(f"GRANT SELECT ON {READ_BY_LINK} TO {READER}")
    host = through or main.cluster.directory
    state.execute(f"""
        CREATE EXTENSION dblink;
        CREATE SERVER synapse_main FOREIGN DATA WRAPPER dblink_fdw OPTIONS (host '{host}', dbname '{main.name}');
        CREATE USER MAPPING FOR CURRENT_USER SERVER synapse_main OPTIONS (user '{READER}')""")
    state.set(main_server="synapse_main")


def show_main_to_tests(state: Database, main: Database) -> None:
    state.main = main
    state.execute(f"""
        CREATE SCHEMA main;
        CREATE EXTENSION postgres_fdw SCHEMA main;
        CREATE SERVER tests FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '{main.cluster.directory}', dbname '{main.name}', keep_connections 'off');
        CREATE USER MAPPING FOR {SUPERUSER} SERVER tests OPTIONS (user '{OWNER}');
        IMPORT FOREIGN SCHEMA public LIMIT TO ({SEEN_BY_TESTS}) FROM SERVER tests INTO main;
        ALTER ROLE {SUPERUSER} IN DATABASE {state.name} SET search_path = public, main""")
    state.close()
    main.close()


def split(state: Database, main: Database, through: Path | None = None) -> Database:
    """Makes the halves out of two copies of one database, and returns the one with the state."""
    keep_state(state)
    keep_main(main)
    link(state, main, through)
    show_main_to_tests(state, main)
    return state
