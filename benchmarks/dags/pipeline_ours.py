"""Create, upsert and export with this provider."""

from airflow.sdk import DAG

from airflow_iceberg_provider.operators import BigQueryIcebergCreateTableOperator, BigQueryIcebergLoadParquetOperator
from benchmarks.settings import CONNECTION, LOCATION, POLL_INTERVAL

ARGUMENTS = {"deferrable": True, "poll_interval": POLL_INTERVAL, "location": LOCATION}

with DAG("pipeline_ours", default_args=ARGUMENTS | {"table": "lake.{{ dag_run.conf.table }}"}):
    create = BigQueryIcebergCreateTableOperator(
        task_id="create",
        storage_uri="gs://lake/{{ dag_run.conf.table }}",
        biglake_connection_id=CONNECTION,
        schema_fields=[{"name": "id", "type": "INT64"}, {"name": "status", "type": "STRING"}],
    )
    create >> BigQueryIcebergLoadParquetOperator(
        task_id="upsert",
        source_uris="gs://raw/orders/*.parquet",
        write_mode="merge",
        merge_keys=["id"],
        export_metadata=True,
    )
