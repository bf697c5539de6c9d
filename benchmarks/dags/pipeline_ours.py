"""Create, upsert and export with this provider, in one task."""

from airflow.sdk import DAG

from airflow_iceberg_provider.operators import BigQueryIcebergLoadParquetOperator
from benchmarks.settings import CONNECTION, LOCATION, POLL_INTERVAL

with DAG("pipeline_ours", default_args={"deferrable": True, "poll_interval": POLL_INTERVAL, "location": LOCATION}):
    BigQueryIcebergLoadParquetOperator(
        task_id="upsert",
        table="lake.{{ dag_run.conf.table }}",
        create_table={
            "storage_uri": "gs://lake/{{ dag_run.conf.table }}",
            "biglake_connection_id": CONNECTION,
            "schema_fields": [{"name": "id", "type": "INT64"}, {"name": "status", "type": "STRING"}],
        },
        source_uris="gs://raw/orders/*.parquet",
        write_mode="merge",
        merge_keys=["id"],
        export_metadata=True,
    )
