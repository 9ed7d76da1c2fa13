"""What depends on the C library or the processor: unwinding and the stack. Also run by test-musl and test-arm64."""

import os

import psycopg
import pytest

from pg_test.support.slot import Service

TABLE = "CREATE TABLE t (id int, ok boolean); ALTER TABLE t REPLICA IDENTITY FULL"
DEEPEST = {
    "NOT": lambda depth: "NOT " * (depth - 1) + "ok",
    "sums": lambda depth: "id" + " + 1" * (depth - 2) + " > 0",
    "tests": lambda depth: "ok" + " IS TRUE" * (depth - 1),
}


def test_the_server_and_the_library_are_of_the_platform_that_was_asked_for(empty_db):
    target = os.environ.get("CARGO_BUILD_TARGET") or os.uname().machine
    assert f" on {target.split('-')[0]}-" in empty_db.value("SELECT version()")
    empty_db.execute("LOAD 'synapse_prune'")
    mapped = empty_db.value("SELECT pg_read_file('/proc/self/maps')")
    assert "synapse_prune.so" in mapped
    if "musl" in target:
        assert "musl" in mapped and "libc.so.6" not in mapped


def test_errors_unwind_through_rust_and_the_session_goes_on(empty_db):
    service = Service.start(empty_db, TABLE, filters=True)
    process = service.connection.info.backend_pid
    for _ in range(20):
        with pytest.raises(psycopg.errors.UndefinedColumn):  # raised by the server, below our frames
            service.add("s", "t", filter="nope = 1")
        with pytest.raises(psycopg.Error, match="not one expression"):  # raised by us
            service.add("s", "t", filter="true, false")
    service.add("s", "t", filter="id = 1")
    assert service.prune().status == "done" and service.connection.info.backend_pid == process


@pytest.mark.parametrize("nested", DEEPEST.values(), ids=DEEPEST)
def test_the_deepest_filter_that_is_admitted_fits_on_the_stack(empty_db, nested):
    service = Service.start(empty_db, TABLE, filters=True)
    refused = []
    for depth in range(95, 102):
        try:
            service.add("s", "t", filter=nested(depth))
        except psycopg.errors.StatementTooComplex:
            refused.append(depth)
    assert 95 not in refused and 101 in refused
    assert service.prune().status == "done" and service.members() == ["t"]


def test_the_deepest_filter_that_is_published_fits_on_the_stack(empty_db):
    service = Service.start(empty_db, TABLE, filters=True)
    published = []
    for pairs in range(14, 19):  # of levels that the server does not simplify
        service.add("s", "t", filter="ok AND (id > 0 OR (" * pairs + "id < 9" + "))" * pairs)
        assert service.prune().status == "done"
        published.append(service.view("t").filter is not None)
    assert (published[0], published[-1]) == (service.narrows, False)


def test_deep_json_is_an_error_and_no_crash(empty_db):
    service = Service.start(empty_db, TABLE)
    for depth, message in [(1000, "malformed"), (1_000_000, "stack depth limit exceeded")]:
        with pytest.raises(psycopg.Error, match=message):
            service.call("prune_shapes_sync", "[" * depth + "]" * depth)
