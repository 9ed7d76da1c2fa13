"""Settings as people type them."""

import psycopg
import pytest

from pg_test.support import templates
from pg_test.support.harm import no_harm


@pytest.fixture
def db(empty_db):
    empty_db.execute("LOAD 'synapse_prune'")
    return empty_db


def assign(db, name, value):
    return db.value("SELECT set_config(%s, %s, false)", [f"synapse_prune.{name}", value])


@pytest.mark.parametrize(
    ("name", "typed", "shown"),
    [
        ("stream_retention", "7d", "7d"),
        ("stream_retention", "168 h", "7d"),
        ("stream_retention", "7 days", "7d"),
        ("stream_retention", " '1 Week', ", "7d"),
        ("stream_retention", "P1DT12H", "36h"),
        ("stream_retention", "0", "0"),
        ("quarantine", "1 day 12:00:30", "129630s"),
        ("quarantine", "1.5h", "90min"),
        ("abandoned_room_age", "1 year 2 months", "425d"),
        ("state_grace", "90", "90s"),
        ("interval", "5m", "5min"),
        ("batch_time", "250", "250ms"),
        ("batch_time", "0.5 seconds", "500ms"),
        ("publication_linger", "2 minutes", "2min"),
        ("min_free_space", "2 GB", "2GB"),
        ("work_hours", "23:00-5:00", "23:00-5:00"),
        ("work_hours", "01:00 - 05:00, 12:00-13:00,", "01:00 - 05:00, 12:00-13:00,"),
    ],
)
def test_accepted(db, name, typed, shown):
    assert assign(db, name, typed) == shown


@pytest.mark.parametrize(
    "typed", ["'state_groups', 'Positions',", '"state groups" ,\n positions', "' State\ngroups, positions '"]
)
def test_a_list_with_quotes(db, typed):
    assign(db, "tasks", typed)
    assert db.column("SELECT task FROM prune_status WHERE status <> 'off' ORDER BY 1") == ["positions", "state_groups"]


@pytest.mark.parametrize("name", ["tasks", "work_hours", "reclaim_tables", "exempt_rooms", "schema"])
def test_a_text_has_a_size_limit(db, name):
    with pytest.raises(psycopg.errors.InvalidParameterValue) as error:
        assign(db, name, "," * 32_769)
    assert error.value.diag.message_hint == "Give at most 32 kB."


@pytest.mark.parametrize("name", ["tasks", "work_hours"])
def test_a_hint_quotes_only_the_start_of_an_item(db, name):
    with pytest.raises(psycopg.errors.InvalidParameterValue) as error:
        assign(db, name, "é" * 10_000)
    assert error.value.diag.message_hint.startswith(f'"{"é" * 100}" is no ')


def test_task_names_in_any_case_with_spaces_and_a_trailing_comma(db):
    assign(db, "tasks", " State Groups ,CACHE_INVALIDATION, ex-outlier,")
    on = db.column("SELECT task FROM prune_status WHERE status <> 'off' ORDER BY 1")
    assert on == ["cache_invalidation", "ex_outlier", "state_groups"]
    assert db.column("SELECT task FROM prune_now(ARRAY[' STATE groups'])") == ["state_groups"]


@pytest.mark.parametrize(
    ("name", "typed", "accepted_form"),
    [
        *[(name, "14", "would mean seconds") for name in ("stream_retention", "quarantine", "abandoned_room_age")],
        *[("quarantine", typed, "would mean seconds") for typed in ("'14',", "+14.0", "1e3", "0.1")],
        *[("quarantine", typed, "as '7 days'") for typed in ("", "@ 14", "a week", "-1d", "1 day ago", "infinity")],
        ("quarantine", "3m", "'min' or 'months'"),
        ("quarantine", "11 years", "from 0 to 3650d"),
        ("state_grace", "-1", "from 0 to 365d"),
        ("interval", "0", "from 1s to 7d"),
        ("duty_cycle", "0", "(1 .. 100)"),
        ("tasks", "state_groups positions", "Put commas between names. The tasks are: positions"),
        ("work_hours", "1am-5am", "as 01:00-05:00"),
    ],
)
def test_refused_with_the_accepted_form(db, name, typed, accepted_form):
    with pytest.raises(psycopg.errors.InvalidParameterValue) as error:
        assign(db, name, typed)
    assert accepted_form in str(error.value)


def test_a_bad_value_on_reload_keeps_the_old_one(new_cluster):
    cluster = new_cluster(preload=True, prune_tasks="positions", prune_work_hours="1:00-2:00", prune_quarantine="3d")
    cluster.reload(prune_tasks="nope", prune_work_hours="soon", prune_quarantine="a week", prune_max_hops=64)
    shown = [
        cluster.admin.value(f"SHOW synapse_prune.{name}") for name in ("tasks", "work_hours", "quarantine", "max_hops")
    ]
    assert shown == ["positions", "1:00-2:00", "3d", "64"] and '"nope" is no task' in cluster.log


def test_a_misspelt_name_is_noticed(new_cluster):
    assert "synapse_prune.intervall" in new_cluster(preload=True, prune_intervall="1s").log


def test_only_a_superuser_can_shorten_the_grace(db):
    with db.connect("synapse") as owner:
        owner.execute("SET synapse_prune.state_grace = 0")  # taken on trust until the library is loaded
        owner.execute("TABLE prune_status")
        assert owner.execute("SHOW synapse_prune.state_grace").fetchone() == ("1h",)


@pytest.mark.guard("rejected_setting")
@pytest.mark.parametrize("place", ["file", "preloaded file", "database", "session", "session of the owner"])
def test_a_rejected_setting_does_not_fall_back_on_its_default(new_cluster, place):
    cluster = new_cluster(prune_enabled=False)
    db = cluster.create_database(templates.workload(cluster, groups=0, cache_rows=1000))
    db.close()
    if "file" in place:
        libraries = "synapse_prune" if "preloaded" in place else None
        cluster.restart(prune_stream_retention="ten years", shared_preload_libraries=libraries)
    elif place == "database":
        cluster.admin.execute(f"ALTER DATABASE {db.name} SET synapse_prune.stream_retention = 'ten years'")
    with db.connect("synapse" if "owner" in place else "postgres") as session:
        if "session" in place:
            session.execute(f"SET synapse_prune.stream_retention = '{'3650d' if 'owner' in place else 'ten years'}'")
        outcome = db.prune("cache_invalidation", on=session)
        findings = session.execute("SELECT detail FROM prune_check() WHERE name = 'settings'").fetchall()
    with no_harm():
        assert outcome.rows_removed == 0
    assert outcome.status == "refused" and "synapse_prune.stream_retention" in outcome.detail and findings


@pytest.mark.guard("rejected_quarantine")
def test_a_bare_number_does_not_empty_the_quarantine(fixture_db):
    db = fixture_db
    db.prune_until_settled("state_groups", offline=True)
    db.execute("UPDATE synapse_prune.quarantine SET removed_at = now() - interval '8d', checked_at = '2000-1-1'")
    for tasks in ("{state_groups}", None):  # the second only does the upkeep of a task that is off
        with db.connect() as session, pytest.raises(psycopg.Error, match=r"given as '14'.*would mean seconds"):
            session.execute("SET synapse_prune.quarantine = 14; SET synapse_prune.tasks = '-state_groups'")
            session.execute("CALL prune_all(%s)", [tasks])
    with no_harm():
        assert db.value("SELECT prune_undo('-infinity')") == 412


def test_an_overlong_list_of_exempt_rooms_at_start_up_purges_nothing(new_cluster):
    cluster = new_cluster(preload=True, prune_enabled=False, prune_exempt_rooms="!room:example.org," * 2000)
    db = cluster.create_database(templates.schema(cluster))
    assert "synapse_prune.exempt_rooms" in db.prune("abandoned_rooms").detail
    cluster.reload(prune_exempt_rooms=None)
    assert db.prune("abandoned_rooms").status == "done"
