"""Short versions of `make soak`."""

import pytest

from pg_test.soak import crashes, rounds, unnoticed


@pytest.mark.timeout(600)
def test_traffic_and_crashes(new_cluster):
    assert "events kept their state" in crashes.run(new_cluster(preload=True), seconds=30, kills=3, seed=1)


@pytest.mark.timeout(600)
def test_synapse_and_its_backups_feel_nothing(new_cluster):
    assert "indexes rebuilt" in unnoticed.run(
        new_cluster(preload=True), new_cluster(), seconds=15, seed=1, dead_rows=30
    )


def test_the_launchers_memory_is_flat(new_cluster):
    assert "200 rounds" in rounds.run(new_cluster(preload=True), 200)
