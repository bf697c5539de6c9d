"""Create, upsert and export in one hand-written script. It does not defer, which would start the task twice."""

from airflow.sdk import DAG

from benchmarks.dags.stock_tasks import ARGUMENTS, CREATE, EXPORT, FILES, merge_sql, query

with DAG("pipeline_script", default_args=ARGUMENTS | {"deferrable": False}):
    query("script", f"{CREATE}; {merge_sql('files')}; {EXPORT}", tableDefinitions=FILES)
