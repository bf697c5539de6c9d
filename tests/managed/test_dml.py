import datetime as dt
from decimal import Decimal

import pytest
from google.cloud.bigquery import ScalarQueryParameter

from airflow_iceberg_provider.managed.dml import run_sql, with_target
from airflow_iceberg_provider.managed.export import export_written
from airflow_iceberg_provider.model.errors import InvalidArgument, ServiceError
from airflow_iceberg_provider.model.ids import TableId
from airflow_iceberg_provider.model.jobs import Job, JobRef


@pytest.fixture
def dml(create, jobs):
    create(sql="SELECT 1 AS id, 'new' AS status UNION ALL SELECT 2, 'new'")
    return lambda sql, params=None, table=None, runner=None: run_sql(runner or jobs(), sql, params, table)


@pytest.mark.parametrize(
    ("sql", "counts"),
    [
        ("INSERT INTO lake.orders VALUES (3, 'new')", (1, 0, 0)),
        ("UPDATE lake.orders SET status = 'paid' WHERE true", (0, 2, 0)),
        ("DELETE FROM lake.orders WHERE id = 9", (0, 0, 0)),
        (
            "MERGE lake.orders t USING (SELECT 2 AS id UNION ALL SELECT 3) s ON t.id = s.id "
            "WHEN MATCHED THEN UPDATE SET status = 'x' WHEN NOT MATCHED THEN INSERT (id) VALUES (s.id) "
            "WHEN NOT MATCHED BY SOURCE THEN DELETE",
            (1, 1, 1),
        ),
        ("DELETE FROM lake.orders WHERE true; INSERT INTO lake.orders VALUES (3, 'new');", (1, 0, 2)),
        (
            "INSERT INTO lake.orders VALUES (3, 'new'); "
            "BEGIN TRANSACTION; DELETE FROM lake.orders WHERE true; ROLLBACK TRANSACTION",
            (1, 0, 0),
        ),
    ],
)
def test_row_counts_are_those_that_committed(dml, sql, counts):
    result = dml(sql)
    assert (result.rows_inserted, result.rows_updated, result.rows_deleted) == counts
    assert (result.table, result.changed) == ("local.lake.orders", any(counts))


def test_parameters_keep_their_values(sandbox, dml, create):
    values = {
        "BOOL": True,
        "INT64": -(2**63),
        "FLOAT64": 0.1,
        "NUMERIC": Decimal("1E+3"),
        "STRING": "'); DROP TABLE lake.orders; --",
        "BYTES": b"\0\xff",
        "DATE": dt.date(2026, 1, 2),
        "TIME": dt.time(1, 2, 3, 4),
        "DATETIME": dt.datetime(2026, 1, 2, 3, 4, 5, 6),
        "TIMESTAMP": dt.datetime(2026, 1, 2, 3, tzinfo=dt.timezone(dt.timedelta(hours=2))),
    }
    params = {f"a_{name.lower()}": value for name, value in values.items()}
    create("all", schema_fields=[{"name": f"a_{name.lower()}", "type": name} for name in values])
    dml(f"INSERT INTO lake.`all` VALUES ({', '.join(f'@{name}' for name in params)})", params)
    assert sandbox.query("SELECT * FROM lake.`all`") == [params]


def test_arrays_structs_and_typed_nulls_are_parameters_too(dml):
    sql = "UPDATE lake.orders SET status = @new.status WHERE id IN UNNEST(@ids)"
    assert dml(sql, {"@ids": [2, 9], "new": {"status": "x"}}).rows_updated == 1
    null = [ScalarQueryParameter("s", "STRING", None)]
    assert dml("UPDATE lake.orders SET status = @s WHERE true", null).rows_updated == 2


@pytest.mark.parametrize("params", [{"a": None}, {"a": []}, {"a": [1, "x"]}, {"a b": 1}, [1], "a"])
def test_a_parameter_without_a_clear_type_is_refused(jobs, params):
    with pytest.raises(InvalidArgument):
        run_sql(jobs(), "SELECT @a", params, None)


def test_sql_past_the_limit_is_refused_without_a_request(sandbox, jobs):
    with pytest.raises(InvalidArgument, match="1 MB"):
        run_sql(jobs(), "SELECT 1" + " " * 2**20, None, None)
    assert not sandbox.requests


def test_a_retry_finds_its_job_in_any_region_after_the_sql_stopped_being_valid(sandbox, jobs):
    sandbox.create_dataset("tokyo", "asia-northeast1")
    sandbox.query("CREATE TABLE tokyo.t (id INT64)")
    first = jobs()
    job = run_sql(first, "DROP TABLE `tokyo.t`", None, None).job
    assert job.ref.location == "asia-northeast1"
    assert run_sql(jobs(retry_of=first), "DROP TABLE `tokyo.t`", None, None).job_id == job.ref.id


def test_a_location_is_never_guessed(sandbox, jobs):
    with pytest.raises(ServiceError, match="nowhere"):
        run_sql(jobs(), "DELETE FROM nowhere.t WHERE true", None, None)
    assert not sandbox.jobs()


def test_every_managed_table_that_a_script_changed_is_exported(sandbox, dml, create, jobs):
    create("log"), create("untouched")
    sandbox.query("CREATE TABLE lake.plain (id INT64)")
    script = """
        INSERT INTO lake.plain VALUES (1);
        INSERT INTO lake.log SELECT * FROM lake.untouched;
        ALTER TABLE lake.orders ADD COLUMN note STRING;
    """
    runner = jobs()
    result = export_written(runner, dml(script, table=TableId("local", "lake", "orders"), runner=runner))
    exported = {each.table: bool(each.metadata_uri) for each in result.results}
    assert exported == {"local.lake.orders": True, "local.lake.log": True, "local.lake.plain": False}
    assert (result.table, result.inputs) == ("local.lake.orders", ("local.lake.untouched",))


@pytest.mark.parametrize(
    ("kind", "sql"),
    [
        ("LOAD_DATA", "-- not INTO a.b\nLOAD DATA INTO `lake.orders` FROM FILES(uris=['gs://lake/a.parquet'])"),
        ("ALTER_TABLE", "alter table if exists local.lake.orders add column note STRING"),
    ],
)
def test_a_write_whose_job_names_no_table_still_counts_for_its_table(kind, sql):
    statement = Job(JobRef("local", "US", "job"), sql=sql, statement_type=kind)
    assert with_target(statement, "local").target == TableId("local", "lake", "orders")
