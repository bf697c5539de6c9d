"""Create, upsert and export with no staging table: the MERGE reads the files."""

from airflow.sdk import DAG

from benchmarks.dags.stock_tasks import ARGUMENTS, CREATE, export, merge, query

FILES = {"files": {"sourceFormat": "PARQUET", "sourceUris": ["gs://raw/orders/*.parquet"]}}

with DAG("pipeline_tuned", default_args=ARGUMENTS):
    query("create", CREATE) >> merge("files", tableDefinitions=FILES) >> export()
