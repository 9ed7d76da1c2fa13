"""The stream tasks beside a running Synapse."""

import time

import pytest

from pg_test.support.api import CLIENT, SECRET, User
from pg_test.support.harm import no_harm
from pg_test.support.homeserver import Homeserver
from pg_test.support.synapse_config import MAIN, PERSISTER, SYNC
from pg_test.support.waiting import wait_until
from pg_test.test_streams_cache import OLD, TABLE, TASK, add
from pg_test.test_streams_tasks import DEFAULT_TASKS

RETENTION = 4

# Synapse runs its job once a minute at most. This module has it run when a file appears, and notes how it ended.
# Any error would end the job for good.
MODULE = """
import time
from pathlib import Path

class CleanUpOnRequest:
    def __init__(self, config, api):
        self.store, self.asked, self.answer = api._store, Path(config["asked"]), Path(config["answer"])
        api.looping_background_call(self.look, 20)

    async def look(self):
        if self.asked.exists():
            self.asked.unlink()
            try:
                await self.store._clean_up_batch_of_old_cache_invalidations(int((time.time() - 7 * 86400) * 1000))
                self.answer.write_text("goes on")
            except Exception as error:
                self.answer.write_text(repr(error))
"""

# On a large table each side's DELETE takes a while.
SLOW_DELETES = f"""
CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM pg_sleep(CASE current_setting('application_name') WHEN 'synapse' THEN 0.3 ELSE 0.1 END);
    RETURN NULL;
END $$;
CREATE TRIGGER dawdle BEFORE DELETE ON {TABLE} EXECUTE FUNCTION dawdle()"""


@pytest.mark.guard("make_way")
def test_synapses_own_clean_up_survives_beside_ours(db, tmp_path, monkeypatch):
    asked, answer = tmp_path / "asked", tmp_path / "answer"
    (tmp_path / "clean_up.py").write_text(MODULE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    module = {"module": "clean_up.CleanUpOnRequest", "config": {"asked": str(asked), "answer": str(answer)}}
    add(db, 2, 150_000, OLD)
    db.execute(SLOW_DELETES)
    db.set(batch_time="10ms")

    def lowest():
        return db.value(f"SELECT min(stream_id) FROM {TABLE}")

    with Homeserver(db, config={"modules": [module]}):
        ours = db.background(f"CALL prune_all('{{{TASK}}}')")
        for _ in range(2):
            start = lowest()
            wait_until(lambda start=start: lowest() > start, "one of our batches")
            answer.write_text("")
            asked.touch()
            with no_harm():
                assert wait_until(answer.read_text, "Synapse's job") == "goes on"
            assert not ours.done
        db.execute("DROP FUNCTION dawdle CASCADE")
        ours.result()
        db.prune_until_settled(TASK)  # the DROP may have made the call give way
    assert lowest() >= 150_000


def test_workers_restart_sync_and_catch_up_after_a_prune(db):
    db.set(stream_retention=f"{RETENTION}s")

    def prune():
        rows = db.rows("SELECT * FROM prune_now(%s, budget => '1min')", [DEFAULT_TASKS])
        assert {row.status for row in rows} <= {"done", "waiting"}, rows
        return {row.task: row.rows_removed for row in rows}

    def positions():
        db.prune("positions")
        writers = {(row.stream, row.writer): abs(row.position) for row in db.rows("SELECT * FROM prune_positions")}
        return writers | {row.stream: abs(row.last_id) for row in db.rows("SELECT * FROM prune_streams")}

    with Homeserver(db, workers=True) as homeserver:
        api, worker = homeserver.api, homeserver.api_of(SYNC)
        alice, bob = api.register("alice"), api.register("bob")
        rooms = []
        while len(rooms) < 2 or not {("events", MAIN), ("events", PERSISTER)} <= positions().keys():
            rooms.append(api.create_room(alice))
        since = api.need(alice, "GET", f"{CLIENT}/sync")["next_batch"]
        pusher = {"app_id": "app", "app_display_name": "a", "device_display_name": "d", "lang": "en"}
        pusher["data"] = {"url": "https://push.invalid/_matrix/push/v1/notify"}
        for word in ("one", "two", "three"):
            api.call(alice, "PUT", f"{CLIENT}/pushrules/global/content/{word}", {"pattern": word, "actions": []})
            for kind in ("http", None):
                api.call(bob, "POST", f"{CLIENT}/pushers/set", pusher | {"pushkey": word, "kind": kind})
        for room in rooms:
            api.need(alice, "PUT", f"{CLIENT}/rooms/{room}/state/m.room.topic", {"topic": "changed"})
        login = {"type": "m.login.password", "identifier": {"type": "m.id.user", "user": "bob"}, "password": SECRET}
        leaver = User(bob.id, api.need(None, "POST", f"{CLIENT}/login", login)["access_token"])
        whoami = f"{CLIENT}/account/whoami"
        prune()
        time.sleep(RETENTION + 0.1)

        worker.need(leaver, "GET", whoami)
        homeserver.cut_off(SYNC)
        api.call(leaver, "POST", f"{CLIENT}/logout")
        removed = prune()
        assert all(removed[task] for task in (TASK, "deleted_pushers", "push_rules")), removed
        assert worker.need(leaver, "GET", whoami), "the worker still has the token in its cache"
        homeserver.reconnect(SYNC)
        prober = homeserver.api_of(SYNC)
        wait_until(lambda: prober.call(leaver, "GET", whoami, expect=401), "the worker to catch up", timeout=90)

        before = positions()
        homeserver.stop()
        db.set(stream_retention=0)  # all that can ever go
        prune()
        homeserver.start()
        after = positions()
        assert all(after[key] >= position for key, position in before.items())

        news = worker.need(alice, "GET", f"{CLIENT}/sync?since={since}")
        (rules,) = [each["content"] for each in news["account_data"]["events"] if each["type"] == "m.push_rules"]
        assert {"one", "two", "three"} <= {rule["rule_id"] for rule in rules["global"]["content"]}
        for room in rooms:
            assert [event["content"]["topic"] for event in news["rooms"]["join"][room]["timeline"]["events"]] == [
                "changed"
            ]
            api.send(alice, room)
        for writer in (MAIN, PERSISTER):
            assert db.value("SELECT prune_wait_for('events', %s, %s)", [writer, before["events"] + 1])
        assert api.errors + worker.errors == []
