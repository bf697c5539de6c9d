"""Export a dataset with a mapped task. It does not defer, which would start each task twice."""

from airflow.providers.google.cloud.hooks.bigquery import BigQueryHook
from airflow.providers.google.cloud.operators.bigquery import BigQueryInsertJobOperator
from airflow.sdk import DAG, task

from benchmarks.settings import CONCURRENCY, LOCATION, POLL_INTERVAL, PROJECT


@task
def configurations(dataset):
    tables = BigQueryHook(use_legacy_sql=False).get_client(PROJECT).list_tables(dataset)
    statements = (f"EXPORT TABLE METADATA FROM {dataset}.{table.table_id}" for table in tables)
    return [{"query": {"query": sql, "useLegacySql": False}} for sql in statements]


with DAG("exports_stock"):
    BigQueryInsertJobOperator.partial(
        task_id="export", max_active_tis_per_dag=CONCURRENCY, poll_interval=POLL_INTERVAL, location=LOCATION
    ).expand(configuration=configurations("{{ dag_run.conf.dataset }}"))
