"""Grows a database that Synapse wrote, by copying its rooms under other ids."""

import re

from pg_test.support.database import Database

STATE_AND_EVENTS = """rooms events event_forward_extremities event_to_state_groups state_groups state_group_edges
    state_groups_state"""
# The columns that hold an id from one of SEQUENCES.
NUMBERED = re.compile(r"id|stream_id|.*stream_ordering|.*state_group|.*chain_id")
SEQUENCES = ["events_stream_seq", "state_group_id_seq", "event_auth_chain_id"]


def copy_rooms(db: Database, times: int, tables: str = STATE_AND_EVENTS) -> None:
    """The copies' rows are interleaved, as if all rooms had been busy at once: the hard case for giving space back."""
    highest = max(db.value(f"SELECT last_value FROM {sequence}") for sequence in SEQUENCES)
    db.execute("SET session_replication_role = replica")
    for table in tables.split():
        values = []
        query = "SELECT attname, atttypid::regtype::text FROM pg_attribute WHERE attrelid = %s::regclass"
        for column, kind in db.rows(f"{query} AND attnum > 0 AND NOT attisdropped ORDER BY attnum", [table]):
            if kind == "text":
                values.append(f"""regexp_replace("{column}", '[$!]', '\\&' || left(md5(copy::text), 6), 'g')""")
            elif NUMBERED.fullmatch(column):
                values.append(f"({column} + sign({column})::int * {highest}) * {times} + copy")
            else:
                values.append(f'"{column}"')
        source = f"{table} t, generate_series(1, {times - 1}) copy ORDER BY t.ctid, copy"
        db.execute(f"INSERT INTO {table} SELECT {', '.join(values)} FROM {source}")
    for sequence in SEQUENCES:
        db.execute(f"SELECT setval('{sequence}', (last_value + {highest} + 1) * {times}) FROM {sequence}")
    db.execute("RESET session_replication_role")
    db.execute("VACUUM ANALYZE")
