"""The tasks that the stock DAGs share."""

from airflow.providers.google.cloud.operators.bigquery import BigQueryInsertJobOperator

from benchmarks.settings import CONNECTION, LOCATION, POLL_INTERVAL

ARGUMENTS = {"deferrable": True, "poll_interval": POLL_INTERVAL, "location": LOCATION}
TABLE = "lake.{{ dag_run.conf.table }}"
CREATE = f"""
    CREATE TABLE IF NOT EXISTS {TABLE} (id INT64, status STRING) WITH CONNECTION `{CONNECTION}`
    OPTIONS (file_format = 'PARQUET', table_format = 'ICEBERG', storage_uri = 'gs://lake/{{{{ dag_run.conf.table }}}}')
"""
EXPORT = f"EXPORT TABLE METADATA FROM {TABLE}"
FILES = {"files": {"sourceFormat": "PARQUET", "sourceUris": ["gs://raw/orders/*.parquet"]}}


def query(task_id, sql, **settings):
    configuration = {"query": {"query": sql, "useLegacySql": False, **settings}}
    return BigQueryInsertJobOperator(task_id=task_id, configuration=configuration)


def merge_sql(source):
    return f"""
        MERGE {TABLE} AS T USING {source} AS S ON T.id = S.id
        WHEN MATCHED THEN UPDATE SET status = S.status
        WHEN NOT MATCHED THEN INSERT (id, status) VALUES (S.id, S.status)
    """
