"""On Airflow 3: refresh an external table whenever another engine commits."""

import airflow

from airflow_iceberg_provider.operators import BigQueryIcebergRefreshTableOperator
from airflow_iceberg_provider.triggers import BigQueryIcebergMetadataTrigger

EVENTS = {"external_table": "lake.events", "source": "gs://lake/warehouse/web/events"}

# Airflow 2 has no asset watchers: see watch_continuous.py.
if not airflow.__version__.startswith("2."):
    from airflow.sdk import DAG, Asset, AssetWatcher

    commits = Asset("events", watchers=[AssetWatcher(name="gcs", trigger=BigQueryIcebergMetadataTrigger(**EVENTS))])

    with DAG("watch_asset", schedule=[commits], max_active_runs=1) as dag:
        BigQueryIcebergRefreshTableOperator(task_id="refresh", biglake_connection_id="us.lake", **EVENTS)
