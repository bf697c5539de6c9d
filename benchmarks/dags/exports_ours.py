"""Export a dataset in one task."""

from airflow.sdk import DAG

from airflow_iceberg_provider.operators import BigQueryIcebergExportDatasetOperator
from benchmarks.settings import CONCURRENCY, LOCATION, POLL_INTERVAL

with DAG("exports_ours"):
    BigQueryIcebergExportDatasetOperator(
        task_id="export",
        datasets="{{ dag_run.conf.dataset }}",
        max_concurrency=CONCURRENCY,
        poll_interval=POLL_INTERVAL,
        location=LOCATION,
    )
