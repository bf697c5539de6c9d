"""Keep one external table for each Iceberg table in a warehouse. New tables appear by themselves."""

from datetime import UTC, datetime

from airflow.providers.common.compat.sdk import DAG

from airflow_iceberg_provider.operators import BigQueryIcebergRefreshDatasetOperator

with DAG("warehouse", schedule="@hourly", start_date=datetime(2026, 1, 1, tzinfo=UTC), catchup=False) as dag:
    # gs://lake/warehouse/web/events becomes lake.web_events.
    BigQueryIcebergRefreshDatasetOperator(
        task_id="refresh",
        external_dataset="lake",
        source="gs://lake/warehouse",
        exclude="*_tmp",
        biglake_connection_id="us.lake",
    )
