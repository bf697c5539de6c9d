"""Wait for a commit and refresh, in one deferrable task."""

from airflow.sdk import DAG

from airflow_iceberg_provider.sensors import BigQueryIcebergMetadataSensor
from benchmarks.settings import POLL_INTERVAL

SOURCES = {
    "export": {"source": "{{ dag_run.conf.folder }}"},
    "catalog": {"source": "{{ dag_run.conf.name }}", "catalog_conn_id": "catalog"},
    "folder": {"source": "{{ dag_run.conf.folder }}"},
}

for kind, source in SOURCES.items():
    with DAG(f"follow_ours_{kind}"):
        BigQueryIcebergMetadataSensor(
            task_id="wait",
            external_table="{{ dag_run.conf.table }}",
            refresh=True,
            deferrable=True,
            poke_interval=POLL_INTERVAL,
            **source,
        )
