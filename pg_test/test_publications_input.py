"""Filters, names and JSON, from the ordinary to the mistaken."""

import json

import psycopg
import pytest

from pg_test.support.slot import Service

TABLES = """
CREATE TYPE mood AS ENUM ('sad', 'glad');
CREATE FUNCTION is_small(int) RETURNS boolean IMMUTABLE LANGUAGE sql AS 'SELECT $1 < 2';
CREATE TABLE t (id int, x text, v varchar(9), amount numeric, ratio float8, at timestamptz, day date, ok boolean,
                key uuid, doc jsonb, mood mood);
ALTER TABLE t REPLICA IDENTITY FULL;
CREATE VIEW a_view AS TABLE t;
CREATE UNLOGGED TABLE unlogged (id int PRIMARY KEY)"""
ROWS = r"""INSERT INTO t VALUES
(1, 'it''s', 'a', 1.5, 0.1::float8 + 0.2, '2024-01-02 00:00+09', '2024-02-01', true, md5('')::uuid, '{}', 'sad'),
(2, 'back\slash "é"', 'b', 7, 0.3, '2024-01-02 00:00+00', '2024-01-02', false, NULL, '[]', 'glad'),
(3, NULL, NULL, 'NaN', NULL, NULL, NULL, NULL, NULL, NULL, NULL)"""

PUBLISHABLE = [
    "t.id = 1 -- a comment",
    "NOT (id BETWEEN 2 AND 3) OR (ok IS NOT TRUE AND x IS NULL)",
    "x = 'it''s'",
    r"""x IN (E'back\\slash "é"', '); DROP TABLE t; --', '$schema')""",
    "v IN ('a', 'c') OR v IS NULL",
    "v NOT IN ('a', NULL)",
    "5 < amount",
    "ratio = 0.1::float8 + 0.2",
    "at = '2024-01-02 00:00'",
    "day = '01/02/2024'",
    "ok",
    "ok = false",
    "id > -1 AND x IS DISTINCT FROM upper('a')",
    "key = 'd41d8cd98f00b204e9800998ecf8427e'",
    "v = lower(trim(' A') || '') OR amount = 3.5 * 2",
    "v = 'a'::char(3) OR amount IN (1.5::numeric(3, 1), '7'::text::int)",
    "id = CASE WHEN 1 < 2 THEN coalesce(NULL, (ARRAY[2, 3])[1]) END",
    "day BETWEEN SYMMETRIC date '2024-01-01' + 40 AND make_date(year => 2024, month => 1, day => 3)",
    "at = timestamp '2024-01-02' AT TIME ZONE 'UTC'",
    "id IN (" + ",".join(map(str, range(2, 1800))) + ")",
    "NULL",
]
UNPUBLISHABLE = {
    "x::int > 0": "does more than compare",
    "x LIKE 'a%'": "does more than compare",
    "x = v": "does more than compare",
    "id + 1 > 2": "does more than compare",
    "doc = '{}'": "not known to be safe",
    "at > now()": "depends on the time",
    "is_small(id)": "not built in",
    "mood = 'sad'": "not built in",
    "x < 'a' COLLATE \"C\"": "COLLATE",
    "ctid IS NULL": "system column",
    "t IS NULL": "whole row",
    "x = repeat('a', 100000)": "too long",
    "amount IN (1e131071, 2)": "too long",
    "(id, x) = (1, 'a') OR greatest(id, 2) > nullif(id, 3) OR doc['a'] IS NULL": "does more than compare",
    "ok OR (id > 0 AND (" * 20 + "id < 9" + "))" * 20: "nested too deeply",
}


def test_a_published_filter_passes_the_rows_that_it_selects_for_its_author(empty_db):
    service = Service.start(empty_db, TABLES, filters=True)
    slot = service.slot()
    service.execute("SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'ISO, DMY'; SET extra_float_digits = -3")
    service.execute("SET quote_all_identifiers = on")
    if empty_db.cluster.major < 19:
        service.execute("SET standard_conforming_strings = off")
    for text in PUBLISHABLE:
        service.sync([{"id": "s", "table": "t", "filter": text}])
        assert service.prune().status == "done"
        before = service.catalogue()
        assert not service.add("same", "t", filter=text), text
        assert service.prune().status == "done" and service.catalogue() == before, text
        assert (service.view("t").filter is not None) == service.narrows, text
        empty_db.execute(f"TRUNCATE t; {ROWS}")
        selected = service.connection.execute(f"SELECT id FROM t WHERE {text if service.narrows else 'true'}\n")
        assert [row for _, row in slot.ids()] == sorted(row.id for row in selected), text


def test_a_valid_filter_that_is_not_safe_leaves_the_table_unfiltered_and_says_why(empty_db):
    service = Service.start(empty_db, TABLES, filters=True)
    for text, why in UNPUBLISHABLE.items():
        service.add("s", "t", filter=text)
        service.prune()
        row = service.view("t")
        assert row.filter is None and (why if service.narrows else "PostgreSQL 15") in row.detail, text
        assert why in empty_db.value("SELECT detail FROM prune_shapes"), text


BAD_SHAPES = [
    ({"filter": "true; DROP TABLE t"}, 'syntax error at or near ";"'),
    ({"filter": "true) OR (true"}, "syntax error"),
    ({"filter": "WHERE id = 1"}, "not one expression"),
    ({"filter": "true FROM pg_class"}, "not one expression"),
    ({"filter": "true, false"}, "not one expression"),
    ({"filter": "id = 1 ok"}, "not one expression"),
    ({"filter": "/* nothing */"}, "not one expression"),
    ({"filter": "true UNION SELECT true"}, "syntax error"),
    ({"filter": "id IN (SELECT 1)"}, "has a subquery"),
    ({"filter": "EXISTS (TABLE pg_authid)"}, "has a subquery"),
    ({"filter": "count(*) > 0"}, "aggregate functions are not allowed"),
    ({"filter": "rank() OVER () > 0"}, "window functions are not allowed"),
    ({"filter": "DEFAULT"}, "a kind of expression that filters do not support"),
    ({"filter": "id = $1"}, "no parameter"),
    ({"filter": "nope = 1"}, 'column "nope" does not exist'),
    ({"filter": "id"}, "must be type boolean"),
    ({"filter": "id = 'one'"}, "invalid input syntax"),
    ({"filter": " "}, "is empty"),
    ({"filter": "id = 1" + " " * 8192}, "more than 8192 bytes"),
    ({"columns": ["ID"]}, 'column "ID" of shape "bad" does not exist'),
    ({"columns": ["ctid"]}, "does not exist"),
    ({"columns": []}, "from 1 to 1600 columns"),
    ({"columns": ["id"] * 1601}, "from 1 to 1600 columns"),
    ({"id": ""}, "from 1 to 255 bytes"),
    ({"id": "é" * 128}, "from 1 to 255 bytes"),
    ({"table": "nope"}, '"nope" does not exist'),
    ({"table": "a_view"}, "cannot be published"),
    ({"table": "unlogged"}, "cannot be published"),
    ({"table": "pg_class"}, "cannot be published"),
    ({"table": "4000000000"}, "no table with OID"),
    ({"expires_in": "-1 hour"}, "must not be negative"),
    ({"expires_in": "100 years"}, "at most 3650 days"),
    ({"expires_in": "soon"}, "invalid input syntax"),
]
BAD_JSON = {
    '[{"id": "a", "table": "t"}': "invalid input syntax for type json",
    '{"id": "a", "table": "t"}': "must be a JSON array",
    "null": "must be a JSON array",
    '[{"id": "a", "table": "t"}, null]': "shape number 2 in the array is malformed",
    '[{"id": "a"}]': "missing field `table`",
    '[{"id": 1, "table": "t"}]': "expected a string",
    '[{"id": "a", "table": "t", "where": "id = 1"}]': "unknown field `where`",
    '[{"id": "a", "table": "t", "columns": "id"}]': "expected a sequence",
    '[{"id": "a", "table": "t"}, {"id": "a", "table": "t"}]': "is given twice",
    "[" * 1000 + "]" * 1000: "malformed",
    json.dumps([{"id": "a", "table": " " * spaces + "t" + " " * more} for spaces in range(32) for more in range(32)]): (
        "at most 1,000 tables"
    ),
}


def test_bad_input_gets_a_clear_error_and_changes_nothing(empty_db):
    service = Service.start(empty_db, TABLES, columns=True, filters=True)
    service.add("kept", "t", filter="id = 1")
    before = service.catalogue(), empty_db.rows("TABLE prune_shapes")

    def refused(message, call, *args, **named):
        with pytest.raises(psycopg.Error) as error:
            call(*args, **named)
        assert message in str(error.value) and not error.value.sqlstate.startswith("XX"), (args, named)

    for mistake, message in BAD_SHAPES:
        shape = {"id": "bad", "table": "t"} | mistake
        refused(message, service.sync, [{"id": "good", "table": "t", "filter": "id = 2"}, shape])
        refused(message, service.add, shape.pop("id"), shape.pop("table"), **shape)
    for text, message in BAD_JSON.items():
        refused(message, service.call, "prune_shapes_sync", text)
    many = """('[' || repeat('{"id": "a", "table": "t"},', 500000) || '{"id": "a", "table": "t"}]')::jsonb"""
    refused("at most 500,000 shapes", service.execute, f"SELECT prune_shapes_sync('p', {many})")
    refused("at most 64 MB", service.execute, "SELECT prune_shapes_sync('p', to_jsonb(repeat('12345678', 8400000)))")
    refused("must not be NULL", service.call, "prune_shapes_sync", None)
    refused("must not be NULL", service.add, "bad", "t", columns=["id", None])
    refused("from 1 to 256", service.call, "prune_publication_manage", max_filters=257)
    refused("does not exist", Service(empty_db, "P").add, "a", "t")
    empty_db.execute("CREATE PUBLICATION everything FOR ALL TABLES; CREATE PUBLICATION theirs")
    refused("lacks the rights of postgres", Service(empty_db, "theirs").call, "prune_publication_manage")
    refused("is not managed", empty_db.execute, "SELECT prune_shape_add('theirs', 'a', 't')")
    refused("none can be left out", empty_db.execute, "SELECT prune_publication_manage('everything')")
    if empty_db.cluster.major >= 19:
        empty_db.execute("CREATE PUBLICATION sequences FOR ALL SEQUENCES")
        refused("none can be left out", empty_db.execute, "SELECT prune_publication_manage('sequences')")
    assert (service.catalogue(), empty_db.rows("TABLE prune_shapes")) == before


def test_odd_names_work(empty_db):
    table = '"My ""Schema"""."Odd.Table; --"'
    tables = f'''CREATE SCHEMA "My ""Schema""";
                 CREATE TABLE {table} ("Key ""1""" int PRIMARY KEY, "select" text,
                                       "a\\b, {{c}}" text, "NULL" text, rest text)'''
    service = Service.start(empty_db, tables, publication='It\'s "Mine"', columns=True, filters=True)
    slot = service.slot()
    service.add("'; --", table, columns=["select"], filter='"Key ""1""" = 1')
    service.sync([{"id": '"é"', "table": table, "columns": ["a\\b, {c}", "NULL"], "filter": '"Key ""1""" = 2'}])
    assert service.prune().status == "done"
    service.execute(f"INSERT INTO {table} SELECT n, 's', 'a', 'n', 'r' FROM generate_series(1, 2) n")
    rows = [change.row for change in slot.changes()]
    assert rows == [{'Key "1"': "2", "a\\b, {c}": "a", "NULL": "n"}] if service.narrows else len(rows) == 2
    service.remove('"é"')
    assert service.prune().rows_removed == 1


def test_a_sync_writes_only_what_differs(empty_db):
    service = Service.start(empty_db, TABLES)
    shapes = [{"id": f"s{number}", "table": "t", "filter": f"id = {number % 300}"} for number in range(12_000)]
    assert service.sync(shapes) == (12_000, 0, 1)
    shapes[7000]["filter"] = "ok"
    assert service.sync([*shapes[1:], {"id": "new", "table": "t"}]) == (1, 1, 0)
    service.add("s9", "t", filter="id = 9")
    versions = "SELECT count(*) FROM synapse_prune.shapes GROUP BY xmin::text ORDER BY 1"
    assert empty_db.column(versions) == [2, 11_998]
    assert empty_db.value("SELECT filter FROM prune_shapes WHERE shape_id = 's7000'") == "ok"
