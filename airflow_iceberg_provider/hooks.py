"""The hook, for ``@task`` code."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import BaseHook

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud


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
