import pytest
from airflow.providers.google.cloud.operators.bigquery import BigQueryDeleteTableOperator, BigQueryInsertJobOperator
from airflow.providers.google.cloud.transfers.gcs_to_bigquery import GCSToBigQueryOperator

from airflow_iceberg_provider.sandbox.api import ApiError


@pytest.fixture(autouse=True)
def _table(sandbox):
    sandbox.query("CREATE TABLE lake.t (a INT64) WITH CONNECTION us.lake OPTIONS(storage_uri='gs://lake/t')")


@pytest.mark.parametrize("deferred", [False, True])
def test_the_stock_job_operator_runs_dml(sandbox, run_task, deferred):
    sandbox.job_seconds = 0.3 * deferred
    configuration = {"query": {"query": "INSERT lake.t VALUES (1)", "useLegacySql": False}}
    run_task(BigQueryInsertJobOperator, configuration=configuration, deferrable=deferred, poll_interval=0.05)

    assert sandbox.query("SELECT * FROM lake.t") == [{"a": 1}]


def test_the_stock_operators_load_and_delete_a_table(sandbox, run_task):
    sandbox.put_parquet("gs://lake/in/a.parquet", [{"a": 1}])
    run_task(
        GCSToBigQueryOperator,
        bucket="lake",
        source_objects=["in/*"],
        destination_project_dataset_table="local.lake.t",
        source_format="PARQUET",
        write_disposition="WRITE_APPEND",
    )
    assert sandbox.query("SELECT * FROM lake.t") == [{"a": 1}]

    run_task(BigQueryDeleteTableOperator, deletion_dataset_table="local.lake.t")
    with pytest.raises(ApiError, match="Not found"):
        sandbox.query("SELECT * FROM lake.t")
