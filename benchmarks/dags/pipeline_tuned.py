"""Create, upsert and export with no staging table: the MERGE reads the files."""

from airflow.sdk import DAG

from benchmarks.dags.stock_tasks import ARGUMENTS, CREATE, EXPORT, FILES, merge_sql, query

with DAG("pipeline_tuned", default_args=ARGUMENTS):
    query("create", CREATE) >> query("merge", merge_sql("files"), tableDefinitions=FILES) >> query("export", EXPORT)
