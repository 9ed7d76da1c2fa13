"""Tables with dead space, for the tests of reclaim."""

import psycopg

from pg_test.support import templates
from pg_test.support.cluster import Cluster
from pg_test.support.database import Database
from pg_test.support.waiting import Connection

STATE = "state_groups_state"
STATE_INDEX = "state_groups_state_type_idx"


def add_state(db: Database, rows: int) -> None:
    """Rows of ten to a group. Only reclaim may run on them: no event uses these groups."""
    db.execute(
        f"""INSERT INTO {STATE} SELECT n / 10, '!room:example.org', 'm.room.member', '@' || n, '$' || md5(n::text)
            FROM generate_series(1, %s::int) n""",
        [rows],
    )


def bloated(cluster: Cluster) -> str:
    """A template whose state table has lost two thirds of its 60,000 rows, evenly, and has not been vacuumed."""

    def fill(db: Database) -> None:
        db.execute(f"ALTER TABLE {STATE} SET (autovacuum_enabled = off)")
        add_state(db, 60_000)
        db.execute(f"DELETE FROM {STATE} WHERE state_group % 3 <> 0")

    return cluster.template("bloated", fill, templates.schema(cluster))


def size(db: Database, relation: str = STATE) -> int:
    return int(db.value("SELECT pg_relation_size(%s)", [relation]))


def checksum_query(table: str = STATE) -> str:
    return f"SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {table} t"


def checksum(db: Database, table: str = STATE) -> tuple[int, int]:
    return tuple(db.row(checksum_query(table)))


def last_run(db: Database) -> tuple[str, str]:
    return tuple(db.row("SELECT status, detail FROM prune_status WHERE task = 'reclaim'"))


def reclaim(db: Database) -> tuple[str, str]:
    """Status and detail."""
    try:
        db.execute("CALL prune_all('{reclaim}')")
    except psycopg.Error as error:
        if error.diag.message_primary != "task reclaim failed":
            raise
    return last_run(db)


def invalid_indexes(db: Database) -> list[str]:
    return db.column("SELECT indexrelid::regclass::text FROM pg_index WHERE NOT indisvalid ORDER BY 1")


def utility_workers(db: Database) -> list[tuple[int, str]]:
    """The process id and statement of each vacuum, reindex or drop of ours."""
    query = "SELECT pid, query FROM pg_stat_activity WHERE backend_type = 'synapse_prune reclaim' AND datname = %s"
    return db.cluster.admin.rows(query, [db.name])


def last_page(db: Database, table: str = STATE) -> int:
    return int(db.value(f"SELECT (max(ctid)::text::point)[0] FROM {table}"))


def begin(db: Database, first: str = "SELECT 1", isolation: str = "REPEATABLE READ") -> Connection:
    """A new connection, in a transaction that has run one statement."""
    connection = db.connect()
    connection.execute(f"BEGIN ISOLATION LEVEL {isolation}")
    connection.execute(first)
    return connection
