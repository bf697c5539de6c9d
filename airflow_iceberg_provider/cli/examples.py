"""The example DAGs in a running Airflow, and the data that keeps arriving for them."""

from __future__ import annotations

import shutil
import time
from datetime import UTC, datetime, timedelta
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_iceberg_provider.cli import samples
from airflow_iceberg_provider.cloud.identity import default_identity
from airflow_iceberg_provider.cloud.session import Cloud
from airflow_iceberg_provider.model.ids import TableId

if TYPE_CHECKING:
    from airflow_iceberg_provider.sandbox import Sandbox

# Seconds between the other engine's commits.
_INTERVAL = 30


class Examples:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._cloud = Cloud(default_identity()[0], sandbox.project)
        self._due = 0.0

    def install(self, folder: Path) -> Path:
        """Copy the examples, so that they can be edited while Airflow runs."""
        examples = str(files("airflow_iceberg_provider.example_dags"))
        shutil.copytree(examples, folder, ignore=shutil.ignore_patterns("__*"))
        samples.put_sales(self._sandbox)
        self.feed()
        return folder

    def feed(self) -> None:
        """Play the writers that the examples wait for, when it is time."""
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _INTERVAL
        # A run's logical date is the start of its interval on Airflow 2, so it can lie two days back.
        for days in range(-2, 2):
            samples.put_orders(self._sandbox, datetime.now(UTC).date() + timedelta(days))
        samples.commit_visits(self._sandbox, "/home")
        samples.commit_visits(self._sandbox, "/home", folder="warehouse/web/events")
        self._commit_to_metastore(
            samples.commit_visits(self._sandbox, "/home", folder="spark/clicks").metadata_location
        )

    def _commit_to_metastore(self, metadata_location: str) -> None:
        """As Spark does: the catalog entry is a BigQuery table, whose parameters name the current file."""
        bigquery, name = self._cloud.bigquery, TableId(self._cloud.project, "lake", "clicks")
        parameters = {"table_type": "iceberg", "metadata_location": metadata_location}
        entry = {"externalCatalogTableOptions": {"parameters": parameters}}
        if table := bigquery.find_table(name):
            bigquery.patch_table(table, entry)
        else:
            bigquery.insert_table(name, entry)
