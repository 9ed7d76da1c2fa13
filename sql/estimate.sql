-- About how much space synapse_prune would give back, for a server that does not have it:
--
--     psql -d synapse -f estimate.sql
--
-- Any role that can read Synapse's tables can run it, on a standby too. It writes nothing, samples 500 pages of each
-- of the largest tables, and prints only their names and sizes.
\set ON_ERROR_STOP on
\set QUIET on
BEGIN READ ONLY;
SET LOCAL lock_timeout = '10s';
SET LOCAL statement_timeout = '10min';
SET LOCAL enable_seqscan = off;
SET LOCAL enable_bitmapscan = off;
SET LOCAL jit = off;

DO $$ BEGIN
    IF current_setting('server_version_num')::int < 140000 THEN
        RAISE 'synapse_prune needs PostgreSQL 14 or later';
    ELSIF to_regclass('state_groups') IS NULL AND to_regclass('events') IS NULL THEN
        RAISE 'found no tables of Synapse' USING HINT = 'Name its database with -d, and connect as its user.';
    END IF;
END $$;

-- Where the state has a database of its own, the events that use it are elsewhere.
SELECT coalesce(pg_relation_size(to_regclass('event_to_state_groups')) > 0, false) AS has_events \gset

-- For each table, a query that samples its rows. `goes` is the chance that the row `t` is removed.
WITH unused (test) AS (
    -- No event uses the group, or any that builds on it.
    SELECT CASE WHEN :'has_events' THEN $$NOT EXISTS (
        WITH RECURSIVE below (id) AS (
            SELECT t.%I UNION SELECT e.state_group FROM below JOIN state_group_edges e ON e.prev_state_group = id
        ) SELECT FROM below, LATERAL (SELECT FROM event_to_state_groups WHERE state_group = id LIMIT 1) used)$$
    ELSE 'false' END
), rules (name, why, goes) AS (
    SELECT rule.* FROM unused, LATERAL (VALUES
        ('cache_invalidation_stream_by_instance', 'old rows',
         $$(t.invalidation_ts < 1000 * extract(epoch FROM now() - interval '7 days'))::int$$),
        ('stream_ordering_to_exterm', 'old rows',
         $$(t.stream_ordering < (SELECT max(stream_ordering) FROM stream_ordering_to_exterm
                                 WHERE room_id = t.room_id))::int$$),
        ('state_groups', 'unused state', format('(' || test || ')::int', 'id')),
        ('state_group_edges', 'unused state', format('(' || test || ')::int', 'state_group')),
        -- A full copy of a room's state can become a delta, of some tens of rows, if it has the keys of an earlier
        -- copy. Backfilled history lacks some. That copy is sought among the room's first groups, to bound the cost.
        ('state_groups_state', 'unused or repeated state', format('CASE WHEN ' || test, 'state_group') || $$ THEN 1
            WHEN (SELECT true FROM state_group_edges WHERE state_group = t.state_group LIMIT 1) THEN 0
            WHEN (SELECT bool_and((SELECT true FROM state_groups_state s WHERE s.state_group = t.state_group
                                   AND (s.type, s.state_key) = (k.type, k.state_key) LIMIT 1) IS NOT NULL)
                  FROM (SELECT id FROM (SELECT id FROM state_groups WHERE room_id = t.room_id LIMIT 300) early
                        WHERE id < t.state_group
                          AND (SELECT true FROM state_group_edges WHERE state_group = id LIMIT 1) IS NULL
                        ORDER BY id DESC LIMIT 1) earlier, LATERAL (
                      (SELECT type, state_key FROM state_groups_state WHERE state_group = id ORDER BY 1, 2 LIMIT 50)
                      UNION ALL (SELECT type, state_key FROM state_groups_state WHERE state_group = id
                                 ORDER BY 1 DESC, 2 DESC LIMIT 50)) k)
            THEN (SELECT count(*) / (count(*) + 30.0)
                  FROM (SELECT FROM state_groups_state WHERE state_group = t.state_group LIMIT 1000) copy)
            ELSE 0 END$$)
    ) rule
), largest AS (
    SELECT oid, relname, pg_relation_size(oid) / current_setting('block_size')::int AS pages,
           has_table_privilege(oid, 'SELECT') AND relpersistence = 'p' AS is_readable
    FROM pg_class WHERE relkind = 'r' AND pg_table_is_visible(oid) AND relnamespace <> 'pg_catalog'::regnamespace
    ORDER BY pg_total_relation_size(oid) DESC LIMIT 15
)
SELECT string_agg(format($$SELECT %s::oid, %L, sample.* FROM (SELECT) once LEFT JOIN ($$, oid, why) || CASE
    WHEN NOT is_readable THEN 'SELECT NULL::numeric, NULL::numeric, NULL::int[]'
    ELSE format($$
        SELECT %1$s::numeric / %2$s * on_page / least(on_page, 2), %4$s, ARRAY[%5$s]
        FROM generate_series(0, %2$s - 1) n, LATERAL (SELECT n * %1$s::bigint / %2$s) p (page), LATERAL (
            SELECT *, count(*) OVER () AS on_page FROM ONLY %3$s
            WHERE ctid > format('(%%s,0)', page)::tid AND ctid < format('(%%s,0)', page + 1)::tid
            ORDER BY md5(ctid::text) LIMIT 2) t$$,
        pages, least(pages + 1, 500), oid::regclass, coalesce(goes, '0'),
        (SELECT string_agg(CASE WHEN attisdropped THEN '0' ELSE format('pg_column_size(t.%I)', attname) END, ', '
                           ORDER BY attnum) FROM pg_attribute WHERE attrelid = oid AND attnum > 0))
    END || ') sample ON true', ' UNION ALL ') AS samples
FROM largest LEFT JOIN rules ON name = relname \gset

WITH samples (id, why, stands_for, goes, widths) AS MATERIALIZED (:samples),
tables AS (
    SELECT id, why, coalesce(sum(stands_for), 0) AS live, coalesce(sum(stands_for * goes) / sum(stands_for), 0) AS goes
    FROM samples GROUP BY id, why
), columns AS (
    -- A long value is kept elsewhere, behind a pointer.
    SELECT id, attnum, sum(stands_for * CASE WHEN width > 2000 THEN 18 ELSE width END) AS bytes
    FROM samples, unnest(widths) WITH ORDINALITY c (width, attnum) GROUP BY id, attnum
), heaps AS (
    -- The share of the file that its rows need, with their headers, and half a row left over in each page.
    SELECT tables.*, least(1, bytes * (1 + bytes / (live + 1) / 16000) / (pg_relation_size(id) + 1)) AS filled
    FROM tables, LATERAL (SELECT 32 * live + coalesce(sum(bytes), 0) AS bytes FROM columns c WHERE c.id = tables.id) c
), gains AS (
    SELECT id, goes, why, size, size - (1 - goes) * (pg_table_size(id) * filled + (
        -- An index as if it were built anew. One that is smaller than its keys is taken to be as full as its table.
        SELECT coalesce(sum(CASE WHEN packed < bytes AND indexprs IS NULL THEN packed ELSE bytes * filled END), 0)
        FROM pg_index, pg_table_size(indexrelid) bytes, LATERAL (
            SELECT (16 * live + sum(c.bytes)) / 0.88 FROM columns c WHERE c.id = indrelid AND attnum = ANY (indkey)
        ) p (packed) WHERE indrelid = id)) AS gain
    FROM heaps, pg_total_relation_size(id) size
), lines AS (
    -- The extension leaves a table alone for less than this.
    SELECT id::regclass::text AS name, size, CASE WHEN is_worth THEN gain ELSE 0 END * is_known AS gain,
           CASE WHEN is_known IS NULL THEN 'not read'
                WHEN is_worth THEN CASE WHEN goes * size > gain / 3 THEN why ELSE 'dead space' END END AS why
    FROM gains JOIN pg_class c ON c.oid = id, LATERAL (SELECT gain >= greatest(size / 10, 2 ^ 20),
        CASE WHEN has_table_privilege(id, 'SELECT') AND relpersistence = 'p' THEN 1 END) w (is_worth, is_known)
)
SELECT name AS "table", pg_size_pretty(size) AS size, pg_size_pretty(round(gain)) AS "would give back", why AS mostly
FROM (TABLE lines UNION ALL
      SELECT 'the whole database', pg_database_size(current_database()), sum(gain),
             round(100 * sum(gain) / pg_database_size(current_database())) || '% of it' FROM lines) all_lines
ORDER BY name = 'the whole database', all_lines.size DESC;
COMMIT;
