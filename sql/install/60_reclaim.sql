-- Neither table is dumped: both describe files, and a restore makes new ones.

-- The last estimate for each table and index, so that an idle round reads none of their pages. Sizes are in bytes.
CREATE TABLE synapse_prune.surveys (
    relation oid PRIMARY KEY,
    filenode oid NOT NULL,
    surveyed_at timestamptz NOT NULL,
    changes bigint NOT NULL,
    size bigint NOT NULL,
    slack bigint NOT NULL,
    empty_end bigint NOT NULL,
    unvacuumed bigint NOT NULL,
    residual bigint NOT NULL, -- what the estimate still promised when all had been done
    shrunk_at timestamptz,
    shrunk_from bigint,
    shrunk_to bigint
);

-- Rebuilds that have begun, with the indexes that the table had before: only what came since can be our leftover.
CREATE TABLE synapse_prune.rebuilds (
    index_id oid PRIMARY KEY,
    table_id oid NOT NULL,
    earlier_indexes oid[] NOT NULL
);

