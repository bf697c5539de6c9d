"""The hook, for ``@task`` code."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import AirflowSkipException, BaseHook

if TYPE_CHECKING:
    from pyiceberg.table import Table

    from airflow_iceberg_provider.cloud.session import Cloud
    from airflow_iceberg_provider.external.pointer import MetadataFile
    from airflow_iceberg_provider.external.sources import Source


class BigQueryIcebergHook(BaseHook):
    """Finds, exports, refreshes and reads Iceberg tables.

    :param gcp_conn_id: The Google Cloud connection.
    :param impersonation_chain: The service account to act as, or a chain that ends with it.
    :param project_id: Runs the jobs, and completes ids that name no project. By default the connection's.
    :param location: Where jobs run. By default the dataset's.
    """

    def __init__(
        self,
        gcp_conn_id: str = "google_cloud_default",
        impersonation_chain: str | Sequence[str] | None = None,
        project_id: str | None = None,
        location: str | None = None,
    ) -> None:
        super().__init__()
        self.gcp_conn_id = gcp_conn_id
        self.impersonation_chain = impersonation_chain
        self.project_id = project_id
        self.location = location

    @property
    def arguments(self) -> dict[str, Any]:
        """What builds this hook again in a trigger. It holds no credential."""
        chain = self.impersonation_chain
        return {
            "gcp_conn_id": self.gcp_conn_id,
            "impersonation_chain": chain if isinstance(chain, str | None) else list(chain),
            "project_id": self.project_id,
            "location": self.location,
        }

    @cached_property
    def cloud(self) -> Cloud:
        """Reads the connection, so a trigger must first use it off the event loop."""
        from airflow.providers.google.common.hooks.base_google import GoogleBaseHook

        from airflow_iceberg_provider.cloud.session import Cloud
        from airflow_iceberg_provider.model.errors import InvalidArgument

        google = GoogleBaseHook(gcp_conn_id=self.gcp_conn_id, impersonation_chain=self.impersonation_chain or None)
        credentials, default_project = google.get_credentials_and_project_id()
        project = (self.project_id or default_project or "").strip().lower()
        if not project:
            raise InvalidArgument(f"Connection {self.gcp_conn_id!r} names no project. Add one, or set project_id.")
        return Cloud(credentials, project, (self.location or "").strip() or None)

    def export_metadata(self, table: str) -> dict[str, Any]:
        """Run ``EXPORT TABLE METADATA`` on a managed table, and return the file that it produced."""
        from airflow_iceberg_provider.managed.export import export_table
        from airflow_iceberg_provider.managed.runner import JobRunner
        from airflow_iceberg_provider.model.ids import TableId
        from airflow_iceberg_provider.model.jobs import Attempt

        jobs = JobRunner(self.cloud, Attempt.unique("export"))
        return export_table(jobs, self.cloud.bigquery.get_table(TableId.parse(table, self.cloud.project))).to_json()

    def latest_metadata(self, source: str, **source_options: Any) -> MetadataFile | None:
        """The source's current file, with ``uri``, ``snapshot_id`` and ``confirmed``. ``None`` before a first export.

        Takes ``catalog_conn_id`` and ``settle_time``, which it waits out.
        """
        return self._open_source(source, **source_options).settled()

    def load_table(self, source: str, **source_options: Any) -> Table:
        """A pyiceberg table that reads under this hook's credentials. Takes ``catalog_conn_id`` and ``settle_time``."""
        return self._open_source(source, **source_options).load_table()

    def refresh_table(
        self,
        *,
        external_table: str,
        source: str,
        biglake_connection_id: str | None = None,
        require_partition_filter: bool | None = None,
        on_breaking_change: str = "follow",
        skip_if_unchanged: bool = False,
        **source_options: Any,
    ) -> dict[str, Any]:
        """What ``BigQueryIcebergRefreshTableOperator`` does, with the same options and the same result."""
        from airflow_iceberg_provider.external.refresh import RefreshOptions, refresh_table
        from airflow_iceberg_provider.model.ids import TableId
        from airflow_iceberg_provider.model.jobs import Attempt

        options = RefreshOptions.parse(biglake_connection_id, require_partition_filter, on_breaking_change)
        table = TableId.parse(external_table, self.cloud.project, "external_table")
        result = refresh_table(self._open_source(source, **source_options), table, options, Attempt.unique("refresh"))
        if skip_if_unchanged and not result.changed:
            raise AirflowSkipException(f"{table} already reads {result.metadata_uri}.")
        return result.to_json()

    def _open_source(self, source: str, **source_options: Any) -> Source:
        from airflow_iceberg_provider.sourcing import open_source

        return open_source(self.cloud, source, **source_options)
