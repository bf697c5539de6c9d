"""Create, upsert and export as most people write it: through a staging table."""

from airflow.providers.google.cloud.operators.bigquery import BigQueryDeleteTableOperator
from airflow.providers.google.cloud.transfers.gcs_to_bigquery import GCSToBigQueryOperator
from airflow.sdk import DAG

from benchmarks.dags.stock_tasks import ARGUMENTS, CREATE, EXPORT, TABLE, merge_sql, query
from benchmarks.settings import PROJECT

STAGING = f"{PROJECT}.{TABLE}_staging"

with DAG("pipeline_usual", default_args=ARGUMENTS):
    stage = GCSToBigQueryOperator(
        task_id="stage",
        bucket="raw",
        source_objects="orders/*.parquet",
        source_format="PARQUET",
        destination_project_dataset_table=STAGING,
        write_disposition="WRITE_TRUNCATE",
    )
    drop = BigQueryDeleteTableOperator(task_id="drop", deletion_dataset_table=STAGING)
    query("create", CREATE) >> stage >> query("merge", merge_sql(f"`{STAGING}`")) >> query("export", EXPORT) >> drop
