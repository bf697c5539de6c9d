"""Each hour, export the managed tables of a dataset that have changed, so that other engines keep up."""

from datetime import UTC, datetime

from airflow.providers.common.compat.sdk import DAG

from airflow_iceberg_provider.operators import BigQueryIcebergExportDatasetOperator

with DAG("export_dataset", schedule="@hourly", start_date=datetime(2026, 1, 1, tzinfo=UTC), catchup=False) as dag:
    BigQueryIcebergExportDatasetOperator(
        task_id="export", datasets="lake", exclude="*_scratch", only_if_changed=True, retries=3
    )
