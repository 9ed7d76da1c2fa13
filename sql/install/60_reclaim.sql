-- None of these tables is dumped: they describe files, and a restore makes new ones.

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

-- Files that the worker has vacuumed or rebuilt without getting them below this size.
CREATE TABLE synapse_prune.vain_tries (
    relation oid PRIMARY KEY,
    size bigint NOT NULL,
    tries integer NOT NULL,
    tried_at timestamptz NOT NULL
);

-- Rewrites that a crash may have cut short. The files that they made have higher numbers than this.
CREATE TABLE synapse_prune.rewrites (
    last_filenode oid PRIMARY KEY
);

