import pytest

from airflow_iceberg_provider.cli.samples import commit_visits
from airflow_iceberg_provider.cli.status import duration


def backdate(sandbox, uri, seconds):
    sandbox.put(uri, sandbox.read(uri), age=seconds)


@pytest.fixture
def visits(sandbox):
    """A table of another engine, with a current external table over it."""
    table = commit_visits(sandbox, "/home")
    for uri in sandbox.list("gs://lake/tables/visits/metadata/0"):
        backdate(sandbox, uri, 9000)
    options = f"format='ICEBERG', uris=['{table.metadata_location}']"
    sandbox.query(f"CREATE EXTERNAL TABLE lake.visits WITH CONNECTION `us.lake` OPTIONS({options})")
    return table


@pytest.fixture
def orders(sandbox):
    options = "file_format='PARQUET', table_format='ICEBERG', storage_uri='gs://lake/orders'"
    sandbox.query(f"CREATE TABLE lake.orders WITH CONNECTION `us.lake` OPTIONS({options}) AS SELECT 1 AS id")


def states(result):
    return {entry["table"]: entry["state"] for entries in result.document.values() for entry in entries}


def test_an_external_table_shows_how_long_it_is_behind_and_the_waiting_column(cli, sandbox, visits):
    from pyiceberg.types import StringType

    assert states(cli("status", "lake.visits", "--json")) == {"local.lake.visits": "current"}
    visits.update_schema().add_column("user", StringType()).commit()
    settling = cli("status", "lake.visits", "--json")
    assert (settling.exit_code, states(settling)) == (0, {"local.lake.visits": "settling"})
    backdate(sandbox, visits.metadata_location, 7500)

    behind = cli("status", "lake.visits")
    assert behind.exit_code == 1
    assert all(text in behind.output for text in ("behind", "2 h 5 min", "user"))
    (entry,) = cli("status", "lake.visits", "--json").document["external"]
    assert (entry["latest_uri"], entry["behind_seconds"] // 100) == (visits.metadata_location, 75)
    assert {request.method for request in sandbox.requests} == {"GET"}


def test_a_managed_table_is_behind_once_it_changes_after_its_export(cli, sandbox, orders):
    def status():
        result = cli("status", "lake.orders", "--json")
        (entry,) = result.document["managed"]
        return result.exit_code, entry["state"], entry["export_age_seconds"]

    assert status() == (0, "unexported", None)
    sandbox.query("EXPORT TABLE METADATA FROM lake.orders")
    assert status()[:2] == (0, "current")
    backdate(sandbox, sandbox.list("gs://lake/orders/metadata/v1")[0], 600)
    code, state, age = status()
    assert (code, state, age // 100) == (1, "behind", 6)


@pytest.mark.parametrize("name", ["lake", "local.lake", "LOCAL:lake", "`local.lake`", "bigquery://local/lake/"])
def test_a_dataset_lists_its_iceberg_tables_only(cli, sandbox, visits, orders, name):
    sandbox.query("CREATE TABLE lake.plain (id INT64)")
    result = cli("status", name, "--json")
    assert (result.exit_code, states(result)) == (
        0,
        {"local.lake.visits": "current", "local.lake.orders": "unexported"},
    )


@pytest.mark.parametrize(("name", "source"), [("new.visits", "gs://lake/tables/visits"), ("new", "gs://lake/tables")])
def test_a_source_shows_the_tables_that_are_still_missing(cli, sandbox, visits, name, source):
    sandbox.create_dataset("new")
    result = cli("status", name, "--source", source, "--json")
    assert (result.exit_code, states(result)) == (1, {"local.new.visits": "missing"})


def test_one_unreadable_table_does_not_hide_the_others(cli, sandbox, visits, orders):
    sandbox.inject("objects.list", 403, message="No [bold]entry", times=None, match="orders")
    result = cli("status", "lake")
    assert result.exit_code == 3
    assert all(text in result.output for text in ("current", "local.lake.orders: Could not list", "No [bold]entry"))


@pytest.mark.parametrize(
    ("name", "exit_code", "message"),
    [
        ("lake", 0, "no managed or external Iceberg tables"),
        ("lake.plain", 2, "is a standard table"),
        ("a/b", 2, "must be [project.]dataset.table"),
        ("lake.typo", 3, "local.lake.typo does not exist"),
        ("typo", 3, "local.typo"),
        ("typo.orders", 3, "local.typo"),
    ],
)
def test_a_name_without_iceberg_tables_gets_one_line(cli, sandbox, name, exit_code, message):
    sandbox.query("CREATE TABLE lake.plain (id INT64)")
    result = cli("status", name)
    assert (result.exit_code, message in result.output, len(result.output.splitlines())) == (exit_code, True, 1)


def test_durations_keep_their_two_largest_units():
    assert [duration(seconds) for seconds in (0, 59, 61, 3600, 90_061)] == [
        "0 s",
        "59 s",
        "1 min 1 s",
        "1 h 0 min",
        "1 d 1 h",
    ]
