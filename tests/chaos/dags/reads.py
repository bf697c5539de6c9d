"""The DAG that follows another engine's table, and one that races it."""

import os
from datetime import datetime, timedelta

from airflow.providers.common.compat.sdk import DAG

from airflow_iceberg_provider.compat import AIRFLOW_3
from airflow_iceberg_provider.operators import BigQueryIcebergRefreshTableOperator
from tests.chaos import mutations
from tests.chaos.plan import EVENTS

mutations.apply(os.environ.get("CHAOS_WITHOUT"))

SOURCE = {**EVENTS, "settle_time": 1}
REFRESH = {**SOURCE, "biglake_connection_id": "us.lake"}
# The writes would otherwise keep every slot busy.
DEFAULTS = {"retries": 6, "retry_delay": timedelta(seconds=1), "priority_weight": 100}

if AIRFLOW_3:
    from airflow.sdk import Asset, AssetWatcher

    from airflow_iceberg_provider.triggers import BigQueryIcebergMetadataTrigger

    watcher = AssetWatcher(name="folder", trigger=BigQueryIcebergMetadataTrigger(poke_interval=1, **SOURCE))
    with DAG("follow", schedule=[Asset("events", watchers=[watcher])], max_active_runs=1, default_args=DEFAULTS):
        BigQueryIcebergRefreshTableOperator(task_id="refresh", **REFRESH)
else:
    from airflow_iceberg_provider.sensors import BigQueryIcebergMetadataSensor

    since = {"start_date": datetime(2025, 1, 1), "catchup": False}
    with DAG("follow", schedule="@continuous", max_active_runs=1, default_args=DEFAULTS, **since):
        BigQueryIcebergMetadataSensor(task_id="refresh", deferrable=True, refresh=True, poke_interval=1, **REFRESH)

with DAG("rival", schedule=None, default_args=DEFAULTS):
    BigQueryIcebergRefreshTableOperator(task_id="refresh", **REFRESH)
