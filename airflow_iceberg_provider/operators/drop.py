"""Drop a managed table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_iceberg_provider.operators.jobs import BigQueryIcebergJobOperator

if TYPE_CHECKING:
    from airflow_iceberg_provider.managed.runner import JobRunner
    from airflow_iceberg_provider.model.results import Result


class BigQueryIcebergDropTableOperator(BigQueryIcebergJobOperator):
    """Drop a managed table, if it exists. Its files stay in Cloud Storage unless they are purged.

    :param table: ``[project.]dataset.table``.
    :param purge_storage_uri: The table's own ``storage_uri``, to delete its files too.
    """

    template_fields: Sequence[str] = ("table", "purge_storage_uri", *BigQueryIcebergJobOperator.template_fields)

    def __init__(self, *, table: str, purge_storage_uri: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.table = table
        self.purge_storage_uri = purge_storage_uri

    def run_steps(self, jobs: JobRunner) -> Result:
        from airflow_iceberg_provider.managed.drop import drop_table
        from airflow_iceberg_provider.model.ids import TableId
        from airflow_iceberg_provider.model.uris import GcsUri

        purge = GcsUri.parse(self.purge_storage_uri, "purge_storage_uri").folder if self.purge_storage_uri else None
        return drop_table(jobs, TableId.parse(self.table, jobs.cloud.project), purge)
