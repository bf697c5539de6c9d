"""Follow a table that Spark commits to BigLake metastore, with an external table that can have its own access rules."""

from airflow.providers.common.compat.sdk import DAG

from airflow_iceberg_provider.operators import BigQueryIcebergRefreshTableOperator
from airflow_iceberg_provider.sensors import BigQueryIcebergMetadataSensor

# lake.clicks is Spark's catalog entry, which is only read. Its pointer is the truth, so nothing has to settle.
CLICKS = {"source": "bigquery://lake/clicks", "external_table": "lake.clicks_published"}

with DAG("spark_metastore", schedule=None, default_args=CLICKS) as dag:
    commit = BigQueryIcebergMetadataSensor(task_id="commit", deferrable=True, timeout=3600)
    commit >> BigQueryIcebergRefreshTableOperator(
        task_id="refresh", biglake_connection_id="us.lake", on_breaking_change="fail"
    )
