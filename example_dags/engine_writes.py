"""Another engine writes an Iceberg table. Wait for its next commit, then point BigQuery at it."""

from airflow.providers.common.compat.sdk import DAG

from airflow_iceberg_provider.operators import BigQueryIcebergRefreshTableOperator
from airflow_iceberg_provider.sensors import BigQueryIcebergMetadataSensor

VISITS = {
    "external_table": "lake.visits",
    "source": "gs://lake/tables/visits",
    "biglake_connection_id": "us.lake",
    # Seconds in which a writer may still withdraw its newest file. Keep the default of 10 for a remote catalog.
    "settle_time": 1,
}

with DAG("engine_writes", schedule=None, max_active_runs=1, default_args=VISITS) as dag:
    sense = BigQueryIcebergMetadataSensor(task_id="sense", poke_interval=1, timeout=3600)
    sense >> BigQueryIcebergRefreshTableOperator(task_id="refresh")
