"""The same rows with their ids further apart."""

from pg_test.support.database import Database

IDS = {
    "cache_invalidation_stream_by_instance": ["stream_id"],
    "state_groups": ["id"],
    "state_groups_state": ["state_group"],
    "state_group_edges": ["state_group", "prev_state_group"],
    "event_to_state_groups": ["state_group"],
}


def spread_ids(db: Database, factor: int) -> None:
    """The rows keep their order in their files, so a factor of 1 gives the database to compare with."""
    for table, columns in IDS.items():
        changes = ", ".join(f"ALTER {column} TYPE bigint USING {column} * {factor} + 0" for column in columns)
        db.execute(f"ALTER TABLE {table} {changes}")
    for sequence in ("cache_invalidation_stream_seq", "state_group_id_seq"):
        db.execute(f"SELECT setval('{sequence}', last_value * {factor}) FROM {sequence}")
    db.execute(f"VACUUM ANALYZE {', '.join(IDS)}")
