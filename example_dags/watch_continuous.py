"""On Airflow 2.11 or 3: wait in the triggerer for a commit, refresh, and start again."""

from datetime import UTC, datetime, timedelta

from airflow.providers.common.compat.sdk import DAG

from airflow_iceberg_provider.sensors import BigQueryIcebergMetadataSensor

with DAG(
    "watch_continuous",
    schedule="@continuous",
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    catchup=False,
    max_active_runs=1,
) as dag:
    BigQueryIcebergMetadataSensor(
        task_id="follow",
        external_table="lake.events",
        source="gs://lake/warehouse/web/events",
        biglake_connection_id="us.lake",
        refresh=True,
        deferrable=True,
        poke_interval=30,
        # A quiet table is no failure.
        timeout=timedelta(days=365),
    )
