"""Fixtures for every test. Each test gets databases of its own, on a debug build with the test hooks.

A test marked `@pytest.mark.guard("name")` runs twice: as it is, and with that guard switched off in all the databases
and clusters that these fixtures give it. The second run passes only if it fails inside `with no_harm():`.
"""

import gc
import signal
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from pg_test.support import templates
from pg_test.support.cluster import Cluster
from pg_test.support.database import Database
from pg_test.support.harm import Harm
from pg_test.support.installation import Installation
from pg_test.support.split import split

LOG_TAILS = pytest.StashKey[list[tuple[Cluster, int]]]()


def pytest_configure() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the servers stop


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """These mostly wait. At the end of a run, they would leave the cores idle."""
    items.sort(key=lambda item: item.path.stem not in ("test_verify", "test_worker", "test_worker_slots"))


def pytest_collection_finish() -> None:
    gc.freeze()  # or each collection goes through all the tests again


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if guards := [name for mark in metafunc.definition.iter_markers("guard") for name in mark.args]:
        ids = ["guarded", *(f"without_{name}" for name in guards)]
        metafunc.parametrize("guard_off", [None, *guards], ids=ids, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    if not (guard := pyfuncitem.funcargs.get("guard_off")):
        return (yield)
    try:
        yield
    except Harm:
        return True
    pytest.fail(f"no harm showed without the guard {guard}, so this test does not show that it is needed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        for cluster, start in item.stash.get(LOG_TAILS, []):
            if cluster.log_path.exists():
                report.sections.append(("PostgreSQL log", cluster.log[start:][-4000:]))
    return report


@pytest.fixture(autouse=True)
def guard_off(request: pytest.FixtureRequest) -> str | None:
    """The guard that is switched off in this run of the test, if any."""
    return getattr(request, "param", None)


@pytest.fixture(scope="session")
def installation() -> Iterator[Installation]:
    with Installation() as installation:
        yield installation


@pytest.fixture(scope="session")
def cluster(installation: Installation) -> Iterator[Cluster]:
    """Shared between tests, and without the worker. To stop or reconfigure a server, use `new_cluster`."""
    with Cluster(installation) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def unused_cluster(installation: Installation) -> Iterator[Cluster]:
    with Cluster(installation) as cluster:
        templates.schema(cluster)
        cluster.stop()
        yield cluster


@pytest.fixture
def new_cluster(
    request: pytest.FixtureRequest, installation: Installation, unused_cluster: Cluster, guard_off: str | None
) -> Iterator[Callable[..., Cluster]]:
    """Makes servers for one test, as in `new_cluster(preload=True, prune_interval="1s", autovacuum=False)`."""
    to_copy = iter([unused_cluster])  # only once, so that the servers of one test differ
    with ExitStack() as stack:

        def make(**settings: Any) -> Cluster:
            settings.setdefault("prune_test_without", guard_off)
            cluster = stack.enter_context(Cluster(installation, like=next(to_copy, None), **settings))
            request.node.stash.setdefault(LOG_TAILS, []).append((cluster, 0))
            return cluster

        yield make


@pytest.fixture
def new_db(
    request: pytest.FixtureRequest, cluster: Cluster, guard_off: str | None
) -> Iterator[Callable[..., Database]]:
    """Makes databases in the shared cluster, with the arguments of `Cluster.create_database`."""
    request.node.stash.setdefault(LOG_TAILS, []).append((cluster, len(cluster.log)))
    with ExitStack() as stack:

        def make(*args: Any, **options: Any) -> Database:
            db = cluster.create_database(*args, **options)
            stack.callback(db.drop)
            if guard_off:
                db.set(test_without=guard_off)
            return db

        yield make
        cluster.admin.close_if_broken()  # one test's crash must not fail the next


@pytest.fixture
def split_db(new_db: Callable[..., Database]) -> Callable[..., Database]:
    """Makes the two halves of a template. Gives the one with the state, whose `main` is the other."""
    return lambda template, **options: split(new_db(template), new_db(template, extension=False), **options)


@pytest.fixture
def empty_db(new_db: Callable[..., Database]) -> Database:
    """The extension, and no Synapse."""
    return new_db()


@pytest.fixture
def db(cluster: Cluster, new_db: Callable[..., Database]) -> Database:
    """The extension and Synapse's empty schema."""
    return new_db(templates.schema(cluster))


@pytest.fixture
def fixture_db(cluster: Cluster, new_db: Callable[..., Database]) -> Database:
    """The extension, in a database that Synapse wrote."""
    return new_db(templates.fixture(cluster))


@pytest.fixture
def workload_db(cluster: Cluster, new_db: Callable[..., Database]) -> Callable[..., Database]:
    """Makes databases of synthetic rows, as in `workload_db(groups=2000, cache_rows=10_000, seed=2)`."""
    return lambda **args: new_db(templates.workload(cluster, **args))
