-- None of these tables is dumped: after a restore, compress looks at every room again.

-- One row. Deleting it makes compress start again.
CREATE TABLE synapse_prune.compress_survey (
    is_only boolean PRIMARY KEY DEFAULT true CHECK (is_only),
    max_hops bigint NOT NULL,
    -- Groups up to this id have been counted into compress_rooms.
    surveyed_through bigint NOT NULL,
    -- Where the search for rooms that Synapse has deleted goes on.
    tidied_through text NOT NULL DEFAULT '',
    backfill boolean NOT NULL DEFAULT false
);

CREATE TABLE synapse_prune.compress_rooms (
    room_id text PRIMARY KEY,
    -- Groups up to this id are settled.
    done_through bigint NOT NULL,
    done_groups bigint NOT NULL DEFAULT 0,
    -- The last of those, which later groups may be based on.
    recent bigint[] NOT NULL DEFAULT '{}',
    new_groups bigint NOT NULL DEFAULT 0,
    -- An estimate of the rows in the new groups' snapshots.
    gain bigint NOT NULL DEFAULT 0,
    is_queued boolean NOT NULL DEFAULT false,
    -- Why the last visit left the room alone.
    problem text,
    -- The survey has seen a chain of more than max_hops.
    had_long_chain boolean NOT NULL DEFAULT false
);
CREATE INDEX compress_queue ON synapse_prune.compress_rooms (gain DESC) WHERE is_queued;

-- With compress_backfill: groups that no earlier group is near to, and that may get a base.
CREATE TABLE synapse_prune.compress_candidates (
    room_id text,
    -- The number of keys in its state.
    size bigint,
    state_group bigint,
    -- It gained nothing, and waits for more history to arrive.
    is_tried boolean NOT NULL DEFAULT false,
    PRIMARY KEY (room_id, size, state_group)
);

-- The room is gone over again when this group becomes unmarked, used or gone.
CREATE TABLE synapse_prune.compress_watched (
    until text,
    state_group bigint,
    room_id text NOT NULL,
    PRIMARY KEY (until, state_group)
);
