import pytest

from airflow_iceberg_provider.managed.drop import drop_table
from airflow_iceberg_provider.model.errors import AccessDenied, Refused
from airflow_iceberg_provider.model.ids import TableId
from airflow_iceberg_provider.model.uris import GcsUri

FOLDER = "gs://lake/orders/"
STUB = f"{FOLDER}metadata/v0.metadata.json"


@pytest.fixture
def drop(sandbox, create, jobs):
    create(sql="SELECT 1 AS id")
    sandbox.query("EXPORT TABLE METADATA FROM lake.orders")

    def run(purge=None, runner=None, name="orders"):
        return drop_table(runner or jobs(), TableId("local", "lake", name), purge and GcsUri.parse(purge, "").folder)

    return run


def test_a_drop_leaves_the_files_and_can_run_twice(sandbox, drop, create, table):
    files = sandbox.list(FOLDER)
    assert [drop().changed, drop().changed] == [True, False]
    assert (table(), sandbox.list(FOLDER)) == (None, files)
    with pytest.raises(Refused, match="purge_storage_uri"):
        create()


def test_a_purge_frees_the_prefix_and_spares_its_siblings(sandbox, drop, create):
    sibling = sandbox.put("gs://lake/orders2/keep", "x")
    drop("gs://lake/orders")
    assert sandbox.list("gs://lake/") == [sibling]
    assert [r.path for r in sandbox.requests if r.operation == "objects.delete"][-1].endswith("v0.metadata.json")
    assert not drop(FOLDER).changed
    assert create().changed


@pytest.mark.parametrize("how", ["retry_of", "clear_of"])
def test_a_purge_resumes(sandbox, drop, jobs, how):
    sandbox.inject("objects.delete", 403, skip=2)
    first = jobs()
    with pytest.raises(AccessDenied):
        drop(FOLDER, first)
    assert STUB in sandbox.list(FOLDER)
    drop(FOLDER, jobs(**{how: first}))
    assert sandbox.list(FOLDER) == []


@pytest.mark.parametrize(
    ("purge", "planted", "words"),
    [
        ("gs://lake", None, "is stored at gs://lake/orders/"),
        (FOLDER, (STUB, '{"properties": {"bigquery-table-id": "local.lake.other"}}'), "names local.lake.other"),
        (FOLDER, (f"{FOLDER}inner/metadata/v0.metadata.json", "{}"), "belongs to another table"),
        (FOLDER, (f"{FOLDER}metadata/v1.metadata.json", "{}"), "belongs to another table"),
    ],
)
def test_a_doubtful_purge_drops_nothing(sandbox, drop, table, purge, planted, words):
    if planted:
        sandbox.put(*planted)
    files = sandbox.list(FOLDER)
    with pytest.raises(Refused, match=words):
        drop(purge)
    assert table()
    assert sandbox.list(FOLDER) == files


def test_a_folder_without_a_stub_is_never_purged(sandbox, drop):
    kept = sandbox.put("gs://lake/raw/file", "x")
    with pytest.raises(Refused, match="has no metadata/v0"):
        drop("gs://lake/raw", name="absent")
    assert sandbox.list("gs://lake/raw/") == [kept]


@pytest.mark.parametrize("name", ["orders", "other"])
def test_a_resumed_purge_never_touches_a_table_made_since(sandbox, drop, jobs, name):
    sandbox.inject("objects.delete", 403, times=None)
    first = jobs()
    with pytest.raises(AccessDenied):
        drop(FOLDER, first)
    options = f"OPTIONS(table_format='ICEBERG', storage_uri='{FOLDER}')"
    sandbox.query(f"CREATE TABLE lake.{name} WITH CONNECTION `us.lake` {options} AS SELECT 2 AS id")
    sandbox.reset_faults()
    files = sandbox.list(FOLDER)
    with pytest.raises(Refused):
        drop(FOLDER, jobs(retry_of=first))
    assert sandbox.list(FOLDER) == files
    assert sandbox.query(f"SELECT * FROM lake.{name}") == [{"id": 2}]


def test_a_file_written_after_the_drop_stays(sandbox, drop):
    late = sandbox.put(f"{FOLDER}late.csv", "x", age=-5)
    drop(FOLDER)
    assert sandbox.list(FOLDER) == [late, STUB]


def test_only_a_managed_table_is_dropped(sandbox, drop, table):
    sandbox.query("CREATE TABLE lake.plain (id INT64)")
    with pytest.raises(Refused, match="a standard table"):
        drop(name="plain")
    assert table("plain")
