"""What a poll cannot afford to see is found by a rare wider look."""

import time

import pytest

from airflow_iceberg_provider.external import audits
from airflow_iceberg_provider.external.audits import EVERY, Audit, had_turn, in_refresh
from airflow_iceberg_provider.model.errors import Refused
from airflow_iceberg_provider.sensors import BigQueryIcebergMetadataSensor as Sensor
from airflow_iceberg_provider.sourcing import open_watch
from tests.external.writers import FOLDER


@pytest.fixture
def quiet(monkeypatch):
    monkeypatch.setattr(audits, "QUIET", -60)


@pytest.fixture
def jumped(writer, refresh, quiet):
    """The file after a jump from version 401 to 5001."""
    table = writer(version=400)
    table.commit()
    refresh()
    table.version = 5000
    return table.commit()


def test_a_long_jump_is_followed(jumped, refresh, look):
    assert not look().behind
    assert refresh()["metadata_uri"] == jumped


def test_a_new_table_is_noticed_without_its_first_files(writer, refresh, quiet):
    writer(version=200).commit()
    refresh()
    current = writer(version=100, age=1000).commit()
    with pytest.raises(Refused, match="made again"):
        refresh()
    assert refresh(on_replaced="follow")["metadata_uri"] == current


def test_a_table_that_has_just_moved_is_not_listed_in_full(sandbox, writer, refresh):
    writer(version=400).commit()
    refresh()
    sandbox.requests.clear()
    refresh()
    assert ["endOffset" in r.query for r in sandbox.requests if r.operation == "objects.list"] == [True] * 3


def test_a_warehouses_watcher_notices_a_table_pointed_back_by_hand(hook, writer, refresh, external):
    table = writer(folder="gs://lake/w/events")
    old, _ = table.commit(), table.commit()
    refresh(table.folder)
    external.patch(externalDataConfiguration={"sourceFormat": "ICEBERG", "sourceUris": [old]})
    assert (
        open_watch(hook.cloud, "gs://lake/w", external_dataset="lake").look(since=time.time() - EVERY)["events"].behind
    )


def test_a_resumed_sensor_sees_what_its_triggers_audit_saw(monkeypatch, sandbox, jumped, run_task):
    # Only the trigger's second look falls on the table's turn.
    turn = sandbox.inject("tables.get", skip=1, call=lambda: monkeypatch.setattr(audits, "EVERY", 0.01))
    sandbox.inject(
        "objects.*", match=lambda r: "05001-" in r.path, call=lambda: monkeypatch.setattr(audits, "EVERY", 1e12)
    )
    task = run_task(
        Sensor, source=FOLDER, external_table="lake.events", deferrable=True, poke_interval=0.05, timeout=60
    )
    assert (turn.hits, task.value["metadata_uri"]) == (1, jumped)


def test_each_table_has_one_turn_in_each_period_and_they_are_spread_out():
    minutes = [[had_turn(f"t{n}", now, now + 60) for n in range(1000)] for now in range(0, EVERY, 60)]
    assert {sum(turns) for turns in zip(*minutes, strict=True)} == {1}
    assert max(map(sum, minutes)) < 40


def test_a_large_refresh_audits_the_tables_that_a_watcher_has_just_fired_for():
    names = [f"t{n}" for n in range(1000)]
    audited = {name for name in names if in_refresh(name, len(names), 120) is Audit.ALL}
    assert {name for name in names if had_turn(name, 0, 30)} <= audited
    assert len(audited) < 120
