"""Daily sizes, as if they had been recorded before today's."""

from pg_test.support.database import Database


def record_days(db: Database, days: int = 3, database_bytes_per_day: int = 0, **table_bytes_per_day: int) -> None:
    """Today must have its record. Whatever is not named has kept its size."""
    rates = {db.name: database_bytes_per_day} | table_bytes_per_day
    db.execute(
        """INSERT INTO synapse_prune.sizes
           SELECT day - ago, kind, subject, bytes - ago * coalesce(rate, 0), given_back
           FROM synapse_prune.sizes LEFT JOIN unnest(%s::text[], %s::bigint[]) rates(subject, rate) USING (subject),
                generate_series(1, %s::int) ago""",
        [list(rates), list(rates.values()), days],
    )
